"""Recognises the RMS norm of each head."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import numpy as np

from trt_fmha_plugin.graph.scope import Node, kind
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.rewrite.rope.elements import Elements, Numbers, Tensor, Tracer

_OPERATORS = ("RMSNormalization", "SimplifiedLayerNormalization")


@dataclass(frozen=True)
class Norm:
    """`gain` is a weight, with its element for each value of a head. None stands for ones."""

    epsilon: float
    gain: tuple[str, Numbers] | None


def find_norm(tracer: Tracer, heads: Elements) -> tuple[Norm, Elements]:
    """How [heads, size] elements were normalised, and what they were before. May raise Unknown."""
    finder, gain = _Finder(tracer), None
    node, inputs = finder.step(heads, "Mul", "Div", *_OPERATORS)
    weights = [x for x in inputs if tracer.analysis[x.name].weight]
    if weights and kind(node) != "Div":
        index = tracer.broadcast(weights[0], tracer.only_source(heads), heads.index)
        if (index != index[0]).any() or len(weights) > 1:
            raise Unknown
        gain = weights[0].name, index[0]
    if kind(node) in _OPERATORS:
        if gain is None:
            raise Unknown
        numbers = tracer.numbers(inputs[0])
        groups = _groups(numbers, [*range(tracer.analysis.call(node).axis(-1), numbers.ndim)])
        own = heads.index // groups.shape[1]
        if (
            np.ptp(own, axis=1).any()
            or numbers.size != tracer.numbers(tracer.only_source(heads)).size
        ):
            raise Unknown
        summed = tracer.origin(inputs[0], groups[own[:, 0]])
        before, epsilon = finder.operand(heads, inputs[0]), node.attrs.get("epsilon", 1e-5)
    else:
        if gain:
            heads = finder.operand(heads, next(x for x in inputs if x not in weights))
        before, variance = finder.quotient(heads)
        summed, epsilon = finder.mean_square(variance)
    is_own_head = np.array_equal(np.sort(before.index), np.sort(summed.index))
    if tracer.only_source(before) != tracer.only_source(summed) or not is_own_head:
        raise Unknown
    if not 0 <= epsilon < np.inf:
        raise Unknown
    return Norm(float(np.float32(epsilon)), gain), before


def _groups(numbers: Numbers, axes: list[int]) -> Numbers:
    """A row for each result of a reduction over these axes, with the elements that it takes."""
    last = np.moveaxis(numbers, axes, range(-len(axes), 0))
    return last.reshape(-1, np.prod(last.shape[-len(axes) :]))


class _Finder:
    """Each method goes back one step from [heads, size] elements, or raises Unknown."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def step(self, elements: Elements, *kinds: str) -> tuple[Node, list[Tensor]]:
        """The node that makes them, and its inputs."""
        tensor = self._tracer.only_source(elements)
        node = self._tracer.producer(tensor, *kinds)
        return node, self._tracer.inputs(node, tensor)

    def operand(self, elements: Elements, operand: Tensor) -> Elements:
        """What a pointwise node reads for them."""
        tracer = self._tracer
        index = tracer.broadcast(operand, tracer.only_source(elements), elements.index)
        return tracer.origin(operand, index)

    def quotient(self, elements: Elements) -> tuple[Elements, Elements]:
        """x and v of x / sqrt(v)."""
        node, inputs = self.step(elements, "Mul", "Div")
        left, right = (self.operand(elements, x) for x in inputs)
        if kind(node) == "Div":
            return left, self._base(right, 0.5)
        with contextlib.suppress(Unknown):
            return left, self._base(right, -0.5)
        return right, self._base(left, -0.5)

    def mean_square(self, variance: Elements) -> tuple[Elements, float]:
        """The elements whose mean square each head has, and the number that is added to it."""
        tracer = self._tracer
        _, inputs = self.step(variance, "Add")
        inputs.sort(key=lambda x: self._number(x) is not None)
        mean, epsilon = self.operand(variance, inputs[0]), self._number(inputs[1])
        node, (squares, *_) = self.step(mean, "ReduceMean")
        axes = tracer.analysis.call(node).integers(1, "axes")
        if epsilon is None or not axes or np.ptp(mean.index, axis=1).any():
            raise Unknown
        index = _groups(tracer.numbers(squares), axes)[mean.index[:, 0]]
        return self._base(tracer.origin(squares, index), 2), epsilon

    def _base(self, power: Elements, exponent: float) -> Elements:
        """The elements that give these when they are raised to the exponent."""
        node, inputs = self.step(power, "Div", "Mul", "Pow", "Reciprocal", "Sqrt")
        op, numbers = kind(node), list(map(self._number, inputs))
        if exponent < 0 and (op == "Reciprocal" or (op == "Div" and numbers[0] == 1)):
            return self._base(self.operand(power, inputs[-1]), -exponent)
        base = self.operand(power, inputs[0])
        is_square = op == "Mul" and base.key() == self.operand(power, inputs[1]).key()
        found = 2 if is_square else {"Pow": numbers[-1], "Sqrt": 0.5}.get(op)
        if found != exponent:
            raise Unknown
        return base

    def _number(self, tensor: Tensor) -> float | None:
        return self._tracer.analysis[tensor.name].number
