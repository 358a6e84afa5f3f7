"""Replaces the attention in an ONNX model by plugin nodes (see docs/models.md)."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Iterable

from trt_fmha_plugin.errors import CheckError, InputError
from trt_fmha_plugin.files import StrPath
from trt_fmha_plugin.graph.onnx_io import ModelSource, open_model, save_model
from trt_fmha_plugin.progress import Progress
from trt_fmha_plugin.rewrite.calibration import Calibration
from trt_fmha_plugin.rewrite.emit.block import CACHES, PAGED, Options
from trt_fmha_plugin.rewrite.emit.precision import EIGHT_BITS, HALF_PRECISIONS
from trt_fmha_plugin.rewrite.passes import PASSES, STATIC, Job
from trt_fmha_plugin.rewrite.report import Block, Paging, Report, Unpadding
from trt_fmha_plugin.rewrite.selection import Selection, Selector

__all__ = ["Block", "Paging", "Report", "Unpadding", "rewrite"]

_PRECISIONS = (*HALF_PRECISIONS, *EIGHT_BITS)


def rewrite(
    source: ModelSource,
    output: StrPath | None = None,
    *,
    precision: str | None = None,
    calibration: Calibration | None = None,
    strict: bool = False,
    pack_qkv: bool = True,
    only: Iterable[Selector] = (),
    skip: Iterable[Selector] = (),
    right_padded: bool = False,
    unpad: bool = False,
    unpad_in_graph: bool = False,
    cache: str | None = None,
    page_size: int = 64,
    cache_type: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Fuses every attention block that can be proved equal to a plugin node.

    Args:
        source: An ONNX file or model. Neither is changed.
        output: Where to save the result, if anywhere.
        precision: "fp16", "bf16", "int8" or "fp8" for the nodes, or "block8" for 8 bits with block
            scales that they find as they run. By default a block with Q/DQ nodes gets their type,
            a 16-bit model keeps its own, and an FP32 model gets FP16.
        calibration: Typical inputs on which to measure the scales for "int8" or "fp8", or for an
            FP8 cache: an .npz file, arrays by input name, or several of either.
        strict: Raise CheckError, and save nothing, if a block stays unfused or does not get the
            `precision`, if none is found, or if the model cannot be unpadded or paged as asked.
        pack_qkv: Merge projections of one input into one MatMul.
        only: Fuse just these blocks, each given by its index or by a name with wildcards.
        skip: Leave these blocks alone.
        right_padded: Promise that key masks hide only trailing keys, so they become lengths.
        unpad: Run the whole model on the real tokens alone. It gains the input `token_indices`.
        unpad_in_graph: The same without that input, at the price of a shape that depends on data.
        cache: "paged" turns a decoder's caches into pools of pages, and packs its batch.
            "in-place" and "growing" say how the cache of a GroupQueryAttention node is fed.
        page_size: The tokens of such a page, a multiple of 8.
        cache_type: "fp8" for pools in FP8, with scales from Q/DQ nodes or from `calibration`.
        progress: Called with the name of a phase, its finished steps and all its steps.
    """
    if precision not in (None, *_PRECISIONS):
        choices = ", ".join(map(repr, _PRECISIONS))
        raise InputError(f"precision is {precision!r}: choose one of {choices}")
    if cache_type not in (None, "fp8"):
        raise InputError(f"the cache type is {cache_type!r}: choose 'fp8', or none for 16 bits")
    if cache_type and cache != PAGED:
        raise InputError("only a paged cache has a type to choose: give --cache paged as well")
    if cache == PAGED and precision in EIGHT_BITS:
        raise InputError(
            f"a paged model computes in 16 bits: leave out the precision {precision}, and give "
            "--cache-type fp8 to store keys and values in 8"
        )
    if calibration is not None and precision not in STATIC and not cache_type:
        raise InputError("calibration measures scales: choose the precision int8 or fp8 as well")
    if cache not in (None, *CACHES):
        raise InputError(f"cache is {cache!r}: choose 'paged', 'in-place' or 'growing'")
    if not isinstance(page_size, numbers.Integral) or page_size < 8 or page_size % 8:
        raise InputError(f"the page size is {page_size!r}: give a multiple of 8, such as 64")
    if cache == PAGED and (unpad or unpad_in_graph or right_padded):
        raise InputError("a paged model has no padding: leave out the options about it")
    selection = Selection(only, skip)
    original, folder = open_model(source)
    # A model that was read from its file just now is the passes' own.
    own = copy.deepcopy(original) if original is source else original
    job = Job(
        model=own,
        folder=folder,
        options=Options(precision, pack_qkv, right_padded, cache),
        selection=selection,
        calibration=calibration,
        unpad=unpad or unpad_in_graph,
        unpad_in_graph=unpad_in_graph,
        page_size=int(page_size),
        fp8_cache=bool(cache_type),
        progress=progress,
    )
    for rewriting_pass in PASSES:
        rewriting_pass(job)
    model = job.model if job.changed else own
    report = Report(
        model,
        tuple(job.blocks),
        tuple(job.warnings),
        precision,
        job.unpadding,
        tuple(job.hints),
        job.paging,
        dict(job.standardised),
    )
    if strict:
        check_strict(report)
    if output is not None:
        save_model(model, output, source_dir=folder)
    return report


def check_strict(report: Report) -> None:
    """Raises CheckError if a block stayed unfused, or if the model shows no attention at all."""
    report.check()
    if all(block.status == "other" for block in report.blocks):
        raise CheckError(
            "no attention was found in the model: check the export, or rewrite without the "
            "strict option"
        )
