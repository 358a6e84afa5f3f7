"""Lets the node read Q, K and V, or K and V, from one tensor."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import Unknown, sizes
from trt_fmha_plugin.graph.symbolic.indexing import extent, position
from trt_fmha_plugin.graph.symbolic.poly import ZERO, Index, Poly, Symbol, Var
from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.rewrite.emit.projections import Projections
from trt_fmha_plugin.rewrite.match import reading
from trt_fmha_plugin.rewrite.match.layouts import Letters, Placement, Routes, place
from trt_fmha_plugin.rewrite.match.routes import Stop


@dataclass(frozen=True)
class Packed:
    """One input that stands for several operands."""

    placement: Placement
    letters: Letters
    dtype: int
    # The stop of each operand from which on the original graph is no longer needed.
    stops: Sequence[Stop]
    # The columns of each operand, where they follow one another in the last axis.
    widths: Sequence[int] = ()
    # Further tensors that it makes unnecessary.
    retired: Sequence[str] = ()


class Packer:
    """Finds packed tensors in one scope, and makes them from projections of one input."""

    def __init__(self, builder: Builder, analysis: Analysis) -> None:
        self._analysis = analysis
        self._projections = Projections(builder, analysis)

    def existing(self, routes: Routes, parts: str) -> Packed | None:
        """The tensor that the graph already splits into `parts`, "qkv" or "kv"."""
        found = []
        for stop in routes.stops[parts[0]]:
            stops = [s for part in parts for s in routes.stops[part] if s.tensor == stop.tensor]
            steps = {s.step for s in stops}
            if len(stops) == len(parts) and 0 not in steps:
                dtype = self._analysis[stop.tensor].dtype
                for view in (_concatenated, *[_interleaved] * (len(steps) == 1)):
                    if placed := view(routes, parts, stops):
                        found.append(Packed(*placed, dtype, stops, _widths(routes, parts)))
        direct = [packed for packed in found if packed.placement.direct]
        return (direct or found)[-1] if found else None

    def merged(self, routes: Routes, parts: str) -> Packed | None:
        """One projection in place of those of `parts`, if nothing else reads them."""
        scope, stops = self._analysis.scope, [routes.stops[part][-1] for part in parts]
        if not (projections := self._projections.siblings([stop.tensor for stop in stops])):
            return None
        retired = [p.product.outputs[0].name for p in projections]
        for name in (*retired, *(stop.tensor for part in parts for stop in routes.stops[part])):
            if len(reading.readers(scope, name)) != 1 or name in scope.outputs:
                return None
        widths = [stop.shape[-1] for stop in stops]
        shape = (*stops[0].shape[:-1], sum(widths, ZERO))
        moved = [
            Stop("", shape, (*stop.index[:-1], stop.index[-1] + sum(widths[:n], ZERO)))
            for n, stop in enumerate(stops)
        ]
        if (placed := _concatenated(routes, parts, moved)) is None:
            return None
        try:
            name, dtype = self._projections.merge(projections)
        except Unknown:
            return None
        placement, letters = placed
        placement = dataclasses.replace(
            placement, stop=dataclasses.replace(placement.stop, tensor=name)
        )
        return Packed(placement, letters, dtype, stops, _widths(routes, parts), retired)


def _widths(routes: Routes, parts: str) -> tuple[int, ...]:
    rows = [routes.axes.letters(part) for part in parts]
    return sizes([extent((*row["h"], *row["d"])) for row in rows])


def _aligned(routes: Routes, parts: str, stops: Sequence[Stop]) -> list[Index] | None:
    """The stops' indices, with queries written as keys. Packed parts have the same tokens."""
    axes = routes.axes
    if "q" in parts and extent(axes.query) != extent(axes.key):
        return None
    as_keys: dict[Symbol, Poly] = {var: position(axes.key) for var in axes.query}
    return [tuple(entry.substitute(as_keys) for entry in stop.index) for stop in stops]


def _concatenated(
    routes: Routes, parts: str, stops: Sequence[Stop]
) -> tuple[Placement, Letters] | None:
    """Parts that follow one another in the last axis."""
    indices, start = _aligned(routes, parts, stops), ZERO
    if indices is None:
        return None
    for part, index in zip(parts, indices, strict=True):
        letters = routes.axes.letters(part)
        row = (*letters["h"], *letters["d"])
        if index != (*indices[0][:-1], start + position(row)):
            return None
        start += extent(row)
    row_var = Var("row", start)
    letters = {**routes.axes.letters("k"), "h": (), "d": (row_var,)}
    placed = place(
        Stop(stops[0].tensor, stops[0].shape, (*indices[0][:-1], Poly(row_var))), letters
    )
    if placed is None:
        return None
    groups = placed.layout.groups
    if not placed.direct or "h" in groups or groups[-1] != "d":
        order = [letter for letter in placed.layout.letters if letter != "h"]
        placed = Placement(placed.stop, Layout(tuple(order)), False)
    layout = Layout((*placed.layout.groups[:-1], "phd"))
    return dataclasses.replace(placed, layout=layout), {**letters, "p": ()}


def _interleaved(
    routes: Routes, parts: str, stops: Sequence[Stop]
) -> tuple[Placement, Letters] | None:
    """Equal parts at a constant distance from one another."""
    axes, indices = routes.axes, _aligned(routes, parts, stops)
    unequal = "q" in parts and axes.heads != axes.kv_heads
    if indices is None or unequal or extent(axes.depth) != extent(axes.width):
        return None
    indices[-1] = tuple(e.substitute({axes.width[0]: position(axes.depth)}) for e in indices[-1])
    step = [after - before for before, after in zip(indices[0], indices[1], strict=True)]

    def part_at(part: Poly) -> Index:
        return tuple(entry + gap * part for entry, gap in zip(indices[0], step, strict=True))

    if any(gap.variables for gap in step) or part_at(Poly(len(parts) - 1)) != indices[-1]:
        return None
    part_var = Var("part", Poly(len(parts)))
    letters = {**axes.letters("k"), "p": (part_var,)}
    try:
        placed = place(Stop(stops[0].tensor, stops[0].shape, part_at(Poly(part_var))), letters)
    except Unknown:
        return None
    return None if placed is None else (placed, letters)
