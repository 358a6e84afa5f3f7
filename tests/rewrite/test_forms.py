"""Spellings of attention that the corpus lacks, and the places where a block can stand."""

import numpy as np
import pytest
from onnx import helper

from trt_fmha_plugin import rewrite

from .building import BOOL, FLOAT, HEADS, INF, INT64, SIZE, Graph
from .checks import fused_alike, left_alone, operators, specs

WIDTH = HEADS * SIZE


@pytest.mark.parametrize("opset", range(11, 25))
def test_every_opset(opset):
    g = Graph(opset)
    x, mask = g.input("x", ["B", "S", WIDTH]), g.per_key(g.mask())

    def masked(scores):
        i, j = g.positions(scores, scores)
        padding = g.Mul(g.Sub(1.0, g.Cast(mask, to=FLOAT)), -1e9)
        return g.Add(g.Where(g.Greater(j, i), -INF, scores), padding)

    report = fused_alike(g.model(g.layer(x, masked)), g.feeds())
    assert report.blocks[0].mask == "causal, key mask"


def test_an_older_opset_is_refused():
    g = Graph(10)
    left_alone(g.model(g.layer(g.input("x", ["B", "S", WIDTH]))), "opset")


@pytest.mark.parametrize(
    ("first", "axis", "second"),
    [
        ("bqhd,bkhd->bhqk", -1, "bhqk,bkhd->bqhd"),
        ("bihd,bjhd->bijh", 2, "bijh,bjhd->bihd"),
        ("...qhd,...khd->...hkq", -2, "...hkq,...khd->...hqd"),
    ],
)
def test_einsum(first, axis, second):
    g = Graph()
    q, k, v = (g.input(x, ["B", n, HEADS, SIZE]) for x, n in zip("qkv", "STT", strict=True))
    weights = g.Softmax(g.Einsum(q, k, equation=first), axis=axis)
    report = fused_alike(g.model(g.Einsum(weights, v, equation=second)), g.feeds())
    assert specs(report.model)[0].q_layout == "bshd"


def test_onnx_runtimes_fused_products():
    g, domain = Graph(), "com.microsoft"
    q, k, v = (g.input(x, [n, "B", SIZE]) for x, n in zip("qkv", "STT", strict=True))
    scores = g.FusedMatMul(q, k, transBatchA=1, transBatchB=1, transB=1, alpha=0.25, domain=domain)
    output = g.FusedMatMul(g.Softmax(scores), v, transBatchB=1, domain=domain)
    fused_alike(g.model(output), g.feeds())


def test_channels_first_as_in_diffusion_models():
    g = Graph()
    image = g.Conv(g.input("x", ["B", 4, "S", "T"]), g.rng.standard_normal((96, 4, 1, 1)) / 2)
    q, k, v = g.Split(g.Reshape(image, [0, HEADS, 3 * SIZE, -1]), axis=2, outputs=3)
    weights = g.Softmax(g.MatMul(g.Transpose(q, perm=[0, 1, 3, 2]), k), axis=3)
    fused_alike(g.model(g.MatMul(v, g.Transpose(weights, perm=[0, 1, 3, 2]))), g.feeds())


def test_learned_keys_have_heads_and_a_weight_matrix_has_none():
    g = Graph()
    q = g.input("q", ["B", HEADS, "S", SIZE])
    k, v = (g.rng.standard_normal((1, HEADS, 5, SIZE)) for _ in "kv")
    fused_alike(g.model(g.weigh(g.scores(q, k), v)), g.feeds())
    g = Graph()
    q = g.input("q", ["B", HEADS, "S", SIZE])
    report = rewrite(g.model(g.weigh(g.MatMul(q, k[0, 0].T), v[0, 0])))
    assert report.blocks[0].status == "other"


def test_matrices_without_batch_or_heads():
    g = Graph()
    q, k, v = (g.input(x, [n, SIZE]) for x, n in zip("qkv", "STT", strict=True))
    weights = g.Softmax(g.Gemm(q, k, transB=1, alpha=0.25), axis=1)
    fused_alike(g.model(g.Gemm(weights, v)), g.feeds())


@pytest.mark.parametrize(("axis", "key_heads"), [(2, 2), (1, None)])
def test_only_neighbouring_heads_share_a_key_head(axis, key_heads):
    g = Graph()
    q = g.input("q", ["B", 6, "S", SIZE])
    copies = [3 if place == axis else 1 for place in range(5)]
    k, v = (
        g.Reshape(
            g.Expand(g.Unsqueeze(g.input(x, ["B", 2, "T", SIZE]), axes=[axis]), copies),
            [0, 6, -1, SIZE],
        )
        for x in "kv"
    )
    (block,) = fused_alike(g.model(g.weigh(g.scores(q, k), v)), g.feeds()).blocks
    assert key_heads in (None, block.num_kv_heads)


@pytest.mark.parametrize(
    ("repeat", "key_heads"),
    [
        (lambda g, x: g.Gather(x, [0, 0, 1, 1], axis=1), 2),
        (lambda g, x: g.Gather(x, [0, 1, 1, 1], axis=1), 4),
        (lambda g, x: g.Concat(*(g.Unsqueeze(x, axes=[2]) for _ in range(2)), axis=2), 2),
        (lambda g, x: g.Concat(*(g.Unsqueeze(y, axes=[2]) for y in (x, g.Neg(x))), axis=2), 4),
        (lambda g, x: g.Concat(x, x, axis=1), 4),
    ],
)
def test_key_heads_repeated_by_index_or_by_stacking(repeat, key_heads):
    g = Graph()
    q = g.input("q", ["B", 4, "S", SIZE])
    k, v = (g.Reshape(repeat(g, g.input(x, ["B", 2, "T", SIZE])), [0, 4, -1, SIZE]) for x in "kv")
    (block,) = fused_alike(g.model(g.weigh(g.scores(q, k), v)), g.feeds()).blocks
    assert block.num_kv_heads == key_heads


def test_lengths_that_a_split_takes_from_a_shape():
    g = Graph()
    q = g.input("q", ["B", 4, "S", SIZE])

    def repeated(x):
        batch, heads, tokens, size = g.Split(g.Shape(x), outputs=4)
        copies = g.Expand(
            g.Unsqueeze(x, axes=[2]), g.Concat(batch, heads, [2], tokens, size, axis=0)
        )
        return g.Reshape(copies, g.Concat(batch, g.Mul(heads, 2), tokens, size, axis=0))

    k, v = (repeated(g.input(x, ["B", 2, "T", SIZE])) for x in "kv")
    (block,) = fused_alike(g.model(g.weigh(g.scores(q, k), v)), g.feeds()).blocks
    assert block.num_kv_heads == 2


def test_a_bias_added_on_a_grid_of_keys():
    g = Graph()
    q, k, v = g.qkv(6, 6)
    grid = g.Reshape(g.scores(q, k), [0, HEADS, 6, 2, 3])
    for name, shape in (("rows", [2, 1]), ("columns", [1, 3])):
        grid = g.Add(grid, g.input(name, ["B", HEADS, 6, *shape]))
    report = fused_alike(g.model(g.weigh(g.Reshape(grid, [0, HEADS, 6, 6]), v)), g.feeds())
    assert "MatMul" not in operators(report.model)


def spelt_out(g, x):
    weights = g.Exp(g.Sub(x, g.ReduceMax(x, axes=[3])))
    return g.Div(weights, g.ReduceSum(weights, axes=[3]))


def reduced(g, op, x, axis):
    """Over the keys, with a new axis of 1 at `axis`."""
    return g.Unsqueeze(getattr(g, op)(x, axes=[3], keepdims=0), axes=[axis])


def without_nan(g, x):
    weights = g.Softmax(x)
    weights = g.Where(g.IsNaN(weights), 0.0, weights)
    return g.Where(g.And(g.IsInf(weights), g.Greater(weights, 0.0)), 1e38, weights)


@pytest.mark.parametrize(
    "softmax",
    [
        spelt_out,
        without_nan,
        lambda g, x: g.Exp(g.LogSoftmax(x)),
        lambda g, x: g.Exp(g.Sub(x, g.ReduceLogSumExp(x, axes=[3]))),
        lambda g, x: g.Div(e := g.Exp(x), reduced(g, "ReduceSum", e, 3)),
        lambda g, x: g.Softmax(
            g.Mul(g.Sub(y := g.Div(x, 32.0), reduced(g, "ReduceMax", y, 3)), 32.0)
        ),
        lambda g, x: g.Div(g.Softmax(x), 2.0),
        lambda g, x: g.Where(g.mask("rows", ["B", 1, "S", 1], BOOL), g.Softmax(x), 0.0),
        lambda g, x: g.Where(g.Greater(g.input("rows", ["S", 1]), 0.0), 0.0, g.Softmax(x)),
        lambda g, x: g.Dropout(g.Softmax(x), 0.1),
        lambda g, x: g.Dropout(g.Softmax(x), 0.1, False),
        lambda g, x: g.Mul(g.Softmax(x), np.array([0.0, 2.0]).reshape(HEADS, 1, 1)),
        lambda g, x: g.Softmax(g.Mul(x, np.array([0.5, 2.0]).reshape(HEADS, 1, 1))),
        lambda g, x: g.Softmax(g.Mul(x, -1.0)),
        lambda g, x: g.Softmax(g.Sum(g.input("bias", ["S", "T"]), x)),
    ],
)
def test_around_the_softmax(softmax):
    g = Graph()
    q, k, v = g.qkv("S", "T")
    report = fused_alike(g.model(g.MatMul(softmax(g, g.scores(q, k)), v)), g.feeds())
    assert "MatMul" not in operators(report.model)


@pytest.mark.parametrize(
    ("softmax", "reason"),
    [
        (lambda g, x: g.Dropout(g.Softmax(x), 0.1, True), "Dropout"),
        (lambda g, x: g.Softmax(x, axis=1), "keys"),
        (lambda g, x: g.Add(g.Softmax(x), 0.1), "Add"),
        (lambda g, x: g.Conv(g.Softmax(x), np.ones((HEADS, HEADS, 1, 1))), "Conv"),
        (lambda g, x: g.Where(g.Greater(p := g.Softmax(x), 0.2), 0.0, p), "also reads"),
        (lambda g, x: g.Where(g.IsNaN(p := g.Softmax(x)), 0.5, p), "Where"),
        (lambda g, x: g.Div(e := g.Exp(x), g.ReduceSum(e, axes=[2])), "does not sum"),
        (lambda g, x: g.Div(e := g.Exp(x), reduced(g, "ReduceSum", e, 2)), "another axis"),
        (lambda g, x: g.Softmax(g.Sub(x, reduced(g, "ReduceMax", x, 2))), "also reads"),
        (lambda g, x: g.Div(g.Softmax(x), g.input("by_key", ["S"])), "Div changes"),
        (lambda g, x: g.Softmax(g.Div(g.input("bias", ["S", "S"]), x)), "divides by the scores"),
        (lambda g, x: g.Softmax(g.Neg(g.Max(x, 1e4))), "limits"),
    ],
)
def test_near_misses(softmax, reason):
    g = Graph()
    q, k, v = g.qkv()
    left_alone(g.model(g.MatMul(softmax(g, g.scores(q, k)), v)), reason)


@pytest.mark.parametrize("axis", [3, 2])
def test_a_division_after_the_second_product(axis):
    g = Graph()
    q, k, v = g.qkv(SIZE, SIZE)
    weights = g.Exp(g.scores(q, k))
    model = g.model(g.Div(g.MatMul(weights, v), g.ReduceSum(weights, axes=[axis])))
    if axis == 3:
        assert "MatMul" not in operators(fused_alike(model, g.feeds()).model)
    else:
        left_alone(model, "inner axis")


@pytest.mark.parametrize(
    ("change", "scale"),
    [
        (lambda g, x, bias: g.Sub(bias, x), -0.25),
        (lambda g, x, bias: g.Neg(g.Add(x, bias)), -0.25),
        (lambda g, x, bias: g.Div(g.Sub(bias, x), -2.0), 0.125),
        (lambda g, x, bias: g.Sub(bias, g.Mul(g.Tanh(x), 3.0)), -0.75),
        (lambda g, x, bias: g.Sub(g.ReduceMax(x, axes=[3]), x), -0.25),
        (
            lambda g, x, bias: g.Neg(g.Where(g.per_key(g.mask("m", ["B", "T+1"], BOOL)), x, INF)),
            -0.25,
        ),
        (lambda g, x, bias: g.Sub(g.Concat(g.input("b", ["T"]), [1.0], axis=0), x), -0.25),
    ],
)
def test_negated_scores(change, scale):
    g = Graph()
    q, k, v = g.qkv("S", "T+1")
    bias = g.input("bias", [1, "T+1"])
    report = fused_alike(g.model(g.weigh(change(g, g.scores(q, k), bias), v)), g.feeds())
    assert specs(report.model)[0].scale == pytest.approx(scale)


def test_weights_from_a_projection_are_not_attention():
    g = Graph()
    x = g.input("x", ["B", "S", WIDTH])
    weights = g.Softmax(g.Transpose(g.linear(x, columns=3), perm=[0, 2, 1]), axis=2)
    (block,) = rewrite(g.model(g.MatMul(weights, x))).blocks
    assert block.status == "other"
    assert "projection" in block.reason


def test_a_batch_of_one_that_broadcasts_over_tokens_is_not_taken_for_their_number():
    g = Graph()
    x = g.input("x", ["B", "S", WIDTH])
    x = g.Add(
        x, g.Unsqueeze(g.Slice(g.ReduceMean(x, axes=[1], keepdims=0), [0], [1], [1]), axes=[0])
    )
    table = g.rng.standard_normal((20, 20))
    ends = g.Gather(g.Shape(x), [1, 1])
    model = g.model(g.layer(x, lambda scores: g.Add(scores, g.Slice(table, [0, 0], ends))))
    fused_alike(model, [g.feed(B=1, S=7)])


def test_two_sequences_that_attend_to_each_other():
    g = Graph()
    q, k, v = g.qkv("S", "T")
    scores = g.scores(q, k)
    outputs = g.weigh(scores, v), g.weigh(g.Transpose(scores, perm=[0, 1, 3, 2]), q)
    assert "MatMul" not in operators(fused_alike(g.model(*outputs), g.feeds(), 2).model)


@pytest.mark.parametrize("pack", [True, False])
def test_projections_are_packed_unless_told_otherwise(pack):
    g = Graph()
    model = g.model(g.layer(g.input("x", ["B", "S", WIDTH])))
    fused = fused_alike(model, g.feeds(), pack_qkv=pack).model
    assert (operators(fused)["MatMul"], operators(fused)["Transpose"]) == (2 if pack else 4, 0)


def test_an_unknown_operator_before_the_block():
    g = Graph()
    q, k, v = g.qkv()
    turned = g.Rotate(q, domain="custom")
    model = g.model(g.weigh(g.scores(turned, k), v))
    model.graph.value_info.append(
        helper.make_tensor_value_info(turned, FLOAT, ["B", HEADS, "S", SIZE])
    )
    report = rewrite(model, strict=True)
    assert report.blocks[0].num_heads == HEADS
    assert "custom.Rotate" in report.warnings[0]


@pytest.mark.parametrize("custom", [True, False])
def test_an_unknown_operator_is_named_where_it_hides_the_head_size(custom):
    g = Graph()
    x = g.input("x", ["B", HEADS, "S", SIZE if custom else "P"])
    x = g.Cast(g.Rotate(x, domain="custom"), to=FLOAT) if custom else x
    x = g.Reshape(x, g.Concat([0, HEADS], g.Slice(g.Shape(x), [2], [3]), [-1], axis=0))
    block = left_alone(g.model(g.weigh(g.scores(x, x), x)), "head size")
    assert ("custom.Rotate" in block.reason) == custom


def test_both_branches_of_an_if():
    g = Graph()
    x, seen = g.input("x", ["B", "S", WIDTH]), g.per_key(g.mask(dtype=BOOL))
    plain, masked = Graph(seed=1), Graph(seed=2)
    output = g.If(
        g.input("flag", [], BOOL, lambda _: True),
        then_branch=plain.graph(plain.layer(x)),
        else_branch=masked.graph(masked.layer(x, lambda s: masked.Where(seen, s, -INF))),
    )
    feeds = [feed | {"flag": np.array(flag)} for feed in g.feeds() for flag in (True, False)]
    report = fused_alike(g.model(g.layer(output)), feeds, 3)
    assert sorted(block.mask for block in report.blocks) == ["key mask", "none", "none"]


@pytest.mark.parametrize("shape", [None, ["B", "S", WIDTH]])
def test_the_body_of_a_loop(shape):
    g, body = Graph(), Graph()
    body.input("step", [], INT64)
    going = body.Identity(body.input("going", [], BOOL))
    state = body.layer(body.input("state", shape))
    x = g.input("x", ["B", "S", WIDTH])
    fused_alike(g.model(g.Loop(3, True, x, body=body.graph((going, BOOL), state))), g.feeds())


def test_a_function_called_with_different_scales():
    g, body = Graph(), Graph()
    scale = body.Constant()
    body.nodes[0].attribute.add(name="value_float", ref_attr_name="scale", type=1)
    output = body.weigh(body.scores("a", "b", scale), "c")
    q, k, v = g.qkv()
    model = g.model(
        g.Block(g.Block(q, k, v, domain="own", scale=0.1), k, v, domain="own", scale=0.3)
    )
    imports = [helper.make_opsetid("", 17)]
    model.functions.append(
        helper.make_function("own", "Block", list("abc"), [output], body.nodes, imports, ["scale"])
    )
    report = fused_alike(model, g.feeds(), 2)
    assert [spec.scale for spec in specs(report.model)] == pytest.approx([0.1, 0.3])


def test_an_initializer_that_is_an_input_is_no_constant():
    g = Graph()
    q, k, v = g.qkv()
    scale = g.input(g.constant(0.25), [], make=lambda _: 0.7)
    fused_alike(g.model(g.weigh(g.scores(q, k, scale), v)), g.feeds())
