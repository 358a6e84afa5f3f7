"""ONNX Runtime's com.microsoft attention operators in plain nodes."""

from __future__ import annotations

from onnx import TensorProto

from trt_fmha_plugin.graph.scope import arg
from trt_fmha_plugin.rewrite.normalise.lower import END, INT64, Heads, Lowering

_COMMON = "num_heads scale mask_filter_value unidirectional"


def lower_attention(it: Lowering) -> None:
    """Attention, which holds its own projection."""
    node, build = it.node, it.build
    _check(it, f"{_COMMON} qkv_hidden_sizes rotary_embedding_dim", inputs=6, outputs=2)
    widths = node.attrs.get("qkv_hidden_sizes") or [it.size(arg(node, 1), 1) // 3] * 3
    packed = build.op("MatMul", arg(node), arg(node, 1))
    packed = build.op("Add", packed, arg(node, 2)) if arg(node, 2) else packed
    q, k, v = _unpack(it, packed, [node.attrs["num_heads"]] * 3, widths)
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
    _check(it, _COMMON, inputs=8, outputs=3)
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


def lower_group_query(it: Lowering) -> None:
    """GroupQueryAttention, whose cache holds a different number of tokens for each sequence."""
    node, build, attrs = it.node, it.build, it.node.attrs
    known = "num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved"
    _check(it, f"{known} smooth_softmax causal", inputs=12, outputs=3)
    counts = [attrs["num_heads"], attrs["kv_num_heads"], attrs["kv_num_heads"]]
    if arg(node, 1):
        q, k, v = (it.split(arg(node, n), counts[n], it.size(arg(node, n), 2)) for n in range(3))
    else:
        size = it.size(arg(node), 2) // sum(counts)
        q, k, v = _unpack(it, arg(node), counts, [count * size for count in counts])
    new = it.tokens(q)
    total = build.reshape(build.op("Cast", arg(node, 6), to=INT64), [1])
    filled = build.op("Add", build.reshape(build.op("Cast", arg(node, 5), to=INT64), [-1]), 1)
    # A first prompt is padded on the right, and starts at 0 whatever its length.
    start = build.op("Where", build.op("Equal", total, new), 0, build.op("Sub", filled, new))
    if attrs.get("do_rotary"):
        steps = build.op("Add", build.unsqueeze(start, [1]), build.range(new))
        it.refuse(arg(node, 9), "position_ids")
        q, k = _rotate(it, q, steps), _rotate(it, k, steps)
    if arg(node, 3):
        k, v = (_append(it, arg(node, 3 + n), part, start, total) for n, part in enumerate((k, v)))
    limit = it.keep_first(build.op("Add", start, new), k)
    # Even the padding of a first prompt sees no padded key.
    it.keep(build.op("Less", build.range(it.tokens(k)), it.per_sequence(filled)))
    if attrs.get("causal", 1):
        window = attrs.get("local_window_size", -1)
        it.keep_window(q, k, build.op("Sub", limit, new), window - 1 if window > 0 else -1, 0)
    if arg(node, 10):
        it.refuse(arg(node, 3), "both a cache and an attention bias")
        it.add(arg(node, 10))
    smooth = attrs.get("smooth_softmax", 0) > 0
    sinks = arg(node, 11) or (build.constant([0] * q.count, it.dtype) if smooth else "")
    for output, name in enumerate([it.merge(it.attend(q, k, v, sinks)), k.name, v.name]):
        it.give(output, name)


def _check(it: Lowering, attributes: str, *, inputs: int, outputs: int) -> None:
    """Refuses whatever the lowering does not read."""
    node = it.node
    for name in sorted(set(node.attrs) - set(attributes.split())):
        default = "NONE" if name.endswith("quant_type") else 0
        it.refuse(
            node.attrs[name] != default and "epsilon" not in name, f"{name}={node.attrs[name]}"
        )
    for place in range(inputs, len(node.inputs)):
        it.refuse(arg(node, place), f"input {place} ({arg(node, place)})")
    for place in range(outputs, len(node.outputs)):
        it.refuse(it.is_used(place), "the scores as an output")


def _unpack(it: Lowering, packed: str, counts: list[int], widths: list[int]) -> list[Heads]:
    starts = [sum(widths[:part]) for part in range(3)]
    return [
        it.split(it.build.slice(packed, 2, start, start + width), count, width)
        for start, count, width in zip(starts, counts, widths, strict=True)
    ]


def _part(it: Lowering, bias: str, start: int, width: int) -> str:
    """A third of the bias, stored so that the projections can be packed."""
    scope = it.build.scope
    if (tensor := scope.constant(bias)) is None:
        return it.build.slice(bias, 0, start, start + width)
    return scope.add_constant(scope.read(tensor)[start : start + width])


def _mask(it: Lowering, mask: str, bias: str, q: Heads, k: Heads) -> None:
    build, fill = it.build, it.node.attrs.get("mask_filter_value", -10000.0)
    if bias:
        it.add(bias)
    if it.node.attrs.get("unidirectional"):
        it.keep_window(q, k, build.op("Sub", it.tokens(k), it.tokens(q)), -1, 0)
    if not mask:
        return
    rank = it.rank(mask)
    it.refuse(rank > 3, "a 4-D mask")
    if rank > 1:
        visible = build.op("Greater", mask, build.constant(0, TensorProto.INT32))
        it.keep(build.unsqueeze(visible, [1, 2] if rank == 2 else [1]), fill)
        return
    entries, batch = (it.analysis[name].dims[0] for name in (mask, arg(it.node)))
    if entries == batch:
        it.keep_first(mask, k, fill)
        return
    # Ends may be followed by starts. Where there are none, the zeros behind stand for them.
    count = build.dim(q.name, 0)
    it.refuse(it.node.op != "Attention" and entries.size != batch.size, "cumulative lengths")
    both = build.op("Concat", mask, build.op("Sub", mask, mask), axis=0)
    it.keep_first(build.slice(both, 0, 0, count), k, fill)
    if it.node.op == "Attention":
        starts = build.op("Cast", build.slice(both, 0, count, build.op("Mul", count, 2)), to=INT64)
        it.keep(build.at_least(build.range(it.tokens(k)), it.per_sequence(starts)), fill)


def _append(it: Lowering, past: str, new: Heads, start: str, total: str) -> Heads:
    """The cache with each sequence's new tokens written at its `start`, and zeros behind them."""
    build, room = it.build, it.build.dim(past, 2)
    length = build.op("Where", build.op("Greater", room, total), room, total)
    slots = build.unsqueeze(build.range(length), [0, 1, 3])
    step = build.op("Sub", slots, it.per_sequence(start))
    used = build.op("Less", step, it.tokens(new))
    source = build.op("Where", build.op("Less", step, 0), slots, build.op("Add", step, room))
    shape = build.constant([1, new.count, 1, new.size])
    picks = build.op("Expand", build.op("Where", used, source, 0), shape)
    cache = build.op("GatherElements", it.after(past, new).name, picks, axis=2)
    return Heads(build.op("Where", used, cache, it.number(0)), new.count, new.size)


def _rotate(it: Lowering, heads: Heads, steps: str) -> Heads:
    build, half = it.build, it.size(arg(it.node, 7), 1)
    cos, sin = (build.unsqueeze(build.op("Gather", arg(it.node, n), steps), [1]) for n in (7, 8))
    interleaved = it.node.attrs.get("rotary_interleaved")
    pairs, axis = ([half, 2], 4) if interleaved else ([2, half], 3)
    turned = build.reshape(build.slice(heads.name, 3, 0, 2 * half), [0, 0, 0, *pairs])
    x, y = (build.op("Gather", turned, n, axis=axis) for n in (0, 1))
    first = build.op("Sub", build.op("Mul", x, cos), build.op("Mul", y, sin))
    second = build.op("Add", build.op("Mul", y, cos), build.op("Mul", x, sin))
    joined = build.op(
        "Concat", *(build.unsqueeze(part, [axis]) for part in (first, second)), axis=axis
    )
    name = build.reshape(joined, [0, 0, 0, 2 * half])
    if 2 * half < heads.size:
        name = build.op("Concat", name, build.slice(heads.name, 3, 2 * half, END), axis=3)
    return Heads(name, heads.count, heads.size)
