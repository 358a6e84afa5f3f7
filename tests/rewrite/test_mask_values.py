"""A mask keeps its result where its lengths or number types reach their edges."""

import numpy as np
import pytest
from onnx import TensorProto

from .building import BOOL, FLOAT, INF, INT64, Graph
from .checks import fused_alike
from .test_masks import causal


def test_a_condition_on_doubles_keeps_their_digits():
    g = Graph()
    q, k, v = g.qkv()
    times = g.input("times", ["S"], TensorProto.DOUBLE, lambda s: 1.7e9 + 10 * np.arange(s[0]))
    limit = g.Cast(np.int64(1_700_000_035), to=TensorProto.DOUBLE)
    fused_alike(g.model(g.weigh(g.Where(g.Less(times, limit), g.scores(q, k), -INF), v)), g.feeds())


def test_a_condition_on_rounded_values_sees_the_rounding():
    g = Graph()
    q, k, v = g.qkv()
    weights = g.input("weights", ["S"], make=lambda s: np.where(np.arange(s[0]) < 3, 1, 1e-9))
    shown = g.Greater(g.Cast(g.Cast(weights, to=TensorProto.FLOAT16), to=FLOAT), 0.0)
    fused_alike(g.model(g.weigh(g.Where(shown, g.scores(q, k), -INF), v)), g.feeds())


def _first_step_only(g, i, j):
    is_first = g.Equal(g.Sub(g.length(g.input("past", ["B", "P"]), 1), 1), -1)
    return g.Or(causal(g, i, j), g.Not(is_first))


def _short_range(g, i, j):
    return causal(g, g.Add(i, g.Size(g.Range(0, g.Sub(g.Size(j), 4), 1))), j)


def _reversed_slice(g, i, j):
    return causal(g, g.Add(i, g.Size(g.Slice([1, 2, 3], [-5], [-100], [0], [-1]))), j)


def _summed_twice(g, i, j):
    area = g.CumSum(g.CumSum(g.Cast(g.Not(g.Equal(i, j)), to=INT64), 1), 0)
    return g.Or(g.Less(area, 4), g.Equal(i, j))


def _first_of_two_pieces(g, i, j):
    pieces = [g.mask(name, ["B", axis], BOOL) for name, axis in (("old", "P"), ("new", "S"))]
    first = g.Gather(g.Concat(*pieces, axis=1), 0, axis=1)
    return g.Or(causal(g, i, j), g.Unsqueeze(first, axes=[1, 2, 3]))


def _last_row(g, i, j):
    start = g.input("start", [1], INT64, lambda _: [2])
    return causal(g, g.Slice(i, start, [2**62], [0]), j)


@pytest.mark.parametrize(
    "shown",
    [
        _first_step_only,
        _short_range,
        _reversed_slice,
        _summed_twice,
        _first_of_two_pieces,
        _last_row,
    ],
)
def test_lengths_and_values_at_their_edges(shown):
    g = Graph()
    q, k, v = g.qkv()
    model = g.model(g.weigh(g.Where(shown(g, *g.positions(q, k)), g.scores(q, k), -INF), v))
    fused_alike(model, [g.feed(B=2, S=3, P=past) for past in (0, 1, 3)])


def test_axes_without_a_name_are_not_equal():
    g = Graph()
    q, k, v = g.qkv("S", "T")
    i, j = g.positions(q, k)
    shift = g.Sub(g.Size(g.input("other", ["P"])), g.length(q))
    model = g.model(g.weigh(g.Where(causal(g, g.Add(i, shift), j), g.scores(q, k), -INF), v))
    for value in model.graph.input:
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param in ("T", "P"):
                axis.dim_param = "?"
    fused_alike(model, [g.feed(B=2, S=3, T=9, P=past) for past in (9, 5)])
