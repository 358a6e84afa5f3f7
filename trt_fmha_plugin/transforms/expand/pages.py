"""Reading a paged cache, and FmhaKvAppend."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import NodeProto, TensorProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.element_types import Types
from trt_fmha_plugin.graph.small_floats import narrowed
from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.ops.operators import FP4_BLOCK, KvAppendSpec, check_kv_append_inputs
from trt_fmha_plugin.transforms.expand.layouts import read, write
from trt_fmha_plugin.transforms.expand.operands import Inputs
from trt_fmha_plugin.transforms.expand.projection import read_projection
from trt_fmha_plugin.transforms.expand.quantised import pack_fp4, scale_of


def gather_pages(pool: Value, table: Value) -> Value:
    """[pages, H, tokens, D] as [B, H, T, D]."""
    pages = pool.take(table.cast(TensorProto.INT64).clamp(0, pool.size(0) - 1))
    shape = [table.size(0), pool.size(1), table.size(1) * pool.size(2), pool.size(3)]
    return pages.transpose([0, 2, 1, 3, 4]).reshape(shape)


def expand_kv_append(builder: Builder, node: NodeProto, types: Types) -> list[Value]:
    """Returns the caches, the block scales of FP4, and Q. Values pass through FP32 unchanged."""
    spec = KvAppendSpec.from_attributes(protos.attributes(node))
    check_kv_append_inputs(spec.inputs)
    inputs = Inputs(builder, node, spec.inputs, types)
    if spec.kv_type not in ("", "e2m1") or (spec.kv_type and "kv_cache" in inputs):
        raise InputError("kv_type must be empty, or e2m1 with K and V in separate caches")

    sizes = {"k": spec.head_size, "v": spec.v_head_size}
    new_layout, layout = Layout.parse(spec.new_layout), Layout.parse(spec.cache_layout)
    new, queries = {}, []
    if "qkv" in inputs:
        q, new["k"], new["v"] = read_projection(spec, inputs)
        queries.append(q)
    for name in filter(inputs.__contains__, "kv"):
        (new[name],) = read(inputs.wide(name), new_layout, [(spec.num_kv_heads, sizes[name])])
    # The new tokens as they are stored, with their head size.
    fresh: dict[str, tuple[Value, int]] = {}
    for name, tokens in new.items():
        if (scale := scale_of(spec, inputs, f"{name}_scale")) != 1:
            tokens /= scale
        fresh[name] = tokens, sizes[name]
        if spec.kv_type:
            packed, scales = pack_fp4(tokens)
            fresh[name] = packed, sizes[name] // 2
            fresh[f"{name}_block_scales"] = scales, sizes[name] // FP4_BLOCK

    stored = {
        role: list(role.removesuffix("_cache")) if role.endswith("_cache") else [role]
        for role in spec.caches
    }
    if {name for names in stored.values() for name in names} != set(fresh):
        raise InputError("give block scales for each cache if kv_type is e2m1, and otherwise none")
    outputs = []
    for role, names in stored.items():
        parts = [(spec.num_kv_heads, fresh[name][1]) for name in names]
        caches = zip(names, read(inputs.wide(role), layout, parts), strict=True)
        updated = [_append(cache, fresh[name][0], inputs) for name, cache in caches]
        outputs.append(narrowed(write(updated, layout, parts), inputs.type_of(role)))
    return outputs + queries


def _append(cache: Value, fresh: Value, inputs: Mapping[str, Value]) -> Value:
    """Both are [outer, H, tokens, D]. A token without a place goes to a spare row."""
    outer, heads, tokens, size = map(cache.size, range(4))
    count, slots = fresh.size(0) * fresh.size(2), outer * tokens
    rows = cache.transpose([0, 2, 1, 3]).reshape([slots, heads, size])
    rows = rows.apply("Pad", [0, 0, 0, 1, 0, 0])
    places = _slots(inputs, fresh.size(0), fresh.size(2), outer, tokens).reshape([count, 1])
    rows = rows.apply(
        "ScatterND", places, fresh.transpose([0, 2, 1, 3]).reshape([count, heads, size])
    )
    rows = rows.slice(0, -1, 0)
    return rows.reshape([outer, tokens, heads, size]).transpose([0, 2, 1, 3])


def _slots(
    inputs: Mapping[str, Value], batch: Value, new: Value, outer: Value, tokens: Value
) -> Value:
    """The row of the cache for each new token, as [batch or 1, new]."""
    lengths = inputs["kv_lengths"].cast(TensorProto.INT64)
    token = new.indices().unsqueeze(0)
    sequence, end, valid = batch.indices().unsqueeze(1), new, token > -1
    if "q_offsets" in inputs:
        offsets = inputs["q_offsets"].cast(TensorProto.INT64).clamp(0, new)
        found = (~(offsets > token.unsqueeze(2))).cast(TensorProto.INT64).sum(2, keep=False) - 1
        sequence = found.clamp(0, lengths.size(0) - 1)
        end, valid = offsets.take(sequence + 1), found.equals(sequence)
    key = lengths.take(sequence) - end + token
    row, capacity = sequence, tokens
    if "page_table" in inputs:
        table = inputs["page_table"].cast(TensorProto.INT64)
        capacity = table.size(1) * tokens
        row = table.reshape([-1]).take(
            sequence * table.size(1) + key.clamp(0, capacity - 1) / tokens
        )
    valid = valid & (key > -1) & (key < capacity) & (row > -1) & (row < outer)
    return valid.where(row * tokens + (key - key / tokens * tokens), outer * tokens)
