"""FmhaAttention, step by step as docs/operators.md defines it.

Scores are [B, H, S, T], and every other tensor here broadcasts against them.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.element_types import Types
from trt_fmha_plugin.graph.small_floats import FP8, round_to_fp8
from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.ops.operators import (
    ATTENTION_INPUTS,
    BLOCK_SCALES,
    FP4_BLOCK,
    OUT_TYPES,
    AttentionSpec,
)
from trt_fmha_plugin.transforms.expand.operands import Inputs, read_qkv, write_output
from trt_fmha_plugin.transforms.expand.packed_mask import unpack_mask
from trt_fmha_plugin.transforms.expand.pages import gather_pages
from trt_fmha_plugin.transforms.expand.quantised import apply_block_scales, round_in_blocks

# What a row's largest weight is worth when the weights are rounded to FP8.
_FP8_PEAK = 256.0


@dataclass(frozen=True)
class _Places:
    """Where each query and key stands in its own sequence."""

    position: Value
    key: Value
    keys: Value  # how many the sequence has
    # Whether the key belongs to the query's sequence; None if all do.
    belongs: Value | None
    # With offsets: the query's sequence, and its index in that.
    packed: tuple[Value, Value] | None


def expand_attention(builder: Builder, node: NodeProto, types: Types) -> list[Value]:
    """Returns the output, lse if the node asks for it, and the block scales of FP4."""
    spec = AttentionSpec.from_attributes(protos.attributes(node))
    _check(spec)
    _check_quantised(spec)
    inputs = Inputs(builder, node, spec.inputs, types)
    q, k, v = read_qkv(spec, inputs)
    q_type = inputs.type_of("q" if "q" in inputs else "qkv")
    if "page_table" in inputs:
        k, v = (gather_pages(pool, inputs["page_table"]) for pool in (k, v))
    places = _places(spec, inputs, q.size(2), k.size(2))
    if "page_table" in inputs and "q_offsets" in inputs:
        k, v = _end_to_end(k), _end_to_end(v)
    if "q_block_scales" in inputs:
        q, k, v = apply_block_scales(spec, inputs, q, k, v)
    elif spec.q_block:
        counts = places.belongs and places.belongs.transpose([0, 1, 3, 2])
        q, k, v = round_in_blocks(spec, q, k, v, counts)
    if spec.num_heads != spec.num_kv_heads:
        key_heads = np.arange(spec.num_heads) // (spec.num_heads // spec.num_kv_heads)
        k, v = k.take(key_heads, axis=1), v.take(key_heads, axis=1)

    scores = _scores(spec, inputs, q @ k.transpose([0, 1, 3, 2]), places)
    if conditions := list(_conditions(spec, inputs, places, q.size(2), k.size(2))):
        scores = functools.reduce(operator.and_, conditions).where(scores, -math.inf)
    sinks = inputs["sinks"].unsqueeze(0, 2, 3) if "sinks" in inputs else None
    in_fp8 = q_type == FP8 or spec.q_block > 0
    probabilities, lse = _softmax(scores, sinks, in_fp8=in_fp8)

    if q_type == TensorProto.INT8 and not in_fp8:
        result = _quantised(probabilities, spec.prob_scale) @ v
    else:
        result = _weighted_sum(probabilities, v, inputs, places)
    output, *block_scales = write_output(spec, inputs, result, q_type)
    return [output, *([lse.squeeze(3)] if spec.output_lse else []), *block_scales]


def _check(spec: AttentionSpec) -> None:
    roles = set(spec.inputs)
    if not roles <= set(ATTENTION_INPUTS) or len(roles) != len(spec.inputs):
        raise InputError(f"'inputs' must list different names among {', '.join(ATTENTION_INPUTS)}")
    if min(spec.num_heads, spec.num_kv_heads, spec.head_size, spec.v_head_size) < 1:
        raise InputError("head counts and sizes must be positive")
    if spec.num_heads % spec.num_kv_heads:
        raise InputError("num_kv_heads must divide num_heads")
    if spec.alignment not in ("top_left", "bottom_right"):
        raise InputError(f"alignment is {spec.alignment!r}: give top_left or bottom_right")
    if "kv_offsets" in roles and "q_offsets" not in roles:
        raise InputError("kv_offsets needs q_offsets")
    paged = "page_table" in roles
    refused = {"mask_bits", "tree_mask", *(("key_mask", "bias") if paged else ("kv_lengths",))}
    if "q_offsets" in roles and (clash := roles & refused):
        raise InputError(
            f"offsets {'with' if paged else 'without'} pages do not combine with {min(clash)}"
        )
    if paged and roles & {"qkv", "kv_offsets"}:
        raise InputError("page_table does not combine with qkv or kv_offsets")


def _check_quantised(spec: AttentionSpec) -> None:
    roles, blocks = set(spec.inputs), (spec.q_block, spec.k_block, spec.v_block)
    if spec.out_type not in ("", *OUT_TYPES):
        raise InputError(f"out_type is {spec.out_type!r}: give one of {', '.join(OUT_TYPES)}")
    if spec.kv_type not in ("", "e2m1"):
        raise InputError(f"kv_type is {spec.kv_type!r}: give e2m1, or leave it empty")
    if spec.kv_type and (roles & {"kv", "qkv"} or any(blocks)):
        raise InputError("an FP4 cache does not combine with kv, qkv, q_block, k_block or v_block")
    fp4_sizes = [spec.head_size] * bool(spec.kv_type)
    fp4_sizes += [spec.v_head_size] * ("e2m1" in (spec.kv_type, spec.out_type))
    if any(size % FP4_BLOCK for size in fp4_sizes):
        raise InputError(f"FP4 needs head sizes that are multiples of {FP4_BLOCK}")
    given = set() if spec.kv_type else roles.intersection(BLOCK_SCALES)
    if any(blocks) or given:
        if min(blocks) < 1 or len(given) not in (0, len(BLOCK_SCALES)):
            raise InputError("give q_block, k_block and v_block, and all their scales or none")
        if roles & {"q_offsets", "page_table"}:
            raise InputError("block scales do not combine with offsets or pages")


def _end_to_end(sequences: Value) -> Value:
    """[B, H, T, D] as [1, H, B x T, D]."""
    batch, heads, keys, size = map(sequences.size, range(4))
    return sequences.transpose([1, 0, 2, 3]).reshape([1, heads, batch * keys, size])


def _places(spec: AttentionSpec, inputs: Inputs, queries: Value, keys: Value) -> _Places:
    query, key = queries.indices().unsqueeze(0, 1, 3), keys.indices().unsqueeze(0, 1, 2)
    belongs = packed = None
    if "q_offsets" in inputs:
        q_offsets = inputs["q_offsets"].cast(TensorProto.INT64).clamp(0, queries)
        batch = q_offsets.size(0) - 1
        sequence = (~(q_offsets > query)).cast(TensorProto.INT64).sum(3) - 1
        # A query outside every sequence gets an empty one.
        first, last = sequence.clamp(0, batch), (sequence + 1).clamp(0, batch)
        query, queries = query - q_offsets.take(first), q_offsets.take(last) - q_offsets.take(first)
        if "page_table" in inputs:  # see _end_to_end
            key = (batch * keys).indices().unsqueeze(0, 1, 2) - first * keys
            if "kv_lengths" in inputs:
                lengths = inputs["kv_lengths"].cast(TensorProto.INT64).clamp(0, keys)
                keys = lengths.take(first.clamp(0, batch - 1))
            keys *= last - first
        else:
            offsets = inputs.get("kv_offsets", inputs["q_offsets"])
            offsets = offsets.cast(TensorProto.INT64).clamp(0, keys)
            key, keys = key - offsets.take(first), offsets.take(last) - offsets.take(first)
            if "bias" in inputs:
                bias = inputs["bias"]
                keys = _exceeds(queries, bias.size(2)).where(0, keys)
                keys = _exceeds(keys, bias.size(3)).where(0, keys)
        belongs, packed = (key > -1) & (key < keys), (first, query)
    elif "kv_lengths" in inputs:
        keys = inputs["kv_lengths"].cast(TensorProto.INT64).clamp(0, keys).unsqueeze(1, 2, 3)
        belongs = key < keys
    position = query + (keys - queries) if spec.alignment == "bottom_right" else query
    return _Places(position, key, keys, belongs, packed)


def _exceeds(length: Value, axis: Value) -> Value:
    """Whether a sequence is too long for an axis of the bias. One that broadcasts takes any."""
    return (length > axis) & ~axis.equals(1)


def _bias_of(bias: Value, places: _Places) -> Value:
    """With offsets, each pair of tokens looks its entry up."""
    if places.packed is None or places.belongs is None:
        return bias
    batch, heads, rows, columns = map(bias.size, range(4))
    sequence, query = places.packed
    sequence, query, key = (
        size.equals(1).where(0, index)
        for size, index in ((batch, sequence), (rows, query), (columns, places.key))
    )
    # Tokens of different sequences get an added entry, which even an empty bias then has.
    count = batch * rows * columns
    entries = bias.transpose([1, 0, 2, 3]).reshape([heads, count])
    entries = entries.apply("Pad", [0, 0, 0, 1])
    index = places.belongs.where((sequence * rows + query) * columns + key, count)
    return entries.take(index.squeeze(0), axis=1).transpose([1, 0, 2, 3])


def _scores(spec: AttentionSpec, inputs: Inputs, products: Value, places: _Places) -> Value:
    scores = products * spec.scale
    if spec.softcap > 0:
        scores = (scores / spec.softcap).apply("Tanh") * spec.softcap
    if "bias" in inputs:
        scores += _bias_of(inputs["bias"].cast(), places)
    if "alibi_slopes" in inputs:
        distance = (places.position - places.key).cast().apply("Abs")
        scores -= inputs["alibi_slopes"].unsqueeze(0, 2, 3) * distance
    return scores


def _conditions(
    spec: AttentionSpec, inputs: Inputs, places: _Places, queries: Value, keys: Value
) -> Iterator[Value]:
    """What must hold for a key to be visible."""
    position, key = places.position, places.key
    if places.belongs is not None:
        yield places.belongs
    if "key_mask" in inputs:
        # The Reshape refuses a mask of one key, as the plugin does.
        shown = inputs["key_mask"].cast(TensorProto.INT64)
        yield ~shown.reshape([shown.size(0), 1, 1, keys]).equals(0)
    if "mask_bits" in inputs:
        yield unpack_mask(inputs["mask_bits"], keys)
    if "tree_mask" in inputs:
        node = key - (places.keys - queries)
        is_node = node.equals(queries.indices().unsqueeze(0, 1, 3)).cast()
        tree = unpack_mask(inputs["tree_mask"].unsqueeze(1), queries).cast()
        yield tree @ is_node + (node < 0).cast() > 0.0
    if spec.causal:
        yield key < position + 1
    if spec.window_left >= 0:
        yield key > position - (spec.window_left + 1)
    if spec.window_right >= 0:
        yield key < position + (spec.window_right + 1)
    if spec.chunk_size > 0:
        yield (position > -1) & (key / spec.chunk_size).equals(position / spec.chunk_size)


def _softmax(scores: Value, sinks: Value | None, *, in_fp8: bool) -> tuple[Value, Value]:
    """Probabilities and lse. A row with nothing visible gives zeros, where Softmax gives NaN."""

    def finite(peak: Value) -> Value:
        return (peak > -math.inf).where(peak, 0.0)

    largest = scores.max(3)
    peak = finite(largest if sinks is None else (sinks > largest).where(sinks, largest))
    if in_fp8:
        weights = round_to_fp8((scores - finite(largest)).apply("Exp") * _FP8_PEAK)
        weights *= (largest - peak).apply("Exp") / _FP8_PEAK
    else:
        weights = (scores - peak).apply("Exp")
    total = weights.sum(3)
    if sinks is not None:
        total += (sinks - peak).apply("Exp")
    return weights / total.equals(0.0).where(1.0, total), peak + total.apply("Log")


def _weighted_sum(probabilities: Value, v: Value, inputs: Inputs, places: _Places) -> Value:
    """P times V. A zero weight does not stop a NaN, so values outside the sequence are removed."""
    if places.belongs is None:
        return probabilities @ v
    if "q_offsets" not in inputs:
        return probabilities @ places.belongs.transpose([0, 1, 3, 2]).where(v, 0.0)
    finite = v.apply("Abs") < math.inf
    spoilt = places.belongs.cast() @ (~finite).cast() > 0.0
    return spoilt.where(math.nan, probabilities @ finite.where(v, 0.0))


def _quantised(probabilities: Value, step: float) -> Value:
    if step > 0:
        return (probabilities / step).apply("Round").clamp(0.0, 127.0) * step
    largest = probabilities.max(3)
    row_step = (largest > 0.0).where(largest / 255.0, 1.0)
    return (probabilities / row_step).apply("Round") * row_step
