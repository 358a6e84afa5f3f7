"""Times eager calls on the CPU, beside PyTorch's own: python -m scripts.time_eager

The problem is so small that the GPU keeps up. Times are microseconds a call.
"""

from __future__ import annotations

import statistics
import timeit

import torch

import trt_fmha_plugin
import trt_fmha_plugin.torch as ours

_CALLS, _ROUNDS = 200, 15


def main() -> None:
    q, k, v = torch.randn(3, 1, 128, 12, 64, dtype=torch.float16, device="cuda")
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]
    calls = {
        "PyTorch's SDPA": lambda: torch.nn.functional.scaled_dot_product_attention(*heads_first),
        "attention": lambda: trt_fmha_plugin.attention(q, k, v),
        "torch.attention": lambda: ours.attention(q, k, v),
        "torch.scaled_dot_product_attention": lambda: ours.scaled_dot_product_attention(
            *heads_first
        ),
    }
    for name, call in calls.items():
        times = timeit.repeat(call, torch.cuda.synchronize, repeat=_ROUNDS, number=_CALLS)
        print(f"{1e6 * statistics.median(times) / _CALLS:8.1f}  {name}")


if __name__ == "__main__":
    main()
