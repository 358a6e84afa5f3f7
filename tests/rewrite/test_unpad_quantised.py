"""Unpadding of exports with Q/DQ nodes."""

import numpy as np
import onnx
import pytest

from tests.runtime.test_engine import rtx  # noqa: F401 (a fixture)
from trt_fmha_plugin import build_engine, expand, rewrite
from trt_fmha_plugin.graph.unpadded import read_unpadded
from trt_fmha_plugin.runtime.engine_run import is_engine

from .building import BOOL, FLOAT, LOWEST, Graph
from .checks import assert_accepted, run, specs
from .encoders import MASKS, WIDTH, Encoder
from .test_fp8 import Quantised
from .test_int8 import rounded


def encoder(form):
    """Of its two blocks, the second has a window, and so stays padded."""
    g = Graph() if form == "int8" else Quantised(form)
    x = g.x = g.input("x", ["B", "S", WIDTH])
    real = g.per_key(g.Cast(g.mask(), to=BOOL))

    def step(x, size):
        return rounded(g, x, size) if form == "int8" else g.rounded(x, size / 3.5)

    def linear(x):
        return g.MatMul(x, step(g.rng.standard_normal((WIDTH, WIDTH)) / 6, 0.005))

    for seen in (real, g.And(real, g.Less(g.Abs(Encoder.distance(g)), 3))):
        hidden = step(x, 0.04)
        q, k, v = (step(g.split(linear(hidden)), 0.03) for _ in "qkv")
        weights = step(g.Softmax(g.Where(seen, g.scores(q, k), LOWEST), axis=3), 1 / 127)
        x = g.Add(x, linear(step(g.merge(g.MatMul(weights, v)), 0.03)))
    return g.model(x), g.feed(B=len(MASKS), S=MASKS.shape[1]) | {"mask": MASKS}


@pytest.mark.parametrize("form", ["int8", "standard", "custom"])
def test_it_gives_what_the_fused_model_gives(form):
    model, feed = encoder(form)
    report = rewrite(model, unpad=True, strict=True)
    assert report.unpadding.share == 1
    assert ["q_offsets" in spec.inputs for spec in specs(report.model)] == [True, False]
    unpadded, expected = read_unpadded(report.model), run(rewrite(model).model, feed)
    assert_accepted(report.model, [unpadded.complete(feed)])
    found = unpadded.aligned(feed, run(report.model, unpadded.complete(feed)), expected)
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=1e-5)


def test_fp8_meets_only_layers_that_tensorrt_allows(rtx, tmp_path):  # noqa: F811
    fused = rewrite(encoder("standard")[0], unpad=True, strict=True).model
    onnx.save(expand(fused), tmp_path / "m.onnx")
    rtx(build_engine, tmp_path / "m.onnx", tmp_path / "m.engine")
    assert is_engine(tmp_path / "m.engine")


def test_dynamic_quantisation_is_named():
    g = Encoder()
    integers, scale, zero = g.DynamicQuantizeLinear(g.x, outputs=3)

    def projected():
        weight = g.rng.integers(-9, 9, (WIDTH, WIDTH), np.int8)
        return g.split(g.Mul(g.Cast(g.MatMulInteger(integers, weight, zero), to=FLOAT), scale))

    keys = g.per_key(g.Cast(g.given, to=BOOL))
    scores = g.Where(keys, g.scores(projected(), projected()), LOWEST)
    report = rewrite(g.model(g.merge(g.weigh(scores, projected()))), unpad=True)
    assert report.unpadding.blocking_node.startswith("DynamicQuantizeLinear")
