"""Partitioned runs, with the CPU standing in for the kernels behind the real host's checks."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import trt_fmha_plugin
from tests import corpus, problems
from tests.problems import BF16, FP8, constant, make_problem, model_of, value
from tests.rewrite.test_fp8 import cached, layer
from trt_fmha_plugin import InputError, UnavailableError
from trt_fmha_plugin.runtime import backends, cuda, host
from trt_fmha_plugin.runtime.model import PartitionedModel, build_layer
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.expand import expand_model


class CpuExecutor:
    def __init__(self):
        self.calls = []

    def __call__(self, node, arrays):
        self.calls.append((node.op_type, arrays[0].dtype))
        descs = build_layer(node, arrays).output_descs([array.shape for array in arrays])
        feed = dict(zip(node.input, arrays, strict=True))
        model = model_of(
            [node],
            [value(name, array.dtype) for name, array in feed.items()],
            [value(name, desc.dtype) for name, desc in zip(node.output, descs, strict=True)],
        )
        results = list(CpuSession(expand_model(model)).run(feed).values())
        assert [host.TensorDesc(x.dtype.name, x.shape) for x in results] == descs
        return results


def assert_same_as_expanded(model, feed, **tolerance):
    executor = CpuExecutor()
    results = PartitionedModel(model, executor=executor).run(feed)
    expected = CpuSession(expand_model(model)).run(feed)
    assert list(results) == list(expected)
    for name, array in expected.items():
        assert results[name].dtype == array.dtype
        np.testing.assert_allclose(results[name].astype("f"), array.astype("f"), **tolerance)
    return executor.calls


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    return make_problem(rng, BF16, extras={"mask": rng.integers(0, 2, (2, 1, 5, 7), np.int32)})


@pytest.mark.parametrize("wrap", [lambda model: model, *problems.WRAPPERS])
def test_bf16_and_packed_masks_reach_the_executor(problem, wrap):
    calls = assert_same_as_expanded(wrap(problem.model()), problem.feed())
    turns = 3 if wrap is problems.in_loop else 1
    assert calls == [("FmhaPackMask", np.int32), ("FmhaAttention", BF16)] * turns


def test_bf16_model_with_weights_into_the_plugin(problem):
    spec = make_problem(np.random.default_rng(0), extras={"sinks": None}).spec
    q, k, v = (problem.feed()[name].astype(BF16) for name in "qkv")
    stored = {"k": k, "v": v, "w": np.eye(16).astype(BF16), "sinks": np.ones(4, np.float32)}
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["q"]),
        problems.attention_node(spec, ["q", "k", "v", "sinks"], ["context"]),
        problems.attention_node(spec, ["q", "k", "v", "sinks"], ["unused"]),
        helper.make_node("MatMul", ["context", "w"], ["out"]),
    ]
    initializers = [numpy_helper.from_array(array, name) for name, array in stored.items()]
    outputs = [value(name, BF16) for name in ("out", "context")]
    model = model_of(nodes, [value("x", BF16)], outputs, initializers=initializers)
    assert assert_same_as_expanded(model, {"x": q}) == [("FmhaAttention", BF16)]


@pytest.mark.parametrize(("limit", "turns"), [(0, 0), (1, 1), (9, 2)])
def test_loop_carries_values_and_obeys_its_condition(limit, turns):
    problem = make_problem(np.random.default_rng(0))
    body = helper.make_graph(
        [
            problems.attention_node(problem.spec, ["state", "k", "v"], ["next"]),
            constant("one", np.array(1)),
            helper.make_node("Less", ["turn", "one"], ["again"]),
        ],
        "body",
        [value("turn", np.int64, []), value("go", bool, []), value("state", "e")],
        [value("again", bool, []), value("next", "e")],
    )
    nodes = [
        constant("limit", np.array(limit)),
        constant("yes", np.array(True)),
        helper.make_node("Loop", ["limit", "yes", "q"], ["out"], body=body),
    ]
    model = model_of(nodes, [value(name, "e") for name in "qkv"], [value("out", "e")])
    assert len(assert_same_as_expanded(model, problem.feed())) == turns


@pytest.mark.parametrize("form", ["standard", "custom"])
def test_fp8_tensors_cross_a_cut_both_ways(form):
    for (model, (feed, *_)), q_type in (
        (layer(form, "qkvpo"), FP8),
        (cached("joined in fp8", form), np.float16),
    ):
        fused = trt_fmha_plugin.rewrite(model).model
        assert assert_same_as_expanded(fused, feed) == [("FmhaAttention", q_type)]


def test_sequences_cross_a_cut(problem):
    model = problem.model()
    model.graph.node.insert(0, helper.make_node("SequenceConstruct", ["q", "q"], ["list"]))
    model.graph.node.append(helper.make_node("ConcatFromSequence", ["list"], ["both"], axis=0))
    model.graph.output.append(value("both", "f"))
    assert_same_as_expanded(model, problem.feed())


def test_scan_falls_back_to_the_cpu_and_says_so(monkeypatch):
    problem = make_problem(np.random.default_rng(0))
    node = problems.attention_node(problem.spec, ["slice", "k", "v"], ["result"])
    body = helper.make_graph([node], "body", [value("slice", "e")], [value("result", "e")])
    scan = helper.make_node("Scan", ["q"], ["out"], body=body, num_scan_inputs=1)
    model = model_of([scan], [value(name, "e") for name in "qkv"], [value("out", "e")])
    monkeypatch.setattr(cuda, "gpu_available", lambda: True)
    monkeypatch.setattr(backends.gpu, "require_kernels", lambda: None)
    with pytest.raises(UnavailableError, match="Scan"):
        backends.open_runner(model, None, "host")
    runner = backends.open_runner(model, None, engines=False)
    assert runner.backend == "cpu"
    assert "Scan" in runner.notes[0]


def test_a_refusal_names_the_node():
    problem = make_problem(np.random.default_rng(0), head_size=12)
    with pytest.raises(InputError, match=r"'attention'.*12"):
        PartitionedModel(problem.model(), executor=CpuExecutor()).run(problem.feed())


@pytest.mark.parametrize("name", corpus.names())
def test_corpus(name):
    report = trt_fmha_plugin.rewrite(corpus.path(name))
    # At a cut, an FP16 model rounds values that ONNX Runtime would have kept in FP32.
    is_half = corpus.manifest()[name]["dtype"] == "float16"
    calls = assert_same_as_expanded(report.model, corpus.feed(name, 1), atol=0.02 * is_half)
    attended = [op for op, _ in calls if op == "FmhaAttention"]
    assert len(attended) == sum(block.fused for block in report.blocks)
