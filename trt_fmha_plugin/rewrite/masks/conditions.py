"""Sorts what is added to or selected from the scores into on/off conditions and biases."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field

from onnx import TensorProto

from trt_fmha_plugin.graph.scope import Blocked, Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.cases import (
    Cases,
    Cube,
    Formula,
    Literal,
    compatible,
)
from trt_fmha_plugin.graph.symbolic.facts import FLOATS, Unknown
from trt_fmha_plugin.graph.symbolic.indexing import MOVERS, Element, extent, runs
from trt_fmha_plugin.graph.symbolic.poly import Load, Poly, Symbol
from trt_fmha_plugin.graph.symbolic.values import fill_of
from trt_fmha_plugin.rewrite.masks.empty_rows import reads_data, visible_key
from trt_fmha_plugin.rewrite.match import reading
from trt_fmha_plugin.rewrite.match.core import Core
from trt_fmha_plugin.rewrite.match.reading import HIDING, Gate, Term

_MAX_SPLITS = 8
# In FP32 a score vanishes when it is added to this, as it does when a Where replaces it.
_ABSORBING = -1e12
# A score that is added to more than this loses digits that the node would keep.
_ROUNDING = 2.0**15


@dataclass(frozen=True)
class Bias:
    """`factor * value` is added to the scores. `cases` spells out the same product."""

    factor: float
    value: Poly
    cases: Cases = field(compare=False)


@dataclass(frozen=True)
class Fill:
    """Wherever `kept` fails, the bias so far is replaced by `value`."""

    kept: Formula
    value: float


@dataclass
class Terms:
    """A key is visible where every literal and every formula holds."""

    literals: list[Literal] = field(default_factory=list)
    formulas: list[Formula] = field(default_factory=list)
    # In the order in which they apply.
    biases: list[Bias | Fill] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_terms(core: Core) -> Terms:
    """Everything that masks or biases the block's scores."""
    reader = _Reader(core)
    # The node that applies each formula of `reader.visible`.
    appliers: list[Node] = []
    for term in core.terms:
        if isinstance(term, Gate):
            reader.require(*reader.partition(term), term.fill)
        else:
            reader.read_sum(term, _MAX_SPLITS)
        appliers += [term.node] * (len(reader.visible) - len(appliers))
    # Zeroing the score or probability of a key that is hidden anyway only affects empty rows. But a
    # score that is zeroed after its fill is visible again.
    for gate in core.blanked:
        pairs = zip(reader.visible, appliers, strict=True)
        reader.check_hidden(
            gate, [formula for formula, node in pairs if _is_later(core, node, gate.node)]
        )
    for gate in core.zeroed:
        reader.check_hidden(gate, reader.visible)
    if lift := _lift(reader.terms.biases, reader.highest_fill):
        if min(lift, -reader.highest_fill) > _ROUNDING:
            raise Blocked(core.softmax, f"a bias of {lift:g} undoes a fill that rounds the scores")
        return reader.as_bias()
    zeroed = [reader.partition(gate)[0] for gate in core.zeroed]
    if any(not _excluded(cube, zeroed) for cube in reader.finitely_hidden):
        key = visible_key(core, reader.terms.literals, reader.hidden)
        if key is None or not all(reader.visible):
            return reader.as_bias()
        spare = core.key.extent - extent(core.query)
        in_range = not key.variables or spare.never_negative()
        if not in_range or any(reads_data(x) for cube in reader.hidden for x in cube):
            reader.terms.notes.append("a query that sees no key gives zeros, not an average of V")
    if core.clamp is not None and reader.terms.biases:
        reader.terms.notes.append("the lower limit on the scores is dropped")
    return reader.terms


def _is_later(core: Core, node: Node, step: Node) -> bool:
    """Whether one node of the block runs after another."""
    positions = core.evaluator.analysis.scope.positions
    return positions[result(node)] > positions[result(step)]


def _lift(biases: list[Bias | Fill], fill: float) -> float:
    """The largest number in a bias that undoes the fill, as one for global tokens may; or 0."""
    values = [value for bias in biases if isinstance(bias, Bias) for _, value in bias.cases]
    numbers = [value.number or 0 for value in values]
    return max((x for x in numbers if x >= -HIDING / 2 and fill + x > HIDING / 2), default=0)


def _excluded(cube: Cube, formulas: list[Formula]) -> bool:
    """Whether one of the formulas is proved to fail wherever the cube holds."""
    return any(not any(compatible(cube, other) for other in formula) for formula in formulas)


class _Reader:
    def __init__(self, core: Core) -> None:
        self.terms = Terms()
        self.visible: list[Formula] = []
        self.hidden: list[Cube] = []
        self.finitely_hidden: list[Cube] = []
        self.highest_fill = -math.inf
        self._core = core
        self._evaluator = core.evaluator
        self._analysis = core.evaluator.analysis

    def partition(self, gate: Gate) -> tuple[Formula, Formula]:
        """Where a gate keeps its data, and where it does not."""
        cases = self._evaluator.operand(gate.node, gate.place, gate.index)
        cases = self._two_valued(cases)
        if not cases or any(truth not in (0, 1) for _, truth in cases):
            raise Blocked(gate.node, "it multiplies by a tensor that differs by key")
        kept = tuple(cube for cube, truth in cases if (truth != 0) == gate.keeps)
        return kept, tuple(cube for cube, _ in cases if cube not in kept)

    def check_hidden(self, gate: Gate, visible: list[Formula]) -> None:
        """Raises Blocked unless the formulas hide every key that the gate zeroes."""
        if not all(_excluded(cube, visible) for cube in self.partition(gate)[1]):
            raise Blocked(gate.node, "it zeroes keys that the mask does not hide")

    def require(self, visible: Formula, hidden: Formula, fill: float) -> None:
        """Records a condition on the keys."""
        candidates = sorted({x for cube in visible + hidden for y in cube for x in (y, ~y)})
        needed = [x for x in candidates if not any(compatible(cube, [~x]) for cube in visible)]
        self.visible.append(visible)
        self.hidden += hidden
        self.finitely_hidden += hidden if fill > -math.inf or self._core.clamp else ()
        self.highest_fill = max(self.highest_fill, fill if hidden else -math.inf)
        self.terms.literals += needed
        if any(compatible(cube, needed) for cube in hidden):
            self.terms.formulas.append(tuple(cube.difference(needed) for cube in visible))
        if hidden and fill > reading.lowest(TensorProto.FLOAT16):
            self.terms.notes.append(f"the fill {fill:g} is taken to hide a key")

    def as_bias(self) -> Terms:
        """The graph's own steps applied to scores of 0, which keeps rows that have no key."""
        core = self._core
        terms = self.terms = Terms()
        if gates := [*core.blanked, *core.zeroed]:
            raise Blocked(gates[0].node, "it zeroes keys in rows that a finite fill may hide")
        if core.clamp is not None:
            raise Blocked(core.clamp, "it lifts the scores of rows that the mask hides wholly")
        for place, term in reversed(list(enumerate(core.terms))):
            if isinstance(term, Term):
                element = self._evaluator.indexer.operand(term.node, term.place, term.index)
                terms.biases.append(Bias(term.factor, Poly(self._evaluator.load(element)), ()))
                continue
            fill = term.fill
            if fill > _ABSORBING:
                if any(isinstance(later, Term) for later in core.terms[:place]):
                    raise Blocked(term.node, "it may fill whole rows, and a bias follows")
                if len(core.terms) > 1:
                    terms.notes.append("a query that sees no key may average other values of V")
                fill *= -_ABSORBING
            terms.biases.append(Fill(self.partition(term)[0], fill))
        return terms

    def read_sum(self, term: Term, budget: int) -> None:
        """Adds a summand of the scores, split so that its on/off parts need no bias."""
        found = self._evaluator.operand(term.node, term.place, term.index)
        cases = tuple((cube, _settled(cube, value) * term.factor) for cube, value in found)
        if self._read_on_off(cases):
            return
        element = self._evaluator.indexer.operand(term.node, term.place, term.index)
        if self._evaluator.sees_through(term.node, term.place, term.index):
            element = self._smallest(element)
            node = self._analysis.scope.producer(element.tensor)
            hides = any(f <= HIDING for _, value in cases for f in value.terms.values())
            if shifted := _shifted_element(cases):
                self.terms.biases.append(shifted)
                return
            if node and hides and budget and self._split(node, element, term.factor, budget - 1):
                return
        self.terms.biases.append(Bias(term.factor, Poly(self._evaluator.load(element)), cases))

    def _split(self, node: Node, element: Element, scale: float, budget: int) -> bool:
        index, parts = element.index, []
        if kind(node) in ("Add", "Sub"):
            parts = [(0, scale), (1, scale if node.op == "Add" else -scale)]
        for place in (0, 1):
            if factor := reading.factor(self._analysis, node, place):
                parts = [(1 - place, scale * factor)]
        for place in (1, 2) if kind(node) == "Where" else ():
            gate = reading.gate(self._evaluator, node, place, index, scale)
            if gate and not parts:
                self.require(*self.partition(gate), gate.fill)
                parts = [(3 - place, scale)]
        for place, factor in parts:
            self.read_sum(Term(node, place, index, factor), budget)
        return bool(parts)

    def _smallest(self, element: Element) -> Element:
        """The same element before any broadcast, reshape or widening."""
        while node := self._analysis.scope.producer(element.tensor):
            try:
                if reading.is_float_cast(self._analysis, node):
                    types = [self._analysis[name].dtype for name in (arg(node), result(node))]
                    if types[1] not in (types[0], TensorProto.FLOAT):
                        break
                    earlier = Element(arg(node), element.index)
                else:
                    earlier = self._evaluator.indexer.back(node, element)
                runs(earlier.index)
            except Unknown:
                break
            element = earlier
        return element

    def _read_on_off(self, cases: Cases) -> bool:
        """Takes a summand that is always either 0 or low enough to hide its key."""
        notes = list(self.terms.notes)
        numbers = [(cube, value.number or 0) for cube, value in self._two_valued(cases)]
        visible = tuple(cube for cube, number in numbers if number == 0)
        hidden = {cube: number for cube, number in numbers if number <= HIDING}
        if 0 < len(numbers) == len(visible) + len(hidden):
            self.require(visible, (*hidden,), max(hidden.values(), default=-math.inf))
            return True
        self.terms.notes = notes
        return False

    def _two_valued(self, cases: Cases) -> Cases:
        """Constant cases, by trying 0 and 1 for integer mask inputs; empty if data remains."""
        found = []
        for cube, value in cases:
            loads = value.symbols
            inputs = [self._mask_inputs(load) for load in loads]
            if len(loads) > 3 or not all(inputs) or not _used_as_switches(cube, value):
                return ()
            for name in sorted(set[str]().union(*inputs)):
                self.terms.notes.append(f"input {name!r} is taken to hold only 0 and 1")
            for bits in itertools.product((0, 1), repeat=len(loads)):
                pairs = list(zip(loads, bits, strict=True))
                chosen = [Literal("!=" if bit else "==", Poly(load)) for load, bit in pairs]
                if compatible(cube, chosen):
                    number = value.substitute({load: Poly(bit) for load, bit in pairs})
                    found.append((cube.union(chosen), number))
        return tuple(found)

    def _mask_inputs(self, symbol: Symbol) -> set[str]:
        """The integer graph inputs whose values an element copies; empty if it may be anything."""
        if not isinstance(symbol, Load):
            return set()
        scope, names, found = self._analysis.scope, [symbol.tensor], set[str]()
        for _ in range(4 * _MAX_SPLITS):
            if not names:
                return found
            name = names.pop()
            node, info = scope.producer(name), self._analysis[name]
            if node is None and not info.weight and scope.owner(name).parent is None:
                if info.dtype in FLOATS:
                    break
                found.add(name)
            elif node is not None and kind(node) in (*MOVERS, "Cast", "Concat"):
                names += [t.name for t in node.inputs[: None if node.op == "Concat" else 1]]
            elif node is not None and kind(node) == "Pad":
                names += filter(None, (arg(node), arg(node, 2)))
            elif node is not None and kind(node) == "ConstantOfShape":
                if fill_of(node) not in (0, 1):
                    break
            elif info.number not in (0, 1):
                break
        return set()


def _used_as_switches(cube: Cube, value: Poly) -> bool:
    """Whether nothing squares or orders the elements in a value, as with ids and positions."""
    tests = [x for x in cube if set(x.poly.symbols) & set(value.symbols)]
    plain = all(x.relation in ("==", "!=") and x.poly.symbol is not None for x in tests)
    return plain and all(len(set(monomial)) == len(monomial) for monomial in value.terms)


def _settled(cube: Cube, value: Poly) -> Poly:
    """The value, given the elements that its conditions pin to a number."""
    for literal in sorted(cube):
        if literal.relation == "==" and len(symbols := literal.poly.symbols) == 1:
            slope, rest = literal.poly.split(symbols[0])
            if slope == 1:
                value = value.substitute({symbols[0]: -rest})
    return value


def _shifted_element(cases: Cases) -> Bias | None:
    """`(1 - mask) * fill` for a floating-point mask, in the mask's own shape."""
    value = cases[0][1]
    if len(cases) == 1 and len(value.symbols) == 1 and isinstance(load := value.symbols[0], Load):
        slope, rest = value.split(load)
        if slope.number is not None and rest == -slope:
            return Bias(slope.number, Poly(load) - 1, cases)
    return None
