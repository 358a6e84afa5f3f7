"""Every corpus model, rewritten and run through the plugin, matches its original."""

import pytest

from tests import corpus

from .device import torch  # noqa: F401 (skips this file without a GPU)

# isort: split
import trt_fmha_plugin


@pytest.mark.parametrize(
    "name", [name for name, entry in corpus.manifest().items() if entry["attention_blocks"]]
)
def test_model(name, tmp_path):
    fused = tmp_path / "fused.onnx"
    report = trt_fmha_plugin.rewrite(corpus.path(name), fused)
    assert (
        sum(block.fused for block in report.blocks) == corpus.manifest()[name]["attention_blocks"]
    )
    result = trt_fmha_plugin.verify(
        corpus.path(name), fused, inputs=corpus.feeds(name), backend="host"
    )
    assert result.backend == "host"
    assert result.passed, result.failure
