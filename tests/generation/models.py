"""Tiny exports with a language-model head, and their greedy tokens without a cache."""

import functools

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests import corpus
from trt_fmha_plugin import rewrite
from trt_fmha_plugin.graph.signature import Sizes, choose_shapes, model_inputs
from trt_fmha_plugin.runtime.model_cpu import CpuSession

LLAMA, GPT2 = NAMES = ("llama_past_ts17_sdpa_hf4", "gpt2_past_dy18_sdpa")
VOCABULARY, PAGE_SIZE = 40, 8
PROMPTS = [np.random.default_rng(n).integers(0, VOCABULARY, n).tolist() for n in (21, 1, 8, 5, 37)]


@functools.cache
def original(name):
    model = corpus.model(name)
    hidden = model.graph.output[0]
    width = hidden.type.tensor_type.shape.dim[-1]
    head = np.random.default_rng(0).standard_normal((width.dim_value, VOCABULARY), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(head, "head"))
    model.graph.node.append(helper.make_node("MatMul", [hidden.name, "head"], ["logits"]))
    hidden.name, width.dim_value = "logits", VOCABULARY
    return model


@functools.cache
def paged(name):
    return rewrite(original(name), cache="paged", page_size=PAGE_SIZE, strict=True).model


def copy_of(model):
    return onnx.load_from_string(model.SerializeToString())


@functools.cache
def greedy(name, count):
    """For each of PROMPTS. Every token comes from a run of the original on the whole text."""
    session, inputs = CpuSession(original(name)), model_inputs(original(name))
    texts = [list(prompt) for prompt in PROMPTS]
    for text in texts * count:
        shapes = choose_shapes(inputs, Sizes(batch=1, length=len(text)))
        feed = {entry.name: np.ones(shapes[entry.name], entry.dtype) for entry in inputs}
        feed |= {"input_ids": np.array([text]), "position_ids": np.arange(len(text))[None]}
        text.append(int(session.run(feed)["logits"][0, -1].argmax()))
    return [text[-count:] for text in texts]


def tokens_of(requests):
    return [request.tokens for request in requests]
