"""Products, convolutions, normalisations, pooling and resizing."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trt_fmha_plugin.runtime.torch_backend.operators.table import Ints, operator

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Coordinates = Literal["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.mT if transA else a, b.T if transB else b
    if c is not None and a.ndim == 2:
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product if c is None else product.add(c, alpha=beta)


@operator("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *inputs).to(inputs[0].dtype)


def _padded(
    x: Tensor,
    kernel: Ints,
    auto_pad: AutoPad,
    pads: Ints | None,
    strides: Ints | None,
    dilations: Ints | None,
    fill: float,
) -> tuple[Tensor, dict[str, Ints]]:
    """The input of a sliding window, padded if its sides differ, and PyTorch's options."""
    rank = len(kernel)
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    before, after = pads[:rank], pads[rank:]
    if auto_pad.startswith("SAME"):
        totals = [
            max((size - 1) // stride * stride + (width - 1) * dilation + 1 - size, 0)
            for size, width, stride, dilation in zip(
                x.shape[2:], kernel, strides, dilations, strict=True
            )
        ]
        before = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
        after = [total - first for total, first in zip(totals, before, strict=True)]
    if before != after or (fill and any(before)):
        widths = [side for pair in reversed(list(zip(before, after, strict=True))) for side in pair]
        x, before = functional.pad(x, widths, value=fill), [0] * rank
    return x, {"stride": strides, "padding": before, "dilation": dilations}


@operator("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    if x.ndim > 5:
        raise NotImplementedError(f"{x.ndim - 2} spatial axes")
    x, options = _padded(x, list(weight.shape[2:]), auto_pad, pads, strides, dilations, 0)
    return getattr(functional, f"conv{x.ndim - 2}d")(x, weight, bias, groups=group, **options)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0] = 0,
    dilations: Ints | None = None,
    kernel_shape: Ints,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
    outputs: Literal[1],
) -> Tensor:
    values = x if x.is_floating_point() else x.float()
    values, options = _padded(values, kernel_shape, auto_pad, pads, strides, dilations, -math.inf)
    pool = getattr(functional, f"max_pool{x.ndim - 2}d")
    return pool(values, kernel_shape, **options).to(x.dtype)


@operator("GlobalAveragePool")
def global_mean(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), True)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        y, mean, inverse = torch.native_layer_norm(x, shape, scale, bias, epsilon)
    else:
        y, mean, inverse = torch.native_layer_norm(x, shape, None, None, epsilon)
        y = y * scale if bias is None else y * scale + bias
    return y, mean.float(), inverse.float()


@operator("RotaryEmbedding", indexes=lambda shapes, **_: (3, (shapes[1][0],)))
def rotate(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x.transpose(1, 2) if x.ndim == 4 else x.unflatten(-1, (num_heads, -1))
    size = rotary_embedding_dim or heads.shape[-1]
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    cos, sin = (table[:, :, None, : size // 2] for table in (cos, sin))
    pair_axis = -1 if interleaved else -2
    pairs = heads[..., :size].unflatten(-1, (-1, 2) if interleaved else (2, -1))
    first, second = pairs.unbind(pair_axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], pair_axis)
    heads = torch.cat([turned.flatten(-2), heads[..., size:]], -1)
    return heads.transpose(1, 2) if x.ndim == 4 else heads.flatten(-2)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Literal[0] = 0,
    outputs: Literal[1],
) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@operator("Resize")
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: Ints | None = None,
    *,
    antialias: Literal[0] = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Literal[0] = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11:
        raise NotImplementedError(f"opset {opset}")
    for axis, wanted in zip(axes or range(x.ndim), sizes or scales or (), strict=True):
        size = x.shape[axis]
        count = int(wanted if sizes else np.float32(wanted) * np.float32(size))
        scale = float(np.float32(count / size if sizes else wanted))
        if scale == 1:
            continue
        places = _sources(count, size, scale, coordinate_transformation_mode, x.device)
        if mode == "nearest":
            shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(nearest_mode, 0)
            up = nearest_mode in ("ceil", "round_prefer_floor")
            nearest = (places + shift).ceil() if up else (places + shift).floor()
            x = x.index_select(axis, nearest.long().clamp(0, size - 1))
            continue
        terms = []
        for offset in (0, 1) if mode == "linear" else (-1, 0, 1, 2):
            tap = places.floor() + offset
            distance = (tap - places).abs()
            weight = 1 - distance if mode == "linear" else _cubic(distance, cubic_coeff_a)
            weight = weight.float().reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
            terms.append(x.index_select(axis, tap.long().clamp(0, size - 1)) * weight)
        x = sum(terms[1:], terms[0]).to(x.dtype)
    return x


def _sources(
    count: int, size: int, scale: float, mode: Coordinates, device: torch.device
) -> Tensor:
    """Where each of `count` outputs lies among `size` inputs.

    The quotients are rounded to FP32, as in ONNX Runtime, or 1 / 0.2 would fall short of 5.
    """
    places = torch.arange(count, dtype=torch.float64, device=device)
    if mode == "asymmetric":
        return (places / scale).float()
    if mode == "align_corners" or (mode == "pytorch_half_pixel" and count == 1):
        return places * (size - 1) / max(count - 1, 1)
    return ((places + 0.5) / scale).float() - 0.5


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance.square() + 1
    return near.where(distance <= 1, a * (((distance - 5) * distance + 8) * distance - 4))
