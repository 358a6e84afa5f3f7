"""Keeps the values that pass through FP16 at the magnitudes that the original attention saw.

FP16 overflows at 65,504 and loses digits below 6e-5, so a factor cannot move across a cast freely.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import TensorProto

from trt_fmha_plugin.graph.scope import arg, kind
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.indexing import MOVERS
from trt_fmha_plugin.rewrite.match import reading
from trt_fmha_plugin.rewrite.match.core import Core
from trt_fmha_plugin.rewrite.match.layouts import Routes
from trt_fmha_plugin.rewrite.match.routes import Chains, Stop

FLOAT16 = TensorProto.FLOAT16
# Factors on the scores that suggest Q and K of a size that FP16 holds well.
_USUAL_SCALES = (2.0**-10, 2.0**4)
# A factor of more binary digits than this takes values near 1 to an end of FP16's range.
_USUAL_BITS = 13
# A softmax scale may be this much below 1 / sqrt(size), as where three products are summed.
_SCALE_SLACK = 0.5


def within_range(core: Core, chains: Chains, types: Mapping[str, int]) -> Chains:
    """The routes, without the stops that an FP16 node should not read."""
    narrow = [part for part in "qk" if types[part] == FLOAT16]
    return {**chains, **{part: _readable(core, chains[part]) for part in narrow}}


def range_notes(core: Core, routes: Routes, types: Mapping[str, int]) -> Iterator[str]:
    """Warnings where constants suggest that an operand is beyond FP16 as the product reads it."""
    analysis, remedy = core.evaluator.analysis, "is beyond FP16: give --precision bf16"
    for part in "qkv":
        name = routes.best[part].stop.tensor
        factor = _factor_before(analysis, name)
        if types[part] == FLOAT16 != analysis[name].dtype and abs(math.log2(factor)) > _USUAL_BITS:
            yield f"a factor of {factor:g} suggests that {part.upper()} {remedy}"
    scale = core.scale * gain_excess(core)
    if types["k"] == FLOAT16 != analysis[core.k.tensor].dtype and not _is_usual(scale):
        yield f"its scale of {scale:g} suggests that Q or K {remedy}"
    if types["q"] == FLOAT16 and not all(analysis[gain.tensor].weight for gain in core.gains):
        yield "Q takes a factor of unknown size: if that can overflow FP16, give --precision bf16"


def gain_excess(core: Core) -> float:
    """What to move from the tensors that scale Q into the scale, so that Q keeps its size."""
    scope, peak = core.evaluator.analysis.scope, 1.0
    for gain in core.gains:
        if (tensor := scope.constant(gain.tensor)) is None:
            # Its size is unknown, but an unusual constant beside it is there to undo it.
            return 1.0 if _is_usual(core.scale) else _softmax_scale(core) / abs(core.scale)
        sizes = np.abs(scope.read(tensor).astype(np.float64))
        peak *= sizes.max() if gain.node.op == "Mul" else 1 / (sizes.min() or math.inf)
    return float(peak) if 0 < peak < math.inf and not _softmax_scale(core) <= peak <= 1 else 1.0


def _factor_before(analysis: Analysis, name: str) -> float:
    """The size of the constant factors that a tensor has had since it was last computed."""
    total = 1.0
    while (node := analysis.scope.producer(name)) is not None:
        sides = [(side, reading.factor(analysis, node, side)) for side in (0, 1)]
        if scaled := [(arg(node, 1 - side), factor) for side, factor in sides if factor]:
            name, factor = scaled[0]
            total *= abs(factor)
        elif kind(node) in MOVERS or reading.is_float_cast(analysis, node):
            name = arg(node)
        else:
            break
    return total or 1.0


def _readable(core: Core, stops: Sequence[Stop]) -> list[Stop]:
    """A stop before a constant factor is read only if the cast to FP16 is as safe there."""
    kept, narrowed = list[Stop](), False
    for stop in stops:
        is_half = core.evaluator.analysis[stop.tensor].dtype == FLOAT16
        # Attention's own Q and K are those before the softmax scale, wherever that is applied.
        is_softmax_scale = _SCALE_SLACK * _softmax_scale(core) <= stop.scale < 1
        cancels = not _is_usual(core.scale) and _is_usual(core.scale * stop.scale)
        moves = (is_softmax_scale or cancels) and not narrowed
        readable = is_half or moves or math.isclose(stop.scale, 1, rel_tol=1e-6)
        kept.append(stop if readable else dataclasses.replace(stop, step=0.0))
        narrowed |= is_half
    while not kept[-1].step:
        kept.pop()
    return kept


def _softmax_scale(core: Core) -> float:
    return 1 / math.sqrt(core.depth.extent.size or 1)


def _is_usual(scale: float) -> bool:
    return _USUAL_SCALES[0] <= abs(scale) <= _USUAL_SCALES[1]
