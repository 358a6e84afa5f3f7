"""ONNX Runtime's GroupQueryAttention in plain nodes.

The operator serves two kinds of caller. One lets the cache grow, and the other gives it all its
room at once and binds past and present to one buffer. Only the second needs no copy.
"""

from __future__ import annotations

import json
from pathlib import Path

from onnx import ModelProto, NodeProto, TensorProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph.scope import arg, result
from trt_fmha_plugin.graph.symbolic.facts import HALVES, Data
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.operators import KvAppendSpec
from trt_fmha_plugin.rewrite.emit.block import GROWING, PAGED
from trt_fmha_plugin.rewrite.emit.precision import HALF_PRECISIONS
from trt_fmha_plugin.rewrite.normalise.lower import INT64, Heads, Lowering
from trt_fmha_plugin.rewrite.normalise.rotation import rotate

OPERATOR = "GroupQueryAttention"
_ATTRIBUTES = (
    "num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved "
    "smooth_softmax causal sliding_window_cache"
)
# ONNX Runtime does not take every number other than 0 for on.
_SWITCHES = ("do_rotary", "rotary_interleaved", "smooth_softmax", "causal")
_LENGTHS, _TOTAL, _COS, _SIN, _BIAS, _SINKS, _Q_NORM, _K_NORM = 5, 6, 7, 8, 10, 11, 14, 15


def has_cache(node: NodeProto) -> bool:
    """Whether it is a GroupQueryAttention node with a past."""
    return node.op_type == OPERATOR and any(node.input[3:4])


def shares_buffers(model: ModelProto, folder: Path | None) -> bool:
    """Whether the configuration that onnxruntime-genai wrote beside the model says so."""
    if model.producer_name != "onnxruntime-genai" or folder is None:
        return False
    path = folder / "genai_config.json"
    try:
        return json.loads(path.read_bytes())["search"]["past_present_share_buffer"] is True
    except (FileNotFoundError, KeyError):
        return False
    except (OSError, TypeError, ValueError) as error:
        raise InputError(
            f"cannot read {path} ({error}): mend it, or give --cache in-place or --cache growing"
        ) from error


def lower_group_query(it: Lowering) -> None:
    """Its cache holds a different number of tokens for each sequence."""
    node, build, attrs = it.node, it.build, it.node.attrs
    it.check(_ATTRIBUTES, inputs={*range(9), _BIAS, _SINKS, _Q_NORM, _K_NORM}, outputs=3)
    it.refuse(
        attrs.get("sliding_window_cache") and it.options.cache != PAGED,
        "a cache that holds only its window, unless --cache paged replaces that cache,",
    )
    for name in _SWITCHES:
        if (name, attrs.get(name)) != ("smooth_softmax", -1):  # which is its default
            it.switch(name)
    it.refuse(attrs.get("local_window_size") == 0, "a window of no keys")
    counts = [attrs["num_heads"], attrs["kv_num_heads"], attrs["kv_num_heads"]]
    if arg(node, 1):
        q, k, v = (it.split(arg(node, n), counts[n], it.size(arg(node, n), 2)) for n in range(3))
    else:
        size = it.size(arg(node), 2) // sum(counts)
        q, k, v = it.unpack(arg(node), counts, [count * size for count in counts])
    new = it.length(arg(node), 1)
    last = build.reshape(build.op("Cast", arg(node, _LENGTHS), to=INT64), [-1])
    filled = build.op("Add", last, 1)
    # A first prompt is padded on the right, and starts at 0 whatever its length.
    end = build.op("Where", build.op("Less", filled, new), new, filled)
    start = build.op("Sub", end, new)
    q, k = _normalised(it, q, "q", _Q_NORM), _normalised(it, k, "k", _K_NORM)
    if attrs.get("do_rotary"):
        steps = build.op("Add", build.unsqueeze(start, [1]), build.range(new))
        q, k = _rotated(it, q, steps), _rotated(it, k, steps)
    if arg(node, 3) and _is_in_place(it, k, v):
        k, v = _write(it, k, v, end)
    elif arg(node, 3):
        k, v = (_grow(it, arg(node, 3 + n), part, start) for n, part in enumerate((k, v)))
    limit = it.keep_first(end, k)
    # Even the padding of a first prompt sees no padded key.
    it.keep(build.op("Less", build.range(it.tokens(k)), it.per_sequence(filled)))
    if attrs.get("causal", 1):
        window = attrs.get("local_window_size", -1)
        it.keep_window(q, k, build.op("Sub", limit, new), window - 1 if window > 0 else -1, 0)
    if arg(node, _BIAS):
        it.refuse(arg(node, 3), "both a cache and an attention bias")
        it.add(arg(node, _BIAS))
    smooth = attrs.get("smooth_softmax", 0) > 0
    sinks = arg(node, _SINKS) or (build.constant([0] * q.count, it.dtype) if smooth else "")
    for output, name in enumerate([it.merge(it.attend(q, k, v, sinks)), k.name, v.name]):
        it.give(output, name)


def _normalised(it: Lowering, heads: Heads, part: str, place: int) -> Heads:
    """Each head over its root mean square, if the node has a weight for that."""
    if not (weight := arg(it.node, place)):
        return heads
    attrs, x = it.node.attrs, it.build.value(it.build.cast(heads.name, it.dtype, TensorProto.FLOAT))
    epsilon = attrs.get(f"{part}_norm_epsilon", attrs.get("qk_norm_epsilon", 1e-6))
    mean = it.build.value(it.build.reduce("ReduceMean", (x * x).name, [3], keep=True))
    scaled = x / (mean + epsilon).apply("Sqrt") * it.build.value(weight).cast()
    return Heads(it.build.cast(scaled.name, TensorProto.FLOAT, it.dtype), heads.count, heads.size)


def _rotated(it: Lowering, heads: Heads, steps: str) -> Heads:
    build, half = it.build, it.size(arg(it.node, _COS), 1)
    tables = (arg(it.node, place) for place in (_COS, _SIN))
    cos, sin = (build.unsqueeze(build.op("Gather", table, steps), [1]) for table in tables)
    interleaved = bool(it.node.attrs.get("rotary_interleaved"))
    name = rotate(build, heads.name, cos, sin, half=half, size=heads.size, interleaved=interleaved)
    return Heads(name, heads.count, heads.size)


def _is_in_place(it: Lowering, k: Heads, v: Heads) -> bool:
    """Whether the caller shares the buffers, by its own word or by the shapes that it declares."""
    if it.options.cache == GROWING or k.size % 8 or v.size % 8:
        return False
    declared = it.analysis.scope.declared
    rooms = [
        [dim.dim_param or dim.dim_value for dim in declared[name].type.tensor_type.shape.dim[2:3]]
        for name in (arg(it.node, 3), result(it.node, 1))
        if name in declared
    ]
    is_declared = len(rooms) == 2 and rooms[0] == rooms[1] and rooms[0] not in ([], [0], ["?"])
    return bool(it.options.cache) or is_declared


def _write(it: Lowering, k: Heads, v: Heads, end: str) -> list[Heads]:
    """The caches with the new tokens in them, and all else as it was."""
    build, pasts = it.build, [arg(it.node, 3), arg(it.node, 4)]
    half = HALF_PRECISIONS.get(it.options.precision, HALVES[0])
    dtype = it.dtype if it.dtype in HALVES else half
    spec = KvAppendSpec(
        num_kv_heads=k.count,
        head_size=k.size,
        v_head_size=v.size,
        new_layout="bhsd",
        cache_layout="bhsd",
    )
    inputs = [build.cast(name, it.dtype, dtype) for name in (*pasts, k.name, v.name)]
    lengths = _if_room(it, build.op("Cast", end, to=TensorProto.INT32), pasts[0])
    caches = build.node(
        operators.KV_APPEND, [*inputs, lengths], 2, operators.DOMAIN, **spec.to_attributes()
    )
    return [
        Heads(build.cast(name, dtype, it.dtype), new.count, new.size)
        for name, new in zip(caches, (k, v), strict=True)
    ]


def _if_room(it: Lowering, lengths: str, past: str) -> str:
    """The lengths, through a node that fails if the shapes show that the cache is to grow."""
    build, total = it.build, it.analysis[arg(it.node, _TOTAL)].value
    if it.options.cache == PAGED or total is None:
        return lengths
    if any(isinstance(symbol, Data) for entry in total.flat for symbol in entry.symbols):
        return lengths
    lacks = build.op("Cast", build.op("Less", build.dim(past, 2), _total(it)), to=INT64)
    node = build.scope.add_node("Reshape", [lengths, build.op("Add", build.dim(lengths, 0), lacks)])
    node.name += "/the_cache_needs_room_for_all_tokens_or_rewrite_with_--cache_growing"
    return result(node)


def _total(it: Lowering) -> str:
    return it.build.reshape(it.build.op("Cast", arg(it.node, _TOTAL), to=INT64), [1])


def _grow(it: Lowering, past: str, new: Heads, start: str) -> Heads:
    """The cache with each sequence's new tokens written at its `start`, and zeros behind them."""
    build, room, total = it.build, it.build.dim(past, 2), _total(it)
    length = build.op("Where", build.op("Greater", room, total), room, total)
    slots = build.unsqueeze(build.range(length), [0, 1, 3])
    step = build.op("Sub", slots, it.per_sequence(start))
    used = build.op("Less", step, it.tokens(new))
    source = build.op("Where", build.op("Less", step, 0), slots, build.op("Add", step, room))
    shape = build.constant([1, new.count, 1, new.size])
    picks = build.op("Expand", build.op("Where", used, source, 0), shape)
    cache = build.op("GatherElements", it.after(past, new).name, picks, axis=2)
    return Heads(build.op("Where", used, cache, it.number(0)), new.count, new.size)
