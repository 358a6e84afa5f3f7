"""Finds masks that leave a query no key by their own construction, whatever the padding.

The node gives such a query zeros, while a finite fill gives it an average of V.
"""

from __future__ import annotations

from collections.abc import Sequence

from trt_fmha_plugin.graph.symbolic.cases import Cube, Literal, compare
from trt_fmha_plugin.graph.symbolic.facts import Data
from trt_fmha_plugin.graph.symbolic.indexing import extent, position
from trt_fmha_plugin.graph.symbolic.poly import ONE, ZERO, Floor, Load, Poly, Symbol, Var
from trt_fmha_plugin.rewrite.match.core import Core


def reads_data(literal: Literal) -> bool:
    """Whether a condition depends on more than positions and lengths."""
    return any(isinstance(symbol, Load | Data) for symbol in literal.poly.symbols)


def visible_key(core: Core, needed: Sequence[Literal], hidden: Sequence[Cube]) -> Poly | None:
    """A key that each query sees unless data hides it, or None if none is proved to exist."""
    if any(core.key not in x.poly.variables or _blanks_stored_row(core, x) for x in needed):
        return None
    query, spare = position(core.query), core.key.extent - extent(core.query)
    cubes = [frozenset([~x]) for x in needed] + list(hidden)
    cubes = [cube for cube in cubes if not any(map(reads_data, cube))]
    keys = [ZERO, core.key.extent - 1]
    if (spare.size or 0) >= 0:
        keys += [query, query + spare]
        # Each layer's cache is an input of its own, so the mask's diagonal has another name.
        bounds = [x.poly + Poly(core.key) for x in needed if x.relation == ">="]
        keys += [key for key in bounds if _is_diagonal(key - query)]
    for spelt in (cubes, [frozenset(_renamed(core, x, spare) for x in cube) for cube in cubes]):
        for key in keys:
            if all(any(_fails(x, core.key, key) for x in cube) for cube in spelt):
                return key
    return None


def _renamed(core: Core, literal: Literal, spare: Poly) -> Literal:
    """The condition with this layer's cache in place of another's."""
    names = core.evaluator.analysis.lengths.namesakes(literal.poly, spare.symbols)
    return Literal(literal.relation, literal.poly.substitute(names))


def _is_diagonal(shift: Poly) -> bool:
    return not shift.variables and () not in shift.terms and shift.never_negative()


def _fails(literal: Literal, var: Var, key: Poly) -> bool:
    poly = _put(literal.poly, var, key)
    negated = literal.relation == "!="
    truths = {truth for _, truth in compare(poly, "==" if negated else literal.relation)}
    return truths == {ONE if negated else ZERO}


def _put(poly: Poly, var: Var, value: Poly) -> Poly:
    values: dict[Symbol, Poly] = {var: value}
    for symbol in poly.symbols:
        if isinstance(symbol, Floor):
            inner = _put(symbol.numerator, var, value)
            known = inner.size is not None
            values[symbol] = Poly(
                (inner.size or 0) // symbol.divisor if known else Floor(inner, symbol.divisor)
            )
    return poly.substitute(values)


def _blanks_stored_row(core: Core, literal: Literal) -> bool:
    scope, load = core.evaluator.analysis.scope, literal.poly.symbol
    if not isinstance(load, Load) or literal.relation not in ("==", "!="):
        return False
    if (tensor := scope.constant(load.tensor)) is None:
        return False
    holds = (scope.read(tensor) == 0) == (literal.relation == "==")
    keys = tuple(axis for axis, entry in enumerate(load.index) if core.key in entry.variables)
    return not holds.any(keys).all()
