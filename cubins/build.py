"""Compiles the variant table and writes OUT/variants.cpp, which embeds the images.

TRT_FMHA_ARCHS        the SMs to serve, such as "86;90" (default: all; 87 only for Arm)
TRT_FMHA_CUDA         12 or 13: the major release that the compiler must have
TRT_FMHA_ONLY         a regular expression: only the variants whose names match
TRT_FMHA_CUBIN_CACHE  where images are kept between builds (default: OUT/cache)
TRT_FMHA_DEBUG        1 makes a barrier that waits too long trap
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import table
from compile import Compiler, Image, Job
from toolkit import BuildError, Toolkit, toolkit_of
from variant import ORIN

_FAMILIES = {
    "gen": "kGen",
    "bert": "kBert",
    "decode": "kDecode",
    "gemm": "kGemm",
    "pack_mask": "kPackMask",
    "kv_append": "kKvAppend",
    "qkv_append": "kQkvAppend",
    "combine": "kCombine",
    "quantise": "kQuantise",
    "widen": "kWiden",
}


def _listed_sms(archs: str) -> list[int]:
    words = [word for word in re.split(r"[\s,;]+", archs) if word]
    if not all(word.isdigit() and int(word) >= 75 for word in words):
        raise BuildError(f'TRT_FMHA_ARCHS is "{archs}": list SMs from 75 up, as in "86;90"')
    return [int(word) for word in words]


def select_jobs(archs: str, only: str, arm: bool = False) -> list[Job]:
    """The images that GPUs of the given SMs can run, or with no SM those of this kind of CPU."""
    jobs = [
        Job(row, sm, ptx)
        for row in table.rows()
        if re.search(only, row.name)
        for ptx, sms in ((False, row.machine_sms), (True, row.ptx_sms))
        for sm in sms
    ]
    if wanted := _listed_sms(archs):
        return [job for job in jobs if any(job.runs_on(sm) for sm in wanted)]
    return [job for job in jobs if arm or job.sm != ORIN]


def within_reach(jobs: list[Job], toolkit: Toolkit, archs: str) -> list[Job]:
    """Without the SMs that are too new for the toolkit. Raises BuildError if `archs` names one."""
    unknown = sorted({job.sm for job in jobs if not toolkit.knows(job.sm)})
    if unknown:
        problem = f"{toolkit.name} cannot compile for SM {' or '.join(map(str, unknown))}"
        if _listed_sms(archs):
            raise BuildError(f"{problem}: use CUDA 12.8 or later, or change TRT_FMHA_ARCHS")
        print(f"warning: {problem}, so those GPUs will run PTX", file=sys.stderr)
    return [job for job in jobs if job.sm not in unknown]


def embedding_source(images: list[Image], toolkit: Toolkit) -> str:
    """C++ that includes each image's bytes and defines fmha::variants()."""
    lines = ['#include "dispatch/variant.h"']
    rows = []
    for index, image in enumerate(images):
        symbol = f"fmhaImage{index}"
        path = json.dumps(str(image.path), ensure_ascii=False)
        assembly = (
            f".pushsection .rodata\n.balign 64\n{symbol}:\n.incbin {path}\n.byte 0\n.popsection"
        )
        lines.append(f"asm({json.dumps(assembly, ensure_ascii=False)});")
        lines.append(f'extern "C" [[gnu::visibility("hidden")]] const unsigned char {symbol}[];')
        job, variant = image.job, image.job.variant
        driver = toolkit.least_driver(job.sm, job.ptx)
        rows.append(
            f'    {{"{variant.name}", Family::{_FAMILIES[variant.family]}, {job.sm}, '
            f"{str(job.ptx).lower()}, {variant.tile}, {image.registers}, {symbol}, "
            f'{{{driver.cuda}, "{driver.name}"}}}},'
        )
    lines += ["const std::vector<fmha::Variant>& fmha::variants() {"]
    lines += ["  static const std::vector<Variant> all{", *rows, "  };", "  return all;", "}"]
    return "\n".join(lines) + "\n"


def _check_release(toolkit: Toolkit, major: str) -> None:
    if major not in ("", "12", "13"):
        raise BuildError(f'TRT_FMHA_CUDA is "{major}": set it to 12 or 13, or unset it')
    if major and toolkit.release[0] != int(major):
        raise BuildError(
            f"TRT_FMHA_CUDA is {major}, but the compiler is of {toolkit.name}: install with pip, "
            "which brings the right one, or name it in TRT_FMHA_NVCC"
        )


def build(program: str, out: Path, arm: bool) -> None:
    """Compiles what the environment selects, on every core."""
    archs = os.environ.get("TRT_FMHA_ARCHS", "")
    toolkit = toolkit_of(program, debug=os.environ.get("TRT_FMHA_DEBUG") == "1")
    _check_release(toolkit, os.environ.get("TRT_FMHA_CUDA", ""))
    jobs = select_jobs(archs, os.environ.get("TRT_FMHA_ONLY", ""), arm)
    jobs = within_reach(jobs, toolkit, archs)
    cache = Path(os.environ.get("TRT_FMHA_CUBIN_CACHE") or out / "cache").resolve()
    compiler = Compiler(toolkit, cache)
    # PTX is a by-product of the machine code for its SM, so it goes last and finds the cache warm.
    jobs.sort(key=lambda job: job.ptx)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        source = embedding_source(list(pool.map(compiler.compile, jobs)), toolkit)
    out.mkdir(parents=True, exist_ok=True)
    target = out / "variants.cpp"
    if not target.exists() or target.read_text(encoding="utf-8") != source:
        target.write_text(source, encoding="utf-8")


def main() -> int:
    """The command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nvcc", required=True, help="or the ptxas of PyPI's CUDA 12")
    parser.add_argument("--processor", default=platform.machine(), help="of the library's machine")
    parser.add_argument("--out", required=True, type=Path)
    arguments = parser.parse_args()
    try:
        build(arguments.nvcc, arguments.out, arguments.processor in ("aarch64", "arm64"))
    except (BuildError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
