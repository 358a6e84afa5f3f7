"""Finds the caches, the tokens, the mask and the positions of a fused decoder."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trt_fmha_plugin.graph.scope import Blocked, Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import FLOATS, HALVES, WIDE_INTEGERS, Unknown
from trt_fmha_plugin.graph.symbolic.poly import ZERO, Poly
from trt_fmha_plugin.ops.operators import AttentionSpec
from trt_fmha_plugin.rewrite.tokens.axes import Tokens
from trt_fmha_plugin.rewrite.unpad.padding import Padding, roles_of
from trt_fmha_plugin.rewrite.unpad.reach import ATTENTION

_ROLES = {"q", "k", "v", "key_mask", "mask_bits", "mask_tiles", "bias", "alibi_slopes", "sinks"}


class NoDecoder(Exception):
    """The model as a whole cannot be paged."""


@dataclass(frozen=True)
class Cache:
    """The keys or the values of one layer: `present` is `past` and then `new`, along `axis`."""

    past: str
    new: str
    present: str
    axis: int


@dataclass(frozen=True)
class Decoder:
    """`tokens` are the new ones. `keys` are the `past` ones, and then those."""

    tokens: Tokens
    keys: Tokens
    past: Poly
    # Each attention node, with its caches by "k" and "v".
    layers: Sequence[tuple[Node, Mapping[str, Cache]]]
    mask: str | None
    positions: str | None


def find_decoder(analysis: Analysis) -> Decoder:
    """Raises NoDecoder or Blocked unless every attention node is causal over a cache of its own."""
    scope = analysis.scope
    nodes = [node for node in scope.nodes if kind(node) == ATTENTION]
    if not nodes:
        raise NoDecoder(
            "no attention in the main graph is fused: export one decoder with past keys and "
            "values, without an If around it"
        )
    layers = [(node, _caches(analysis, node)) for node in nodes]
    caches = [cache for _, own in layers for cache in own.values()]
    if len({cache.past for cache in caches}) < len(caches):
        raise NoDecoder("two attention nodes share one cache, which is not supported")
    first = analysis[caches[0].past].dims[caches[0].axis]
    for cache in caches:
        analysis.lengths.require(analysis[cache.past].dims[cache.axis], first)
    mask = next(
        (p.mask for node in nodes if (p := Padding.of(analysis, node)) and not p.value), None
    )
    analysis.settle()

    spec, cache = AttentionSpec.from_attributes(nodes[0].attrs), layers[0][1]["k"]
    dims, groups = analysis[cache.new].dims, spec.layout_of("k").groups
    axis = next(axis for axis, group in enumerate(groups) if "b" in group)
    batch = dims[axis].divide(Poly(spec.num_kv_heads if "h" in groups[axis] else 1))
    length, past = dims[cache.axis], analysis[cache.past].dims[cache.axis]
    if batch is None or length.size is not None or past.size is not None:
        raise NoDecoder("its tokens or its past have a fixed length: export both as dynamic axes")
    # Positions and token ids can both index tables, so only the name tells them apart.
    named = [
        value.name
        for value in scope.proto.input
        if "position" in value.name and analysis[value.name].dtype in WIDE_INTEGERS
    ]
    if len(named) > 1:
        raise NoDecoder(f"it has several inputs of positions, {', '.join(named)}: export just one")
    tokens, keys = Tokens(analysis, batch, length), Tokens(analysis, batch, past + length)
    return Decoder(tokens, keys, past, layers, mask, next(iter(named), None))


def _caches(analysis: Analysis, node: Node) -> dict[str, Cache]:
    spec, roles = AttentionSpec.from_attributes(node.attrs), roles_of(node)
    no_cache = Blocked(
        node,
        "its keys and values are not a past input joined with new tokens by Concat, and given out "
        "again: export a decoder-only model with past keys and values, in standard operators",
    )
    if not roles.keys() >= {"q", "k", "v"}:
        raise no_cache
    if not spec.causal or spec.alignment != "bottom_right":
        raise Blocked(node, "it is not causal over its past, so its result depends on later tokens")
    if extra := roles.keys() - _ROLES:
        raise Blocked(node, f"it has the input {min(extra)}: rewrite without --right-padded")
    if any(analysis[roles[part]].dtype not in HALVES for part in "qkv") or spec.q_block:
        raise Blocked(node, "it is quantised: rewrite with --precision fp16 or bf16")
    caches = {}
    for part in "kv":
        groups = spec.layout_of(part).groups
        with contextlib.suppress(Unknown):
            if "s" in groups and any("b" in group for group in groups):
                caches[part] = _cache(analysis, roles[part], groups.index("s"))
    if len(caches) < 2 or len(node.outputs) > 1:
        raise no_cache
    return caches


def _cache(analysis: Analysis, operand: str, axis: int) -> Cache:
    """Raises Unknown unless the operand is a copy of a present output."""
    scope = analysis.scope
    joined = _copied(analysis, operand)
    node = scope.producer(joined)
    if node is None or kind(node) != "Concat" or analysis.call(node).axis() != axis:
        raise Unknown
    parts = _filled(analysis, node)
    presents = [name for name in scope.outputs if _copied(analysis, name) == joined]
    if len(parts) != 2 or len(presents) != 1:
        raise Unknown
    past = _copied(analysis, parts[0])
    if scope.producer(past) is not None or analysis[past].weight:
        raise Unknown
    return Cache(past, parts[1], presents[0], axis)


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
