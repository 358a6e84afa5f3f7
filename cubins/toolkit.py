"""The compilers of the kernels, and the drivers that can load what they make."""

from __future__ import annotations

import re
import subprocess
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from config import SOURCES

_HERE = Path(__file__).resolve().parent

Release = tuple[int, int]
_OLDEST_RELEASE = (12, 0)
_FIRST_BLACKWELL_RELEASE = (12, 8)

# The first Linux driver that supports each release.
_DRIVERS = {
    (12, 0): 525,
    (12, 1): 530,
    (12, 2): 535,
    (12, 3): 545,
    (12, 4): 550,
    (12, 5): 555,
    (12, 6): 560,
    (12, 8): 570,
    (12, 9): 575,
    (13, 0): 580,
}


class BuildError(Exception):
    """The kernels cannot be built."""


@dataclass(frozen=True)
class Driver:
    """A driver, by the number that cuDriverGetVersion gives and by the name that users know."""

    cuda: int
    name: str


def _run(command: list[str], what: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise BuildError(
            f"cannot run {command[0]}: {error}. Name an nvcc of CUDA 12 or 13 in TRT_FMHA_NVCC"
        ) from error
    if result.returncode:
        raise BuildError(f"the compiler failed on {what}:\n{result.stdout}{result.stderr}")
    return result.stdout + result.stderr


class Toolkit(ABC):
    """A compiler. `identity` and `flags` hold all of it that decides an image's bytes."""

    # The release with which the table is kept free of warnings and spills.
    _PINNED: Release | None = None

    def __init__(self, program: str, debug: bool) -> None:
        self._program = program
        self.identity = _run([program, "--version"], "--version")
        found = re.search(r"release (\d+)\.(\d+)", self.identity)
        if not found:
            raise BuildError(f"{program} names no CUDA release: set TRT_FMHA_NVCC to an nvcc")
        self.release = (int(found[1]), int(found[2]))
        self._ptx_release = self.release
        self.is_pinned = self.release == self._PINNED
        self.name = f"CUDA {found[1]}.{found[2]}"
        if self.release < _OLDEST_RELEASE:
            raise BuildError(
                f"{program} is of {self.name}, and the kernels need 12.0 or later: set "
                "TRT_FMHA_NVCC to a later one, or install with pip, which brings its own"
            )
        self.flags = self._own_flags() + (["-DFMHA_DEBUG"] if debug else [])

    def knows(self, sm: int) -> bool:
        """Whether it can make machine code for an SM of the table."""
        return sm < 100 or self.release >= _FIRST_BLACKWELL_RELEASE

    def least_driver(self, sm: int, ptx: bool) -> Driver:
        """Machine code loads throughout its major release, but PTX on no earlier minor one."""
        first = _FIRST_BLACKWELL_RELEASE if sm >= 100 else _OLDEST_RELEASE
        major, minor = self._ptx_release if ptx else max((self.release[0], 0), first)
        name = f"a driver for CUDA {major}.{minor}"
        if number := _DRIVERS.get((major, minor)):
            name = f"driver {number} (CUDA {major}.{minor})"
        return Driver(1000 * major + 10 * minor, name)

    @abstractmethod
    def _own_flags(self) -> list[str]: ...

    @abstractmethod
    def translate(self, arch: str, folder: Path, what: str) -> str:
        """From kernel.cu to kernel.ptx and kernel.cubin. Returns the report of ptxas."""


class Nvcc(Toolkit):
    """A whole CUDA toolkit."""

    _PINNED = (13, 0)

    def _own_flags(self) -> list[str]:
        strict = ["-Werror=all-warnings"] if self.is_pinned else []
        return ["-std=c++17", "-O3", *strict]

    def translate(self, arch: str, folder: Path, what: str) -> str:
        common = [self._program, *self.flags, f"-gencode=arch=compute_{arch},code=sm_{arch}"]
        source, ptx, cubin = (str(folder / f"kernel.{end}") for end in ("cu", "ptx", "cubin"))
        _run([*common, "-I", str(SOURCES), "-I", str(folder), "-ptx", source, "-o", ptx], what)
        return _run([*common, "-Xptxas=-v", "-cubin", ptx, "-o", cubin], what)


class Nvrtc(Toolkit):
    """PyPI's CUDA 12, which has ptxas but no nvcc. The NVRTC beside it makes the PTX."""

    _HEADERS = _HERE / "nvrtc_include"

    def __init__(self, ptxas: str, debug: bool) -> None:
        super().__init__(ptxas, debug)
        library = Path(ptxas).absolute().parents[2] / "cuda_nvrtc/lib/libnvrtc.so.12"
        self._nvrtc = [sys.executable, "-I", "-S", str(_HERE / "nvrtc.py"), str(library)]
        major, minor = map(int, _run(self._nvrtc, "--version").split("."))
        self._ptx_release = (major, minor)
        if not _FIRST_BLACKWELL_RELEASE <= self._ptx_release <= self.release:
            raise BuildError(
                f"NVRTC is of CUDA {major}.{minor} and ptxas of {self.name}: run pip install "
                "'nvidia-cuda-nvrtc-cu12==12.8.*' 'nvidia-cuda-nvcc-cu12==12.9.*'"
            )
        self.identity += f"NVRTC {major}.{minor}"
        headers = sorted(self._HEADERS.iterdir())
        self.identity += "".join(header.read_text("utf-8") for header in headers)

    def _own_flags(self) -> list[str]:
        # The headers that the host shares have functions with no __device__.
        return ["-std=c++17", "-default-device"]

    def translate(self, arch: str, folder: Path, what: str) -> str:
        source, ptx, cubin = (str(folder / f"kernel.{end}") for end in ("cu", "ptx", "cubin"))
        includes = [f"-I{path}" for path in (SOURCES, folder, self._HEADERS)]
        _run([*self._nvrtc, source, ptx, *self.flags, f"-arch=compute_{arch}", *includes], what)
        Path(ptx).write_text(_without_unused_globals(Path(ptx).read_text()))
        return _run([self._program, f"-arch=sm_{arch}", "-v", ptx, "-o", cubin], what)


def _without_unused_globals(ptx: str) -> str:
    """With -default-device every constant becomes one, which makes an image a tenth larger."""
    declarations = re.compile(r"^\.global \.align \d+ \.\w+ (\w+).*;\n", re.MULTILINE)
    return declarations.sub(lambda found: found[0] * (ptx.count(found[1]) > 1), ptx)


def toolkit_of(program: str, debug: bool) -> Toolkit:
    """The toolkit of an nvcc, or of the ptxas in PyPI's CUDA 12."""
    return (Nvrtc if Path(program).name == "ptxas" else Nvcc)(program, debug)
