"""Operators on single elements, and reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from trt_fmha_plugin.graph.small_floats import FP8_MAX, TRT_PREFIX
from trt_fmha_plugin.runtime.torch_backend.operators.table import Form, Ints, operator
from trt_fmha_plugin.runtime.torch_backend.tensors import DTYPES

_UNARY = {
    **{name: name.lower() for name in ("Abs", "Atan", "Ceil", "Cos", "Erf", "Exp", "Floor")},
    **{name: name.lower() for name in ("IsNaN", "Log", "Neg", "Reciprocal", "Relu", "Round")},
    **{name: name.lower() for name in ("Sigmoid", "Sign", "Sin", "Sqrt", "Tanh")},
    **{name: name.lower() for name in ("Expm1", "Log1p")},
    "Not": "logical_not",
}
_BINARY = {
    **{name: name.lower() for name in ("Add", "Mul", "Sub", "Greater", "Less")},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor")},
    "Equal": "eq",
    "GreaterOrEqual": "ge",
    "LessOrEqual": "le",
}
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add"}


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: function(a, b)


def _variadic(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: functools.reduce(function, inputs)


for _names, _arity in ((_UNARY, _unary), (_BINARY, _binary), (_VARIADIC, _variadic)):
    for _name, _torch_name in _names.items():
        operator(_name)(_arity(getattr(torch, _torch_name)))


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@operator("Pow")
def power(x: Tensor, exponent: Tensor | float) -> Tensor:
    is_mixed = isinstance(exponent, Tensor) and exponent.dtype != x.dtype
    is_real = isinstance(exponent, float) and not x.is_floating_point()
    return torch.pow(x.double() if is_mixed or is_real else x, exponent).to(x.dtype)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isinf() & (((x < 0) & bool(detect_negative)) | ((x > 0) & bool(detect_positive)))


@operator("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@operator("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    x = x if min is None else x.clamp(min=min)
    return x if max is None else x.clamp(max=max)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return functional.softplus(x)


def _convert(x: Tensor, dtype: torch.dtype, saturate: int) -> Tensor:
    if dtype == torch.float8_e4m3fn:
        # 464 is halfway to the next power of two, and still rounds to the largest number.
        wide = x.float()
        x = wide.clamp(-FP8_MAX, FP8_MAX).where((wide.abs() <= 464) | bool(saturate), math.nan)
    return x.to(dtype)


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _convert(x, DTYPES[to], saturate)


@operator("CastLike")
def cast_like(x: Tensor, like: Form, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _convert(x, like.dtype, saturate)


def _per_element(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Scales or zero points in FP32, in a shape that broadcasts against x."""
    if block_size:
        return values.float().repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if values.numel() == 1:
        return values.float().reshape(())
    return values.float().reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


@operator("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: Literal[0, 1] = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = DTYPES.get(output_dtype, torch.uint8) if zero is None else zero.dtype
    steps = x.float() / _per_element(scale, x, axis, block_size)
    if dtype.is_floating_point:
        return _convert(steps, dtype, saturate)
    steps = steps.round() + (0 if zero is None else _per_element(zero, x, axis, block_size))
    return steps.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@operator(f"{TRT_PREFIX}QuantizeLinear")
def quantize_to_fp8(x: Tensor, scale: Tensor, *, axis: int = 1) -> Tensor:
    return _convert(x.float() / _per_element(scale, x, axis, 0), torch.float8_e4m3fn, 1)


@operator("DequantizeLinear", f"{TRT_PREFIX}DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = x.float() if zero is None else x.float() - _per_element(zero, x, axis, block_size)
    values = steps * _per_element(scale, x, axis, block_size)
    return values.to(DTYPES.get(output_dtype, scale.dtype))


def _extreme(x: Tensor, axes: Ints, *, largest: bool) -> Tensor:
    if x.numel():
        return x.amax(axes, True) if largest else x.amin(axes, True)
    neutral: Any = not largest
    if x.is_floating_point():
        neutral = -math.inf if largest else math.inf
    elif x.dtype != torch.bool:
        neutral = torch.iinfo(x.dtype).min if largest else torch.iinfo(x.dtype).max
    return torch.full_like(x.sum(axes, True), neutral, dtype=x.dtype)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32 if x.is_floating_point() else x.dtype))


# Each keeps the axes that it reduces.
_REDUCTIONS: dict[str, Callable[[Tensor, Ints], Tensor]] = {
    "L1": lambda x, axes: x.abs().sum(axes, True),
    "L2": lambda x, axes: (
        _wide(x if x.is_floating_point() else x.double()).square().sum(axes, True).sqrt()
    ),
    "LogSumExp": lambda x, axes: _wide(x).logsumexp(axes, True),
    "Max": functools.partial(_extreme, largest=True),
    "Mean": lambda x, axes: (x if x.is_floating_point() else x.double()).mean(axes, True),
    "Min": functools.partial(_extreme, largest=False),
    "Prod": lambda x, axes: functools.reduce(lambda y, axis: y.prod(axis, True), axes, x),
    "Sum": lambda x, axes: x.sum(axes, True),
    "SumSquare": lambda x, axes: _wide(x).square().sum(axes, True),
}


def _reduction(function: Callable[[Tensor, Ints], Tensor]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and (noop_with_empty_axes or not x.ndim):
            return function(x[None], [0])[0].to(x.dtype)
        axes = axes or list(range(x.ndim))
        result = function(x, axes).to(x.dtype)
        return result if keepdims else result.squeeze(axes)

    return reduce


for _name, _function in _REDUCTIONS.items():
    operator(f"Reduce{_name}")(_reduction(_function))


def _position(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def find(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return find


operator("ArgMax")(_position(torch.argmax))
operator("ArgMin")(_position(torch.argmin))


@operator("CumSum")
def running_sum(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    [axis] = axis if isinstance(axis, list) else [axis]
    sums = (x.flip(axis) if reverse else x).cumsum(axis, dtype=x.dtype)
    if exclusive and x.shape[axis]:
        first = torch.zeros_like(sums.narrow(axis, 0, 1))
        sums = torch.cat([first, sums.narrow(axis, 0, x.shape[axis] - 1)], axis)
    return sums.flip(axis) if reverse else sums


@operator("TopK")
def top_k(
    x: Tensor, k: Ints, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, ...]:
    # Of equal values ONNX takes the first, which torch.topk does not promise.
    found = x.sort(dim=axis, descending=bool(largest), stable=True)
    return tuple(part.narrow(axis, 0, k[0]) for part in found)


def _normalising(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def normalise(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return normalise


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """Unlike PyTorch's, it keeps the digits of a probability near 1."""
    largest, place = _wide(x).max(axis, True)
    others = (x - largest).exp().scatter(axis, place, 0).sum(axis, True)
    return (x - largest - others.log1p()).to(x.dtype)


operator("Softmax")(_normalising(torch.softmax))
operator("LogSoftmax")(_normalising(_log_softmax))
