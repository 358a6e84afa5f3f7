"""Models with FP8 Q/DQ nodes, as TensorRT Model Optimizer writes them. No kernel is FP8."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from trt_fmha_plugin import rewrite

from .building import BOOL, FLOAT, HALF, HEADS, INF, SIZE, Graph
from .checks import assert_same, left_alone, operators

ZERO = np.zeros((), ml_dtypes.float8_e4m3fn)
STEPS = {"q": 0.004, "k": 0.009, "v": 0.008, "s": 0.02, "p": 1 / 448}
# The operators' prefix and domain, and the Q node's further inputs and attributes.
FORMS = {
    "standard": ("", "", [ZERO], {}),
    "no zero point": ("", "", [], {"output_dtype": TensorProto.FLOAT8E4M3FN}),
    "custom": ("TRT_FP8", "trt", [], {}),
    "renamed": ("", "trt", [ZERO], {"saturate": 1}),
}
every_form = pytest.mark.parametrize("form", FORMS)


def layer(form, parts, dtype=FLOAT):
    """Rounds `parts`. Q and K are scaled and turned first, and both products are FP32."""
    g, (prefix, domain, zero, attributes) = Graph(21, dtype), FORMS[form]
    x, seen = g.input("x", ["B", "S", HEADS * SIZE]), g.per_key(g.mask(dtype=BOOL))

    def rounded(x, part):
        if part not in parts:
            return x
        x = getattr(g, f"{prefix}QuantizeLinear")(
            x, STEPS[part], *zero, domain=domain, **attributes
        )
        return getattr(g, f"{prefix}DequantizeLinear")(x, STEPS[part], domain=domain)

    def product(*operands):
        return g.Cast(g.MatMul(*(g.Cast(x, to=FLOAT) for x in operands)), to=dtype)

    q, k, v = (g.split(g.linear(x)) for _ in "qkv")
    k = g.Mul(g.Transpose(k, perm=[0, 1, 3, 2]), 0.5)
    scores = rounded(product(rounded(g.Mul(q, 0.5), "q"), rounded(k, "k")), "s")
    weights = rounded(g.Softmax(g.Where(seen, scores, -INF), axis=3), "p")
    g.merge(product(weights, rounded(v, "v")))
    g.nodes[-1].output[0] = "y"
    return g.model("y"), g.feeds()


def runnable(model):
    """With standard Q/DQ nodes, as ONNX Runtime lacks TensorRT's."""
    zero = model.graph.initializer.add(name="zero", data_type=TensorProto.FLOAT8E4M3FN)
    zero.raw_data = b"\0"
    for node in model.graph.node:
        if node.domain == "trt":
            node.domain, node.op_type = "", node.op_type.removeprefix("TRT_FP8")
            node.input[2:] = [zero.name]
    return model


@every_form
@pytest.mark.parametrize("dtype", [FLOAT, HALF])
def test_rounded_inputs_fuse_in_16_bits_and_stay_rounded(form, dtype):
    model, feeds = layer(form, "qkv", dtype)
    report = rewrite(model, strict=True)
    assert (report.blocks[0].dtype, report.blocks[0].mask) == ("float16", "key mask")
    assert not report.warnings
    assert_same(runnable(model), runnable(report.model), feeds)


@every_form
@pytest.mark.parametrize(("part", "what"), [("p", "probabilities"), ("s", "scores")])
@pytest.mark.parametrize("precision", [None, "int8"])
def test_rounding_between_the_products_names_fp8_and_the_remedy(form, part, what, precision):
    model, _ = layer(form, f"qkv{part}")
    block = left_alone(model, f"rounds the {what} to FP8", precision=precision)
    assert "--precision fp16" in block.reason


@every_form
@pytest.mark.parametrize("dtype", [FLOAT, HALF])
def test_the_remedy_drops_that_rounding_and_no_other(form, dtype):
    model, feeds = layer(form, "qkvsp", dtype)
    report = rewrite(model, precision="fp16", strict=True)
    assert report.blocks[0].notes == tuple(
        f"the {what} are no longer quantised" for what in ("scores", "probabilities")
    )
    fused = runnable(report.model)
    assert operators(fused)["QuantizeLinear"] == 3
    assert_same(layer("standard", "qkv", dtype)[0], fused, feeds)


@pytest.mark.parametrize(("place", "reason"), [(0, "same scale"), (1, "changes the probabilities")])
def test_a_pair_with_two_scales_is_no_rounding(place, reason):
    g = Graph(21)
    q, k, v = g.qkv()
    steps = [lambda x: g.Softmax(x, axis=3)]
    steps.insert(place, lambda x: g.DequantizeLinear(g.QuantizeLinear(x, 0.01, ZERO), 0.02))
    model = g.model(g.MatMul(steps[1](steps[0](g.scores(q, k))), v))
    left_alone(model, reason, precision="fp16")
