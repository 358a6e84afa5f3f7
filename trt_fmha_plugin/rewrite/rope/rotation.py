"""Recognises RoPE by what it does to each element, however it is spelt."""

from __future__ import annotations

from collections.abc import Hashable, Set
from dataclasses import dataclass

import numpy as np

from trt_fmha_plugin.graph.scope import kind
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.rewrite.rope.elements import Elements, Numbers, Tensor, Tracer

# The plugin's rotary_size is a multiple of this.
_MULTIPLE = 4


@dataclass(frozen=True)
class Rotation:
    """As FmhaKvAppend does it. The tables have one entry for each turned value of a head."""

    interleaved: bool
    cos: Elements
    sin: Elements

    def key(self) -> Hashable:
        """Equal only for the same rotation."""
        return self.interleaved, self.cos.key(), self.sin.key()


def find_rotation(
    tracer: Tracer, heads: Elements, activations: Set[str]
) -> tuple[Rotation, Elements]:
    """How [heads, size] elements were turned, and what they were before. May raise Unknown.

    `activations` are the tensors that depend on the tokens' values. The tables do not.
    """
    # Each turned element is values[0] * factors[0] + values[1] * factors[1].
    values, factors = ([heads.times(1) for _ in range(2)] for _ in range(2))
    turned = np.zeros(heads.index.shape, bool)
    for tensor, own in tracer.by_source(heads):
        try:
            terms = _terms(tracer, tensor, heads.index[own], activations)
        except Unknown:
            continue
        turned |= own
        for n, (value, factor) in enumerate(terms):
            values[n][own] = value.times(value.sign)
            factors[n][own] = factor.times(value.sign * heads.sign[own])
    size = int(turned[0].sum())
    if not size or size % _MULTIPLE or not turned[:, :size].all() or turned[:, size:].any():
        raise Unknown
    columns, before = np.arange(size), heads.times(1)
    first, second = (value[:, :size] for value in values)
    low, high = np.minimum(first.index, second.index), np.maximum(first.index, second.index)
    for distance in (size // 2, 1):
        leads = columns // distance % 2 == 0
        partner = np.where(leads, columns + distance, columns - distance)
        if np.array_equal(low, low[:, partner]) and np.array_equal(high, high[:, partner]):
            break
    else:
        raise Unknown
    # The tables may hold anything, so either of a pair can count as its first.
    is_own = first.index == np.where(leads, low, high)
    before[:, :size] = _either(is_own, first, second)
    if tracer.only_source(first) != tracer.only_source(second):
        raise Unknown
    one, other = (factor[:, :size] for factor in factors)
    cos, sin = _either(is_own, one, other), _either(~is_own, one, other)
    if len({(cos[head].key(), sin[head].key()) for head in range(len(low))}) > 1:
        raise Unknown
    return Rotation(distance == 1, cos[0], sin[0].times(np.where(leads, -1, 1))), before


def _either(condition: np.ndarray, chosen: Elements, other: Elements) -> Elements:
    result = other.times(1)
    result[condition] = chosen[condition]
    return result


def _terms(
    tracer: Tracer, total: Tensor, index: Numbers, activations: Set[str]
) -> list[tuple[Elements, Elements]]:
    """The value and the factor of each of the two products that these elements add up."""
    node, terms = tracer.producer(total, "Add", "Sub"), []
    for place, operand in enumerate(tracer.inputs(node, total)):
        products = tracer.origin(operand, tracer.broadcast(operand, total, index))
        values, factors = products.times(1), products.times(1)
        for product, own in tracer.by_source(products):
            pair = tracer.inputs(tracer.producer(product, "Mul"), product)
            pair.sort(key=lambda x: x.name not in activations)
            if [x.name in activations for x in pair] != [True, False] or not pair[1].axes.position:
                raise Unknown
            values[own], factors[own] = (
                tracer.origin(x, tracer.broadcast(x, product, products.index[own])) for x in pair
            )
        sign = -1 if place == 1 and kind(node) == "Sub" else 1
        terms.append((values, factors.times(sign * products.sign)))
    return terms
