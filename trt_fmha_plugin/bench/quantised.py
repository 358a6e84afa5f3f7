"""The quantised forms of docs/quantised.md in PyTorch. Tensors are [batch, length, heads, size]."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from trt_fmha_plugin.ops.forms import FP4, Form
from trt_fmha_plugin.ops.operators import BLOCK_SCALES, FP4_BLOCK, FP8, AttentionSpec

E4M3 = torch.float8_e4m3fn
LARGEST_INT8, LARGEST_FP8, LARGEST_FP4 = 127, 448, 6
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_FP4_SIGN = 8


def to_fp8(x: Tensor) -> Tensor:
    """Rounds and saturates."""
    return x.clamp(-LARGEST_FP8, LARGEST_FP8).to(E4M3)


def to_fp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes, and their block scales."""
    blocks = x.float().unflatten(-1, (-1, FP4_BLOCK))
    scales = to_fp8(blocks.abs().amax(-1) * (1 / LARGEST_FP4))
    scaled = _divide(blocks, scales.float()[..., None]).flatten(-2)
    codes, magnitudes = (scaled < 0).to(torch.uint8) * _FP4_SIGN, scaled.abs()
    for code in range(1, len(_FP4_MAGNITUDES)):
        tie = (_FP4_MAGNITUDES[code - 1] + _FP4_MAGNITUDES[code]) / 2
        codes += magnitudes > tie if code % 2 else magnitudes >= tie
    return (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int8), scales


def from_fp4(packed: Tensor, scales: Tensor) -> Tensor:
    """The values in FP32, which holds them exactly."""
    return fp4_values(packed) * scales.float().repeat_interleave(FP4_BLOCK, -1)


def fp4_values(packed: Tensor) -> Tensor:
    """The values before their block scales."""
    values = torch.tensor([*_FP4_MAGNITUDES, *(-x for x in _FP4_MAGNITUDES)], device=packed.device)
    pairs = torch.cartesian_prod(values, values).flip(1)
    return pairs[packed.view(torch.uint8).int()].flatten(-2)


def before_rounding(rounded: Tensor, wanted: Tensor, kind: str) -> Tensor:
    """Of all numbers that round to these values of FP8 or FP4, the nearest to `wanted`."""
    if kind == FP4:
        grid = wanted.new_tensor(_FP4_MAGNITUDES)
    else:
        grid = torch.arange(127, dtype=torch.uint8).view(E4M3).to(wanted)
    ties = (grid[1:] + grid[:-1]) / 2
    ties = torch.cat([-ties.flip(0), ties])
    bounds = torch.cat([ties.new_tensor([-math.inf]), ties, ties.new_tensor([math.inf])])
    values = rounded.to(wanted).contiguous()
    place = torch.bucketize(values, ties)
    return torch.where(values.isnan(), values, wanted.clamp(bounds[place], bounds[place + 1]))


def with_block_scales(spec: AttentionSpec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What the node makes of Q, K and V on the fly."""
    q, k, v = (tensors[name].float() for name in "qkv")
    keys = torch.arange(k.shape[1], device=k.device)
    lengths = tensors.get("kv_lengths", keys.new_tensor([len(keys)]))
    counted = (keys < lengths[:, None])[..., None, None]
    k, v = k.where(counted, 0), v.where(counted, 0)
    if not (spec.softcap > 0 or spec.output_lse or "sinks" in tensors):
        mean = k.double().sum(1, keepdim=True) / counted.sum(1, keepdim=True).clamp(min=1)
        k = (k - mean.float()).where(counted, 0)
    # A row of zeros gives V's columns a maximum even without keys.
    columns = torch.nn.functional.pad(v.abs(), (0, 0, 0, 0, 0, 1)).amax(1)
    scales = {
        "q_block_scales": _largest(q.abs().amax(-1).mT, spec.q_block) / q.new_tensor(LARGEST_INT8),
        "k_block_scales": _largest(k.abs().amax(-1).mT, spec.k_block) / k.new_tensor(LARGEST_INT8),
        "v_block_scales": _largest(columns, spec.v_block) / v.new_tensor(LARGEST_FP8),
    }
    q, k, v = map(_divide, (q, k, v), _spread(spec, {**tensors, **scales}))
    return {"q": q.round().to(torch.int8), "k": k.round().to(torch.int8), "v": to_fp8(v), **scales}


def quantise(form: Form, spec: AttentionSpec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Q, K and V as a form other than plain INT8 stores them, and their block scales."""
    if form.has_blocks and not form.on_the_fly:
        return with_block_scales(spec, tensors)
    stored = {}
    for name, dtype in zip("qkv", (form.q, form.kv, form.kv), strict=True):
        x = tensors[name]
        if dtype == FP4:
            stored[name], stored[f"{name}_block_scales"] = to_fp4(x)
        else:
            stored[name] = to_fp8(x) if dtype == FP8 else x.to(getattr(torch, dtype))
    return stored


def dequantise(spec: AttentionSpec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The values of Q, K and V as the kernel takes them, with `out_scale` in V."""
    if spec.q_block and "q_block_scales" not in tensors:
        tensors = {**tensors, **with_block_scales(spec, tensors)}
    parts = {name: tensors[name] for name in "qkv"}
    if spec.q_block:
        for name, scales in zip("qkv", _spread(spec, tensors), strict=True):
            parts[name] = parts[name].double() * scales
    elif spec.kv_type:
        for name in "kv":
            parts[name] = from_fp4(parts[name], tensors[f"{name}_block_scales"])

    def scale(name: str) -> float:
        return float(getattr(spec, f"{name}_scale")) * float(tensors.get(f"{name}_scale", 1))

    gains = {"q": scale("q"), "k": scale("k"), "v": scale("v") * scale("out")}
    return {name: x if gains[name] == 1 else x.double() * gains[name] for name, x in parts.items()}


def _largest(magnitudes: Tensor, block: int) -> Tensor:
    """Of each block along the last axis."""
    block = max(min(block, magnitudes.shape[-1]), 1)
    padded = torch.nn.functional.pad(magnitudes, (0, -magnitudes.shape[-1] % block))
    return padded.unflatten(-1, (padded.shape[-1] // block, block)).amax(-1).contiguous()


def _spread(spec: AttentionSpec, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """The block scales of Q, K and V, in shapes that broadcast to theirs."""
    counts = (tensors["q"].shape[1], tensors["k"].shape[1], tensors["v"].shape[3])
    blocks = (spec.q_block, spec.k_block, spec.v_block)
    q, k, v = (
        tensors[name][..., torch.arange(count, device=tensors[name].device) // block]
        for name, count, block in zip(BLOCK_SCALES, counts, blocks, strict=True)
    )
    return [q.mT[..., None], k.mT[..., None], v[:, None]]


def _divide(x: Tensor, scales: Tensor) -> Tensor:
    """The result of `where` would take the order of the scales' axes."""
    return torch.where(scales == 0, 0, x / scales).contiguous()
