"""Exports tiny models of many architectures, rewrites them, and verifies each on the CPU.

    python models/check_architectures.py exports [NAME ...] [--exporter dynamo] [--attention sdpa]

Exports that are already in the folder are kept. The exit status is 1 if a result differs.
"""

from __future__ import annotations

import argparse
import collections
import sys
from pathlib import Path

import torch
from architectures import ARCHITECTURES, sample
from exporting import export

from trt_fmha_plugin import InputError, rewrite, verify


def exported(name: str, options: argparse.Namespace) -> Path:
    """The model's ONNX file, exported if need be. An interrupted export is never reused."""
    dynamo = options.exporter == "dynamo"
    opset = options.opset or (18 if dynamo else 17)
    words = [options.exporter, str(opset), options.attention]
    words += [flag for flag in ("past", "fp16") if getattr(options, flag)]
    folder: Path = options.folder / "-".join(words) / name
    if not folder.exists():
        made, partial = sample(name, options.attention, options.past), Path(f"{folder}.partial")
        dtype = torch.float16 if options.fp16 else torch.float32
        inputs = {
            key: (tensor.to(dtype) if tensor.is_floating_point() else tensor, axes)
            for key, (tensor, axes) in made.inputs.items()
        }
        model, path = made.model.to(dtype), partial / "model.onnx"
        export(model, path, inputs, made.outputs, made.forward, opset=opset, dynamo=dynamo)
        partial.rename(folder)
    return folder / "model.onnx"


def checked(path: Path, unpad: bool = False) -> tuple[str, bool]:
    """The table's cells for one file, and whether its result differs."""
    fused = path.with_name("fused.onnx")
    report = rewrite(path, fused, unpad=unpad)
    blocks = [block for block in report.blocks if block.status != "other"]
    kinds = collections.Counter(block.mask or f"unfused: {block.reason}" for block in blocks)
    cell = "; ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if done := report.unpadding:
        cell += f"; {done.share:.0%} packed" if done.done else f"; {done.refusal}"
    try:
        failure = verify(path, fused, backend="cpu").failure
    except InputError as error:
        return f"{cell} | not verified: {_brief(error)}", False
    return f"{cell} | {failure or 'same'}", failure is not None


def _brief(error: BaseException) -> str:
    return " ".join(str(error).split())[:100]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="receives a folder for each export")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(ARCHITECTURES)}, or all")
    parser.add_argument("--exporter", choices=["torchscript", "dynamo"], default="torchscript")
    parser.add_argument("--attention", choices=["eager", "sdpa"], default="eager")
    parser.add_argument("--opset", type=int, help="17 for TorchScript and 18 for dynamo by default")
    parser.add_argument("--past", action="store_true", help="give decoders past keys and values")
    parser.add_argument("--fp16", action="store_true", help="export in FP16")
    parser.add_argument("--unpad", action="store_true", help="rewrite with --unpad")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ARCHITECTURES):
        parser.error(f"unknown model {min(unknown)}: choose from {', '.join(ARCHITECTURES)}")

    rows, differs = [], False
    for name in options.names or ARCHITECTURES:
        try:
            path = exported(name, options)
        except Exception as error:  # The exporters raise errors of every kind.
            rows.append(f"| {name} | | not exported: {_brief(error.__cause__ or error)} |")
            continue
        cells, failed = checked(path, options.unpad)
        rows.append(f"| {name} | {cells} |")
        differs |= failed
    # The table comes last, as the exporters print a great deal.
    print("| Architecture | Blocks | Result |\n|---|---|---|", *rows, sep="\n")
    return int(differs)


if __name__ == "__main__":
    sys.exit(main())
