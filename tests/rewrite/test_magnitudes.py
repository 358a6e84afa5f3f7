"""A constant factor does not move across a cast to FP16 if the values could leave its range."""

import numpy as np
import pytest

from trt_fmha_plugin import rewrite
from trt_fmha_plugin.verification.rows import row_errors

from .building import HALF as FP16
from .building import HEADS, SIZE, Graph
from .checks import HALF, fused_alike, left_alone, run, specs

each_factor = pytest.mark.parametrize("factor", [1e-6, 1e7])


def assert_close_in_fp16(g, output, **options):
    model, feed = g.model(output), g.feed(B=2, S=7)
    report = rewrite(model, strict=True, **options)
    (actual,), (expected,) = (run(x, feed).values() for x in (report.model, model))
    assert np.max(row_errors(actual, expected)) < HALF
    return report


def scaled_input(g, name, factor, shape=("B", HEADS, "S", SIZE)):
    return g.input(name, shape, make=lambda size: g.rng.standard_normal(size) / factor)


@each_factor
@pytest.mark.parametrize("parts", ["q", "k", "v", "qkv"])
def test_a_factor_on_an_operand(parts, factor):
    g = Graph()
    q, k, v = (
        g.Mul(scaled_input(g, x, factor), factor) if x in parts else scaled_input(g, x, 1)
        for x in "qkv"
    )
    assert_close_in_fp16(g, g.weigh(g.scores(q, k), v))


@each_factor
@pytest.mark.parametrize("packed", [False, True])
def test_a_factor_after_the_projections(packed, factor):
    g = Graph()
    x, width = scaled_input(g, "x", factor, ("B", "S", 32)), HEADS * SIZE
    weights = g.rng.standard_normal((32, 3 * width)) / 6
    if packed:
        flat = g.Split(g.MatMul(x, weights), axis=2, outputs=3)
    else:
        flat = [g.MatMul(x, part) for part in np.split(weights, 3, 1)]
    q, k, v = (g.split(g.Div(part, 1 / factor)) for part in flat)
    assert_close_in_fp16(g, g.merge(g.weigh(g.scores(q, k), v)))


@each_factor
def test_factors_on_q_and_k_that_undo_each_other(factor):
    g = Graph()
    q, k = (g.Mul(scaled_input(g, x, by), by) for x, by in (("q", factor), ("k", 1 / factor)))
    assert_close_in_fp16(g, g.weigh(g.scores(q, k), scaled_input(g, "v", 1)))


@each_factor
@pytest.mark.parametrize("gain", ["number", "stored", "input"])
def test_a_factor_that_the_scale_undoes(gain, factor):
    g = Graph()
    q, k, v = g.qkv()
    gains = np.array([0.5, 1.0]).reshape(HEADS, 1, 1) * factor
    if gain == "number":
        scores = g.scores(g.Mul(q, factor), k)
    else:
        tensor = gains if gain == "stored" else g.input("gains", gains.shape, make=lambda _: gains)
        scores = g.Mul(g.scores(q, k), tensor)
    assert_close_in_fp16(g, g.weigh(g.Div(scores, factor), v))


def test_a_softmax_scale_before_the_graphs_own_cast():
    g = Graph()
    q = g.Mul(g.input("q", ["B", HEADS, "S", SIZE], make=lambda s: np.full(s, 1e5)), 0.25)
    k, v = scaled_input(g, "k", 1e3), scaled_input(g, "v", 1)
    q, k, v = (g.Cast(g.Cast(x, to=FP16), to=g.dtype) for x in (q, k, v))
    assert_close_in_fp16(g, g.weigh(g.scores(q, k, 1e-2), v))


@each_factor
def test_a_bias_and_a_factor_on_the_probabilities(factor):
    g = Graph()
    q, k, v = g.qkv()
    bias = g.Mul(scaled_input(g, "bias", factor, (HEADS, "S", "S")), factor)
    weights = g.Mul(g.Softmax(g.Add(g.scores(q, k), bias)), factor)
    assert_close_in_fp16(g, g.Div(g.MatMul(weights, v), factor))


@each_factor
def test_bf16_has_the_range_for_any_factor(factor):
    g = Graph()
    q, k, v = g.qkv()
    model = g.model(g.weigh(g.scores(g.Mul(q, factor), k), v))
    (spec,) = specs(rewrite(model, precision="bf16").model)
    assert spec.scale == pytest.approx(factor / 4)


def test_a_scale_that_points_to_large_operands_is_noted():
    g = Graph()
    q, k, v = g.qkv()
    (block,) = rewrite(g.model(g.weigh(g.scores(q, k, 1e-10), v))).blocks
    assert "--precision bf16" in block.notes[-1]


@each_factor
@pytest.mark.parametrize("parts", ["qk", "v"])
def test_a_factor_that_stays_before_the_cast_is_noted(parts, factor):
    g = Graph()
    q, k, v = g.qkv()
    if parts == "qk":
        output = g.weigh(g.scores(g.Mul(q, factor), g.Div(k, factor)), v)
    else:
        output = g.Div(g.weigh(g.scores(q, k), g.Mul(v, factor)), factor)
    (block,) = rewrite(g.model(output)).blocks
    assert [note.split(" is beyond FP16")[0][-1] for note in block.notes] == [*parts.upper()]
    assert not rewrite(g.model(output), precision="bf16").blocks[0].notes


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("fill", [-1e9, -1e30])
def test_a_block_stays_if_a_bias_undoes_a_fill_that_has_absorbed_the_scores(fill, adds):
    g = Graph()
    q, k, v = g.qkv()
    (i, j), scores = g.positions(q, k), g.scores(q, k)
    late = g.Greater(j, i)
    scores = g.Add(scores, g.Where(late, fill, 0.0)) if adds else g.Where(late, fill, scores)
    scores = g.Add(scores, g.Where(g.Equal(j, 3), -fill, 0.0))
    left_alone(g.model(g.weigh(scores, v)), "undoes a fill")


def test_a_factor_of_unknown_size_is_noted():
    g = Graph()
    q, k, v = g.qkv()
    model = g.model(g.weigh(g.Mul(g.scores(q, k), g.input("gain", [1])), v))
    (block,) = fused_alike(model, g.feeds()).blocks
    assert any("unknown size" in note for note in block.notes)
