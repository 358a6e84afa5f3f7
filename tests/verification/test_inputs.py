"""Inputs follow from what a graph does with them. No name here says what an input is."""

import functools

import numpy as np
import onnx
import pytest
from onnx import helper

import trt_fmha_plugin
from tests import corpus
from tests.reference import skip_unless_reliable
from tests.rewrite.building import BOOL, FLOAT, HEADS, INT32, INT64, LOWEST, SIZE, Graph
from trt_fmha_plugin.cli.verifying import show_verification
from trt_fmha_plugin.graph.inputs import traced_inputs
from trt_fmha_plugin.graph.signature import Sizes, choose_shapes
from trt_fmha_plugin.verification.feeds import FeedMaker

verify = functools.partial(trt_fmha_plugin.verify, backend="cpu")
SIZES = Sizes(batch=3, length=12, past=5)


def made(model, padding="right", sizes=SIZES):
    inputs = traced_inputs(model)
    return FeedMaker(inputs).make(choose_shapes(inputs, sizes), padding)


def assert_well_tested(model, right_padded=False):
    skip_unless_reliable(model)
    fused = trt_fmha_plugin.rewrite(model, strict=True, right_padded=right_padded).model
    result = verify(model, fused, right_padded=right_padded)
    assert result.passed, result.failure
    assert not result.untested


def anonymous(model):
    """The model with numbers for the names of its inputs, and no names for their axes."""
    names = {value.name: f"input.{n}" for n, value in enumerate(model.graph.input)}
    for value in model.graph.input:
        value.name = names[value.name]
        for axis in value.type.tensor_type.shape.dim:
            axis.ClearField("dim_param")
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    return model


@pytest.mark.parametrize(
    "name",
    [
        "bert_ts14_sdpa_hf4",
        "bert_ts17_eager_hf4_ortattn",
        "gpt2_past_dy18_sdpa",
        "llama_past_ts17_sdpa_hf4",
        "nnencoder_dy18",
    ],
)
def test_names_make_no_difference_to_shapes_and_masks(name):
    named, nameless = made(corpus.model(name)), made(anonymous(corpus.model(name)))
    for (key, expected), actual in zip(named.items(), nameless.values(), strict=True):
        assert actual.shape == expected.shape
        if "mask" in key:
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "hide", "shown", "hidden"),
    [
        (BOOL, lambda g, m, s: g.Where(m, s, LOWEST), 1, 0),
        (BOOL, lambda g, m, s: g.Where(m, -np.inf, s), 0, 1),
        (FLOAT, lambda g, m, s: g.Add(s, g.Mul(g.Sub(1.0, m), -1e4)), 1, 0),
        (FLOAT, lambda g, m, s: g.Sub(s, g.Mul(m, 1e9)), 0, 1),
        (INT64, lambda g, m, s: g.Where(g.Greater(m, 0), LOWEST, s), 0, 1),
        (INT64, lambda g, m, s: g.Where(g.Equal(m, 77), LOWEST, s), 1, 77),
    ],
)
def test_a_mask_gets_the_values_that_show_and_hide_a_key(dtype, hide, shown, hidden):
    g = Graph()
    q, k, v = g.qkv()
    model = g.model(g.weigh(hide(g, g.per_key(g.input("a", ["B", "S"], dtype)), g.scores(q, k)), v))
    whole, *padded = made(model)["a"]
    assert (whole == shown).all()
    assert [(row[0], row[-1]) for row in padded] == [(shown, hidden)] * 2
    assert_well_tested(model)


def test_masks_of_probabilities_and_outer_products_are_found():
    g = Graph()
    q, k, v = g.qkv()
    a, b = (g.Cast(g.per_key(g.input(name, ["B", "S"], INT64)), to=FLOAT) for name in "ab")
    both = g.MatMul(g.Transpose(a, perm=[0, 1, 3, 2]), a)
    weights = g.Softmax(g.Add(g.scores(q, k), g.Mul(g.Sub(both, 1.0), 1e4)), axis=3)
    feed = made(g.model(g.MatMul(g.Mul(weights, b), v)))
    assert [(feed[name][0].min(), feed[name][1, -1]) for name in "ab"] == [(1, 0)] * 2


@pytest.mark.parametrize("pad", [0, 1, 49])
def test_tokens_that_make_the_mask_are_padded(pad):
    g = Graph()
    ids = g.input("a", ["B", "S"], INT64)
    x = g.Gather(g.rng.standard_normal((50, HEADS * SIZE)), ids)
    model = g.model(g.layer(x, lambda s: g.Where(g.per_key(g.Equal(ids, pad)), LOWEST, s)))
    whole, padded, _ = made(model)["a"]
    assert pad not in whole and len(set(whole)) > 5 and padded[-1] == pad
    assert_well_tested(model)


def test_lengths_stay_within_the_keys_that_they_are_compared_with():
    g = Graph()
    q, k, v = g.qkv(keys="T")
    ends = g.Unsqueeze(g.input("a", ["B"], INT64), axes=[1, 2, 3])
    model = g.model(g.weigh(g.Where(g.Less(g.positions(q, k)[1], ends), g.scores(q, k), LOWEST), v))
    feed = made(model, sizes=Sizes(batch=3, length=5, stagger=40))
    assert feed["a"][0] == feed["k"].shape[2] == 45 > feed["a"][1] > 0
    assert_well_tested(model)


def test_indices_stay_within_a_table_after_an_offset():
    g = Graph()
    model = g.model(g.Gather(np.zeros((4, 5)), g.Add(g.input("a", ["B", "S"], INT64), 2), axis=1))
    assert set(made(model)["a"].flat) == {0, 1, 2}


@pytest.mark.parametrize("room", [20, "N"])
def test_a_static_cache_is_written_where_it_has_room(room):
    g = Graph(24)
    q, *new = g.qkv()
    starts, ends = g.input("a", ["B"], INT64), g.input("b", ["B"], INT64)
    caches = [g.input(name, ["B", HEADS, room, SIZE]) for name in "cd"]
    k, v = (g.TensorScatter(*pair, starts) for pair in zip(caches, new, strict=True))
    model = g.model(g.Attention(q, k, v, "", "", "", ends, is_causal=1))
    feed = made(model)
    assert (feed["b"] == feed["a"] + 12).all() and feed["a"].min() >= 0
    assert feed["b"].max() == feed["c"].shape[2] > feed["b"].min()
    assert_well_tested(model)


def test_slots_of_a_static_cache_follow_each_other():
    g = Graph()
    new, cache = g.input("a", ["B", HEADS, "S", SIZE]), g.input("b", ["B", HEADS, 20, SIZE])
    slots = g.Expand(g.Unsqueeze(g.input("c", ["N"], INT64), axes=[1]), g.Shape(new))
    assert made(g.model(g.ScatterElements(cache, slots, new, axis=2)))["c"].tolist() == [
        *range(8, 20)
    ]


def test_the_inputs_of_group_query_attention_agree():
    g = Graph()
    q, k, v = (
        g.input(n, ["B", "S", heads * SIZE]) for n, heads in zip("qkv", (4, 2, 2), strict=True)
    )
    caches = [g.input(name, ["B", "H", "P", "D"]) for name in "ab"]
    counts = g.input("c", ["B"], INT32), g.input("d", [], INT32)
    options = {"num_heads": 4, "kv_num_heads": 2, "domain": "com.microsoft", "outputs": 3}
    feed = made(g.model(*g.GroupQueryAttention(q, k, v, *caches, *counts, **options)), "none")
    assert feed["a"].shape == feed["b"].shape == (3, 2, 5, SIZE)
    assert (feed["c"].tolist(), feed["d"]) == ([16] * 3, 17)


def pooled(g, mask, stride):
    return g.MaxPool(mask, kernel_shape=[1, 1], strides=[stride] * 2)


def sliced(g, mask, stride):
    return g.Slice(mask, [0, 0], [2**31] * 2, [2, 3], [stride] * 2)


def reduced(g, mask, stride):
    return g.ReduceMax(g.Reshape(mask, [0, 3, stride, 4, stride]), axes=[2, 4], keepdims=0)


def patches(stride, sides=("Y", "X"), shrink=pooled):
    """Attention over an image's patches, of which a mask hides those without a pixel."""
    g = Graph()
    image, mask = g.input("a", ["B", "C", *sides]), g.input("b", ["B", *sides], BOOL)
    x = g.Conv(image, g.rng.standard_normal((HEADS * SIZE, 2, 1, 1)), strides=[stride] * 2)
    mask = g.Cast(g.Unsqueeze(mask, axes=[1]), to=FLOAT)
    seen = g.Greater(g.Reshape(shrink(g, mask, stride), [0, 1, 1, -1]), 0.0)
    x = g.Transpose(g.Reshape(x, [0, 0, -1]), perm=[0, 2, 1])
    return g.model(g.layer(x, lambda scores: g.Where(seen, scores, LOWEST)))


@pytest.mark.parametrize(
    ("stride", "sides", "shrink"),
    [(64, "YX", pooled), (16, (48, 64), sliced), (16, (48, 64), reduced)],
)
def test_images_are_padded_on_two_sides_and_enlarged(stride, sides, shrink):
    model = patches(stride, sides, shrink)
    last = made(model)["b"][-1]
    assert last[0, 0] and not last[0, -1] and not last[-1, 0]
    assert_well_tested(model)
    promised = trt_fmha_plugin.rewrite(model, right_padded=True).model
    assert "differs" in verify(model, promised, right_padded=True).failure


def test_what_went_untested_is_said(capsys):
    model = patches(16)
    fused = trt_fmha_plugin.rewrite(model).model
    (small,) = verify(model, fused, shapes="a:2x2x16x16").untested
    assert "FmhaAttention node" in small and "only one key" in small
    result = verify(model, fused, inputs=made(model, "none"))
    assert result.passed and "saw no hidden key" in result.notes[-1]
    show_verification(result)
    *_, warning, verdict = capsys.readouterr().out.splitlines()
    assert warning == f"Warning: {result.notes[-1]}" and "only as far as" in verdict
    assert not verify(model, fused, inputs=made(model, sizes=Sizes(2, 1, side=64))).untested


@pytest.mark.parametrize("holder", ["If", "Loop"])
def test_blocks_in_bodies_are_followed(holder):
    g, body = Graph(), Graph()
    q, k, v = g.qkv()
    mask, switch = g.input("a", ["B", "S"], BOOL), g.input("b", [], BOOL)
    y = body.weigh(body.Where(body.per_key(mask), LOWEST, body.scores(q, k)), v)
    if holder == "If":
        other = Graph()
        y = g.If(switch, then_branch=body.graph(y), else_branch=other.graph(other.Neg(q)))
    else:
        body.input("turn", [], INT64)
        graph = body.graph((body.Identity(body.input("going", [], BOOL)), BOOL), y)
        y = g.Loop(g.Mul(g.Cast(switch, to=INT64), 2), np.array(True), body=graph)
        y = g.Add(q, g.ReduceSum(g.Reshape(y, [-1]), axes=[0]))
    model = g.model(y)
    assert_well_tested(model)
    feed = made(model) | {"b": np.array(False)}
    (gap,) = verify(model, trt_fmha_plugin.rewrite(model).model, inputs=feed).untested
    assert "never ran" in gap


def biased(axes, wrong_at=None):
    """Attention that is right only while that axis of its bias is as long as the scores'."""
    g = Graph()
    q, k, v = g.qkv(keys="T")
    bias = g.input("a", axes)
    scores = g.Add(g.scores(q, k), bias)
    if wrong_at is not None:
        ratio = g.Div(g.length(scores, wrong_at), g.length(bias, wrong_at))
        scores = g.Mul(scores, g.Cast(ratio, to=FLOAT))
    g.nodes.append(helper.make_node("Identity", [g.weigh(scores, v)], ["out"]))
    return g.model("out")


@pytest.mark.parametrize("axis", range(4))
def test_a_bias_is_tried_with_each_axis_at_one(axis):
    result = verify(biased("wxyz"), biased("wxyz", axis))
    failed = [entry.case for entry in result.comparisons if not entry.passed]
    assert len(failed) == 1 and failed[0].startswith("a:")
    assert failed[0][2:].split(",")[0].split("x")[axis] == "1"


def test_a_bias_must_broadcast_along_an_axis_that_shares_its_name():
    original, wrong = (biased(["B", HEADS, "S", "T"], axis) for axis in (None, 3))
    failed = [entry.case for entry in verify(original, wrong).comparisons if not entry.passed]
    assert [case.split(",")[0] for case in failed] == ["a:2x2x35x1"]


def test_a_width_that_weights_fix_is_no_length():
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]>
        linear (float[a, b, c] x) => (float[?, ?, ?] y) <float[3, 1] w = {1, 2, 3}> {
            y = MatMul(x, w)
        }"""
    )
    assert made(model)["x"].shape == (3, 12, 3)


def test_progress_is_reported():
    calls, model = [], patches(16)
    verify(model, trt_fmha_plugin.rewrite(model).model, progress=lambda *call: calls.append(call))
    assert {"Running the original", "Running the fused model"} < {phase for phase, *_ in calls}
    assert all(0 <= done < total for _, done, total in calls)


@pytest.mark.parametrize("name", ["mask", "positions"])
def test_a_mask_that_became_a_bias_must_hide_a_key(name):
    g = Graph()
    q, k, v = g.qkv()
    term = g.per_key(g.input(name, ["B", "S"], make=np.ones))
    term = g.Mul(g.Sub(1.0, term), -1e9) if name == "mask" else term
    model = g.model(g.weigh(g.Add(g.scores(q, k), term), v))
    report = trt_fmha_plugin.rewrite(model)
    assert report.blocks[0].mask == "bias"
    assert not verify(model, report.model).untested
    gaps = verify(model, report.model, inputs=g.feed(B=2, S=9)).untested
    assert ["saw no hidden key" in gap for gap in gaps] == [True] * (name == "mask")


@pytest.mark.parametrize("form", ["masked logits", "large fill", "column"])
def test_a_false_promise_of_right_padding_is_found(form):
    g = Graph()
    mask = g.input("a", ["B", "S", 1][: 3 if form == "column" else 2], INT64)
    hidden = g.Sub(1.0, g.Cast(g.Flatten(mask), to=g.dtype))
    y = g.layer(g.input("x", ["B", "S", 32]), lambda x: g.Add(x, g.Mul(g.per_key(hidden), -1e9)))
    if form != "column":
        fill = -1e9 if form == "large fill" else -1e4
        y = g.Add(g.Flatten(g.linear(y, 32, 1)), g.Mul(hidden, fill))
    model = g.model(y)
    assert verify(model, trt_fmha_plugin.rewrite(model).model).passed
    assert not verify(model, trt_fmha_plugin.rewrite(model, right_padded=True).model).passed


@pytest.mark.parametrize("logarithm", [False, True])
def test_left_padding_passes_where_the_softmax_is_spelt_out(logarithm):
    g = Graph()
    q, k, v = g.qkv()
    seen = g.And(g.per_key(g.input("a", ["B", "S"], BOOL)), g.GreaterOrEqual(*g.positions(q, k)))
    scores = g.Where(seen, g.scores(q, k), -1e9)
    if logarithm:
        weights = g.Exp(g.LogSoftmax(scores))
    else:
        powers = g.Exp(g.Sub(scores, g.ReduceMax(scores, axes=[3])))
        weights = g.Div(powers, g.ReduceSum(powers, axes=[3]))
    model = g.model(g.MatMul(weights, v))
    result = verify(model, trt_fmha_plugin.rewrite(model, strict=True).model)
    assert result.passed and any("left padding" in entry.case for entry in result.comparisons)


def _in_segment(g, ids, is_right):
    same = g.Equal(g.per_key(ids), g.Unsqueeze(ids, axes=[1, 3]))
    return g.Where(same, 0.0, LOWEST) if is_right else 0.0


def _by_query(g, mask, is_right):
    return g.Where(mask if is_right else g.Slice(mask, [0], [1], [2]), 0.0, LOWEST)


def _with_bias(g, mask, is_right):
    return mask if is_right else g.Where(g.Greater(mask, -100.0), 0.0, LOWEST)


def _by_position(g, positions, is_right):
    own = positions if is_right else g.Unsqueeze(g.Range(0, g.length(positions, 1), 1), axes=[0])
    return g.Where(g.Greater(g.per_key(own), g.Unsqueeze(own, axes=[1, 3])), LOWEST, 0.0)


@pytest.mark.parametrize(
    ("declared", "bias"),
    [
        (("segment_ids", ["B", "S"], INT64), _in_segment),
        (("mask", [1, 1, "S", "S"], BOOL), _by_query),
        (("attn_mask", ["B", 1, "S", "S"], FLOAT), _with_bias),
        (("position_ids", ["B", "S"], INT64), _by_position),
    ],
)
def test_a_simplified_mask_is_caught(declared, bias):
    def model(is_right):
        g = Graph()
        q, k, v = g.qkv()
        out = g.weigh(g.Add(g.scores(q, k), bias(g, g.input(*declared), is_right)), v)
        g.nodes.append(helper.make_node("Identity", [out], ["out"]))
        return g.model("out")

    for is_right in (True, False):
        assert (
            verify(model(True), trt_fmha_plugin.rewrite(model(is_right)).model).passed == is_right
        )


@pytest.mark.parametrize("heads", [{}, {"q_num_heads": HEADS, "kv_num_heads": HEADS}])
def test_only_the_original_says_which_queries_see_no_key(heads):
    def model(hides_queries):
        g = Graph(opset=23)
        operands = [g.input(x, ["B", "S", HEADS * SIZE]) for x in "qkv"] if heads else g.qkv()
        mask = g.mask(dtype=BOOL)
        queries = g.Unsqueeze(mask if hides_queries else g.Or(mask, True), axes=[1, 3])
        inputs = [*operands, g.And(g.per_key(mask), queries)]
        g.nodes.append(helper.make_node("Attention", inputs, ["out"], **heads))
        return g.model("out")

    skip_unless_reliable(model(False))
    for original, source in [(False, False), (True, True), (False, True)]:
        result = verify(model(original), trt_fmha_plugin.rewrite(model(source)).model)
        assert result.passed == (original == source)


def test_enlarged_inputs_stay_within_memory(monkeypatch):
    make, sizes = FeedMaker.make, []

    def watched(self, shapes, *arguments):
        sizes.append(max(map(np.prod, shapes.values())))
        assert sizes[-1] < 2**28
        return make(self, shapes, *arguments)

    monkeypatch.setattr(FeedMaker, "make", watched)
    g = Graph()
    operands = [g.input(x, ["B", "S", HEADS * SIZE]) for x in "qkv"]
    bias = g.input("b", ["?", "?", "S", "S"])
    options = {"num_heads": HEADS, "unidirectional": 1, "scale": -0.3, "domain": "com.microsoft"}
    model = g.model(g.MultiHeadAttention(*operands, "", "", bias, **options))
    assert verify(model, trt_fmha_plugin.rewrite(model).model).passed
    assert sizes


def test_a_mask_in_which_positions_are_counted_holds_no_ids():
    """As in OPT."""
    g = Graph()
    mask = g.mask("given")
    positions = g.Add(g.Mul(g.CumSum(mask, 1), mask), 1)
    x = g.Gather(g.rng.standard_normal((300, HEADS * SIZE)), positions)
    model = g.model(g.layer(x, lambda s: g.Where(g.per_key(g.Cast(mask, to=BOOL)), s, LOWEST)))
    assert set(made(model)["given"].flat) == {0, 1}
