"""Where a tensor holds the sequences of a batch and their positions, followed across nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trt_fmha_plugin.graph.scope import Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.graph.symbolic.poly import ONE, ZERO, Index, Poly, Shape, Var, product
from trt_fmha_plugin.graph.symbolic.values import RESHAPES
from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.rewrite.tokens.labels import Labelling, labelling


class Digit(NamedTuple):
    """A counter in the index of an axis, as the sequence is in an axis of batch x heads."""

    axis: int
    stride: Poly


class TokenAxes(NamedTuple):
    """None if the tensor is the same for every sequence, or for every position."""

    sequence: Digit | None = None
    position: Digit | None = None


class Tokens:
    """The tokens of a batch of `batch` sequences with `length` positions each.

    A method that follows them across a node raises Unknown if the node may mix them.
    """

    def __init__(self, analysis: Analysis, batch: Poly, length: Poly) -> None:
        self.analysis, self.batch, self.length = analysis, batch, length
        self.sequence, self.position = Var("sequence", batch), Var("position", length)

    def is_whole(self, axes: TokenAxes) -> bool:
        """Whether such a tensor has values of its own for each token."""
        return axes.position is not None and (axes.sequence is not None or self.batch == 1)

    def in_layout(self, layout: Layout, dims: Shape, sizes: dict[str, int]) -> TokenAxes:
        """The axes of a plugin node's tensor, if its sequences and their lengths are ours."""
        lengths = {name: Poly(size) for name, size in sizes.items()}
        lengths |= {"b": self.batch, "s": self.length}
        found: dict[str, Digit] = {}
        for axis, (group, dim) in enumerate(zip(layout.groups, dims, strict=True)):
            for letter in set(group) & set("bs"):
                if dim != product(lengths[other] for other in group):
                    raise Unknown
                inner = group.partition(letter)[2]
                found[letter] = Digit(axis, product(lengths[other] for other in inner))
        axes = TokenAxes(found.get("b") if self.batch != 1 else None, found["s"])
        if not self.is_whole(axes):
            raise Unknown
        return axes

    def forward(self, node: Node, place: int, axes: TokenAxes) -> TokenAxes:
        """Those of a node's outputs, given those of one input."""
        before, after = self._dims(arg(node, place)), self._dims(result(node))
        if self.reshapes(node):
            if place:
                raise Unknown
            return self.reshaped(axes, before, after)
        labels = self._labelling(node)

        def moved(digit: Digit) -> Digit:
            axis = labels.inputs[place][digit.axis] if place in labels.inputs else None
            if axis is None or axis not in labels.free or after[axis] != before[digit.axis]:
                raise Unknown
            return Digit(axis, digit.stride)

        return TokenAxes(*(digit and moved(digit) for digit in axes))

    def backward(self, node: Node, axes: TokenAxes) -> list[TokenAxes]:
        """Those of each input of a node, given those of its outputs."""
        after, inputs = self._dims(result(node)), [TokenAxes()] * len(node.inputs)
        if self.reshapes(node):
            return [self.reshaped(axes, after, self._dims(arg(node))), *inputs[1:]]
        labels = self._labelling(node)
        if any(digit.axis not in labels.free for digit in axes if digit):
            raise Unknown

        def moved(digit: Digit, place: int) -> Digit | None:
            if digit.axis not in labels.inputs[place]:
                return None
            axis = labels.inputs[place].index(digit.axis)
            dim = self._dims(arg(node, place))[axis]
            if dim not in (ONE, after[digit.axis]):
                raise Unknown
            return None if dim == 1 else Digit(axis, digit.stride)

        for place in labels.inputs:
            inputs[place] = TokenAxes(*(digit and moved(digit, place) for digit in axes))
        return inputs

    def reshapes(self, node: Node) -> bool:
        """Whether the node keeps its first input's elements, and their order."""
        if kind(node) != "Slice":
            return kind(node) in RESHAPES
        before, after = self.analysis[arg(node)], self.analysis[result(node)]
        return after.offsets is not None and before.dims == after.dims

    def picks_last(self, node: Node, axes: TokenAxes) -> bool:
        """Whether the node takes just each sequence's last token from [batch, length, ...]."""
        if kind(node) not in ("Gather", "Slice") or axes != (Digit(0, ONE), Digit(1, ONE)):
            return False
        (batch, length, *rest), after = self._dims(arg(node)), self.analysis[result(node)]
        if (batch, length) != (self.batch, self.length):
            return False
        if kind(node) == "Slice":
            starts = (ZERO, length - 1, *[ZERO] * len(rest))
            return after.offsets == starts and after.dims == (batch, ONE, *rest)
        call = self.analysis.call(node)
        return call.axis() == 1 and call.values(1) in ([Poly(-1)], [length - 1])

    def flat_strides(self, axes: TokenAxes, dims: Shape) -> list[Poly | None]:
        """How far apart neighbouring sequences, and neighbouring positions, lie in memory."""
        return [digit and digit.stride * product(dims[digit.axis + 1 :]) for digit in axes]

    def index(self, axes: TokenAxes, dims: Shape) -> Index:
        """Any element of the token (`sequence`, `position`) in such a tensor."""
        entries = []
        for axis, dim in enumerate(dims):
            pairs = zip(axes, (self.sequence, self.position), strict=True)
            own = [(digit.stride, var) for digit, var in pairs if digit and digit.axis == axis]
            if len(own) == 2 and own[1][0].divide(own[0][0] * own[0][1].extent) is None:
                own.reverse()
            entry, covered = ZERO, ONE
            for part, (stride, var) in enumerate([*own, (dim, None)]):
                if (gap := _exactly(stride, covered)) != 1:
                    entry += Poly(Var(f"feature{axis}.{part}", gap)) * covered
                if var is not None:
                    entry, covered = entry + Poly(var) * stride, stride * var.extent
            entries.append(entry)
        return tuple(entries)

    def without_tokens(self, axes: TokenAxes, dims: Shape) -> list[Poly]:
        """The shape with one sequence of one position."""
        rest = list(dims)
        for digit, extent in zip(axes, (self.batch, self.length), strict=True):
            if digit:
                rest[digit.axis] = _exactly(rest[digit.axis], extent)
        return rest

    def factors(self, length: Poly) -> tuple[list[int], int]:
        """The mask's dynamic axes and the number whose product is a length. May raise Unknown."""
        axes = []
        for axis, extent in enumerate((self.batch, self.length)):
            while extent.size is None and (rest := length.divide(extent)) and rest != 0:
                length = rest
                axes.append(axis)
        if length.size is None:
            raise Unknown
        return axes, length.size

    def reshaped(self, axes: TokenAxes, before: Shape, after: Shape) -> TokenAxes:
        """The axes of the same memory in another shape."""
        pairs = zip(self.flat_strides(axes, before), (self.batch, self.length), strict=True)
        return TokenAxes(
            *(None if step is None else _locate(step, size, after) for step, size in pairs)
        )

    def _labelling(self, node: Node) -> Labelling:
        try:
            return labelling(self.analysis.call(node), len(self._dims(result(node))))
        except (ArithmeticError, LookupError, ValueError) as error:  # a malformed node
            raise Unknown from error

    def _dims(self, name: str) -> Shape:
        return self.analysis[name].dims


def _exactly(total: Poly, part: Poly) -> Poly:
    if (quotient := total.divide(part)) is None:
        raise Unknown
    return quotient


def _locate(stride: Poly, extent: Poly, dims: Sequence[Poly]) -> Digit:
    """The one axis that holds a whole counter of this stride in memory."""
    for axis, dim in enumerate(dims):
        inner = stride.divide(product(dims[axis + 1 :]))
        if inner is not None and dim.divide(inner * extent) is not None:
            return Digit(axis, inner)
    raise Unknown
