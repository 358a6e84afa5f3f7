"""Chooses the type in which a node computes and, for INT8, the step of each operand."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from onnx import TensorProto

from trt_fmha_plugin.rewrite import reading
from trt_fmha_plugin.rewrite.core import Core, Unshaped
from trt_fmha_plugin.rewrite.routes import Chains, follow
from trt_fmha_plugin.rewrite.scope import Blocked, Node, Scope, kind
from trt_fmha_plugin.rewrite.symbolic.facts import FP8S, HALVES

INT8 = TensorProto.INT8
INT8_MAX = 127
DTYPE_NAMES: dict[int, str] = {
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
    INT8: "int8",
}
# The largest magnitude that was seen in each of "q", "k", "v" and "out", at the products.
Ranges = Mapping[str, float]


@dataclass(frozen=True)
class Precision:
    """The node's type, the routes that suit it, and the step of the probabilities or 0."""

    dtype: int
    chains: Chains
    notes: tuple[str, ...] = ()
    prob_step: float = 0.0


def choose_precision(core: Core, wanted: int | None, ranges: Ranges | None) -> Precision:
    """INT8 if it is wanted or the graph quantises the block, and otherwise a 16-bit type."""
    analysis, plain = core.evaluator.analysis, follow(core)
    types = [analysis[stop.tensor].dtype for part in ("v", "q", "k", "out") for stop in plain[part]]
    if not all(types):
        raise Unshaped(core.softmax, "its element type is unknown: run ONNX shape inference first")
    if any(found not in (*HALVES, TensorProto.FLOAT) for found in types):
        raise Blocked(core.softmax, "it computes in a type other than FP32, FP16 or BF16")
    if wanted not in HALVES:
        if not core.score_rounding and (int8 := _int8(core, plain, wanted == INT8, ranges)):
            return int8
        _refuse_rounding(core)
    dropped = {"scores": core.score_rounding, "probabilities": core.rounding}
    notes = [f"the {what} are no longer quantised" for what, nodes in dropped.items() if nodes]
    if wanted == INT8:
        notes.append("it is not INT8, as its scales could not be measured or applied")
    dtype = next(found for found in (wanted, *types, HALVES[0]) if found in HALVES)
    check_opset(analysis.scope, core.softmax, dtype)
    return Precision(dtype, plain, tuple(notes))


def _refuse_rounding(core: Core) -> None:
    """Raises Blocked if Q/DQ nodes lie between the products, where a 16-bit node has none."""
    for node in (*core.score_rounding, *core.rounding)[:1]:
        what = "scores" if core.score_rounding else "probabilities"
        if reading.quantised_type(core.evaluator.analysis, node) in FP8S:
            cause = f"it rounds the {what} to FP8, and the plugin has no FP8 kernel:"
        elif core.score_rounding:
            cause = "the plugin cannot round scores: quantise only the products' inputs, or"
        else:
            cause = (
                "it quantises the probabilities, and an INT8 node needs them, Q, K and V as INT8 "
                "with one scale each and zero point 0: quantise so, or"
            )
        raise Blocked(node, f"{cause} give --precision fp16 to drop this rounding")


def check_opset(scope: Scope, node: Node, dtype: int) -> None:
    """Raises Blocked if the model's operators cannot hold the type."""
    if dtype == TensorProto.BFLOAT16 and scope.document.opset < 13:
        raise Blocked(node, "BF16 needs opset 13: export with a later opset")


def _int8(core: Core, plain: Chains, wanted: bool, ranges: Ranges | None) -> Precision | None:
    source = core.evaluator.analysis.scope.producer(plain["q"][-1].tensor)
    if not wanted and (source is None or kind(source) != "DequantizeLinear"):
        return None
    steps = {reading.int8_step(core.evaluator.analysis, node) for node in core.rounding}
    if core.gains or core.output_gains or None in steps or len(steps) > 1:
        return None
    prob_step = steps.pop() if steps else 0.0
    chains = {part: stops for part, stops in follow(core, int8=True).items() if stops[-1].step}
    if not (wanted or prob_step or "out" in chains):
        return None
    units = {part: (peak or 1) / INT8_MAX for part, peak in (ranges or {}).items()}
    if not set("qkv") <= {*chains, *units}:
        return None
    notes = []
    if "out" not in chains and "out" not in units:
        # An average of V's rows stays within V's range.
        units["out"] = chains["v"][-1].unit
        notes.append("no QuantizeLinear follows, so the output is rounded with V's scale")
    if not prob_step and not ranges:
        notes.append("the probabilities have no Q/DQ nodes, and keep 8 bits")
    for part in plain.keys() - chains.keys():
        chains[part] = [dataclasses.replace(s, step=units[part] / s.scale) for s in plain[part]]
    return Precision(INT8, chains, tuple(notes), prob_step or 0.0)
