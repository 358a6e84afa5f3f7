"""Every corpus model, rewritten and run through the plugin, matches its original."""

import json

import numpy as np
import pytest

from tests import corpus

from .device import torch  # noqa: F401 (skips this file without a GPU)

# isort: split
import trt_fmha_plugin
from tests.rewrite.test_unpad import HEADS_THAT_WORK, POSITIONAL, TEXT, Encoder, causal
from tests.runtime.torch_backend.test_model import DATA_DEPENDENT, assert_close, parse
from tests.runtime.torch_backend.test_operators import NAMES, check_cases
from trt_fmha_plugin.runtime.backends import open_runner
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.runtime.torch_backend.model import TorchModel


@pytest.mark.parametrize("backend", ["host", "auto"])
@pytest.mark.parametrize("name", corpus.names())
def test_model(name, backend, tmp_path):
    fused, blocks = tmp_path / "fused.onnx", corpus.manifest()[name]["attention_blocks"]
    if backend == "host" and not blocks:
        pytest.skip("has no plugin node")
    report = trt_fmha_plugin.rewrite(corpus.path(name), fused)
    assert sum(block.fused for block in report.blocks) == blocks
    result = trt_fmha_plugin.verify(
        corpus.path(name), fused, inputs=corpus.feeds(name), backend=backend
    )
    expected = "host" if backend == "host" else "torch"
    assert result.backend in (expected, "tensorrt")
    assert not any("CUDA graph" in note for note in result.notes)
    assert result.passed, result.failure


@pytest.mark.parametrize("form", ["unpad", "unpad_in_graph"])
@pytest.mark.parametrize("name", TEXT)
def test_unpadded_model(name, form):
    fused = trt_fmha_plugin.rewrite(corpus.path(name), strict=True, **{form: True}).model
    result = trt_fmha_plugin.verify(corpus.path(name), fused, inputs=corpus.feeds(name))
    assert result.backend != "cpu"
    assert result.passed, result.failure


@pytest.mark.parametrize("right_padded", [False, True])
@pytest.mark.parametrize("scores", [*POSITIONAL, "causal"])
@pytest.mark.parametrize("head", ["none", "cls", "token by count"])
def test_unpadded_model_with_a_head(head, scores, right_padded):
    g = Encoder()
    x = g.block(g.block(g.x), POSITIONAL.get(scores, causal))
    model = g.model(HEADS_THAT_WORK[head](g, x))
    fused = trt_fmha_plugin.rewrite(model, strict=True, unpad=True, right_padded=right_padded).model
    result = trt_fmha_plugin.verify(model, fused, right_padded=right_padded, backend="torch")
    assert result.passed, result.failure


@pytest.mark.parametrize("name", NAMES)
def test_onnx_cases_of_an_operator(name):
    check_cases(name, "cuda")


def test_one_graph_replays_other_values():
    name = "bert_dy18_sdpa"
    model, feed = TorchModel(trt_fmha_plugin.rewrite(corpus.path(name)).model), corpus.feed(name, 1)
    first = model.load(feed)
    other = {key: x[::-1, ::-1] for key, x in feed.items()}
    assert first.is_captured and model.load(other) is first
    assert_close(first.run(), CpuSession(corpus.model(name)).run(other), 5e-3)
    with pytest.raises(trt_fmha_plugin.InputError, match="index"):
        model.load(feed | {"input_ids": feed["input_ids"] + 10**6})


@pytest.mark.parametrize("operator", DATA_DEPENDENT)
def test_a_model_that_reads_values_back(operator):
    model, feed = parse(DATA_DEPENDENT[operator]), {"x": np.array([-1, 2, 3], "f")}
    runner = open_runner(model, None, "torch")
    assert_close(runner.run(feed), CpuSession(model).run(feed), 1e-6)
    assert "without a CUDA graph" in runner.notes[-1]


@pytest.mark.timeout(170)
@pytest.mark.parametrize(
    "name",
    ["bert_dy18_sdpa", "gemma2_dy18_eager", "llama_past_ts17_sdpa_hf4", "t5enc_ts17_eager_hf4"],
)
def test_compare(name, cli, tmp_path, caplog):
    caplog.set_level("DEBUG", "trt_fmha_plugin.bench.baseline")
    fused, report = tmp_path / "fused.onnx", tmp_path / "report.json"
    trt_fmha_plugin.rewrite(corpus.path(name), fused)
    options = ("--inputs", corpus.feed_path(name, 1), "--precision", "fp16", "--json", report)
    outcome = cli("compare", corpus.path(name), fused, "--backend", "torch", *options)
    assert outcome.status == 0, outcome.err
    assert "not TensorRT's" in outcome.out
    figures = json.loads(report.read_text())
    assert figures["peers"] and "this plugin" not in figures["peers"]
    assert 0 < figures["fused_attention_share"] < 1 and figures["original_error"] < 0.02
