"""Any dynamic axis of a mask, a bias or an operand may be 1 at run time, and broadcast."""

import itertools

import numpy as np
import pytest
from onnx import helper

from trt_fmha_plugin import InputError, rewrite
from trt_fmha_plugin.runtime.model import build_layer

from .building import BOOL, FLOAT, HEADS, INF, INT64, SIZE, Graph
from .checks import fused_alike, operators, plugin_nodes, run

WHOLE = {"B": 3, "S": 5, "T": 7, "b": 3, "h": HEADS, "s": 5, "t": 7}


def each_one(g, axes, **sizes):
    """Feeds in which every subset of the axes is 1."""
    subsets = (x for n in range(len(axes) + 1) for x in itertools.combinations(axes, n))
    return [g.feed(**WHOLE | sizes | dict.fromkeys(subset, 1)) for subset in subsets]


def causal(g, q, k):
    i, j = g.positions(q, k)
    return g.Not(g.Greater(j, i))


def tokens(g):
    return g.per_key(g.mask("mask", ["b", "t"], BOOL))


def square(g):
    return g.mask("mask", ["b", "h", "s", "t"], BOOL)


def own_positions(g):
    mask = square(g)
    i, j = (g.Range(0, g.length(mask, axis), 1) for axis in (2, 3))
    return g.And(mask, g.Less(j, g.Add(g.Unsqueeze(i, axes=[1]), 2)))


def to_scores(g, x, q, k):
    return g.Expand(x, g.Concat(g.Slice(g.Shape(q), [0], [3]), g.Gather(g.Shape(k), [2]), axis=0))


MASKS = {
    "keys": ("bt", lambda g, q, k: tokens(g)),
    "square": ("bhst", lambda g, q, k: square(g)),
    "causal keys": ("bt", lambda g, q, k: g.And(tokens(g), causal(g, q, k))),
    "causal or keys": ("bt", lambda g, q, k: g.Or(tokens(g), causal(g, q, k))),
    "expanded": ("bt", lambda g, q, k: to_scores(g, tokens(g), q, k)),
    "triangle": ("st", lambda g, q, k: g.Trilu(square(g), upper=0)),
    "triangle of all heads": ("st", lambda g, q, k: g.Trilu(g.mask("m", "st", BOOL), upper=0)),
    "its own positions": ("st", lambda g, q, k: own_positions(g)),
    "sliced": ("t", lambda g, q, k: g.Slice(tokens(g), [0], g.Gather(g.Shape(k), [2]), [3])),
    "one row": ("st", lambda g, q, k: g.Slice(to_scores(g, square(g), q, k), [2], [3], [2])),
    "merged heads": (
        "st",
        lambda g, q, k: g.Reshape(
            m := g.mask("mask", [3 * HEADS, "s", "t"], BOOL),
            g.Concat([3, HEADS], g.Slice(g.Shape(m), [1], [3]), axis=0),
        ),
    ),
    "stored triangle": (
        "st",
        lambda g, q, k: g.Slice(
            np.tri(16, dtype=bool), [0, 0], g.Gather(g.Shape(square(g)), [2, 3])
        ),
    ),
}


def with_shared_names(model):
    """The axes of masks take the names of those of Q and K."""
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in ("b", "s", "t"):
                dim.dim_param = dim.dim_param.upper()
    return model


@pytest.mark.parametrize("name", sorted(MASKS.keys() - {"merged heads"}))
def test_a_mask_whose_axes_have_the_names_of_the_operands(name):
    g, (axes, condition) = Graph(), MASKS[name]
    q, k, v = g.qkv("S", "T")
    model = g.model(g.weigh(g.Where(condition(g, q, k), g.scores(q, k), -INF), v))
    (block,) = fused_alike(with_shared_names(model), each_one(g, axes)).blocks
    assert not any("copies" in note for note in block.notes)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask(name, adds):
    g, (axes, condition) = Graph(), MASKS[name]
    q, k, v = g.qkv("S", "T")
    seen, scores = condition(g, q, k), g.scores(q, k)
    scores = g.Add(scores, g.Where(seen, 0.0, -INF)) if adds else g.Where(seen, scores, -INF)
    fused_alike(g.model(g.weigh(scores, v)), each_one(g, axes))


@pytest.mark.parametrize("right_padded", [False, True])
@pytest.mark.parametrize("keys", ["T", 7])
def test_a_key_mask_that_has_the_keys_names(keys, right_padded):
    g = Graph()
    q, k, v = g.qkv("S", keys)
    mask = g.input("mask", ["B", "T"], INT64, np.ones)
    padding = g.Mul(g.Sub(1.0, g.Cast(g.per_key(mask), to=FLOAT)), -1e9)
    feeds = [g.feed(**WHOLE) | {"mask": np.ones(shape, np.int64)} for shape in ((1, 1), (3, 1))]
    model = g.model(g.weigh(g.Add(g.scores(q, k), padding), v))
    fused_alike(model, feeds, right_padded=right_padded)


def test_a_bias_and_a_mask_of_grouped_heads():
    g = Graph()
    q = g.input("q", ["B", 4, "S", SIZE])
    k, v = (g.Gather(g.input(x, ["B", 2, "T", SIZE]), [0, 0, 1, 1], axis=1) for x in "kv")
    scores = g.Add(g.scores(q, k), g.input("bias", ["b", "h", "s", "t"]))
    fused_alike(g.model(g.weigh(g.Where(square(g), scores, -INF), v)), each_one(g, "bhst", h=4))


def test_slopes_of_one_head():
    g = Graph()
    q, k, v = g.qkv("S", "S")
    distance = g.Abs(g.Cast(g.Sub(*g.positions(q, k)), to=FLOAT))
    scores = g.Sub(g.scores(q, k), g.Mul(distance, g.input("slopes", ["h", 1, 1])))
    fused_alike(g.model(g.weigh(scores, v)), each_one(g, "h"))


@pytest.mark.parametrize("heads", [HEADS, "H"])
@pytest.mark.parametrize("part", "qkv")
def test_an_operand(part, heads):
    g = Graph()
    q, k, v = (
        g.input(x, [*(("b", "h") if x == part else ("B", heads)), n, SIZE])
        for x, n in zip("qkv", "STT", strict=True)
    )
    model = g.model(g.weigh(g.Where(causal(g, q, k), g.scores(q, k), -INF), v))
    (block,) = fused_alike(model, each_one(g, "bhB", H=HEADS)).blocks
    assert "same name" in block.notes[-1]


def test_a_mask_that_is_larger_than_the_operands():
    g = Graph()
    seen = square(g)
    model = g.model(g.layer(g.input("x", ["B", "S", 32]), lambda x: g.Where(seen, x, -INF)))
    fused_alike(model, [*each_one(g, "Bb", t=5), g.feed(**WHOLE | {"S": 1, "t": 1})])


def test_one_causal_row_that_a_later_bias_broadcasts():
    g = Graph()
    q, k, v = g.qkv("S", "T")
    scores = g.Add(g.Where(causal(g, q, k), g.scores(q, k), -INF), g.input("bias", ["s", "t"]))
    fused_alike(g.model(g.weigh(scores, v)), each_one(g, "Sst"))


def test_keys_that_the_graph_expands_to_the_batch():
    g = Graph()
    q, memory = g.input("q", ["B", HEADS, "S", SIZE]), g.input("k", ["b", HEADS, "T", SIZE])
    k = g.Expand(memory, g.Concat(g.Slice(g.Shape(q), [0], [1]), [1, 1, 1], axis=0))
    fused_alike(g.model(g.weigh(g.scores(q, k), k)), each_one(g, "bB"))


def test_operands_whose_axes_have_one_name_are_not_copied():
    g = Graph()
    q, k, v = g.qkv("S", "T")
    report = fused_alike(g.model(g.weigh(g.scores(q, k), v)), g.feeds())
    assert set(operators(report.model)) == {"Cast", "FmhaAttention"}


@pytest.mark.parametrize("corner", ["top left", "bottom right"])
@pytest.mark.parametrize("meeting", ["before", "in the mask"])
def test_queries_and_keys_that_meet_in_a_broadcast_are_not_taken_for_equally_many(meeting, corner):
    g = Graph()
    q, k, v = g.qkv("S", "T")
    i, j = g.positions(q, k)
    if corner == "bottom right":
        i = g.Add(i, g.Abs(g.Sub(g.length(k), g.length(q))))
    seen, others = g.Not(g.Greater(j, i)), [g.Add(q, k)]
    if meeting == "in the mask":
        seen, others = g.And(seen, g.Not(g.Less(i, g.Transpose(j)))), []
    model = g.model(g.weigh(g.Where(seen, g.scores(q, k), -INF), v), *others)
    sizes = [(3, 1), (3, 3)] + [(1, 3)] * (meeting == "before")
    fused_alike(model, [g.feed(B=2, S=queries, T=keys) for queries, keys in sizes])


@pytest.mark.parametrize("from_the_end", [False, True])
def test_the_last_rows_of_a_triangle_that_has_fewer_than_the_queries(from_the_end):
    g = Graph()
    q, k, v = g.qkv("S", "T")
    queries, keys = (g.Gather(g.Shape(x), [2]) for x in (q, k))
    start = g.Neg(queries) if from_the_end else g.Sub(keys, queries)
    seen = g.Slice(causal(g, k, k), start, [2**62], [0])
    model = g.model(g.weigh(g.Where(seen, g.scores(q, k), -INF), v))
    fused_alike(model, [g.feed(B=2, S=3, T=5), g.feed(B=2, S=3, T=1)])


@pytest.mark.parametrize("is_bias", [False, True])
def test_a_stored_table_that_is_cut_from_its_end(is_bias):
    g = Graph()
    x = g.input("x", ["B", "S", HEADS * SIZE])
    start = g.Neg(g.Slice(g.Shape(x), [1], [2]))
    table = np.random.default_rng(0).normal(size=(12, 12)) if is_bias else np.tri(12)
    part = g.Slice(table.astype(np.float32), g.Concat(start, start, axis=0), [2**63 - 1] * 2)
    y = g.layer(x, lambda s: g.Add(s, part) if is_bias else g.Where(g.Equal(part, 0.0), -INF, s))
    fused_alike(g.model(y), [g.feed(B=2, S=length) for length in (1, 5, 12)])


def test_a_stored_table_whose_stops_are_below_zero():
    g = Graph()
    q, k, v = g.qkv("S", "T")
    stops = g.Sub(g.Concat(*(g.Gather(g.Shape(x), [2]) for x in (q, k)), axis=0), 12)
    table = np.random.default_rng(0).normal(size=(12, 12)).astype(np.float32)
    model = g.model(g.weigh(g.Add(g.scores(q, k), g.Slice(table, [0, 0], stops)), v))
    fused_alike(model, [g.feed(B=2, S=3, T=5), g.feed(B=2, S=11, T=1)])


def test_the_plugin_refuses_a_short_mask_in_which_the_keys_are_counted():
    g = Graph()
    q, k, v = g.qkv("S", "T")
    mask = tokens(g)
    j, (i, _) = g.Range(0, g.length(mask, 3), 1), g.positions(q, k)
    model = g.model(g.weigh(g.Where(g.And(mask, g.Not(g.Greater(j, i))), g.scores(q, k), -INF), v))
    assert fused_alike(model, each_one(g, "b")).blocks[0].mask == "causal (top left), key mask"
    (node,) = plugin_nodes(rewrite(model).model)
    feed = g.feed(**WHOLE | {"t": 1})
    arrays = [*(feed[name].astype(np.float16) for name in "qkv"), feed["mask"].astype(np.int32)]
    with pytest.raises(InputError, match="'key_mask' has the shape"):
        build_layer(node, arrays).create_context().set_shapes([array.shape for array in arrays])


@pytest.mark.parametrize("rename", [with_shared_names, lambda model: model])
@pytest.mark.parametrize("form", ["key mask", "lengths", "packed mask", "two masks"])
def test_every_form_refuses_a_short_mask_in_which_the_keys_are_counted(form, rename):
    g = Graph()
    q, k, v = g.qkv("S", "T")
    mask = g.per_key(g.input("mask", ["b", "t"], BOOL, np.ones))
    j, (i, _) = g.Range(0, g.length(mask, 3), 1), g.positions(q, k)
    seen = (g.Or if form == "packed mask" else g.And)(mask, g.Not(g.Greater(j, i)))
    if form == "two masks":
        seen = g.And(seen, g.per_key(g.mask("other", ["B", "T"], BOOL)))
    model = rename(g.model(g.weigh(g.Where(seen, g.scores(q, k), -INF), v)))
    fused = fused_alike(model, each_one(g, "b"), right_padded=form == "lengths").model
    with pytest.raises(InputError, match="Reshape"):
        run(fused, g.feed(**WHOLE | {"t": 1}))


BY_ROWS = {
    "a comparison": lambda g, q, k, rows: g.Or(causal(g, q, k), g.Equal(rows, g.length(q))),
    "a diagonal": lambda g, q, k, rows: g.Not(
        g.Greater((ij := g.positions(q, k))[1], g.Add(ij[0], g.Sub(g.length(q), rows)))
    ),
    "a triangle": lambda g, q, k, rows: g.Trilu(
        to_scores(g, np.array(True), q, k), g.Sub(g.length(q), rows), upper=0
    ),
}


@pytest.mark.parametrize("use", BY_ROWS)
def test_the_length_of_a_bias_as_a_number(use):
    g = Graph()
    q, k, v = g.qkv()
    bias = g.input("bias", ["B", 1, "s", "S"])
    shown = BY_ROWS[use](g, q, k, g.length(bias))
    model = g.model(g.weigh(g.Where(shown, g.Add(g.scores(q, k), bias), -INF), v))
    fused_alike(model, each_one(g, "s"))


def test_the_shape_of_scores_that_a_bias_then_broadcasts():
    g = Graph()
    q, k, v = g.qkv()
    scores = g.scores(q, k)
    out = g.weigh(g.Add(scores, g.input("bias", ["b", 1, 1, "S"])), v)
    fused_alike(g.model(out, g.Cast(g.Shape(scores), to=FLOAT)), each_one(g, "Bb"))


def test_an_input_that_broadcasts_against_a_pooled_length():
    g = Graph()
    pooled = g.AveragePool(g.input("x", ["B", SIZE, "S"]), kernel_shape=[2], strides=[2])
    context = g.input("context", ["B", 1, "T", SIZE])
    q = g.Add(g.Unsqueeze(g.Transpose(pooled, perm=[0, 2, 1]), axes=[1]), context)
    scores = g.Where(causal(g, q, context), g.scores(q, context), -INF)
    fused_alike(g.model(g.weigh(scores, context)), each_one(g, "T", S=14))


def test_blocks_of_other_lengths_share_a_mask_of_one_key():
    g = Graph()
    q, k, _ = g.qkv()
    other, mask = g.input("other", ["B", HEADS, "T", SIZE]), g.mask("mask", ["B", 1, 1, "t"], BOOL)
    outputs = [g.weigh(g.Where(mask, g.scores(q, x), -INF), x) for x in (k, other)]
    fused_alike(g.model(*outputs), [g.feed(B=2, S=9, T=5, t=1), g.feed(B=2, S=4, T=4, t=4)], 2)


def test_a_declared_length_is_that_of_the_input_that_it_meets():
    g = Graph()
    x, other = (g.input(name, ["B", HEADS, "S", SIZE]) for name in ("x", "other"))
    made = g.Custom(x, domain="custom")
    model = g.model(g.weigh(g.scores(g.Add(made, other), x), x))
    model.graph.value_info.append(
        helper.make_tensor_value_info(made, FLOAT, ["B", HEADS, "S", SIZE])
    )
    (block,) = rewrite(model).blocks
    assert block.fused and not block.notes
