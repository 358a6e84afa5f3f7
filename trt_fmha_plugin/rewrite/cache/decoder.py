"""Finds the caches, the tokens, the mask and the positions of a fused decoder."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from trt_fmha_plugin.graph.dataflow import reach
from trt_fmha_plugin.graph.scope import Blocked, Node, Scope, arg, kind, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import FLOATS, HALVES, WIDE_INTEGERS, Unknown
from trt_fmha_plugin.graph.symbolic.poly import ZERO, Poly
from trt_fmha_plugin.ops.operators import AttentionSpec
from trt_fmha_plugin.rewrite.tokens.axes import Tokens
from trt_fmha_plugin.rewrite.tokens.nodes import ATTENTION, reads_only_form, roles_of

_MASKS = ("key_mask", "mask_bits", "bias")
_ROLES = {"q", "k", "v", *_MASKS, "mask_tiles", "alibi_slopes", "sinks"}
_FIXED = "its new tokens or its past have no length of their own: export both as dynamic axes"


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
    spec, cache = AttentionSpec.from_attributes(nodes[0].attrs), layers[0][1]["k"]
    dims, groups = analysis[cache.new].dims, spec.layout_of("k").groups
    axis = next(axis for axis, group in enumerate(groups) if "b" in group)
    batch = dims[axis].divide(Poly(spec.num_kv_heads if "h" in groups[axis] else 1))
    length, past = dims[cache.axis], analysis[cache.past].dims[cache.axis]
    if batch is None or length.size is not None or past.size is not None:
        raise NoDecoder(_FIXED)
    # Positions and token ids can both index tables, so only the name tells them apart.
    named = [
        value.name
        for value in scope.proto.input
        if "position" in value.name and analysis[value.name].dtype in WIDE_INTEGERS
    ]
    if len(named) > 1 or any(len(analysis[name].shape or ()) not in (1, 2) for name in named):
        raise NoDecoder(f"{', '.join(named)} is not one position for each token")
    mask = _mask(analysis, nodes, {*named, *(cache.past for cache in caches)})
    if mask and analysis[mask].dims[1] != length:
        for dim, wanted in zip(analysis[mask].dims, (batch, past + length), strict=True):
            analysis.lengths.require(dim, wanted)
    else:
        mask = None
    analysis.assume_equal_axes()
    batch, length, past = map(analysis.lengths.resolve, (batch, length, past))
    if length.symbol is None or past.symbol is None or length == past:
        raise NoDecoder(_FIXED)
    tokens, keys = Tokens(analysis, batch, length), Tokens(analysis, batch, past + length)
    return Decoder(tokens, keys, past, layers, mask, next(iter(named), None))


def _mask(analysis: Analysis, nodes: Sequence[Node], others: set[str]) -> str | None:
    """The one input of two axes whose values the attention nodes' masks depend on."""
    masks = [name for node in nodes for role, name in roles_of(node).items() if role in _MASKS]
    sources = sources_of(analysis.scope, masks)
    found = [
        value.name
        for value in analysis.scope.proto.input
        if value.name in sources - others and len(analysis[value.name].shape or ()) == 2
    ]
    return found[0] if len(found) == 1 else None


def sources_of(scope: Scope, names: Iterable[str]) -> set[str]:
    """These tensors, and all whose values they depend on."""

    def read(name: str) -> list[str]:
        node = scope.producer(name)
        inputs = enumerate(node.inputs) if node else ()
        return [x.name for place, x in inputs if node and not reads_only_form(node, place)]

    return set(reach(names, read))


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
