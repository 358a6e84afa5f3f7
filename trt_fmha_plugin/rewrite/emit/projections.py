"""Makes one product of the projections that share an input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.scope import Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.rewrite.emit.weights import Joiner, are_equal
from trt_fmha_plugin.rewrite.match.reading import QUANTISERS


@dataclass(frozen=True)
class Projection:
    """A product with a weight matrix, and the bias that follows it, if any."""

    product: Node
    weight: str
    bias: str


class Projections:
    """Those of one scope."""

    def __init__(self, builder: Builder, analysis: Analysis) -> None:
        self._build, self._analysis = builder, analysis
        self._joiner = Joiner(builder, analysis)

    def siblings(self, names: Sequence[str]) -> list[Projection]:
        """What makes each of these tensors, if all are projections of one input. Otherwise none."""
        found = [projection for name in names if (projection := self._projection(name))]
        forms = {(p.product.op, p.product.attrs.get("transB", 0)) for p in found}
        if len(found) < len(names) or len(forms) > 1:
            return []
        scope, source = self._analysis.scope, arg(found[0].product)
        return found if all(are_equal(scope, source, arg(p.product)) for p in found) else []

    def merge(
        self, siblings: Sequence[Projection], order: NDArray[np.int64] | None = None
    ) -> tuple[str, int]:
        """Their results side by side, and its type. Raises Unknown if the weights cannot join.

        With `order`, the result has those of the columns.
        """
        build, first = self._build, siblings[0].product
        transposed, dtype = first.attrs.get("transB", 0), self._analysis[siblings[0].weight].dtype
        inputs = [arg(first), self._joiner.join([p.weight for p in siblings], 1 - transposed)]
        if any(p.bias for p in siblings):
            widths = (self._analysis[result(p.product)].dims[-1].size or 0 for p in siblings)
            zeros = [build.constant([0] * width, dtype) for width in widths]
            biases = [p.bias or zero for p, zero in zip(siblings, zeros, strict=True)]
            inputs.append(self._joiner.join(biases, 0))
        if order is not None:
            axes = 1 - transposed, 0
            inputs[1:] = [self._taken(x, order, a) for x, a in zip(inputs[1:], axes, strict=False)]
        if first.op == "Gemm":
            return build.op("Gemm", *inputs, transB=transposed), dtype
        name = build.op("MatMul", *inputs[:2])
        return build.op("Add", name, inputs[2]) if inputs[2:] else name, dtype

    def _taken(self, name: str, order: NDArray[np.int64], axis: int) -> str:
        """Part of a joined weight. TensorRT folds a Gather, but not that of a quantised weight."""
        scope, source = self._analysis.scope, name
        if (tensor := scope.constant(name)) is not None:
            return scope.add_constant(scope.read(tensor).take(order, axis))
        while (node := scope.producer(source)) is not None:
            if kind(node) in QUANTISERS:
                raise Unknown
            source = arg(node)
        return self._build.op("Gather", name, order, axis=axis)

    def _projection(self, name: str) -> Projection | None:
        scope = self._analysis.scope
        node, bias = scope.producer(name), ""
        if node is not None and kind(node) == "Add":
            side = int(self._analysis[arg(node, 1)].weight)
            bias = arg(node, side)
            node = scope.producer(arg(node, 1 - side))
        if node is None or kind(node) not in ("MatMul", "Gemm") or (bias and arg(node, 2)):
            return None
        plain = {"alpha": 1, "beta": 1, "transA": 0}
        if any(node.attrs.get(key, value) != value for key, value in plain.items()):
            return None
        bias = bias or arg(node, 2)
        if not self._is_weight(arg(node, 1), 2) or (bias and not self._is_weight(bias, 1)):
            return None
        if bias and self._analysis[bias].dims != self._analysis[result(node)].dims[-1:]:
            return None
        return Projection(node, arg(node, 1), bias)

    def _is_weight(self, name: str, rank: int) -> bool:
        info = self._analysis[name]
        return info.weight and info.shape is not None and len(info.shape) == rank
