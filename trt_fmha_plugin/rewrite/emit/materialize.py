"""Builds the nodes that compute symbolic lengths, elements and conditions."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence

from onnx import TensorProto

from trt_fmha_plugin.graph.builder import Builder, Length
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.cases import Formula, Literal
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.graph.symbolic.indexing import extent, runs
from trt_fmha_plugin.graph.symbolic.poly import Floor, Load, Poly, Symbol, Var
from trt_fmha_plugin.rewrite.match.layouts import Digits
from trt_fmha_plugin.rewrite.match.routes import Stop

# The variables of each axis of a tensor to be built.
Groups = Sequence[Digits]
INT64, FLOAT, BOOL = TensorProto.INT64, TensorProto.FLOAT, TensorProto.BOOL


class Materializer:
    """Takes lengths from `anchors`, or else from tensors that come before the node at `limit`."""

    def __init__(self, builder: Builder, analysis: Analysis, anchors: Sequence[Stop], limit: int):
        self._build = builder
        self._analysis = analysis
        self._anchors = anchors
        self._limit = limit
        self._covered: Digits = ()
        self._free: Digits = ()

    def covering(self, keys: Digits, batch: Digits) -> Materializer:
        """A copy whose nodes fail on a mask of tokens that is shorter than the keys."""
        other = copy.copy(self)
        other._covered, other._free = keys, batch
        return other

    def length(self, poly: Poly) -> Length:
        """A number, or a one-element INT64 vector. Raises Unknown if the graph holds it nowhere."""
        build = self._build
        if poly.size is not None:
            return poly.size
        ratios = [
            (ratio.size, stop.tensor, axis)
            for stop in self._anchors
            for axis, dim in enumerate(stop.shape)
            if (ratio := dim.divide(poly)) and ratio.size and ratio.size > 0
        ]
        if ratios:
            times, tensor, axis = min(ratios, key=lambda entry: entry[0])
            return (
                build.dim(tensor, axis)
                if times == 1
                else build.op("Div", build.dim(tensor, axis), times)
            )
        if poly.symbol is None:
            return self._sum(poly, INT64, [])
        if parts := self._analysis.lengths.broadcasts.get(poly.symbol):
            return functools.reduce(
                self._broadcast, (build.vector([self.length(x)]) for x in parts)
            )
        source, scope = self._analysis.source(poly.symbol), self._analysis.scope
        if source is None or scope.positions.get(source.tensor, -1) >= self._limit:
            raise Unknown
        if not source.is_element:
            return build.dim(source.tensor, source.position)
        flat = build.reshape(source.tensor, [-1])
        picked = build.op("Gather", flat, build.constant([source.position]))
        return build.cast(picked, self._analysis[source.tensor].dtype, INT64)

    def may_be_short(self, poly: Poly, digits: Digits) -> bool:
        """Whether a polynomial reads a dynamic axis along these variables, which may be 1."""
        return any(
            dim.size is None and entry.variables.intersection(digits)
            for load in poly.symbols
            if isinstance(load, Load)
            for entry, dim in zip(load.index, self._analysis[load.tensor].dims, strict=True)
        )

    def arrange(
        self, stop: Stop, groups: Groups, *, full: Sequence[int] = (), broadcasts: bool = False
    ) -> str:
        """The stop with one axis per group. Outside `full`, an axis it ignores has length 1.

        If it `broadcasts`, any dynamic axis of it may be 1.
        """
        build, name, axes = self._build, stop.tensor, runs(stop.index)
        for axis, (run, dim) in enumerate(zip(axes, stop.shape, strict=True)):
            if run.offset != 0 or run.length != dim:
                bounds = (self.length(run.offset), self.length(run.offset + run.length))
                name = build.slice(name, axis, *bounds)
        present = [run.digits for run in axes]
        used = {var for digits in present for var in digits}
        wanted = [g if n in full or used.intersection(g) else () for n, g in enumerate(groups)]
        if all(digits in wanted for digits in present if digits):
            return self._spread(name, present, wanted)
        if broadcasts:
            fixed = [x if dim.size else () for x, dim in zip(present, stop.shape, strict=True)]
            name = self.widen(name, fixed, present)
        before, after = ([(v,) for digits in shape for v in digits] for shape in (present, wanted))
        if before != after:
            name = self._spread(self._reshape(name, present, before), before, after)
            present = list(after)
        return self._reshape(name, present, wanted)

    def values(self, poly: Poly, dtype: int, groups: Groups, *, full: Sequence[int] = ()) -> str:
        """A tensor of the polynomial's values."""
        shape = [g if poly.variables.intersection(g) else () for g in groups]
        name = self._sum(poly, dtype, groups)
        if not any(isinstance(s, Load) or s.variables for s in poly.symbols):
            name = self._build.reshape(name, [1] * len(groups))
        wanted = [g if n in full else shape[n] for n, g in enumerate(groups)]
        shape = [() if n in full and self.may_be_short(poly, g) else g for n, g in enumerate(shape)]
        return self.widen(name, shape, wanted)

    def truth(self, formulas: Sequence[Formula], groups: Groups) -> str:
        """A BOOL tensor that is true where all the formulas hold."""

        def join(op: str, names: list[str]) -> str:
            if not names:
                return self._build.constant([op == "And"], BOOL)
            return functools.reduce(functools.partial(self._build.op, op), names)

        def either(formula: Formula) -> str:
            cubes = [[self._literal(x, groups) for x in sorted(cube)] for cube in formula]
            return join("Or", [join("And", cube) for cube in cubes])

        name = join("And", [either(formula) for formula in formulas])
        has_rank = any(cube for formula in formulas for cube in formula)
        return name if has_rank else self._build.reshape(name, [1] * len(groups))

    def widen(self, name: str, present: Groups, wanted: Groups) -> str:
        """Broadcasts the axes that have no variables in `present` and some in `wanted`."""
        if list(present) == list(wanted):
            return name
        pairs = zip(present, wanted, strict=True)
        shape = [1 if have == want else self.length(extent(want)) for have, want in pairs]
        return self._build.op("Expand", name, self._build.vector(shape))

    def _broadcast(self, left: str, right: str) -> str:
        return self._build.op("Where", self._build.op("Equal", left, 1), right, left)

    def _spread(self, name: str, present: Groups, wanted: Groups) -> str:
        """Reorders and adds whole axes. It names no length, so an axis of 1 still broadcasts."""
        build = self._build
        kept = [digits for digits in present if digits]
        placed = [digits if digits in kept else () for digits in wanted]
        if list(present) != placed:
            name = build.squeeze(name, [axis for axis, digits in enumerate(present) if not digits])
            name = build.transpose(name, [kept.index(digits) for digits in placed if digits])
            name = build.unsqueeze(name, [axis for axis, digits in enumerate(placed) if not digits])
        return self.widen(name, placed, wanted)

    def _reshape(self, name: str, present: Groups, wanted: Groups) -> str:
        if list(present) == list(wanted):
            return name
        dims = [extent(digits) for digits in wanted]
        if sum(dim.size is None for dim in dims) == 1:
            return self._build.reshape(name, [dim.size or -1 for dim in dims])
        return self._build.reshape(name, [self.length(dim) for dim in dims])

    def _literal(self, literal: Literal, groups: Groups) -> str:
        build, poly, relation = self._build, literal.poly, literal.relation
        if poly.symbol is not None and relation in ("==", "!="):
            nonzero = self.values(poly, BOOL, groups)
            return nonzero if relation == "!=" else build.op("Not", nonzero)
        dtype = INT64 if poly.integral else FLOAT
        left = Poly({monomial: f for monomial, f in poly.terms.items() if f > 0})
        sides = [self.values(side, dtype, groups) for side in (left, left - poly)]
        if relation == ">=":
            return build.at_least(*sides)
        test = build.op("Greater" if relation == ">" else "Equal", *sides)
        return build.op("Not", test) if relation == "!=" else test

    def _sum(self, poly: Poly, dtype: int, groups: Groups) -> str:
        terms = []
        for monomial, factor in sorted(poly.terms.items()) or [((), 0)]:
            factors = [self._symbol(symbol, dtype, groups) for symbol in monomial]
            if factor != 1 or not factors:
                factors.append(self._build.constant(factor, dtype))
            terms.append(functools.reduce(functools.partial(self._build.op, "Mul"), factors))
        return functools.reduce(functools.partial(self._build.op, "Add"), terms)

    def _symbol(self, symbol: Symbol, dtype: int, groups: Groups) -> str:
        build = self._build
        if isinstance(symbol, Load):
            info = self._analysis[symbol.tensor]
            name = self.arrange(
                Stop(symbol.tensor, info.dims, symbol.index), groups, broadcasts=True
            )
            is_tokens = len(symbol.index) == 2 and symbol.variables <= {*self._covered, *self._free}
            if is_tokens and self.may_be_short(Poly(symbol), self._covered):
                keys = self.length(extent(self._covered))
                name = build.reshape(name, [keys if x == self._covered else 0 for x in groups])
            return build.cast(name, info.dtype, dtype)
        if isinstance(symbol, Var):
            counting = build.range(self.length(symbol.extent))
            name = self.arrange(Stop(counting, (symbol.extent,), (Poly(symbol),)), groups)
        elif isinstance(symbol, Floor):
            name = build.op("Div", self._sum(symbol.numerator, INT64, groups), symbol.divisor)
        else:
            name = build.vector([self.length(Poly(symbol))])
        return build.cast(name, INT64, dtype)
