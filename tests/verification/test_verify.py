import functools

import numpy as np
import onnx.parser
import pytest
from onnx import ModelProto, helper

import trt_fmha_plugin
from tests import corpus
from tests.problems import constant
from tests.reference import skip_unless_reliable
from tests.rewrite.building import LOWEST, Graph
from trt_fmha_plugin import CheckError, InputError, UnavailableError
from trt_fmha_plugin.cli.demo import demo_model
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.signature import Sizes, choose_shapes, model_inputs
from trt_fmha_plugin.runtime import cuda
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.verification import probes, rows
from trt_fmha_plugin.verification.cases import make_cases
from trt_fmha_plugin.verification.feeds import FeedMaker

verify = functools.partial(trt_fmha_plugin.verify, backend="cpu")


@functools.cache
def _fused(name, precision):
    return trt_fmha_plugin.rewrite(corpus.path(name), precision=precision).model.SerializeToString()


def fused(name, precision=None):
    return ModelProto.FromString(_fused(name, precision))


def first_node(model):
    return next(filter(protos.is_attention, model.graph.node))


def attribute(model, name):
    return next(entry for entry in first_node(model).attribute if entry.name == name)


def replace_key_mask(model, op_type, *operands):
    """Passes the first node's key mask through an operator."""
    node = first_node(model)
    index = attribute(model, "inputs").s.split(b",").index(b"key_mask")
    names = [f"operand{n}" for n in range(len(operands))]
    model.graph.node.extend(map(constant, names, operands))
    mask, node.input[index] = node.input[index], "wrong"
    model.graph.node.append(helper.make_node(op_type, [mask, *names], ["wrong"]))
    protos.sort_graph(model.graph)


@pytest.mark.parametrize("name", corpus.names())
def test_corpus_passes_on_made_inputs(name):
    skip_unless_reliable(corpus.model(name))
    result = verify(corpus.path(name), fused(name))
    assert result.passed, result.failure
    assert result.backend == "cpu"
    assert all(entry.tolerance < 0.02 for entry in result.comparisons)
    assert not any(entry.hidden for entry in result.comparisons if "no padding" in entry.case)


@pytest.mark.parametrize("name", ["bert_dy18_sdpa", "gpt2_past_dy18_sdpa"])
def test_tolerance_follows_the_precision(name):
    results = [
        verify(corpus.path(name), fused(name, precision), inputs=corpus.feeds(name))
        for precision in ("fp16", "bf16")
    ]
    assert all(results)
    half, brain = (max(entry.tolerance for entry in result.comparisons) for result in results)
    assert 4 < brain / half < 16


@pytest.mark.parametrize(
    ("name", "key", "field", "change"),
    [
        ("bert_dy18_sdpa", "scale", "f", lambda scale: scale * 1.05),
        ("llama_ts17_eager_fp16", "scale", "f", lambda scale: scale * 1.05),
        ("mistral_dy18_sdpa", "window_left", "i", lambda window: window + 1),
        ("mistral_dy18_sdpa", "window_left", "i", lambda window: -1),
        ("gemma2_dy18_eager", "softcap", "f", lambda cap: 0),
        ("gpt2_ts14_eager_hf4", "causal", "i", lambda causal: 0),
        ("gpt2_past_dy18_sdpa", "alignment", "s", lambda corner: b"top_left"),
        ("bare_causal_ts14", "alignment", "s", lambda corner: b"bottom_right"),
        ("bare_gqa_dy23", "alignment", "s", lambda corner: b"bottom_right"),
    ],
)
def test_a_wrong_attribute_in_one_layer_is_caught(name, key, field, change):
    model = fused(name)
    entry = attribute(model, key)
    assert change(getattr(entry, field)) != getattr(entry, field)
    setattr(entry, field, change(getattr(entry, field)))
    with pytest.raises(CheckError, match=r"differs.*To find the block"):
        verify(corpus.path(name), model).check()


@pytest.mark.parametrize("name", ["bert_dy18_sdpa", "bert_dy23_sdpa", "gpt2_past_dy18_sdpa"])
@pytest.mark.parametrize(
    "fault",
    [("Max", np.int32(1)), ("Min", np.int32(0)), ("Sub", np.int32(1)), ("CumSum", np.int32(1))],
    ids=["ignored", "hides all", "inverted", "only left padding"],
)
def test_a_wrong_mask_is_caught(name, fault):
    model = fused(name)
    replace_key_mask(model, fault[0], np.array(fault[1]))
    assert not verify(corpus.path(name), model).passed


def test_swapped_keys_and_values_are_caught():
    model = trt_fmha_plugin.rewrite(demo_model(), pack_qkv=False).model
    assert attribute(model, "inputs").s.startswith(b"q,k,v")
    inputs = first_node(model).input
    inputs[1], inputs[2] = inputs[2], inputs[1]
    assert "differs" in verify(demo_model(), model).failure


@pytest.mark.parametrize(
    "name", ["gpt2_ts14_eager_hf4", "llama_ts17_eager_fp16", "llama_dy23_sdpa"]
)
def test_wholly_hidden_positions_are_named_and_no_others(name):
    skip_unless_reliable(corpus.model(name))
    feed = {key: array[:2, :8].copy() for key, array in corpus.feed(name, 1).items()}
    feed["attention_mask"][:] = 1
    feed["attention_mask"][1, :3] = 0
    result = verify(corpus.path(name), fused(name), inputs=feed)
    assert result.passed, result.failure
    assert (result.comparisons[0].hidden, result.comparisons[0].rows) == (("[1, 0:3]",), 13)


@pytest.mark.parametrize("scaled", [False, True])
def test_hidden_positions_are_found_behind_a_subtracted_maximum(scaled):
    g = Graph()
    q, k, v = g.qkv()
    seen = g.Cast(g.per_key(g.mask()), to=onnx.TensorProto.BOOL)
    queries, keys = g.positions(q, k)
    scores = g.Add(g.scores(q, k), g.Where(g.And(seen, g.LessOrEqual(keys, queries)), 0.0, LOWEST))
    scores = g.Div(scores, 32.0) if scaled else scores
    scores = g.Sub(scores, g.ReduceMax(scores, axes=[3]))
    source = g.model(g.weigh(g.Mul(scores, 32.0) if scaled else scores, v))
    feed = g.feed(B=1, S=5) | {"mask": np.array([[0, 0, 1, 1, 1]])}
    result = verify(source, trt_fmha_plugin.rewrite(source, strict=True).model, inputs=feed)
    assert result.passed, result.failure
    assert result.comparisons[0].hidden == ("[0, 0, 0:2]", "[0, 1, 0:2]")


def test_a_model_that_amplifies_rounding_fails_and_is_named():
    g = Graph()
    q, k, v = g.qkv()
    source = g.model(g.Sin(g.Mul(g.weigh(g.scores(q, k), v), 1e5)))
    result = verify(source, trt_fmha_plugin.rewrite(source).model, inputs=g.feed(B=1, S=9))
    assert "Rounding alone" in result.failure


def test_so_does_one_whose_noise_cannot_be_measured(monkeypatch):
    """The probe gives nothing for an output whose shape the noise changes."""
    monkeypatch.setattr(
        probes, "rounding_noise", lambda model, folder, cases, *_: [{}] * len(cases)
    )
    name = "bare_causal_ts14"
    assert "Rounding alone" in verify(corpus.path(name), fused(name)).failure


def test_one_sensitive_row_excuses_no_other(monkeypatch):
    name = "bert_dy18_sdpa"
    measure = probes.rounding_noise

    def with_a_sensitive_row(*arguments):
        movements = measure(*arguments)
        for movement in movements:
            for noise in movement.values():
                noise.flat[0] = 1
        return movements

    monkeypatch.setattr(probes, "rounding_noise", with_a_sensitive_row)
    model = fused(name)
    assert verify(corpus.path(name), model, shapes="input_ids:2x11").passed
    attribute(model, "scale").f *= 1.1
    result = verify(corpus.path(name), model, shapes="input_ids:2x11")
    assert not result.passed
    assert all(entry.error < 0.25 for entry in result.comparisons)


def test_right_padded_rewrite_passes_only_on_its_promise():
    model = trt_fmha_plugin.rewrite(demo_model(), right_padded=True).model
    assert verify(demo_model(), model, right_padded=True).passed
    assert "left padding" in verify(demo_model(), model).failure


def test_nothing_compared_is_no_pass():
    name = "bert_ts14_eager_hf4"
    feed = corpus.feed(name)
    feed["attention_mask"][:] = 0
    assert "no row could be compared" in verify(corpus.path(name), fused(name), inputs=feed).failure


def test_given_tolerance_and_shapes():
    name = "bert_dy18_sdpa"
    result = verify(corpus.path(name), fused(name), shapes="input_ids:2x11", tolerance=1e-9)
    assert {(entry.rows, entry.tolerance) for entry in result.comparisons} == {(22, 1e-9)}
    assert not result.passed


def test_an_unreached_window_is_noted():
    name = "mistral_dy18_sdpa"
    result = verify(corpus.path(name), fused(name), shapes="input_ids:1x2")
    assert "window" in result.notes[-1]


def test_a_fused_model_that_cannot_run_fails():
    model = fused("bert_dy18_sdpa")
    attribute(model, "head_size").i += 8
    assert "cannot run" in verify(corpus.path("bert_dy18_sdpa"), model).failure


def test_bad_requests():
    model = demo_model()
    for options, message in (
        ({"tolerance": float("nan")}, "tolerance"),
        ({"tolerance": "0.1"}, "tolerance"),
        ({"inputs": np.ones((2, 2))}, "ndarray is given for a file"),
        ({"backend": "other"}, "unknown back end"),
        ({"inputs": {"input_ids": np.ones((1, 1), int)}}, "lack 'attention_mask'"),
        ({"shapes": "input_ids:1x4,attention_mask:1x5"}, "refuses the inputs"),
    ):
        with pytest.raises(InputError, match=message):
            verify(model, model, **options)
    with pytest.raises(InputError, match="only one of the models"):
        verify(model, corpus.path("vit_dy18_eager"))


def test_a_named_back_end_is_never_replaced(monkeypatch):
    monkeypatch.setattr(cuda, "gpu_available", lambda: False)
    model = demo_model()
    for backend in ("host", "tensorrt"):
        with pytest.raises(UnavailableError):
            verify(model, model, backend=backend)
    result = verify(model, model, backend="auto", shapes="*:1x4")
    assert result.backend == "cpu"
    assert "host was not used: no GPU" in result.notes[1]


def test_made_inputs_fit_a_decoder():
    model = corpus.model("gpt2_past_dy18_sdpa")
    inputs = model_inputs(model)
    shapes = choose_shapes(inputs, Sizes(batch=3, length=40, past=7))
    feed = FeedMaker(inputs, model).make(shapes, "left")
    assert feed["position_ids"].tolist() == [list(range(7, 47))] * 3
    whole, left, holed = feed["attention_mask"]
    assert whole.all()
    assert left[0] == 0 and (np.diff(left) >= 0).all()
    assert (np.diff(holed) < 0).any() and (np.diff(holed) > 0).any()
    ids = FeedMaker(model_inputs(demo_model()), demo_model()).make(shapes)["input_ids"]
    assert ids.min() >= 0 and 900 < ids.max() < 1000


@pytest.mark.parametrize("axes", ["h, w", "height, width", "x_dim_2, x_dim_3", "?, ?"])
def test_made_images_stay_small(axes):
    """With the lengths of a text on both sides, attention over the pixels takes many gigabytes."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]>'
        f"image (float[batch, 8, {axes}] x) => (float[?, ?, ?, ?] y) {{ y = Relu(x) }}"
    )
    cases = make_cases(model, CpuSession(model), {}, False)
    assert {case.feed["x"].shape[2:] for case in cases} == {(32, 32), (64, 64)}


def test_made_audio_fills_a_frame():
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]>
        speech (float[batch, 1, samples] input_values) => (float[?, ?, ?] y)
        <int64[3] size = {1, 1, 400}> {
            window = ConstantOfShape(size)
            y = Conv<strides = [320]>(input_values, window)
        }"""
    )
    assert len(make_cases(model, CpuSession(model), {}, False)) == 5


@pytest.mark.parametrize(("version", "warns"), [((1, 23), True), ((1, 30), False)])
def test_an_unreliable_reference_is_noted(monkeypatch, version, warns):
    monkeypatch.setattr("trt_fmha_plugin.runtime.model_cpu.VERSION", version)
    name = "bare_gqa_dy23"
    notes = verify(corpus.path(name), fused(name), inputs=corpus.feed(name)).notes
    assert any("onnxruntime 1.30" in note for note in notes) == warns


def test_row_errors():
    expected = np.ones((1000, 4), np.float32)
    expected[:, 0] = -np.inf
    expected[1, 1] = -3e38
    actual = expected.copy()
    actual[1, 2], actual[2, 2], actual[3, 0] = 2, np.nan, 0
    errors = rows.row_errors(actual, expected)
    np.testing.assert_allclose(errors[:4], [0, 0.5**0.5, np.inf, np.inf])
    assert rows.describe_rows(errors > 0) == ("[1:4]",)
