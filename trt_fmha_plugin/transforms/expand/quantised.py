"""The scales, the FP4 tensors and the block scales of docs/quantised.md.

Tensors here are FP32 [batch, heads, tokens, size].
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from trt_fmha_plugin.graph.small_floats import FP4_MAX, FP8_MAX, round_to_fp4, round_to_fp8
from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.ops.operators import FP4_BLOCK, AttentionSpec, Spec

_FP4_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_FP4_VALUES = np.concatenate([_FP4_SIZES, -_FP4_SIZES])
# The two values in each byte, from -128 on.
_BYTES = np.arange(-128, 128) % 256
_FP4_PAIRS = np.stack([_FP4_VALUES[_BYTES % 16], _FP4_VALUES[_BYTES // 16]], axis=1)
_INT8_MAX = 127.0


def scale_of(spec: Spec, inputs: Mapping[str, Value], name: str) -> Value | float:
    """The product of the attribute and the input of this name."""
    number: float = getattr(spec, name)
    return inputs[name].reshape([1]) * number if name in inputs else number


def scaled(value: Value, scale: Value | float) -> Value:
    """Their product, without a node for a scale of 1."""
    return value if scale == 1 else value * scale


def unpack_fp4(packed: Value, block_scales: Value) -> Value:
    """The values that the bytes stand for."""
    pairs = packed.builder.value(_FP4_PAIRS).take(packed.cast(TensorProto.INT64) + 128)
    blocks = pairs.reshape([*map(block_scales.size, range(4)), FP4_BLOCK])
    return _joined(blocks * block_scales.unsqueeze(4))


def pack_fp4(value: Value) -> tuple[Value, Value]:
    """The bytes, from -128 to 127, and their block scales."""
    blocks = _split(value, FP4_BLOCK)
    scales = round_to_fp8(blocks.apply("Abs").max(4) * (1 / FP4_MAX))
    rounded = round_to_fp4(_ratio(blocks, scales))
    # Unlike a comparison, the reciprocal tells -0 from 0.
    is_negative = rounded.apply("Reciprocal") < 0.0
    sizes = (rounded.apply("Abs").unsqueeze(5) > _FP4_SIZES).cast().sum(5, keep=False)
    codes = _split(_joined(is_negative.where(sizes + 8.0, sizes)), 2)
    unsigned = (codes * np.array([1, 16], np.float32)).sum(4, keep=False)
    return (unsigned > _INT8_MAX).where(unsigned - 256.0, unsigned), scales.squeeze(4)


def apply_block_scales(
    spec: AttentionSpec, inputs: Mapping[str, Value], q: Value, k: Value, v: Value
) -> tuple[Value, Value, Value]:
    """Q, K and V times the block scales that the node is given."""

    def apply(value: Value, part: str, block: int, axis: int) -> Value:
        scales = inputs[f"{part}_block_scales"].take(value.size(axis).indices() / block, axis=2)
        return value * scales.unsqueeze(5 - axis)

    return (
        apply(q, "q", spec.q_block, 2),
        apply(k, "k", spec.k_block, 2),
        apply(v, "v", spec.v_block, 3),
    )


def round_in_blocks(
    spec: AttentionSpec, q: Value, k: Value, v: Value, counts: Value | None
) -> tuple[Value, Value, Value]:
    """Q, K and V as quantised on the fly. `counts` says which keys count, unless all do."""
    if counts is not None:
        k, v = counts.where(k, 0.0), counts.where(v, 0.0)
    if not (spec.softcap or spec.output_lse or "sinks" in spec.inputs):
        keys = k.size(2).cast() if counts is None else counts.cast().sum(2)
        k -= k.sum(2) / keys
        k = k if counts is None else counts.where(k, 0.0)

    def to_int8(value: Value, block: int) -> Value:
        scales = _block_peaks(value.apply("Abs").max(3), block) / _INT8_MAX
        return _ratio(value, scales).apply("Round") * scales

    columns = v.apply("Abs").max(2).transpose([0, 1, 3, 2])
    scales = _block_peaks(columns, spec.v_block).transpose([0, 1, 3, 2]) / FP8_MAX
    v = round_to_fp8(_ratio(v, scales)) * scales
    return to_int8(q, spec.q_block), to_int8(k, spec.k_block), v


def _block_peaks(sizes: Value, block: int) -> Value:
    """For each entry of [B, H, N, 1], the largest in its block along N."""
    if block == 1:
        return sizes
    length = sizes.size(2)
    count = (length + (block - 1)) / block
    blocks = sizes.apply("Pad", [*[0] * 6, count * block - length, 0])
    blocks = blocks.reshape([sizes.size(0), sizes.size(1), count, block])
    return blocks.max(3).take(length.indices() / block, axis=2)


def _ratio(value: Value, scales: Value) -> Value:
    return scales.equals(0.0).where(0.0, value / scales)


def _split(value: Value, block: int) -> Value:
    return value.reshape([*map(value.size, range(3)), value.size(3) / block, block])


def _joined(blocks: Value) -> Value:
    return blocks.reshape([*map(blocks.size, range(3)), blocks.size(3) * blocks.size(4)])
