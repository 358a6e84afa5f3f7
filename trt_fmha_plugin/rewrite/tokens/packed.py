"""Copies of nodes for packed tokens.

A packed tensor has the shape of the original for a batch of one sequence, which holds all tokens
end to end. So most nodes are plain copies.
"""

from __future__ import annotations

from collections.abc import Callable

from trt_fmha_plugin.graph.builder import Builder, Length
from trt_fmha_plugin.graph.scope import Node, arg, kind, result, title
from trt_fmha_plugin.graph.symbolic.facts import Unknown, sizes
from trt_fmha_plugin.graph.symbolic.poly import ZERO
from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.rewrite.tokens.axes import TokenAxes, Tokens
from trt_fmha_plugin.rewrite.tokens.labels import only_broadcasts


def packed_shape(tokens: Tokens, name: str, axes: TokenAxes) -> list[int]:
    """With -1 for the token axis. Raises Unknown if another axis is dynamic or empty."""
    shape = list(sizes(tokens.without_tokens(axes, tokens.analysis[name].dims)))
    if 0 in shape:
        raise Unknown
    if axes.position:
        shape[axes.position.axis] = -1
    return shape


def is_empty(tokens: Tokens, name: str) -> bool:
    """Whether a tensor has no elements, like what is left of a head when RoPE turns all of it."""
    return ZERO in (tokens.analysis[name].shape or ())


def spread(build: Builder, tokens: Tokens, name: str, axes: TokenAxes, count: str) -> str:
    """The packed shape of a tensor as a vector, for `count` tokens."""
    shape: list[Length] = [*sizes(tokens.without_tokens(axes, tokens.analysis[name].dims))]
    if axes.position:
        times = shape[axes.position.axis]
        shape[axes.position.axis] = count if times == 1 else build.op("Mul", count, times)
    return build.vector(shape)


def rebuild(
    build: Builder,
    tokens: Tokens,
    node: Node,
    axes: TokenAxes,
    get: Callable[[str, TokenAxes], str],
    count: str,
) -> list[str]:
    """The packed outputs of a node that treats each token alone. `get` gives its packed inputs."""
    shape = packed_shape(tokens, result(node), axes)
    operands = list(enumerate(tokens.backward(node, axes)))
    if kind(node) == "Identity":
        return [get(arg(node), operands[0][1])]
    if tokens.reshapes(node):
        return [build.reshape(get(arg(node), operands[0][1]), shape)]
    if only_broadcasts(tokens.analysis.call(node)):
        target = spread(build, tokens, result(node), axes, count)
        return [build.op("Expand", get(arg(node), operands[0][1]), target)]
    if kind(node) == "CastLike":
        return [build.cast(get(arg(node), operands[0][1]), 0, tokens.analysis[arg(node, 1)].dtype)]
    if kind(node) == "Concat":
        operands = [entry for entry in operands if not is_empty(tokens, arg(node, entry[0]))]
    inputs = [arg(node, place) and get(arg(node, place), own) for place, own in operands]
    return [tensor.name for tensor in copy_of(build, node, inputs, node.attrs).outputs]


def copy_of(build: Builder, node: Node, inputs: list[str], attributes: dict[str, object]) -> Node:
    """The node with other inputs and attributes, under a name that shows where it came from."""
    copy = build.scope.add_node(node.op, inputs, len(node.outputs), node.domain or "", **attributes)
    copy.name = f"{title(node)}/{copy.name}"
    return copy


def batch_axis(layout: Layout) -> list[int]:
    """The axis that a packed tensor of this layout has for its one sequence, if there is one."""
    return [axis for axis, group in enumerate(layout.groups) if group == "b"]


def without_batch(layout: Layout) -> str:
    """The layout of such a tensor once that axis is gone, as offsets need it."""
    return str(Layout(tuple(group.replace("b", "") for group in layout.groups if group != "b")))
