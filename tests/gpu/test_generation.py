"""Captured steps with the plugin give what the loop gives on the CPU."""

import copy
import dataclasses

import numpy as np
import pytest

from .device import torch  # noqa: F401 (skips this file without a GPU)

# isort: split
from tests.generation.models import NAMES, PROMPTS, original, paged
from trt_fmha_plugin import Generator, rewrite, verify
from trt_fmha_plugin.bench.models import load_graph
from trt_fmha_plugin.graph.signature import model_inputs
from trt_fmha_plugin.runtime.torch_backend.model import TorchModel
from trt_fmha_plugin.verification.rows import row_errors

NEW, OPTIONS = 12, {"pages": 16, "chunk_size": 35}
# Rounding noise moves these models' logits by up to 0.007.
LIMIT = 0.01


def cpu_steps(name):
    """Each step's inputs and logits. Tokens are not compared, as rounding decides a near tie."""
    generator, steps = Generator(paged(name), backend="cpu", **OPTIONS), []
    run = generator._steps.run

    def recorded(feed):
        steps.append((feed, run(feed)))
        return steps[-1][1]

    generator._steps = dataclasses.replace(generator._steps, run=recorded)
    generator.generate(PROMPTS, NEW)
    return steps


@pytest.mark.parametrize("name", NAMES)
def test_captured_steps_match_the_cpu_loop(name):
    generator = Generator(paged(name), backend="torch", **OPTIONS)
    steps = generator._steps.run
    for pool in steps.pools.values():
        pool.fill_(np.nan)
    for feed, expected in cpu_steps(name):
        assert row_errors(steps(feed)["logits"], expected["logits"]).max() < LIMIT
    captured = dict(steps.executions)
    assert all(len(request.tokens) == NEW for request in generator.generate(PROMPTS, NEW))
    assert steps.executions == captured
    assert not generator.notes
    for execution in captured.values():
        assert execution.is_captured
        results = execution.results()
        for past, present in generator._steps.paged.pools.items():
            assert results[present].data_ptr() == steps.pools[past].data_ptr()


@pytest.mark.parametrize("name", NAMES)
def test_mixed_steps_match_the_original(name):
    result = verify(original(name), paged(name), backend="torch")
    assert result.passed and not result.notes, result.failure


def worst_of_steps(source, folder, steps=64):
    """Generates for uneven prompts, and compares each step's logits with the original's."""
    prompts = [np.random.default_rng(n).integers(0, 30000, n).tolist() for n in (1, 70, 490)]
    rewrite(copy.deepcopy(source), folder / "paged.onnx", cache="paged", strict=True)
    generator, found = Generator(folder / "paged.onnx", backend="torch", chunk_size=1024), []
    run = generator._steps.run

    def recorded(feed):
        found.append(run(feed))
        return found[-1]

    generator._steps = dataclasses.replace(generator._steps, run=recorded)
    requests, worst = generator.generate(prompts, steps), 0
    assert len(found) == steps
    original = TorchModel(*source)
    for n, (prompt, request) in enumerate(zip(prompts, requests, strict=True)):
        text = np.array([prompt + request.tokens[:-1]])
        feed = {"input_ids": text, "attention_mask": np.ones_like(text)}
        feed["position_ids"] = np.arange(text.size)[None]
        feed = {
            x.name: feed.get(x.name, np.zeros((1, 3, 0, 64), x.dtype))
            for x in model_inputs(source.model)
        }
        expected = original.run_once(feed)["logits"][0, -steps:]
        worst = max(worst, row_errors(np.stack([x["logits"][n] for x in found]), expected).max())
    return worst


@pytest.mark.timeout(170)
def test_a_whole_model_keeps_its_logits_over_64_steps(tmp_path):
    assert worst_of_steps(load_graph("smollm2_135m", tmp_path), tmp_path) < LIMIT
