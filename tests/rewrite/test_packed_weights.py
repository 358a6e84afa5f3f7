"""Quantised projections become one if they share their input's scale."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.runtime.test_engine import rtx  # noqa: F401 (a fixture)
from trt_fmha_plugin import build_engine, expand, rewrite
from trt_fmha_plugin.rewrite.emit import weights
from trt_fmha_plugin.runtime.engine_run import is_engine

from .building import Graph
from .checks import fused_alike, operators, run, specs
from .test_fp8 import Quantised
from .test_int8 import STEPS, rounded

WIDTH = 32
INT8 = np.int8


def floats(g):
    return g.rng.standard_normal((WIDTH, WIDTH)) / 6


def integers(g):
    return g.rng.integers(-100, 100, (WIDTH, WIDTH), INT8)


def steps(g, shape=()):
    return g.rng.uniform(0.002, 0.004, shape)


def by_channel(g, axis):
    factors = steps(g, WIDTH), np.zeros(WIDTH, INT8)
    return g.DequantizeLinear(g.QuantizeLinear(floats(g), *factors, axis=axis), *factors, axis=axis)


def blocks(g, axis=0):
    stored = g.rng.integers(-8, 8, (WIDTH, WIDTH)).astype(ml_dtypes.int4)
    shape = (2, WIDTH) if axis == 0 else (WIDTH, 2)
    return g.DequantizeLinear(stored, 10 * steps(g, shape), axis=axis, block_size=WIDTH // 2)


WEIGHTS = {
    "equal scales": lambda g: rounded(g, floats(g), 0.004),
    "a scale each": lambda g: rounded(g, floats(g), steps(g)),
    "channels": lambda g: by_channel(g, -1),
    "turned": lambda g: g.Transpose(by_channel(g, 0)),
    "stored": lambda g: g.DequantizeLinear(integers(g), steps(g, WIDTH)),
    "zero points": lambda g: g.DequantizeLinear(integers(g), steps(g), INT8(g.rng.integers(9))),
    "blocks": blocks,
    "turned blocks": lambda g: g.Transpose(blocks(g, 1), perm=[1, 0]),
}


def layer(g, weight, given=lambda g, x, part: rounded(g, x, 0.04), after=lambda g, x, part: x):
    """Each projection has Q/DQ nodes of its own for the input. That of K has no bias."""
    x = g.input("x", ["B", "S", WIDTH])

    def operand(part):
        product = g.MatMul(given(g, x, part), weight(g))
        biased = product if part == "k" else g.Add(g.rng.standard_normal(WIDTH) / 4, product)
        return after(g, g.split(biased), part)

    probabilities = after(g, g.Softmax(g.scores(operand("q"), operand("k")), axis=3), "p")
    return g.model(after(g, g.merge(g.MatMul(probabilities, operand("v"))), "out")), g.feeds()


def products(model, feeds, **options):
    return operators(fused_alike(model, feeds, **options).model)["MatMul"]


@pytest.mark.parametrize("form", WEIGHTS)
def test_they_are_packed_and_stay_quantised(form):
    model, feeds = layer(Graph(21), WEIGHTS[form])
    before, after = operators(model), operators(fused_alike(model, feeds).model)
    assert after["MatMul"] == 1
    for op in ("QuantizeLinear", "DequantizeLinear"):
        assert 3 * after[op] == before[op]
    assert products(model, feeds, pack_qkv=False) == 3


@pytest.mark.parametrize(
    ("form", "shared", "count"),
    [
        ("standard", False, 1),
        ("no zero point", False, 1),
        ("custom", True, 1),
        ("custom", False, 3),
    ],
)
def test_fp8_weights(form, shared, count):
    """TRT_FP8QuantizeLinear has no scale for each channel."""
    found = layer(
        Quantised(form),
        lambda g: g.rounded(floats(g), 0.002 if shared else steps(g)),
        lambda g, x, part: g.rounded(x, 0.01),
    )
    assert products(*found) == count


@pytest.mark.parametrize(
    ("given", "count"),
    [
        (lambda g, x, part: rounded(g, x, 0.05 if part == "q" else 0.04), 2),
        (lambda g, x, part: rounded(g, x, 0.05 if part == "v" else 0.04), 3),
        (lambda g, x, part: rounded(g, x, 0.01, INT8(50 * (part == "k"))), 3),
        (lambda g, x, part: rounded(g, g.Mul(x, np.linspace(1, 2, WIDTH)), 0.04), 1),
        (lambda g, x, part: rounded(g, g.Mul(x, 300 * steps(g, WIDTH)), 0.04), 3),
        (lambda g, x, part: x if part == "k" else rounded(g, x, 0.04), 3),
    ],
)
def test_only_those_with_equal_inputs_are_packed(given, count):
    assert products(*layer(Graph(), WEIGHTS["channels"], given)) == count


def test_inputs_that_are_rounded_to_different_types_stay_apart():
    def given(g, x, part):
        if part == "k":
            return g.DequantizeLinear(g.QuantizeLinear(x, 0.01), 0.01)
        narrow = g.TRT_FP8QuantizeLinear(x, 0.01, domain="trt")
        return g.TRT_FP8DequantizeLinear(narrow, 0.01, domain="trt")

    assert products(*layer(Graph(19), floats, given)) == 3


def test_scales_of_two_axes_stay_apart():
    model, _ = layer(Graph(), lambda g: g.DequantizeLinear(integers(g), steps(g, (1, WIDTH))))
    assert operators(rewrite(model, strict=True).model)["MatMul"] == 3


@pytest.mark.parametrize(
    ("opset", "weight"),
    [
        (11, WEIGHTS["a scale each"]),
        (21, lambda g: by_channel(g, 0)),
        (21, lambda g: blocks(g, 1)),
    ],
)
def test_scales_that_one_node_cannot_hold(opset, weight):
    assert products(*layer(Graph(opset), weight)) == 3


def test_quantised_weights_are_never_joined_by_a_node(tmp_path, monkeypatch):
    model, _ = layer(Graph(), WEIGHTS["stored"])
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=500)
    assert operators(rewrite(tmp_path / "m.onnx").model)["MatMul"] == 1
    monkeypatch.setattr(weights, "_MAX_EXTERNAL_BYTES", 0)
    assert operators(rewrite(tmp_path / "m.onnx").model)["MatMul"] == 3


def test_an_int8_node_reads_them_packed():
    model, feeds = layer(
        Graph(), WEIGHTS["turned"], after=lambda g, x, part: rounded(g, x, STEPS[part])
    )
    report = rewrite(model, strict=True)
    assert (report.blocks[0].dtype, specs(report.model)[0].inputs) == ("int8", ("qkv",))
    for feed in feeds:
        errors = np.abs(run(report.model, feed).popitem()[1] - run(model, feed).popitem()[1])
        assert errors.max() <= 1.01 * STEPS["out"]
        assert (errors > 1e-6).mean() < 0.01


@pytest.mark.parametrize("form", ["a scale each", "turned", "stored"])
def test_tensorrt_builds_them(form, rtx, tmp_path):  # noqa: F811
    model, (feed, *_) = layer(Graph(21), WEIGHTS[form])
    expand(rewrite(model, strict=True).model, tmp_path / "m.onnx")
    rtx(build_engine, tmp_path / "m.onnx", tmp_path / "engine", opt_shapes={"x": feed["x"].shape})
    assert is_engine(tmp_path / "engine")
