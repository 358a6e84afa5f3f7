"""The conversion of FP32 models to FP16 and BF16, for `build --precision`."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import TensorProto

import trt_fmha_plugin
from tests import corpus, faults
from tests.problems import WRAPPERS, attention_node, check_model, make_problem
from tests.transforms.halves import (
    BF16,
    FP16,
    FP32,
    WEIGHTS,
    error,
    evaluate,
    product_types,
    sample,
    small_model,
    types_of,
)
from trt_fmha_plugin.cli.demo import demo_model
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.element_types import ElementTypes
from trt_fmha_plugin.graph.onnx_io import load_model
from trt_fmha_plugin.runtime.conversion import convert_precision
from trt_fmha_plugin.runtime.model import PartitionedModel, build_layer
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.half import to_float16


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("name", corpus.names())
def test_corpus_keeps_its_interface_and_results(name, fuse):
    model = trt_fmha_plugin.rewrite(corpus.path(name)).model if fuse else corpus.model(name)
    half = to_float16(model)
    assert (half.graph.input, half.graph.output) == (model.graph.input, model.graph.output)
    assert product_types(half) == (set() if name.startswith("bare") else {FP16})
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
    check_model(half)
    assert types_of(half, "MatMul") == types_of(half, "Tanh") == [FP16]
    assert types_of(half, "Cast") == [FP16, FP32]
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


@pytest.mark.parametrize(
    "name", ["bert_dy18_sdpa", "llama_ts17_eager_fp16", "t5enc_ts17_eager_hf4", "vit_dy18_eager"]
)
def test_bf16_takes_the_plugin_nodes_and_convolutions_along(name):
    model = trt_fmha_plugin.rewrite(corpus.path(name)).model
    half = convert_precision(model, None, "bf16")
    assert (half.graph.input, half.graph.output) == (model.graph.input, model.graph.output)
    assert product_types(half) == set(types_of(half, "FmhaAttention")) == {BF16}
    assert name.endswith("fp16") or FP16 not in types_of(half, "Cast")
    expanded = trt_fmha_plugin.expand(half)
    check_model(expanded)
    feed = corpus.feed(name)
    assert error(CpuSession(expanded).run(feed), CpuSession(corpus.model(name)).run(feed)) < 0.03


def test_bf16_raises_the_opset_of_a_model_with_external_data(cli, tmp_path):
    source, fused = corpus.path("vit_dy18_eager"), tmp_path / "fused.onnx"
    model = trt_fmha_plugin.rewrite(source).model
    model.metadata_props.add(key="author", value="me")
    onnx.save(model, fused, save_as_external_data=True)
    assert cli("build", fused, "-o", tmp_path / "x", "--precision", "bf16", "--dry-run").status == 0
    half, feed = onnx.load(tmp_path / "x.onnx"), corpus.feed("vit_dy18_eager")
    assert (types_of(half, "Conv"), half.metadata_props[0].key) == ([BF16], "author")
    actual = CpuSession(trt_fmha_plugin.expand(half)).run(feed)
    assert error(actual, CpuSession(onnx.load(source)).run(feed)) < 0.03


def test_bf16_needs_an_opset_that_has_it():
    model = small_model("out = Softmax<axis = 3>(y)", opset=11)
    assert product_types(convert_precision(model, None, "bf16")) == {BF16}
    model.graph.node[-1].op_type = "Unknown"
    with pytest.raises(trt_fmha_plugin.InputError, match="opset 13"):
        convert_precision(model, None, "bf16")


def test_bf16_changes_the_output_type_of_an_fp8_node():
    model = trt_fmha_plugin.rewrite(faults.path("fp32_cache"), precision="block8").model
    (node,) = filter(protos.is_plugin, model.graph.node)
    next(x for x in node.attribute if x.name == "out_type").s = b"float16"
    half = convert_precision(model, None, "bf16")
    (node,) = filter(protos.is_plugin, half.graph.node)
    assert protos.attributes(node)["out_type"] == b"bfloat16"
    check_model(trt_fmha_plugin.expand(half))


def test_bf16_plugin_nodes_keep_their_type_in_an_fp16_model():
    half = to_float16(trt_fmha_plugin.rewrite(demo_model(), precision="bf16").model)
    assert (product_types(half), set(types_of(half, "FmhaAttention"))) == ({FP16}, {BF16})


def test_a_table_that_is_also_a_weight_is_stored_once_in_16_bits():
    model = small_model(
        "ids = ArgMax<axis = -1, keepdims = 0>(x) rows = Gather(w, ids) turned = Transpose(w) "
        "z = MatMul(rows, turned) out = Add(y, z)"
    )
    half = to_float16(model)
    check_model(half)
    assert types_of(half, "Constant") == types_of(half, "Transpose") == [FP16]
    assert error(evaluate(half, sample()), evaluate(model, sample())) < 0.005


def test_branches_may_share_names():
    model = small_model(
        "flag = Constant<value = bool {0}>() out = If(flag) <"
        "then_branch = a () => (float[1, 1, n, 8] r) { t = Tanh(y) r = Neg(t) }, "
        "else_branch = b () => (float[1, 1, n, 8] r) { t = Mul(y, y) r = Neg(t) }>"
    )
    half = to_float16(model)
    check_model(half)
    assert error(evaluate(half, sample(300)), evaluate(model, sample(300))) < 0.005


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--half-cache"], "choose the precision"),
        (["--calibration", "x.npz"], "choose the precision"),
        (["--precision", "fp16", "--calibration", "missing.npz"], "does not exist"),
    ],
)
def test_bad_requests(cli, tmp_path, options, message):
    outcome = cli("build", faults.path("fp32_cache"), "-o", tmp_path / "x", "--dry-run", *options)
    assert (outcome.status, list(tmp_path.iterdir())) == (2, [])
    assert message in outcome.err
