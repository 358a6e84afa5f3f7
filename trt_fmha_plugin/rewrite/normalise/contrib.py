"""ONNX Runtime's com.microsoft attention operators in plain nodes."""

from __future__ import annotations

import math

from onnx import TensorProto

from trt_fmha_plugin.graph.scope import arg
from trt_fmha_plugin.rewrite.normalise.group_query import lower_group_query as lower_group_query
from trt_fmha_plugin.rewrite.normalise.lower import INT64, Heads, Lowering

_COMMON = "num_heads scale mask_filter_value unidirectional"
_LOWEST_HALF = -65504


def lower_attention(it: Lowering) -> None:
    """Attention, which holds its own projection."""
    node, build = it.node, it.build
    it.check(f"{_COMMON} qkv_hidden_sizes rotary_embedding_dim", inputs=range(6), outputs=2)
    widths = node.attrs.get("qkv_hidden_sizes") or [it.size(arg(node, 1), 1) // 3] * 3
    packed = build.op("MatMul", arg(node), arg(node, 1))
    packed = build.op("Add", packed, arg(node, 2)) if arg(node, 2) else packed
    q, k, v = it.unpack(packed, [node.attrs["num_heads"]] * 3, widths)
    if past := arg(node, 4):
        k, v = (it.after(build.op("Gather", past, n), part) for n, part in enumerate((k, v)))
    _mask(it, arg(node, 3), arg(node, 5), q, k)
    it.give(0, it.merge(it.attend(q, k, v)))
    if it.is_used(1):
        parts = [build.unsqueeze(part.name, [0]) for part in (k, v)]
        it.give(1, build.op("Concat", *parts, axis=0))


def lower_multi_head(it: Lowering) -> None:
    """MultiHeadAttention, with separate, packed or already split inputs."""
    node, build, count = it.node, it.build, it.node.attrs["num_heads"]
    it.check(_COMMON, inputs=range(8), outputs=3)
    names, bias, start = [arg(node, place) for place in range(3)], arg(node, 3), 0
    parts: list[Heads] = []
    for name in filter(None, names):
        if it.rank(name) == 5:
            it.refuse(bias, "both packed inputs and a bias")
            for part in range(it.size(name, 3)):
                picked = build.transpose(build.op("Gather", name, part, axis=3), [0, 2, 1, 3])
                parts.append(Heads(picked, count, it.size(name, 4)))
        elif it.rank(name) == 4:
            # Keys and values that are already split have had their bias.
            parts.append(it.heads(name))
        else:
            width = it.size(name, 2)
            biased = build.op("Add", name, _part(it, bias, start, width)) if bias else name
            parts.append(it.split(biased, count, width))
            start += width
    it.refuse(len(parts) != 3, "these inputs")
    if node.attrs.get("unidirectional") and names[1]:
        # ONNX Runtime's own kernels disagree on where the diagonal then lies.
        queries = it.analysis[names[0]].dims[1]
        keys = it.analysis[names[1]].dims[2 if it.rank(names[1]) == 4 else 1]
        it.refuse(
            not it.is_as_long(queries, keys), "causal keys of another length than the queries"
        )
    q, k, v = parts[0], it.after(arg(node, 6), parts[1]), it.after(arg(node, 7), parts[2])
    _mask(it, arg(node, 4), arg(node, 5), q, k)
    for output, name in enumerate([it.merge(it.attend(q, k, v)), k.name, v.name]):
        it.give(output, name)


def _part(it: Lowering, bias: str, start: int, width: int) -> str:
    """A third of the bias, stored so that the projections can be packed."""
    scope = it.build.scope
    if (tensor := scope.constant(bias)) is None:
        return it.build.slice(bias, 0, start, start + width)
    return scope.add_constant(scope.read(tensor)[start : start + width])


def _mask(it: Lowering, mask: str, bias: str, q: Heads, k: Heads) -> None:
    build, fill = it.build, it.node.attrs.get("mask_filter_value", -10000.0)
    if it.dtype == TensorProto.FLOAT16 and fill < _LOWEST_HALF:
        fill = -math.inf
    if bias:
        it.add(bias)
    if it.switch("unidirectional"):
        it.keep_window(q, k, build.op("Sub", it.tokens(k), it.tokens(q)), -1, 0)
    if not mask:
        return
    rank = it.rank(mask)
    it.refuse(rank > 3, "a 4-D mask")
    if it.node.op == "Attention" and rank == 2 and it.analysis[mask].dims[1] == 1:
        # ONNX Runtime ignores a mask of one column, whatever it holds.
        return
    if rank > 1:
        visible = build.op("Greater", mask, build.constant(0, TensorProto.INT32))
        it.keep(build.unsqueeze(visible, [1, 2] if rank == 2 else [1]), fill)
        return
    entries, batch = (it.analysis[name].dims[0] for name in (mask, arg(it.node)))
    # One entry would not be broadcast, so equal names mean equal lengths.
    if it.is_as_long(entries, batch):
        it.keep_first(mask, k, fill)
        return
    # Ends may be followed by starts. Where there are none, the zeros behind stand for them.
    count = build.dim(q.name, 0)
    it.refuse(it.node.op != "Attention" and entries.size != batch.size, "cumulative lengths")
    both = build.op("Concat", mask, build.op("Sub", mask, mask), axis=0)
    it.keep_first(build.slice(both, 0, 0, count), k, fill)
    if it.node.op == "Attention":
        starts = build.op("Cast", build.slice(both, 0, count, build.op("Mul", count, 2)), to=INT64)
        # In a vector of 3 x batch + 2, offsets stand in their place, and hide nothing.
        has_starts = build.op("Equal", build.dim(mask, 0), build.op("Mul", count, 2))
        starts = build.op("Mul", starts, build.op("Cast", has_starts, to=INT64))
        it.keep(build.at_least(build.range(it.tokens(k)), it.per_sequence(starts)), fill)
