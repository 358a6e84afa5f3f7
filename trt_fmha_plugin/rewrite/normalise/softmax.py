"""Brings unusual spellings around a Softmax into the one that the matcher reads."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

from trt_fmha_plugin.graph.scope import Node, Scope, arg, kind, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.rewrite.match import reading
from trt_fmha_plugin.rewrite.normalise.lower import Lowering

_MAX_SUMMANDS = 4


@dataclass(frozen=True)
class Spelt:
    """A Softmax in several nodes."""

    scores: str
    # The node that names the axis, and for a reduction its result as it meets the scores.
    holder: Node
    total: str = ""
    # V, if the product comes before the division.
    values: str = ""
    # What a logarithm of the sum subtracts from the scores first, and adds again.
    shift: str = ""


def spelt(scope: Scope, node: Node) -> Spelt | None:
    """For the last node of `e / sum(e)`, `e @ v / sum(e)`, or Exp of a logarithm of Softmax."""
    if kind(node) not in ("Div", "Exp") or (first := scope.producer(arg(node))) is None:
        return None
    if node.op == "Exp":
        if kind(first) == "LogSoftmax":
            return Spelt(arg(first), first)
        return _less_log_sum(scope, arg(first), arg(first, 1)) if kind(first) == "Sub" else None
    weights, values = (arg(first), arg(first, 1)) if kind(first) == "MatMul" else (arg(node), "")
    power, total = scope.producer(weights), _reduction(scope, arg(node, 1), "ReduceSum", weights)
    if power is None or total is None or kind(power) != "Exp":
        return None
    return Spelt(arg(power), total, arg(node, 1), values)


def _less_log_sum(scope: Scope, scores: str, name: str) -> Spelt | None:
    """If `name` is ReduceLogSumExp(x), `log(sum(exp(x)))` or `log(sum(exp(x - m))) + m`."""

    def source(name: str, op: str) -> Node | None:
        node = scope.producer(name)
        return node if node is not None and kind(node) == op else None

    if total := _reduction(scope, name, "ReduceLogSumExp", scores):
        return Spelt(scores, total, name)
    add = source(name, "Add")
    for logarithm, shift in (
        itertools.permutations((arg(add), arg(add, 1))) if add else [(name, "")]
    ):
        log = source(logarithm, "Log")
        total = log and source(arg(log), "ReduceSum")
        power = total and total.attrs.get("keepdims", 1) and source(arg(total), "Exp")
        if not (total and power):
            continue
        centred = source(arg(power), "Sub") if shift else None
        operands = (arg(centred), arg(centred, 1)) if centred else (arg(power), "")
        if operands == (scores, shift):
            return Spelt(scores, total, result(total), shift=shift)
    return None


def _reduction(scope: Scope, name: str, op: str, source: str) -> Node | None:
    node = scope.producer(name)
    if node is not None and kind(node) == "Unsqueeze":
        node = scope.producer(arg(node))
        if node is not None and node.attrs.get("keepdims", 1):
            return None
    elif node is not None and not node.attrs.get("keepdims", 1):
        return None
    return node if node is not None and (kind(node), arg(node)) == (op, source) else None


def lower_spelt(it: Lowering) -> None:
    """One Softmax node for several."""
    if (found := spelt(it.analysis.scope, it.node)) is None:
        raise Unknown
    analysis, attrs = it.analysis, dict(found.holder.attrs)
    if found.total:
        axes, rank = _summed_axes(it, found), it.rank(found.scores)
        if len(axes) != 1:
            is_trailing = axes and axes[0] == rank - len(axes) and not found.values
            it.refuse(not is_trailing, "a sum over several axes that are not the last ones")
            _lower_grid(it, found.scores, len(axes))
            return
        # Before opset 13, Softmax also covers the axes behind its own.
        needs_last = analysis.scope.document.opset < 13 or found.values
        it.refuse(needs_last and axes[0] != rank - 1, "a sum over an inner axis")
        attrs = {"axis": axes[0]}
    it.softmax = result(it.build.scope.add_node("Softmax", [found.scores], **attrs))
    it.refuse(found.values and it.rank(found.values) < 2, "a vector of values")
    it.give(0, it.build.op("MatMul", it.softmax, found.values) if found.values else it.softmax)


def _summed_axes(it: Lowering, found: Spelt) -> list[int]:
    analysis, rank = it.analysis, it.rank(found.scores)

    def axes_of(node: Node) -> list[int]:
        return sorted(axis % rank for axis in analysis.call(node).integers(1, "axes") or [])

    axes = axes_of(found.holder)
    if (back := analysis.scope.producer(found.total)) and back is not found.holder:
        it.refuse(axes_of(back) != axes, "sums that are moved to another axis")
    if found.shift:
        dims = dict(zip(range(rank)[::-1], analysis[found.shift].dims[::-1], strict=False))
        varies = it.rank(found.shift) > rank or any(dims.get(axis, 1) != 1 for axis in axes)
        it.refuse(varies, "a shift that differs by key")
    return axes


def _lower_grid(it: Lowering, scores: str, count: int) -> None:
    """Merges the last `count` axes, which are a grid of keys, and as many of queries before."""
    build, rank = it.build, it.rank(scores)
    dims = [build.dim(scores, axis) for axis in range(rank)]
    first = rank - count * (2 if rank > 2 * count else 1)
    multiply = functools.partial(build.op, "Mul")
    merged = [functools.reduce(multiply, dims[n : n + count]) for n in range(first, rank, count)]
    flat = build.reshape(scores, dims[:first] + merged)
    it.softmax = build.op("Softmax", flat, axis=first + len(merged) - 1)
    it.give(0, build.reshape(it.softmax, dims))


def reshaped_bias(analysis: Analysis, softmax: Node) -> tuple[Node, list[str]] | None:
    """A Reshape that splits the keys into a grid, and what is added before they merge again.

    Segment Anything and ViTDet add their relative positions so.
    """
    scope, node = analysis.scope, analysis.scope.producer(arg(softmax))
    while node is not None and reading.is_float_cast(analysis, node):
        node = scope.producer(arg(node))
    shape = analysis[arg(softmax)].shape
    if not shape or node is None or kind(node) != "Reshape":
        return None
    grid, summands = analysis[arg(node)].shape, list[str]()
    if not grid or grid[-1] == shape[-1]:
        return None
    node = scope.producer(arg(node))
    while node is not None and kind(node) == "Add" and len(summands) < _MAX_SUMMANDS:
        side = int(analysis[arg(node)].shape != grid)
        summands.append(arg(node, 1 - side))
        node = scope.producer(arg(node, side))
    if not summands or node is None or kind(node) != "Reshape":
        return None
    fits = analysis[result(node)].shape == grid and analysis[arg(node)].shape == shape
    return (node, summands) if fits else None


def lower_reshaped_bias(it: Lowering) -> None:
    """Reshapes the bias instead of the scores."""
    if (found := reshaped_bias(it.analysis, it.node)) is None:
        raise Unknown
    build, (split, summands) = it.build, found
    bias = functools.reduce(functools.partial(build.op, "Add"), summands)
    bias = build.op("Expand", bias, build.op("Shape", result(split)))
    scores = build.op("Add", arg(split), build.op("Reshape", bias, build.op("Shape", arg(split))))
    scores = build.cast(scores, it.analysis[arg(split)].dtype, it.dtype)
    it.softmax = result(build.scope.add_node("Softmax", [scores], **it.node.attrs))
    it.give(0, it.softmax)
