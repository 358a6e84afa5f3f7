"""ONNX Runtime's own operators become standard ones, which give what its kernels give."""

import numpy as np
import onnx
import pytest
from onnx import helper
from scipy import special

from trt_fmha_plugin import rewrite
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.runtime.model_cpu import CpuSession

from .building import BOOL, FLOAT, HALF, INT32, INT64, Graph
from .checks import fused_alike

MICROSOFT = {"domain": "com.microsoft"}
WIDTH = 24
TOKENS = ["B", "S", WIDTH]
each_type = pytest.mark.parametrize("dtype", [FLOAT, HALF])
each_opset = pytest.mark.parametrize("opset", [11, 14, 21])


def weights(g, count=1, shape=WIDTH):
    return [g.rng.standard_normal(shape) for _ in range(count)]


def integers(g, name, shape, stop, dtype=INT32):
    return g.input(name, shape, dtype, lambda shape: g.rng.integers(0, stop, shape))


def standard(model):
    report = rewrite(model)
    assert not report.warnings
    assert report.standardised
    assert [entry.domain for entry in report.model.opset_import] == [""]
    opset = protos.standard_opset(report.model)
    for node in protos.all_nodes(report.model):
        assert not node.domain
        assert protos.schema(node.op_type, opset), node.op_type
    return report.model


def assert_close(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    error = 4e-3 if expected.dtype == np.float16 else 1e-5
    np.testing.assert_allclose(actual, expected, rtol=error, atol=error * np.abs(expected).max())


def assert_as_the_kernel(g, *outputs):
    model = g.model(*outputs)
    ours, theirs = CpuSession(standard(model)), CpuSession(model, rounding=False)
    for feed in g.feeds():
        actual = ours.run(feed)
        for name, expected in theirs.run(feed).items():
            if g.dtype == HALF and expected.dtype == np.float32:
                actual[name], expected = actual[name].astype("e"), expected.astype("e")
            assert_close(actual[name], expected)


def assert_stays(g, *outputs, reason):
    model = g.model(*outputs)
    report = rewrite(model)
    assert report.model == model
    assert f"stays at node {g.nodes[-1].name}: " in report.warnings[0]
    assert reason in report.warnings[0]


@each_type
@each_opset
@pytest.mark.parametrize("skip", [TOKENS, [1, "S", WIDTH], ["S", WIDTH]])
@pytest.mark.parametrize("given", ["", "beta", "bias", "beta bias"])
def test_skip_layer_norm(dtype, opset, skip, given):
    g = Graph(opset, dtype)
    optional = [weights(g)[0] if name in given else "" for name in ("beta", "bias")]
    inputs = g.input("x", TOKENS), g.input("skip", skip), *weights(g), *optional
    options = {"epsilon": 0.3} if given else {}
    y, _, _, total = g.SkipLayerNormalization(*inputs, outputs=4, **options, **MICROSOFT)
    assert_as_the_kernel(g, y, total)


@each_type
@each_opset
@pytest.mark.parametrize("shape", [TOKENS, ["S", WIDTH]])
@pytest.mark.parametrize("count", [1, 2])
def test_skip_rms_norm(dtype, opset, shape, count):
    g = Graph(opset, dtype)
    inputs = g.input("x", shape), g.input("skip", shape), *weights(g, count)
    y, _, _, total = g.SkipSimplifiedLayerNormalization(
        *inputs, outputs=4, epsilon=0.2, **MICROSOFT
    )
    g.nodes[-1].output[1:3] = ["", ""]
    assert_as_the_kernel(g, y, total)


@each_opset
def test_statistics_of_a_skip_norm(opset):
    g = Graph(opset)
    inputs = g.input("x", TOKENS), g.input("skip", TOKENS), *weights(g)
    _, mean, inverse = g.SkipLayerNormalization(*inputs, outputs=3, epsilon=0.5, **MICROSOFT)
    feed = g.feeds()[0]
    found = CpuSession(standard(g.model(mean, inverse))).run(feed)
    total = feed["x"] + feed["skip"]
    assert_close(found[mean], total.mean(-1, keepdims=True))
    assert_close(found[inverse], (total.var(-1, keepdims=True) + 0.5) ** -0.5)


@each_type
@pytest.mark.parametrize("axis", [-1, -2, 2, 3])
@pytest.mark.parametrize(
    ("op", "opset", "count", "outputs"),
    [
        ("LayerNormalization", 11, 2, 3),
        ("LayerNormalization", 16, 1, 3),
        ("SimplifiedLayerNormalization", 14, 1, 2),
        ("SimplifiedLayerNormalization", 21, 1, 2),
    ],
)
def test_norms_in_the_default_domain(dtype, axis, op, opset, count, outputs):
    g, shape = Graph(opset, dtype), ["B", "S", 3, 8]
    inputs = g.input("x", shape), *weights(g, count, shape[axis:])
    y, *statistics = getattr(g, op)(*inputs, outputs=outputs, axis=axis, epsilon=0.1)
    assert_as_the_kernel(g, y, *((name, FLOAT) for name in statistics))


def test_the_standard_layer_norm_stays():
    g = Graph(17)
    model = g.model(g.LayerNormalization(g.input("x", TOKENS), *weights(g)))
    assert rewrite(model).model == model


@each_opset
@pytest.mark.parametrize("size", [3000, 1e-4, 0])
@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_squares_beyond_fp16_do_no_harm(opset, size, op):
    g = Graph(opset, HALF)
    x = g.input("x", TOKENS, make=lambda shape: size * g.rng.standard_normal(shape))
    assert_as_the_kernel(g, getattr(g, op)(x, x, *weights(g), **MICROSOFT))


@each_opset
@pytest.mark.parametrize("positions", [None, ["B", "S"], [1, "S"]])
@pytest.mark.parametrize("given", ["", "segments", "mask", "segments mask"])
def test_embeddings(opset, positions, given):
    g, shape = Graph(opset), ["B", "S"]
    segments = "segments" in given
    y, lengths, total = g.EmbedLayerNormalization(
        integers(g, "ids", shape, 20),
        integers(g, "segments", shape, 2) if segments else "",
        *weights(g, 2, (20, WIDTH)),
        weights(g, 1, (2, WIDTH))[0] if segments else "",
        *weights(g, 2),
        g.mask(dtype=INT32) if "mask" in given else "",
        integers(g, "positions", positions, 20) if positions else "",
        outputs=3,
        epsilon=0.1,
        **MICROSOFT,
    )
    assert_as_the_kernel(g, y, (lengths, INT32), total)


@each_type
@each_opset
@pytest.mark.parametrize(
    ("op", "count", "options"),
    [
        ("Gelu", 0, {}),
        ("BiasGelu", 1, {}),
        ("FastGelu", 0, {}),
        ("FastGelu", 1, {}),
        ("QuickGelu", 0, {}),
        ("QuickGelu", 0, {"alpha": 1.0}),
        ("QuickGelu", 0, {"alpha": -0.4}),
    ],
)
@pytest.mark.parametrize("size", [2, 60000])
def test_gelus(dtype, opset, op, count, options, size):
    g = Graph(opset, dtype)
    x = g.input("x", TOKENS, make=lambda shape: g.rng.uniform(-size, size, shape))
    assert_as_the_kernel(g, getattr(g, op)(x, *weights(g, count), **options, **MICROSOFT))


@each_type
@pytest.mark.parametrize(
    ("left", "right", "options"),
    [
        (TOKENS, [WIDTH, 5], {"alpha": -3.0}),
        (TOKENS, ["B", "T", WIDTH], {"transB": 1, "alpha": 0.3}),
        (["B", WIDTH, "S"], [5, WIDTH], {"transA": 1, "transB": 1}),
        (TOKENS, [WIDTH], {"alpha": 0.5}),
        (["S", "B", 3, 8], [8, "B", 3, "T"], {"transBatchA": 1, "transBatchB": 1}),
        ([8, "B", "S"], ["B", "T", 8], {"transBatchA": 1, "transA": 1, "transB": 1}),
    ],
)
def test_fused_product(dtype, left, right, options):
    g = Graph(14, dtype)
    operands = g.input("a", left), g.input("b", right)
    assert_as_the_kernel(g, g.FusedMatMul(*operands, **options, **MICROSOFT))


def test_a_product_that_only_its_factor_brings_into_fp16():
    g = Graph(14, HALF)
    x = g.input("x", TOKENS, make=lambda shape: 100 * g.rng.standard_normal(shape))
    assert_as_the_kernel(g, g.FusedMatMul(x, x, transB=1, alpha=1 / 64, **MICROSOFT))


@pytest.mark.parametrize(
    ("left", "right", "alpha"), [(300, 300, 1e-7), (3e-3, 3e-3, 1e5), (1e-4, 1e4, 1e-3)]
)
def test_a_factor_far_from_one_in_fp16(left, right, alpha):
    g = Graph(14, HALF)
    x = g.input("x", TOKENS, make=lambda shape: g.rng.uniform(-left, left, shape))
    weight = g.rng.uniform(-right, right, (WIDTH, 5))
    assert_as_the_kernel(g, g.FusedMatMul(x, weight, alpha=alpha, **MICROSOFT))


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(
    ("count", "options"),
    [
        (1, {"activation": "Tanh", "transB": 1}),
        (0, {"activation": "Relu", "alpha": 0.5}),
        (1, {"activation": "LeakyRelu", "activation_alpha": 0.3, "beta": 2.0}),
        (1, {"activation": "HardSigmoid", "activation_alpha": 0.1, "activation_beta": 0.4}),
        (1, {"activation": "Selu", "activation_alpha": 0.1, "activation_gamma": 3.0}),
    ],
)
def test_fused_gemm(opset, count, options):
    g = Graph(opset)
    inputs = g.input("x", ["B", WIDTH]), *weights(g, 1, (WIDTH, WIDTH)), *weights(g, count)
    assert_as_the_kernel(g, g.FusedGemm(*inputs, **options, **MICROSOFT))


@pytest.mark.parametrize("count", [0, 1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "Relu"},
        {"activation": "Clip", "activation_params": [-1.0, 2.0]},
        {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]},
    ],
)
def test_fused_convolution(count, options):
    g = Graph(14)
    optional = [*weights(g, 1, 6), g.input("z", ["B", 6, "S", 3])][:count]
    inputs = g.input("x", ["B", 4, "S", 5]), *weights(g, 1, (6, 2, 3, 3)), *optional
    window = {"group": 2, "pads": [1] * 4, "strides": [1, 2]}
    assert_as_the_kernel(g, g.FusedConv(*inputs, **window, **options, **MICROSOFT))


def assert_as_defined(g, output, define, *others):
    """For the operators that ONNX Runtime has only on a GPU. `define` gives their formula."""
    session = CpuSession(standard(g.model(output, *others)))
    for feed in g.feeds():
        expected = define(**{name: x.astype(np.float64) for name, x in feed.items()})
        found = session.run(feed)[output]
        assert_close(found, expected.astype(found.dtype))


@each_type
@each_opset
@pytest.mark.parametrize("activation", [0, 1])
@pytest.mark.parametrize("form", ["first", "last", ["B", 6], ["B", 1, 1, 6], ["B", "S", 5, 6]])
def test_group_norm(dtype, opset, activation, form):
    g, is_last = Graph(opset, dtype), form != "first"
    x = g.input("x", ["B", "S", 5, 6] if is_last else ["B", 6, "S", 5])
    inputs = x, g.input("gain", [6], FLOAT), g.input("shift", [6], FLOAT)
    options = {"groups": 2, "epsilon": 0.1, "activation": activation, **MICROSOFT}
    if isinstance(form, str):
        outputs = [g.GroupNorm(*inputs, channels_last=int(is_last), **options)]
    else:
        addends = g.input("skip", form), g.input("bias", [6])
        outputs = g.SkipGroupNorm(*inputs, *addends, outputs=2, **options)

    def define(x, gain, shift, skip=0, bias=0):
        x = x if is_last else np.moveaxis(x, 1, 3)
        x = x + bias + (skip[:, None, None] if np.ndim(skip) == 2 else skip)
        groups = x.reshape(len(x), -1, 2, 3)
        centred = groups - groups.mean((1, 3), keepdims=True)
        y = (centred / np.sqrt(groups.var((1, 3), keepdims=True) + 0.1)).reshape(x.shape)
        y = y * gain + shift
        y = y * special.expit(y) if activation else y
        return y if is_last else np.moveaxis(y, 3, 1)

    assert_as_defined(g, outputs[0], define, *outputs[1:])


def split_gelu(x, bias):
    left, right = np.split(x + bias, 2, -1)
    return left * right * special.ndtr(right)


def product_and_gelu(x, weight, bias):
    y = x @ weight + bias
    return y * special.expit((8 / np.pi) ** 0.5 * (y + 0.044715 * y**3))


def channels_last(x, weight):
    windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[1:3], (1, 2))
    return np.einsum("nhwcij,mijc->nhwm", windows, weight)


def biased_softmax(x, bias):
    return special.softmax(x + bias, -1)


SCORES = ["B", 3, "S", "T"]
INNER, OUTER = ({"axis": 3, "is_inner_broadcast": flag} for flag in (1, 0))


@each_type
@each_opset
@pytest.mark.parametrize(
    ("op", "define", "shapes", "options"),
    [
        ("BiasSplitGelu", split_gelu, {"x": TOKENS, "bias": [WIDTH]}, {}),
        ("BiasAdd", lambda x, b, y: x + b + y, {"x": TOKENS, "b": [WIDTH], "y": TOKENS}, {}),
        ("GemmFastGelu", product_and_gelu, {"x": TOKENS, "weight": [WIDTH, 5], "bias": [5]}, {}),
        ("NhwcConv", channels_last, {"x": ["B", "T", 6, 4], "weight": [5, 2, 3, 4]}, {}),
        ("BiasSoftmax", biased_softmax, {"x": SCORES, "bias": ["B", 1, 1, "T"]}, INNER),
        ("BiasSoftmax", biased_softmax, {"x": SCORES, "bias": ["S", "T"]}, OUTER),
    ],
)
def test_operators_without_a_cpu_kernel(dtype, opset, op, define, shapes, options):
    g = Graph(opset, dtype)
    inputs = [g.input(name, shape) for name, shape in shapes.items()]
    assert_as_defined(g, getattr(g, op)(*inputs, **options, **MICROSOFT), define)


def test_a_bias_that_does_not_broadcast_as_in_numpy_stays():
    g = Graph()
    inputs = g.input("x", SCORES), g.input("bias", ["B", 1, 1, "T"])
    assert_stays(g, g.BiasSoftmax(*inputs, **OUTER, **MICROSOFT), reason="another order")


def test_an_unknown_activation_stays():
    g = Graph()
    inputs = g.input("x", ["B", WIDTH]), *weights(g, 1, (WIDTH, WIDTH))
    assert_stays(g, g.FusedGemm(*inputs, activation="ScaledTanh", **MICROSOFT), reason="ScaledTanh")


def rotary(g, shape, positions, half, **options):
    inputs = g.input("x", shape), integers(g, "positions", positions, 20, INT64)
    return g.RotaryEmbedding(*inputs, *weights(g, 2, (40, half)), **options, **MICROSOFT)


@each_type
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [["B", "S"], [1]])
@pytest.mark.parametrize("shape", [TOKENS, ["B", 3, "S", 8]])
@pytest.mark.parametrize(
    ("half", "options"),
    [
        (4, {}),
        (4, {"num_heads": 3, "is_packed_batching": 1, "scale": 1.0}),
        (4, {"num_heads": 3, "rotary_embedding_dim": 8}),
        (3, {"num_heads": 3, "rotary_embedding_dim": 6}),
    ],
)
def test_rotary_embedding(dtype, interleaved, positions, shape, half, options):
    g = Graph(14, dtype)
    assert_as_the_kernel(g, rotary(g, shape, positions, half, interleaved=interleaved, **options))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"scale": 2.0}, "scale"),
        ({"num_heads": 2}, "do not fit"),
        ({"num_heads": 3, "rotary_embedding_dim": 4}, "rotary_embedding_dim"),
        ({"novel": 1}, "attribute novel"),
    ],
)
def test_a_rotation_that_is_not_understood_stays(options, reason):
    g = Graph()
    assert_stays(g, rotary(g, TOKENS, ["B", "S"], 4, **options), reason=reason)


def test_unknown_inputs_outputs_and_shapes_stay():
    g = Graph()
    x = g.input("x", TOKENS)
    assert_stays(g, g.Gelu(x, x, **MICROSOFT), reason="input 1 is unknown")
    g = Graph()
    x = g.input("x", TOKENS)
    outputs = g.SkipSimplifiedLayerNormalization(x, x, *weights(g), outputs=2, **MICROSOFT)
    assert_stays(g, *outputs, reason="output 1 is not defined")
    g = Graph()
    assert_stays(g, rotary(g, ["B", "S", "T"], [1], 4), reason="value_info")
    g = Graph()
    x = g.input("x", ["B", WIDTH, "S"])
    assert_stays(g, g.FusedMatMul(x, *weights(g), transA=1, **MICROSOFT), reason="a vector")


def test_bodies_and_functions_are_spelt():
    g, branches = Graph(), {}
    x = g.input("x", TOKENS)
    for name, op in (("then_branch", "Gelu"), ("else_branch", "QuickGelu")):
        body = Graph()
        branches[name] = body.graph(getattr(body, op)(x, **MICROSOFT))
    model = g.model(g.Own(g.If(g.input("c", [], BOOL), **branches), domain="local"))
    model.opset_import.add(domain="com.microsoft", version=1)
    node = helper.make_node("FastGelu", ["a"], ["b"], **MICROSOFT)
    model.functions.append(
        onnx.helper.make_function("local", "Own", ["a"], ["b"], [node], model.opset_import)
    )
    report = rewrite(model)
    assert report.standardised == {"Gelu": 1, "QuickGelu": 1, "FastGelu": 1}
    assert not report.warnings
    for choice in (True, False):
        feed = g.feeds()[0] | {"c": np.array(choice)}
        results = (CpuSession(m).run(feed).popitem()[1] for m in (report.model, model))
        assert_close(*results)


def test_the_weights_of_ir_3_stay_constants():
    g = Graph(11)
    model = g.model(g.Gelu(g.layer(g.input("x", ["B", "S", 32])), **MICROSOFT))
    model.ir_version = 3
    for tensor in g.stored:
        model.graph.input.append(
            helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
    assert [value.name for value in fused_alike(model, g.feeds()).model.graph.input] == ["x"]
