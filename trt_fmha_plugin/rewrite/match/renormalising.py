"""Reads a mask that is applied after the Softmax, whose rows are then divided by their sums."""

from __future__ import annotations

import dataclasses
import math

from trt_fmha_plugin.graph.scope import Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.indexing import Element
from trt_fmha_plugin.graph.symbolic.poly import Poly
from trt_fmha_plugin.rewrite.match import reading
from trt_fmha_plugin.rewrite.match.core import Core

# Comparisons of a sum with 0, and the input of a Where that they pick if the sum is positive.
_POSITIVE_PLACE = {"Greater": 1, "Equal": 2}


def renormalisation(core: Core, element: Element, readers: list[Node]) -> list[Node]:
    """The nodes of `p / sum(p)` with its guards, if they are all that reads the probabilities.

    The keys that were zeroed so far then count as hidden from the Softmax itself.
    """
    analysis, by_kind = core.evaluator.analysis, {kind(node): node for node in readers}
    changed = core.sink or core.output_gains or core.rounding
    if changed or len(readers) != 2 or set(by_kind) != {"ReduceSum", "Div"}:
        return []
    total, divide = by_kind["ReduceSum"], by_kind["Div"]
    summed = [element.index[axis] for axis in analysis.call(total).integers(1, "axes") or []]
    over_keys = summed == [Poly(core.key)] and total.attrs.get("keepdims", 1)
    if not over_keys or arg(divide) != element.tensor:
        return []
    nodes = [total, divide]
    if arg(divide, 1) != result(total):
        guard = analysis.scope.producer(arg(divide, 1))
        found = guard and _guard(analysis, guard, result(total), result(total))
        if not (guard and found and found[1]):
            return []
        nodes[1:1] = found[0], guard
    for reader in reading.readers(analysis.scope, result(divide)):
        if (found := _guard(analysis, reader, result(total), result(divide))) and found[1] == 0:
            nodes += found[0], reader
    if analysis[result(nodes[-1])].dims != analysis[element.tensor].dims:
        return []
    core.terms[:0] = [dataclasses.replace(gate, fill=-math.inf) for gate in core.zeroed]
    return nodes


def _guard(analysis: Analysis, where: Node, total: str, kept: str) -> tuple[Node, float] | None:
    """For a Where that gives `kept` if `total` is positive: its test, and what it gives for 0."""
    test = analysis.scope.producer(arg(where))
    if kind(where) != "Where" or test is None or not (place := _POSITIVE_PLACE.get(kind(test))):
        return None
    fits = (arg(test), arg(where, place)) == (total, kept) and analysis[arg(test, 1)].number == 0
    other = analysis[arg(where, 3 - place)].number
    return (test, other) if fits and other is not None else None
