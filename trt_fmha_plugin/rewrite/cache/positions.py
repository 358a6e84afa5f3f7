"""Reads masks, biases and position tables as they are for one sequence without padding."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from trt_fmha_plugin.graph.symbolic.cases import Literal, compatible, only
from trt_fmha_plugin.graph.symbolic.facts import Unknown, sizes
from trt_fmha_plugin.graph.symbolic.poly import ONE, ZERO, Index, Load, Poly, Var, variables_of
from trt_fmha_plugin.rewrite.cache.decoder import Decoder
from trt_fmha_plugin.rewrite.tokens.axes import TokenAxes, Tokens


@dataclass(frozen=True)
class Linear:
    """`factor * position + offset`, where the position counts from the sequence's first token."""

    factor: float
    offset: float


@dataclass(frozen=True)
class Lookup:
    """The whole entries of a stored table along one axis, at `position + offset`."""

    table: str
    axis: int
    offset: int


class Positions:
    """Each method raises Unknown if the tensor depends on more than it asks about."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._analysis = decoder, decoder.tokens.analysis

    def of(self, tokens: Tokens, name: str, axes: TokenAxes) -> Linear | Lookup:
        """What a tensor holds for each of `tokens`, which are the new ones or the keys."""
        index = tokens.index(axes, self._analysis[name].dims)
        value = self._formula(name, index)
        if not isinstance(load := value.symbol, Load):
            return self._linear(tokens, value)
        table = self._analysis[load.tensor]
        places = [a for a, entry in enumerate(load.index) if tokens.position in entry.variables]
        if not table.weight or len(places) != 1 or axes.position is None:
            raise Unknown
        row = self._linear(tokens, load.index[places[0]])
        own = [x if a != axes.position.axis else None for a, x in enumerate(index)]
        stored = [x if a != places[0] else None for a, x in enumerate(load.index)]
        own = [x for x in own if x != Poly(tokens.sequence)]
        entries = [[x for x in side if x != ZERO] for side in (own, stored)]
        whole = all(
            x is None or dim == (x.symbol.extent if isinstance(x.symbol, Var) else ONE)
            for x, dim in zip(stored, table.dims, strict=True)
        )
        is_plain = index[axes.position.axis] == Poly(tokens.position)
        if (
            row.factor != 1
            or row.offset < 0
            or entries[0] != entries[1]
            or not (whole and is_plain)
        ):
            raise Unknown
        return Lookup(load.tensor, places[0], int(row.offset))

    def window(self, masks: Iterable[str]) -> tuple[bool, int]:
        """Whether on/off masks hide all later keys, and how many earlier ones they show, or -1.

        They may hide nothing else.
        """
        is_causal, reaches = False, []
        for mask in masks:
            index = list(self._decoder.any_element(mask))
            query = Poly(self._decoder.tokens.position)
            if len(index) == 4 and self._analysis[mask].dims[2] == self._decoder.tokens.length:
                index[2] = query
            cases = self._decoder.elements(mask, tuple(index))
            shown = [cube for cube, value in cases if value != 0]
            if len(shown) != 1 or any(value.number is None for _, value in cases):
                raise Unknown
            causal = Literal(">=", self._decoder.past + query - index[-1])
            is_causal |= causal in shown[0]
            for literal in shown[0]:
                if compatible([causal], [~literal]):
                    reach = (literal.poly + causal.poly).size
                    if literal.relation != ">=" or reach is None or not 0 <= reach < 2**30:
                        raise Unknown
                    reaches.append(reach)
        return is_causal, min(reaches, default=-1)

    def slopes(self, bias: str) -> tuple[ArrayLike, Load | None]:
        """ALiBi's slopes, as factors and perhaps an element for each head to multiply them by.

        Whatever else the bias adds is the same for all keys of a query, and so changes nothing.
        """
        index = self._decoder.any_element(bias)
        if not isinstance(key := index[3].symbol, Var):
            raise Unknown
        value = self._formula(bias, index)
        if isinstance(value.symbol, Load):
            return self._stored_slopes(value.symbol, index[1], key), None
        slope, rest = value.split(key)
        heads = variables_of(index[1:2])
        if key in rest.variables or not slope.variables <= heads or len(slope.terms) > 1:
            raise Unknown
        if slope.number is not None:
            return slope.number, None
        [(symbols, factor)] = slope.terms.items()
        load = symbols[0]
        if len(symbols) > 1 or not isinstance(load, Load):
            raise Unknown
        lengths = [size for size in sizes(self._analysis[load.tensor].dims) if size != 1]
        if [x for x in load.index if x != 0] != [index[1]] or lengths != [
            *sizes([next(iter(heads)).extent])
        ]:
            raise Unknown
        return factor, load

    def _stored_slopes(self, load: Load, head: Poly, key: Var) -> ArrayLike:
        """Those of a table that has a row for each head, in which the keys follow each other."""
        scope, entries = self._analysis.scope, [entry for entry in load.index if entry != 0]
        stored = scope.constant(load.tensor)
        if stored is None or entries[:-1] != [head] * (head != 0) or len(entries) < 1:
            raise Unknown
        step, start = entries[-1].split(key)
        heads = sizes([var.extent for var in head.variables])
        table = scope.read(stored).astype(np.float64).squeeze()
        if step != 1 or start.variables or table.shape[:-1] != heads or table.ndim == 0:
            raise Unknown
        slopes = (table[..., -1:] - table[..., :1]) / (table.shape[-1] - 1)
        line = table[..., :1] + slopes * np.arange(table.shape[-1])
        if not np.allclose(table, line, rtol=1e-6, atol=1e-6):
            raise Unknown
        return np.asarray(slopes[..., 0])

    def _linear(self, tokens: Tokens, value: Poly) -> Linear:
        slope, rest = value.split(tokens.position)
        if tokens is self._decoder.tokens:
            rest -= slope * self._decoder.past
        if slope.number is None or rest.number is None:
            raise Unknown
        return Linear(slope.number, rest.number)

    def _formula(self, name: str, index: Index) -> Poly:
        return only(self._decoder.elements(name, index))
