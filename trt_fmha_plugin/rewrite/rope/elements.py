"""Follows the elements of one token back through the nodes that only move them.

Such a node treats all tokens alike, so it is run on the numbers of one token's elements.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trt_fmha_plugin.graph.external_data import byte_size
from trt_fmha_plugin.graph.scope import Node, arg, kind
from trt_fmha_plugin.graph.symbolic.facts import FLOATS, Unknown, sizes
from trt_fmha_plugin.graph.symbolic.shapes import slice_ranges
from trt_fmha_plugin.rewrite.tokens.axes import TokenAxes, Tokens

Numbers = NDArray[np.int64]
# Stored tensors up to this size are told apart by their values, and larger ones by their names.
_COMPARED_BYTES = 4096


class Tensor(NamedTuple):
    """With the place of its tokens."""

    name: str
    axes: TokenAxes


@dataclass
class Elements:
    """Arrays of one shape. Each entry is `sign` times element `index` of a token in `source`."""

    source: Numbers  # counts in `Tracer.tensors`
    index: Numbers
    sign: Numbers

    def __getitem__(self, key: Any) -> Elements:
        return Elements(self.source[key], self.index[key], self.sign[key])

    def __setitem__(self, key: Any, other: Elements) -> None:
        self.source[key], self.index[key], self.sign[key] = other.source, other.index, other.sign

    def times(self, sign: Numbers | int) -> Elements:
        """A copy with other signs."""
        return Elements(self.source.copy(), self.index.copy(), self.sign * sign)

    def key(self) -> Hashable:
        """Equal only for the same elements."""
        return self.index.shape, self.source.tobytes(), self.index.tobytes(), self.sign.tobytes()


class Tracer:
    """For one packed sequence of tokens. A method raises Unknown where tokens may be mixed."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens, self.analysis, self.scope = tokens, tokens.analysis, tokens.analysis.scope
        self.tensors: list[Tensor] = []
        self._sources: dict[Hashable, int] = {}
        self._expressions: dict[Hashable, int] = {}
        self._values: dict[str, int] = {}
        for node in self.scope.nodes:
            if node.outputs[0].name not in self.scope.stored:
                self._number(node)

    def numbers(self, tensor: Tensor) -> Numbers:
        """The number of each of a token's elements, in the tensor's shape for one token."""
        shape = sizes(self.tokens.without_tokens(tensor.axes, self.analysis[tensor.name].dims))
        return np.arange(math.prod(shape)).reshape(shape)

    def at(self, tensor: Tensor, index: Numbers) -> Elements:
        """These elements themselves. Tensors that are computed alike share a source."""
        key = self._value(tensor.name), tensor.axes
        if key not in self._sources:
            self._sources[key] = len(self.tensors)
            self.tensors.append(tensor)
        return Elements(np.full_like(index, self._sources[key]), index.copy(), np.ones_like(index))

    def origin(self, tensor: Tensor, index: Numbers) -> Elements:
        """The earliest elements that these are copies of, apart from their signs and rounding."""
        if (node := self.scope.producer(tensor.name)) is not None:
            with contextlib.suppress(Unknown):
                return self._through(node, tensor, index)
        return self.at(tensor, index)

    def by_source(self, elements: Elements) -> Iterator[tuple[Tensor, NDArray[np.bool_]]]:
        """Each tensor among the elements, and the entries that it gives."""
        for source in np.unique(elements.source):
            yield self.tensors[source], elements.source == source

    def only_source(self, elements: Elements) -> Tensor:
        """The one tensor that holds all of them, with their signs."""
        if np.ptp(elements.source) or (elements.sign < 0).any():
            raise Unknown
        return self.tensors[int(elements.source.flat[0])]

    def producer(self, tensor: Tensor, *kinds: str) -> Node:
        """The node that makes a tensor, if it is of one of these kinds."""
        node = self.scope.producer(tensor.name)
        if node is None or kind(node) not in kinds or node.outputs[0].name != tensor.name:
            raise Unknown
        return node

    def inputs(self, node: Node, tensor: Tensor) -> list[Tensor]:
        """Those of the node that makes a tensor."""
        axes = self.tokens.backward(node, tensor.axes)
        return [Tensor(arg(node, place), own) for place, own in enumerate(axes)]

    def broadcast(self, operand: Tensor, tensor: Tensor, index: Numbers) -> Numbers:
        """The elements of an operand that a pointwise node reads for these of its result."""
        return np.broadcast_to(self.numbers(operand), self.numbers(tensor).shape).ravel()[index]

    def _through(self, node: Node, tensor: Tensor, index: Numbers) -> Elements:
        op, inputs, sign = kind(node), self.inputs(node, tensor), 1
        if op == "Mul":
            factors = [self.analysis[x.name].number for x in inputs]
            place = next((n for n, factor in enumerate(factors) if factor in (1, -1)), None)
            if place is None:
                raise Unknown
            inputs, sign = [inputs[1 - place]], int(factors[place] or 0)
        elif op == "Neg":
            sign = -1
        inputs = inputs if op == "Concat" else inputs[:1]
        if not all(x.axes.position and self.analysis[x.name].dtype in FLOATS for x in inputs):
            raise Unknown
        parts = list(map(self.numbers, inputs))
        starts = np.cumsum([0, *(part.size for part in parts)])
        parts = [part + start for part, start in zip(parts, starts, strict=False)]
        moved = self._moved(node, tensor, parts).ravel()[index]
        found = Elements(*(np.zeros_like(index) for _ in range(3)))
        for operand, start, stop in zip(inputs, starts, starts[1:], strict=False):
            if (own := (moved >= start) & (moved < stop)).any():
                found[own] = self.origin(operand, moved[own] - start)
        return found.times(sign)

    def _moved(self, node: Node, tensor: Tensor, parts: Sequence[Numbers]) -> Numbers:
        """What the node makes of one token."""
        op, call, first = kind(node), self.analysis.call(node), parts[0]
        shape = self.numbers(tensor).shape
        if self.tokens.reshapes(node) or op in ("Cast", "CastLike", "Neg"):
            return first
        if op in ("Expand", "Mul"):
            return np.broadcast_to(first, shape)
        if op == "Transpose":
            return first.transpose(node.attrs.get("perm"))
        if op == "Concat":
            return np.concatenate(parts, call.axis())
        if op == "Tile":
            return np.tile(first, sizes(call.values(1)))
        if op == "Split" and (offsets := self.analysis[tensor.name].offsets) is not None:
            (start,) = sizes([offsets[call.axis()]])
            return first.take(np.arange(shape[call.axis()]) + start, call.axis())
        if op == "Slice":
            ranges = [slice(None)] * first.ndim
            for axis, *ends, step in slice_ranges(call):
                start, stop = sizes(ends)
                ranges[axis] = slice(start, stop, step)
            return first[tuple(ranges)]
        if op == "Gather" and (indices := self.scope.constant(arg(node, 1))) is not None:
            return first.take(self.scope.read(indices), call.axis(), mode="wrap")
        raise Unknown

    def _number(self, node: Node) -> None:
        """Gives equal numbers to the results of equal nodes, such as each layer's own tables."""
        inputs = [self._value(tensor.name) for tensor in node.inputs]
        attributes = sorted(attribute.SerializeToString() for attribute in node.proto.attribute)
        key = (kind(node), node.op, len(node.outputs), *inputs, *attributes)
        for place, tensor in enumerate(node.outputs):
            is_copy = kind(node) == "Identity"
            self._values[tensor.name] = inputs[0] if is_copy else self._intern((key, place))

    def _value(self, name: str) -> int:
        if name not in self._values:
            stored = self.scope.constant(name)
            key: Hashable = name
            if stored is not None and byte_size(stored) <= _COMPARED_BYTES:
                key = stored.data_type, tuple(stored.dims), self.scope.read(stored).tobytes()
            self._values[name] = self._intern(key)
        return self._values[name]

    def _intern(self, key: Hashable) -> int:
        return self._expressions.setdefault(key, len(self._expressions))
