"""What is known about a tensor, and the equalities between lengths that a graph enforces."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from trt_fmha_plugin.graph.scope import Node, arg, result
from trt_fmha_plugin.graph.symbolic.poly import ONE, Index, Poly, Shape, Symbol, product

HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOATS = (*HALVES, TensorProto.FLOAT, TensorProto.DOUBLE)
FP8S = tuple(code for name, code in TensorProto.DataType.items() if name.startswith("FLOAT8E"))
WIDE_INTEGERS = (TensorProto.INT32, TensorProto.INT64)


class Unknown(Exception):
    """Nothing can be proved about this shape, value or element."""


@dataclass(frozen=True)
class Info:
    """A tensor's element type (0 if unknown), shape, and for a small one its values."""

    dtype: int = 0
    shape: Shape | None = None
    # An array of Poly.
    value: NDArray[Any] | None = None
    # For a Slice or Split result with unit steps, where it starts in its input.
    offsets: Index | None = None
    # Whether it is computed from stored tensors alone.
    weight: bool = False

    @property
    def dims(self) -> Shape:
        """The shape; raises Unknown without one."""
        if self.shape is None:
            raise Unknown
        return self.shape

    @property
    def number(self) -> float | None:
        """The one number that every element of a small tensor holds."""
        values = set() if self.value is None else set(self.value.flat)
        return values.pop().number if len(values) == 1 else None


class Data(Symbol):
    """An element of a small tensor that the caller supplies, or that follows from one."""


class Lengths:
    """Makes symbols, and records which of them a graph forces to be equal.

    Every dynamic input axis starts with its own symbol: exporters copy whatever names they are
    given, and often the same name to axes that differ. Dynamic lengths that meet in a broadcast
    are taken to be equal, which lets the axes be followed through any export.

    `strict` lengths tell where that may be untrue. There, axes of one name share a symbol, and
    any other input axis may be 1 until a node rules that out. An axis of a mask is either as long
    as the others of its name, or 1.

    Without `guesses`, a broadcast makes no lengths equal, not even those that the graph computes.
    """

    def __init__(self, outer: Lengths | None = None, *, strict: bool = False) -> None:
        self.strict: bool = outer.strict if outer else strict
        self.guesses: bool = outer.guesses if outer else True
        # If strict: the input axes and the lengths that follow from them, with what each follows.
        self._origins: dict[Symbol, tuple[Poly, ...]] = outer._origins if outer else {}
        # The lengths that are broadcast against each other to give a symbol.
        self.broadcasts: dict[Symbol, tuple[Poly, ...]] = outer.broadcasts if outer else {}
        # The lengths that are either 1 or equal to another.
        self._full: dict[Symbol, Poly] = outer._full if outer else {}
        # If strict: the axes of the inputs that only mask.
        self.of_masks: set[Symbol] = outer.of_masks if outer else set()
        # The lengths that convolutions, pooling and resizing make.
        self.resampled: set[Symbol] = outer.resampled if outer else set()
        self._symbols: dict[Hashable, Symbol] = outer._symbols if outer else {}
        self._names: dict[Symbol, str] = outer._names if outer else {}
        # What a body enforces holds only while it runs.
        self.equal: dict[Symbol, Poly] = dict(outer.equal) if outer else {}
        # Those of them that only a broadcast suggests.
        self._guessed: set[Symbol] = set()
        # Lengths without which a Softmax has nothing to do.
        self.nonempty: set[Symbol] = set(outer.nonempty) if outer else set()

    def without_guesses(self) -> Lengths:
        """A copy with the same symbols, in which only the inputs' axes stay equal by a guess."""
        own = Lengths(strict=self.strict)
        own.guesses, own.nonempty = False, set(self.nonempty)
        own._symbols, own._names = dict(self._symbols), dict(self._names)
        guessed = self._guessed - self._names.keys()
        own.equal = {symbol: x for symbol, x in self.equal.items() if symbol not in guessed}
        return own

    def never_negative(self, poly: Poly) -> bool:
        """Whether a length is proved to be 0 or more while there is attention to compute."""
        shifted = {symbol: Poly(symbol) + 1 for symbol in poly.symbols if symbol in self.nonempty}
        return poly.substitute(shifted).never_negative()

    def symbol(self, *origin: Hashable, signed: bool = False, data: bool = False) -> Poly:
        """The same symbol whenever `origin` is the same."""
        if origin not in self._symbols:
            key = f"n{len(self._symbols):07}"
            self._symbols[origin] = (Data if data else Symbol)(key, signed=signed or data)
        return self.resolve(Poly(self._symbols[origin]))

    def input_axis(self, origin: Hashable, name: str, *, of_mask: bool = False) -> Poly:
        """The length of a dynamic input axis, whose declared name may be empty."""
        name = "" if name == "?" else name
        is_named = self.strict and bool(name)
        if is_named and not of_mask:
            origin = name
        length = self.symbol(origin)
        if is_named and of_mask:
            self._full[self._symbols[origin,]] = self.input_axis(name, name)
        if of_mask:
            self.of_masks.add(self._symbols[origin,])
        self._names[self._symbols[origin,]] = name
        if self.strict:
            self._origins[self._symbols[origin,]] = ()
        return length

    def sliced(self, dim: Poly, start: Poly, stop: Poly, unclamped: Poly) -> Poly:
        """The length of a slice that the end of its axis may shorten."""
        is_table = self.follows_inputs(unclamped) if self.guesses else dim != 1
        if dim.size is not None and is_table:
            return unclamped
        origin = ("slice", dim, start, stop)
        # A stop that is data is mostly the last position, which leaves the keys whole.
        if any(isinstance(s, Data) and s in start.symbols for s in unclamped.symbols):
            return self.counted(*origin)
        length = self.symbol(*origin)
        if self.follows_inputs(dim) and set(unclamped.symbols) <= self._origins.keys():
            self._origins[self._symbols[origin]] = (dim, unclamped)
            if start == 0 and self.at_most(dim) == unclamped:
                self._full[self._symbols[origin]] = unclamped
        return length

    def counted(self, *origin: Hashable) -> Poly:
        """A length that the graph counts out from numbers. Like an input's axis, it may be 1."""
        length = self.symbol(*origin)
        if self.strict:
            self._origins.setdefault(self._symbols[origin], ())
        return length

    def follows_inputs(self, length: Poly) -> bool:
        """Whether a strict length is dynamic, and its relation to the input axes is known."""
        return length.size is None and all(symbol in self._origins for symbol in length.symbols)

    def input_axes(self, length: Poly) -> set[Symbol]:
        """The input axes on which a strict length depends."""
        parts = [(symbol, self._origins.get(symbol)) for symbol in length.symbols]
        inner = [self.input_axes(x) for _, origins in parts for x in origins or ()]
        return {symbol for symbol, origins in parts if not origins}.union(*inner)

    def may_stretch(self, length: Poly, whole: Poly) -> bool:
        """Whether an axis of a strict length may be 1, and broadcast to `whole`."""
        return length != whole and self.follows_inputs(length) and _may_be_one(length)

    def resolve(self, poly: Poly) -> Poly:
        """In terms of the symbols that have not been eliminated."""
        while (simpler := poly.substitute(self.equal)) is not poly:
            poly = simpler
        return poly

    def require(self, left: Poly, right: Poly, *, constants: bool = True) -> bool:
        """Records that the graph fails unless both are equal; says whether that could be used."""
        difference = self.resolve(left - right)
        if difference == 0:
            return True
        for symbol in difference.symbols:
            while (smaller := difference.divide(Poly(symbol))) is not None:
                difference = smaller
        common = math.gcd(*(int(factor) for factor in difference.terms.values()))
        difference = difference.divide(Poly(common)) or difference
        ranked = [
            (s not in self._names, s not in self._origins, s in self._full, s)
            for s in difference.symbols
        ]
        for *_, symbol in sorted(ranked, reverse=True):
            slope, rest = difference.split(symbol)
            value = -rest * slope
            plausible = symbol not in self._names or value.never_negative()
            if slope in (1, -1) and plausible and (constants or value.number is None):
                self.equal[symbol] = value
                return True
        # Two sums, such as past and new tokens of K and of V, whose parts share their names.
        left, right = self.resolve(left), self.resolve(right)
        merged = self.namesakes(right, left.symbols)
        if right.substitute(merged) != left:
            return False
        self.equal.update(merged)
        return True

    def broadcast(self, left: Poly, right: Poly) -> Poly:
        """The length after broadcasting."""
        left, right = self.resolve(left), self.resolve(right)
        if left == 1 or right == 1 or left == right:
            return right if left == 1 else left
        if left.number is not None or right.number is not None:
            return right if left.number is None else left
        if self.at_most(left) == right or self.at_most(right) == left:
            return self.at_most(left)
        if self.follows_inputs(left) and self.follows_inputs(right):
            if firm := [length for length in (left, right) if not _may_be_one(length)]:
                self.require(firm[0], firm[-1], constants=False)
                return self.resolve(firm[0])
            return self._longer(left, right)
        is_resampled = self._meets_resampled(left, right) or self._meets_resampled(right, left)
        if is_resampled or not self.guesses:
            return self._longer(left, right)
        known = set(self.equal)
        if self.require(left, right, constants=False):
            self._guessed |= self.equal.keys() - known
            return self.resolve(left)
        return self.symbol("broadcast", left, right)

    def _meets_resampled(self, axis: Poly, other: Poly) -> bool:
        """Whether a strict axis of an input other than a mask meets a length unrelated to it."""
        is_free = self.strict and axis.symbol in self._names and axis.symbol not in self.of_masks
        return is_free and not self.resampled.isdisjoint(other.symbols)

    def at_most(self, length: Poly) -> Poly:
        """What a length is unless the axis of a mask is 1."""
        return self.resolve(self._full.get(length.symbol, length) if length.symbol else length)

    def _longer(self, left: Poly, right: Poly) -> Poly:
        """The broadcast of two strict lengths, either of which may be 1."""
        for symbol, parts in self.broadcasts.items():
            whole = self.resolve(Poly(symbol))
            if whole in (left, right) and {left, right} <= {whole, *map(self.resolve, parts)}:
                return whole
        members = [self.broadcasts.get(x.symbol, (x,)) if x.symbol else (x,) for x in (left, right)]
        parts = tuple(sorted({*members[0], *members[1]}, key=repr))
        length = self.symbol("longer", parts)
        symbol = self._symbols["longer", parts]
        self._origins[symbol] = self.broadcasts[symbol] = parts
        if self.at_most(left) == self.at_most(right):
            self._full[symbol] = self.at_most(left)
        return length

    def broadcast_shapes(self, shapes: Sequence[Shape]) -> Shape:
        """The shape after broadcasting."""
        dims = [ONE] * max(map(len, shapes))
        for shape in shapes:
            for axis in range(-len(shape), 0):
                pair = self.resolve(dims[axis]), self.resolve(shape[axis])
                if pair[0] == 1 or pair[0] == pair[1]:
                    dims[axis] = pair[1]
                elif any(self._mixes_batch(other, *pair) for other in shapes):
                    dims[axis] = self.symbol("broadcast", *pair)
                else:
                    dims[axis] = self.broadcast(*pair)
        return tuple(dims)

    def _mixes_batch(self, shape: Shape, left: Poly, right: Poly) -> bool:
        """Whether these are a tensor's first axis and a later one: then one of them is just 1."""
        if len(shape) < 3 or left.size is not None or right.size is not None:
            return False
        first, *later = map(self.resolve, shape)
        return (left == first and right in later) or (right == first and left in later)

    def quotient(self, total: Poly, part: Poly) -> Poly | None:
        """`total / part` for a Reshape, which may take a length from any axis of its name."""
        if (exact := total.divide(part)) is not None:
            return exact
        merged = self.namesakes(part, total.symbols)
        exact = total.divide(part.substitute(merged))
        if exact is not None:
            self.equal.update(merged)
        return exact

    def namesakes(self, poly: Poly, others: Sequence[Symbol]) -> dict[Symbol, Poly]:
        """For each input axis in `poly` that `others` lacks, one there with its declared name."""
        named = {self._names.get(s): Poly(s) for s in others if s not in poly.symbols}
        return {
            symbol: named[name]
            for symbol in poly.symbols
            if symbol not in others and (name := self._names.get(symbol)) and name in named
        }


@dataclass(frozen=True)
class Call:
    """A node, with what is known about its inputs."""

    node: Node
    inputs: Sequence[Info]
    lengths: Lengths
    opset: int = 18

    def has(self, position: int) -> bool:
        """Whether an optional input is present."""
        return bool(arg(self.node, position))

    def dims(self, position: int = 0) -> Shape:
        """The shape of an input."""
        return self.inputs[position].dims

    def values(self, position: int) -> list[Poly]:
        """The elements of a small input."""
        value = self.inputs[position].value
        if value is None:
            raise Unknown
        return list(value.flat)

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        """A constant list that older opsets hold in an attribute; None if it is absent."""
        if attribute in self.node.attrs:
            return list(self.node.attrs[attribute])
        return list(sizes(self.values(position))) if self.has(position) else None

    def axis(self, default: int = 0) -> int:
        """The `axis` attribute, counted from the front of the first input."""
        axis = int(self.node.attrs.get("axis", default))
        return axis + len(self.dims()) if axis < 0 else axis

    def fresh(self, axis: int, output: int = 0) -> Poly:
        """A length of an output about which nothing is known."""
        return self.lengths.symbol(id(self.node), result(self.node, output), axis)


def _may_be_one(length: Poly) -> bool:
    """A multiple is not 1. Nor is a sum, as of past and new tokens, unless all that it meets is."""
    return list(length.terms.values()) == [1] or min(length.terms.values()) < 0


def sizes(shape: Sequence[Poly]) -> tuple[int, ...]:
    """Constant entries as numbers; raises Unknown for any other."""
    numbers = [entry.size for entry in shape]
    if None in numbers:
        raise Unknown
    return tuple(number or 0 for number in numbers)


def count(shape: Shape) -> int | None:
    """The number of elements, if it is constant."""
    lengths = [dim.size for dim in shape]
    return product(shape).size if None in lengths else math.prod(n or 0 for n in lengths)


def poly_array(entries: Sequence[Poly], shape: Sequence[int]) -> NDArray[Any]:
    """An array of Poly."""
    array = np.empty(len(entries), object)
    array[:] = entries
    return array.reshape(shape)
