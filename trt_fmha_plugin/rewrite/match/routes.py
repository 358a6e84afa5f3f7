"""The tensors through which Q, K and V reach their products, and the result leaves them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trt_fmha_plugin.graph.scope import Node, arg, kind, result
from trt_fmha_plugin.graph.small_floats import FP8, held
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.graph.symbolic.indexing import PERMUTATIONS, Element, Indexer, runs
from trt_fmha_plugin.graph.symbolic.poly import Index, Shape
from trt_fmha_plugin.rewrite.match import reading
from trt_fmha_plugin.rewrite.match.core import Core

_MAX_STOPS = 48


@dataclass(frozen=True)
class Stop:
    """A tensor on the way to or from a product. The product sees its element times `scale`."""

    tensor: str
    shape: Shape
    index: Index
    scale: float = 1.0
    # What one unit of the node's own input or output is worth in this tensor. It differs from 1
    # only for 8 bits, and is 0 where the graph's rounding does not apply to this tensor.
    step: float = 1.0

    @property
    def unit(self) -> float:
        """What one unit of the node's input or output is worth to the product."""
        return self.scale * self.step


# The stops of "q", "k", "v" and "out", nearest to the products first.
Chains = Mapping[str, Sequence[Stop]]


def follow(core: Core, narrow: int = 0) -> Chains:
    """With INT8 or FP8 as `narrow`, the routes pass the graph's Q/DQ nodes and take their steps."""
    indexer = core.evaluator.indexer
    return {
        "q": _walk_back(indexer, core.q, narrow, scales=True),
        "k": _walk_back(indexer, core.k, narrow, scales=True),
        "v": _walk_back(indexer, core.v, narrow, scales=bool(narrow)),
        "out": _walk_forward(indexer, core.out, narrow),
    }


def _walk_back(indexer: Indexer, element: Element, narrow: int, *, scales: bool) -> list[Stop]:
    analysis, stops, scale, step = indexer.analysis, list[Stop](), 1.0, float(not narrow)
    with contextlib.suppress(Unknown):
        while len(stops) < _MAX_STOPS:
            runs(element.index)
            info, node = analysis[element.tensor], analysis.scope.producer(element.tensor)
            if not step and node is not None and kind(node) == "Concat":
                step = _joined_step(analysis, node, narrow)
            stops.append(Stop(element.tensor, info.dims, element.index, scale, step))
            if node is None:
                break
            if reading.is_float_cast(analysis, node):
                element = Element(arg(node), element.index)
            elif scaled := scales and _scaled_input(indexer, node, element.index):
                element, factor = scaled
                scale, step = scale * factor, step / factor if narrow else step
                # In the tensor's own type, the step needs no Cast between projection and Q node.
                if narrow == FP8 and math.isclose(
                    near := held(step, info.dtype), step, rel_tol=2**-8
                ):
                    step = near
            elif own := narrow and reading.step(analysis, node, narrow):
                if not (crossed := _cross(scale, step, own, info.dtype != narrow)):
                    break
                scale, step = crossed
                element = Element(arg(node), element.index)
            else:
                element = indexer.back(node, element)
    return stops


def _joined_step(analysis: Analysis, concat: Node, narrow: int) -> float:
    """The step of the DQ nodes that give all the parts, as of a past and a new K; or else 0."""
    steps = set()
    for tensor in concat.inputs:
        node = analysis.scope.producer(tensor.name)
        while node is not None and kind(node) in PERMUTATIONS:
            node = analysis.scope.producer(arg(node))
        widens = node is not None and analysis[result(node)].dtype != narrow
        steps.add(node and widens and reading.step(analysis, node, narrow))
    return (len(steps) == 1 and steps.pop()) or 0.0


def _cross(scale: float, step: float, own: float, to_narrow: bool) -> tuple[float, float] | None:
    """The scale and step beyond a Q or DQ node of step `own`; None if an earlier step differs."""
    if not to_narrow:
        return scale / own, own
    return (scale * own, 1.0) if step == 0 or math.isclose(step, own) else None


def _scaled_input(indexer: Indexer, node: Node, index: Index) -> tuple[Element, float] | None:
    for side in (0, 1):
        if factor := reading.factor(indexer.analysis, node, side):
            return indexer.operand(node, 1 - side, index), factor
    return None


def _walk_forward(indexer: Indexer, element: Element, narrow: int) -> list[Stop]:
    analysis, stops, scale, step = indexer.analysis, list[Stop](), 1.0, float(not narrow)
    with contextlib.suppress(Unknown):
        while len(stops) < _MAX_STOPS:
            runs(element.index)
            shape = analysis[element.tensor].dims
            stops.append(Stop(element.tensor, shape, element.index, scale, step))
            readers = reading.readers(analysis.scope, element.tensor)
            if len(readers) != 1 or element.tensor in analysis.scope.outputs:
                break
            (node,) = readers
            if reading.is_float_cast(analysis, node):
                element = Element(result(node), element.index)
            elif kind(node) in PERMUTATIONS:
                element = indexer.forward(node, element.index)
            elif own := narrow and reading.step(analysis, node, narrow):
                to_narrow = analysis[result(node)].dtype == narrow
                if not (crossed := _cross(scale, step, own, to_narrow)):
                    break
                scale, step = crossed
                element = Element(result(node), element.index)
            else:
                break
    # TensorRT gives the next layer 8 bits only if the graph's own DequantizeLinear feeds it.
    last = analysis.scope.producer(stops[-1].tensor)
    return stops[:-1] if last is not None and kind(last) == "DequantizeLinear" else stops
