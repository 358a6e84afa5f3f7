"""Whole models on the torch back end, on CPU tensors, against ONNX Runtime."""

import functools

import numpy as np
import onnx.parser
import pytest

torch = pytest.importorskip("torch")

from tests import corpus  # noqa: E402
from trt_fmha_plugin import InputError, UnavailableError, rewrite, verify  # noqa: E402
from trt_fmha_plugin.cli.demo import demo_model  # noqa: E402
from trt_fmha_plugin.graph import protos  # noqa: E402
from trt_fmha_plugin.runtime import backends  # noqa: E402
from trt_fmha_plugin.runtime.model_cpu import CpuSession  # noqa: E402
from trt_fmha_plugin.runtime.torch_backend.model import TorchModel  # noqa: E402
from trt_fmha_plugin.verification.rows import row_errors  # noqa: E402

STANDARD = [name for name in corpus.names() if "_ort" not in name]


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {text}')


def assert_close(results, expected, limit):
    assert results.keys() == expected.keys()
    for name, array in expected.items():
        assert (results[name].dtype, results[name].shape) == (array.dtype, array.shape)
        assert row_errors(results[name], array).max(initial=0) < limit, name


@pytest.fixture
def traced(monkeypatch):
    """The regions are traced, but no C++ is compiled for them. Collects their graphs."""
    graphs = []
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graphs.append(graph) or graph)
    return graphs


@pytest.mark.parametrize("name", STANDARD)
def test_an_export_matches_onnx_runtime(name, traced):
    model, reference = TorchModel(corpus.model(name), device="cpu"), CpuSession(corpus.model(name))
    limit = 5e-3 if "fp16" in name else 1e-4
    for feed in corpus.feeds(name):
        execution = model.load(feed)
        assert execution.note is None
        assert_close(execution.run(), reference.run(feed), limit)
    assert_close(model.prepare(feed, fused=True).run(), reference.run(feed), limit)


@pytest.mark.parametrize(
    "name",
    ["bert_dy18_sdpa", "gpt2_past_dy18_sdpa", "t5enc_ts17_eager_hf4", "bert_ts17_eager_hf4_ortmha"],
)
def test_verify_runs_a_fused_model_on_it(name):
    fused = rewrite(corpus.path(name)).model
    result = verify(corpus.path(name), fused, inputs=corpus.feeds(name), backend="torch")
    assert (result.backend, result.failure) == ("torch", None)


def test_new_values_replay_the_plan_and_new_shapes_make_another():
    name = "bert_ts14_eager_hf4"
    model, feed = TorchModel(corpus.model(name), device="cpu"), corpus.feed(name, 1)
    first = model.load(feed)
    other = {key: x[::-1, ::-1] for key, x in feed.items()}
    assert model.load(other) is first
    assert_close(first.run(), CpuSession(corpus.model(name)).run(other), 1e-4)
    assert model.load({key: x[:, :3] for key, x in feed.items()}) is not first


def test_a_full_gpu_is_not_blamed_on_a_node():
    def bind(*_):
        raise RuntimeError("CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'")

    name = "bare_causal_ts14"
    model = TorchModel(rewrite(corpus.path(name)).model, device="cpu", bind=bind)
    with pytest.raises(MemoryError):
        model.prepare(corpus.feed(name, 0))


def test_a_compiled_region_that_runs_out_of_memory_says_so(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=lambda *_, **__: fail)
    )
    model = TorchModel(parse("m (float[5] x) => (float[5] y) { y = Tanh(x) }"), device="cpu")
    with pytest.raises(MemoryError):
        model.prepare({"x": np.ones(5, "f")}, fused=True).run()


@pytest.mark.parametrize("rows", [1, 2])
def test_a_small_product_of_one_row_becomes_a_sum(traced, rows):
    model = parse("""m (float[1, n, 2] x) => (float[1, n, 3] y)
        <float[2, 3] w = {1, 2, 3, 4, 5, 6}, float[3] b = {10, 20, 30}> {
        product = MatMul(x, w)
        y = Add(product, b)
    }""")
    x = np.array([[[1, -2], [0, 1]]], "f")[:, :rows]
    result = TorchModel(model, device="cpu").prepare({"x": x}, fused=True).run()["y"]
    assert result.tolist() == [[[3, 12, 21], [14, 25, 36]][:rows]]
    assert ("aten.sum" in traced[0].code) == (rows == 1)


def test_a_product_of_an_odd_width_is_padded(traced):
    model = parse("""m (float[2, 2] x) => (float[2, 3] y) <float[2, 3] w = {1, 2, 3, 4, 5, 6}> {
        y = MatMul(x, w)
    }""")
    feed = {"x": np.array([[1, -2], [0, 1]], "f")}
    result = TorchModel(model, device="cpu").prepare(feed, fused=True).run()["y"]
    assert result.tolist() == [[-7, -8, -9], [4, 5, 6]]
    [product] = [node for node in traced[0].graph.nodes if "aten.mm" in str(node.target)]
    assert product.meta["val"].shape == (2, 8)


def test_shape_arithmetic_is_folded(traced):
    model = parse("""m (float[b, s] x) => (float[n] y) {
        shape = Shape(x)
        n = ReduceProd(shape)
        flat = Reshape(x, n)
        y = Relu(flat)
    }""")
    execution = TorchModel(model, device="cpu").prepare({"x": np.ones((2, 3), "f")}, fused=True)
    assert execution.run()["y"].shape == (6,)
    [graph] = traced
    calls = [node.target for node in graph.graph.nodes if node.op == "call_function"]
    assert [str(call) for call in calls] == ["aten.view.default", "aten.relu.default"]


@pytest.mark.parametrize("replayed", [False, True])
def test_an_index_out_of_range_is_named(replayed):
    name = "bert_dy18_sdpa"
    model, feed = TorchModel(corpus.model(name), device="cpu"), corpus.feed(name)
    if replayed:
        model.load(feed)
    with pytest.raises(InputError, match=r"Gather node .* index 123456"):
        model.load(feed | {"input_ids": np.full_like(feed["input_ids"], 123456)})


DATA_DEPENDENT = {
    "NonZero": "m (float[n] x) => (int64[1, k] y) { r = Relu(x)  y = NonZero(r) }",
    "If": """m (float[n] x) => (float[n] y) {
        sum = ReduceSum<keepdims = 0>(x)
        zero = Constant<value_float = 0.0>()
        up = Greater(sum, zero)
        y = If(up) <then_branch = a () => (float[n] r) { r = Abs(x) },
                    else_branch = b () => (float[n] r) { r = Exp(x) }>
    }""",
    "Loop": """m (float[n] x) => (float[k, n] y) {
        count = ArgMax<keepdims = 0>(x)
        last, y = Loop(count, , x) <body = b (int64 i, bool c, float[n] x) => (bool d, float[n] z, float[n] w) {
            d = Identity(c)
            z = Add(x, x)
            w = Neg(x)
        }>
    }""",  # noqa: E501
}


@pytest.mark.parametrize("operator", DATA_DEPENDENT)
def test_what_depends_on_values_runs_anew_and_says_so(operator):
    model = parse(DATA_DEPENDENT[operator])
    runner = backends.open_runner(model, None, "torch")
    for values in ([-1, 2, 3], [-9, 1, -2]):
        feed = {"x": np.array(values, "f")}
        assert_close(runner.run(feed), CpuSession(model).run(feed), 1e-6)
    assert f"without a CUDA graph, because a shape or a branch at {operator}" in runner.notes[-1]


def test_an_unknown_operator_is_named_and_auto_goes_on(monkeypatch):
    model = corpus.model("bert_ts17_eager_hf4_ortmha")
    with pytest.raises(UnavailableError, match=r"com\.microsoft\.EmbedLayerNormalization"):
        TorchModel(model, device="cpu")
    monkeypatch.setattr(backends, "torch_sees_gpu", lambda: True)
    monkeypatch.setattr(backends.gpu, "require_kernels", lambda: None)
    monkeypatch.setattr(backends.cuda, "gpu_available", lambda: True)
    runner = backends.open_runner(rewrite(model, skip=[0]).model, None, engines=False)
    assert runner.backend == "host"
    assert "torch was not used" in runner.notes[0] and "MultiHeadAttention" in runner.notes[0]
    fused = rewrite(demo_model()).model
    assert any(map(protos.is_attention, fused.graph.node))
    assert backends.open_runner(fused, None, engines=False).backend == "torch"


NEAREST = 'mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'
EXACT = {
    **{
        f"nearest by {scale:.2f}": (
            f"(float[1, 1, 45] x) => (float[1, 1, M] y) <float[3] s = {{1, 1, {scale}}}>"
            f'{{ y = Resize <{NEAREST}> (x, "", s) }}',
            np.arange(45, dtype="f")[None, None],
        )
        for scale in (0.2, 1 / 3, 0.4, 0.6, 1.2, 1.6)
    },
    "a real power of integers": (
        "(int64[1] x) => (int64[1] y) <float e = {2}> { y = Pow(x, e) }",
        np.array([4097]),
    ),
    "a norm of integers": (
        "(int32[2] x) => (int32[1] y) { y = ReduceL2(x) }",
        np.array([50_000, 60_000], "i"),
    ),
    "a sum of integers": (
        '(int32[1, 2] x) => (int32[1] y) { y = Einsum <equation = "ij->i"> (x) }',
        np.array([[1, 2]], "i"),
    ),
    "the largest step": (
        "(float[3] x) => (float[1] y) <int64[1] a = {0}, int64[1] far = {9223372036854775807}>"
        "{ y = Slice(x, a, far, a, far) }",
        np.arange(3, dtype="f"),
    ),
    "a counter with an axis": (
        "(int64[1] x) => (int64[3, 1] y) <int64[1] n = {3}, bool t = {1}> { y = Loop(n, t)"
        " <body = b (int64[1] i, bool c) => (bool d, int64[1] o) { d = Identity(c) o = Neg(i) }> }",
        np.array([0]),
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_an_edge_of_an_operator(name):
    text, x = EXACT[name]
    model = parse(f"m {text}")
    result = TorchModel(model, device="cpu").prepare({"x": x}).run()["y"]
    np.testing.assert_array_equal(result, CpuSession(model).run({"x": x})["y"], strict=True)
