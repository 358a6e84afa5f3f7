"""Compiles one variant for one SM, through a cache that is keyed by content."""

from __future__ import annotations

import hashlib
import inspect
import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import wgmma
from config import SOURCES
from toolkit import BuildError, Toolkit
from variant import ORIN, Variant

_WGMMA_HEADER = "wgmma_widths.inc"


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

    def runs_on(self, sm: int) -> bool:
        """Whether a GPU can load the image."""
        if self.ptx:
            return self.sm <= sm
        if ORIN in (self.sm, sm):
            return self.sm == sm
        return self.sm <= sm and self.sm // 10 == sm // 10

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


def _without_comments(ptx: str) -> str:
    """Lines of comments and indentation are an eighth of the PTX that the library embeds."""
    lines = (line.strip() for line in ptx.splitlines())
    return "".join(f"{line}\n" for line in lines if line and not line.startswith("//"))


def _slowdown(report: str, stack_bytes: int) -> str | None:
    """What `ptxas -v` says that costs a kernel speed."""
    frame = max(map(int, re.findall(r"(\d+) bytes stack frame", report)), default=0)
    if frame > stack_bytes or re.search(r"\b[1-9]\d* bytes spill", report):
        return "spills registers"
    return "has its wgmmas serialised" if "Potential Performance Loss" in report else None


def _registers(report: str, what: str) -> int:
    used = re.search(r"Used (\d+) registers", report)
    if not used:
        raise BuildError(f"ptxas reported no kernel in {what}:\n{report}")
    return int(used[1])


class Compiler:
    """One toolkit and one cache folder. Threads and processes may share both."""

    def __init__(self, toolkit: Toolkit, cache: Path) -> None:
        self._toolkit = toolkit
        self._cache = cache
        cache.mkdir(parents=True, exist_ok=True)

    def compile(self, job: Job) -> Image:
        """The job's image, from the cache if it is there.

        Spills and serialised wgmmas raise BuildError with a pinned toolkit, and warn with another.
        """
        source = SOURCES / "kernels" / job.variant.source
        prelude = f"#define FMHA_NAME {job.variant.name}\n#define FMHA_TILE {job.variant.tile}\n"
        text = _source_text(source, set())
        generated = wgmma.header(text)
        toolkit = self._toolkit
        steps = inspect.getsource(type(toolkit))
        key = repr((toolkit.identity, toolkit.flags, steps, job.arch, prelude, text, generated))
        stem = f"{job.variant.name}_sm{job.sm}_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
        what = f"{job.variant.name} (SM {job.sm})"
        report = self._cache / f"{stem}.txt"
        if not report.exists():
            with tempfile.TemporaryDirectory(dir=self._cache) as name:
                folder = Path(name)
                (folder / _WGMMA_HEADER).write_text(generated)
                (folder / "kernel.cu").write_text(f'{prelude}#include "{source}"\n', "utf-8")
                (folder / "kernel.txt").write_text(toolkit.translate(job.arch, folder, what))
                ptx = folder / "kernel.ptx"
                ptx.write_text(_without_comments(ptx.read_text("utf-8")), "utf-8")
                for suffix in ("ptx", "cubin", "txt"):  # the report marks the entry as complete
                    os.replace(folder / f"kernel.{suffix}", self._cache / f"{stem}.{suffix}")
        text = report.read_text()
        if slowdown := _slowdown(text, job.stack_bytes):
            if toolkit.is_pinned:
                raise BuildError(f"{what} {slowdown}; use a smaller tile:\n{text}")
            print(f"warning: {toolkit.name} makes {what} slower: it {slowdown}", file=sys.stderr)
        return Image(
            job, report.with_suffix(".ptx" if job.ptx else ".cubin"), _registers(text, what)
        )
