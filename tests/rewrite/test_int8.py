"""INT8 nodes, with scales from Q/DQ nodes or from calibration."""

import numpy as np
import pytest

from tests import corpus
from trt_fmha_plugin import InputError, rewrite

from .building import BOOL, FLOAT, HEADS, INF, SIZE, Graph
from .checks import assert_accepted, left_alone, operators, run, specs

STEPS = {"q": 0.03, "k": 0.035, "v": 0.04, "p": 1 / 127, "out": 0.025}


def rounded(g, x, step, zero=None):
    zero = np.int8(0) if zero is None else zero
    return g.DequantizeLinear(g.QuantizeLinear(x, step, zero), step, zero)


def quantised_layer(opset=17, early=False, steps=STEPS, zero=None, size=SIZE):
    """Q/DQ before both products and after the block; `early` adds them before the heads split."""
    g = Graph(opset)
    x, seen = g.input("x", ["B", "S", 32]), g.per_key(g.mask(dtype=BOOL))

    def step(x, part):
        return rounded(g, x, steps[part], zero) if part in steps else x

    def operand(part):
        projected = g.linear(x, columns=HEADS * size)
        if early:
            return step(g.split(step(projected, part), size=size), part)
        heads = g.split(projected, size=size)
        return step(g.Mul(heads, 0.5) if part == "q" else heads, part)

    scores = g.Where(seen, g.scores(operand("q"), operand("k")), -INF)
    context = g.MatMul(step(g.Softmax(scores, axis=3), "p"), operand("v"))
    return g.model(step(g.merge(step(context, "out") if early else context), "out")), g.feeds()


def differences(model, fused, feeds):
    pairs = [zip(run(model, f).values(), run(fused, f).values(), strict=True) for f in feeds]
    return np.concatenate([np.abs(a - b).ravel() for outputs in pairs for a, b in outputs])


def cosine(first, second):
    return np.vdot(first, second) / np.linalg.norm(first) / np.linalg.norm(second)


@pytest.mark.parametrize(
    ("opset", "early", "size", "pack"),
    [(13, False, 16, True), (21, True, 16, True), (11, False, 16, False), (19, False, 24, True)],
)
def test_scales_come_from_the_graph(opset, early, size, pack):
    model, feeds = quantised_layer(opset, early, size=size)
    report = rewrite(model, strict=True, pack_qkv=pack)
    (spec,) = specs(report.model)
    assert report.blocks[0].dtype == "int8"
    assert spec.scale == pytest.approx(SIZE**-0.5 * STEPS["q"] * STEPS["k"])
    assert spec.prob_scale == pytest.approx(STEPS["p"])
    assert spec.out_scale == pytest.approx(STEPS["v"] / STEPS["out"])
    # Only a value that lies on the edge between two integers may round the other way.
    errors = differences(model, report.model, feeds)
    assert errors.max() <= 1.01 * STEPS["out"]
    assert (errors > 1e-6).mean() < 0.01
    assert operators(report.model)["Transpose"] == 0
    assert_accepted(report.model, feeds)
    assert rewrite(report.model).model == report.model


@pytest.mark.parametrize(("missing", "note"), [("out", "V's scale"), ("p", "keep 8 bits")])
def test_a_missing_scale_is_noted(missing, note):
    model, feeds = quantised_layer(steps={x: step for x, step in STEPS.items() if x != missing})
    report = rewrite(model, strict=True)
    assert any(note in text for text in report.blocks[0].notes)
    assert differences(model, report.model, feeds).max() <= STEPS["v"]


def test_quantised_inputs_alone_stay_as_they_are():
    model, feeds = quantised_layer(steps={x: STEPS[x] for x in "qkv"})
    report = rewrite(model, strict=True)
    assert report.blocks[0].dtype == "float16"
    assert differences(model, report.model, feeds).max() < 5e-3


@pytest.mark.parametrize("zero", [np.int8(3), np.uint8(128)])
def test_other_quantisation_is_refused_unless_a_precision_is_chosen(zero):
    model, feeds = quantised_layer(zero=zero)
    left_alone(model, "zero point 0")
    report = rewrite(model, precision="fp16", strict=True)
    assert "the probabilities are no longer quantised" in report.blocks[0].notes
    assert differences(model, report.model, feeds).mean() < STEPS["out"]


def test_quantised_scores_are_refused_unless_a_precision_is_chosen():
    g = Graph()
    q, k, v = g.qkv()
    model = g.model(g.weigh(rounded(g, g.scores(q, k), 0.05), v))
    left_alone(model, "round scores")
    report = rewrite(model, precision="fp16", strict=True)
    assert report.blocks[0].notes == ("the scores are no longer quantised",)
    assert differences(model, report.model, g.feeds()).max() < 0.05


def dynamic_product(g, left, right):
    (a, a_step, a_zero), (b, b_step, b_zero) = (
        g.DynamicQuantizeLinear(x, outputs=3) for x in (left, right)
    )
    return g.Mul(g.Cast(g.MatMulInteger(a, b, a_zero, b_zero), to=FLOAT), g.Mul(a_step, b_step))


def static_product(g, left, right):
    form = (0.05, np.uint8(128))
    operands = [y for x in (left, right) for y in (g.QuantizeLinear(x, *form), *form)]
    return g.DequantizeLinear(g.QLinearMatMul(*operands, *form), *form)


@pytest.mark.parametrize("product", [dynamic_product, static_product])
@pytest.mark.parametrize("values", ["input", "weight"])
def test_integer_products_are_named_as_such(product, values):
    g = Graph()
    q, k, v = g.qkv("S", 5)
    weights = g.Softmax(product(g, q, g.Transpose(k, perm=[0, 1, 3, 2])), axis=3)
    if values == "input":
        left_alone(g.model(product(g, weights, v)), "integer operator")
    else:
        assert rewrite(g.model(product(g, weights, np.ones((5, 3))))).blocks[0].status == "other"


@pytest.mark.parametrize(
    "name",
    [
        "bert_dy18_sdpa",
        "bert_dy23_sdpa",
        "gpt2_ts14_eager_hf4",
        "bloom_ts14_eager_hf4",
        "llama_ts17_eager_fp16",
        "t5enc_ts17_eager_hf4",
    ],
)
def test_calibration(name):
    paths = [corpus.feed_path(name, index) for index in corpus.FEEDS]
    report = rewrite(corpus.path(name), precision="int8", calibration=paths, strict=True)
    assert {block.dtype for block in report.blocks} == {"int8"}
    assert_accepted(report.model, corpus.feeds(name))
    for feed in corpus.feeds(name):
        actual = run(report.model, feed)
        for output, expected in run(corpus.model(name), feed).items():
            assert cosine(actual[output].astype(float), expected.astype(float)) > 0.99


def test_the_scales_are_the_largest_values_of_all_batches():
    g = Graph()
    q, k, v = (g.input(x, [1, HEADS, 5, SIZE]) for x in "qkv")
    model = g.model(g.weigh(g.scores(q, k), v))
    samples = {x: g.rng.uniform(-1, 1, (20, HEADS, 5, SIZE)).astype(np.float32) for x in "qkv"}
    samples["q"][17, 0, 0, 0], samples["k"][2, 1, 1, 1] = -5, 3
    (spec,) = specs(rewrite(model, precision="int8", calibration=samples).model)
    assert spec.scale == pytest.approx(SIZE**-0.5 * 5 / 127 * 3 / 127)


def test_a_block_that_cannot_be_measured_stays_fp16():
    g, branches = Graph(), [Graph(), Graph()]
    x = g.input("x", ["B", "S", HEADS * SIZE])
    then, other = (branch.graph(branch.layer(x)) for branch in branches)
    flag = g.input("flag", [], BOOL, lambda _: True)
    model = g.model(g.If(flag, then_branch=then, else_branch=other))
    report = rewrite(model, precision="int8", calibration=g.feeds())
    assert {block.dtype for block in report.blocks} == {"float16"}
    assert "not INT8" in report.blocks[0].notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "give calibration"),
        ({"calibration": {}}, "choose the precision int8"),
        ({"precision": "int8", "calibration": []}, "no inputs"),
        ({"precision": "int8", "calibration": {"y": np.ones(3)}}, "lack 'x'"),
        ({"precision": "int8", "calibration": {"x": np.ones((2, 3))}}, "shape"),
        ({"precision": "int8", "calibration": {"x": np.full((2, 3, 32), np.nan)}}, "NaN"),
        ({"precision": "int8", "calibration": "missing.npz"}, "does not exist"),
        ({"precision": "int4"}, "'int8'"),
    ],
)
def test_bad_requests(options, message):
    g = Graph()
    with pytest.raises(InputError, match=message):
        rewrite(g.model(g.layer(g.input("x", ["B", "S", 32]))), **options)
