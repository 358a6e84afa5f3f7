"""Compiles the variant table and writes OUT/variants.cpp, which embeds the images.

TRT_FMHA_ARCHS        the SMs to serve, such as "86;90" (default: all)
TRT_FMHA_ONLY         a regular expression: only the variants whose names match
TRT_FMHA_CUBIN_CACHE  where images are kept between builds (default: OUT/cache)
TRT_FMHA_DEBUG        1 makes a barrier that waits too long trap
"""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import table
from compile import BuildError, Compiler, Image, Job

_FAMILIES = {
    "gen": "kGen",
    "bert": "kBert",
    "decode": "kDecode",
    "gemm": "kGemm",
    "pack_mask": "kPackMask",
    "kv_append": "kKvAppend",
    "quantise": "kQuantise",
}


def select_jobs(archs: str, only: str) -> list[Job]:
    """The images that GPUs of the given SMs can run."""
    jobs = [
        Job(row, sm, ptx)
        for row in table.rows()
        if re.search(only, row.name)
        for ptx, sms in ((False, row.sms), (True, row.ptx_sms))
        for sm in sms
    ]
    words = [word for word in re.split(r"[\s,;]+", archs) if word]
    if not all(word.isdigit() and int(word) >= 75 for word in words):
        raise BuildError(f'TRT_FMHA_ARCHS is "{archs}": list SMs from 75 up, as in "86;90"')
    wanted = [int(word) for word in words]
    return [
        job
        for job in jobs
        if not wanted
        or any(job.sm <= sm and (job.ptx or job.sm // 10 == sm // 10) for sm in wanted)
    ]


def embedding_source(images: list[Image]) -> str:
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
        rows.append(
            f'    {{"{variant.name}", Family::{_FAMILIES[variant.family]}, {job.sm}, '
            f"{str(job.ptx).lower()}, {variant.tile}, {image.registers}, {symbol}}},"
        )
    lines += ["const std::vector<fmha::Variant>& fmha::variants() {"]
    lines += ["  static const std::vector<Variant> all{", *rows, "  };", "  return all;", "}"]
    return "\n".join(lines) + "\n"


def build(nvcc: str, out: Path) -> None:
    """Compiles what the environment selects, on every core."""
    jobs = select_jobs(os.environ.get("TRT_FMHA_ARCHS", ""), os.environ.get("TRT_FMHA_ONLY", ""))
    cache = Path(os.environ.get("TRT_FMHA_CUBIN_CACHE") or out / "cache").resolve()
    compiler = Compiler(nvcc, cache, debug=os.environ.get("TRT_FMHA_DEBUG") == "1")
    # PTX is a by-product of the machine code for its SM, so it goes last and finds the cache warm.
    jobs.sort(key=lambda job: job.ptx)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        source = embedding_source(list(pool.map(compiler.compile, jobs)))
    out.mkdir(parents=True, exist_ok=True)
    target = out / "variants.cpp"
    if not target.exists() or target.read_text(encoding="utf-8") != source:
        target.write_text(source, encoding="utf-8")


def main() -> int:
    """The command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nvcc", required=True)
    parser.add_argument("--out", required=True, type=Path)
    arguments = parser.parse_args()
    try:
        build(arguments.nvcc, arguments.out)
    except (BuildError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
