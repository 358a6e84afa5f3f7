"""Encoders from ONNX Runtime's transformer optimiser, as optimum's -O2 to -O4 make them."""

import functools

import numpy as np
import pytest

from tests import corpus
from tests.runtime.test_engine import rtx  # noqa: F401 (a fixture)
from trt_fmha_plugin import build_engine, expand, rewrite, verify
from trt_fmha_plugin.graph.unpadded import read_unpadded
from trt_fmha_plugin.runtime.engine_run import is_engine
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.verification.rows import row_errors

from .building import BOOL, INT32, LOWEST
from .checks import EXACT, HALF, fused_alike, operators, specs, unrounded
from .encoders import MASKS, RIGHT, WIDTH, Encoder, assert_same, unpadded_alike

optimizer = pytest.importorskip("onnxruntime.transformers.optimizer")
SOURCE = "bert_ts14_eager_hf4"


@functools.cache
def optimised(level, embeddings, lengths):
    """Level 3 approximates Gelu, and level 4 is FP16 as well."""
    options = optimizer.FusionOptions("bert")
    options.enable_gelu_approximation = level >= 3
    options.enable_embed_layer_norm = embeddings
    options.use_raw_attention_mask(not lengths)
    found = optimizer.optimize_model(
        corpus.model(SOURCE), optimization_options=options, opt_level=0
    )
    if level == 4:
        found.convert_float_to_float16(keep_io_types=True)
    made = operators(found.model)
    assert made["Attention"] and made["SkipLayerNormalization"]
    assert made["FastGelu" if level >= 3 else "BiasGelu"]
    assert made["EmbedLayerNormalization"] == embeddings
    return found.model


def feed_with(mask):
    rng = np.random.default_rng(0)
    feed = {name: rng.choice(x.ravel(), mask.shape) for name, x in corpus.feed(SOURCE).items()}
    return feed | {"attention_mask": mask}


@pytest.mark.parametrize("level", [2, 3, 4])
@pytest.mark.parametrize("embeddings", [False, True])
@pytest.mark.parametrize("lengths", [False, True])
def test_it_is_unpadded_with_the_same_result(level, embeddings, lengths):
    model, feed = optimised(level, embeddings, lengths), feed_with(RIGHT if lengths else MASKS)
    report = rewrite(model, unpad=True, right_padded=lengths, strict=True)
    assert (report.unpadding.share, report.warnings) == (1, ())
    assert all("q_offsets" in spec.inputs for spec in specs(report.model))
    assert {node.domain for node in report.model.graph.node} == {"", "trt.plugins"}
    unpadded, expected = read_unpadded(report.model), CpuSession(model).run(feed)
    ours = CpuSession(expand(report.model if level == 4 else unrounded(report.model)))
    found = unpadded.aligned(feed, ours.run(unpadded.complete(feed)), expected)
    for name, array in expected.items():
        assert row_errors(found[name], array).max() < (HALF if level == 4 else EXACT), name


@pytest.mark.parametrize("embeddings", [False, True])
def test_lengths_need_the_promise_of_right_padding(embeddings):
    """With padding elsewhere, the optimised model attends to it."""
    unpadding = rewrite(optimised(2, embeddings, True), unpad=True).unpadding
    assert not unpadding.done
    assert "--right-padded" in unpadding.reason


@pytest.mark.parametrize("lengths", [False, True])
def test_it_verifies_and_builds(lengths, rtx, tmp_path):  # noqa: F811
    model = optimised(4, True, lengths)
    fused = rewrite(model, unpad=True, right_padded=lengths, strict=True).model
    verify(model, fused, backend="cpu", right_padded=lengths).check()
    expand(fused, tmp_path / "m.onnx")
    feed = read_unpadded(fused).complete(feed_with(RIGHT))
    shapes = {name: array.shape for name, array in feed.items()}
    rtx(build_engine, tmp_path / "m.onnx", tmp_path / "engine", opt_shapes=shapes)
    assert is_engine(tmp_path / "engine")


def attention(g, mask, **options):
    weights = g.rng.standard_normal((WIDTH, 3 * WIDTH)) / 6, g.rng.standard_normal(3 * WIDTH)
    y = g.Attention(g.x, *weights, mask, num_heads=2, domain="com.microsoft", **options)
    return g.model(g.linear(y))


def some(g):
    return g.length(g.input("other", ["P"]), 0)


SUMMED = {
    "the mask": lambda g: g.given,
    "twice": lambda g: g.Add(g.given, g.given),
    "weighted": lambda g: g.Mul(g.given, g.CumSum(g.given, 1)),
    "gathered": lambda g: g.Gather(g.given, g.Range(0, some(g), 1), axis=1),
    "sliced": lambda g: g.Slice(g.given, [0], g.Unsqueeze(some(g), axes=[0]), [1]),
    "one row for all": lambda g: g.Expand(
        g.Slice(g.given, [0], g.Shape(g.input("rows", ["T"])), [0]), g.Shape(g.given)
    ),
}


@pytest.mark.parametrize("shape", [("B", "S"), RIGHT.shape])
@pytest.mark.parametrize("summed", SUMMED)
def test_only_a_count_of_the_whole_mask_shows_the_padding(summed, shape):
    g = Encoder(shape)
    model = attention(g, g.Cast(g.ReduceSum(SUMMED[summed](g), axes=[1], keepdims=0), to=INT32))
    report = rewrite(model, unpad=True, right_padded=True)
    assert_same(model, report, g.feed(B=5, S=7, P=3, T=1) | {"mask": RIGHT})
    assert report.unpadding.done == (summed == "the mask")


def test_a_mask_of_one_column_hides_nothing():
    g = Encoder()
    model = attention(g, g.input("column", ["B", 1], INT32, np.zeros), mask_filter_value=-3e38)
    fused_alike(model, g.feeds())


@pytest.mark.parametrize("right_padded", [False, True])
def test_a_mask_that_is_gathered_from_its_flat_form(right_padded):
    """As in optimum's decoders, where only the axes' names say that it is as long as the keys."""
    g = Encoder()
    rows, columns = (g.Range(0, g.length(g.x, axis), 1) for axis in (0, 1))
    places = g.Add(columns, g.Mul(g.Unsqueeze(rows, axes=[1]), g.length(g.given, 1)))
    flat = g.Flatten(g.Cast(g.given, to=BOOL), axis=2)
    keys = g.per_key(g.Squeeze(g.Gather(flat, places), axes=[2]))
    model = g.model(g.layer(g.x, lambda scores: g.Where(keys, scores, LOWEST)))
    unpadded_alike(model, g.padded(RIGHT if right_padded else MASKS), right_padded=right_padded)
