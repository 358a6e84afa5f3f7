"""NVRTC as a command, so that each compilation has a process of its own, as with nvcc.

nvrtc.py LIBRARY                       prints the release
nvrtc.py LIBRARY SOURCE PTX OPTION...  compiles
"""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path


def _text(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, part: str) -> bytes:
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{part}Size"](program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{part}"](program, text)
    return text.value


def _compile(nvrtc: ctypes.CDLL, source: str, ptx: str, *options: str) -> int:
    program = ctypes.c_void_p()
    text = Path(source).read_bytes()
    array = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, b"kernel.cu", 0, None, None)
    if status or (status := nvrtc.nvrtcCompileProgram(program, len(array), array)):
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        log = _text(nvrtc, program, "ProgramLog") + nvrtc.nvrtcGetErrorString(status)
        print(log.decode(errors="replace"), file=sys.stderr)
        return 1
    Path(ptx).write_bytes(_text(nvrtc, program, "PTX"))
    return 0


def main(library: str, *arguments: str) -> int:
    """The command line."""
    try:
        nvrtc = ctypes.CDLL(library)
    except OSError as error:
        print(f"{error}: install nvidia-cuda-nvrtc-cu12", file=sys.stderr)
        return 1
    if arguments:
        return _compile(nvrtc, *arguments)
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    print(f"{major.value}.{minor.value}")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
