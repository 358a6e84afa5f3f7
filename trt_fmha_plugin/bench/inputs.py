"""The random tensors of one workload, which the plugin and every peer share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from trt_fmha_plugin.bench import quantised
from trt_fmha_plugin.bench.reference import attend
from trt_fmha_plugin.bench.workloads import MASK_BLOCK, Row, Workload
from trt_fmha_plugin.ops.forms import FORMS, FP4, HALVES
from trt_fmha_plugin.ops.operators import MASK_TILE, MASK_WORD_BITS, Spec

_SAMPLED_ROWS = 32
_CACHE_SHARE = 6  # a row's caches take one part in this many of the memory, and their pages another
_OUTLIER_CHANNELS = slice(5, None, 32)
_OUTLIER_OFFSET, _OUTLIER_SPREAD = 8, 2


class UnsupportedError(Exception):
    """The plugin or a peer has no way to run the workload."""


@dataclass(frozen=True)
class Contender:
    """One way to run a workload."""

    call: Callable[[Tensor, Tensor], Tensor]  # launches on K and V, and returns the output
    gain: float = 1.0  # by which the output is scaled


class Operands(Protocol):
    """What is timed and checked, of any operator. `Inputs` explains the members."""

    caches: list[tuple[Tensor, Tensor]]

    @property
    def workload(self) -> Row: ...
    @property
    def spec(self) -> Spec: ...
    def tensors(self, first: Tensor, second: Tensor, /) -> dict[str, Tensor]: ...
    def outputs(self) -> list[Tensor]: ...
    def error(self, out: Tensor, gain: float) -> float: ...
    def accuracy(self, out: Tensor) -> tuple[float, float | None] | None: ...


def add_outliers(x: Tensor) -> None:
    """Gives a few channels a wider spread and an offset, as Q and K have in diffusion models."""
    channels = x[..., _OUTLIER_CHANNELS]
    channels.mul_(_OUTLIER_SPREAD).add_(_OUTLIER_OFFSET)
    channels[..., 1::2] *= -1


class Inputs:
    """Normal values in [batch, length, heads, size], and the expected result of sampled rows."""

    withheld: str | None = None  # a feature that no peer is given

    def __init__(
        self, workload: Workload, prob_scale: float, outliers: bool = False, device: str = "cuda"
    ) -> None:
        w = self.workload = workload
        self.form = FORMS[w.dtype]
        if w.head_dim % self.form.size_step or w.value_size % self.form.size_step:
            raise UnsupportedError(f"{w.dtype} needs sizes in multiples of {self.form.size_step}")
        self._generator = torch.Generator(device).manual_seed(0)
        source = self.form.q if self.form.q in HALVES else "bfloat16"
        q = self._normal(source, w.batch, w.q_len, w.q_heads, w.head_dim)
        k = self._normal(source, w.batch, w.kv_len, w.kv_heads, w.head_dim)
        v = k[..., : w.value_size] if w.latent else self._normal(source, *k.shape[:3], w.value_size)
        if outliers:
            add_outliers(q)
            add_outliers(k)

        self.lengths: Tensor | None = None
        self.extras: dict[str, Tensor] = {}  # the plugin's optional inputs
        if lengths := w.lengths():
            self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
            if w.key_mask:
                visible = torch.arange(w.kv_len, device=device) < self.lengths[:, None]
                self.extras["key_mask"] = visible.int()
            else:
                self.extras["kv_lengths"] = self.lengths
        if w.bias:
            dtype = source if self.form.q in HALVES else "float32"
            self.extras["bias"] = self._normal(dtype, 1, w.q_heads, w.q_len, w.kv_len)
        if w.alibi:
            ranks = torch.arange(1, w.q_heads + 1, device=device)
            self.extras["alibi_slopes"] = 2 ** (-8 * ranks / w.q_heads)
        masks = self._block_mask() if w.blocks else {}
        if w.alibi or w.lse or w.blocks:
            self.withheld = "ALiBi, lse or a block mask"

        self.spec = self.form.with_widening(w.spec())
        rows = self._sample(w.q_len)
        originals = {"q": q, "k": k, "v": v, **self.extras, **masks}
        expected = attend(self.spec, originals, rows)
        self._original: Tensor | None = expected.out  # in the units of the plugin's output
        stored = {"q": q, "k": k, "v": v}
        if self.form.kv == "int8":
            stored = self._calibrate(stored, expected.out, prob_scale)
        elif self.form.is_scaled:
            self.spec = self.form.select(self.spec)
            stored = quantised.quantise(self.form, self.spec, originals)
        if self.form.kv == "int8" or self.form.is_scaled:
            expected = attend(self.spec, stored | self.extras | masks, rows)
        self._checks = [(rows, expected)]
        self._lay_out(stored)

    def tensors(self, k: Tensor, v: Tensor) -> dict[str, Tensor]:
        """The plugin's inputs by name, in order, for one of `caches`."""
        return self._own[k.data_ptr()]

    def outputs(self) -> list[Tensor]:
        """New tensors for the plugin's outputs; the first as [batch, length, heads, size]."""
        shapes = self.spec.output_shapes(*self.q.shape[:2])
        return [
            self.q.new_empty(shapes[name], dtype=getattr(torch, dtype))
            for name, dtype in self.spec.output_types(self.form.q).items()
        ]

    def error(self, out: Tensor, gain: float) -> float:
        """The worst sampled row's error as a multiple of its limit; infinite after any NaN."""
        values = out.float()
        if not values.isfinite().all():
            return math.inf
        dtype = out.dtype if gain == 1 else values.dtype
        errors = (own.errors((values[:, rows] / gain).to(dtype)) for rows, own in self._checks)
        return max((float(own.max()) for own in errors), default=0.0)

    def accuracy(self, out: Tensor) -> tuple[float, float] | None:
        """Relative L2 errors of the sampled rows, against the stored and the 16-bit inputs."""
        if self._original is None:
            return None
        [(rows, expected)] = self._checks
        values = out[:, rows].double()
        stored, original = (
            float((values - wanted).norm() / wanted.norm())
            for wanted in (expected.out, self._original)
        )
        return stored, original

    def _block_mask(self) -> dict[str, Tensor]:
        """Gives the plugin its packed form, and returns the plain one."""
        w, device = self.workload, self._generator.device
        shape = (1, 1, w.q_len // MASK_BLOCK, w.kv_len // MASK_BLOCK)
        shown = torch.rand(shape, generator=self._generator, device=device) < w.blocks

        def spread(rows: int, columns: int) -> Tensor:
            return shown.repeat_interleave(rows, 2).repeat_interleave(columns, 3)

        self.extras["mask_bits"] = -spread(MASK_BLOCK, MASK_BLOCK // MASK_WORD_BITS).int()
        self.extras["mask_tiles"] = 2 * spread(*[MASK_BLOCK // MASK_TILE] * 2).int()
        return {"mask": spread(MASK_BLOCK, MASK_BLOCK)}

    def _calibrate(
        self, parts: Mapping[str, Tensor], out: Tensor, prob_scale: float
    ) -> dict[str, Tensor]:
        """INT8, with steps that just hold each tensor and the output."""
        steps = {
            name: float(x.abs().max()) / quantised.LARGEST_INT8
            for name, x in {**parts, "out": out}.items()
        }
        self.spec = dataclasses.replace(
            self.spec,
            scale=self.spec.scale * steps["q"] * steps["k"],
            prob_scale=prob_scale,
            out_scale=steps["v"] / steps["out"],
        )
        self._original = out / steps["out"]
        return {name: (x.float() / steps[name]).round().to(torch.int8) for name, x in parts.items()}

    def _lay_out(self, stored: dict[str, Tensor]) -> None:
        """Makes the copies of K and V that the calls rotate over, and the plugin's inputs."""
        w = self.workload
        self.q = stored.pop("q")
        if w.latent:
            stored = {name: x for name, x in stored.items() if not name.startswith("v")}
        paginate = self._paginator() if w.page_size else None
        self.caches: list[tuple[Tensor, Tensor]] = []
        self._own: dict[int, dict[str, Tensor]] = {}  # by the address of the peers' K
        for index in range(self._copies(stored["k"], stored)):
            copy = {name: x.clone() if index else x for name, x in stored.items()}
            k = copy["k"]
            self.caches.append((k, copy.get("v", k[..., : w.value_size])))
            cache = paginate(copy) if paginate else copy
            self._own[k.data_ptr()] = {"q": self.q, **cache, **self.extras}
        self.spec = dataclasses.replace(self.spec, inputs=tuple(self.tensors(*self.caches[0])))

    def _paginator(self) -> Callable[[dict[str, Tensor]], dict[str, Tensor]]:
        """Copies a cache into shuffled pages. As in serving, the lengths are on the device."""
        w = self.workload
        if self.form.has_blocks:
            raise UnsupportedError("block scales take no pages")
        width = -(-w.kv_len // w.page_size)
        order = torch.randperm(w.batch * width, generator=self._generator, device=self.q.device)
        table = order.argsort().view(w.batch, width).int()
        self.extras.setdefault("kv_lengths", torch.full_like(table[:, 0], w.kv_len).contiguous())

        def pool(cache: Tensor) -> Tensor:
            spare = (0, 0, 0, 0, 0, -w.kv_len % w.page_size)
            whole = torch.nn.functional.pad(cache.view(torch.uint8), spare)
            return whole.view(-1, w.page_size, *whole.shape[2:])[order].view(cache.dtype)

        return lambda cache: {name: pool(x) for name, x in cache.items()} | {"page_table": table}

    def _copies(self, k: Tensor, cache: Mapping[str, Tensor]) -> int:
        """A cache may be far larger than what a call reads, and a GPU too small for many."""
        memory = torch.cuda.get_device_properties(k.device).total_memory if k.is_cuda else 2**34
        most = memory // _CACHE_SHARE // max(sum(tensor.nbytes for tensor in cache.values()), 1)
        wanted = self.workload.copies(0.5 if self.form.kv == FP4 else k.element_size())
        return max(min(wanted, most), 1)

    def _sample(self, queries: int) -> Tensor:
        rows = torch.linspace(0, queries - 1, min(queries, _SAMPLED_ROWS), dtype=torch.float64)
        return rows.round().long().to(self._generator.device)

    def _normal(self, dtype: str, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self._generator.device)
        return values.to(getattr(torch, dtype))
