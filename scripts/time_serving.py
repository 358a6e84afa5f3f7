"""Times what serving asks of the kernels, on a GPU: python -m scripts.time_serving

All have 32 heads of 128 on 8 key heads, in BF16. Times are microseconds a call in a CUDA graph,
and each call reads a cache of its own. Calls overlap unless TRT_FMHA_PDL is 0.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_fmha_plugin import attention
from trt_fmha_plugin.runtime.torch_backend import timing

_HEADS, _KV_HEADS, _SIZE, _PAGE = 32, 8, 128, 64
_CALLS, _ROUNDS = 8, 15


def _normal(*shape: int) -> Tensor:
    return torch.randn(*shape, _SIZE, dtype=torch.bfloat16)


def _paged(new: Sequence[int], lengths: Sequence[int]) -> Callable[[], Any]:
    width = max(lengths) // _PAGE
    pages = len(lengths) * width
    return functools.partial(
        attention,
        _normal(sum(new), _HEADS),
        *(_normal(pages, _PAGE, _KV_HEADS) for _ in "kv"),
        causal=True,
        q_offsets=torch.tensor([0, *itertools.accumulate(new)]).int(),
        kv_lengths=torch.tensor(lengths).int(),
        page_table=torch.randperm(pages).view(-1, width).int(),
    )


def _step(**masks: Tensor) -> Callable[[], Any]:
    cache = (_normal(8, 8192, _KV_HEADS) for _ in "kv")
    given = {name: mask.int().contiguous() for name, mask in masks.items()}
    return functools.partial(attention, _normal(8, 1, _HEADS), *cache, **given)


def _call_all(calls: Sequence[Callable[[], Any]]) -> None:
    for call in calls:
        call()


def main() -> None:
    torch.set_default_device("cuda")
    keys = torch.arange(8192).expand(8, -1)
    cases = {
        "a prefill of 2,048 tokens": lambda: _paged([2048], [2048]),
        "8 decodes over 32,768 keys": lambda: _paged([1] * 8, [32768] * 8),
        "both in one batch": lambda: _paged([2048, *[1] * 8], [2048, *[32768] * 8]),
        "8 decodes over 8,192 keys": _step,
        "with a key mask that shows all": lambda: _step(key_mask=keys >= 0),
        "with lengths of 512": lambda: _step(kv_lengths=torch.full([8], 512)),
        "with a key mask that shows the last 512": lambda: _step(key_mask=keys >= 8192 - 512),
        "with one that shows 32 of every 512": lambda: _step(key_mask=keys % 512 < 32),
    }
    graphs = [
        timing.capture(functools.partial(_call_all, [make() for _ in range(_CALLS)]))
        for make in cases.values()
    ]
    for name, time in zip(cases, timing.microseconds(graphs, _ROUNDS), strict=True):
        print(f"{time / _CALLS:8.1f}  {name}")


if __name__ == "__main__":
    main()
