"""Models rewritten to the quantised forms run through the plugin, and match their originals."""

import pytest

from tests import corpus

from .device import torch

# isort: split
import trt_fmha_plugin
from tests.rewrite.building import HALF
from tests.rewrite.test_fp8 import cached, layer

pytestmark = pytest.mark.skipif(torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper")

QUANTISED = {
    "fp8": lambda: layer("custom", "qkvp", HALF, size=64, factor=64**-0.25),
    "fp8 output": lambda: layer("standard", "qkvpo", size=24, packed=True),
    "fp8 cache": lambda: cached("joined in fp8", size=128),
}
EXPORTS = [
    "bert_dy18_sdpa",
    "gemma2_dy18_eager",
    "llama_past_ts17_sdpa_hf4",
    "t5enc_ts17_eager_hf4",
]


def assert_matches(original, report, feeds):
    assert all(block.form for block in report.blocks), report.blocks
    result = trt_fmha_plugin.verify(original, report.model, inputs=feeds, backend="host")
    assert result.passed, result.failure


@pytest.mark.parametrize("name", QUANTISED)
def test_model_with_q_dq_nodes(name):
    model, feeds = QUANTISED[name]()
    assert_matches(model, trt_fmha_plugin.rewrite(model), feeds)


@pytest.mark.parametrize("precision", ["fp8", "block8"])
@pytest.mark.parametrize("name", EXPORTS)
def test_export(name, precision):
    model, feeds = corpus.model(name), corpus.feeds(name)
    calibration = feeds if precision == "fp8" else None
    report = trt_fmha_plugin.rewrite(model, precision=precision, calibration=calibration)
    assert_matches(model, report, feeds)
