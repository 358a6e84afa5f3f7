"""Faults that a compiler can put into Hopper's machine code. It needs nvdisasm, and no GPU."""

import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from trt_fmha_plugin.runtime.library import library_path


def listings():
    """The instructions of each embedded kernel for SM 90."""
    wheels = pytest.importorskip("nvidia").__path__
    program = shutil.which("nvdisasm", path=":".join(f"{path}/cu13/bin" for path in wheels))
    if program is None:
        pytest.skip("needs `pip install nvidia-cuda-nvdisasm`")
    library, found = Path(library_path()).read_bytes(), {}
    for start in (match.start() for match in re.finditer(rb"\x7fELF.{14}\xbe\0", library, re.S)):
        # The section headers or the program headers come last.
        programs, sections, flags, *sizes = struct.unpack_from("<QQI2xHHHH", library, start + 32)
        end = max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
        image = library[start : start + end]
        name = re.search(rb"\.text\.(\w+)", image)[1].decode()
        # To save time, the context kernels in FP16 stand for those in BF16.
        if 90 in (flags & 0xFF, flags >> 8 & 0xFF) and not re.match("fmha_(gen|bert)_bf16", name):
            with tempfile.NamedTemporaryFile() as file:
                Path(file.name).write_bytes(image)
                found[name] = subprocess.check_output([program, "-c", "-ndf", file.name], text=True)
    return found or pytest.skip("the library was built without SM 90")


@pytest.mark.timeout(300)
def test_hoppers_machine_code():
    for name, text in listings().items():
        # A descriptor is a pair of registers. See decode/slab.cuh.
        assert not re.search(r"desc\[UR\d*[13579]\]", text), f"{name} has an illegal instruction"
        # Under programmatic dependent launch, only ptx::loadEarly() may precede the wait.
        before, wait, _ = text.partition("ACQBULK")
        early = re.findall(r" ((?:LDG|STG|LD|ST|ATOMG?|REDG?|LDGSTS|UTMALDG)\.\S*)", before)
        assert wait and set(early) <= {"LDG.E.STRONG.GPU"}, f"{name} does not wait"
