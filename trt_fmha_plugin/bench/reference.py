"""FmhaAttention in float64 (docs/operators.md), and the measure of a kernel's error against it.

A row is the output of one query and one head. Its error is the L2 norm of the difference over the
row's size, and may be twice cuDNN's. Two refinements let an ideal kernel (FP32 scores, with only
the probabilities and the output rounded) always pass, which tests/bench/test_reference.py checks:

- Rounding errors do not shrink when a row's terms happen to cancel. So its size is its norm or, if
  larger, the norm that it would have with orthogonal values: sqrt(sum of |p[j] v[j]|^2).
- A few roundings do not average out. So rows narrower than 64 are pooled with their neighbours
  (the token's next heads) up to that width, and may reach twice the limit alone.

A row that sees no key must be exactly zero. INT8 is judged per element: see `_int8_slack`.

FP8 weights may move a row by half a step of their type, and all rows together by `FP8_OVERALL`. An
output in FP8 or FP4 must be the rounding of a row that is within the limit.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trt_fmha_plugin.bench import quantised
from trt_fmha_plugin.bench.quantised import E4M3
from trt_fmha_plugin.ops.forms import FP4, HALVES
from trt_fmha_plugin.ops.operators import FP4_BLOCK, FP8, AttentionSpec

LIMITS = {torch.float16: 5.6e-4, torch.bfloat16: 4.6e-3, E4M3: 2**-4}
FP8_OVERALL = 3e-2
_POOLED_WIDTH = 64


@dataclass(frozen=True)
class Expected:
    """What a kernel should give, and how far it may be off."""

    out: Tensor  # [B, S, H, Dv]; not rounded, and saturated only for INT8
    lse: Tensor  # [B, S, H]
    allowance: Tensor  # the norm of a row's error, [B, S, H, 1]; for INT8 one per element

    def errors(self, out: Tensor, block_scales: Tensor | None = None) -> Tensor:
        """Each row's error as a multiple of its limit, [B, S, H]. NaN counts as infinite."""
        if block_scales is not None:
            return self._fp4_errors(out.to(self.out.device), block_scales.to(self.out))
        if out.dtype == E4M3:
            out = quantised.before_rounding(out, self.out, FP8)
        difference = (out.to(self.out) - self.out).abs().nan_to_num(math.inf)
        if self.allowance.shape == self.out.shape:
            return _ratio(difference, self.allowance).amax(-1)
        errors = _ratio(difference.norm(dim=-1), self.allowance[..., 0])
        pool = min(math.ceil(_POOLED_WIDTH / out.shape[-1]), errors.numel())
        if pool <= 1:
            return errors
        ring = errors.flatten()
        pooled = torch.cat([ring, ring[: pool - 1]]).square().unfold(0, pool, 1).mean(-1).sqrt()
        return torch.maximum(errors / 2, torch.minimum(errors, pooled.view_as(errors)))

    def _fp4_errors(self, packed: Tensor, scales: Tensor) -> Tensor:
        each = scales.repeat_interleave(FP4_BLOCK, -1)
        values = quantised.fp4_values(packed)
        unrounded = quantised.before_rounding(values, self.out / each, FP4) * each
        # A zero scale goes with zeros, and is judged with the other scales.
        unrounded = torch.where(each == 0, torch.where(values == 0, self.out, math.nan), unrounded)
        wanted = self.out.abs().unflatten(-1, (-1, FP4_BLOCK)).amax(-1) / quantised.LARGEST_FP4
        off = (quantised.before_rounding(scales, wanted, FP8) - wanted).norm(dim=-1)
        of_scales = _ratio(off.nan_to_num(math.inf) * quantised.LARGEST_FP4, self.allowance[..., 0])
        return torch.maximum(self.errors(unrounded), of_scales)


def weight_type(spec: AttentionSpec, q_type: torch.dtype) -> torch.dtype:
    """To which a kernel may round the probabilities."""
    return E4M3 if spec.q_block else q_type


def attend(
    spec: AttentionSpec, tensors: Mapping[str, Tensor], rows: Tensor | None = None
) -> Expected:
    """The result for the queries `rows` (default: all).

    `q`, `k` and `v` are [B, S, H, D] whatever the layouts, `mask` is the input of FmhaPackMask, and
    the other tensors are the operator's inputs of the same name. Offsets are not read. A `v`
    inside K is given too, with its block scales.
    """
    q, weights = tensors["q"], weight_type(spec, tensors["q"].dtype)
    if weights != torch.int8:
        tensors = {**tensors, **quantised.dequantise(spec, tensors)}
    v = tensors["v"].double().nan_to_num(0, 0, 0)
    if rows is None:
        rows = torch.arange(q.shape[1], device=q.device)
    scores = _scores(spec, tensors, rows)
    lse = scores.logsumexp(-1, keepdim=True)
    if "sinks" in tensors:
        lse = torch.logaddexp(lse, tensors["sinks"].double().view(1, -1, 1, 1))
    p = _probabilities(scores, tensors.get("sinks"))
    if weights == torch.int8:
        step = spec.prob_scale
        out = _mix((p / step).round().clamp(max=127) * step if step else p, v)
        allowance = 0.51 + abs(spec.out_scale) * _int8_slack(p, v, out, step)
        out = (out * spec.out_scale).clamp(-128, 127)
    else:
        out = _mix(p, v)
        uncancelled = _mix(p.square(), v.square().sum(-1, keepdim=True)).sqrt()
        size = torch.maximum(out.norm(dim=-1, keepdim=True), uncancelled)
        name = spec.output_types(str(q.dtype).removeprefix("torch."))["out"]
        limit, smallest = LIMITS[weights], 0.0
        if name in HALVES:
            rounding = LIMITS[getattr(torch, name)]
            limit = max(limit, rounding)
            # Below the smallest normal number, the type's steps stop shrinking.
            smallest = rounding * torch.finfo(getattr(torch, name)).tiny * math.sqrt(v.shape[-1])
        allowance = torch.where(size > 0, (limit * size).clamp(min=smallest), 0)
    return Expected(out, lse[..., 0].transpose(1, 2), allowance)


def sequence_masks(
    tensors: Mapping[str, Tensor], index: int, queries: slice, keys: slice
) -> tuple[slice, dict[str, Tensor]]:
    """The keys of one packed sequence, and its part of the key mask and of the bias.

    `queries` and `keys` lie within the tensors. A sequence longer than the bias has no keys.
    """
    own = {}
    if (bias := tensors.get("bias")) is not None:
        rows, columns = (max(span.stop - span.start, 0) for span in (queries, keys))
        if any(1 != size < n for size, n in zip(bias.shape[2:], (rows, columns), strict=True)):
            keys, own["bias"] = slice(0), bias.new_zeros(1, 1, 1, 1)
        else:
            own["bias"] = bias[None, index if len(bias) > 1 else 0, :, :rows, :columns]
    if "key_mask" in tensors:
        own["key_mask"] = tensors["key_mask"][:, keys]
    return keys, own


def additive_mask(
    spec: AttentionSpec,
    tensors: Mapping[str, Tensor],
    queries: int,
    keys: int,
    device: torch.device,
) -> Tensor:
    """All that is added to the scores, as [B or 1, H or 1, S, T], with -inf for a hidden key."""
    q, k = (torch.zeros(1, length, 1, 1, device=device) for length in (queries, keys))
    one_head = dataclasses.replace(spec, num_heads=1, num_kv_heads=1)
    return _scores(one_head, {**tensors, "q": q, "k": k}, torch.arange(queries, device=device))


def _scores(spec: AttentionSpec, tensors: Mapping[str, Tensor], rows: Tensor) -> Tensor:
    """[B, H, rows, T], with -inf for a hidden key."""
    q, k = tensors["q"].double(), tensors["k"].double()
    queries, keys = q.shape[1], k.shape[1]
    grouped = q[:, rows].unflatten(2, (spec.num_kv_heads, spec.num_heads // spec.num_kv_heads))
    x = spec.scale * torch.einsum("bskgd,btkd->bkgst", grouped, k).flatten(1, 2)

    def sampled(name: str) -> Tensor:
        return tensors[name][:, :, rows] if tensors[name].shape[2] > 1 else tensors[name]

    lengths = tensors.get("kv_lengths", rows.new_tensor([keys])).clamp(0, keys).view(-1, 1, 1, 1)
    j = torch.arange(keys, device=q.device)
    pos = rows.view(1, 1, -1, 1) + (lengths - queries if spec.alignment == "bottom_right" else 0)
    if spec.softcap > 0:
        x = spec.softcap * torch.tanh(x / spec.softcap)
    if "bias" in tensors:
        x = x + sampled("bias").double()
    if "alibi_slopes" in tensors:
        x = x - tensors["alibi_slopes"].double().view(1, -1, 1, 1) * (pos - j).abs()

    visible = j < lengths
    if spec.causal:
        visible = visible & (j <= pos)
    if spec.window_left >= 0:
        visible = visible & (j >= pos - spec.window_left)
    if spec.window_right >= 0:
        visible = visible & (j <= pos + spec.window_right)
    if spec.chunk_size > 0:
        visible = visible & (j // spec.chunk_size == pos // spec.chunk_size)
    if "key_mask" in tensors:
        visible = visible & (tensors["key_mask"][:, None, None] != 0)
    if "mask" in tensors:
        visible = visible & (sampled("mask") != 0)
    return x.masked_fill(~visible, -math.inf)


def _probabilities(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """A softmax, not exp(x - lse): beside scores of -3.4e38 even float64 loses log(T)."""
    extra = scores.new_full((*scores.shape[:3], 1), -math.inf)
    if sinks is not None:
        extra[:] = sinks.view(1, -1, 1, 1)
    return torch.cat([scores, extra], -1).softmax(-1)[..., :-1].nan_to_num(0)


def _mix(p: Tensor, v: Tensor) -> Tensor:
    """[B, H, S, T] times [B, T, Hk, Dv] gives [B, S, H, Dv]."""
    grouped = p.unflatten(1, (v.shape[2], p.shape[1] // v.shape[2]))
    return torch.einsum("bkgst,btkd->bskgd", grouped, v).flatten(2, 3)


def _int8_slack(p: Tensor, v: Tensor, out: Tensor, step: float) -> Tensor:
    """How far the rounding of the probabilities may move each element, in steps of V."""
    if step:
        # The rounding is prescribed, but FP32 may fall on the other side of a near tie.
        steps = p / step
        near_tie = (steps.frac() - 0.5).abs() < steps * LIMITS[torch.float16]
        return step * _mix(near_tie.double(), v.abs())
    if not p.numel():
        return torch.zeros_like(out)
    # Each probability moves by at most half an 8-bit step: allow six deviations of the sum. The
    # normaliser may or may not follow, and it also loses the probabilities that become zero.
    half_step = p.amax(-1, keepdim=True) / (2 * 255)
    moved = torch.minimum(p, half_step)
    normaliser = 6 * moved.norm(dim=-1) + (p * (p < half_step)).sum(-1)
    spread = 6 * _mix(moved.square(), v.square()).sqrt()
    return spread + out.abs() * normaliser.transpose(1, 2)[..., None]


def _ratio(error: Tensor, allowance: Tensor) -> Tensor:
    return torch.where(error == 0, 0, error / allowance)
