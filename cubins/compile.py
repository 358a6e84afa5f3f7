"""Compiles one variant for one SM, through a cache that is keyed by content."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import wgmma
from config import SOURCES
from variant import Variant

_WGMMA_HEADER = "wgmma_widths.inc"


class BuildError(Exception):
    """The kernels cannot be built."""


@dataclass(frozen=True)
class Job:
    """One image: a variant as machine code or PTX for one SM."""

    variant: Variant
    sm: int
    ptx: bool

    @property
    def arch(self) -> str:
        """nvcc's name for the SM. Three families need Hopper's own instructions."""
        specific = self.sm == 90 and self.variant.family in ("gen", "decode", "gemm")
        return f"{self.sm}{'a' if specific else ''}"

    @property
    def stack_bytes(self) -> int:
        """16-bit attention keeps kernels/common/carry.cuh within the driver's default stack."""
        attends = self.variant.family in ("gen", "bert", "decode")
        return 1024 if attends and self.variant.dtype in ("f16", "bf16") else 0


@dataclass(frozen=True)
class Image:
    """A compiled job."""

    job: Job
    path: Path
    registers: int


def _source_text(path: Path, seen: set[Path]) -> str:
    """A file of the project and all that it includes."""
    if path in seen or not path.is_file():
        return ""
    seen.add(path)
    text = path.read_text(encoding="utf-8")
    names = re.findall(r'^#include "(.+)"', text, re.MULTILINE)
    return text + "".join(
        _source_text(folder / name, seen) for name in names for folder in (SOURCES, path.parent)
    )


def _run(command: list[str], what: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error}. Name a CUDA 13 nvcc") from error
    if result.returncode:
        raise BuildError(f"nvcc failed on {what}:\n{result.stdout}{result.stderr}")
    return result.stdout + result.stderr


def registers_from_report(report: str, what: str, stack_bytes: int) -> int:
    """Reads `ptxas -v`. Raises BuildError on spills, or on wgmmas that ptxas had to serialise."""
    frame = max(map(int, re.findall(r"(\d+) bytes stack frame", report)), default=0)
    if frame > stack_bytes or re.search(r"\b[1-9]\d* bytes spill", report):
        raise BuildError(f"{what} spills registers; use a smaller tile:\n{report}")
    if "Potential Performance Loss" in report:
        raise BuildError(f"ptxas could not keep the schedule of {what}:\n{report}")
    used = re.search(r"Used (\d+) registers", report)
    if not used:
        raise BuildError(f"ptxas reported no kernel in {what}:\n{report}")
    return int(used[1])


class Compiler:
    """One nvcc and one cache folder. Threads and processes may share both."""

    def __init__(self, nvcc: str, cache: Path, debug: bool) -> None:
        self._nvcc = nvcc
        self._cache = cache
        self._flags = ["-std=c++17", "-O3", "-Werror=all-warnings"]
        self._flags += ["-DFMHA_DEBUG"] if debug else []
        self._version = _run([nvcc, "--version"], "--version")
        cache.mkdir(parents=True, exist_ok=True)

    def compile(self, job: Job) -> Image:
        """The job's image, from the cache if it is there."""
        source = SOURCES / "kernels" / job.variant.source
        prelude = f"#define FMHA_NAME {job.variant.name}\n#define FMHA_TILE {job.variant.tile}\n"
        text = _source_text(source, set())
        generated = wgmma.header(text)
        key = repr((self._version, self._flags, job.arch, prelude, text, generated))
        stem = f"{job.variant.name}_sm{job.sm}_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
        what = f"{job.variant.name} (SM {job.sm})"
        report = self._cache / f"{stem}.txt"
        if not report.exists():
            with tempfile.TemporaryDirectory(dir=self._cache) as name:
                folder = Path(name)
                (folder / _WGMMA_HEADER).write_text(generated)
                (folder / "kernel.cu").write_text(f'{prelude}#include "{source}"\n', "utf-8")
                (folder / "kernel.txt").write_text(self._translate(job, folder, what))
                for suffix in ("ptx", "cubin", "txt"):  # the report marks the entry as complete
                    os.replace(folder / f"kernel.{suffix}", self._cache / f"{stem}.{suffix}")
        image = report.with_suffix(".ptx" if job.ptx else ".cubin")
        return Image(job, image, registers_from_report(report.read_text(), what, job.stack_bytes))

    def _translate(self, job: Job, folder: Path, what: str) -> str:
        """Source to PTX to machine code. Returns the report of ptxas."""
        common = [self._nvcc, *self._flags, f"-gencode=arch=compute_{job.arch},code=sm_{job.arch}"]
        source, ptx, cubin = (str(folder / f"kernel.{end}") for end in ("cu", "ptx", "cubin"))
        _run([*common, "-I", str(SOURCES), "-I", str(folder), "-ptx", source, "-o", ptx], what)
        return _run([*common, "-Xptxas=-v", "-cubin", ptx, "-o", cubin], what)
