"""Chooses the types in which a node computes and, in 8 bits, the step of each operand."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from onnx import TensorProto

from trt_fmha_plugin.graph.scope import Blocked, Node, Scope, kind
from trt_fmha_plugin.graph.small_floats import FP8, FP8_MAX
from trt_fmha_plugin.graph.symbolic.facts import FP8S, HALVES
from trt_fmha_plugin.rewrite.match import reading
from trt_fmha_plugin.rewrite.match.core import Core, Unshaped
from trt_fmha_plugin.rewrite.match.routes import Chains, follow

INT8 = TensorProto.INT8
INT8_MAX = 127
# The values of `rewrite`'s precision.
HALF_PRECISIONS: dict[str | None, int] = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
EIGHT_BITS = {"int8": "INT8", "fp8": "FP8", "block8": "block-scaled"}
# The largest magnitude that was seen in each of "q", "k", "v" and "out", at the products.
Ranges = Mapping[str, float]

# FP8 is as precise for small numbers as for large ones. So a measured range gets a margin, and
# ranges that are within a factor of each other share a step, and so one Q node.
_FP8_MARGIN, _FP8_SHARED = 2, 32
# The largest probability that a Q node can hold, if it is to neither clip them nor lose small ones.
_PROBABILITY_LIMITS = (0.99, 2.0)
_NO_SCALES = (
    "its scales are unknown: give --calibration, which measures the blocks outside If and Loop "
    "bodies, or --precision block8, which needs no scales"
)
_UNUSABLE_SCALES = "its scales cannot be applied: give --precision block8, which needs none"


@dataclass(frozen=True)
class Precision:
    """The type of each of "q", "k", "v" and "out", and the routes that suit them."""

    types: Mapping[str, int]
    chains: Chains
    notes: tuple[str, ...] = ()
    # For INT8, the step of the probabilities or 0.
    prob_step: float = 0.0
    # Whether the node quantises in blocks itself.
    on_the_fly: bool = False

    @property
    def uses_fp8(self) -> bool:
        """Whether it is one of the forms of docs/quantised.md."""
        return self.on_the_fly or self.types["v"] == FP8


def choose_precision(core: Core, wanted: str | None, ranges: Ranges | None) -> Precision:
    """8 bits if they are wanted or the graph quantises the block, and otherwise 16."""
    plain = follow(core)
    half = _half(core, plain, wanted)
    if wanted == "block8":
        notes = tuple(_replaced_rounding(core))
        return Precision(_alike(half), plain, notes, on_the_fly=True)
    if wanted in (None, "int8") and (int8 := _int8(core, plain, wanted == "int8", ranges)):
        return int8
    if wanted in (None, "fp8") and (fp8 := _fp8(core, plain, half, wanted == "fp8", ranges)):
        return fp8
    if wanted in (None, "int8"):
        _refuse_rounding(core)
    return _in_16_bits(core, plain, wanted, _NO_SCALES if ranges is None else _UNUSABLE_SCALES)


def choose_for_paging(core: Core) -> Precision:
    """16 bits, but for K and V if the graph rounds both to FP8, whose steps paging then finds."""
    plain = follow(core)
    precision, own = _in_16_bits(core, plain, None, ""), _quantised(core, FP8)
    if not own.keys() >= set("kv"):
        return precision
    types = {**precision.types, "k": FP8, "v": FP8}
    return Precision(types, {**plain, "k": own["k"], "v": own["v"]}, precision.notes)


def fall_back(core: Core, wanted: str | None, refusal: str) -> Precision:
    """16 bits, for a block that the plugin refuses in a form with FP8."""
    if not wanted and core.rounding:
        remedy = "give --precision fp16 to drop the rounding of the probabilities"
        raise Blocked(core.rounding[0], f"the plugin refuses it in FP8 ({refusal}): {remedy}")
    cause = f"the plugin refuses that ({refusal}): give --precision fp16 or bf16"
    return _in_16_bits(core, follow(core), wanted or "fp8", cause)


def check_opset(scope: Scope, node: Node, dtype: int) -> None:
    """Raises Blocked if the model's operators cannot hold the type."""
    if dtype == TensorProto.BFLOAT16 and scope.document.opset < 13:
        raise Blocked(node, "BF16 needs opset 13: export with a later opset")


def _alike(dtype: int) -> dict[str, int]:
    return dict.fromkeys(("q", "k", "v", "out"), dtype)


def _half(core: Core, plain: Chains, wanted: str | None) -> int:
    """The 16-bit type that is wanted, or else the block's own."""
    analysis = core.evaluator.analysis
    types = [analysis[stop.tensor].dtype for part in ("v", "q", "k", "out") for stop in plain[part]]
    if not all(types):
        raise Unshaped(core.softmax, "its element type is unknown: run ONNX shape inference first")
    if any(found not in (*HALVES, TensorProto.FLOAT) for found in types):
        raise Blocked(core.softmax, "it computes in a type other than FP32, FP16 or BF16")
    dtype = HALF_PRECISIONS.get(wanted) or next(x for x in (*types, HALVES[0]) if x in HALVES)
    check_opset(analysis.scope, core.softmax, dtype)
    return dtype


def _in_16_bits(core: Core, plain: Chains, wanted: str | None, cause: str) -> Precision:
    dropped = {"scores": core.score_rounding, "probabilities": core.rounding}
    notes = [f"the {what} are no longer quantised" for what, nodes in dropped.items() if nodes]
    if wanted in EIGHT_BITS:
        notes.append(f"it is not {EIGHT_BITS[wanted]}, as {cause}")
    return Precision(_alike(_half(core, plain, wanted)), plain, tuple(notes))


def _replaced_rounding(core: Core) -> Iterator[str]:
    if core.score_rounding:
        yield "the scores are no longer quantised"
    if core.rounding:
        yield "the probabilities are rounded to FP8 before they are normalised, instead of after"


def _refuse_rounding(core: Core) -> None:
    """Raises Blocked if Q/DQ nodes lie between the products, where a 16-bit node has none."""
    for node in (*core.score_rounding, *core.rounding)[:1]:
        is_fp8 = reading.quantised_type(core.evaluator.analysis, node) in FP8S
        if core.score_rounding:
            cause = "the plugin cannot round scores: quantise only the products' inputs"
        elif is_fp8:
            cause = (
                "it rounds the probabilities to FP8, and an FP8 node needs them, Q, K and V as "
                "E4M3 with one scale each, theirs about 1/448: quantise so"
            )
        else:
            cause = (
                "it quantises the probabilities, and an INT8 node needs them, Q, K and V as INT8 "
                "with one scale each and zero point 0: quantise so"
            )
        remedy = "--precision fp16" + " or fp8" * is_fp8
        raise Blocked(node, f"{cause}, or give {remedy} to drop this rounding")


def _quantised(core: Core, narrow: int) -> Chains:
    """The routes on which the graph itself rounds to that type."""
    return {part: stops for part, stops in follow(core, narrow).items() if stops[-1].step}


def _with_units(plain: Chains, units: Mapping[str, float]) -> Chains:
    return {
        part: [dataclasses.replace(stop, step=unit / stop.scale) for stop in plain[part]]
        for part, unit in units.items()
    }


def _int8(core: Core, plain: Chains, wanted: bool, ranges: Ranges | None) -> Precision | None:
    source = core.evaluator.analysis.scope.producer(plain["q"][-1].tensor)
    if core.score_rounding or not (wanted or (source and kind(source) == "DequantizeLinear")):
        return None
    steps = {reading.step(core.evaluator.analysis, node, INT8) for node in core.rounding}
    if core.gains or core.output_gains or None in steps or len(steps) > 1:
        return None
    prob_step = steps.pop() if steps else 0.0
    chains = _quantised(core, INT8)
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
    chains = {**_with_units(plain, units), **chains}
    return Precision(_alike(INT8), chains, tuple(notes), prob_step or 0.0)


def _fp8(
    core: Core, plain: Chains, half: int, wanted: bool, ranges: Ranges | None
) -> Precision | None:
    """Both products in FP8, or an FP8 cache if the graph quantises only K and V."""
    analysis = core.evaluator.analysis
    source = analysis.scope.producer(plain["k"][-1].tensor)
    if not (wanted or (source and (source.op == "Concat" or reading.step(analysis, source, FP8)))):
        return None
    own = dict(_quantised(core, FP8))
    if core.output_gains:
        own.pop("out", None)
    chains = {**_with_units(plain, _fp8_units(plain, ranges) if ranges else {}), **own}
    notes = list(_replaced_rounding(core))
    if chains.keys() >= set("qkv") and not core.gains and (wanted or _rounds_as_fp8(core)):
        narrow = chains
    elif own.keys() >= set("kv") and not notes and (wanted or "q" not in own):
        narrow = {part: own[part] for part in "kv"}
        remedy = "give --calibration, or leave --precision out to accept this"
        notes += [f"only K and V are FP8, as Q has no usable scale: {remedy}"] * wanted
    elif own.keys() >= set("qkv") and not (notes or wanted or core.gains):
        note = "its probabilities have no Q/DQ nodes, so it is FP8 only with --precision fp8"
        return Precision(_alike(half), plain, (note,))
    else:
        return None
    return Precision(_alike(half) | dict.fromkeys(narrow, FP8), {**plain, **narrow}, tuple(notes))


def _rounds_as_fp8(core: Core) -> bool:
    """Whether all that the graph rounds between the products is what an FP8 node does too."""
    steps = [reading.step(core.evaluator.analysis, node, FP8) or 0 for node in core.rounding]
    low, high = _PROBABILITY_LIMITS
    fits = all(low <= step * FP8_MAX <= high for step in steps)
    return bool(steps) and fits and not core.score_rounding


def _fp8_units(plain: Chains, ranges: Ranges) -> dict[str, float]:
    """At the start of each route the step is a power of two, which every type holds."""
    peaks = {part: ranges[part] / plain[part][-1].scale for part in "qkv"}
    largest, units = max(peaks.values()) or 1, {}
    for part, peak in peaks.items():
        top = peak if 0 < peak * _FP8_SHARED < largest else largest
        units[part] = fp8_step(top) * plain[part][-1].scale
    return units


def fp8_step(peak: float) -> float:
    """The power of two with which FP8 holds values up to a measured peak."""
    return 2.0 ** math.ceil(math.log2(peak * _FP8_MARGIN / FP8_MAX))
