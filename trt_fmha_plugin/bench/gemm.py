"""The group `gemm`: the tensors of a workload, and PyTorch's FP8 products as its peer."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from trt_fmha_plugin.bench.gemm_reference import multiply
from trt_fmha_plugin.bench.inputs import Contender, UnsupportedError
from trt_fmha_plugin.bench.measure import Measurement
from trt_fmha_plugin.bench.report import GEMM_PEER, Result
from trt_fmha_plugin.bench.workloads import GemmWorkload
from trt_fmha_plugin.ops.operators import BatchedGemmSpec
from trt_fmha_plugin.runtime import support


class GemmInputs:
    """Normal values with random scales, and the expected BF16 result. A cache is A and B."""

    def __init__(self, workload: GemmWorkload, device: str = "cuda") -> None:
        w = self.workload = workload
        names = ("a_block_scales", "b_block_scales") if w.block_scales else ("a_scale", "b_scale")
        spec = self.spec = BatchedGemmSpec(
            inputs=("a", "b", *names, *["m_offsets"] * w.ragged),
            a_layout="mk" if w.ragged else "bmk",
            out_layout="mn" if w.ragged else "bmn",
            out_type="bfloat16",
        )
        sizes = {"b": w.batch, "m": w.m * (w.batch if w.ragged else 1), "n": w.n, "k": w.k}
        generator = torch.Generator(device).manual_seed(0)

        def draw(kind: Callable[..., Tensor], name: str) -> Tensor:
            shape = (w.batch,) if name.endswith("_scale") else spec.shape_of(name, sizes)
            return kind(shape, generator=generator, device=device)

        a, b = (draw(torch.randn, name).to(torch.float8_e4m3fn) for name in "ab")
        self.caches = [(a, b)] + [(a, b.clone()) for _ in range(w.copies() - 1)]
        self.extras = {name: draw(torch.rand, name) + 0.5 for name in names}
        if w.ragged:
            self.extras["m_offsets"] = torch.arange(w.batch + 1, device=device).int() * w.m
        self._expected = multiply(spec, self.tensors(a, b))

    def tensors(self, a: Tensor, b: Tensor, /) -> dict[str, Tensor]:
        """The plugin's inputs by name, in order."""
        return {"a": a, "b": b, **self.extras}

    def outputs(self) -> list[Tensor]:
        """A new tensor for the plugin's output."""
        return [torch.empty_like(self._expected.out, dtype=torch.bfloat16)]

    def error(self, out: Tensor, gain: float) -> float:
        """The worst element's error as a multiple of its limit."""
        return float(self._expected.errors(out.view_as(self._expected.out) / gain).max())

    def accuracy(self, out: Tensor) -> tuple[float, float | None]:
        """The relative L2 error against the stored inputs. There are no 16-bit ones."""
        wanted = self._expected.out
        return float((out.view_as(wanted) - wanted).norm() / wanted.norm()), None


class GemmMeasurement(Measurement):
    """FmhaBatchedGemm beside the PyTorch function that has the same scaling."""

    def __init__(self, inputs: GemmInputs, result: Result) -> None:
        peer = _scaled_mm if inputs.workload.batch == 1 else _scaled_grouped_mm
        super().__init__(inputs, {GEMM_PEER: lambda: peer(inputs)}, result)
        self._gemm = inputs

    def _find_plans(self) -> list[support.Plan]:
        if not (plans := support.gemm_plans(self._gemm.spec, self._shapes())):
            raise UnsupportedError("it needs a Hopper GPU")
        # Forcing a kernel runs its cheapest split.
        cheapest = {plan.variant: plan for plan in reversed(plans)}
        return [plan for plan in plans if cheapest[plan.variant] is plan]


def _scaled_mm(inputs: GemmInputs) -> Contender:
    """cuBLAS, which by default also adds up in FP32. It wants A's block scales by columns."""
    a_scales, b_scales, *_ = inputs.extras.values()
    if inputs.workload.block_scales:
        a_scales, b_scales = a_scales.flatten(0, -2).T.contiguous().T, b_scales[0].T
    return Contender(
        lambda a, b: torch._scaled_mm(
            a.flatten(0, -2), b[0].T, a_scales, b_scales, out_dtype=torch.bfloat16
        )
    )


def _scaled_grouped_mm(inputs: GemmInputs) -> Contender:
    """It has scales for rows only, so each row gets that of its batch."""
    w = inputs.workload
    if w.block_scales:
        raise UnsupportedError("it has no block scales for a batch")
    a_scales = inputs.extras["a_scale"][:, None].repeat(1, w.m)
    b_scales = inputs.extras["b_scale"][:, None].repeat(1, w.n)
    ends = inputs.extras["m_offsets"][1:].clone() if w.ragged else None
    if w.ragged:
        a_scales = a_scales.flatten()
    return Contender(
        lambda a, b: torch._scaled_grouped_mm(
            a, b.mT, a_scales, b_scales, offs=ends, out_dtype=torch.bfloat16
        )
    )
