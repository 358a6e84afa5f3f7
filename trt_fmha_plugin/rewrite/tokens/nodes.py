"""What the passes after fusion ask about a single node."""

from __future__ import annotations

import contextlib

from trt_fmha_plugin.graph.scope import Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.operators import AttentionSpec, KvAppendSpec
from trt_fmha_plugin.rewrite.tokens.axes import TokenAxes, Tokens

ATTENTION = f"{operators.DOMAIN}.{operators.ATTENTION}"


def roles_of(node: Node) -> dict[str, str]:
    """The inputs of an FmhaAttention or FmhaKvAppend node by their names in docs/operators.md."""
    spec = KvAppendSpec if node.op == operators.KV_APPEND else AttentionSpec
    names = spec.from_attributes(node.attrs).inputs
    return {role: arg(node, place) for place, role in enumerate(names)}


def key_holder(node: Node) -> str:
    """The role of an attention node's input that holds K."""
    return next(role for role in roles_of(node) if role in operators.HOLDERS and "k" in role)


def axes_of(tokens: Tokens, node: Node, holder: str) -> TokenAxes | None:
    """Those of an attention node's input with Q, K or V, or of "out", if it holds our tokens."""
    spec = AttentionSpec.from_attributes(node.attrs)
    name = result(node) if holder == "out" else roles_of(node)[holder]
    parts = spec.stored_parts_of(holder)
    sizes = {"p": len(parts), "h": parts[0][0], "d": parts[0][1]}
    with contextlib.suppress(Unknown):
        return tokens.in_layout(spec.layout_of(holder), tokens.analysis[name].dims, sizes)
    return None


def reads_only_form(node: Node, place: int) -> bool:
    """Whether the node reads just the shape or the type of this input."""
    return kind(node) in ("Shape", "Size") or (kind(node) == "CastLike" and place == 1)
