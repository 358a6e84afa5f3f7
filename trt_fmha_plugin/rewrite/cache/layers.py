"""Finds the caches of one attention node, in each way that an export can add tokens to them."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import NamedTuple

from trt_fmha_plugin.graph.scope import Blocked, Node, arg, kind, result
from trt_fmha_plugin.graph.small_floats import FP8
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import FLOATS, HALVES, Unknown
from trt_fmha_plugin.graph.symbolic.poly import ZERO, Poly
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.ops.operators import AttentionSpec, KvAppendSpec
from trt_fmha_plugin.rewrite.match import reading
from trt_fmha_plugin.rewrite.tokens.nodes import roles_of

MASKS = ("key_mask", "mask_bits", "bias")
NOT_CAUSAL = "it is not causal over its past, so its result depends on later tokens"
_ROLES = {"q", "k", "v", *MASKS, "mask_tiles", "kv_lengths", "alibi_slopes", "sinks"}
_KV_APPEND = f"{operators.DOMAIN}.{operators.KV_APPEND}"


class Write(NamedTuple):
    """A tensor with the slot of each sequence's first new token, or the slot after its last."""

    slots: str
    is_end: bool


@dataclass(frozen=True)
class Cache:
    """The keys or the values of one layer: `present` is `past` and then `new`."""

    past: str
    present: str
    layout: Layout
    # The length of the past's token axis.
    room: Poly
    new: str
    new_layout: Layout
    # None if the new tokens are concatenated. Otherwise the cache is static.
    write: Write | None
    # The step with which the present is rounded to FP8 on its way to attention, or 0.
    step: float


@dataclass(frozen=True)
class Layer:
    """An attention node, with its caches by "k" and "v"."""

    node: Node
    spec: AttentionSpec
    roles: dict[str, str]
    caches: dict[str, Cache]


def find_layer(analysis: Analysis, node: Node) -> Layer:
    """Raises Blocked unless the node attends to two caches, and to nothing else."""
    spec, roles = AttentionSpec.from_attributes(node.attrs), roles_of(node)
    caches = {}
    for part in roles.keys() & set("kv"):
        with contextlib.suppress(Unknown):
            caches[part] = _cache(analysis, roles[part], spec.layout_of(part))
        if part not in caches:
            _check_near_misses(analysis, node, roles[part])
    if len(caches) < 2 or len(node.outputs) > 1:
        raise Blocked(
            node,
            "its keys and values are not past inputs that gain the new tokens by Concat, "
            "GroupQueryAttention or a linear TensorScatter, and are given out again: export a "
            "decoder-only model with past keys and values",
        )
    if extra := roles.keys() - _ROLES:
        raise Blocked(node, f"it has the input {min(extra)}, which is not supported beside pages")
    if analysis[roles["q"]].dtype not in HALVES or spec.q_block or spec.kv_type:
        raise Blocked(node, "it is quantised: rewrite with --precision fp16 or bf16")
    # Without lengths, a static cache has its diagonal at its end, and not at the last token.
    knows_end = "kv_lengths" in roles or not any(cache.write for cache in caches.values())
    is_bounded = max(spec.window_left, spec.window_right) >= 0 or spec.chunk_size
    is_positional = spec.causal or is_bounded or "alibi_slopes" in roles
    if is_positional and not (knows_end and spec.alignment == "bottom_right"):
        raise Blocked(node, NOT_CAUSAL)
    return Layer(node, spec, roles, {part: caches[part] for part in "kv"})


def _check_near_misses(analysis: Analysis, attention: Node, operand: str) -> None:
    """Raises Blocked if the operand is a cache in a form that cannot be paged."""
    scope, joined = analysis.scope, _copied(analysis, operand)
    if (node := scope.producer(joined)) and kind(node) == "Pad":
        raise Blocked(
            attention, "its head size is no multiple of 8, as pools need: leave out --cache"
        )
    presents = filter(None, (scope.producer(_copied(analysis, name)) for name in scope.outputs))
    if any(kind(node) == "Slice" and _copied(analysis, arg(node)) == joined for node in presents):
        raise Blocked(
            attention,
            "its present output is cut to a window: export with a cache that keeps every token, "
            "such as transformers' DynamicCache() without a config",
        )


def _cache(analysis: Analysis, operand: str, layout: Layout) -> Cache:
    """Raises Unknown unless the operand is a copy of a present output."""
    scope, joined, step = analysis.scope, _copied(analysis, operand), 0.0
    node = scope.producer(joined)
    if node and analysis[joined].dtype == FP8 and (found := reading.step(analysis, node, FP8)):
        joined, step = _copied(analysis, arg(node)), found
        node = scope.producer(joined)
    if node is None or "s" not in layout.groups or "b" not in layout.letters:
        raise Unknown
    past, new, new_layout, write = _update(analysis, node, joined, layout)
    past = _copied(analysis, past)
    presents = [name for name in scope.outputs if _copied(analysis, name) == joined]
    if len(presents) != 1 or scope.producer(past) is not None or analysis[past].weight:
        raise Unknown
    room = analysis[past].dims[layout.groups.index("s")]
    return Cache(past, presents[0], layout, room, new, new_layout, write, step)


def _update(
    analysis: Analysis, node: Node, output: str, layout: Layout
) -> tuple[str, str, Layout, Write | None]:
    """The past, the new tokens, their layout, and where they go."""
    axis, call = layout.groups.index("s"), analysis.call(node)
    parts = _filled(analysis, node) if kind(node) == "Concat" else []
    if len(parts) == 2 and call.axis() == axis:
        return parts[0], parts[1], layout, None
    is_linear = node.attrs.get("mode", "linear") == "linear" and layout.groups[0] == "b"
    if kind(node) == "TensorScatter" and call.axis(-2) == axis and is_linear and call.has(2):
        return arg(node), arg(node, 1), layout, Write(arg(node, 2), is_end=False)
    if kind(node) == _KV_APPEND:
        spec, roles = KvAppendSpec.from_attributes(node.attrs), roles_of(node)
        part = "kv"[output != result(node)]
        is_plain = set(roles) == set(KvAppendSpec.inputs) and analysis[output].dtype in HALVES
        if is_plain and Layout.parse(spec.cache_layout) == layout:
            write = Write(roles["kv_lengths"], is_end=True)
            return roles[f"{part}_cache"], roles[part], Layout.parse(spec.new_layout), write
    raise Unknown


def _filled(analysis: Analysis, concat: Node) -> list[str]:
    """Its inputs, without the empty tensors from which transformers starts a cache."""
    names = [tensor.name for tensor in concat.inputs]
    return [name for name in names if math.prod(analysis[name].dims, start=Poly(1)) != ZERO]


def _copied(analysis: Analysis, name: str) -> str:
    """The first tensor with the same values, apart from rounding."""
    while (node := analysis.scope.producer(name)) is not None:
        if kind(node) == "Concat" and len(parts := _filled(analysis, node)) == 1:
            name = parts[0]
        elif kind(node) == "Identity" or (kind(node) == "Cast" and _keeps_floats(analysis, node)):
            name = arg(node)
        else:
            break
    return name


def _keeps_floats(analysis: Analysis, cast: Node) -> bool:
    return all(analysis[name].dtype in FLOATS for name in (arg(cast), result(cast)))
