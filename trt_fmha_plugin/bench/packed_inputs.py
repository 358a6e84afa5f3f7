"""The random tensors of a workload whose sequences are packed, as `rewrite --unpad` leaves them."""

from __future__ import annotations

import torch
from torch import Tensor

from trt_fmha_plugin.bench.inputs import Inputs, UnsupportedError
from trt_fmha_plugin.bench.reference import attend
from trt_fmha_plugin.bench.workloads import Workload
from trt_fmha_plugin.ops.forms import FORMS, HALVES


class PackedInputs(Inputs):
    """Normal values in one QKV tensor, and the expected rows of some sequences."""

    withheld = "offsets"

    def __init__(self, workload: Workload, device: str = "cuda") -> None:
        w = self.workload = workload
        self.form, self.spec = FORMS[w.dtype], w.spec()
        if self.form.is_scaled or self.form.q not in HALVES:
            raise UnsupportedError("packed sequences are timed in bf16 and fp16 only")
        self._generator = torch.Generator(device).manual_seed(0)
        offsets, heads = w.offsets(), [w.q_heads, w.kv_heads, w.kv_heads]
        qkv = self._normal(self.form.q, 1, int(offsets[-1]), sum(heads), w.head_dim)
        self.q, k, v = qkv.split(heads, 2)
        self.caches, self.lengths, self.extras, self._original = [(k, v)], None, {}, None
        own = {"qkv": qkv[0].flatten(1), "q_offsets": torch.from_numpy(offsets).to(device)}
        self._own = {k.data_ptr(): own}
        self._checks = []
        for sequence in self._sample(w.batch)[::4].tolist():
            start, end = offsets[sequence : sequence + 2].tolist()
            parts = {name: x[:, start:end] for name, x in zip("qkv", (self.q, k, v), strict=True)}
            rows = self._sample(end - start)
            self._checks.append((start + rows, attend(self.spec, parts, rows)))

    def outputs(self) -> list[Tensor]:
        """A new tensor for the plugin's output, as [1, tokens, heads, size]."""
        return [self.q.new_empty(self.q.shape)]
