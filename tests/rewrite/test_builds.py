"""The nodes that the rewriter adds around the plugin suit a real builder, TensorRT-RTX."""

import numpy as np
import pytest

from tests.tools.test_engine import rtx  # noqa: F401 (a fixture)
from trt_fmha_plugin import build_engine, expand, rewrite
from trt_fmha_plugin.runtime.engine_run import is_engine

from .building import BOOL, FLOAT, HALF, HEADS, INF, INT32, SIZE, Graph
from .test_fp8 import layer as fp8_layer
from .test_int8 import quantised_layer
from .test_migration import HIDDEN, old_node


def masked(condition, fill=-INF, size=SIZE):
    g = Graph()
    q, k, v = g.qkv(size=size)
    scores = g.Where(condition(g, *g.positions(q, k)), g.scores(q, k), fill)
    return g.model(g.weigh(scores, v)), g.feeds()


def alibi():
    g = Graph()
    q, k, v = g.qkv()
    distance = g.Cast(g.Abs(g.Sub(*g.positions(q, k))), to=FLOAT)
    bias = g.Mul(distance, np.full((HEADS, 1, 1), 0.5))
    return g.model(g.weigh(g.Sub(g.scores(q, k), bias), v)), g.feeds()


def zeroed_rows():
    g = Graph()
    q, k, v = g.qkv()
    weights = g.Where(g.mask("rows", ["B", 1, "S", 1], BOOL), g.Softmax(g.scores(q, k)), 0.0)
    return g.model(g.MatMul(weights, v)), g.feeds()


def migrated():
    g = Graph()
    ids = g.input("ids", ["S", "B"], INT32)
    _, mask = g.CustomEmbLayerNormPluginDynamic(ids, ids, ids, outputs=2)
    qkv = g.input("qkv", ["S", "B", 3 * HIDDEN, 1, 1])
    return g.model(old_node(g, qkv, mask, type_id=1, has_mask=1)), g.feeds()


def group_query():
    g = Graph()
    inputs = [
        g.input(x, ["B", "S", heads * SIZE]) for x, heads in zip("qkv", (4, 2, 2), strict=True)
    ]
    inputs += [g.input(f"past_{x}", ["B", 2, "P", SIZE]) for x in "kv"]
    inputs += [g.input("last", ["B"], INT32), g.constant(np.int32(11))]
    outputs = g.GroupQueryAttention(
        *inputs, outputs=3, num_heads=4, kv_num_heads=2, domain="com.microsoft"
    )
    return g.model(*outputs), g.feeds()


MODELS = {
    "packed mask": lambda: masked(lambda g, i, j: g.Or(g.Less(j, i), g.Less(j, 3))),
    "empty rows and padded heads": lambda: masked(lambda g, i, j: g.Less(j, i), -1e9, 20),
    "alibi": alibi,
    "zeroed rows": zeroed_rows,
    "fp8 inputs": lambda: fp8_layer("custom", "qkv", HALF),
    "int8": quantised_layer,
    "int8 with padded heads": lambda: quantised_layer(size=24),
    "migrated": migrated,
    "group query": group_query,
}


@pytest.mark.parametrize("name", MODELS)
def test_builds(name, rtx, tmp_path):  # noqa: F811
    model, (feed, *_) = MODELS[name]()
    expand(rewrite(model, strict=True).model, tmp_path / "model.onnx")
    shapes = {name: array.shape for name, array in feed.items()}
    rtx(build_engine, tmp_path / "model.onnx", tmp_path / "engine", opt_shapes=shapes)
    assert is_engine(tmp_path / "engine")
