"""What convolutions and tables of positions demand of the lengths that reach them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from trt_fmha_plugin.graph.scope import Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import Call, Lengths, Unknown, sizes
from trt_fmha_plugin.graph.symbolic.poly import ZERO, Poly, Symbol
from trt_fmha_plugin.graph.symbolic.shapes import slice_ranges
from trt_fmha_plugin.graph.symbolic.values import RESHAPES

Nodes = Sequence[tuple[Analysis, Node]]


@dataclass(frozen=True)
class _Window:
    """One axis of a convolution or a pooling: after = (before + gain - 1) // stride + 1."""

    lengths: Lengths
    before: Poly
    after: Poly
    gain: int
    stride: int


def require_square(lengths: Lengths, left: Poly, right: Poly) -> None:
    """If equal lengths fix only the area of a grid, such as 196 patches, takes it for a square."""
    difference = lengths.resolve(left - right)

    def at(side: int) -> int:
        return difference.substitute(dict.fromkeys(difference.symbols, Poly(side))).size or 0

    if len(difference.symbols) <= 2 and at(1) != at(0):
        side = math.isqrt(max(0, at(0) // (at(0) - at(1))))
        if side > 1 and at(side) == 0:
            for symbol in difference.symbols:
                lengths.require(Poly(symbol), Poly(side))


def undo_strides(nodes: Nodes, inputs: Collection[Symbol]) -> None:
    """Where the length after a window is fixed or follows the `inputs`, so does that before it.

    Of the lengths that give it, one is a multiple of the stride, and that is the one meant.
    """
    for window in _windows(nodes):
        after = window.lengths.resolve(window.after)
        if window.stride > 1 and all(symbol in inputs for symbol in after.symbols):
            steps = after - ((window.gain - 1) // window.stride + 1)
            window.lengths.require(window.before, steps * window.stride)


def frames(nodes: Nodes) -> dict[Symbol, tuple[int, int]]:
    """For a length that windows shorten, what the first frame takes of it, and each further one."""
    found: dict[Symbol, tuple[int, int]] = {}
    for window in _windows(nodes):
        (before, added), (after, kept) = _parts(window.before), _parts(window.after)
        if before and after:
            least, hop = found.get(after, (1, 1))
            least = max(0, least + kept - 1) * window.stride + 1 - window.gain - added
            known = found.get(before, (1, 1))
            found[before] = max(known[0], least), max(known[1], hop * window.stride)
    return found


def table_limits(nodes: Nodes) -> Iterator[Poly]:
    """The rows that are left of each table that a length indexes. None may be negative."""
    for analysis, node in nodes:
        with contextlib.suppress(Unknown, LookupError, ValueError):
            if kind(node) in ("Slice", "Gather"):
                for rows, needed in _lookups(analysis, analysis.call(node)):
                    if rows.size and needed.symbols:
                        yield rows - needed


def _lookups(analysis: Analysis, call: Call) -> Iterator[tuple[Poly, Poly]]:
    """The length of an axis, and how much of it the node reads."""
    if kind(call.node) == "Slice":
        for axis, start, stop, step in slice_ranges(call):
            if step == 1:
                yield call.dims()[axis], stop if stop.symbols else -start
        return
    name, offset = arg(call.node, 1), ZERO
    while node := analysis.scope.producer(name):
        if kind(node) == "Range":
            yield call.dims()[call.axis()], analysis.call(node).values(1)[0] + offset
            return
        position = 0
        if kind(node) == "Add":
            shifts = [analysis[tensor.name].value for tensor in node.inputs]
            position = int(shifts[0] is not None)
            if (shift := shifts[1 - position]) is None or shift.size != 1:
                return
            offset += shift.item()
        elif kind(node) not in (*RESHAPES, "Cast", "Expand", "Tile"):
            return
        name = arg(node, position)


def _windows(nodes: Nodes) -> Iterator[_Window]:
    """From the outputs back to the inputs."""
    for analysis, node in reversed(nodes):
        if kind(node) in ("Conv", "MaxPool", "AveragePool"):
            with contextlib.suppress(Unknown, LookupError, ValueError):
                yield from _windows_of(analysis, analysis.call(node))


def _windows_of(analysis: Analysis, call: Call) -> Iterator[_Window]:
    attrs = call.node.attrs
    kernel = attrs.get("kernel_shape") or sizes(call.dims(1)[2:])
    pads, ones = attrs.get("pads", [0, 0] * len(kernel)), [1] * len(kernel)
    pairs = zip(call.dims()[2:], analysis[result(call.node)].dims[2:], strict=True)
    for axis, (before, after) in enumerate(pairs):
        stride = attrs.get("strides", ones)[axis]
        reach = (kernel[axis] - 1) * attrs.get("dilations", ones)[axis]
        gain = pads[axis] + pads[axis + len(kernel)] - reach
        gain += (stride - 1) * attrs.get("ceil_mode", 0)
        if before.size is None:
            is_same = attrs.get("auto_pad", "").startswith("SAME")
            yield _Window(call.lengths, before, after, 0 if is_same else gain, stride)


def _parts(length: Poly) -> tuple[Symbol | None, int]:
    """The symbol and the number whose sum it is, if it is such a sum."""
    number = length.substitute(dict.fromkeys(length.symbols, ZERO)).size or 0
    return (length - number).symbol, number
