"""Shows `trt_fmha_plugin.torch` in a hand-written Llama step, and checks that step's logits.

To generate text with an export, use `trt-fmha rewrite --cache paged` and `trt-fmha generate`.

    python models/generate_paged.py                       # eagerly: on the GPU if there is one
    python models/generate_paged.py --onnx paged.onnx     # exports the step, and runs that file

One graph serves prefill and decoding: the new tokens of all requests are packed end to end. The
weights stay FP32, and attention and its cache are FP16. This needs `torch` and `transformers`.
"""

from __future__ import annotations

import argparse
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from exporting import export
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import trt_fmha_plugin.torch as fmha
from trt_fmha_plugin import FmhaError
from trt_fmha_plugin.graph.onnx_io import load_model
from trt_fmha_plugin.runtime.backends import open_runner

PROMPTS = (
    "Hi!",
    "Why is the sky blue? Answer in three sentences.",
    "Write a short story about a lighthouse keeper who finds a message in a bottle, and who has "
    "to decide before the next storm whether to row out and look for the person who wrote it.",
)
PAGE_SIZE = 16
# Of the logits' spread. FP16 rounds to 5e-4, and each layer adds its share.
LIMIT = 0.01

Inputs = dict[str, Tensor]
Step = Callable[[Inputs], Sequence[Tensor]]


def forward(model: Any, **inputs: Tensor) -> list[Tensor]:
    """A Llama model's step. Returns each request's next logits, and then the caches."""
    places = {name: inputs[name] for name in ("page_table", "q_offsets")}
    lengths = inputs["kv_lengths"]
    x = model.model.embed_tokens(inputs["input_ids"])
    cos, sin = (table[0] for table in model.model.rotary_emb(x, inputs["position_ids"][None]))
    caches: list[Tensor] = []
    for index, layer in enumerate(model.model.layers):
        block, normed = layer.self_attn, layer.input_layernorm(x)
        q, k, v = (
            projection(normed).unflatten(-1, (-1, block.head_dim))
            for projection in (block.q_proj, block.k_proj, block.v_proj)
        )
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        past = inputs[f"k_cache_{index}"], inputs[f"v_cache_{index}"]
        present = fmha.kv_append(*past, k.half(), v.half(), lengths, **places)
        out = fmha.attention(q.half(), *present, kv_lengths=lengths, causal=True, **places)
        x = x + block.o_proj(out.flatten(1).float())
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        caches += present
    return [model.lm_head(model.model.norm(x[inputs["q_offsets"][1:].long() - 1])), *caches]


def empty_cache(model: Any, requests: int, tokens: int) -> Inputs:
    """Pools whose pages are handed out in a shuffled order. Unused slots may hold anything."""
    config, width = model.config, math.ceil(tokens / PAGE_SIZE)
    shape = (requests * width, PAGE_SIZE, config.num_key_value_heads, config.head_dim)
    order = torch.randperm(requests * width, generator=torch.Generator().manual_seed(0))
    return {"page_table": order.view(requests, width).int().to(model.device)} | {
        f"{part}_cache_{index}": torch.full(shape, math.nan, dtype=torch.half, device=model.device)
        for index in range(config.num_hidden_layers)
        for part in "kv"
    }


def new_tokens(texts: Sequence[list[int]], counts: Sequence[int], device: Any) -> Inputs:
    """The inputs for the last `counts` tokens of each text."""
    spans = [range(len(text) - n, len(text)) for text, n in zip(texts, counts, strict=True)]
    values = {
        "input_ids": [text[i] for text, span in zip(texts, spans, strict=True) for i in span],
        "position_ids": [i for span in spans for i in span],
        "q_offsets": [0, *itertools.accumulate(counts)],
        "kv_lengths": [len(text) for text in texts],
    }
    return {name: torch.tensor(v, dtype=torch.int32, device=device) for name, v in values.items()}


def exported_step(model: Any, path: Path, backend: str = "auto") -> Step:
    """Writes the step as ONNX, and runs that file on the best back end there is."""
    cache = empty_cache(model, 3, 2 * PAGE_SIZE)
    axes = {"q_offsets": {0: "requests + 1"}, "kv_lengths": {0: "requests"}}
    axes |= {name: {0: "pages"} for name in cache} | {"page_table": {0: "requests", 1: "width"}}
    example = new_tokens([[1] * 5] * 3, [5] * 3, model.device) | cache
    outputs = ["logits", *(f"present_{name}" for name in list(cache)[1:])]
    inputs = {name: (t, axes.get(name, {0: "tokens"})) for name, t in example.items()}
    export(model, path, inputs, outputs, forward)
    runner = open_runner(load_model(path), path.parent, backend)
    print(f"Back end: {runner.backend}")

    def step(feed: Inputs) -> list[Tensor]:
        results = runner.run({name: tensor.numpy(force=True) for name, tensor in feed.items()})
        return [torch.from_numpy(results[name]).to(model.device) for name in outputs]

    return step


def generate(
    model: Any, prompts: Sequence[list[int]], steps: int, step: Step | None = None
) -> tuple[list[list[int]], float]:
    """Decodes greedily. Returns the new tokens, and the worst error of any step's logits."""
    model.requires_grad_(False)
    texts, counts = [list(prompt) for prompt in prompts], [len(prompt) for prompt in prompts]
    cache = empty_cache(model, len(prompts), max(counts) + steps)
    history = []
    for _ in range(steps):
        inputs = new_tokens(texts, counts, model.device) | cache
        logits, *pools = step(inputs) if step else forward(model, **inputs)
        cache.update(zip(list(cache)[1:], pools, strict=True))
        history.append(logits)
        for text, token in zip(texts, logits.argmax(-1).tolist(), strict=True):
            text.append(token)
        counts = [1] * len(texts)

    errors = []
    for text, logits in zip(texts, torch.stack(history, 1), strict=True):
        wanted = model(torch.tensor([text[:-1]], device=model.device)).logits[0, -steps:]
        errors.append((logits - wanted).std(-1) / wanted.std(-1))
    return [text[-steps:] for text in texts], float(torch.cat(errors).nan_to_num(math.inf).max())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--onnx", type=Path, help="export the step to this file, and run that")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be 1 or more")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32, attn_implementation="eager"
    )
    if model.config.model_type != "llama":
        parser.error(f"{arguments.model} is a {model.config.model_type} model: name a Llama one")
    model.to("cuda" if torch.cuda.is_available() and not arguments.onnx else "cpu")
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    try:
        step = exported_step(model, arguments.onnx) if arguments.onnx else None
        answers, error = generate(model, prompts, arguments.steps, step)
    except FmhaError as failure:
        print(f"error: {failure}", file=sys.stderr)
        return 2
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        print(f"> {prompt}\n{tokenizer.decode(answer).partition(tokenizer.eos_token)[0]}\n")
    print(f"Worst error of the logits on {model.device.type}: {error:.2e} (limit {LIMIT})")
    return int(error > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
