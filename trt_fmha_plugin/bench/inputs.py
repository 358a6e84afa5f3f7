"""The random tensors of one workload, which the plugin and every peer share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trt_fmha_plugin.bench.reference import attend
from trt_fmha_plugin.bench.workloads import DTYPES, Workload
from trt_fmha_plugin.operators import AttentionSpec

_SAMPLED_ROWS = 32
_INT8_STEPS = 32  # per standard deviation
_INT8_OUT_SCALE = 2.0


class UnsupportedError(Exception):
    """The plugin or a peer has no way to run the workload."""


@dataclass(frozen=True)
class Contender:
    """One way to run a workload."""

    call: Callable[[Tensor, Tensor], Tensor]  # launches on K and V, and returns the output
    gain: float = 1.0  # by which the output is scaled


def with_usual_scales(spec: AttentionSpec, dtype: str) -> AttentionSpec:
    """Scales that give normal inputs scores of unit variance. The sign stays: it picks kernels."""
    int8 = dtype == "int8"
    sign = (spec.scale > 0) - (spec.scale < 0)
    return dataclasses.replace(
        spec,
        scale=sign * spec.head_size**-0.5 / (_INT8_STEPS**2 if int8 else 1),
        prob_scale=spec.prob_scale if int8 else 0.0,
        out_scale=_INT8_OUT_SCALE if int8 else 1.0,
    )


class Inputs:
    """Normal values in [batch, length, heads, size], and the expected result of sampled rows."""

    withheld: str | None = None  # a feature that no peer is given

    def __init__(self, workload: Workload, prob_scale: float) -> None:
        w = self.workload = workload
        self.dtype = DTYPES[w.dtype]
        self._generator = torch.Generator("cuda").manual_seed(0)
        self.q = self._normal(self.dtype, w.batch, w.q_len, w.q_heads, w.head_dim)
        k = self._normal(self.dtype, w.batch, w.kv_len, w.kv_heads, w.head_dim)
        keys = [k] + [k.clone() for _ in range(w.copies(k.element_size()) - 1)]
        if w.latent:
            self.caches = [(k, k[..., : w.value_size]) for k in keys]
        else:
            v = self._normal(self.dtype, w.batch, w.kv_len, w.kv_heads, w.value_size)
            self.caches = [(k, v.clone()) for k in keys]

        self.lengths: Tensor | None = None
        self.extras: dict[str, Tensor] = {}  # the plugin's optional inputs
        if lengths := w.lengths():
            self.lengths = torch.tensor(lengths, dtype=torch.int32, device="cuda")
            if w.key_mask:
                visible = torch.arange(w.kv_len, device="cuda") < self.lengths[:, None]
                self.extras["key_mask"] = visible.int()
            else:
                self.extras["kv_lengths"] = self.lengths
        if w.bias:
            dtype = self.dtype if self.q.element_size() == 2 else "float32"
            self.extras["bias"] = self._normal(dtype, 1, w.q_heads, w.q_len, w.kv_len)

        self._pools: dict[int, dict[str, Tensor]] = {}  # by the address of a contiguous K
        if w.page_size:
            self._paginate()

        spec = AttentionSpec(
            inputs=tuple(self.tensors(*self.caches[0])),
            num_heads=w.q_heads,
            num_kv_heads=w.kv_heads,
            head_size=w.head_dim,
            v_head_size=w.value_size,
            scale=1.0,
            causal=w.causal,
            window_left=w.window or -1,
            window_right=-1 if w.causal else w.window or -1,
            softcap=w.softcap,
            prob_scale=prob_scale,
        )
        self.spec = with_usual_scales(spec, self.dtype)
        (k, v), rows = self.caches[0], self._sample(w.q_len)
        tensors = {"q": self.q, "k": k, "v": v, **self.extras}
        self._checks = [(rows, attend(self.spec, tensors, rows))]

    def tensors(self, k: Tensor, v: Tensor) -> dict[str, Tensor]:
        """The plugin's inputs by name, in order."""
        cache = {"k": k} if self.workload.latent else {"k": k, "v": v}
        return {"q": self.q, **self._pools.get(k.data_ptr(), cache), **self.extras}

    def outputs(self) -> list[Tensor]:
        """New tensors for the plugin's outputs; the first as [batch, length, heads, size]."""
        w = self.workload
        return [self.q.new_empty(w.batch, w.q_len, w.q_heads, w.value_size)]

    def error(self, out: Tensor, gain: float) -> float:
        """The worst sampled row's error as a multiple of its limit; infinite after any NaN."""
        values = out.float()
        if not values.isfinite().all():
            return float("inf")
        errors = (expected.errors(values[:, rows] / gain) for rows, expected in self._checks)
        return max((float(own.max()) for own in errors), default=0.0)

    def _sample(self, queries: int) -> Tensor:
        rows = torch.linspace(0, queries - 1, min(queries, _SAMPLED_ROWS), dtype=torch.float64)
        return rows.round().long().to(self.q.device)

    def _paginate(self) -> None:
        """Copies each cache into shuffled pages. As in serving, the lengths are on the device."""
        w = self.workload
        width = -(-w.kv_len // w.page_size)
        order = torch.randperm(w.batch * width, generator=self._generator, device="cuda")
        table = order.argsort().view(w.batch, width).int()

        def pool(cache: Tensor) -> Tensor:
            whole = torch.nn.functional.pad(cache, (0, 0, 0, 0, 0, -w.kv_len % w.page_size))
            return whole.view(-1, w.page_size, *cache.shape[2:])[order]

        for k, v in self.caches:
            values = {} if w.latent else {"v": pool(v)}
            self._pools[k.data_ptr()] = {"k": pool(k), **values, "page_table": table}
        self.extras.setdefault("kv_lengths", torch.full_like(table[:, 0], w.kv_len).contiguous())

    def _normal(self, dtype: str, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self._generator.device)
        if dtype == "int8":
            values = (values * _INT8_STEPS).round().clamp(-127, 127)
        return values.to(getattr(torch, dtype))
