"""Turns proved conditions into the cheapest attributes and inputs that the plugin has."""

from __future__ import annotations

from dataclasses import dataclass, field

from trt_fmha_plugin.graph.symbolic.cases import (
    Formula,
    Literal,
    compare,
    compatible,
    formula_variables,
)
from trt_fmha_plugin.graph.symbolic.facts import Lengths
from trt_fmha_plugin.graph.symbolic.indexing import extent, position
from trt_fmha_plugin.graph.symbolic.poly import ZERO, Floor, Load, Poly
from trt_fmha_plugin.rewrite.masks.conditions import Bias, Fill, Terms
from trt_fmha_plugin.rewrite.match.layouts import Axes


@dataclass
class Mask:
    """The fields of the node, and what is left for its mask and bias inputs."""

    alignment: str
    window_left: int = -1
    # 0 is causal.
    window_right: int = -1
    chunk_size: int = 0
    lengths: Poly | None = None
    slopes: Poly | None = None
    per_key: list[Formula] = field(default_factory=list)
    # Whether `per_key` becomes a length for each sequence.
    counts_keys: bool = False
    general: list[Formula] = field(default_factory=list)
    biases: list[Bias | Fill] = field(default_factory=list)

    @property
    def is_positional(self) -> bool:
        """Whether the alignment matters."""
        bounded = max(self.window_left, self.window_right) >= 0
        return bounded or self.chunk_size > 0 or self.slopes is not None

    def assume_right_padding(self, axes: Axes) -> None:
        """Reduces the key mask to lengths, unless they would move the bottom-right corner."""
        movable = extent(axes.query) == extent(axes.key) or self.alignment == "top_left"
        if self.per_key and self.lengths is None and (movable or not self.is_positional):
            self.counts_keys, self.alignment = True, "top_left"


def choose_mask(terms: Terms, axes: Axes, length_tensors: set[str], known: Lengths) -> Mask:
    """The alignment that leaves least. Only `length_tensors` are known to hold valid lengths."""
    literals = _without_implied(terms.literals)
    queries, keys = extent(axes.query), extent(axes.key)
    options: list[tuple[str, Poly, Poly | None]] = []
    for literal in literals:
        lengths = literal.poly + position(axes.key) + 1
        load = lengths.symbol
        is_length = isinstance(load, Load) and load.tensor in length_tensors
        if is_length and literal.relation == ">=" and lengths.variables <= set(axes.batch):
            options += [("bottom_right", lengths - queries, lengths), ("top_left", ZERO, lengths)]
    options += [("bottom_right", keys - queries, None), ("top_left", ZERO, None)]
    # Each layer's cache is an input of its own, while the mask is built from the first one's.
    used = [symbol for literal in literals for symbol in literal.poly.symbols]
    if renamed := known.namesakes(keys - queries, used):
        options.append(("bottom_right", (keys - queries).substitute(renamed), None))
    masks = [
        _fit(Mask(name, lengths=n), shift, literals, terms, axes, known)
        for name, shift, n in options
    ]
    return min(masks, key=lambda m: (len(m.general), len(m.biases), m.window_right != 0))


def _without_implied(literals: list[Literal]) -> list[Literal]:
    kept = sorted(set(literals))
    for literal in list(kept):
        others = [other for other in kept if other != literal]
        # A length stays, because the node's diagonal is measured from it.
        is_length = len(literal.poly.variables) <= 2 and _reads_one_element(literal)
        if not is_length and not compatible([~literal], others):
            kept = others
    return kept


def _reads_one_element(literal: Literal) -> bool:
    return sum(isinstance(symbol, Load) for symbol in literal.poly.symbols) == 1


def _fit(
    mask: Mask, shift: Poly, literals: list[Literal], terms: Terms, axes: Axes, known: Lengths
) -> Mask:
    query, key = position(axes.query) + shift, position(axes.key)
    formulas = list(dict.fromkeys(terms.formulas))
    for literal in literals:
        # One condition may count from this layer's cache, and another from the first layer's.
        renamed = known.namesakes(shift, literal.poly.symbols)
        if not any(_absorb(mask, literal, x, key) for x in (query, query.substitute(renamed))):
            formulas.append((frozenset([literal]),))
    for formula in formulas:
        per_key = formula_variables(formula) <= {*axes.batch, *axes.key}
        (mask.per_key if per_key else mask.general).append(formula)
    for bias in terms.biases:
        slopes = None
        if mask.slopes is None and isinstance(bias, Bias):
            slopes = _slopes(bias, key - query, literals, axes)
        if slopes is None:
            mask.biases.append(bias)
        else:
            mask.slopes = slopes
    return mask


def _absorb(mask: Mask, literal: Literal, query: Poly, key: Poly) -> bool:
    if literal.relation == ">=":
        if mask.lengths is not None and literal.poly == mask.lengths - key - 1:
            return True
        for name, distance in (("window_right", key - query), ("window_left", query - key)):
            reach = (literal.poly + distance).size
            if reach is not None and 0 <= reach < 2**30:
                before = getattr(mask, name)
                setattr(mask, name, reach if before < 0 else min(reach, before))
                return True
    floor = literal.poly.symbols[-1]
    if isinstance(floor, Floor) and not mask.chunk_size and query.never_negative():
        chunks = Poly(Floor(query, floor.divisor)) - Poly(Floor(key, floor.divisor))
        if compare(chunks, "==")[0][0] == {literal} and floor.divisor < 2**30:
            mask.chunk_size = floor.divisor
            return True
    return False


def _slopes(bias: Bias, ahead: Poly, literals: list[Literal], axes: Axes) -> Poly | None:
    """The slopes for which a bias is `-slope * |ahead|` at every visible key."""
    found = set()
    for cube, value in bias.cases:
        if not compatible(cube, literals):
            continue
        slope, _ = value.split(axes.key[0])
        if slope * ahead != value or not slope.variables <= set(axes.heads):
            return None
        known = [*cube, *literals]
        if not compatible(known, [Literal(">=", ahead - 1)]) or (-ahead).never_negative():
            found.add(slope)
        elif not compatible(known, [Literal(">=", -ahead - 1)]):
            found.add(-slope)
        else:
            return None
    return found.pop() if len(found) == 1 else None
