"""FP8 nodes: from Q/DQ nodes as TensorRT Model Optimizer writes them, and from calibration."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from tests import corpus, problems
from trt_fmha_plugin import InputError, expand, rewrite, verify
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.rewrite.emit import fusion
from trt_fmha_plugin.transforms.expand import attention
from trt_fmha_plugin.verification.rows import row_errors

from .building import BOOL, FLOAT, HALF, HEADS, INF, SIZE, Graph
from .checks import assert_accepted, assert_same, left_alone, operators, plugin_nodes, run, specs

FP8, BF16 = TensorProto.FLOAT8E4M3FN, TensorProto.BFLOAT16
ZERO = np.zeros((), ml_dtypes.float8_e4m3fn)
STEPS = {"q": 0.004, "k": 0.009, "v": 0.008, "s": 0.02, "p": 1 / 448, "o": 0.007}
# The opset, the operators' prefix and domain, and the Q node's further inputs and attributes.
FORMS = {
    "standard": (19, "", "", [ZERO], {}),
    "no zero point": (21, "", "", [], {"output_dtype": FP8}),
    "custom": (17, "TRT_FP8", "trt", [], {}),
    "renamed": (20, "", "trt", [ZERO], {"saturate": 1}),
}
every_form = pytest.mark.parametrize("form", FORMS)


class Quantised(Graph):
    def __init__(self, form="standard", dtype=FLOAT):
        opset, self.prefix, self.domain, self.zero, self.attributes = FORMS[form]
        super().__init__(opset, dtype)

    def quantise(self, x, step):
        node = getattr(self, f"{self.prefix}QuantizeLinear")
        return node(x, step, *self.zero, domain=self.domain, **self.attributes)

    def dequantise(self, x, step):
        return getattr(self, f"{self.prefix}DequantizeLinear")(x, step, domain=self.domain)

    def rounded(self, x, step):
        return self.dequantise(self.quantise(x, step), step)


def layer(form, parts, dtype=FLOAT, steps=STEPS, size=SIZE, packed=False, factor=0.5):
    """Rounds `parts`. Q and K are scaled and turned first, and both products are FP32."""
    g, width = Quantised(form, dtype), HEADS * size
    x, seen = g.input("x", ["B", "S", 32]), g.per_key(g.mask(dtype=BOOL))

    def rounded(x, part):
        return g.rounded(x, steps[part]) if part in parts else x

    def product(*operands):
        return g.Cast(g.MatMul(*(g.Cast(x, to=FLOAT) for x in operands)), to=dtype)

    if packed:
        columns = g.Split(g.linear(x, 32, 3 * width), [width] * 3, axis=2, outputs=3)
    else:
        columns = [g.linear(x, 32, width) for _ in "qkv"]
    q, k, v = (g.split(part, size=size) for part in columns)
    k = g.Mul(g.Transpose(k, perm=[0, 1, 3, 2]), factor)
    scores = rounded(product(rounded(g.Mul(q, factor), "q"), rounded(k, "k")), "s")
    weights = rounded(g.Softmax(g.Where(seen, scores, -INF), axis=3), "p")
    rounded(g.merge(product(weights, rounded(v, "v"))), "o")
    g.nodes[-1].output[0] = "y"
    return g.model("y"), g.feeds()


@pytest.fixture
def exact_weights(monkeypatch):
    """Expanded nodes do not round their weights, in whose noise a small fault could hide."""
    monkeypatch.setattr(attention, "round_to_fp8", lambda weights: weights)


def errors(model, fused, feeds):
    """Those of all rows of all outputs."""
    pairs = [zip(run(fused, f).values(), run(model, f).values(), strict=True) for f in feeds]
    return np.concatenate([row_errors(*pair).ravel() for outputs in pairs for pair in outputs])


def producers(model, node):
    made = {name: other for other in model.graph.node for name in other.output}
    return [made.get(name) for name in node.input]


def only_block(report):
    (block,) = report.blocks
    assert ("Hopper" in " ".join(block.notes)) == bool(block.form)
    return block


@every_form
@pytest.mark.parametrize("dtype", [FLOAT, HALF])
def test_scales_come_from_the_graph(form, dtype, exact_weights):
    model, feeds = layer(form, "qkvp", dtype)
    report = rewrite(model, strict=True)
    block, (spec,), (node,) = only_block(report), specs(report.model), plugin_nodes(report.model)
    assert (block.dtype, block.form, block.mask) == ("float8_e4m3fn", "FP8", "key mask")
    assert (spec.out_type, report.warnings) == ("float16", ())
    scales = [spec.q_scale, spec.k_scale, spec.v_scale]
    assert scales == pytest.approx([STEPS[part] for part in "qkv"], rel=1e-3)
    for quantiser in producers(report.model, node)[:3]:
        assert quantiser.op_type.endswith("QuantizeLinear")
        assert producers(report.model, quantiser)[0].op_type == "Add"
    assert operators(report.model)["Transpose"] == 0
    found = errors(layer(form, "qkv", dtype)[0], report.model, feeds)
    # ONNX Runtime skips FP16 roundings by the nodes around, so a few FP8 numbers then differ.
    assert (found.max() if dtype == FLOAT else np.median(found)) < 1e-3
    assert_accepted(report.model, feeds)
    again = rewrite(report.model)
    assert (again.model, again.blocks[0].form) == (report.model, "FP8")


@pytest.mark.parametrize("dtype", [HALF, BF16])
def test_a_step_that_moves_past_a_factor_needs_no_cast(dtype):
    model, feeds = layer("custom", "qkvp", dtype, factor=SIZE**-0.2)
    fused = rewrite(model, strict=True).model
    assert operators(fused)["Cast"] == 1  # of the mask
    assert specs(fused)[0].out_type == helper.tensor_dtype_to_np_dtype(dtype).name
    verify(model, fused, inputs=feeds, backend="cpu").check()


@pytest.mark.parametrize("form", ["standard", "custom"])
@pytest.mark.parametrize(("size", "packed"), [(16, False), (16, True), (24, False)])
def test_a_q_node_after_it_gives_an_fp8_output(form, size, packed, exact_weights):
    model, feeds = layer(form, "qkvpo", size=size, packed=packed)
    fused = rewrite(model, strict=True).model
    (spec,) = specs(fused)
    assert (spec.out_type, spec.out_scale) == ("", pytest.approx(1 / STEPS["o"]))
    assert ("qkv" in spec.inputs) == packed
    # Only a value on the edge between two numbers may round the other way.
    found = errors(layer(form, "qkvo", size=size, packed=packed)[0], fused, feeds)
    assert np.mean(found > 1e-6) < 0.05
    assert found.max() < 0.05
    assert_accepted(fused, feeds)


@pytest.mark.parametrize("form", ["standard", "custom"])
def test_verify_allows_for_fp8_but_finds_faults(form):
    model, _ = layer(form, "qkvp")
    fused = rewrite(model).model
    result = verify(model, fused, backend="cpu")
    assert result.passed, result.failure
    (node,) = plugin_nodes(fused)
    next(a for a in node.attribute if a.name == "k_scale").f *= 1.5
    assert not verify(model, fused, backend="cpu").passed


def test_an_expanded_model_below_opset_19_is_standard():
    model, feeds = layer("custom", "qkvpo")
    fused = rewrite(model).model
    expanded = expand(fused)
    assert {node.domain for node in expanded.graph.node} == {""}
    np.testing.assert_allclose(problems.run(expanded, feeds[0])[0], run(fused, feeds[0])["y"])


@every_form
@pytest.mark.parametrize("dtype", [FLOAT, HALF])
def test_rounded_inputs_alone_fuse_in_16_bits_and_stay_rounded(form, dtype):
    model, feeds = layer(form, "qkv", dtype)
    report = rewrite(model, strict=True)
    assert (only_block(report).dtype, report.blocks[0].mask) == ("float16", "key mask")
    assert "--precision fp8" in report.blocks[0].notes[0]
    assert_same(model, report.model, feeds)
    assert only_block(rewrite(model, precision="fp8")).form == "FP8"


@every_form
@pytest.mark.parametrize("dtype", [FLOAT, HALF])
def test_16_bits_drop_the_rounding_between_the_products_and_no_other(form, dtype):
    model, feeds = layer(form, "qkvsp", dtype)
    report = rewrite(model, precision="fp16", strict=True)
    assert report.blocks[0].notes == tuple(
        f"the {what} are no longer quantised" for what in ("scores", "probabilities")
    )
    assert_same(layer(form, "qkv", dtype)[0], report.model, feeds)


@pytest.mark.parametrize(
    ("parts", "steps", "precision", "reason"),
    [
        ("qkvps", {}, None, "cannot round scores"),
        ("kvs", {}, None, "cannot round scores"),
        ("qkp", {}, None, "needs them, Q, K and V"),
        ("kvp", {}, None, "needs them, Q, K and V"),
        ("qkvp", {"p": 0.5 / 448}, None, "about 1/448"),
        ("qkvp", {"p": 1.0}, None, "about 1/448"),
        ("qkvp", {"v": np.array([0.008, 0.01])}, None, "one scale each"),
        ("qkvp", {}, "int8", "rounds the probabilities to FP8"),
    ],
)
def test_other_rounding_stays_and_the_remedies_work(parts, steps, precision, reason):
    model, _ = layer("standard", parts, steps=STEPS | steps)
    assert "--precision fp16 or fp8" in left_alone(model, reason, precision=precision).reason
    for remedy in ("fp16", "fp8"):
        notes = only_block(rewrite(model, precision=remedy)).notes
        assert any("probabilities" in note or "scores" in note for note in notes)


def test_e5m2_is_no_fp8_node():
    model, _ = layer("no zero point", "qkvp")
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear":
            node.attribute[0].i = TensorProto.FLOAT8E5M2
    left_alone(model, "E4M3")


@pytest.mark.parametrize(("place", "reason"), [(0, "same scale"), (1, "changes the probabilities")])
def test_a_pair_with_two_scales_is_no_rounding(place, reason):
    g = Graph(21)
    q, k, v = g.qkv()
    steps = [lambda x: g.Softmax(x, axis=3)]
    steps.insert(place, lambda x: g.DequantizeLinear(g.QuantizeLinear(x, 0.01, ZERO), 0.02))
    model = g.model(g.MatMul(steps[1](steps[0](g.scores(q, k))), v))
    left_alone(model, reason, precision="fp16")


def cached(style, form="standard", dtype=HALF, size=SIZE):
    """Grouped-query attention on past keys and values, and the present ones."""
    g, present = Quantised(form, dtype), []

    def operand(part):
        step, shape = STEPS[part], ["B", 1, "P", size]
        new = g.input(part, ["B", 1, "S", size])
        stored = style not in ("rounded", "mismatched")
        make = lambda shape: 100 * g.rng.standard_normal(shape).clip(-4, 4)  # noqa: E731
        past = g.input(f"past_{part}", shape, *((FP8, make) if stored else ()))
        if style in ("rounded", "mismatched"):
            present.append(g.Concat(past, new, axis=2))
            whole = g.dequantise(g.quantise(present[-1], step), step * (1 + (style != "rounded")))
        elif style == "joined in fp8":
            present.append((g.Concat(past, g.quantise(new, step), axis=2), FP8))
            whole = g.dequantise(present[-1][0], step)
        elif style == "cast":
            whole = g.Mul(g.Cast(past, to=dtype), step)
        elif style == "turned":
            columns = g.input(f"turned_{part}", ["B", 1, size, "P"], FP8, make)
            whole = g.Transpose(g.dequantise(columns, step), perm=[0, 1, 3, 2])
        else:
            new = {
                "joined wide": g.rounded(new, step),
                "exact new": new,
                "two steps": g.rounded(new, 1.3 * step),
            }[style]
            whole = g.Concat(g.dequantise(past, step), new, axis=2)
            present.append((g.quantise(whole, step), FP8))
        return g.Expand(whole, [1, HEADS, 1, 1])

    scores = g.scores(g.input("q", ["B", HEADS, "S", size]), operand("k"))
    return g.model(g.weigh(scores, operand("v")), *present), g.feeds()


@pytest.mark.parametrize("form", ["standard", "custom"])
@pytest.mark.parametrize(
    ("style", "size", "quantisers"),
    [
        ("rounded", 16, 2),
        ("mismatched", 16, 2),
        ("joined in fp8", 16, 2),
        ("joined in fp8", 24, 4),
        ("joined wide", 16, 4),
        ("cast", 16, 0),
        ("turned", 16, 2),
    ],
)
def test_k_and_v_alone_are_an_fp8_cache(form, style, size, quantisers):
    model, feeds = cached(style, form, size=size)
    report = rewrite(model, strict=True)
    block = only_block(report)
    assert (block.dtype, block.form, block.num_kv_heads) == ("float16", "FP8 cache", 1)
    assert operators(report.model)[f"{FORMS[form][1]}QuantizeLinear"] == quantisers
    assert errors(model, report.model, feeds).max() < 3e-3
    assert_accepted(report.model, feeds)
    assert only_block(rewrite(model, precision="fp16")).form is None


@pytest.mark.parametrize("style", ["exact new", "two steps"])
def test_keys_that_are_not_all_rounded_alike_are_no_fp8_cache(style):
    model, feeds = cached(style)
    report = rewrite(model, strict=True)
    assert only_block(report).form is None
    assert errors(model, report.model, feeds).max() < 3e-3


@pytest.mark.parametrize("parts", ["k", "v", "qk", "qv", "o"])
def test_other_rounded_operands_stay_as_they_are(parts):
    model, feeds = layer("standard", parts)
    report = rewrite(model, strict=True)
    assert only_block(report).form is None
    assert_same(model, report.model, feeds)


@pytest.mark.parametrize("precision", ["fp8", "block8"])
@pytest.mark.parametrize("name", ["bert_dy23_sdpa", "gpt2_ts14_eager_hf4", "llama_ts17_eager_fp16"])
def test_exports(name, precision):
    feeds = corpus.feeds(name)
    calibration = feeds if precision == "fp8" else None
    report = rewrite(corpus.path(name), precision=precision, calibration=calibration, strict=True)
    assert {block.form for block in report.blocks} == {"FP8" if calibration else "block scales"}
    domains = {node.domain for node in protos.all_nodes(report.model)}
    assert domains <= {opset.domain for opset in report.model.opset_import}
    assert_accepted(report.model, feeds)
    verify(corpus.path(name), report.model, inputs=feeds, backend="cpu").check()


def test_measured_steps_are_powers_of_two_with_a_margin_and_shared_if_near():
    g = Graph(19)
    q, k, v = (g.input(x, [1, HEADS, 5, SIZE]) for x in "qkv")
    model = g.model(g.weigh(g.scores(g.Mul(q, 0.3), k), v))
    samples = {x: g.rng.uniform(-1, 1, (20, HEADS, 5, SIZE)).astype(np.float32) for x in "qkv"}
    samples["q"][17, 0, 0, 0], samples["k"][2, 1, 1, 1] = -5, 60
    (spec,) = specs(rewrite(model, precision="fp8", calibration=samples).model)
    assert (spec.q_scale, spec.k_scale, spec.v_scale) == pytest.approx((0.15, 0.5, 2**-7))


def test_measured_projections_share_one_q_node_and_the_graphs_own_serves_the_output():
    model, feeds = layer("custom", "o", HALF)
    fused = rewrite(model, precision="fp8", calibration=feeds, strict=True).model
    (spec,), counts = specs(fused), operators(fused)
    assert (spec.inputs[0], spec.out_type) == ("qkv", "")
    assert (counts["MatMul"], counts["TRT_FP8QuantizeLinear"], counts["Cast"]) == (1, 1, 1)
    verify(model, fused, inputs=feeds, backend="cpu").check()


def test_block_scales_need_no_calibration_and_no_node():
    model, feeds = layer("standard", "", HALF, size=24)
    report = rewrite(model, precision="block8", strict=True)
    block, (spec,) = only_block(report), specs(report.model)
    assert (block.dtype, block.form, block.head_size) == ("float16", "block scales", 32)
    assert (spec.q_block, spec.k_block, spec.v_block) == (1, 128, 1)
    assert operators(report.model)["QuantizeLinear"] == 0
    assert errors(model, report.model, feeds).max() < 0.08


def test_a_scale_that_is_a_tensor_keeps_16_bits():
    g = Graph(19)
    q, k, v = g.qkv()
    model = g.model(g.weigh(g.Mul(g.scores(q, k), g.input("gain", [HEADS, 1, 1])), v))
    report = rewrite(model, precision="fp8", calibration=g.feeds())
    assert "not FP8, as its scales" in only_block(report).notes[0]
    assert_same(model, report.model, g.feeds())


@pytest.mark.parametrize(
    ("parts", "precision", "note"),
    [("qkv", "fp8", "not FP8"), ("kv", None, "not FP8"), ("", "block8", "not block-scaled")],
)
def test_a_form_without_a_kernel_falls_back_to_16_bits(monkeypatch, parts, precision, note):
    monkeypatch.setattr(fusion, "best_family", lambda *_: None)
    model, feeds = layer("standard", parts)
    report = rewrite(model, precision=precision)
    assert f"{note}, as the plugin refuses that (no kernel" in only_block(report).notes[0]
    assert_same(model, report.model, feeds)
    assert "--precision fp16" in left_alone(layer("standard", "qkvp")[0], "no kernel").reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8"}, "FP8 scales from: give calibration"),
        ({"precision": "block8", "calibration": {}}, "int8 or fp8"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(InputError, match=message):
        rewrite(layer("standard", "")[0], **options)


@pytest.mark.parametrize(
    ("quantise", "dequantise"),
    [
        ("TRT_DynamicQuantize", "TRT_BlockDequantize"),
        ("TRT_FP4DynamicQuantize", "TRT_BlockDequantize"),
        ("TRT_MXFP8DynamicQuantize", "TRT_MXFP8DequantizeLinear"),
    ],
)
def test_shapes_are_followed_through_block_quantisation(quantise, dequantise):
    g = Graph(21, HALF)
    x = g.input("x", ["B", "S", HEADS * SIZE])
    stored = getattr(g, quantise)(x, outputs=2, domain="trt", block_size=16, axis=-1)
    model = g.model(g.layer(getattr(g, dequantise)(*stored, domain="trt", output_dtype=HALF)))
    report = rewrite(model, strict=True)
    block = only_block(report)
    assert (block.num_heads, block.head_size, block.dtype) == (HEADS, SIZE, "float16")
    assert (operators(report.model)[quantise], report.warnings) == (1, ())
