"""The tensors through which Q, K and V reach their products, and the result leaves them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trt_fmha_plugin.rewrite import reading
from trt_fmha_plugin.rewrite.core import Core
from trt_fmha_plugin.rewrite.scope import Node, arg, kind, result
from trt_fmha_plugin.rewrite.symbolic.facts import Unknown
from trt_fmha_plugin.rewrite.symbolic.indexing import PERMUTATIONS, Element, Indexer, runs
from trt_fmha_plugin.rewrite.symbolic.poly import Index, Shape

_MAX_STOPS = 48


@dataclass(frozen=True)
class Stop:
    """A tensor on the way to or from a product. The product sees its element times `scale`."""

    tensor: str
    shape: Shape
    index: Index
    scale: float = 1.0
    # What one unit of the node's own input or output is worth in this tensor. It differs from 1
    # only for an INT8 node, and is 0 where the graph's rounding does not apply to this tensor.
    step: float = 1.0

    @property
    def unit(self) -> float:
        """What one unit of the node's input or output is worth to the product."""
        return self.scale * self.step


# The stops of "q", "k", "v" and "out", nearest to the products first.
Chains = Mapping[str, Sequence[Stop]]


def follow(core: Core, *, int8: bool = False) -> Chains:
    """With `int8`, the routes go on through the graph's own Q/DQ nodes, and take their steps."""
    indexer = core.evaluator.indexer
    return {
        "q": _walk_back(indexer, core.q, scales=True, int8=int8),
        "k": _walk_back(indexer, core.k, scales=True, int8=int8),
        "v": _walk_back(indexer, core.v, scales=int8, int8=int8),
        "out": _walk_forward(indexer, core.out, int8=int8),
    }


def _walk_back(indexer: Indexer, element: Element, *, scales: bool, int8: bool) -> list[Stop]:
    analysis, stops, scale, step = indexer.analysis, list[Stop](), 1.0, float(not int8)
    with contextlib.suppress(Unknown):
        while len(stops) < _MAX_STOPS:
            runs(element.index)
            shape = analysis[element.tensor].dims
            stops.append(Stop(element.tensor, shape, element.index, scale, step))
            node = analysis.scope.producer(element.tensor)
            if node is None:
                break
            if reading.is_float_cast(analysis, node):
                element = Element(arg(node), element.index)
            elif scaled := scales and _scaled_input(indexer, node, element.index):
                element, factor = scaled
                scale, step = scale * factor, step / factor if int8 else step
            elif own := int8 and reading.int8_step(analysis, node):
                if not (crossed := _cross(scale, step, own, kind(node) == "DequantizeLinear")):
                    break
                scale, step = crossed
                element = Element(arg(node), element.index)
            else:
                element = indexer.back(node, element)
    return stops


def _cross(scale: float, step: float, own: float, to_int8: bool) -> tuple[float, float] | None:
    """The scale and step beyond a Q or DQ node of step `own`; None if an earlier step differs."""
    if not to_int8:
        return scale / own, own
    return (scale * own, 1.0) if step == 0 or math.isclose(step, own) else None


def _scaled_input(indexer: Indexer, node: Node, index: Index) -> tuple[Element, float] | None:
    for side in (0, 1):
        if factor := reading.factor(indexer.analysis, node, side):
            return indexer.operand(node, 1 - side, index), factor
    return None


def _walk_forward(indexer: Indexer, element: Element, *, int8: bool) -> list[Stop]:
    analysis, stops, scale, step = indexer.analysis, list[Stop](), 1.0, float(not int8)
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
            elif own := int8 and reading.int8_step(analysis, node):
                if not (crossed := _cross(scale, step, own, kind(node) == "QuantizeLinear")):
                    break
                scale, step = crossed
                element = Element(result(node), element.index)
            else:
                break
    # TensorRT gives the next layer INT8 only if the graph's own DequantizeLinear feeds it.
    last = analysis.scope.producer(stops[-1].tensor)
    return stops[:-1] if last is not None and kind(last) == "DequantizeLinear" else stops
