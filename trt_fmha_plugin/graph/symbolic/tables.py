"""Recognises stored masks and position tables, by checking every element."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_fmha_plugin.graph.symbolic.cases import Cases, compare, just, select
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.graph.symbolic.poly import ZERO, Floor, Index, Poly

# Gives the element of a table at an index.
Reader = Callable[[Index], Cases]


def understand(table: NDArray[Any], store: Callable[[NDArray[Any]], Reader]) -> Reader | None:
    """A formula for the elements. `store` is given an on/off table that has no formula."""
    if table.size == 0:
        return None
    on_off = _on_off(table, store)
    return _linear(table) if on_off is None and table.dtype.kind == "i" else on_off


def _linear(table: NDArray[Any]) -> Reader:
    """Stored indices, which grow evenly along every axis that the index does not fix."""

    @functools.cache
    def fit(fixed: tuple[int | None, ...]) -> tuple[int, list[int]] | None:
        part = table[tuple(slice(None) if n is None else slice(n, n + 1) for n in fixed)]
        if part.size == 0:
            return None
        first = int(part.flat[0])
        steps = [
            int(np.moveaxis(part, axis, -1).flat[1]) - first if length > 1 else 0
            for axis, length in enumerate(part.shape)
        ]
        grids: Sequence[NDArray[Any]] = np.indices(part.shape, sparse=True)
        line = first + sum(step * grid for step, grid in zip(steps, grids, strict=True))
        return (first, steps) if (part == line).all() else None

    def read(index: Index) -> Cases:
        if (found := fit(tuple(entry.size for entry in index))) is None:
            raise Unknown
        first, steps = found
        return just(sum((e * step for e, step in zip(index, steps, strict=True)), Poly(first)))

    return read


def _on_off(table: NDArray[Any], store: Callable[[NDArray[Any]], Reader]) -> Reader | None:
    for axis in range(table.ndim):
        if (table == (first := table.take([0], axis))).all():
            table = first
    axes = [axis for axis, length in enumerate(table.shape) if length > 1]
    low, high = (Poly(value.item() + 0) for value in (table.min(), table.max()))
    if not axes:
        return lambda _: just(low)
    # Indices into two entries are positions, not a switch.
    if table.dtype.kind == "i" and table.size == 2 and high == low + 1:
        return None
    is_high = table == table.max()
    if not (is_high | (table == table.min())).all() or ZERO not in (low, high):
        return None
    if len(axes) == 2:
        for inside, yes, no in ((is_high, high, low), (~is_high, low, high)):
            if test := _band(inside.squeeze()):
                return _choice(_on_axes(test, axes), yes, no)
    stored = store(is_high)
    return _choice(
        lambda index: stored(tuple(e if a in axes else ZERO for a, e in enumerate(index))),
        high,
        low,
    )


def _on_axes(test: Reader, axes: list[int]) -> Reader:
    return lambda index: test(tuple(index[axis] for axis in axes))


def _choice(test: Reader, yes: Poly, no: Poly) -> Reader:
    return lambda index: select(test(index), just(yes), just(no))


def _band(inside: NDArray[Any]) -> Reader | None:
    """A test for a band of diagonals, alone or cut into square chunks."""
    rows, columns = np.arange(inside.shape[0])[:, None], np.arange(inside.shape[1])
    used = inside.any(1)
    lowest = int((inside.argmax(1) - rows[:, 0])[used].min())
    highest = int((columns[-1] - inside[:, ::-1].argmax(1) - rows[:, 0])[used].max())
    band = (columns >= rows + lowest) & (columns <= rows + highest)
    chunk = 0
    if not np.array_equal(band, inside):
        chunk = 1 - lowest
        if chunk < 2 or not np.array_equal(band & (rows // chunk == columns // chunk), inside):
            return None

    def test(index: Index) -> Cases:
        row, column = index
        conditions = []
        if chunk:
            if not (row.never_negative() and column.never_negative()):
                raise Unknown
            conditions.append(compare(Poly(Floor(row, chunk)) - Poly(Floor(column, chunk)), "=="))
        elif lowest > 1 - inside.shape[0]:
            conditions.append(compare(column - row - lowest, ">="))
        if highest < (chunk or inside.shape[1]) - 1:
            conditions.append(compare(row + highest - column, ">="))
        both = conditions[0]
        return select(both, conditions[-1], just(ZERO))

    return test
