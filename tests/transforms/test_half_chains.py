"""What 16 bits would spoil stays FP32 from end to end, and the rest does not."""

import numpy as np
import pytest

from tests.problems import WRAPPERS, check_model
from tests.transforms.halves import FP16, FP32, error, evaluate, sample, small_model, types_of
from trt_fmha_plugin import InputError
from trt_fmha_plugin.runtime.conversion import convert_precision
from trt_fmha_plugin.transforms.half import to_float16

CONSTANTS = (
    "eps = Constant<value_float = 1e-12>() one = Constant<value_float = 1.0>() "
    "two = Constant<value_float = 2.0>() last = Constant<value_ints = [-1]>() "
)
NORM = "norm = ReduceL2<axes = [-1]>(y) floor = Max(norm, eps) "
VARIANCE = "square = Mul(y, y) mean = ReduceMean<axes = [-1]>(square) sum = Add(mean, eps) "
SCORES = "t = Transpose<perm = [0, 1, 3, 2]>(y) scores = MatMul(y, t) "
POSITIONS = (
    "i0 = Constant<value_int = 0>() i1 = Constant<value_int = 1>() i2 = Constant<value_int = 2>() "
    "shape = Shape(y) n = Gather(shape, i2) steps = Range(i0, n, i1) "
    "column = Unsqueeze(steps, last) places = Cast<to = 1>(column) "
)
# Each makes `z` from `y`, and comes with the size of its inputs and their number of tokens.
CHAINS = {
    "floored norm": (NORM + "z = Div(y, floor)", 300, 5),
    "expanded norm": (NORM + "s = Shape(y) all = Expand(floor, s) z = Div(y, all)", 300, 5),
    "reciprocal": (NORM + "r = Reciprocal(floor) z = Mul(y, r)", 300, 5),
    "one over": (NORM + "r = Div(one, floor) g = Mul(r, two) z = Mul(g, y)", 300, 5),
    "variance": (VARIANCE + "root = Sqrt(sum) z = Div(y, root)", 300, 5),
    "negative power": (
        VARIANCE + "e = Constant<value_float = -0.5>() r = Pow(sum, e) z = Mul(y, r)",
        300,
        5,
    ),
    "epsilon like an activation": (
        "a = Abs(y) top = ReduceMax<axes = [-1]>(a) e = CastLike(eps, top) floor = Add(top, e) "
        "z = Div(y, floor)",
        1,
        5,
    ),
    "norm operator": ("z = LpNormalization(y)", 300, 5),
    "dot product": (
        "a = Abs(y) b = Relu(y) c = Mul(a, b) d = ReduceSum(c, last) e = Add(d, one) z = Div(y, e)",
        300,
        5,
    ),
    "scaled dot product": (
        "a = Relu(y) b = Mul(a, y) c = Div(b, two) d = ReduceSum(c, last) e = Add(d, one) "
        "z = Div(y, e)",
        300,
        5,
    ),
    "gain over a norm": (NORM + "g = Sigmoid(y) h = Div(g, floor) z = Mul(h, y)", 300, 5),
    "gain times a reciprocal": (
        NORM + "r = Reciprocal(floor) g = Sigmoid(y) h = Mul(r, g) z = Mul(h, y)",
        300,
        5,
    ),
    "computed fill": (
        "k = Constant<value_float = -1e4>() f = Mul(k, k) n = Neg(f) c = Less(y, one) "
        "a = Where(c, n, y) z = Softmax(a)",
        1,
        5,
    ),
    "integer fill": (
        "k = Constant<value_int = -1000000>() f = Cast<to = 1>(k) c = Less(y, one) "
        "a = Where(c, f, y) z = Softmax(a)",
        1,
        5,
    ),
    "computed factor": (
        "k = Constant<value_float = 1e-4>() f = Mul(k, k) a = Mul(y, f) z = Div(a, f)",
        1,
        5,
    ),
    "hyperbolic functions": ("a = Cosh(y) b = Sinh(y) z = Div(b, a)", 5, 5),
    "scores": (SCORES + "half = Div(scores, two) p = Softmax(half) z = MatMul(p, y)", 300, 5),
    "spelt softmax": (
        "e = Exp(y) sum = ReduceSum(e, last) r = Reciprocal(sum) z = Mul(e, r)",
        2.5,
        5,
    ),
    "linear attention": (
        "a = Abs(y) t = Transpose<perm = [0, 1, 3, 2]>(a) kv = MatMul(t, a) top = MatMul(a, kv) "
        "sum = ReduceSum(top, last) floor = Add(sum, one) z = Div(top, floor)",
        30,
        50,
    ),
    "logarithm of probabilities": ("p = Softmax(y) z = Log(p)", 3, 5),
    "softplus": ("e = Exp(y) sum = Add(e, one) z = Log(sum)", 3, 5),
    "hidden row": (
        "fill = Constant<value_float = -3.4e38>() scores = Add(y, fill) z = Softmax(scores)",
        1,
        5,
    ),
    "rotary table": (POSITIONS + "waves = Sin(places) z = Mul(y, waves)", 1, 3000),
    "positions": (POSITIONS + "angles = Add(y, places) z = Sin(angles)", 0.1, 3000),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_sensitive_chain_between_two_16_bit_products(name):
    chain, size, tokens = CHAINS[name]
    model = small_model(f"{CONSTANTS} {chain} u = MatMul(z, w) out = Identity(u)")
    half = to_float16(model)
    check_model(half)
    first, *_, last = types_of(half, "MatMul")
    assert first == last == FP16
    feed = sample(size, tokens)
    assert error(evaluate(half, feed), evaluate(model, feed)) < 0.01


def test_a_product_stays_fp32_inside_a_chain():
    model = small_model(
        CONSTANTS + "a = Abs(w) power = Mul(y, y) bands = MatMul(power, a) floor = Max(bands, eps) "
        "out = Log(floor)"
    )
    assert error(evaluate(to_float16(model), sample(300)), evaluate(model, sample(300))) < 0.005


def test_a_sum_that_a_loop_carries_stays_fp32():
    model = small_model(
        "turns = Constant<value_int = 300>() yes = Constant<value = bool {1}>() "
        "out = Loop(turns, yes, x) <body = b "
        "(int64 i, bool go, float[1, 1, n, 8] sum) => (bool again, float[1, 1, n, 8] next) "
        "{ again = Identity(go) z = MatMul(y, w) next = Add(sum, z) }>"
    )
    half = to_float16(model)
    check_model(half)
    assert types_of(half, "MatMul") == [FP16, FP16]
    assert error(evaluate(half, sample(100)), evaluate(model, sample(100))) < 0.005


def test_a_mask_that_is_an_input_may_hide_a_whole_row():
    model = small_model(
        "logits = Add(y, mask) out = Softmax(logits)",
        "(float[1, 1, n, 8] x, float[1] mask) => (float[1, 1, n, 8] out)",
    )
    feed = sample() | {"mask": np.array([-1e9], np.float32)}
    assert error(evaluate(to_float16(model), feed), evaluate(model, feed)) < 0.005


def test_an_input_that_must_be_fp32():
    half = to_float16(
        small_model("s = Constant<value_floats = [1.0, 1.0, 1.0, 1.0]>() out = Resize(y, , s)")
    )
    check_model(half)
    assert types_of(half, "MatMul") == [FP16]


def test_the_residual_stream_and_what_follows_a_norm_are_16_bit():
    half = to_float16(
        small_model(
            CONSTANTS + VARIANCE + "root = Sqrt(sum) unit = Div(y, root) turned = Neg(unit) "
            "up = MatMul(turned, w) active = Relu(up) squared = Pow(active, two) "
            "down = MatMul(squared, w) out = Sub(y, down)"
        )
    )
    assert {x for op in ("MatMul", "Neg", "Relu", "Sub") for x in types_of(half, op)} == {FP16}


GROWING = (
    "gain = Constant<value_float = 20000.0>() large = Mul(y, gain) t = Neg(large) "
    "z = MatMul(t, w) back = Div(z, gain) out = MatMul(back, w)"
)


@pytest.mark.parametrize("wrap", [lambda model: model, *WRAPPERS])
def test_calibration_keeps_only_large_values_in_fp32(wrap):
    model = small_model(GROWING)
    half = convert_precision(wrap(model), None, "fp16", calibration=[sample(1e-3), sample()])
    check_model(half)
    assert types_of(half, "MatMul") == [FP16, FP32, FP16]
    if not any(node.op_type == "Loop" for node in half.graph.node):
        assert not error(evaluate(to_float16(model), sample()), evaluate(model, sample())) < 1
        assert error(evaluate(half, sample()), evaluate(model, sample())) < 0.005


def test_calibration_keeps_the_whole_of_a_large_residual_stream_in_fp32():
    model = small_model(
        "a = MatMul(y, w) early = Add(y, a) gain = Constant<value_float = 20000.0>() "
        "b = Mul(y, gain) out = Add(early, b)"
    )
    half = convert_precision(model, None, "fp16", calibration=sample())
    assert (types_of(half, "MatMul"), types_of(half, "Add")) == ([FP16] * 2, [FP32] * 2)


def test_calibration_keeps_values_under_the_normal_range_in_fp32():
    model, feed = small_model("out = Relu(y)"), sample(1e-7)
    half = convert_precision(model, None, "fp16", calibration=feed)
    np.testing.assert_array_equal(evaluate(half, feed)["out"], evaluate(model, feed)["out"])


def test_calibration_refuses_an_overflow_that_fp32_nodes_cannot_mend():
    model = small_model("q = Cast<to = 10>(y) out = Cast<to = 1>(q)")
    with pytest.raises(InputError, match=r"'q' must have 16 bits.*bf16"):
        convert_precision(model, None, "fp16", calibration=sample(1e5))
    half = convert_precision(model, None, "bf16", calibration=sample(1e5))
    assert np.isfinite(evaluate(half, sample(1e5))["out"]).all()
