"""FmhaPackMask and its inverse, in arithmetic: ONNX has no bit operators before opset 18."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, TensorProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.element_types import Types
from trt_fmha_plugin.graph.value import Size, Value
from trt_fmha_plugin.ops.operators import MASK_TILE, MASK_WORD_BITS

_POWERS = 1 << np.arange(MASK_WORD_BITS, dtype=np.int64)


def expand_pack_mask(builder: Builder, node: NodeProto, types: Types) -> list[Value]:
    """Returns mask_bits and mask_tiles."""
    if len(node.input) != 1:
        raise InputError(f"it has {len(node.input)} inputs and needs 1")
    hidden = Value(builder, node.input[0]).cast(TensorProto.INT64).equals(0)
    # One key fills its word.
    columns = hidden.size(3).equals(1).where(MASK_WORD_BITS, 1)
    hidden = hidden.apply("Expand", builder.vector([columns]))
    visible = (~hidden).cast()
    # As INT32 the last power is negative, which is the sign bit's worth.
    bits = _blocks(visible, 1, MASK_WORD_BITS).cast(TensorProto.INT32) * _POWERS.astype(np.int32)
    any_visible, any_hidden = (
        _blocks(flags, MASK_TILE, MASK_TILE).max(3, 5, keep=False)
        for flags in (visible, hidden.cast())
    )
    tiles = any_visible * 2.0 - any_visible * any_hidden
    return [bits.sum(3, 5, keep=False), tiles.cast(TensorProto.INT32)]


def unpack_mask(bits: Value, keys: Value) -> Value:
    """Which of the first `keys` keys the words of `bits` show."""
    key = keys.indices()
    word = key / MASK_WORD_BITS
    power = bits.builder.value(_POWERS).take(key - word * MASK_WORD_BITS)
    unsigned = bits.cast(TensorProto.INT64) + (1 << MASK_WORD_BITS)
    shifted = unsigned.take(word, axis=3) / power
    return shifted > shifted / 2 * 2


def _blocks(flags: Value, rows: int, columns: int) -> Value:
    """[B, H, S, T] as [B, H, blocks, rows, blocks, columns], filled up with zeros."""
    shape: list[Size] = [flags.size(0), flags.size(1)]
    padding: list[Size] = [0] * 6
    for axis, block in ((2, rows), (3, columns)):
        count = (flags.size(axis) + (block - 1)) / block
        shape += [count, block]
        padding.append(count * block - flags.size(axis))
    return flags.apply("Pad", padding).reshape(shape)
