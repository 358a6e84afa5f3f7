"""Faults that users have met in similar tools, as far as they concern the rewriter."""

import numpy as np
import pytest

from tests import corpus
from trt_fmha_plugin import CheckError, rewrite
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.ops.operators import AttentionSpec
from trt_fmha_plugin.runtime import support

from .building import BOOL, FLOAT, HALF, HEADS, INF, INT64, LOWEST, SIZE, Graph
from .checks import assert_same, fused_alike, left_alone, operators, plugin_nodes, run, specs

EMPTY_ROWS = "a query that sees no key gives zeros, not an average of V"


def only_output(model, feed):
    (output,) = run(model, feed).values()
    return output


def test_scores_beyond_fp16():
    g = Graph()
    q, k, v = g.qkv(16, 16, size=64)
    feed = g.feed(B=2) | dict.fromkeys("qk", np.full((2, HEADS, 16, 64), 40, np.float32))
    output = only_output(rewrite(g.model(g.weigh(g.scores(q, k), v)), strict=True).model, feed)
    mean = np.broadcast_to(feed["v"].mean(2, keepdims=True), output.shape)
    np.testing.assert_allclose(output, mean, atol=1e-3)


@pytest.mark.parametrize(("dtype", "fill"), [(HALF, -65504.0), (FLOAT, LOWEST), (FLOAT, -INF)])
def test_left_padding_under_a_causal_mask(dtype, fill):
    g = Graph(dtype=dtype)
    q, k, v = g.qkv()
    i, j = g.positions(q, k)
    seen = g.And(g.Not(g.Greater(j, i)), g.per_key(g.mask(dtype=BOOL)))
    model = g.model(g.weigh(g.Add(g.scores(q, k), g.Where(seen, 0.0, fill)), v))
    feed = g.feed(B=2, S=4) | {"mask": np.array([[0, 0, 1, 1]] * 2, bool)}
    feed["q"], feed["k"] = feed["q"] / 8 + 2, feed["k"] / 8 - 2.5
    output = only_output(rewrite(model, strict=True).model, feed)
    unpadded = {name: x[:, 2:] if name == "mask" else x[:, :, 2:] for name, x in feed.items()}
    assert not output[:, :, :2].any()
    np.testing.assert_allclose(output[:, :, 2:], only_output(model, unpadded), atol=2e-2)


@pytest.mark.parametrize(("fill", "guarded"), [(-INF, False), (-INF, True), (LOWEST, True)])
def test_a_row_that_the_mask_hides_wholly(fill, guarded):
    g = Graph()
    q, k, v = g.qkv(8, 8)
    weights = g.Softmax(g.Add(g.scores(q, k), g.Where(g.mask("mask", [8, 8], BOOL), 0.0, fill)))
    model = g.model(g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights) if guarded else weights, v))
    feed = g.feed(B=2)
    feed["mask"][3] = False
    report = rewrite(model, strict=True)
    output, expected = only_output(report.model, feed), only_output(model, feed)
    assert not output[:, :, 3].any()
    np.testing.assert_allclose(np.delete(output, 3, 2), np.delete(expected, 3, 2), atol=5e-3)
    assert (EMPTY_ROWS in report.blocks[0].notes) == (fill == LOWEST)


@pytest.mark.parametrize("lengths", [[5, 1], None])
def test_the_diagonal_of_the_attention_operator(lengths):
    g = Graph(24)
    q, k, v = g.qkv(2, 8, size=8)
    extra = ["", "", "", g.input("lengths", ["B"], INT64, lambda _: lengths)] if lengths else []
    fused = rewrite(g.model(g.Attention(q, k, v, *extra, is_causal=1)), strict=True).model
    feed = g.feed(B=2)
    feed["v"][:] = np.eye(8)
    seen = (only_output(fused, feed)[:, 0] != 0).sum(-1)
    assert seen.tolist() == ([[4, 5], [0, 1]] if lengths else [[1, 2], [1, 2]])


def test_masks_with_left_padding_and_holes():
    g = Graph()
    q, k, v = g.qkv()
    padding = g.Mul(g.Sub(1.0, g.Cast(g.per_key(g.mask()), to=FLOAT)), LOWEST)
    masks = np.array([[0, 0, 1, 1, 1, 1, 1, 1], [1, 0, 1, 0, 1, 1, 0, 0]])
    model = g.model(g.weigh(g.Add(g.scores(q, k), padding), v))
    assert fused_alike(model, [g.feed(B=2, S=8) | {"mask": masks}]).blocks[0].mask == "key mask"


def three_blocks():
    """A key transposed once, a computed scale, and probabilities that are an output."""
    g = Graph()
    x = g.input("x", ["B", "S", HEADS * SIZE])
    q, v = g.split(g.linear(x)), g.split(g.linear(x))
    keys = g.Transpose(g.Reshape(g.linear(x), [0, 0, HEADS, SIZE]), perm=[0, 2, 3, 1])
    q = g.weigh(g.Mul(g.MatMul(q, keys), 0.25), v)
    root = g.Sqrt(g.Cast(g.Slice(g.Shape(q), [-1], [4]), to=FLOAT))
    q = g.weigh(g.Div(g.scores(q, v, None), root), v)
    weights = g.Softmax(g.scores(q, v))
    return g.model(g.MatMul(weights, v), weights), g.feeds(), weights


def test_a_block_that_cannot_fuse_is_untouched_and_named(tmp_path):
    model, feeds, weights = three_blocks()
    report = fused_alike(model, feeds, 2)
    assert [block.status for block in report.blocks] == ["fused", "fused", "unfused"]
    assert report.blocks[2].blocking_node == weights
    assert report.model.graph.node[-4:] == model.graph.node[-4:]
    with pytest.raises(CheckError, match=weights):
        rewrite(model, tmp_path / "fused.onnx", strict=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["bert_ts14_eager_hf4", "bert_ts14_sdpa_hf4", "bert_dy18_sdpa", "vit_dy18_eager"]
)
def test_each_exporter_passes_the_strict_option(name):
    assert len(plugin_nodes(rewrite(corpus.path(name), strict=True).model)) == 2


def test_the_report_names_every_family_that_the_dispatcher_may_pick():
    g = Graph()
    q, k, v = (g.input(name, ["B", 12, "S" if name == "q" else "T", 32]) for name in "qkv")
    report = rewrite(g.model(g.weigh(g.scores(q, k), v)), strict=True)
    (node,) = plugin_nodes(report.model)
    spec = AttentionSpec.from_attributes(protos.attributes(node))
    for sm, words in zip((90, 80), report.blocks[0].family.split(", "), strict=True):
        picked = set()
        for batch, queries, keys in ((1, 16, 16), (64, 512, 512), (4, 1, 8192)):
            shapes = {name: (batch, 12, queries if name == "q" else keys, 32) for name in "qkv"}
            picked.add(support.plans(spec, "float16", shapes, sm)[0].variant.family)
        assert words == f"{' or '.join(sorted(picked))} (sm{sm})"


@pytest.mark.parametrize("masked", [False, True])
def test_one_projection_that_is_split_after_its_transpose(masked):
    g = Graph()
    packed = g.linear(g.input("x", ["B", 257, HEADS * SIZE]), columns=3 * HEADS * SIZE)
    parts = g.Transpose(g.Reshape(packed, [0, 0, 3, HEADS, SIZE]), perm=[2, 0, 3, 1, 4])
    q, k, v = (g.Squeeze(part, axes=[0]) for part in g.Split(parts, outputs=3))
    scores = g.scores(g.Mul(q, 0.25), k, None)
    if masked:
        scores = g.Where(g.per_key(g.mask("mask", ["B", 257], BOOL)), scores, -INF)
    report = fused_alike(g.model(g.merge(g.weigh(scores, v))), [g.feed(B=2)])
    (block,) = report.blocks
    assert (block.num_heads, block.head_size, bool(block.family)) == (HEADS, SIZE, True)
    assert not {"Split", "Transpose"} & set(operators(report.model))


@pytest.mark.parametrize(
    "shape",
    [
        [9, 9],
        [1, 1, 1, 9],
        ["B", 1, 1, 9],
        [1, HEADS, 9, 9],
        ["B", HEADS, 9, 9],
        [9],
        [HEADS, 9, 1],
    ],
)
def test_a_bias_is_not_expanded(shape):
    g = Graph()
    q, k, v = g.qkv(9, 9)
    model = g.model(g.weigh(g.Add(g.scores(q, k, None), g.input("bias", shape)), v))
    fused = fused_alike(model, g.feeds()).model
    assert specs(fused)[0].scale == 1
    assert not {"Expand", "Tile"} & set(operators(fused))


@pytest.mark.parametrize(
    ("size", "queries", "keys"), [(72, 1024, 1024), (40, 100, 77), (100, 9, 9), (26, 9, 5)]
)
def test_unusual_sizes(size, queries, keys):
    g = Graph()
    x, y = (g.input(name, ["B", n, HEADS * size]) for name, n in (("x", queries), ("y", keys)))
    q, k, v = (g.split(name, size=size) for name in (x, y, g.Neg(y)))
    fused_alike(g.model(g.merge(g.weigh(g.scores(q, k, size**-0.5), v))), [g.feed(B=1)])


def test_a_head_too_wide_is_refused_with_the_accepted_sizes():
    g = Graph()
    q, k, v = g.qkv(size=520)
    left_alone(g.model(g.weigh(g.scores(q, k), v)), "up to 512: leave this block")


@pytest.mark.parametrize("choice", [{"skip": [0]}, {"only": ["1"]}, {"only": "*/layer.1/*"}])
def test_one_layer_can_be_left_out_to_locate_a_fault(choice):
    name = "bert_ts14_eager_hf4"
    report = rewrite(corpus.path(name), strict=True, **choice)
    assert [block.status for block in report.blocks] == ["skipped", "fused"]
    assert_same(corpus.model(name), report.model, corpus.feeds(name))
