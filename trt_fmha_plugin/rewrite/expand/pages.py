"""Reading a paged cache, and FmhaKvAppend."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import NodeProto, TensorProto

from trt_fmha_plugin import graphs
from trt_fmha_plugin.element_types import UNKNOWN, Types
from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.layout import Layout
from trt_fmha_plugin.operators import KvAppendSpec, check_kv_append_inputs
from trt_fmha_plugin.rewrite.expand.builder import Builder, Value
from trt_fmha_plugin.rewrite.expand.layouts import read, write


def gather_pages(pool: Value, table: Value) -> Value:
    """[pages, H, tokens, D] as [B, H, T, D]."""
    pages = pool.take(table.cast(TensorProto.INT64).clamp(0, pool.size(0) - 1))
    shape = [table.size(0), pool.size(1), table.size(1) * pool.size(2), pool.size(3)]
    return pages.transpose([0, 2, 1, 3, 4]).reshape(shape)


def expand_kv_append(builder: Builder, node: NodeProto, types: Types) -> list[Value]:
    """Returns the caches. Their values pass through FP32 unchanged."""
    spec = KvAppendSpec.from_attributes(graphs.attributes(node))
    check_kv_append_inputs(spec.inputs)
    if not len(node.input) == len(set(spec.inputs)) == len(spec.inputs) or not all(node.input):
        raise InputError(f"it must have one input for each of {','.join(spec.inputs)}")
    inputs = {r: Value(builder, name) for r, name in zip(spec.inputs, node.input, strict=True)}
    element_type = types.get(inputs[spec.caches[0]].name, UNKNOWN)
    if element_type == UNKNOWN:
        raise InputError("the type of its cache is not known: add a value_info entry for it")

    new_layout, layout = Layout.parse(spec.new_layout), Layout.parse(spec.cache_layout)
    parts = {"k": (spec.num_kv_heads, spec.head_size), "v": (spec.num_kv_heads, spec.v_head_size)}
    outputs = []
    for role in spec.caches:
        names = role.removesuffix("_cache")
        own = [parts[name] for name in names]
        updated = [
            _append(cache, read(inputs[name].cast(), new_layout, [parts[name]])[0], inputs)
            for name, cache in zip(names, read(inputs[role].cast(), layout, own), strict=True)
        ]
        outputs.append(write(updated, layout, own).cast(element_type))
    return outputs


def _append(cache: Value, fresh: Value, inputs: Mapping[str, Value]) -> Value:
    """Both are [outer, H, tokens, D]. A token without a place goes to a spare row."""
    op = cache.builder.op
    outer, heads, tokens, size = map(cache.size, range(4))
    count, slots = fresh.size(0) * fresh.size(2), outer * tokens
    rows = cache.transpose([0, 2, 1, 3]).reshape([slots, heads, size])
    rows = op("Pad", rows, [0, 0, 0, 1, 0, 0])
    places = _slots(inputs, fresh.size(0), fresh.size(2), outer, tokens).reshape([count, 1])
    rows = op(
        "ScatterND", rows, places, fresh.transpose([0, 2, 1, 3]).reshape([count, heads, size])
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
