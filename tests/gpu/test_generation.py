"""Captured steps with the plugin give what the loop gives on the CPU."""

import dataclasses

import numpy as np
import pytest

from .device import torch  # noqa: F401 (skips this file without a GPU)

# isort: split
from tests.generation.models import NAMES, PROMPTS, original, paged
from trt_fmha_plugin import Generator, verify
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
