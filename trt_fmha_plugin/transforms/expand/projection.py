"""The norms and the RoPE that FmhaKvAppend applies to a packed projection."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.ops.operators import KvAppendSpec
from trt_fmha_plugin.transforms.expand.layouts import read, write
from trt_fmha_plugin.transforms.expand.operands import Inputs


def read_projection(spec: KvAppendSpec, inputs: Inputs) -> tuple[Value, Value, Value]:
    """The output Q, and then K and V as FP32 [B, H, tokens, size] with the values of 16 bits."""
    given = inputs.type_of("qkv")
    half = TensorProto.FLOAT16 if given == TensorProto.FLOAT else given
    q, k, v = read(inputs.wide("qkv"), Layout.parse(spec.new_layout), spec.parts)
    q, k = (
        _rotated(spec, inputs, _normalised(spec, inputs, x, gain))
        for x, gain in ((q, "q_norm"), (k, "k_norm"))
    )
    layout = Layout.parse("shd" if "q_offsets" in inputs else "bshd")
    return write([q], layout, spec.parts[:1]).cast(half), k.cast(half).cast(), v.cast(half).cast()


def _normalised(spec: KvAppendSpec, inputs: Inputs, x: Value, gain: str) -> Value:
    if gain not in inputs:
        return x
    mean = (x * x).sum(3) / float(spec.head_size)
    return x / (mean + spec.norm_epsilon).apply("Sqrt") * inputs[gain]


def _rotated(spec: KvAppendSpec, inputs: Inputs, x: Value) -> Value:
    size = spec.rotary_size
    if not size:
        return x
    distance, columns = 1 if spec.rotary_interleaved else size // 2, np.arange(size)
    signs = np.where(columns // distance % 2, 1, -1)
    partners = x.take(columns - signs * distance, 3) * signs.astype(np.float32)
    cos, sin = (
        inputs[n] if "q_offsets" in inputs else inputs[n].unsqueeze(1) for n in ("cos", "sin")
    )
    turned = x.slice(0, size, 3) * cos + partners * sin
    if size == spec.head_size:
        return turned
    return turned.apply("Concat", x.slice(size, spec.head_size, 3), axis=3)
