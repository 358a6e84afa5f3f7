"""Exports the graphs that `trt-fmha bench --models` times, in FP16 and without their weights.

    python models/export_bench_graphs.py trt_fmha_plugin/bench/graphs [NAME ...]

Every parameter becomes a range of one of two external files, which the benchmark fills with random
numbers. This needs no network.
"""

from __future__ import annotations

import argparse
import functools
import lzma
import random
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
import transformers
from exporting import Example, Forward, export, first_output, tokens, with_past
from torch import Tensor, nn
from transformers.initialization import no_init_weights
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from trt_fmha_plugin.bench.models import GAINS, SUFFIX, WEIGHTS
from trt_fmha_plugin.graph.external_data import byte_size, is_external

Recipe = tuple[Any, Mapping[str, Example], Sequence[str], Forward]


class VideoLayer(nn.Module):
    """A diffusion transformer's layer, with the sizes of Wan 2.1's 1.3B model."""

    def __init__(self, width: int = 1536, heads: int = 12, inner: int = 8960) -> None:
        super().__init__()
        self.heads = heads
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.first(x)
        q, k, v = (
            part(y).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.q, self.k, self.v)
        )
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.second(x)), approximate="tanh"))


def _text_encoder(**sizes: int) -> Recipe:
    model = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
    inputs = {name: tokens() for name in ("input_ids", "attention_mask", "token_type_ids")}
    return model, inputs, ["last_hidden_state"], first_output


def _vit() -> Recipe:
    model = transformers.ViTModel(transformers.ViTConfig(), add_pooling_layer=False)
    inputs = {"pixel_values": (torch.zeros(2, 3, 224, 224), {0: "batch"})}
    return model, inputs, ["last_hidden_state"], first_output


def _whisper() -> Recipe:
    config = transformers.WhisperConfig(
        d_model=1280,
        encoder_layers=32,
        encoder_attention_heads=20,
        encoder_ffn_dim=5120,
        num_mel_bins=128,
    )
    model = WhisperEncoder(config)
    inputs = {"input_features": (torch.zeros(2, 128, 3000), {0: "batch"})}
    return model, inputs, ["last_hidden_state"], first_output


def _video() -> Recipe:
    model = nn.Sequential(*(VideoLayer() for _ in range(4)))
    inputs = {"latents": (torch.zeros(2, 9, 1536), {0: "batch", 1: "sequence"})}
    return model, inputs, ["output"], lambda model, latents: [model(latents)]


def _llama(**sizes: int) -> Recipe:
    config = transformers.LlamaConfig(tie_word_embeddings=True, head_dim=64, **sizes)
    cache = (2, config.num_key_value_heads, 5, 64)
    return transformers.LlamaForCausalLM(config), *with_past(
        [(cache, cache)] * config.num_hidden_layers
    )


RECIPES: dict[str, Callable[[], Recipe]] = {
    "bert_base": _text_encoder,
    "minilm": functools.partial(
        _text_encoder, hidden_size=384, num_hidden_layers=6, intermediate_size=1536
    ),
    "vit_base": _vit,
    "whisper_large": _whisper,
    "video": _video,
    "smollm2_135m": functools.partial(
        _llama,
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
    ),
    "llama_1b": functools.partial(
        _llama,
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
    ),
}


def export_graph(name: str) -> onnx.ModelProto:
    """The model as PyTorch's default exporter writes it, but for its parameters' values."""
    with no_init_weights():
        model, inputs, outputs, forward = RECIPES[name]()
    for parameter in model.parameters():
        # The exporter drops a bias of zeros, and merges equal small tensors.
        parameter.data = torch.zeros_like(parameter, dtype=torch.float16)
        parameter.data.view(-1)[:4096].normal_()
    halves = {
        n: (x.half() if x.is_floating_point() else x, axes) for n, (x, axes) in inputs.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        export(model, path, halves, outputs, forward)
        graph = onnx.load(path, load_external_data=False)
        gains = {
            node.input[side]
            for node in graph.graph.node
            if node.op_type in ("LayerNormalization", "Mul")
            for side in (0, 1)
        }
        draw = random.Random(0)
        for tensor in filter(is_external, graph.graph.initializer):
            if tensor.data_type != onnx.TensorProto.FLOAT16:
                onnx.external_data_helper.load_external_data_for_tensor(tensor, scratch)
                continue
            del tensor.external_data[:]
            location = GAINS if tensor.name in gains else WEIGHTS
            place = {"location": location, "offset": 64 * draw.randrange(4096)}
            for key, value in (place | {"length": byte_size(tensor)}).items():
                tensor.external_data.add(key=key, value=str(value))
    del graph.graph.metadata_props[:]
    for part in (graph.graph.input, graph.graph.output, graph.graph.value_info):
        for value in part:
            del value.metadata_props[:]
    return graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(RECIPES)}")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    for name in arguments.names or RECIPES:
        path = arguments.folder / f"{name}{SUFFIX}"
        path.write_bytes(lzma.compress(export_graph(name).SerializeToString()))
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
