"""Small models to convert, and their results in true 16-bit arithmetic."""

import numpy as np
import onnx.parser
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from trt_fmha_plugin.graph.dataflow import Dataflow
from trt_fmha_plugin.verification.rows import row_errors

FP32, FP16, BF16 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
WEIGHTS = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)


def small_model(body, signature="(float[1, 1, n, 8] x) => (float[1, 1, n, ?] out)", opset=17):
    """`y` is the product of the input with a weight matrix."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]> small {signature}'
        f"{{ w = Constant<value = float[1] {{0}}>() y = MatMul(x, w) {body} }}"
    )
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(WEIGHTS))
    return model


def sample(size=1, tokens=5):
    """An input of such a model, whose first token is zero."""
    x = size * np.random.default_rng(1).standard_normal((1, 1, tokens, 8), np.float32)
    x[:, :, 0] = 0
    return {"x": x}


def types_of(model, op_type):
    flow = Dataflow(model)
    return [flow.types[node.output[0]] for node in flow.nodes if node.op_type == op_type]


def product_types(model):
    """Those of the products with a weight matrix."""
    return set(Dataflow(model).weight_product_types())


def evaluate(model, feed):
    """ONNX's own evaluator rounds and overflows as each type does."""
    evaluator = ReferenceEvaluator(model)
    with np.errstate(all="ignore"):
        return dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))


def error(actual, expected):
    """That of the worst row."""
    assert all(np.isfinite(array).all() for array in expected.values())
    return np.max([row_errors(actual[name], array).max() for name, array in expected.items()])
