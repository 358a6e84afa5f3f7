"""FmhaBatchedGemm in float64 (docs/gemm.md), and the measure of a kernel's error against it.

Each element may be off by one rounding to the output's type, and by what the tensor cores lose as
they sum 128 products in 14 bits. That does not shrink when the products happen to cancel, so it is
measured against their root sum of squares if that exceeds the element.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trt_fmha_plugin.ops.operators import GEMM_BLOCK, GEMM_SCALES, BatchedGemmSpec

SUM_LIMIT = 2**-8


@dataclass(frozen=True)
class Expected:
    """The exact result in the output's layout, and the size that its errors are measured by."""

    out: Tensor
    size: Tensor

    def errors(self, out: Tensor, block_scales: Tensor | None = None) -> Tensor:
        """Each element's error as a multiple of its limit. NaN counts as infinite."""
        limits = torch.finfo(out.dtype)
        got, wanted, unit = out.to(self.out.device).double(), self.out, self.out.new_ones(())
        if block_scales is not None:
            unit = _spread(block_scales.to(got), -1, got.shape[-1])
        elif out.element_size() == 1:
            wanted = wanted.clamp(limits.min, limits.max)
        rounding = limits.eps / 2 * torch.maximum(wanted.abs(), limits.tiny * unit)
        allowance = rounding + SUM_LIMIT * self.size
        return ((got * unit - wanted).abs() / allowance).nan_to_num(math.inf)


def multiply(spec: BatchedGemmSpec, tensors: Mapping[str, Tensor]) -> Expected:
    """The result for the node's inputs, whose offsets must be valid."""
    factors = tensors["a"].new_full((1,), 1, dtype=torch.float64)
    for name in GEMM_SCALES:
        factors = factors * getattr(spec, name) * tensors.get(name, 1)
    a, b = (_Operand(spec, tensors, name) for name in "ab")
    if spec.offsets is None:
        both = _products(a.values(), b.values(), factors)
    else:
        both = factors.new_zeros(2, 1, a.rows, b.rows)
        for batch, span in enumerate(itertools.pairwise(tensors[spec.offsets].tolist())):
            own, whole = slice(*span), slice(None)
            m, n = (own, whole) if spec.offsets == "m_offsets" else (whole, own)
            factor = factors[batch % len(factors)]
            both[:, :, m, n] = _products(a.values(batch, m), b.values(batch, n), factor)
    return Expected(*torch.einsum(f"xbmn->x{spec.out_layout}", both))


class _Operand:
    """A or B with its block scales, as [batch or 1, rows, K]."""

    def __init__(self, spec: BatchedGemmSpec, tensors: Mapping[str, Tensor], name: str) -> None:
        layout = spec.layout_of(name)

        def batch_first(tensor: Tensor) -> Tensor:
            return tensor.movedim(layout.index("b"), 0) if "b" in layout else tensor[None]

        self._stored = batch_first(tensors[name])
        _, self.rows, self._depth = self._stored.shape
        scales = tensors.get(f"{name}_block_scales")
        self._scales = None if scales is None else batch_first(scales)
        if self._scales is not None and spec.channel_axis in layout:
            self._scales = _spread(self._scales, 1, self.rows)

    def values(self, batch: int | None = None, rows: slice = slice(None)) -> Tensor:
        """In float64. An operand without batches serves each."""
        shared = batch is None or len(self._stored) == 1
        batches = slice(None) if batch is None or shared else slice(batch, batch + 1)
        values = self._stored[batches, rows].double()
        if self._scales is None:
            return values
        return values * _spread(self._scales[batches, rows], 2, self._depth)


def _products(a: Tensor, b: Tensor, factors: Tensor) -> Tensor:
    """The results and their sizes, stacked."""
    out = a @ b.mT
    size = torch.maximum(out.abs(), (a.square() @ b.square().mT).sqrt())
    return torch.stack([out * factors.view(-1, 1, 1), size * factors.abs().view(-1, 1, 1)])


def _spread(scales: Tensor, axis: int, size: int) -> Tensor:
    return scales.repeat_interleave(GEMM_BLOCK, axis).narrow(axis, 0, size)
