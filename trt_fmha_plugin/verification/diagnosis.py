"""Finds out why a fused model differs: its rewrite, its 16-bit types, or the back end."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.element_types import FLOATS, Types
from trt_fmha_plugin.graph.taps import READINGS, Taps
from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.expand import expand_model
from trt_fmha_plugin.transforms.widening import widen_halves
from trt_fmha_plugin.verification.result import FIND_THE_BLOCK, Comparison

_CONVERSION = (
    "The conversion to 16 bits is at fault, not the fusion: use 'build --precision bf16', or add "
    "'--calibration' with typical inputs so that large values stay FP32"
)
_FUSION = (
    "The fusion is at fault, as the block's values do not fit its type: use "
    "'rewrite --precision bf16', or leave the block out with '--skip'"
)
_STRUCTURE = f"It differs in FP32 too, so the fusion is at fault. {FIND_THE_BLOCK}"
_STRUCTURE_OR_WEIGHTS = (
    "It differs in FP32 too, so the fusion is at fault, unless the conversion has spoilt a weight: "
    "verify the model from before the conversion"
)
_BACK_END = (
    "The model is right when expanded on the CPU, so the back end or a kernel is at fault: "
    "please report it"
)
# No sum of finite FP32 numbers overflows after this factor.
_SHRINK = 2.0**-40


def diagnose(
    failure: Comparison,
    compare: Callable[[Mapping[str, Any]], Comparison],
    fused: ModelProto,
    folder: Path | None,
    feed: Arrays,
    *,
    is_converted: bool,
    backend: str,
) -> Comparison:
    """The failure with its cause. `compare` judges other results for the same feed."""
    explained = functools.partial(dataclasses.replace, failure)
    try:
        if backend != "cpu" and compare(CpuSession(expand_model(fused), folder).run(feed)).passed:
            return explained(cause=_BACK_END)
        is_right_in_fp32 = compare(_run_in_fp32(fused, folder, feed)).passed
        if math.isfinite(failure.error) and not is_right_in_fp32:
            return explained(cause=_STRUCTURE_OR_WEIGHTS if is_converted else _STRUCTURE)
        taps = Taps(fused, _sums, Value.sum)
        badness = _badness(CpuSession(expand_model(taps.model), folder).run(feed))
        if is_right_in_fp32:  # Then what is not finite there is meant so, as in a mask.
            badness[badness <= _badness(_run_in_fp32(taps.model, folder, feed))] = 0
    except InputError:  # The failure stands, even if ONNX Runtime refuses an altered model.
        return failure
    if not badness.any():
        cause = _CONVERSION if is_converted else _FUSION
        return explained(cause=f"It is right in FP32. {cause}" if is_right_in_fp32 else _STRUCTURE)
    tensor, node = _origin(taps.labels, badness)
    cause = _FUSION if is_right_in_fp32 else _STRUCTURE
    if is_converted and not _is_of_block(taps.model, node):
        cause = _CONVERSION
    where = f"The first tensor that is not finite is {tensor!r}, from the {protos.label(node)}"
    return explained(non_finite=tensor, cause=f"{where}. {cause}")


def _run_in_fp32(model: ModelProto, folder: Path | None, feed: Arrays) -> dict[str, Any]:
    model = expand_model(model)
    widen_halves(model, folder)
    wide = {name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in feed.items()}
    return CpuSession(model, folder).run(wide)


def _sums(
    builder: Builder, node: NodeProto, types: Types
) -> Iterator[tuple[tuple[str, NodeProto], Value]]:
    """A tensor's sum is finite only if all its elements are."""
    for name in node.output:
        if types.get(name) in FLOATS and not node.op_type.startswith("Constant"):
            shrunk = Value(builder, name).cast() * _SHRINK
            yield (name, node), shrunk.sum(keep=False)


def _badness(results: Mapping[str, Any]) -> NDArray[Any]:
    """For each tensor 0 if it is finite, 1 if it has only minus infinity, and else 2."""
    sums = results.get(READINGS, np.zeros(0))
    return np.where(np.isfinite(sums), 0, np.where(sums == -math.inf, 1, 2))


def _origin(labels: list[tuple[str, NodeProto]], badness: NDArray[Any]) -> tuple[str, NodeProto]:
    """Goes back from the first NaN or infinity. Minus infinity in a mask is often harmless."""
    bad = {name: node for (name, node), level in zip(labels, badness, strict=True) if level}
    name = labels[badness.argmax()][0] if badness.max() == 2 else next(reversed(bad))
    node = bad.pop(name)
    while earlier := next((other for other in node.input if other in bad), None):
        name, node = earlier, bad.pop(earlier)
    return name, node


def _is_of_block(model: ModelProto, node: NodeProto) -> bool:
    """Whether it is a plugin node, or the cast to one's type."""
    to = protos.attributes(node).get("to", TensorProto.FLOAT)
    readers = (other for other in protos.all_nodes(model) if node.output[0] in other.input)
    return protos.is_plugin(node) or (
        to != TensorProto.FLOAT and any(map(protos.is_plugin, readers))
    )
