"""16-bit tensors round and overflow on the CPU, and a failure says whose fault that is."""

import functools

import numpy as np
import pytest
from onnx import TensorProto, helper

import trt_fmha_plugin
from tests import corpus
from tests.rewrite.building import BOOL, FLOAT, HALF, HEADS, INT64, LOWEST, SIZE, Graph
from trt_fmha_plugin import rewrite, verification
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.runtime.backends import Runner
from trt_fmha_plugin.runtime.conversion import convert_precision
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.half import to_float16

verify = functools.partial(trt_fmha_plugin.verify, backend="cpu")


@pytest.mark.parametrize("element_type", [HALF, TensorProto.BFLOAT16])
@pytest.mark.parametrize("in_body", [False, True])
def test_every_node_rounds(element_type, in_body):
    g = Graph(21, element_type)
    x = g.input("x", [3])
    inner = Graph(21, element_type) if in_body else g
    y = inner.Sub(inner.Abs(inner.Reshape(inner.Add(x, 4096.0), [3, 1])), 4096.0)
    y = inner.Div(inner.Mul(y, 1024.0), 1024.0)
    if in_body:
        other = Graph(21, element_type)
        y = g.If(np.array(True), then_branch=inner.graph(y), else_branch=other.graph(other.Neg(x)))
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    (result,) = CpuSession(g.model(y)).run({"x": np.array([1, 32, 128], dtype)}).values()
    expected = [0, 32, np.inf if element_type == HALF else 128]
    np.testing.assert_array_equal(result.ravel(), np.array(expected, dtype), strict=True)


@pytest.mark.parametrize("name", ["gemma2_dy18_eager", "gpt2_past_dy18_sdpa"])
def test_a_converted_model_passes_unless_its_block_is_wrong(name):
    half = to_float16(rewrite(corpus.path(name)).model)
    result = verify(corpus.path(name), half, inputs=corpus.feeds(name))
    assert result.passed, result.failure
    node = next(filter(protos.is_attention, half.graph.node))
    next(entry for entry in node.attribute if entry.name == "scale").f *= 1.1
    assert (
        "fusion is at fault" in verify(corpus.path(name), half, inputs=corpus.feeds(name)).failure
    )


def pair(tail):
    """A model in FP32, and its fused form in which `tail` computes in FP16."""

    def model(element_type):
        g = Graph()
        x = g.input("x", ["B", "S", HEADS * SIZE])
        future = g.Trilu(g.Expand(LOWEST, g.Gather(g.Shape(x), [1, 1])), 1)
        y = g.layer(x, lambda scores: g.Add(scores, future))
        g.dtype = element_type
        y, named = tail(g, g.MatMul(g.Cast(y, to=element_type), np.eye(HEADS * SIZE)))
        g.nodes.append(helper.make_node("Cast", [y], ["out"], to=FLOAT))
        return g.model(("out", FLOAT)), named

    half, named = model(HALF)
    return model(FLOAT)[0], rewrite(half).model, named


def silent(g, x):
    """The result stays finite."""
    square = g.Mul(*[g.Mul(x, 1000.0)] * 2)
    return g.Div(x, g.Sqrt(g.ReduceMean(square, axes=[2]))), square


def negative(g, x):
    low = g.Mul(g.Mul(g.Abs(x), 1000.0), -1000.0)
    return g.Neg(low), low


def beside_a_mask(g, x):
    fill = g.Cast(g.constant(np.float32(LOWEST)), to=g.dtype)
    return negative(g, g.Max(x, fill))


def in_a_loop(g, x):
    body = Graph(dtype=g.dtype)
    body.input("turn", [], INT64)
    going = body.Identity(body.input("going", [], BOOL))
    grown = body.Mul(body.input("carried", None), 100.0)
    return g.Loop(3, np.array(True), x, body=body.graph((going, BOOL), grown)), grown


@pytest.mark.parametrize("tail", [silent, negative, beside_a_mask, in_a_loop])
def test_the_first_tensor_that_overflows_is_named(tail):
    original, half, named = pair(tail)
    result = verify(original, half, shapes="x:2x9x32")
    assert result.comparisons[0].non_finite == named
    assert "conversion to 16 bits is at fault" in result.failure


def test_a_conversion_that_loses_the_digits_excuses_nothing():
    original, half, _ = pair(lambda g, x: (g.Sub(g.Add(x, 256.0), 256.0), None))
    result = verify(original, half, shapes="x:2x9x32")
    assert "right in FP32. The conversion" in result.failure


def test_values_too_large_for_a_block_are_the_fault_of_the_fusion():
    g = Graph()
    q, k, v = g.qkv()
    model = g.model(g.weigh(g.scores(q, k), v))
    feed = g.feed(B=1, S=9)
    feed["v"] *= 1e5
    failure = verify(model, rewrite(model).model, inputs=feed).failure
    assert "not finite" in failure and "fusion is at fault" in failure
    assert "rewrite --precision bf16" in failure
    assert verify(model, rewrite(model, precision="bf16").model, inputs=feed).passed


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_caches_may_become_16_bit_inputs_and_outputs(precision):
    path = corpus.path("gpt2_past_dy18_sdpa")
    fused = rewrite(path, precision=precision).model
    half = convert_precision(fused, None, precision, half_cache=True)
    for values in (half.graph.input, half.graph.output):
        assert values[-1].type.tensor_type.elem_type != FLOAT
    result = verify(path, half)
    assert result.passed, result.failure


def test_a_back_end_that_is_wrong_is_blamed(monkeypatch):
    g = Graph()
    q, k, v = g.qkv()
    model = g.model(y := g.weigh(g.scores(q, k), v))
    runner = Runner("host", lambda feed: {y: feed["v"]}, ())
    monkeypatch.setattr(verification, "open_runner", lambda *_: runner)
    assert (
        "a kernel is at fault"
        in verify(model, rewrite(model).model, inputs=g.feed(B=1, S=9)).failure
    )
