"""What `build` says of a model that TensorRT's parser refuses, with TensorRT and without."""

from unittest import mock

import onnx
import onnx.parser
import pytest

from tests.runtime.test_engine import fused, original, rtx  # noqa: F401
from trt_fmha_plugin import InputError, build_engine, rewrite
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.foreign import foreign_operators
from trt_fmha_plugin.runtime import engine
from trt_fmha_plugin.runtime.engine_api import tensorrt

HEADER = '<ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1, "own" : 1]>'
SQUARES = "g (float[3, 3] x) => (float[3, 3] y)"
FUNCTION = '<domain: "own", opset_import: ["" : 23]> F (a) => (b) { b = Det(a) }'


def saved(folder, text):
    onnx.save(onnx.parser.parse_model(f"{HEADER} {text}"), folder / "x.onnx")
    return folder / "x.onnx"


@pytest.mark.parametrize(
    ("body", "lacking"),
    [
        ("{ y = Det(x) }", "Det"),
        ("{ y = Unheard(x) }", "Unheard"),
        ("{ y = own.Relu(x) }", "own.Relu"),
        ("{ y = com.microsoft.MurmurHash3(x) }", "com.microsoft.MurmurHash3"),
        ("{ y = own.F(x) }" + FUNCTION, "Det"),
        (
            """<bool c = {1}> { y = If(c) <
                then_branch = a () => (float[3, 3] p) { p = Det(x) },
                else_branch = b () => (float[3, 3] q) { q = Neg(x) }> }""",
            "Det",
        ),
        ("{ y = Relu(x) }" + FUNCTION, None),
        ("{ y = com.microsoft.Gelu(x) }", None),
        ("{ y = EfficientNMS_TRT(x) }", None),
        ('{ y = own.Mine<plugin_version = "1">(x) }', None),
    ],
)
def test_a_dry_run_fails_on_an_operator_that_tensorrt_lacks(cli, tmp_path, body, lacking):
    source = saved(tmp_path, SQUARES + body)
    outcome = cli("build", source, "-o", tmp_path / "x.engine", "--dry-run")
    assert outcome.status == (2 if lacking else 0), outcome.err
    assert "trtexec" in outcome.out
    assert (f"TensorRT lacks {lacking}: " in outcome.err) == bool(lacking)
    assert any("TensorRT lacks" in text for text in rewrite(source).warnings) == bool(lacking)


def unknown_to_the_parser(names):
    trt = tensorrt()
    logger = trt.Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    return {name for name in names if not parser.supports_operator(name)}


def test_the_list_agrees_with_a_real_parser(rtx):  # noqa: F811
    """Up to opset 24, as onnx may add operators. DeformConv is a plugin that RTX lacks."""
    schemas = [s for s in onnx.defs.get_all_schemas_with_history() if not s.domain]
    names = {s.name for s in schemas} - {"DeformConv"}
    model = onnx.ModelProto(graph={"node": [{"op_type": name} for name in names]})
    listed, unknown = set(foreign_operators(model)), rtx(unknown_to_the_parser, names)
    assert unknown & {s.name for s in schemas if s.since_version <= 24} <= listed <= unknown


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            SQUARES + "{ [first] a = Det(x) y = Det(a) }",
            "Det at node 'first' and 1 more: the parser does not support it. TensorRT lacks Det",
        ),
        (
            "g (float[1, 2, 3, 16] x) => (float[1, 2, 3, 16] y)"
            "{ y = Attention<softcap = 3.0>(x, x, x) }",
            "Attention at node number 0: Setting softcap is not supported",
        ),
        (
            "g (float[2, 3] x, float[4, 5] w) => (float[2, 5] y) { y = MatMul(x, w) }",
            "MatMul at node number 0: .* must match",
        ),
        ("g (string[2] x) => (string[2] y) { y = Identity(x) }", "Failed to convert"),
    ],
)
def test_a_parse_error_starts_with_its_cause(rtx, tmp_path, text, cause):  # noqa: F811
    with pytest.raises(InputError, match=rf"x\.onnx: {cause}"):
        rtx(build_engine, saved(tmp_path, text), tmp_path / "x.engine")


def build_with_the_library(source, output):
    plan = engine.plan_build(source, output)
    unchecked = dict.fromkeys(("require_plugin_layers", "gpu", "register"), mock.DEFAULT)
    with mock.patch.multiple(engine, **unchecked):
        registry = tensorrt().get_plugin_registry()
        library = registry.load_library(str(engine.library_path()))
        try:
            plan.run()
        finally:
            registry.deregister_library(library)


def test_a_parse_error_keeps_the_reason_of_the_plugin(rtx, fused, tmp_path):  # noqa: F811
    model = onnx.load(fused)
    for node in filter(protos.is_plugin, model.graph.node):
        next(x for x in node.attribute if x.name == "num_kv_heads").i = 99
    onnx.save(model, fused)
    with pytest.raises(InputError, match=r"onnx: Fmha.*num_kv_heads"):
        rtx(build_with_the_library, fused, tmp_path / "x.engine")
