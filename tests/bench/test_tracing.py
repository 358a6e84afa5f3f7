"""The calls that `bench --model` finds."""

import numpy as np
import pytest

import trt_fmha_plugin
from tests import corpus, problems
from trt_fmha_plugin.bench import report, tracing
from trt_fmha_plugin.cli.demo import LAYERS, demo_model
from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph.onnx_io import save_model


@pytest.fixture
def fused(tmp_path):
    def rewrite(source):
        trt_fmha_plugin.rewrite(source, tmp_path / "fused.onnx", strict=True)
        return tmp_path / "fused.onnx"

    return rewrite


def test_equal_layers_are_one_call(fused):
    [call], shapes = tracing.trace(fused(demo_model()), "*:3x50", None)
    w = call.workload
    assert set(shapes.values()) == {(3, 50)}
    assert (call.count, w.group, w.batch, w.q_len, w.kv_len) == (LAYERS, "context", 3, 50, 50)
    assert w.name == f"b3_s50x50_h{w.q_heads}_d{w.head_dim}_mask"
    assert call.extras["key_mask"].all()


def test_given_inputs_bring_their_padding(fused):
    name = "bert_dy18_sdpa"
    [call], _ = tracing.trace(fused(corpus.path(name)), None, corpus.feed_path(name, 1))
    np.testing.assert_array_equal(call.extras["key_mask"], corpus.feed(name, 1)["attention_mask"])


def test_a_step_of_generation_reads_cold(fused):
    path = fused(corpus.path("llama_past_ts17_sdpa_hf4"))
    [call], shapes = tracing.trace(path, "input_ids:2x1", None)
    w = call.workload
    assert w.cold and (w.batch, w.q_len, w.kv_len) == (2, 1, shapes["attention_mask"][1])


def test_self_and_cross_attention_are_two_calls(fused):
    calls, _ = tracing.trace(fused(corpus.path("whisperdec_ts17_eager_hf4")), "input_ids:1x9", None)
    assert [call.spec.causal for call in calls] == [True, False]
    assert (
        sum(call.count for call in calls)
        == corpus.manifest()["whisperdec_ts17_eager_hf4"]["attention_blocks"]
    )


@pytest.mark.parametrize("seed", range(30))
def test_sizes_are_read_through_any_layout(seed, tmp_path):
    problem, opset = problems.random_problem(seed)
    problem.extras.pop("bias", None)  # may be of a type that the plugin refuses
    inputs = tuple(name for name in problem.spec.inputs if name != "bias")
    problem.spec = problems.AttentionSpec(**vars(problem.spec) | {"inputs": inputs})
    save_model(problem.model(opset), tmp_path / "node.onnx")
    np.savez(tmp_path / "in.npz", **problem.feed())
    [call], _ = tracing.trace(tmp_path / "node.onnx", None, tmp_path / "in.npz")
    w = call.workload
    assert (w.batch, w.q_heads, w.q_len, w.head_dim) == problem.q.shape
    assert (w.batch, w.kv_heads, w.kv_len, w.value_size) == problem.v.shape


def test_a_model_that_was_not_rewritten_is_refused():
    with pytest.raises(InputError, match="give the result of rewrite"):
        tracing.trace(corpus.path("bert_dy18_sdpa"), None, None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--shapes x:1", "give --model too"),
        ("--model m.onnx --sweep 3", "use one of them"),
        ("--model m.onnx --shapes x:1 --inputs x.npz", "not both"),
        ("--model m.onnx --dtype int8", "its own types"),
        ("--model missing.onnx", "does not exist"),
    ],
)
def test_options_that_conflict(cli, arguments, cause):
    outcome = cli("bench", *arguments.split())
    assert outcome.status == 2
    assert cause in outcome.err


def test_the_total_counts_every_call():
    first = report.Result("a", "context", us=2.0, peers={"FA2": 5.0, "FA3": 4.0}, calls=12)
    second = report.Result("b", "context", us=6.0, peers={"FA2": 12.0})
    total = report.model_total([first, second])
    assert total == "12 + 1 calls: 30.0 us in all, the best peers 60.0 us (2.00x)"
    second.peers = {}
    assert report.model_total([first, second]) == "12 + 1 calls: 30.0 us in all"
    second.us = None
    assert "no total" in report.model_total([first, second])
