"""Follows one element through operators that only move data."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass

from trt_fmha_plugin.graph.scope import Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.graph.symbolic.poly import (
    ONE,
    ZERO,
    Index,
    Poly,
    Shape,
    Var,
    product,
    variables_of,
)
from trt_fmha_plugin.graph.symbolic.values import RESHAPES

# These keep every element exactly once.
PERMUTATIONS = (*RESHAPES, "Transpose")
# These give only values that their first input holds.
MOVERS = (*PERMUTATIONS, "Expand", "Tile", "Slice", "Split", "Gather", "GatherND", "GatherElements")


class Refine(Exception):
    """A variable spans two axes elsewhere: start again with it split at `inner`."""

    def __init__(self, var: Var, inner: Poly) -> None:
        super().__init__(var.label)
        self.var = var
        self.inner = inner


@dataclass(frozen=True)
class Element:
    """A tensor and a symbolic position in it."""

    tensor: str
    index: Index


@dataclass(frozen=True)
class Run:
    """An index that walks a contiguous range of an axis: its start, and its digits in order."""

    offset: Poly
    digits: tuple[Var, ...]

    @property
    def length(self) -> Poly:
        """The length of the range."""
        return extent(self.digits)


@functools.lru_cache(maxsize=1024)
def extent(digits: tuple[Var, ...]) -> Poly:
    """The number of combinations of some variables."""
    return product(var.extent for var in digits)


def flatten(index: Sequence[Poly], shape: Sequence[Poly]) -> Poly:
    """The row-major position of an element."""
    flat = ZERO
    for entry, dim in zip(index, shape, strict=True):
        flat = flat * dim + entry
    return flat


def position(digits: Sequence[Var]) -> Poly:
    """The index that some variables spell, outermost first."""
    return flatten([Poly(var) for var in digits], [var.extent for var in digits])


@functools.lru_cache(maxsize=1024)
def runs(index: Index) -> tuple[Run, ...]:
    """Each entry as a Run; raises Unknown if slicing and transposing cannot reach the elements."""
    found, seen = [], set[Var]()
    for entry in index:
        digits: list[Var] = []
        stride = ONE
        while entry.variables:
            var = next((v for v in sorted(entry.variables) if entry.split(v)[0] == stride), None)
            if var is None or var in seen:
                raise Unknown
            seen.add(var)
            digits.insert(0, var)
            entry, stride = entry.split(var)[1], stride * var.extent
        found.append(Run(entry, tuple(digits)))
    return tuple(found)


class Indexer:
    """Maps indices across nodes. It asks to split any variable that is not `whole`."""

    def __init__(self, analysis: Analysis, whole: Container[Var]) -> None:
        self.analysis = analysis
        self._whole = whole

    def operand(self, node: Node, place: int, index: Index) -> Element:
        """The element of an input that broadcasts to an element of the output."""
        name = arg(node, place)
        shape = self.analysis[name].dims
        entries = index[len(index) - len(shape) :]
        return Element(
            name, tuple(ZERO if d == 1 else e for e, d in zip(entries, shape, strict=True))
        )

    def is_exact(self, node: Node, place: int) -> bool:
        """Whether each axis of an input is 1, or like the output's fixed or dynamic."""
        shape, output = self.analysis[arg(node, place)].dims, self.analysis[result(node)].dims
        pairs = zip(shape[::-1], output[::-1], strict=False)
        return all(a == 1 or a.size == b.size for a, b in pairs)

    def stretched_axes(self, node: Node, place: int) -> list[int]:
        """The dynamic axes of an input that may be 1 and broadcast, counted from the end."""
        strict, names = self.analysis.strict, (arg(node, place), result(node))
        shape, output = (self.analysis[name].dims for name in names)
        true_shape, true_output = (strict[name].shape or () for name in names)
        known = min(len(true_shape), len(true_output))
        return [
            axis
            for axis in range(-len(shape), 0)
            if (shape[axis].size is None and output[axis].size is not None)
            or (-axis <= known and strict.lengths.may_stretch(true_shape[axis], true_output[axis]))
        ]

    def back(self, node: Node, element: Element) -> Element:
        """The input element that a node copies to `element`; raises Unknown if it does more."""
        op, index, info = kind(node), element.index, self.analysis[element.tensor]
        source = arg(node)
        if op == "Identity" or (op == "Dropout" and self.drops_nothing(node, element.tensor)):
            return Element(source, index)
        if op in RESHAPES:
            return Element(source, self.reshape(index, info.dims, self.analysis[source].dims))
        if op == "Transpose":
            perm = list(node.attrs.get("perm", range(len(index))[::-1]))
            return Element(source, tuple(index[perm.index(axis)] for axis in range(len(index))))
        if op == "Expand" and self.is_exact(node, 0) and not self.stretched_axes(node, 0):
            return self.operand(node, 0, index)
        if op in ("Slice", "Split") and info.offsets is not None:
            return Element(source, tuple(a + b for a, b in zip(index, info.offsets, strict=True)))
        if op == "Tile":
            axes = zip(index, self.analysis[source].dims, info.dims, strict=True)
            entries = (e if dim == whole else self._divide(e, dim)[1] for e, dim, whole in axes)
            return Element(source, tuple(entries))
        if op == "Gather":
            call = self.analysis.call(node)
            axis, picks = call.axis(), call.integers(1) or []
            if len(picks) == 1:
                pick = Poly(picks[0]) + (call.dims()[axis] if picks[0] < 0 else 0)
                return Element(source, (*index[:axis], pick, *index[axis + len(call.dims(1)) :]))
            # Each entry so many times in a row, as in one way to repeat key heads.
            copies = picks.count(0)
            if (
                copies
                and len(call.dims(1)) == 1
                and picks == sorted([*range(len(set(picks)))] * copies)
            ):
                pick = self._divide(index[axis], Poly(copies))[0]
                return Element(source, (*index[:axis], pick, *index[axis + 1 :]))
        if op == "Concat" and all(self._is_copy(tensor.name, source) for tensor in node.inputs):
            call = self.analysis.call(node)
            axis = call.axis()
            entry = self._divide(index[axis], call.dims()[axis])[1]
            return Element(source, (*index[:axis], entry, *index[axis + 1 :]))
        raise Unknown

    def _is_copy(self, name: str, other: str) -> bool:
        """Whether two names are one tensor, or the same view of one."""
        nodes = [self.analysis.scope.producer(x) for x in (name, other)]
        views = {arg(node) if node and kind(node) in RESHAPES else None for node in nodes}
        same_view = len(views) == 1 and None not in views
        return name == other or (
            same_view and self.analysis[name].dims == self.analysis[other].dims
        )

    def forward(self, node: Node, index: Index) -> Element:
        """Where one of PERMUTATIONS puts an element of its input."""
        if kind(node) == "Transpose":
            perm = node.attrs.get("perm", range(len(index))[::-1])
            return Element(result(node), tuple(index[axis] for axis in perm))
        before, after = self.analysis[arg(node)].dims, self.analysis[result(node)].dims
        return Element(result(node), self.reshape(index, before, after))

    def across(self, nodes: Sequence[Node], element: Element, *, forward: bool) -> Element:
        """Through a row of PERMUTATIONS, inside which even a whole variable may span two axes."""
        free, index = Indexer(self.analysis, ()), element.index
        splits: list[tuple[Refine, Var, Var]] = []
        for node in nodes:
            while True:
                try:
                    source = Element(result(node), index)
                    element = free.forward(node, index) if forward else free.back(node, source)
                    break
                except Refine as refine:
                    var, inner = refine.var, refine.inner
                    outer = Var(f"{var.label}/", var.extent.divide(inner) or ONE)
                    splits.append((refine, outer, rest := Var(f"{var.label}%", inner)))
                    index = tuple(x.substitute({var: position((outer, rest))}) for x in index)
            index = element.index
        for split, outer, rest in reversed(splits):
            joined = Poly(split.var) - Poly(outer) * split.inner
            index = tuple(entry.substitute({rest: joined}) for entry in index)
            if outer in variables_of(index):
                is_own = any(split.var in parts for _, *parts in splits)
                raise Unknown if is_own or split.var in self._whole else split
        return Element(element.tensor, index)

    def drops_nothing(self, node: Node, output: str) -> bool:
        """Whether a Dropout is in inference mode, and `output` is its copy of the input."""
        training = bool(arg(node, 2)) and self.analysis[arg(node, 2)].number != 0
        return output == result(node) and not training

    def reshape(self, index: Index, before: Shape, after: Shape) -> Index:
        """The same row-major position in another shape."""
        entries = [entry for entry, dim in zip(index, before, strict=True) if dim != 1]
        if [dim for dim in before if dim != 1] == [dim for dim in after if dim != 1]:
            return tuple(ZERO if dim == 1 else entries.pop(0) for dim in after)
        flat, moved = flatten(index, before), [ZERO] * len(after)
        axes = [axis for axis, dim in enumerate(after) if dim != 1]
        for axis in axes[:0:-1]:
            flat, moved[axis] = self._divide(flat, after[axis])
        if axes:
            moved[axes[0]] = flat
        return tuple(moved)

    def _divide(self, flat: Poly, dim: Poly) -> tuple[Poly, Poly]:
        """The quotient and remainder, proved for every index."""
        quotient, rest, strides = ZERO, flat, {}
        for var in sorted(flat.variables):
            stride, rest = rest.split(var)
            if (whole := stride.divide(dim)) is not None:
                quotient += whole * Poly(var)
            else:
                strides[var] = stride
        if rest.size is not None and dim.size:
            quotient += rest.size // dim.size
        elif (whole := rest.divide(dim)) is not None:
            quotient += whole
        remainder = flat - quotient * dim
        if remainder.never_negative() and (dim - 1 - remainder).never_negative():
            return quotient, remainder
        for var, stride in strides.items():
            inner = dim.divide(stride)
            outer = inner and var.extent.divide(inner)
            if var not in self._whole and inner and outer and ONE not in (inner, outer):
                raise Refine(var, inner)
        raise Unknown
