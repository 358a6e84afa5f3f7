"""The nodes that the rewriter adds around the plugin suit a real builder, TensorRT-RTX."""

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.runtime.test_engine import rtx  # noqa: F401 (a fixture)
from trt_fmha_plugin import build_engine, expand, rewrite
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.runtime.engine_run import is_engine
from trt_fmha_plugin.runtime.model import PartitionedModel, build_layer

from .building import BOOL, FLOAT, HALF, HEADS, INF, INT32, SIZE, Graph
from .checks import plugin_nodes
from .test_fp8 import cached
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
    "fp8": lambda: fp8_layer("standard", "qkvpo", HALF),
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


def without_the_node(fused, feed):
    """The model in which the node's inputs are outputs, and its output an input, and its feed."""
    (node,), model, extra = plugin_nodes(fused), onnx.ModelProto(), {}
    model.CopyFrom(fused)

    def describe(name, array):
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, dtype, array.shape)

    def record(node, inputs):
        (out,) = build_layer(node, inputs).output_descs([array.shape for array in inputs])
        extra[node.output[0]] = np.zeros(out.shape, out.dtype)
        model.graph.input.append(describe(node.output[0], extra[node.output[0]]))
        known = {*feed, *(value.name for value in fused.graph.output)}
        pairs = zip(node.input, inputs, strict=True)
        model.graph.output.extend(describe(name, x) for name, x in pairs if name not in known)
        return list(extra.values())

    PartitionedModel(fused, executor=record).run(feed)
    model.graph.node.remove(node)
    for value in [value for value in model.graph.output if value.name in extra]:
        model.graph.output.remove(value)
    assert not any(map(protos.is_plugin, model.graph.node))
    return model, feed | extra


AROUND_FP8 = {
    "standard": lambda: fp8_layer("standard", "qkvpo", HALF),
    "custom": lambda: fp8_layer("custom", "qkvpo", HALF, factor=0.3),
    "packed": lambda: fp8_layer("custom", "qkvp", packed=True),
    "padded heads": lambda: fp8_layer("renamed", "qkvpo", HALF, size=24),
    "cache": lambda: cached("joined in fp8", "custom"),
    "wide cache": lambda: cached("joined wide"),
    "turned cache": lambda: cached("turned"),
}


@pytest.mark.parametrize("name", AROUND_FP8)
def test_fp8_tensors_reach_and_leave_the_node_as_the_builder_wants(name, rtx, tmp_path):  # noqa: F811
    """It lets only Q, DQ, Concat, shuffle and plugin layers touch them."""
    model, (feed, *_) = AROUND_FP8[name]()
    report = rewrite(model, strict=True)
    assert report.blocks[0].form
    model, feed = without_the_node(report.model, feed)
    onnx.save(model, tmp_path / "model.onnx")
    shapes = {name: array.shape for name, array in feed.items()}
    rtx(build_engine, tmp_path / "model.onnx", tmp_path / "engine", opt_shapes=shapes)
    assert is_engine(tmp_path / "engine")
