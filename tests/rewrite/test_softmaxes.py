"""The Softmax as JAX and Keras spell it, and what only looks like that."""

import numpy as np
import pytest

from trt_fmha_plugin import rewrite

from .building import BOOL, FLOAT, HEADS, SIZE, Graph
from .checks import fused_alike, left_alone, operators, specs


def renormalised(g, weights, *, guard="both", axis=3, floor=0.0, empty=0.0):
    total = g.ReduceSum(weights, axes=[axis])
    positive = g.Greater(total, floor)
    divisor = {
        "none": lambda: total,
        "equal": lambda: g.Where(g.Equal(total, 0.0), 1.0, total),
        "epsilon": lambda: g.Add(total, 1e-3),
    }.get(guard, lambda: g.Where(positive, total, 1.0))()
    weights = g.Div(weights, divisor)
    return g.Where(positive, weights, empty) if guard == "both" else weights


@pytest.mark.parametrize("guard", ["both", "divisor", "equal", "none"])
@pytest.mark.parametrize("selects", [False, True])
def test_a_mask_after_the_softmax_whose_rows_are_normalised_again(guard, selects):
    g = Graph()
    q, k, v = g.qkv()
    i, j = g.positions(q, k)
    # With a guard, the first query may see no key.
    seen = g.And(g.Less(j, g.Add(i, int(guard == "none"))), g.per_key(g.mask(dtype=BOOL)))
    weights = g.Softmax(g.scores(q, k))
    weights = g.Where(seen, weights, 0.0) if selects else g.Mul(g.Cast(seen, to=FLOAT), weights)
    report = fused_alike(g.model(g.MatMul(renormalised(g, weights, guard=guard), v)), g.feeds())
    assert "MatMul" not in operators(report.model)


@pytest.mark.parametrize(
    ("options", "dtype", "reason"),
    [
        ({"guard": "epsilon"}, BOOL, "also reads"),
        ({"axis": 2}, BOOL, "also reads"),
        ({"floor": 0.5}, BOOL, "also reads"),
        ({"empty": 0.1}, BOOL, "Where changes"),
        ({}, FLOAT, "differs by key"),
    ],
)
def test_what_does_not_normalise_again(options, dtype, reason):
    g = Graph()
    q, k, v = g.qkv()
    weights = g.Mul(g.Softmax(g.scores(q, k)), g.Cast(g.per_key(g.mask(dtype=dtype)), to=FLOAT))
    left_alone(g.model(g.MatMul(renormalised(g, weights, **options), v)), reason)


def less_log_sum(g, x, axes, shift=None, added=None):
    if shift is None:
        peak = g.ReduceMax(x, axes=axes)
        shift = g.Where(g.IsInf(peak), 0.0, peak)
    total = g.ReduceSum(g.Exp(g.Sub(x, shift)), axes=axes)
    return g.Exp(g.Sub(x, g.Add(g.Log(total), shift if added is None else added)))


def on_a_grid(g, softmax, rows):
    q, k, v = (g.input(x, ["B", HEADS, rows, 3, SIZE]) for x in "qkv")
    flat = [g.Reshape(x, [0, HEADS, -1, SIZE]) for x in (q, k, v)]
    sides = g.Slice(g.Shape(q), [2], [4])
    scores = g.scores(*flat[:2])
    grid = g.Reshape(scores, g.Concat([0, HEADS], sides, sides, axis=0))
    return g.model(g.MatMul(g.Reshape(softmax(grid), g.Shape(scores)), flat[2]))


@pytest.mark.parametrize("rows", [4, "S"])
@pytest.mark.parametrize(
    "softmax",
    [
        lambda g, x: less_log_sum(g, x, [4, 5]),
        lambda g, x: g.Exp(g.Sub(x, g.Log(g.ReduceSum(g.Exp(x), axes=[-1, -2])))),
        lambda g, x: g.Div(e := g.Exp(x), g.ReduceSum(e, axes=[4, 5])),
    ],
)
def test_a_softmax_over_a_grid_of_keys(softmax, rows):
    g = Graph()
    fused = fused_alike(on_a_grid(g, lambda x: softmax(g, x), rows), g.feeds()).model
    assert specs(fused)[0].num_heads == HEADS
    assert "MatMul" not in operators(fused)


@pytest.mark.parametrize(
    "softmax",
    [
        lambda g, x: less_log_sum(g, x, [3, 5]),
        lambda g, x: less_log_sum(g, x, [3, 4, 5]),
        lambda g, x: less_log_sum(g, x, [5]),
        lambda g, x: less_log_sum(g, x, [4, 5], shift=g.constant(np.arange(3.0))),
        lambda g, x: less_log_sum(g, x, [4, 5], added=1.0),
    ],
)
def test_what_is_no_softmax_over_the_grid(softmax):
    g = Graph()
    model = on_a_grid(g, lambda x: softmax(g, x), 4)
    report = rewrite(model)
    assert not any("internal error" in block.reason for block in report.blocks)
    assert report.model == model


@pytest.mark.parametrize("sizes", [(1, 1), (SIZE, 1)])
def test_a_head_size_of_one_is_named(sizes):
    g = Graph()
    q, k, v = (g.input(x, ["B", HEADS, "S", sizes[x == "v"]]) for x in "qkv")
    left_alone(g.model(g.weigh(g.scores(q, k), v)), "head size is 1")
