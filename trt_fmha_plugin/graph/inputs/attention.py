"""The inputs of each attention operator, and the shapes that it wants."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from trt_fmha_plugin.graph.scope import Node, kind
from trt_fmha_plugin.graph.symbolic.facts import Call
from trt_fmha_plugin.graph.symbolic.poly import ZERO, Poly, product
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.layout import Layout

_FUSED = f"{operators.DOMAIN}.{operators.ATTENTION}"
# A "mask" is added to the scores if it is floating-point. A "key_mask" of one axis holds lengths.
_ROLES = {
    "Attention": "q k v mask past_k past_v kv_lengths",
    "com.microsoft.Attention": "q weights - key_mask past_k bias",
    "com.microsoft.MultiHeadAttention": "q k v - key_mask bias past_k past_v",
    "com.microsoft.GroupQueryAttention": "q k v past_k past_v last_key total - - - bias",
    "com.microsoft.EmbedLayerNormalization": "- - - - - - - key_mask",
    f"{operators.DOMAIN}.{operators.PACK_MASK}": "mask",
}


def roles(node: Node) -> dict[str, int]:
    """The position of each input that the node has, by its role. Empty for other operators."""
    listed = node.attrs.get("inputs", "").split(",") if kind(node) == _FUSED else []
    names = listed or _ROLES.get(kind(node), "").split()
    pairs = enumerate(zip(names, node.inputs, strict=False))
    return {role: position for position, (role, tensor) in pairs if tensor.name}


def appended(call: Call) -> tuple[Poly, Poly] | None:
    """The room and the new tokens, if the node is an FmhaKvAppend on two contiguous caches."""
    if kind(call.node) != f"{operators.DOMAIN}.{operators.KV_APPEND}":
        return None
    spec = operators.KvAppendSpec.from_attributes(call.node.attrs)
    cache, new = (Layout.parse(text).groups for text in (spec.cache_layout, spec.new_layout))
    if spec.inputs != operators.KvAppendSpec.inputs or "s" not in cache or "s" not in new:
        return None
    return call.dims(0)[cache.index("s")], call.dims(2)[new.index("s")]


@dataclass(frozen=True)
class Extents:
    """`keys` includes `past`. `equal` has the pairs of lengths that must be the same."""

    batch: Poly
    queries: Poly
    keys: Poly
    past: Poly
    equal: list[tuple[Poly, Poly]]


def extents(call: Call) -> Extents:
    """Those of a node with queries. Raises Unknown or LookupError."""
    if kind(call.node) == _FUSED:
        return _fused(call)
    dims = {
        role: call.dims(position)
        for role, position in roles(call.node).items()
        if role in ("q", "k", "v", "past_k", "past_v", "weights")
    }
    tokens = {part: dims[part][2 if len(dims[part]) == 4 else 1] for part in "qkv" if part in dims}
    new = tokens.get("k", tokens["q"])
    past = dims["past_k"][-2] if "past_k" in dims else ZERO
    equal = [(tokens.get("v", new), new)]
    for part in "kv":
        if cache := dims.get(f"past_{part}"):
            heads, size = _heads(call, dims, part)
            equal += [(cache[-3], heads), (cache[-2], past), (cache[-1], size or cache[-1])]
    return Extents(dims["q"][0], tokens["q"], past + new, past, equal)


def _heads(call: Call, dims: dict[str, tuple[Poly, ...]], part: str) -> tuple[Poly, Poly | None]:
    """The head count and head size of K or V."""
    attrs, shape = call.node.attrs, dims.get(part) or dims.get("k") or dims["q"]
    if len(shape) > 3:
        return shape[1 if len(shape) == 4 else 2], shape[-1]
    heads = attrs.get("kv_num_heads") or attrs["num_heads"]
    packed = heads if part in dims else attrs["num_heads"] + 2 * heads
    return Poly(heads), dims.get("weights", shape)[-1].divide(Poly(packed))


def _fused(call: Call) -> Extents:
    spec = operators.AttentionSpec.from_attributes(call.node.attrs)

    def axes(name: str) -> Iterator[tuple[str, Poly]]:
        return zip(spec.layout_of(name).groups, call.dims(spec.inputs.index(name)), strict=True)

    holders = [name for name in operators.HOLDERS if name in spec.inputs]
    tokens = {part: dict(axes(name))["s"] for name in holders for part in name}
    equal = [(tokens.get("v", tokens["k"]), tokens["k"])]
    for name in set(holders).intersection("qkv"):
        sizes = dict(zip("hd", map(Poly, spec.stored_parts_of(name)[0]), strict=True))
        fixed = (pair for pair in axes(name) if set(pair[0]) <= set(sizes))
        equal += [(dim, product(map(sizes.__getitem__, group))) for group, dim in fixed]
    batch = dict(axes(max(holders, key=lambda name: "q" in name))).get("b", Poly(1))
    return Extents(batch, tokens["q"], tokens["k"], ZERO, equal)
