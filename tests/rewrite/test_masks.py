"""Each mask takes the cheapest form that is proved equal, and no other."""

import numpy as np
import pytest

from trt_fmha_plugin import rewrite

from .building import BOOL, FLOAT, HALF, HEADS, INF, INT64, LOWEST, Graph
from .checks import fused_alike, left_alone, operators, run, specs

SLOPES = np.array([0.5, 0.125]).reshape(HEADS, 1, 1)


def mask_of(report):
    """Without the corner, which is named unless Q and K are proved equally long."""
    return report.blocks[0].mask.replace(" (top left)", "")


def at_most(g, left, right):
    return g.Not(g.Greater(left, right))


def causal(g, i, j):
    return at_most(g, j, i)


def same_chunk(g, i, j):
    return g.Equal(g.Div(i, 4), g.Div(j, 4))


CONDITIONS = {
    "causal": (causal, "causal"),
    "window": (
        lambda g, i, j: g.And(causal(g, i, j), g.Greater(j, g.Sub(i, 3))),
        "causal, window -2",
    ),
    "long window": (
        lambda g, i, j: g.And(causal(g, i, j), g.Greater(j, g.Sub(i, 4096))),
        "causal, window -4095",
    ),
    "band": (lambda g, i, j: g.Less(g.Abs(g.Sub(i, j)), 3), "window -2/+2"),
    "float band": (
        lambda g, i, j: g.Less(g.Abs(g.Cast(g.Sub(i, j), to=FLOAT)), 2.5),
        "window -2/+2",
    ),
    "clipped": (lambda g, i, j: g.Equal(g.Clip(g.Sub(j, i), -2, 1), g.Sub(j, i)), "window -2/+1"),
    "look-ahead": (lambda g, i, j: at_most(g, j, g.Add(i, 1)), "window +1"),
    "anti-causal": (lambda g, i, j: at_most(g, i, j), "window -0"),
    "chunks": (same_chunk, "chunks of 4"),
    "causal chunks": (
        lambda g, i, j: g.And(causal(g, i, j), same_chunk(g, i, j)),
        "causal, chunks of 4",
    ),
    "prefix": (lambda g, i, j: g.Or(causal(g, i, j), g.Less(j, 3)), "packed mask"),
    "far exception": (lambda g, i, j: g.Or(causal(g, i, j), g.Equal(j, 5000)), "packed mask"),
    "block causal": (lambda g, i, j: at_most(g, g.Div(j, 4), g.Div(i, 4)), "packed mask"),
    "first keys": (lambda g, i, j: g.Less(j, 5), "key mask"),
}
SPELLINGS = {
    "select": lambda g, seen, scores, fill: g.Where(seen, scores, fill),
    "select the opposite": lambda g, seen, scores, fill: g.Where(g.Not(seen), fill, scores),
    "add": lambda g, seen, scores, fill: g.Add(g.Where(seen, 0.0, fill), scores),
}


@pytest.mark.parametrize(("spelling", "fill"), [*zip(SPELLINGS, [-INF, -1e4, LOWEST], strict=True)])
@pytest.mark.parametrize("name", CONDITIONS)
def test_conditions_on_positions(name, spelling, fill):
    g, (condition, words) = Graph(), CONDITIONS[name]
    q, k, v = g.qkv()
    scores = SPELLINGS[spelling](g, condition(g, *g.positions(q, k)), g.scores(q, k), fill)
    report = fused_alike(g.model(g.weigh(scores, v)), g.feeds())
    assert mask_of(report) == words


@pytest.mark.parametrize("corner", ["top_left", "bottom_right"])
def test_the_diagonal_keeps_its_corner(corner):
    g = Graph()
    q, k, v = g.qkv("S", "T")
    i, j = g.positions(q, k)
    if corner == "bottom_right":
        i = g.Add(i, g.Sub(g.length(k), g.length(q)))
    model = g.model(g.weigh(g.Where(causal(g, i, j), g.scores(q, k), LOWEST), v))
    (spec,) = specs(fused_alike(model, g.feeds()).model)
    assert (spec.causal, spec.alignment, spec.inputs) == (True, corner, ("q", "k", "v"))


@pytest.mark.parametrize(("axis", "words"), [("P", "causal, window -2"), ("T", "bias")])
def test_a_diagonal_from_another_layers_cache_and_a_window_from_its_own(axis, words):
    g = Graph()
    q, own = g.input("q", ["B", HEADS, "S", 16]), g.input("own", ["B", HEADS, "P", 16])
    k, other = g.Concat(own, q, axis=2), g.input("other", ["B", HEADS, axis, 16])
    i, j = g.positions(q, k)
    near = g.Greater(j, g.Add(i, g.Sub(g.length(own), 3)))
    scores = g.Where(g.And(causal(g, g.Add(i, g.length(other)), j), near), g.scores(q, k), LOWEST)
    assert mask_of(fused_alike(g.model(g.weigh(scores, k)), g.feeds())) == words


@pytest.mark.parametrize(("factor", "words"), [(2.0, "key mask, bias"), (None, "bias")])
def test_a_scaled_sum_of_a_bias_and_an_infinite_mask(factor, words):
    g = Graph()
    q, k, v = g.qkv()
    padding = g.Where(g.per_key(g.mask(dtype=BOOL)), 0.0, -INF)
    both = g.Mul(
        g.Add(g.input("bias", [HEADS, "S", "S"]), padding),
        factor or np.array([1.0, 2.0]).reshape(HEADS, 1, 1),
    )
    assert (
        mask_of(fused_alike(g.model(g.weigh(g.Add(g.scores(q, k), both), v)), g.feeds())) == words
    )


@pytest.mark.parametrize(("flipped", "words"), [(None, "causal"), ((200, 3), "packed mask")])
def test_a_stored_triangle_is_checked_to_its_last_entry(flipped, words):
    g, table = Graph(), np.tri(256, dtype=bool)
    if flipped:
        table[flipped] = False
    q, k, v = g.qkv()
    ends = g.Gather(g.Shape(q), [2, 2])
    model = g.model(g.weigh(g.Where(g.Slice(table, [0, 0], ends), g.scores(q, k), LOWEST), v))
    report = fused_alike(model, [*g.feeds(), g.feed(B=1, S=210)])
    assert mask_of(report) == words


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("fill", [LOWEST, -1e9, -1e4])
@pytest.mark.parametrize("emptied", ["first row", "padded queries", "stored row"])
def test_rows_that_a_finite_fill_empties_by_design_keep_their_average(emptied, fill, padded):
    g = Graph()
    q, k, v = g.qkv(7, 7)
    i, j = g.positions(q, k)
    seen = {
        "first row": lambda: g.Less(j, i),
        "padded queries": lambda: g.Unsqueeze(g.mask("rows", ["B", 7], BOOL), axes=[1, 3]),
        "stored row": lambda: (g.rng.random((7, 7)) > 0.3) & (np.arange(7) != 2)[:, None],
    }[emptied]()
    scores = g.scores(q, k)
    if padded:
        scores = g.Where(g.per_key(g.mask("mask", ["B", 7], BOOL)), scores, fill)
    report = fused_alike(g.model(g.weigh(g.Where(seen, scores, fill), v)), g.feeds())
    assert report.blocks[0].mask == "bias"


@pytest.mark.parametrize(("start", "stop"), [(0, 1), (-1, 2**62)])
def test_one_row_of_a_mask_is_not_taken_for_all(start, stop):
    g = Graph()
    q, k, v = g.qkv()
    row = g.Slice(g.mask("mask", ["B", 1, "T", "S"], BOOL), [start], [stop], [2])
    report = fused_alike(g.model(g.weigh(g.Where(row, g.scores(q, k), -INF), v)), g.feeds())
    assert report.blocks[0].mask == "key mask"


def test_a_dynamic_axis_of_a_mask_may_broadcast():
    g = Graph()
    q, k, v = g.qkv()
    seen = g.mask("mask", ["P", 1, "T", "S"], BOOL)
    feeds = [g.feed(B=2, S=7, P=batch, T=rows) for batch in (1, 2) for rows in (1, 7)]
    fused_alike(g.model(g.weigh(g.Where(seen, g.scores(q, k), -INF), v)), feeds)


@pytest.mark.parametrize(("swapped", "words"), [(False, "causal, key mask"), (True, "bias")])
def test_padding_written_into_a_stored_mask_at_stored_indices(swapped, words):
    g = Graph()
    q, k, v = g.qkv(6, 6)
    triangle = np.broadcast_to(np.where(np.tri(6), 0, LOWEST), (2, 1, 6, 6))
    padded = g.Where(g.per_key(g.mask("mask", [2, 6], BOOL)), triangle, LOWEST)
    indices = np.stack(np.indices(triangle.shape), -1)
    if swapped:
        indices[1, 0, 4, [2, 5]] = indices[1, 0, 4, [5, 2]]
    model = g.model(g.weigh(g.Add(g.scores(q, k), g.ScatterND(triangle, indices, padded)), v))
    assert mask_of(fused_alike(model, [g.feed(B=2)])) == words


@pytest.mark.parametrize(("step", "words"), [(1, "causal"), (2, "causal, packed mask")])
def test_sequences_found_from_positions_that_never_restart(step, words):
    g = Graph()
    q, k, v = g.qkv()
    counted = g.Unsqueeze(g.Mul(g.Range(0, g.length(q), 1), step), axes=[0])
    ids = g.Tile(counted, g.Concat(g.Slice(g.Shape(q), [0], [1]), [1], axis=0))
    longer = g.Concat(g.Sub(g.Slice(ids, [0], [1], [1]), 1), ids, axis=1)
    gaps = g.Sub(g.Slice(longer, [1], [2**62], [1]), g.Slice(longer, [0], [-1], [1]))
    sequence = g.CumSum(g.Cast(g.Not(g.Equal(gaps, 1)), to=INT64), 1)
    same = g.Equal(g.Unsqueeze(sequence, axes=[1, 3]), g.per_key(sequence))
    scores = g.Where(g.And(same, causal(g, *g.positions(q, k))), g.scores(q, k), LOWEST)
    assert mask_of(fused_alike(g.model(g.weigh(scores, v)), g.feeds())) == words


def ones(g, q):
    return g.Expand(1.0, g.Gather(g.Shape(q), [2, 2]))


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (lambda g, x: g.Log(g.Trilu(x, upper=0)), "causal"),
        (lambda g, x: g.Log(g.Add(g.Trilu(x, upper=0), 0.5)), "bias"),
        (lambda g, x: g.Mul(g.Sub(g.Trilu(x), g.EyeLike(x)), -1e9), "causal"),
        (lambda g, x: g.Mul(g.Sub(g.Trilu(x, 1), g.EyeLike(x, k=1)), -1e9), "window +1"),
        (lambda g, x: g.Clip(g.Trilu(g.Mul(x, -INF), 1), -1e9), "causal"),
        (lambda g, x: g.Clip(g.Trilu(g.Mul(x, -INF), 1), -5.0), "bias"),
    ],
)
def test_masks_computed_from_ones(mask, words):
    g = Graph()
    q, k, v = g.qkv()
    model = g.model(g.weigh(g.Add(g.scores(q, k), mask(g, ones(g, q))), v))
    assert mask_of(fused_alike(model, g.feeds())) == words


@pytest.mark.parametrize(
    ("pads", "fill", "words"),
    [([0, 3, 0, 0], 0.0, "causal"), ([0, 0, 0, 3], -INF, "causal"), ([0, 3, 0, 0], 1.0, "bias")],
)
def test_a_triangle_padded_for_further_keys(pads, fill, words):
    g = Graph()
    q = g.input("q", ["B", HEADS, "S", 16])
    k = g.Concat(g.input("memory", ["B", HEADS, 3, 16]), q, axis=2)
    mask = g.Pad(g.Trilu(g.Mul(ones(g, q), -INF), 1), pads, fill)
    model = g.model(g.weigh(g.Add(g.scores(q, k), mask), k))
    assert mask_of(fused_alike(model, g.feeds())).startswith(words)


def additive(g, mask):
    return g.Mul(g.Sub(1.0, g.Cast(mask, to=FLOAT)), -1e4)


@pytest.mark.parametrize(
    ("longer", "words"),
    [
        (lambda g, m: additive(g, g.Pad(m, [0, 1, 0, 0], 1)), "key mask"),
        (lambda g, m: additive(g, g.Pad(m, [0, 1, 0, 0], 2)), "bias"),
        (lambda g, m: g.Pad(g.Where(g.Equal(m, 0), -INF, 0.0), [0, 0, 0, 1]), "key mask"),
        (lambda g, m: g.Pad(g.Where(g.Equal(m, 0), -INF, 0.0), [0, 0, 0, 1], 2.0), "bias"),
    ],
)
def test_a_key_mask_padded_for_one_more_token(longer, words):
    g = Graph()
    q, k, v = g.qkv("S", "S+1")
    model = g.model(g.weigh(g.Add(g.scores(q, k), g.per_key(longer(g, g.mask()))), v))
    assert mask_of(fused_alike(model, g.feeds())) == words


def test_a_key_mask_stacked_for_each_head():
    g = Graph()
    q, k, v = g.qkv()
    seen = g.Concat(*[g.per_key(g.mask(dtype=BOOL))] * HEADS, axis=1)
    model = g.model(g.weigh(g.Where(seen, g.scores(q, k), -INF), v))
    assert mask_of(fused_alike(model, g.feeds())) == "key mask"


@pytest.mark.parametrize(
    ("reduction", "axis", "fuses"),
    [("ReduceMax", -1, True), ("ReduceMin", -1, False), ("ReduceMax", 2, False)],
)
def test_rows_zeroed_where_every_score_is_hidden(reduction, axis, fuses):
    g = Graph()
    q, k, v = g.qkv()
    i, j = g.positions(q, k)
    scores = g.Add(g.scores(q, k), g.Where(g.Less(j, i), 0.0, -INF))
    seen = getattr(g, reduction)(g.Cast(g.Not(g.Equal(scores, -INF)), to=INT64), axes=[axis])
    model = g.model(g.MatMul(g.Where(g.Not(g.Cast(seen, to=BOOL)), 0.0, g.Softmax(scores)), v))
    if fuses:
        assert "MatMul" not in operators(fused_alike(model, g.feeds()).model)
    else:
        assert not rewrite(model).blocks[0].fused


def test_a_lower_limit_on_hidden_scores():
    g = Graph()
    q, k, v = g.qkv()
    scores = g.Where(causal(g, *g.positions(q, k)), g.scores(q, k), -INF)
    assert mask_of(fused_alike(g.model(g.weigh(g.Max(scores, -1e4), v)), g.feeds())) == "causal"


def test_a_half_precision_fill_before_the_scale():
    g = Graph(dtype=HALF)
    q, k, v = g.qkv()
    scores = g.Div(g.Where(causal(g, *g.positions(q, k)), g.scores(q, k, None), -65504.0), 8.0)
    assert mask_of(fused_alike(g.model(g.weigh(scores, v)), g.feeds())) == "causal"


def test_layers_share_one_packed_mask():
    g = Graph()
    x, seen = g.input("x", ["B", "S", 32]), g.mask("mask", ["B", 1, "S", "S"], BOOL)
    for _ in range(3):
        x = g.layer(x, lambda scores: g.Where(seen, scores, -INF))
    assert operators(fused_alike(g.model(x), g.feeds(), 3).model)["FmhaPackMask"] == 1


def test_a_float_mask_may_hold_anything_and_stays_small():
    g = Graph()
    q, k, v = g.qkv()
    mask = g.input("mask", ["B", "S"], make=lambda shape: 1 - g.rng.integers(0, 3, shape) / 8192)
    scores = g.Add(g.scores(q, k), g.Mul(g.Sub(1.0, g.per_key(mask)), -1e4))
    assert fused_alike(g.model(g.weigh(scores, v)), g.feeds()).blocks[0].mask == "bias"


@pytest.mark.parametrize(
    "distance",
    [lambda g, gap: g.Abs(gap), lambda g, gap: g.Mul(gap, gap), lambda g, gap: g.Max(gap, 0)],
)
def test_ids_are_not_taken_for_zeros_and_ones(distance):
    g = Graph()
    q, k, v = g.qkv()
    ids = g.input("ids", ["B", "S"], INT64, lambda shape: g.rng.integers(0, 4, shape))
    gap = distance(g, g.Sub(g.per_key(ids), g.Unsqueeze(ids, axes=[1, 3])))
    scores = g.Add(g.scores(q, k), g.Mul(g.Cast(gap, to=FLOAT), -1e9))
    fused_alike(g.model(g.weigh(scores, v)), g.feeds())


def test_lengths_only_on_request():
    g = Graph()
    q, k, v = g.qkv()
    lengths = np.array([[7], [2], [5]])
    mask = g.input("mask", ["B", "S"], INT64, lambda s: np.arange(s[1]) < lengths[: s[0]])
    seen = g.And(g.Cast(g.per_key(mask), to=BOOL), causal(g, *g.positions(q, k)))
    model = g.model(g.weigh(g.Where(seen, g.scores(q, k), -INF), v))
    assert mask_of(rewrite(model)) == "causal, key mask"
    (block,) = fused_alike(model, g.feeds(), right_padded=True).blocks
    assert block.mask == "causal (top left), lengths"


@pytest.mark.parametrize(
    ("distance", "masked", "words"),
    [
        (lambda g, d: g.Neg(g.Abs(d)), False, "ALiBi"),
        (lambda g, d: d, True, "causal, ALiBi"),
        (lambda g, d: d, False, "bias"),
    ],
)
def test_alibi(distance, masked, words):
    g = Graph()
    q, k, v = g.qkv()
    i, j = g.positions(q, k)
    scores = g.Add(g.scores(q, k), g.Mul(SLOPES, g.Cast(distance(g, g.Sub(j, i)), to=FLOAT)))
    scores = g.Where(causal(g, i, j), scores, -INF) if masked else scores
    assert mask_of(fused_alike(g.model(g.weigh(scores, v)), g.feeds())) == words


def test_sinks():
    g = Graph()
    q, k, v = g.qkv()
    column = g.Expand(SLOPES, g.Concat(g.Slice(g.Shape(q), [0], [3]), [1], axis=0))
    weights = g.Softmax(g.Concat(g.scores(q, k), column, axis=3), axis=3)
    model = g.model(g.MatMul(g.Slice(weights, [0], [-1], [3]), v))
    assert fused_alike(model, g.feeds()).blocks[0].mask == "sinks"


def test_a_bias_is_scaled_only_by_what_follows_it():
    g = Graph()
    q, k, v = g.qkv()
    first, second = (g.input(name, [1, HEADS, "S", "S"]) for name in ("first", "second"))
    fused_alike(
        g.model(g.weigh(g.Sub(g.Mul(g.Add(g.scores(q, k), first), 0.3), second), v)), g.feeds()
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda g, x, seen: g.Where(seen, x, -20.0), "above -10000"),
        (lambda g, x, seen: g.Mul(g.Tanh(g.Where(seen, x, LOWEST)), 5.0), "before the scores are"),
        (lambda g, x, seen: g.Mul(x, g.Cast(seen, to=FLOAT)), "zeroes keys"),
        (lambda g, x, seen: g.Clip(x, -1.0, 1.0), "limits"),
    ],
)
def test_what_is_no_mask(change, reason):
    g = Graph()
    q, k, v = g.qkv()
    seen = causal(g, *g.positions(q, k))
    left_alone(g.model(g.weigh(change(g, g.scores(q, k), seen), v)), reason)


def test_zeroed_probabilities_do_not_excuse_another_mask():
    g = Graph()
    q, k, v = g.qkv()
    i, j = g.positions(q, k)
    scores = g.Where(g.Greater(i, 0), g.Where(causal(g, i, j), g.scores(q, k), LOWEST), LOWEST)
    weights = g.Where(causal(g, i, j), g.Softmax(scores, axis=3), 0.0)
    left_alone(g.model(g.MatMul(weights, v)), "zeroes keys")


@pytest.mark.parametrize(("fill", "words"), [(-1e4, "bias"), (LOWEST, "causal, bias")])
def test_a_bias_that_undoes_the_fill_shows_the_key_again(fill, words):
    g = Graph()
    q, k, v = g.qkv()
    i, j = g.positions(q, k)
    scores = g.Add(g.scores(q, k), g.Where(causal(g, i, j), 0.0, fill))
    is_global = g.Equal(j, 3)
    model = g.model(g.weigh(g.Add(scores, g.Where(is_global, 1e4, 0.0)), v))
    report = rewrite(model)
    assert mask_of(report) == words
    for feed in g.feeds():
        # FP32 keeps three decimals of a score that is added to 10,000.
        (actual,), (expected,) = (run(m, feed).values() for m in (report.model, model))
        np.testing.assert_allclose(actual, expected, atol=1e-2)


def test_an_appended_score_with_a_value_of_its_own_is_no_sink():
    g = Graph()
    q, k, v = g.qkv(1, 1)
    past_k, past_v = (g.input(name, ["B", HEADS, "P", 16]) for name in ("past_k", "past_v"))
    scores = g.Concat(g.scores(q, past_k), g.scores(q, k), axis=3)
    left_alone(g.model(g.weigh(scores, g.Concat(past_v, v, axis=2))), "a row of V of its own")


@pytest.mark.parametrize("is_filled_again", [False, True])
def test_a_score_that_is_zeroed_after_its_fill(is_filled_again):
    g = Graph()
    q, k, v = g.qkv()
    shown = g.per_key(g.mask(dtype=BOOL))
    scores = g.Mul(g.Where(shown, g.scores(q, k), -1e4), g.Cast(shown, to=FLOAT))
    if is_filled_again:
        fused_alike(g.model(g.weigh(g.Where(shown, scores, -1e4), v)), g.feeds())
    else:
        left_alone(g.model(g.weigh(scores, v)), "zeroes keys")


@pytest.mark.parametrize("test", ["IsNaN", "IsInf"])
def test_a_guard_after_a_division_of_the_probabilities(test):
    g = Graph()
    q, k, v = g.qkv()
    weights = g.Div(g.Softmax(g.scores(q, k), axis=3), g.input("count", ["B", 1, "S", 1]))
    guarded = g.Where(getattr(g, test)(weights), 0.0, weights)
    left_alone(g.model(g.MatMul(guarded, v)), "not finite")
