"""One element of a tensor as a formula of its indices, valid for every shape.

Where an operator is not understood, its output element stands in the formula as a Load.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray
from onnx import TensorProto

from trt_fmha_plugin.graph.scope import Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic import tables, values
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.cases import (
    Cases,
    bind,
    compare,
    just,
    negate,
    only,
    select,
    symbols_of,
)
from trt_fmha_plugin.graph.symbolic.facts import FLOATS, HALVES, WIDE_INTEGERS, Data, Unknown, sizes
from trt_fmha_plugin.graph.symbolic.indexing import MOVERS, Element, Indexer, runs
from trt_fmha_plugin.graph.symbolic.poly import (
    ONE,
    ZERO,
    Floor,
    Index,
    Load,
    Poly,
    Symbol,
    Var,
    variables_of,
)
from trt_fmha_plugin.graph.symbolic.shapes import pad_widths

# The label of the variable that counts keys.
KEY = "key"
_MAX_DEPTH = 48
_MAX_TABLE = 2**27
_TRUE, _FALSE = just(ONE), just(ZERO)
_BITS: dict[int, int] = {**dict.fromkeys(HALVES, 16), TensorProto.FLOAT: 32, TensorProto.DOUBLE: 64}
_UNARY = ("Neg", "Abs", "Sign")
# The small inputs that move or limit an operator's values.
_AMOUNTS = {"Range": (0, 2), "Trilu": (1,), "Clip": (1, 2), "Pad": (1,), "Slice": (1,)}
_SCALAR_OPS = (
    *values.ARITHMETIC,
    *values.ORDERINGS,
    *_UNARY,
    *["Div", "Mod", "Min", "Max", "Equal", "Xor", "Not", "Log", "Cast", "CastLike"],
)


class Memory:
    """What the evaluators of one scope share, so that layers with one mask read it once."""

    def __init__(self, opaque: set[str] | None = None) -> None:
        self.elements: dict[Element, Cases | None] = {}
        self.tables: dict[str, tables.Reader | None] = {}
        # Inputs whose elements a pass assumes, as formulas of their indices.
        self.given: dict[str, Callable[[Index], Cases]] = {}
        # Tensors to take as they are.
        self.opaque = set() if opaque is None else opaque
        # The variables along which some tensor may be broadcast from a dynamic length of 1.
        self.stretched: set[Var] = set()
        # Those along which a mask of tokens must not be, since positions are counted in it.
        self.counted: set[Var] = set()


class Evaluator:
    """Evaluates elements backward from a tensor."""

    def __init__(self, indexer: Indexer, memory: Memory) -> None:
        self.indexer = indexer
        self.analysis: Analysis = indexer.analysis
        self.memory = memory
        # The variables along which the scores themselves may be broadcast at some step.
        self.stretched: set[Var] = set()
        self._depth = 0

    def __call__(self, element: Element) -> Cases:
        """Raises Unknown if not even a Load can stand for the element."""
        if element not in self.memory.elements:
            self._depth += 1
            try:
                self.memory.elements[element] = self._derive_or_load(element)
            finally:
                self._depth -= 1
        cases = self.memory.elements[element]
        if cases is None:
            raise Unknown
        return cases

    def operand(self, node: Node, place: int, index: Index) -> Cases:
        """The element of an input that broadcasts to `index` of the node's output."""
        element = self.indexer.operand(node, place, index)
        return self(element) if self.sees_through(node, place, index) else self._stand_in(element)

    def sees_through(self, node: Node, place: int, index: Index) -> bool:
        """Whether an input's formula holds even where a dynamic axis of it is 1 and broadcasts.

        It does if only Loads, which broadcast alike, vary along that axis. Raises Unknown if not
        even a Load of the input would.
        """
        element, exact = (
            self.indexer.operand(node, place, index),
            self.indexer.is_exact(node, place),
        )
        axes = [a for a in self.indexer.stretched_axes(node, place) if element.index[a] != 0]
        axes += [
            a
            for a in range(-len(element.index), 0)
            if element.index[a].variables & self.stretched and a not in axes
        ]
        if any(run.offset != 0 for run in runs(tuple(element.index[a] for a in axes))):
            raise Unknown
        self.memory.stretched |= variables_of(element.index[axis] for axis in axes)
        return exact and all(self._broadcasts_alike(element, result(node), a) for a in axes)

    def _broadcasts_alike(self, element: Element, output: str, axis: int) -> bool:
        strict, along = self.analysis.strict, element.index[axis].variables
        varying = [symbol for symbol in symbols_of(self(element)) if symbol.variables & along]
        loads = [symbol for symbol in varying if isinstance(symbol, Load)]
        lengths = [strict[output].dims[axis]] + [
            dim
            for load in loads
            for entry, dim in zip(load.index, strict[load.tensor].dims, strict=True)
            if entry.variables & along
        ]
        own, *others = map(strict.lengths.input_axes, (strict[element.tensor].dims[axis], *lengths))
        is_loaded = own <= set[Symbol]().union(*others)
        if len(loads) == len(varying):
            return is_loaded or not loads
        # Decoders count the keys' positions in their attention mask.
        of_tokens = any(len(load.index) == 2 and load.index[1].variables == along for load in loads)
        if counted := is_loaded and of_tokens and {var.label for var in along} == {KEY}:
            self.memory.counted |= along
        return counted

    def load(self, element: Element) -> Load:
        """The element as a symbol; raises Unknown if it cannot be fetched by slicing."""
        runs(element.index)
        dtype = self.analysis[element.tensor].dtype
        if not dtype:
            raise Unknown
        return Load(element.tensor, element.index, integral=dtype not in FLOATS)

    def _derive_or_load(self, element: Element) -> Cases | None:
        for attempt in (self._derive, self._stand_in):
            try:
                return attempt(element)
            except Unknown:
                continue
        return None

    def _stand_in(self, element: Element) -> Cases:
        """A Load, or a test of it if the tensor holds only 0 and one other number."""
        leaf, name = self._leaf(element), element.tensor
        if _is_probe(element.index) or self.analysis[name].dtype not in FLOATS:
            return leaf
        while (node := self.analysis.scope.producer(name)) is not None and kind(node) in MOVERS:
            name = arg(node)
        dims = self.analysis[name].shape
        if dims is None:
            return leaf
        anywhere = tuple(ZERO if d == 1 else Poly(Var(f"any{a}", d)) for a, d in enumerate(dims))
        try:
            cases = self._whole(anywhere)._derive(Element(name, anywhere))
        except Unknown:
            return leaf
        others = {value for _, value in cases if value != 0}
        if len(others) != 1 or (other := others.pop()).number is None:
            return leaf
        return select(compare(only(leaf), "=="), _FALSE, just(other))

    def _leaf(self, element: Element) -> Cases:
        value = Poly(self.load(element))
        is_bool = self.analysis[element.tensor].dtype == TensorProto.BOOL
        return negate(compare(value, "==")) if is_bool else just(value)

    def _derive(self, element: Element) -> Cases:
        name, index = element.tensor, element.index
        info = self.analysis[name]
        if self._depth > _MAX_DEPTH or name in self.memory.opaque:
            raise Unknown
        if name in self.memory.given:
            return self.memory.given[name](index)
        if self._measures_mask(name):
            raise Unknown
        if (number := info.number) is not None:
            return just(Poly(number))
        fixed = all(entry.size is not None for entry in index)
        if fixed and info.value is not None and info.dtype in WIDE_INTEGERS:
            value = info.value[sizes(index)]
            # A symbol for data would hide the given elements that it is computed from.
            if not (self.memory.given and any(isinstance(x, Data) for x in value.symbols)):
                return just(value)
        if self.analysis.scope.constant(name) is not None:
            return self._table(name)(index)
        node = self.analysis.scope.producer(name)
        if node is None or not info.dtype:
            raise Unknown
        if kind(node) in _SCALAR_OPS:
            return self._elementwise(node, index, [])
        if rule := _RULES.get(kind(node)):
            return rule(self, node, index)
        return self(self.indexer.back(node, element))

    def _measures_mask(self, name: str) -> bool:
        """Whether a mask's length decides the tensor's values, and not just how many it has."""
        node = self.analysis.scope.producer(name)
        amounts = [arg(node, place) for place in _AMOUNTS.get(kind(node), ())] if node else []
        return any(map(self.analysis.measures_mask, filter(None, [name, *amounts])))

    def _table(self, name: str) -> tables.Reader:
        scope = self.analysis.scope

        def store(table: NDArray[Any]) -> tables.Reader:
            stored = functools.cache(lambda: scope.add_constant(table))
            return lambda index: self._leaf(Element(stored(), index))

        if name not in self.memory.tables:
            tensor = scope.constant(name)
            fits = tensor is not None and math.prod(tensor.dims) <= _MAX_TABLE
            found = tables.understand(scope.read(tensor), store) if tensor and fits else None
            self.memory.tables[name] = found
        if (reader := self.memory.tables[name]) is None:
            raise Unknown
        return reader

    def _elementwise(self, node: Node, index: Index, operands: list[Poly]) -> Cases:
        if len(operands) == (1 if node.op == "CastLike" else len(node.inputs)):
            return self._scalar(node, operands)
        cases = self.operand(node, len(operands), index)
        return bind(cases, lambda value: self._elementwise(node, index, [*operands, value]))

    def _scalar(self, node: Node, operands: list[Poly]) -> Cases:
        op, dtype = node.op, self.analysis[result(node)].dtype
        numbers = [operand.number for operand in operands]
        if None not in numbers:
            return just(values.fold_numbers(node, dtype, numbers))
        left, right, given = operands[0], operands[-1], self.analysis[arg(node)].dtype
        if op.startswith("Cast"):
            # Rounding may change what a comparison of the data gives.
            if _BITS.get(dtype, 64) < _BITS.get(given, 0) and not left.integral:
                raise Unknown
            return _cast(left, dtype)
        # A condition is rebuilt in FP32 or INT64.
        if (
            given == TensorProto.DOUBLE
            and dtype == TensorProto.BOOL
            and not (left - right).integral
        ):
            raise Unknown
        if op == "Equal":
            return compare(left - right, "==")
        if op in values.ORDERINGS:
            sign, margin = values.ORDERINGS[op]
            return compare((left - right) * sign, ">" if margin else ">=")
        if dtype not in (*FLOATS, *WIDE_INTEGERS) or len(operands) != (1 if op in _UNARY else 2):
            raise Unknown
        # Infinity times anything that may be 0 may be NaN.
        finite = all(math.isfinite(f) for x in operands for f in x.terms.values())
        if op == "Mul" and not finite and not any(n and math.isfinite(n) for n in numbers):
            raise Unknown
        if op in values.ARITHMETIC:
            return just(values.ARITHMETIC[op](left, right))
        if op == "Neg":
            return just(-left)
        if op == "Abs":
            return select(compare(left, ">="), just(left), just(-left))
        if op == "Sign":
            return select(
                compare(left, ">"), _TRUE, select(compare(left, ">="), _FALSE, just(-ONE))
            )
        if op in ("Min", "Max"):
            return _extreme(left, right, 1 if op == "Max" else -1)
        if op == "Div" and dtype in FLOATS and right.number:
            return just(left * (1 / right.number))
        if dtype in FLOATS or (right.size or 0) < 1 or not left.never_negative():
            raise Unknown
        floor = left.divide(right) or Poly(Floor(left, right.size or 1))
        return just(floor if op == "Div" else left - floor * right)

    def _where(self, node: Node, index: Index) -> Cases:
        condition = self.operand(node, 0, index)
        return bind(condition, lambda truth: self.operand(node, 2 if truth == 0 else 1, index))

    def _and_or(self, node: Node, index: Index) -> Cases:
        left, right = (self.operand(node, place, index) for place in (0, 1))
        return select(left, right, _FALSE) if node.op == "And" else select(left, _TRUE, right)

    def _clip(self, node: Node, index: Index) -> Cases:
        cases = self(Element(arg(node), index))
        for place, sign in ((1, 1), (2, -1)):
            if arg(node, place):
                (limit,) = self.analysis.call(node).values(place)
                cases = bind(cases, functools.partial(_extreme, right=limit, sign=sign))
        return cases

    def _eye(self, node: Node, index: Index) -> Cases:
        gap = index[1] - index[0] - node.attrs.get("k", 0)
        return select(compare(gap, ">="), compare(-gap, ">="), _FALSE)

    def _range(self, node: Node, index: Index) -> Cases:
        call = self.analysis.call(node)
        position = call.values(0)[0] + call.values(2)[0] * index[0]
        dtype = call.inputs[0].dtype
        if not position.integral or (dtype in FLOATS and call.inputs[0].number is None):
            raise Unknown
        return _cast(position, dtype)

    def _trilu(self, node: Node, index: Index) -> Cases:
        shift = self.analysis.call(node).values(1)[0] if arg(node, 1) else ZERO
        sign = 1 if node.attrs.get("upper", 1) else -1
        kept = compare((index[-1] - index[-2] - shift) * sign, ">=")
        return select(kept, self(Element(arg(node), index)), _FALSE)

    def _cumulative_sum(self, node: Node, index: Index) -> Cases:
        """The sum of one number, as in positions counted from a mask of ones."""
        call = self.analysis.call(node)
        axis = sizes(call.values(1))[0] % len(index)
        dim = call.dims()[axis]
        anywhere = (*index[:axis], Poly(Var(f"sum of {arg(node)}", dim)), *index[axis + 1 :])
        step = only(self._whole(anywhere)(Element(arg(node), anywhere))).number
        if step is None or node.attrs.get("reverse"):
            raise Unknown
        total = (index[axis] + 1 - node.attrs.get("exclusive", 0)) * step
        return _cast(total, call.inputs[0].dtype)

    def _whole(self, index: Index) -> Evaluator:
        """An evaluator for variables that the block does not know, and so cannot split."""
        inner = Evaluator(Indexer(self.analysis, variables_of(index)), self.memory)
        inner._depth = self._depth
        return inner

    def _concat(self, node: Node, index: Index) -> Cases:
        call = self.analysis.call(node)
        axis = call.axis()

        def piece(place: int, entry: Poly) -> Cases:
            element = Element(arg(node, place), (*index[:axis], entry, *index[axis + 1 :]))
            length = call.dims(place)[axis]
            inside = _TRUE if place + 1 == len(node.inputs) else compare(length - entry, ">")
            return bind(
                inside, lambda x: piece(place + 1, entry - length) if x == 0 else self(element)
            )

        if len(node.inputs) > 8:
            raise Unknown
        with contextlib.suppress(Unknown):
            return self(self.indexer.back(node, Element(result(node), index)))
        return _pieced(piece(0, index[axis]), (index[axis],))

    def _pad(self, node: Node, index: Index) -> Cases:
        call = self.analysis.call(node)
        fill = call.values(2)[0] if call.has(2) else ZERO
        if node.attrs.get("mode", "constant") != "constant" or fill.number is None:
            raise Unknown
        moved, inside, cut = list(index), _TRUE, []
        for axis, before, after in pad_widths(call):
            moved[axis] -= before
            for width, gap in ((before, moved[axis]), (after, call.dims()[axis] - 1 - moved[axis])):
                if width != 0:
                    inside = select(inside, compare(gap, ">="), _FALSE)
                    cut.append(index[axis])
        data = Element(arg(node), tuple(moved))
        return _pieced(bind(inside, lambda x: just(fill) if x == 0 else self(data)), tuple(cut))

    def _pick(self, node: Node, index: Index, axis: int) -> Poly:
        """An entry of a gather's indices, which must not depend on data."""
        pick = only(self(Element(arg(node, 1), index)))
        if (pick.size or 0) < 0:
            return pick + self.analysis[arg(node)].dims[axis]
        if not pick.never_negative():
            raise Unknown
        return pick

    def _gather(self, node: Node, index: Index) -> Cases:
        call = self.analysis.call(node)
        start = call.axis()
        stop = start + len(call.dims(1))
        pick = self._pick(node, index[start:stop], start)
        return self(Element(arg(node), (*index[:start], pick, *index[stop:])))

    def _gather_nd(self, node: Node, index: Index) -> Cases:
        *outer, depth = self.analysis[arg(node, 1)].dims
        if node.attrs.get("batch_dims"):
            raise Unknown
        front, back = index[: len(outer)], index[len(outer) :]
        picks = [self._pick(node, (*front, Poly(k)), k) for k in range(sizes([depth])[0])]
        return self(Element(arg(node), (*picks, *back)))

    def _scatter_nd(self, node: Node, index: Index) -> Cases:
        """Assignment to a leading slice, whose indices each name their own position."""
        *outer, depth = self.analysis[arg(node, 1)].dims
        if depth != len(outer) or node.attrs.get("reduction", "none") != "none":
            raise Unknown
        probe = tuple(ZERO if d == 1 else Poly(Var(f"scatter{a}", d)) for a, d in enumerate(outer))
        exact = self._whole(probe)
        for axis, dim in enumerate(outer):
            whole = dim == self.analysis[arg(node)].dims[axis]
            covered = whole or (dim - 1 - index[axis]).never_negative()
            if not covered or exact._pick(node, (*probe, Poly(axis)), axis) != probe[axis]:
                raise Unknown
        return self(Element(arg(node, 2), index))


def _is_probe(index: Index) -> bool:
    """Whether an element is only asked which values it can have."""
    return any(var.label.startswith("any") for var in variables_of(index))


def _pieced(cases: Cases, cut: Index) -> Cases:
    """Refuses a Load from one piece of a tensor: it is out of range where another applies."""
    loads = any(isinstance(symbol, Load) for symbol in symbols_of(cases))
    if loads and cut and not _is_probe(cut):
        raise Unknown
    return cases


def _extreme(left: Poly, right: Poly, sign: int) -> Cases:
    """The larger of two values, or with a `sign` of -1 the smaller."""
    if left == right:
        return just(left)
    return select(compare((left - right) * sign, ">="), just(left), just(right))


def _cast(value: Poly, dtype: int) -> Cases:
    if dtype == TensorProto.BOOL:
        return negate(compare(value, "=="))
    if dtype in WIDE_INTEGERS and value.integral:
        return just(Poly({monomial: int(factor) for monomial, factor in value.terms.items()}))
    # Sixteen bits cannot count positions.
    counts = any(not isinstance(symbol, Load) for symbol in value.symbols)
    if dtype not in FLOATS or (dtype in HALVES and counts):
        raise Unknown
    return just(value)


_RULES: dict[str, Callable[[Evaluator, Node, Index], Cases]] = {
    "Where": Evaluator._where,
    "Expand": lambda evaluator, node, index: evaluator.operand(node, 0, index),
    "And": Evaluator._and_or,
    "Or": Evaluator._and_or,
    "ConstantOfShape": lambda _, node, __: just(values.fill_of(node)),
    "Clip": Evaluator._clip,
    "EyeLike": Evaluator._eye,
    "Pad": Evaluator._pad,
    "Range": Evaluator._range,
    "Trilu": Evaluator._trilu,
    "CumSum": Evaluator._cumulative_sum,
    "Concat": Evaluator._concat,
    "Gather": Evaluator._gather,
    "GatherND": Evaluator._gather_nd,
    "ScatterND": Evaluator._scatter_nd,
}
