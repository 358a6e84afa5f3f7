"""The libraries that specialise in decoding from pages: FlashInfer, its XQA kernel, and FlashMLA.

They read the peers' contiguous cache as pages in order, and their planning is not timed.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from trt_fmha_plugin.bench.inputs import Contender, UnsupportedError
from trt_fmha_plugin.bench.peers import Problem, import_peer, refuse

_PAGE_SIZE = 64  # their fastest, and FlashMLA's only one
_WORKSPACE_BYTES = 2**27


class _Pages:
    """A contiguous cache as pages of up to _PAGE_SIZE tokens, and at least `least`."""

    def __init__(self, inputs: Problem, least: int) -> None:
        w = inputs.workload
        self.size = math.gcd(w.kv_len, _PAGE_SIZE)
        if self.size < least:
            raise UnsupportedError(f"called only with a multiple of {least} keys")
        pages = torch.arange(w.batch * w.kv_len // self.size, dtype=torch.int32, device="cuda")
        self.table = pages.view(w.batch, -1)
        whole = pages.new_full((w.batch,), w.kv_len)
        self.lengths = whole if inputs.lengths is None else inputs.lengths

    def pool(self, cache: Tensor) -> Tensor:
        return cache.view(-1, self.size, *cache.shape[2:])


def _workspace() -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def _flashinfer(inputs: Problem) -> Contender:
    """Its paged prefill, which is also what its decoding on tensor cores runs."""
    refuse(inputs, "FP8", "bias", "MLA", "separate V size", "window ahead")
    flashinfer = import_peer("flashinfer", "flashinfer-python")
    w, pages = inputs.workload, _Pages(inputs, least=1)
    counts = -(-pages.lengths // pages.size)
    used = torch.arange(pages.table.shape[1], device="cuda") < counts[:, None]
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend="fa2")
    wrapper.plan(
        w.q_len * torch.arange(w.batch + 1, dtype=torch.int32, device="cuda"),
        torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(),
        pages.table[used],
        (pages.lengths - 1) % pages.size + 1,
        w.q_heads,
        w.kv_heads,
        w.head_dim,
        pages.size,
        causal=w.causal and w.q_len > 1,
        sm_scale=inputs.spec.scale,
        window_left=inputs.spec.window_left,
        logits_soft_cap=w.softcap,
        q_data_type=inputs.q.dtype,
    )

    def call(k: Tensor, v: Tensor) -> Tensor:
        cache = pages.pool(k), pages.pool(v)
        out: Tensor = wrapper.run(inputs.q.flatten(0, 1), cache, enable_pdl=False)
        return out.view_as(inputs.q)

    return Contender(call)


def _xqa(inputs: Problem) -> Contender:
    refuse(inputs, "FP8", "bias", "soft cap", "MLA", "separate V size", "window ahead")
    if inputs.workload.q_len > 1:
        raise UnsupportedError("called only with one query")
    decode = import_peer("flashinfer.decode", "flashinfer-python")
    pages, workspace = _Pages(inputs, least=16), _workspace()

    def call(k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = decode.xqa_batch_decode_with_kv_cache(
            inputs.q[:, 0],
            (pages.pool(k), pages.pool(v)),
            workspace,
            pages.table,
            pages.lengths,
            inputs.workload.kv_len,
            bmm1_scale=inputs.spec.scale,
            window_left=inputs.spec.window_left,
            enable_pdl=False,
        )
        return out[:, None]

    return Contender(call)


def _flash_mla(inputs: Problem) -> Contender:
    refuse(inputs, "FP8", "bias", "soft cap", "window")
    if not inputs.workload.latent:
        raise UnsupportedError("only for MLA")
    flash_mla = import_peer("flash_mla", "sgl-flash-mla")
    w, pages = inputs.workload, _Pages(inputs, least=_PAGE_SIZE)
    schedule, _ = flash_mla.get_mla_metadata()  # which the first call fills

    def call(k: Tensor, _: Tensor) -> Tensor:
        out: Tensor = flash_mla.flash_mla_with_kvcache(
            inputs.q,
            pages.pool(k),
            pages.table,
            pages.lengths,
            w.value_size,
            schedule,
            softmax_scale=inputs.spec.scale,
            causal=w.causal,
            use_legacy=True,
        )[0]
        return out

    return Contender(call)


DECODE_PEERS: dict[str, Callable[[Problem], Contender]] = {
    "FlashInfer": _flashinfer,
    "XQA": _xqa,
    "FlashMLA": _flash_mla,
}
