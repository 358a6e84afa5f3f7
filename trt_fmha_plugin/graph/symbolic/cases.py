"""Piecewise values: a polynomial for each way that some conditions can turn out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.graph.symbolic.poly import ONE, ZERO, Load, Poly, Symbol, Var, variables_of

_MAX_CASES = 48
_MAX_TERMS = 16


@dataclass(frozen=True)
class Literal:
    """`poly` compared with 0 by "==", "!=", ">=" or, unless it is integral, ">"."""

    relation: str
    poly: Poly

    def __invert__(self) -> Literal:
        if self.relation in ("==", "!="):
            return Literal("!=" if self.relation == "==" else "==", self.poly)
        if self.poly.integral:
            return Literal(">=", -self.poly - 1)
        return Literal(">" if self.relation == ">=" else ">=", -self.poly)

    def __lt__(self, other: Literal) -> bool:
        return repr(self) < repr(other)

    def excludes(self, other: Literal) -> bool:
        """Whether the two are proved never to hold together."""
        if self == ~other:
            return True
        return any(
            (-(mine + theirs) - 1).never_negative()
            for mine in self._bounds()
            for theirs in other._bounds()
        )

    def _bounds(self) -> list[Poly]:
        """Polynomials that are at least 0 where the literal holds."""
        return {"==": [self.poly, -self.poly], "!=": []}.get(self.relation, [self.poly])


# Literals that all hold.
Cube = frozenset[Literal]
# Disjoint cubes that cover everything, each with a value.
Cases = tuple[tuple[Cube, Poly], ...]
# Cubes of which at least one holds.
Formula = tuple[Cube, ...]


def just(value: Poly) -> Cases:
    """A value without conditions."""
    return ((frozenset(), value),)


def only(cases: Cases) -> Poly:
    """The value of cases without conditions; raises Unknown for others."""
    if len(cases) > 1:
        raise Unknown
    return cases[0][1]


def compatible(left: Iterable[Literal], right: Iterable[Literal]) -> bool:
    """False only if the two sets of literals are proved never to hold together."""
    return not any(a.excludes(b) for a, b in itertools.product(left, right))


def formula_variables(formula: Formula) -> frozenset[Var]:
    """The indices that a formula depends on."""
    return variables_of(literal.poly for cube in formula for literal in cube)


def symbols_of(cases: Cases) -> set[Symbol]:
    """Those of the conditions and of the values."""
    polys = [poly for cube, value in cases for poly in (value, *(x.poly for x in cube))]
    return {symbol for poly in polys for symbol in poly.symbols}


def bind(cases: Cases, follow: Callable[[Poly], Cases]) -> Cases:
    """Replaces each value by further cases."""
    merged = tuple(
        (outer | inner, value)
        for outer, given in cases
        for inner, value in follow(given)
        if compatible(outer, inner)
    )
    if not 0 < len(merged) <= _MAX_CASES or any(len(v.terms) > _MAX_TERMS for _, v in merged):
        raise Unknown
    return just(merged[0][1]) if len({value for _, value in merged}) == 1 else merged


def select(condition: Cases, yes: Cases, no: Cases) -> Cases:
    """`yes` where a truth value is 1, and `no` where it is 0."""
    return bind(condition, lambda truth: no if truth == 0 else yes)


def negate(condition: Cases) -> Cases:
    """The opposite truth value."""
    return select(condition, just(ZERO), just(ONE))


def compare(poly: Poly, relation: str) -> Cases:
    """The truth of `poly relation 0`, for "==", ">=" or ">"."""
    if any(math.isnan(factor) for factor in poly.terms.values()):
        raise Unknown
    if (number := poly.number) is not None:
        return just(Poly(int({"==": number == 0, ">=": number >= 0, ">": number > 0}[relation])))
    if relation == "==" and len(poly.terms) == 1 and len(poly.symbols) > 1 and poly.integral:
        zero = just(ZERO)
        for symbol in poly.symbols:
            zero = select(zero, just(ONE), compare(Poly(symbol), "=="))
        return zero
    if not poly.integral:
        shift = poly.terms.get((), 0)
        counts = not any(isinstance(symbol, Load) for symbol in poly.symbols)
        if counts and abs(shift) < 2**24 and (whole := poly - shift).integral:
            return just(ZERO) if relation == "==" else compare(whole + math.floor(shift), ">=")
        return _compare_load(poly, relation)
    terms = {monomial: int(factor) for monomial, factor in poly.terms.items()}
    poly = Poly(terms) - (relation == ">")
    if relation == "==":
        if (poly - 1).never_negative() or (-poly - 1).never_negative():
            return just(ZERO)
        for side in (poly, -poly):
            if side.never_negative():
                return _split(Literal(">=", -side))
        common = math.gcd(*terms.values()) * (1 if terms[max(terms)] > 0 else -1)
        return _split(Literal("==", poly.divide(Poly(common)) or poly))
    if poly.never_negative() or (-poly - 1).never_negative():
        return just(Poly(int(poly.never_negative())))
    return _split(Literal(">=", poly))


def _compare_load(poly: Poly, relation: str) -> Cases:
    """A floating-point comparison, where it is one element against a threshold without rounding."""
    load = poly.symbols[0]
    slope, rest = (part.number for part in poly.split(load))
    if not isinstance(load, Load) or slope is None or rest is None or not math.isfinite(slope):
        raise Unknown
    if abs(slope) != 1 and abs(rest) not in (0, abs(slope)):
        raise Unknown
    signed, shift = Poly(load) * (1 if slope > 0 else -1), rest / abs(slope)
    if not load.integral:
        if not math.isfinite(shift):
            raise Unknown
        flip = -1 if relation == "==" and slope < 0 else 1
        return _split(Literal(relation, (signed + shift) * flip))
    if abs(shift) >= 2**63:
        return compare(Poly(shift), relation)
    if shift == int(shift):
        return compare(signed + int(shift), relation)
    return just(ZERO) if relation == "==" else compare(signed + math.floor(shift), ">=")


def _split(literal: Literal) -> Cases:
    return ((frozenset([literal]), ONE), (frozenset([~literal]), ZERO))
