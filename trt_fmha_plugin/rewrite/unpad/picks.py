"""Nodes that pick single tokens, as CLS and last-token heads do.

The picked token may be padding, as position 0 is after padding on the left. It is then computed
all the same: the node is run on the tokens' numbers too, which shows the ones to keep.
"""

from __future__ import annotations

from dataclasses import dataclass

from trt_fmha_plugin.graph.scope import Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.cases import symbols_of
from trt_fmha_plugin.graph.symbolic.elements import Evaluator, Memory
from trt_fmha_plugin.graph.symbolic.facts import Unknown, sizes
from trt_fmha_plugin.graph.symbolic.indexing import Element, Indexer
from trt_fmha_plugin.graph.symbolic.poly import ZERO, Poly, Var, product, variables_of
from trt_fmha_plugin.graph.symbolic.shapes import slice_ranges
from trt_fmha_plugin.rewrite.tokens.axes import TokenAxes, Tokens


@dataclass(frozen=True)
class Pick:
    """`axes` are those of the node's first input, and `features` the others that are not 1."""

    node: Node
    axes: TokenAxes
    features: tuple[int, ...]
    # Whether it takes position 0 and no other, which padding on the right leaves real.
    is_first: bool


def pick_of(tokens: Tokens, node: Node, axes: TokenAxes) -> Pick:
    """Raises Unknown unless the node takes a few whole tokens from its first input."""
    call = tokens.analysis.call(node)
    rest = sizes(tokens.without_tokens(axes, call.dims()))
    features = tuple(axis for axis, size in enumerate(rest) if size != 1)
    out, is_first = tokens.analysis[result(node)], False
    if kind(node) == "Slice":
        ranged = [axis % len(rest) for axis, *_ in slice_ranges(call)]
        if not set(features).isdisjoint(ranged):
            raise Unknown
        indexed = [axis for axis in ranged if out.dims[axis] != call.dims()[axis]]
        lengths = [out.dims[axis] for axis in indexed]
        is_first = sizes(lengths) == (1,) and out.offsets == (ZERO,) * len(rest)
    elif kind(node) == "GatherND":
        depth = sizes(call.dims(1)[-1:])[0]
        indexed = list(range(node.attrs.get("batch_dims", 0) + depth))
    elif kind(node) in ("Gather", "GatherElements"):
        indexed, is_first = [call.axis()], call.inputs[1].number == 0
    else:
        raise Unknown
    is_first &= axes.position is not None and indexed == [axes.position.axis]
    token_axes = [digit.axis for digit in axes if digit]
    if not set(features).isdisjoint([*indexed, *token_axes]):
        raise Unknown
    if kind(node) == "GatherElements":
        _require_constant_along(tokens, arg(node, 1), features)
    count = product(out.dims).divide(product(map(Poly, rest)))
    each = count and count.divide(tokens.batch)
    if count is None or not set(count.symbols).isdisjoint(tokens.length.symbols):
        raise Unknown
    if each and each.size and tokens.length.size and 2 * each.size > tokens.length.size:
        raise Unknown
    return Pick(node, axes, features, is_first)


def _require_constant_along(tokens: Tokens, name: str, features: tuple[int, ...]) -> None:
    dims = tokens.analysis[name].dims
    index = tuple(ZERO if dim == 1 else Poly(Var(f"pick{a}", dim)) for a, dim in enumerate(dims))
    evaluator = Evaluator(Indexer(tokens.analysis, variables_of(index)), Memory(set()))
    varying = variables_of(map(Poly, symbols_of(evaluator(Element(name, index)))))
    if varying & variables_of(index[axis] for axis in features):
        raise Unknown
