"""Brings unusual spellings around a Softmax into the one that the matcher reads."""

from __future__ import annotations

import functools

from trt_fmha_plugin.rewrite import reading
from trt_fmha_plugin.rewrite.lower import Lowering
from trt_fmha_plugin.rewrite.scope import Node, Scope, arg, kind, result
from trt_fmha_plugin.rewrite.symbolic.analysis import Analysis
from trt_fmha_plugin.rewrite.symbolic.facts import Unknown

_MAX_SUMMANDS = 4


def spelt(scope: Scope, node: Node) -> tuple[str, Node] | None:
    """For `Exp(x) / ReduceSum(Exp(x))` or `Exp(LogSoftmax(x))`: x, and the node with the axis."""
    if kind(node) not in ("Div", "Exp") or (first := scope.producer(arg(node))) is None:
        return None
    if node.op == "Exp":
        return (arg(first), first) if kind(first) == "LogSoftmax" else None
    total = scope.producer(arg(node, 1))
    if total is None or (kind(first), kind(total), arg(total)) != ("Exp", "ReduceSum", arg(node)):
        return None
    return (arg(first), total) if total.attrs.get("keepdims", 1) else None


def lower_spelt(it: Lowering) -> None:
    """One Softmax node for several."""
    if (found := spelt(it.analysis.scope, it.node)) is None:
        raise Unknown
    scores, holder = found
    attrs = dict(holder.attrs)
    if holder.op == "ReduceSum":
        axes, rank = it.analysis.call(holder).integers(1, "axes") or [], it.rank(scores)
        it.refuse(len(axes) != 1, "a sum over several axes")
        # Before opset 13, Softmax also covers the axes behind its own.
        old = it.analysis.scope.document.opset < 13
        it.refuse(old and axes[0] % rank != rank - 1, "a sum over an inner axis")
        attrs = {"axis": axes[0]}
    it.softmax = result(it.build.scope.add_node("Softmax", [scores], **attrs))
    it.give(0, it.softmax)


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
