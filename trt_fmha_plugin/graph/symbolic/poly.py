"""Polynomials over axis lengths, index variables and tensor elements."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

Number = int | float


class Symbol:
    """An integer that is fixed during one run, such as the length of an axis."""

    def __init__(self, key: str, *, signed: bool = False) -> None:
        self.key = key
        self.signed = signed
        self.integral = True
        self.variables: frozenset[Var] = frozenset()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbol) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Symbol) -> bool:
        return self.key < other.key

    def __repr__(self) -> str:
        return self.key


class Var(Symbol):
    """An index that runs from 0 to `extent` - 1."""

    def __init__(self, label: str, extent: Poly) -> None:
        super().__init__(f"{label}<{extent}>")
        self.label = label
        self.extent = extent
        self.variables = frozenset([self])


class Load(Symbol):
    """One element of a tensor."""

    def __init__(self, tensor: str, index: Index, *, integral: bool) -> None:
        super().__init__(f"{tensor!r}{list(index)}", signed=True)
        self.tensor = tensor
        self.index = index
        self.integral = integral
        self.variables = variables_of(index)


class Floor(Symbol):
    """A polynomial that is never negative, divided by a positive number and rounded down."""

    def __init__(self, numerator: Poly, divisor: int) -> None:
        super().__init__(f"floor({numerator},{divisor})")
        self.numerator = numerator
        self.divisor = divisor
        self.variables = numerator.variables


Monomial = tuple[Symbol, ...]


class Poly:
    """An immutable sum of monomials. A constant one equals its number."""

    __slots__ = ("terms",)
    terms: dict[Monomial, Number]

    def __init__(self, value: Number | Symbol | Mapping[Monomial, Number] = 0) -> None:
        if isinstance(value, Symbol):
            self.terms = {(value,): 1}
        elif isinstance(value, int | float):
            self.terms = {(): value} if value else {}
        else:
            self.terms = {monomial: factor for monomial, factor in value.items() if factor}

    @property
    def number(self) -> Number | None:
        """The value, if it is constant."""
        return None if any(self.terms) else self.terms.get((), 0)

    @property
    def size(self) -> int | None:
        """The value of a constant length or index."""
        number = self.number
        return None if number is None else int(number)

    @property
    def symbol(self) -> Symbol | None:
        """The symbol, if the polynomial is nothing more."""
        if len(self.terms) == 1:
            ((monomial, factor),) = self.terms.items()
            if factor == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    @property
    def symbols(self) -> list[Symbol]:
        """Every symbol, in a fixed order."""
        return sorted({symbol for monomial in self.terms for symbol in monomial})

    @property
    def variables(self) -> frozenset[Var]:
        """The indices that the value depends on, directly or through a symbol."""
        return frozenset(v for monomial in self.terms for s in monomial for v in s.variables)

    @property
    def integral(self) -> bool:
        """Whether the value is always an integer of a modest size."""
        whole = all(abs(f) < 2**63 and f == int(f) for f in self.terms.values())
        return whole and all(symbol.integral for symbol in self.symbols)

    def __add__(self, other: Poly | Number) -> Poly:
        terms = dict(self.terms)
        for monomial, factor in _lift(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return Poly(terms)

    def __mul__(self, other: Poly | Number) -> Poly:
        if other == 1:
            return self
        terms: dict[Monomial, Number] = {}
        for right, right_factor in _lift(other).terms.items():
            for left, left_factor in self.terms.items():
                monomial = tuple(sorted(left + right))
                terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
        return Poly(terms)

    __rmul__ = __mul__

    def __neg__(self) -> Poly:
        return self * -1

    def __sub__(self, other: Poly | Number) -> Poly:
        return self + -other

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Poly):
            return self.terms == other.terms
        return other is not None and self.number == other

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        terms = sorted(self.terms.items())
        return "+".join("*".join(map(repr, (f, *monomial))) for monomial, f in terms) or "0"

    def substitute(self, values: Mapping[Symbol, Poly]) -> Poly:
        """With symbols replaced. Those inside a Load or Floor stay."""
        if all(map(values.keys().isdisjoint, self.terms)):
            return self
        total = ZERO
        for monomial, factor in self.terms.items():
            total += product(values.get(symbol, Poly(symbol)) for symbol in monomial) * factor
        return total

    def split(self, symbol: Symbol) -> tuple[Poly, Poly]:
        """`a` and `b` in `a * symbol + b`; `b` is free of the symbol."""
        inside = {_without(m, (symbol,)) or (): f for m, f in self.terms.items() if symbol in m}
        return Poly(inside), Poly({m: f for m, f in self.terms.items() if symbol not in m})

    def divide(self, divisor: Poly) -> Poly | None:
        """The exact quotient, with whole coefficients where both sides have them."""
        if not divisor.terms:
            return None
        lead = max(divisor.terms, key=_order)
        quotient, rest = ZERO, self
        while rest.terms:
            top = max(rest.terms, key=_order)
            monomial, factor = _without(top, lead), rest.terms[top]
            if monomial is None or not math.isfinite(factor):
                return None
            if abs(divisor.terms[lead]) == 1:
                factor *= divisor.terms[lead]
            elif factor % divisor.terms[lead] == 0:
                factor //= divisor.terms[lead]
            else:
                return None
            step = Poly({monomial: factor})
            quotient, rest = quotient + step, rest - step * divisor
        return quotient

    def never_negative(self) -> bool:
        """Whether the value is proved to be 0 or more for all lengths and indices."""
        lowest = self
        for var in self.symbols:
            if isinstance(var, Var):
                slope, rest = lowest.split(var)
                if slope._plainly_positive():
                    lowest = rest
                elif (-slope)._plainly_positive() and var not in slope.symbols:
                    lowest = rest + slope * (var.extent - 1)
        return lowest._plainly_positive()

    def _plainly_positive(self) -> bool:
        return all(f > 0 and not any(s.signed for s in m) for m, f in self.terms.items())


Index = tuple[Poly, ...]
Shape = tuple[Poly, ...]
ZERO = Poly(0)
ONE = Poly(1)


def product(factors: Iterable[Poly]) -> Poly:
    """The product of any number of polynomials."""
    total = ONE
    for factor in factors:
        total = factor if total is ONE else total * factor
    return total


def variables_of(index: Iterable[Poly]) -> frozenset[Var]:
    """The variables of all entries."""
    return frozenset(var for entry in index for var in entry.variables)


def _lift(value: Poly | Number) -> Poly:
    return value if isinstance(value, Poly) else Poly(value)


def _order(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial[::-1]


def _without(monomial: Monomial, part: Monomial) -> Monomial | None:
    rest = list(monomial)
    for symbol in part:
        if symbol not in rest:
            return None
        rest.remove(symbol)
    return tuple(rest)
