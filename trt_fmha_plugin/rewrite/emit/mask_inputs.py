"""Builds a node's mask, bias and per-head inputs, once for all the layers that share them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence

from onnx import TensorProto

from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.scope import Blocked
from trt_fmha_plugin.graph.symbolic.cases import Formula, formula_variables
from trt_fmha_plugin.graph.symbolic.facts import HALVES, Unknown
from trt_fmha_plugin.graph.symbolic.poly import Load, Poly, variables_of
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.rewrite.emit.materialize import Groups, Materializer
from trt_fmha_plugin.rewrite.masks.conditions import Bias, Fill
from trt_fmha_plugin.rewrite.masks.flags import Mask
from trt_fmha_plugin.rewrite.match.core import Core
from trt_fmha_plugin.rewrite.match.layouts import Axes, Digits
from trt_fmha_plugin.rewrite.match.reading import Term

FLOAT, INT32, BOOL = TensorProto.FLOAT, TensorProto.INT32, TensorProto.BOOL


class MaskInputs:
    """The inputs of one block. `shared` holds what earlier blocks of the scope have built."""

    def __init__(
        self, builder: Builder, maker: Materializer, shared: dict[Hashable, str], axes: Axes
    ) -> None:
        self._build = builder
        self._maker = maker
        self._shared = shared
        self._axes = axes
        self._checks = False
        self._scores = [axes.batch, axes.heads, axes.query, axes.key]

    def build(self, core: Core, mask: Mask, dtype: int) -> dict[str, str]:
        """The tensors by the names of docs/operators.md."""
        axes, inputs, memory = self._axes, {}, core.evaluator.memory
        # If positions may be counted in a mask of tokens, one that is short must be refused.
        covers = core.key in memory.counted or (
            mask.is_positional and core.key not in memory.stretched
        )
        # The plugin does that itself, for a key mask that is nothing else.
        literals = [x for formula in mask.per_key for cube in formula for x in cube]
        self._checks = covers and (mask.counts_keys or len(literals) != 1)
        if self._checks:
            self._maker = self._maker.covering(axes.key, axes.batch)
        if mask.lengths is not None:
            inputs["kv_lengths"] = self._vector(mask.lengths, INT32, [axes.batch])
        if mask.counts_keys:
            keys = self._on_off(mask.per_key, [axes.batch, axes.key], [0, 1])
            inputs["kv_lengths"] = self._build.reduce_sum(keys, 1)
        elif mask.per_key:
            groups = [axes.batch, axes.key]
            inputs["key_mask"] = self._on_off(mask.per_key, groups, [1], stretches=not covers)
        if mask.general:
            whole = self._on_off(mask.general, self._scores, [3])
            inputs["mask_bits"], inputs["mask_tiles"] = self._build.node(
                operators.PACK_MASK, [whole], 2, operators.DOMAIN, **operators.common_attributes()
            )
        if mask.biases:
            key = ("bias", axes, dtype, *mask.biases)
            inputs["bias"] = self._share(key, lambda: self._bias(core, mask.biases, dtype))
        if mask.slopes is not None:
            inputs["alibi_slopes"] = self._vector(mask.slopes, FLOAT, [axes.heads])
        if core.sink is not None:
            inputs["sinks"] = self._vector(self._sinks(core, core.sink), FLOAT, [axes.heads])
        return inputs

    def _on_off(
        self,
        formulas: list[Formula],
        groups: Groups,
        full: Sequence[int],
        *,
        stretches: bool = True,
    ) -> str:
        """Each axis in `full` has its whole length; if it `stretches`, even from a dynamic 1."""

        def make() -> str:
            used = {var for formula in formulas for var in formula_variables(formula)}
            present = [group if used.intersection(group) else () for group in groups]
            wanted = [groups[n] if n in full else group for n, group in enumerate(present)]
            name = self._build.cast(self._maker.truth(formulas, groups), BOOL, INT32)
            for axis in full if stretches else ():
                present[axis] = present[axis] if self._is_whole(formulas, groups[axis]) else ()
            return self._maker.widen(name, present, wanted)

        return self._share((*formulas, *groups, *full, stretches), make)

    def _is_whole(self, formulas: list[Formula], digits: Digits) -> bool:
        polys = [literal.poly for formula in formulas for cube in formula for literal in cube]
        return not any(self._maker.may_be_short(poly, digits) for poly in polys)

    def _vector(self, poly: Poly, dtype: int, digits: Groups) -> str:
        key = (poly, dtype, *digits)
        return self._share(key, lambda: self._maker.values(poly, dtype, digits, full=[0]))

    def _bias(self, core: Core, steps: Sequence[Bias | Fill], dtype: int) -> str:
        build, maker, first = self._build, self._maker, steps[0]
        if len(steps) == 1 and isinstance(first, Bias) and first.factor == 1 and dtype in HALVES:
            load = first.value.symbol
            if isinstance(load, Load) and core.evaluator.analysis[load.tensor].dtype == dtype:
                return maker.values(first.value, dtype, self._scores)
        total = ""
        for step in steps:
            if isinstance(step, Fill):
                kept = maker.truth([step.kept], self._scores)
                fill = build.constant(step.value, FLOAT)
                total = build.op("Where", kept, total or build.constant(0, FLOAT), fill)
                continue
            name = maker.values(step.value, FLOAT, self._scores)
            if step.factor != 1:
                name = build.op("Mul", name, build.constant(step.factor, FLOAT))
            total = build.op("Add", total, name) if total else name
        return total

    def _sinks(self, core: Core, sink: Term) -> Poly:
        evaluator, heads = core.evaluator, set(self._axes.heads)
        element = evaluator.indexer.operand(sink.node, sink.place, sink.index)
        with contextlib.suppress(Unknown):
            while not variables_of(element.index) <= heads:
                if (node := evaluator.analysis.scope.producer(element.tensor)) is None:
                    break
                element = evaluator.indexer.back(node, element)
        if variables_of(element.index) <= heads:
            return Poly(evaluator.load(element))
        (_, value), *others = evaluator(element)
        if others or not value.variables <= heads:
            raise Blocked(
                sink.node, "the column that it appends to the scores is not one number a head"
            )
        return value

    def _share(self, key: Hashable, make: Callable[[], str]) -> str:
        key = (key, self._checks)
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]
