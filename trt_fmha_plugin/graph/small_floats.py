"""FP8 and FP4 numbers in ONNX: rounding to them in FP32, and the nodes that hold FP8 tensors."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto, helper

from trt_fmha_plugin.graph.value import Value

FP8 = int(TensorProto.FLOAT8E4M3FN)
FP8_MAX = 448.0
FP4_MAX = 6.0
# Before this opset, only TensorRT's own Q and DQ nodes have FP8.
FP8_OPSET = 19
TRT_DOMAIN = "trt"
TRT_PREFIX = "TRT_FP8"


def round_to_fp8(value: Value) -> Value:
    """The nearest E4M3 numbers, as FP32."""
    return _round(value, FP8_MAX, smallest_normal=2.0**-6, fraction_bits=3)


def round_to_fp4(value: Value) -> Value:
    """The nearest E2M1 numbers, as FP32."""
    return _round(value, FP4_MAX, smallest_normal=1.0, fraction_bits=1)


def _round(value: Value, largest: float, smallest_normal: float, fraction_bits: int) -> Value:
    value = value.clamp(-largest, largest)
    size = value.apply("Abs").clamp(smallest_normal, largest)
    # Log may misplace a number next to a power of two, which both steps round to that power.
    exponent = (size.apply("Log") / math.log(2)).apply("Floor")
    step = value.builder.value(2.0).apply("Pow", exponent - float(fraction_bits))
    return (value / step).apply("Round") * step


def widened(value: Value, element_type: int) -> Value:
    """A tensor of that type as FP32. TensorRT has no Cast from or to FP8."""
    if element_type == FP8:
        return value.builder.value(value.builder.dequantise(value.name, 1, FP8, TensorProto.FLOAT))
    return value.cast()


def narrowed(value: Value, element_type: int) -> Value:
    """An FP32 tensor in that type. The 8-bit types round to nearest, and saturate."""
    if element_type == FP8:
        return value.builder.value(value.builder.quantise(value.name, TensorProto.FLOAT, 1, FP8))
    if element_type == TensorProto.INT8:
        value = value.apply("Round").clamp(-128.0, 127.0)
    return value.cast(element_type)


def held(number: float, dtype: int) -> float:
    """The nearest number of a floating-point type."""
    with np.errstate(over="ignore"):
        return float(np.array(number, helper.tensor_dtype_to_np_dtype(dtype)))
