"""ONNX Runtime loads what we write, beside a mock of its TensorRT provider's declarations."""

import subprocess
from pathlib import Path

import onnx
import onnxruntime
import pytest

from tests import corpus
from trt_fmha_plugin import rewrite
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.runtime.conversion import convert_precision

from .building import BOOL, HALF, INF, Graph
from .test_int8 import quantised_layer


@pytest.fixture(scope="module")
def load(compiler, tmp_path_factory):
    library = tmp_path_factory.mktemp("provider") / "provider.so"
    source = Path(__file__).with_name("tensorrt_provider.cpp")
    subprocess.run([compiler, "-std=c++17", "-shared", "-fPIC", source, "-o", library], check=True)

    def load_model(model):
        assert any(map(protos.is_plugin, protos.all_nodes(model)))
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(str(library))
        onnxruntime.InferenceSession(model.SerializeToString(), options)

    return load_model


def masked_layer(g, x):
    return g.layer(x, lambda scores: g.Where("mask", scores, -INF))


def in_bodies():
    g, branch, body = Graph(), Graph(), Graph()
    x, flag = g.input("x", ["B", "S", 32]), g.input("flag", [], BOOL)
    g.mask("mask", ["B", 1, "S", "S"], BOOL)
    inner = branch.graph(masked_layer(branch, x))
    x = g.If(flag, then_branch=inner, else_branch=inner)
    body.input("turn", [], onnx.TensorProto.INT64)
    again = body.Identity(body.input("again", [], BOOL))
    looped = body.graph((again, BOOL), masked_layer(body, body.input("state", ["B", "S", 32])))
    return g.model(g.Loop(2, flag, x, body=looped))


def ends_in_attention():
    g = Graph(dtype=HALF)
    q, k, v = g.qkv()
    return g.model(g.weigh(g.scores(q, k), v))


def undeclared():
    """As an earlier release wrote it, so that no pass has anything to change."""
    model = rewrite(corpus.path("bert_dy18_sdpa")).model
    del model.graph.value_info[:]
    return model


def in_a_function():
    g = Graph()
    fused = rewrite(g.model(g.layer(g.input("x", ["B", "S", 32])))).model
    graph, helper = fused.graph, onnx.helper
    inputs = ["x", *(tensor.name for tensor in graph.initializer)]
    outputs = [value.name for value in graph.output]
    fused.functions.append(
        helper.make_function("own", "Layer", inputs, outputs, graph.node, fused.opset_import)
    )
    fused.opset_import.add(domain="own", version=1)
    del graph.node[:], graph.value_info[:]
    graph.node.append(helper.make_node("Layer", inputs, outputs, domain="own"))
    return fused


MODELS = {
    "plain": (lambda: corpus.path("bert_dy18_sdpa"), {}),
    "unpadded": (lambda: corpus.path("bert_dy18_sdpa"), {"unpad": True}),
    "paged": (lambda: corpus.path("gpt2_past_dy18_sdpa"), {"cache": "paged"}),
    "int8": (lambda: quantised_layer()[0], {}),
    "in bodies": (in_bodies, {}),
    "ends in attention": (ends_in_attention, {}),
    "fused already": (undeclared, {}),
    "in a function": (in_a_function, {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_rewritten_and_converted_models_load(load, name):
    make, options = MODELS[name]
    fused = rewrite(make(), strict=True, **options).model
    load(fused)
    # ONNX Runtime's CPU provider has few operators in BF16.
    precision = "bf16" if name == "ends in attention" else "fp16"
    load(convert_precision(fused, None, precision, half_cache=True))


def test_undeclared_outputs_fail_until_the_model_is_converted(load):
    with pytest.raises(Exception, match="type inference failed"):
        load(undeclared())
    load(convert_precision(undeclared(), None, "fp16"))
