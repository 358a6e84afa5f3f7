"""The conversion of FP32 models to FP16, for `build --precision fp16`."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import TensorProto, numpy_helper

import trt_fmha_plugin
from tests import corpus
from tests.problems import WRAPPERS, attention_node, check_model, make_problem
from trt_fmha_plugin.cli.demo import demo_model
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.element_types import ElementTypes
from trt_fmha_plugin.graph.onnx_io import load_model
from trt_fmha_plugin.runtime.model import PartitionedModel, build_layer
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.half import to_float16
from trt_fmha_plugin.verification.rows import row_errors

WEIGHTS = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)


def types_of(model, op_type):
    types = ElementTypes(model).of(model.graph)
    return [types[node.output[0]] for node in model.graph.node if node.op_type == op_type]


def small_model(body):
    """`y` is the product of the input with a weight matrix."""
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 17]>'
        "small (float[1, 1, n, 8] x) => (float[1, 1, n, 8] out)"
        f"{{ w = Constant<value = float[1] {{0}}>() y = MatMul(x, w) {body} }}"
    )
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(WEIGHTS))
    return model


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("name", corpus.names())
def test_corpus_keeps_its_interface_and_results(name, fuse):
    model = trt_fmha_plugin.rewrite(corpus.path(name)).model if fuse else corpus.model(name)
    half = to_float16(model)
    assert (half.graph.input, half.graph.output) == (model.graph.input, model.graph.output)
    products = types_of(half, "MatMul") + types_of(half, "Gemm")
    if not name.startswith("bare"):  # Those have no weights.
        assert products.count(TensorProto.FLOAT16) >= 0.75 * len(products)
    result = trt_fmha_plugin.verify(
        corpus.path(name), half, inputs=corpus.feed(name), backend="cpu", tolerance=0.02
    )
    assert result.passed, result.failure


def test_every_product_and_its_weights_become_fp16_and_the_plugin_accepts_them():
    half = to_float16(trt_fmha_plugin.rewrite(demo_model()).model)
    assert set(types_of(half, "MatMul")) == {TensorProto.FLOAT16}
    matrices = {t.name: t.data_type for t in half.graph.initializer if len(t.dims) == 2}
    assert matrices.pop("embeddings") == TensorProto.FLOAT
    assert set(matrices.values()) == {TensorProto.FLOAT16}

    def executor(node, inputs):
        outputs = build_layer(node, inputs).output_descs([array.shape for array in inputs])
        return [np.zeros(output.shape, output.dtype) for output in outputs]

    feed = dict.fromkeys(("input_ids", "attention_mask"), np.ones((1, 3), np.int64))
    assert PartitionedModel(half, executor=executor).run(feed)["hidden_states"].dtype == np.float32


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(
            "square = Mul(y, y) mean = ReduceMean<axes = [-1]>(square) root = Sqrt(mean) "
            "out = Div(y, root)",
            id="a variance past 65504",
        ),
        pytest.param(
            "zero = Constant<value_int = 0>() one = Constant<value_int = 1>() "
            "two = Constant<value_int = 2>() last = Constant<value_ints = [1]>() "
            "shape = Shape(y) n = Gather(shape, two) steps = Range(zero, n, one) "
            "column = Unsqueeze(steps, last) places = Cast<to = 1>(column) "
            "waves = Sin(places) out = Mul(y, waves)",
            id="positions past 2048",
        ),
        pytest.param(
            "fill = Constant<value_float = -3.4e38>() scores = Add(y, fill) out = Softmax(scores)",
            id="a row that a mask hides",
        ),
        pytest.param(
            "scales = Constant<value_floats = [1.0, 1.0, 1.0, 1.0]>() out = Resize(y, , scales)",
            id="an input that must be FP32",
        ),
    ],
)
def test_what_fp16_would_spoil_stays_fp32(body):
    model = small_model(body)
    half = to_float16(model)
    check_model(half)
    assert types_of(half, "MatMul") == [TensorProto.FLOAT16]
    feed = {"x": 300 * np.random.default_rng(1).standard_normal((1, 1, 3000, 8), np.float32)}
    actual, expected = (CpuSession(entry).run(feed)["out"] for entry in (half, model))
    assert row_errors(actual, expected).max() < 0.005


def test_a_quantised_product_keeps_its_dequantisation_beside_it():
    half = to_float16(
        small_model(
            "step = Constant<value_float = 0.1>() q = QuantizeLinear(y, step) "
            "z = DequantizeLinear(q, step) out = MatMul(z, w)"
        )
    )
    assert types_of(half, "MatMul") == [TensorProto.FLOAT16, TensorProto.FLOAT]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_bodies_and_functions(wrap):
    model = wrap(small_model("out = Tanh(y)"))
    half = to_float16(model)
    casts = [n for n in protos.all_nodes(half) if n.op_type == "Cast"]
    assert [protos.attributes(n)["to"] for n in casts].count(TensorProto.FLOAT16) == 2
    x = np.random.default_rng(1).standard_normal((1, 1, 3, 8), np.float32)
    np.testing.assert_allclose(
        CpuSession(half).run({"x": x})["out"], np.tanh(x @ WEIGHTS), atol=5e-3
    )


def test_build_writes_the_model_that_its_command_names(cli, tmp_path):
    source = tmp_path / "in" / "model.onnx"
    source.parent.mkdir()
    onnx.save(demo_model(), source, save_as_external_data=True)
    outcome = cli("build", source, "-o", tmp_path / "x.engine", "--precision", "fp16", "--dry-run")
    half = tmp_path / "x.engine.onnx"
    assert f"--onnx={half}" in outcome.out
    assert set(types_of(load_model(half), "MatMul")) >= {TensorProto.FLOAT16}
    assert trt_fmha_plugin.verify(source, half, shapes="*:2x9", backend="cpu", tolerance=0.01)


def test_the_scales_of_plugin_nodes_stay_fp32():
    model = small_model(
        "peak = ReduceMax<keepdims = 0>(y) "
        "top = Constant<value = float {6e4}>() part = Div(peak, top) small = Div(part, top) "
        "large = Constant<value = float {1.0001}>() times = Mul(y, large) "
        "q = Cast<to = 10>(times) out = Cast<to = 1>(result)"
    )
    spec = make_problem(np.random.default_rng(0), holders="q,k,v,k_scale,v_scale").spec
    model.graph.node.append(attention_node(spec, ["q", "q", "q", "small", "large"], ["result"]))
    half = to_float16(model)
    assert types_of(half, "Div") == [TensorProto.FLOAT] * 2
    assert types_of(half, "Mul") == types_of(half, "ReduceMax") == [TensorProto.FLOAT16]
    (node,), types = filter(protos.is_plugin, half.graph.node), ElementTypes(half).of(half.graph)
    assert [(name, types[name]) for name in node.input[3:]] == [
        ("small", TensorProto.FLOAT),
        ("large", TensorProto.FLOAT),
    ]
