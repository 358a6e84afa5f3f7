"""FmhaBatchedGemm (docs/gemm.md). Operands here are FP32 [batch or 1, rows, K]."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, TensorProto

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.element_types import Types, gemm_outputs
from trt_fmha_plugin.graph.small_floats import FP8, FP8_MAX, narrowed
from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.ops.operators import GEMM_BLOCK, GEMM_SCALES, BatchedGemmSpec
from trt_fmha_plugin.transforms.expand.operands import Inputs

_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


def expand_gemm(builder: Builder, node: NodeProto, types: Types) -> list[Value]:
    """Returns the output, and its block scales if the node has them."""
    spec = BatchedGemmSpec.from_attributes(protos.attributes(node))
    spec.check()
    inputs = Inputs(builder, node, spec.inputs, types)
    swapped = spec.channel_axis == "m"
    activations, weights = (_operand(spec, inputs, name) for name in ("ba" if swapped else "ab"))

    def multiply(tokens: Value) -> Value:
        product = tokens @ weights.transpose([0, 2, 1])
        for name in GEMM_SCALES:
            product = product * inputs[name].reshape([-1, 1, 1]) if name in inputs else product
        return product * (spec.a_scale * spec.b_scale * spec.out_scale)

    def written(value: Value) -> Value:
        axes = "bnm" if swapped else "bmn"
        if "b" not in spec.out_layout:
            value, axes = value.squeeze(0), axes[1:]
        return value.transpose([axes.index(axis) for axis in spec.out_layout])

    if spec.offsets:
        batches = _RaggedBatches(inputs[spec.offsets], activations.size(1))
        result = batches.packed(multiply(batches.padded(activations)))
    else:
        result = multiply(activations)
    if not spec.output_block_scales:
        return [narrowed(written(result), gemm_outputs(spec)[0])]
    scales = _block_scales(result)
    return [narrowed(written(result / _spread(scales, result, 2)), FP8), written(scales)]


def _operand(spec: BatchedGemmSpec, inputs: Inputs, name: str) -> Value:
    layout = spec.layout_of(name)

    def batch_first(role: str) -> Value:
        value = inputs.wide(role)
        if "b" not in layout:
            return value.unsqueeze(0)
        return value if layout[0] == "b" else value.transpose([1, 0, 2])

    values = batch_first(name)
    if f"{name}_block_scales" not in inputs:
        return values
    scales = _spread(batch_first(f"{name}_block_scales"), values, 2)
    return values * (_spread(scales, values, 1) if spec.channel_axis in layout else scales)


def _spread(scales: Value, values: Value, axis: int) -> Value:
    return scales.take(values.size(axis).indices() / GEMM_BLOCK, axis)


def _block_scales(result: Value) -> Value:
    channels = result.size(2)
    count = (channels + (GEMM_BLOCK - 1)) / GEMM_BLOCK
    sizes = result.apply("Abs").apply("Pad", [*[0] * 5, count * GEMM_BLOCK - channels])
    blocks = sizes.reshape([result.size(0), result.size(1), count, GEMM_BLOCK])
    return (blocks.max(3, keep=False) * (1 / FP8_MAX)).apply("Max", _SMALLEST_SCALE)


class _RaggedBatches:
    """Moves tokens between one packed batch and batches that are as long as the longest."""

    def __init__(self, offsets: Value, tokens: Value) -> None:
        offsets = offsets.cast(TensorProto.INT64).clamp(0, tokens)
        self._tokens = tokens
        self._begins, self._ends = offsets.slice(0, -1, 0), offsets.slice(1, 2**31, 0)
        self._longest = (self._ends - self._begins).max(0).clamp(1, tokens + 1)

    def padded(self, packed: Value) -> Value:
        """Each batch runs on into its neighbours, and at the end into a row of zeros."""
        rows = (self._begins.unsqueeze(1) + self._longest.indices()).clamp(0, self._tokens)
        return packed.squeeze(0).apply("Pad", [0, 0, 1, 0]).take(rows)

    def packed(self, padded: Value) -> Value:
        """A token of no batch gets zeros."""
        tokens = self._tokens.indices()
        column = tokens.unsqueeze(1)
        inside = ~(column < self._begins) & (column < self._ends)
        flags = inside.cast()
        batch = flags.apply("ArgMax", axis=1, keepdims=0)
        row = (tokens - self._begins.take(batch)).clamp(0, self._longest - 1)
        rows = padded.reshape([padded.size(0) * self._longest, padded.size(2)])
        picked = rows.take(batch * self._longest + row)
        return (flags.max(1) > 0.0).where(picked, 0.0).unsqueeze(0)
