"""Replaces the attention in an ONNX model by plugin nodes (see docs/models.md)."""

from __future__ import annotations

import fnmatch
import numbers
import re
from collections.abc import Iterable

from onnx import ModelProto, NodeProto

from trt_fmha_plugin.errors import CheckError, InputError
from trt_fmha_plugin.files import StrPath
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.element_types import declare_plugin_outputs
from trt_fmha_plugin.graph.onnx_io import ModelSource, open_model, save_model
from trt_fmha_plugin.graph.scope import Document
from trt_fmha_plugin.graph.small_floats import TRT_DOMAIN
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.progress import Progress, begin
from trt_fmha_plugin.rewrite import migrate
from trt_fmha_plugin.rewrite.blocks import Rewriter, may_be_candidate
from trt_fmha_plugin.rewrite.calibration import Calibration, measure_ranges
from trt_fmha_plugin.rewrite.emit.block import Options
from trt_fmha_plugin.rewrite.emit.precision import EIGHT_BITS, HALF_PRECISIONS
from trt_fmha_plugin.rewrite.report import Block, Report

__all__ = ["Block", "Report", "rewrite"]

_PRECISIONS = (*HALF_PRECISIONS, *EIGHT_BITS)
# Those that need scales.
_STATIC = ("int8", "fp8")
_TENSORRTS_OWN = re.compile("^TRT_|_TRT$|^Custom.*Plugin")
_SCALED = ("DequantizeLinear", migrate.OPERATOR, operators.ATTENTION)
Selector = int | str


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
    progress: Progress | None = None,
) -> Report:
    """Fuses every attention block that can be proved equal to a plugin node.

    Args:
        source: An ONNX file or model. Neither is changed.
        output: Where to save the result, if anywhere.
        precision: "fp16", "bf16", "int8" or "fp8" for the nodes, or "block8" for 8 bits with block
            scales that they find as they run. By default a block with Q/DQ nodes gets their type,
            a 16-bit model keeps its own, and an FP32 model gets FP16.
        calibration: Typical inputs on which to measure the scales for "int8" or "fp8": an .npz
            file, arrays by input name, or several of either.
        strict: Raise CheckError, and save nothing, if a block stays unfused or does not get the
            `precision`, or none is found.
        pack_qkv: Merge projections of one input into one MatMul.
        only: Fuse just these blocks, each given by its index or by a name with wildcards.
        skip: Leave these blocks alone.
        right_padded: Promise that key masks hide only trailing keys, so they become lengths.
        progress: Called with the name of a phase, its finished steps and all its steps.
    """
    if precision not in (None, *_PRECISIONS):
        choices = ", ".join(map(repr, _PRECISIONS))
        raise InputError(f"precision is {precision!r}: choose one of {choices}")
    if calibration is not None and precision not in _STATIC:
        raise InputError("calibration measures scales: choose the precision int8 or fp8 as well")
    picked, left_out = _selectors(only), _selectors(skip)
    original, folder = open_model(source)
    model = _inlined(original)
    is_inlined = model is not original
    if model is source:
        model = _copy(original)
    protos.sort_graph(model.graph)

    def wanted(index: int, name: str) -> bool:
        chosen = not picked or any(_matches(selector, index, name) for selector in picked)
        return chosen and not any(_matches(selector, index, name) for selector in left_out)

    options = Options(precision, pack_qkv, right_padded)
    ranges = {}
    if calibration is not None:
        begin(progress, "Calibrating")
        ranges = measure_ranges(_copy(model), folder, options, calibration)
    elif precision in _STATIC and not any(map(_holds_scales, protos.all_nodes(model))):
        raise InputError(
            f"the model has no Q/DQ nodes to take {EIGHT_BITS[precision]} scales from: give "
            "calibration inputs, or choose the precision block8, which needs none"
        )
    begin(progress, "Analysing the graph")
    document = Document(model, folder)
    rewriter = Rewriter(options, wanted, ranges)
    rewriter.run(document.root, progress=progress)
    for selector in (*picked, *left_out):
        if not any(_matches(selector, block.index, block.name) for block in rewriter.blocks):
            raise InputError(
                f"no block matches {selector!r}: give an index or a name from 'trt-fmha inspect'"
            )
    if rewriter.changed:
        document.root.write()
        # Before version 4, every initializer had to be an input as well.
        model.ir_version = max(model.ir_version, 4)
        missing = {node.domain for node in protos.all_nodes(model)}
        missing -= {opset.domain for opset in model.opset_import}
        for domain, version in ((operators.DOMAIN, operators.DOMAIN_VERSION), (TRT_DOMAIN, 1)):
            if domain in missing:
                model.opset_import.add(domain=domain, version=version)
        declare_plugin_outputs(model)
    elif is_inlined:
        model = _copy(original)
    report = Report(model, tuple(rewriter.blocks), tuple(_foreign_operators(model)), precision)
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


def _holds_scales(node: NodeProto) -> bool:
    return node.op_type.endswith(_SCALED)


def _selectors(given: Iterable[Selector]) -> list[Selector]:
    selectors = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    if not all(isinstance(selector, numbers.Integral | str) for selector in selectors):
        raise InputError(f"blocks are chosen by {given!r}: give numbers or names")
    return selectors  # type: ignore[return-value]


def _matches(selector: Selector, index: int, name: str) -> bool:
    text = str(selector)
    return (
        text == str(index) if text.isdecimal() else text == name or fnmatch.fnmatchcase(name, text)
    )


def _copy(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def _inlined(model: ModelProto) -> ModelProto:
    """A block may span functions, and its sizes are known only where they are called.

    Bodies lose the names that hide outer ones, since a block in a body reads outer tensors too.
    """
    if not model.functions and len(protos.all_graphs(model)) == 1:
        return model
    holds_blocks = any(may_be_candidate(node.op_type) for node in protos.all_nodes(model))
    return protos.inline_functions(model, lambda _: holds_blocks)


def _foreign_operators(model: ModelProto) -> list[str]:
    local = {(function.domain, function.name) for function in model.functions}
    names = {
        f"{node.domain}.{node.op_type}"
        for node in protos.all_nodes(model)
        if node.domain not in (*protos.STANDARD_DOMAINS, operators.DOMAIN, TRT_DOMAIN)
        and (node.domain, node.op_type) not in local
        and not _TENSORRTS_OWN.search(node.op_type)
    }
    if not names:
        return []
    return [
        f"TensorRT lacks {', '.join(sorted(names))}: an engine needs plugins for them, "
        "or an export with standard operators only"
    ]
