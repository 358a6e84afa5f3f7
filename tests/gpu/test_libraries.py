"""SDPA's stand-in, transformers and diffusers on the kernels, against their own attention."""

import importlib

import pytest

from .device import torch

DECODERS = ["llama", "gemma2", "gpt_oss"]


def load(name, library="torch"):
    """These take seconds to import, so only the worker that runs a test does it."""
    pytest.importorskip(library)
    return importlib.import_module(f"tests.torch.{name}")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sdpa(dtype):
    cases = load("sdpa_cases")
    for name in cases.CASES:
        # The second call of each kind takes the remembered decision.
        for tokens_first in (False, False, True, True):
            cases.check(name, dtype, "cuda", tokens_first)


def test_transformers():
    tiny = load("tiny_transformers", "transformers")
    for name in (*DECODERS, "bert", "modernbert", "t5"):
        tiny.check_forward(name, "left", "cuda")
    for name in DECODERS:
        tiny.check_steps(name, "DynamicCache", "cuda")


@torch.no_grad()
def test_diffusers():
    tiny = load("tiny_diffusers", "diffusers")
    for make in tiny.MODELS:
        model, inputs, check = tiny.prepare(make, "cuda")
        check(model(**inputs)[0])
