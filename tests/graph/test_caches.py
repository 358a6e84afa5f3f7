"""Pairs of past and present are found by what the graph does, and can become 16-bit."""

import numpy as np
import onnx.parser
import pytest
from onnx import helper

from tests import corpus
from tests.problems import check_model
from tests.rewrite.test_builds import group_query
from tests.transforms.halves import BF16, FP16, FP32, error, evaluate, small_model, types_of
from trt_fmha_plugin import expand, rewrite
from trt_fmha_plugin.graph.caches import find_caches
from trt_fmha_plugin.graph.dataflow import Dataflow
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.runtime.conversion import convert_precision
from trt_fmha_plugin.runtime.model_cpu import CpuSession

TENSOR = "float[1, 1, ?, 8]"
STEP = f"({TENSOR} x, {TENSOR} a, {TENSOR} b, bool flag) => ({TENSOR} out, {TENSOR} c, {TENSOR} d)"


def attend(k, v, out):
    return (
        f"t = Transpose<perm = [0, 1, 3, 2]>({k}) s = MatMul(y, t) p = Softmax(s) "
        f"{out} = MatMul(p, {v})"
    )


def branches(first, second):
    results = f"({TENSOR} o, {TENSOR} k, {TENSOR} v)"
    return (
        f"out, c, d = If(flag) <then_branch = one () => {results} {{ {first} }}, "
        f"else_branch = two () => {results} {{ {second} }}>"
    )


FIRST_STEP = "k = MatMul(y, w) v = Neg(y) " + attend("k", "v", "o")
EMPTY = "Constant<value = float[1, 1, 1, 8] {0, 0, 0, 0, 0, 0, 0, 0}>()"
SPELLINGS = {
    "concat": "c = Concat<axis = 2>(a, y) d = Concat<axis = 2>(b, y) " + attend("c", "d", "out"),
    "scatter": "at = Constant<value_ints = [1]>() c = TensorScatter(a, y, at) "
    "d = TensorScatter(b, y, at) " + attend("c", "d", "out"),
    "operator": "out, c, d = Attention(y, y, y, , a, b)",
    "merged": branches(
        "k = Concat<axis = 2>(a, y) v = Concat<axis = 2>(b, y) " + attend("k", "v", "o"), FIRST_STEP
    ),
    "merged cross attention": branches(
        f"k = {EMPTY} v = {EMPTY} " + attend("a", "b", "o"), FIRST_STEP
    ),
}


def pairs(model):
    return [(cache.past, cache.present) for cache in find_caches(Dataflow(model))]


def interface(model):
    return {x.name: x.type.tensor_type.elem_type for x in (*model.graph.input, *model.graph.output)}


def in_own_types(model, feed):
    types = interface(model)
    return {
        name: x.astype(helper.tensor_dtype_to_np_dtype(types[name])) for name, x in feed.items()
    }


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    model = small_model(SPELLINGS[name], STEP, 24)
    assert pairs(model) == [("a", "c"), ("b", "d")]
    half = convert_precision(model, None, "fp16", half_cache=True)
    check_model(half)
    assert [x for x, found in interface(half).items() if found == FP16] == list("abcd")
    assert FP32 not in types_of(half, "Concat") + types_of(half, "TensorScatter")
    a, b, x = np.random.default_rng(0).standard_normal((3, 1, 1, 4, 8), np.float32) / 4
    for flag in (True, False):
        feed = {"x": x[:, :, :2], "a": a, "b": b, "flag": np.array(flag)}
        assert error(evaluate(half, in_own_types(half, feed)), evaluate(model, feed)) < 0.005


def test_probabilities_that_are_outputs_are_no_presents():
    model = small_model(SPELLINGS["merged cross attention"], STEP)
    for attribute in model.graph.node[-1].attribute:
        attribute.g.output.append(helper.make_tensor_value_info("p", FP32, None))
    model.graph.node[-1].output.append("weights")
    model.graph.output.append(helper.make_tensor_value_info("weights", FP32, None))
    assert pairs(model) == [("a", "c"), ("b", "d")]


def test_a_concatenation_that_attention_does_not_read_is_no_cache():
    body = "c = Concat<axis = 2>(a, y) out = MatMul(c, w) d = Identity(b)"
    assert pairs(small_model(body, STEP)) == []


def one_step():
    """GroupQueryAttention, which adds one token to ten."""
    model, (feed, *_) = group_query()
    rng = np.random.default_rng(0)
    for name, array in feed.items():
        if array.ndim > 1:
            shape = (1, 2, 10, array.shape[3]) if "past" in name else (1, 1, array.shape[2])
            feed[name] = rng.standard_normal(shape, np.float32)
    return model, feed | {"last": np.array([10], np.int32)}


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("name", ["gpt2_past_dy18_sdpa", "llama_past_ts17_sdpa_hf4", "group query"])
def test_exports(name, fuse):
    model, feed = one_step() if " " in name else (corpus.model(name), corpus.feed(name))
    source = rewrite(model).model if fuse else model
    pasts = [value.name for value in model.graph.input if "past" in value.name]
    presents = [value.name for value in model.graph.output[1:]]
    assert pairs(source) == list(zip(pasts, presents, strict=True))
    half = convert_precision(source, None, "fp16", calibration=feed, half_cache=True)
    assert [x for x, found in interface(half).items() if found == FP16] == pasts + presents
    actual = CpuSession(expand(half)).run(in_own_types(half, feed))
    assert error(actual, CpuSession(model).run(feed)) < 0.01


@pytest.mark.parametrize(("half_cache", "expected"), [(False, FP16), (True, BF16)])
def test_the_plugin_nodes_of_a_cache_have_its_type(half_cache, expected):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 17, "trt.plugins" : 1]> step (float[1, n, 1, 8] x, '
        "float16[1, 16, 1, 8] a, float16[1, 16, 1, 8] b, int32[1] lengths) => (float[1, n, 1, 8] "
        "out, float16[1, 16, 1, 8] c, float16[1, 16, 1, 8] d) { h = Cast<to = 10>(x) "
        "c, d = trt.plugins.FmhaKvAppend(a, b, h, h, lengths) "
        "o = trt.plugins.FmhaAttention(h, c, d) out = Cast<to = 1>(o) }"
    )
    sizes = {"num_kv_heads": 1, "head_size": 8, "v_head_size": 8}
    specs = operators.KvAppendSpec(**sizes), operators.AttentionSpec(num_heads=1, scale=1, **sizes)
    for node, spec in zip(model.graph.node[1:], specs, strict=False):
        node.attribute.extend(helper.make_attribute(*x) for x in spec.to_attributes().items())
    assert pairs(model) == [("a", "c"), ("b", "d")]
    half = convert_precision(model, None, "bf16", half_cache=half_cache)
    assert {interface(half)[name] for name in "abcd"} == {expected}
    assert types_of(half, "FmhaKvAppend") == types_of(half, "FmhaAttention") == [expected]
    check_model(expand(half))
