"""One step of DeepSeek-style MLA decoding in FP8, as three nodes: GEMM, attention, GEMM.

    python models/mla_decode.py                    # eagerly: on the GPU if there is one
    python models/mla_decode.py --onnx mla.onnx    # exports the step, and runs that file

The cache holds one latent vector for each token, from which every head's key and value could be
projected. Instead, the first GEMM takes each head's query into the latent space, and the second
takes each head's result out of it. The heads are the batch of both, and stay in the middle axis,
so nothing is transposed, joined or cast between the nodes.

The weights and the cache are random. The result is compared with plain FP32 attention on the
projected keys and values. This needs `torch`, and for --onnx `transformers` and `onnxscript`.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes
import torch
from torch import Tensor

import trt_fmha_plugin.torch as fmha
from trt_fmha_plugin import FmhaError

LATENT, ROTARY, HEAD = 512, 64, 128
BLOCK, PAGE_SIZE = 128, 64
FP8, FP8_MAX = torch.float8_e4m3fn, 448
# The FP8 step of the cache, and of the latent queries and results. It leaves room up to 14.
STEP = 2**-5
# Of the output's norm. Rounding to FP8 costs 2.7% at each of the latent query, the attention
# weights and the latent result, which adds up to about 5%.
LIMIT = 0.08

Inputs = dict[str, Tensor]


def quantise(x: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """FP8 values, and a scale for each block of `rows` x 128."""
    peaks = torch.nn.functional.max_pool2d(x.abs(), (rows, BLOCK), ceil_mode=True)
    scales = (peaks / FP8_MAX).clamp(min=1e-12)
    return (x / spread(scales, rows, x)).to(FP8), scales


def spread(scales: Tensor, rows: int, like: Tensor) -> Tensor:
    """Each value's block scale."""
    every = scales.repeat_interleave(rows, 1).repeat_interleave(BLOCK, 2)
    return every[:, : like.shape[1], : like.shape[2]]


class Mla(torch.nn.Module):
    """`to_key` and `to_value` are the heads' projections of a latent vector, [heads, 128, 512]."""

    def __init__(self, to_key: Tensor, to_value: Tensor) -> None:
        super().__init__()
        # The identity carries the query's rotary part through, which saves a Concat.
        absorb = torch.stack([torch.block_diag(head.T, torch.eye(ROTARY)) for head in to_key])
        self.absorb, self.absorb_scales = map(torch.nn.Buffer, quantise(absorb, BLOCK))
        self.emit, self.emit_scales = map(torch.nn.Buffer, quantise(to_value, BLOCK))

    def forward(self, q: Tensor, q_scales: Tensor, cache: Tensor, **places: Tensor) -> list[Tensor]:
        """Takes [requests, heads, 128 + 64] in FP8, and returns [requests, heads, 128] in FP16.

        `places` are the attention's `page_table`, `kv_lengths` and `q_offsets`.
        """
        latent_q = fmha.batched_gemm(
            q,
            self.absorb,
            a_layout="mbk",
            a_block_scales=q_scales,
            b_block_scales=self.absorb_scales,
            out_type="e4m3",
            out_scale=1 / STEP,
        )
        latent_out = fmha.attention(
            latent_q,
            cache,
            v_head_size=LATENT,
            scale=(HEAD + ROTARY) ** -0.5,
            page_table=places["page_table"],
            kv_lengths=places["kv_lengths"],
            q_offsets=places["q_offsets"],
            q_scale=STEP,
            k_scale=STEP,
            v_scale=STEP,
            out_scale=1 / STEP,
        )
        out = fmha.batched_gemm(
            latent_out,
            self.emit,
            a_layout="mbk",
            a_scale=STEP,
            b_block_scales=self.emit_scales,
            out_type="float16",
        )
        return [out]

    def unabsorbed(self, q: Tensor, q_scales: Tensor, cache: Tensor, **places: Tensor) -> Tensor:
        """The same from the stored values, in FP32 and with every key and value projected."""
        absorb = self.absorb.float() * spread(self.absorb_scales, BLOCK, self.absorb)
        to_value = self.emit.float() * spread(self.emit_scales, BLOCK, self.emit)
        queries, pool = q.float() * spread(q_scales, 1, q), cache.float() * STEP
        results = []
        for query, pages, length in zip(
            queries, places["page_table"], places["kv_lengths"], strict=True
        ):
            tokens = pool[pages].flatten(0, 2)[:length]
            latent, rotary = tokens.split([LATENT, ROTARY], -1)
            keys = torch.cat(
                [latent @ absorb[:, :LATENT, :HEAD], rotary.expand(len(query), -1, -1)], -1
            )
            attend = torch.nn.functional.scaled_dot_product_attention
            results.append(attend(query[:, None], keys, latent @ to_value.mT)[:, 0])
        return torch.stack(results)


def random_step(heads: int, lengths: Sequence[int], device: str) -> tuple[Mla, Inputs]:
    """A layer, and requests with this many tokens each in shuffled pages."""
    torch.manual_seed(0)
    layer = Mla(*torch.randn(2, heads, HEAD, LATENT) / math.sqrt(LATENT))
    requests, width = len(lengths), math.ceil(max(lengths) / PAGE_SIZE)
    q, q_scales = quantise(torch.randn(requests, heads, HEAD + ROTARY), 1)
    inputs = {
        "q": q,
        "q_scales": q_scales,
        "cache": (torch.randn(requests * width, PAGE_SIZE, 1, LATENT + ROTARY) / STEP).to(FP8),
        "page_table": torch.randperm(requests * width).view(requests, width).int(),
        "kv_lengths": torch.tensor(lengths, dtype=torch.int32),
        "q_offsets": torch.arange(requests + 1, dtype=torch.int32),
    }
    return layer.to(device), {name: tensor.to(device) for name, tensor in inputs.items()}


def run_exported(layer: Mla, inputs: Inputs, path: Path, backend: str = "auto") -> Tensor:
    """Writes the step as ONNX, and runs that file on the best back end there is."""
    from exporting import export

    from trt_fmha_plugin.graph.onnx_io import load_model
    from trt_fmha_plugin.runtime.backends import open_runner

    axes = {"cache": {0: "pages"}, "page_table": {0: "requests", 1: "width"}}
    axes["q_offsets"] = {0: "requests + 1"}
    examples = {name: (t, axes.get(name, {0: "requests"})) for name, t in inputs.items()}
    export(layer, path, examples, ["out"], Mla.forward, opset=19)
    runner = open_runner(load_model(path), path.parent, backend)
    print(f"Back end: {runner.backend}")
    feed = {
        name: t.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)
        if t.dtype == FP8
        else t.numpy()
        for name, t in inputs.items()
    }
    return torch.from_numpy(runner.run(feed)["out"])


def worst_error(layer: Mla, inputs: Inputs, out: Tensor) -> float:
    """The largest relative error of any request."""
    wanted = layer.unabsorbed(**inputs).flatten(1)
    errors = (out.flatten(1) - wanted).norm(dim=1) / wanted.norm(dim=1)
    return float(errors.nan_to_num(math.inf).max())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--heads", type=int, default=128)
    parser.add_argument("--onnx", type=Path, help="export the step to this file, and run that")
    arguments = parser.parse_args()
    if arguments.heads < 1:
        parser.error("--heads must be 1 or more")

    device = "cuda" if torch.cuda.is_available() and not arguments.onnx else "cpu"
    layer, inputs = random_step(arguments.heads, [1000, 3, 250, 64], device)
    try:
        out = run_exported(layer, inputs, arguments.onnx) if arguments.onnx else layer(**inputs)[0]
    except FmhaError as failure:
        print(f"error: {failure}", file=sys.stderr)
        return 2
    error = worst_error(layer, inputs, out)
    print(f"Worst error of a request on {device}: {error:.2e} (limit {LIMIT})")
    return int(error > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
