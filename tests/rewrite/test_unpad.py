"""`rewrite --unpad` keeps every real result for any mask, or names the node in its way."""

import json
import random

import numpy as np
import onnx
import pytest
from onnx import helper

import trt_fmha_plugin
from tests import corpus
from tests.runtime.test_engine import rtx  # noqa: F401 (a fixture)
from trt_fmha_plugin import CheckError, InputError, build_engine, expand, rewrite, verify
from trt_fmha_plugin.graph.unpadded import Unpadded, UnpaddedEngine, read_unpadded
from trt_fmha_plugin.runtime.engine import plan_build
from trt_fmha_plugin.runtime.engine_run import is_engine
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.verification.rows import row_errors

from .building import BOOL, FLOAT, HEADS, INT64, LOWEST, SIZE, Graph
from .checks import EXACT, operators, specs, unrounded
from .encoders import (
    MASKS,
    RIGHT,
    WIDTH,
    Encoder,
    assert_same,
    by_count,
    flat_gather,
    last_real,
    unpadded_alike,
)

REFUSED = {"bert_ts17_eager_hf4_ortdefault", "gpt2_past_dy18_sdpa", "llama_dy23_sdpa"}
TEXT = [
    name
    for name in corpus.names()
    if name.startswith(
        ("bert", "distil", "rob", "t5", "gpt2", "llama", "gem", "mis", "blo", "nnenc")
    )
    and name not in (*REFUSED, "llama_past_ts17_sdpa_hf4")
]


@pytest.mark.parametrize("name", TEXT)
def test_an_export_is_packed_whole_and_verifies(name):
    report = rewrite(corpus.path(name), unpad=True, strict=True)
    assert report.unpadding.share == 1
    verify(corpus.path(name), report.model, backend="cpu", inputs=corpus.feeds(name)).check()


@pytest.mark.parametrize("name", ["bert_dy18_sdpa", "gpt2_ts14_eager_hf4", "nnencoder_dy18"])
def test_verify_makes_inputs_for_it(name):
    verify(corpus.path(name), rewrite(corpus.path(name), unpad=True).model, backend="cpu").check()


def attention_pooling(g, x):
    scores = g.Add(g.linear(x, columns=1), g.Mul(g.Sub(1.0, g.column), -1e9))
    return g.ReduceSum(g.Mul(g.Softmax(scores, axis=1), x), axes=[1])


HEADS_THAT_WORK = {
    "none": lambda g, x: x,
    "tags": lambda g, x: g.Softmax(g.linear(x, columns=5), axis=2),
    "spans": lambda g, x: g.Squeeze(
        g.Split(g.linear(x, columns=2), outputs=2, axis=2)[1], axes=[2]
    ),
    "tiled": lambda g, x: g.Add(
        g.Tile(g.linear(x, columns=1), [1, 1, WIDTH]),
        g.Tile(g.rng.random((1, 1, WIDTH)), g.Concat(g.Shape(g.given), [1], axis=0)),
    ),
    "channels first": lambda g, x: g.Transpose(x, perm=[0, 2, 1]),
    "length first": lambda g, x: g.Transpose(g.split(x), perm=[2, 1, 0, 3]),
    "cls": lambda g, x: g.Tanh(g.linear(g.Gather(x, 0, axis=1))),
    "cls by slice": lambda g, x: g.Slice(x, [0], [1], [1]),
    "last position": lambda g, x: g.Gather(x, -1, axis=1),
    "last real token": lambda g, x: g.GatherND(x, last_real(g, x), batch_dims=1),
    "token by count": flat_gather,
    "token by elements": lambda g, x: g.GatherElements(
        x, g.Expand(g.Unsqueeze(by_count(g, x), axes=[2]), [1, 1, WIDTH]), axis=1
    ),
    "mean": lambda g, x: g.Div(
        g.ReduceSum(g.Mul(x, g.Expand(g.column, g.Shape(x))), axes=[1]),
        g.ReduceSum(g.column, axes=[1]),
    ),
    "mean by product": lambda g, x: g.MatMul(g.Transpose(g.column, perm=[0, 2, 1]), x),
    "mean by weights": lambda g, x: g.ReduceSum(
        g.Mul(x, g.Div(g.column, g.ReduceSum(g.column, axes=[1]))), axes=[1]
    ),
    "maximum": lambda g, x: g.ReduceMax(g.Where(g.is_real, x, -1e9), axes=[1]),
    "attention pooling": attention_pooling,
    "masked convolution": lambda g, x: convolved(g, g.Mul(x, g.column)),
}


def convolved(g, x):
    weight = g.rng.standard_normal((WIDTH, WIDTH, 3)) / 8
    return g.Transpose(g.Conv(g.Transpose(x, perm=[0, 2, 1]), weight, pads=[1, 1]), perm=[0, 2, 1])


def causal(g, scores):
    return g.Where(g.Greater(g.distance(), -1), scores, LOWEST)


@pytest.mark.parametrize("shape", [("B", "S"), MASKS.shape])
@pytest.mark.parametrize("head", HEADS_THAT_WORK)
def test_a_head_keeps_its_result(head, shape):
    g = Encoder(shape)
    model = g.model(HEADS_THAT_WORK[head](g, g.block(g.block(g.x))))
    report = unpadded_alike(model, g.padded())
    assert report.unpadding.share > (0.7 if head in ("cls", "masked convolution") else 0.99)


def test_a_fixed_batch_of_one():
    g = Encoder((1, "S"))
    unpadded_alike(g.model(g.block(g.x), g.Gather(g.block(g.x), 0, axis=1)), g.padded(MASKS[2:3]))


HEADS_THAT_MIX = {
    "ReduceMean": lambda g, x: g.ReduceMean(x, axes=[1]),
    "Conv": convolved,
    "Softmax": lambda g, x: g.Softmax(g.Sub(x, 2e4), axis=1),
    "CumSum": lambda g, x: g.CumSum(x, 1),
    "Slice": lambda g, x: g.ReduceSum(g.Slice(x, [1], [99], [1]), axes=[1]),
    "ReduceSum": lambda g, x: g.ReduceSum(g.Mul(x, g.Add(g.column, 0.5)), axes=[1]),
    "ReduceMax": lambda g, x: g.ReduceMax(g.Where(g.is_real, -1e9, x), axes=[1]),
    "MatMul": lambda g, x: g.MatMul(g.Transpose(x, perm=[0, 2, 1]), x),
    "LayerNormalization": lambda g, x: g.LayerNormalization(x, np.ones(WIDTH), axis=1),
    "Gather": lambda g, x: g.Gather(x, 0, axis=0),
}


@pytest.mark.parametrize("op", HEADS_THAT_MIX)
def test_a_node_that_reads_padding_is_named(op):
    g = Encoder()
    model = g.model(HEADS_THAT_MIX[op](g, g.block(g.x)))
    report = rewrite(model, unpad=True)
    assert not report.unpadding.done and report.unpadding.blocking_node.startswith(op)
    assert report.model == rewrite(model).model and not rewrite(model).hints
    with pytest.raises(CheckError, match=f"not unpadded, at node {op}"):
        rewrite(model, unpad=True, strict=True)


def test_attention_without_the_mask_is_in_the_way():
    g = Encoder()
    report = rewrite(g.model(g.layer(g.block(g.x))), unpad=True)
    assert "padded keys" in report.unpadding.reason


def test_queries_of_other_tokens_are_not_taken_for_padding():
    g = Encoder(MASKS.shape)
    q = g.split(g.linear(g.input("other", [*MASKS.shape, WIDTH])))
    k, v = (g.split(g.linear(g.block(g.x))) for _ in "kv")
    scores = g.Where(g.per_key(g.Cast(g.given, to=BOOL)), g.scores(q, k), LOWEST)
    report = unpadded_alike(g.model(g.merge(g.weigh(scores, v))), g.padded())
    assert not read_unpadded(report.model).outputs


POSITIONAL = {
    "window": lambda g, s: g.Where(g.Less(g.Abs(g.distance()), 3), s, LOWEST),
    "alibi": lambda g, s: g.Sub(
        s, g.Mul(g.Cast(g.Abs(g.distance()), to=FLOAT), np.full((HEADS, 1, 1), 0.5))
    ),
    "bias": lambda g, s: g.Add(s, g.Sin(g.Cast(g.distance(), to=FLOAT))),
}


@pytest.mark.parametrize("kind", POSITIONAL)
def test_true_positions_are_kept(kind):
    g = Encoder()
    model = g.model(g.block(g.x, POSITIONAL[kind]))
    report = unpadded_alike(model, g.padded())
    assert (report.unpadding.share, len(report.unpadding.padded_blocks)) == (1, 1)
    promised = unpadded_alike(model, g.padded(RIGHT), right_padded=True)
    assert kind == "bias" or not promised.unpadding.padded_blocks


def test_each_sequence_keeps_its_own_bias():
    g = Encoder(mask_name="attention_mask")
    bias = g.input("bias", ["B", HEADS, "S", "S"])
    model = g.model(g.block(g.x, lambda g, scores: g.Add(scores, bias)))
    report = unpadded_alike(model, g.padded(RIGHT), right_padded=True)
    assert [spec.inputs for spec in specs(report.model)] == [("qkv", "bias", "q_offsets")]


@pytest.mark.parametrize("length", [9, 100])
def test_shorter_sequences_are_packed_first(length):
    g = Encoder()
    lengths = g.rng.integers(1, length, 40, endpoint=True)
    feed = g.padded(g.rng.permuted(np.arange(length) < lengths[:, None], axis=1).astype(np.int64))
    fused = unpadded_alike(g.model(g.block(g.x)), feed).model
    [offsets] = [node.input[-1] for node in fused.graph.node if node.op_type == "FmhaAttention"]
    fused.graph.output.append(helper.make_tensor_value_info(offsets, onnx.TensorProto.INT32, ["n"]))
    packed = np.diff(CpuSession(expand(fused)).run(read_unpadded(fused).complete(feed))[offsets])
    assert sorted(packed) == sorted(lengths)
    assert (np.maximum.accumulate(packed) - packed).max() <= length // 16


def test_a_causal_model_takes_offsets_with_holes():
    g = Encoder()
    report = unpadded_alike(g.model(g.block(g.block(g.x, causal), causal)), g.padded())
    assert [(spec.inputs, spec.causal) for spec in specs(report.model)] == [
        (("qkv", "q_offsets"), True)
    ] * 2


@pytest.mark.parametrize("name", ["other", "key_mask"])
def test_a_mask_that_hides_more_than_padding_stays(name):
    g = Encoder(mask_name="attention_mask")
    other = g.per_key(g.mask(name, dtype=BOOL))
    model = g.model(g.block(g.x, lambda g, scores: g.Where(other, scores, LOWEST)))
    feed = g.padded(RIGHT)
    report = rewrite(model, unpad=True, strict=True)
    assert report.unpadding.padded_blocks
    fused, unpadded = CpuSession(expand(unrounded(report.model))), read_unpadded(report.model)
    expected = CpuSession(model).run(feed)
    [(name, found)] = unpadded.aligned(feed, fused.run(unpadded.complete(feed)), expected).items()
    assert row_errors(found, expected[name]).max() < EXACT


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_fill_in_a_bias_hides_padding_unless_it_empties_a_real_row(is_strict):
    g = Encoder()
    pairs = g.Mul(g.per_key(g.given), g.Unsqueeze(g.given, axes=[1, 3]))
    kept = g.Cast(pairs, to=BOOL)
    kept = g.And(kept, g.Greater(g.distance(), 0)) if is_strict else kept
    model = g.model(g.layer(g.x, lambda scores: g.Where(kept, scores, LOWEST)))
    report = rewrite(model, unpad=True)
    assert report.unpadding.done != is_strict
    if report.unpadding.done:
        assert_same(model, report, g.padded())


def test_padding_marked_by_a_token_id():
    g = Graph()
    ids = g.input("ids", ["B", "S"], INT64)
    keys = g.per_key(g.Not(g.Equal(ids, 3)))
    x = g.Gather(g.rng.standard_normal((9, WIDTH)), ids)
    model = g.model(g.layer(x, lambda scores: g.Where(keys, scores, LOWEST)))
    report = rewrite(model, unpad=True, strict=True)
    assert (report.unpadding.mask, report.unpadding.padding_value) == ("ids", 3)
    feed = {"ids": np.where(MASKS, np.arange(7) % 3, 3)}
    verify(model, report.model, inputs=feed, backend="cpu").check()


def test_indices_in_the_graph_keep_the_inputs():
    g = Encoder()
    x = g.block(g.x)
    model = g.model(x, g.Gather(x, 0, axis=1))
    report = rewrite(model, unpad_in_graph=True, strict=True)
    assert report.model.graph.input == model.graph.input
    assert_same(model, report, g.padded())


def test_no_shape_depends_on_data_and_wrong_indices_stay_inside():
    g = Encoder()
    fused = rewrite(g.model(g.block(g.x)), unpad=True).model
    assert "NonZero" not in operators(fused)
    session, feed = CpuSession(expand(fused)), g.padded()
    for indices in ([10**9, -7], [], [0] * 99):
        for mask in (MASKS, 0 * MASKS):
            given = feed | {"mask": mask, "token_indices": np.array(indices, np.int32)}
            [result] = session.run(given).values()
            assert result.shape == feed["x"].shape and np.isfinite(result).all()


def test_a_second_rewrite_changes_nothing_and_a_plain_one_gives_a_hint():
    path = corpus.path("bert_dy18_sdpa")
    once = rewrite(path, unpad=True)
    assert rewrite(once.model, unpad=True, strict=True).model == once.model
    assert not once.hints and not rewrite(once.model).hints
    plain = rewrite(path)
    assert "--unpad" in plain.hints[0]
    assert rewrite(plain.model, unpad=True).unpadding.share == 1


def test_token_indices():
    assert trt_fmha_plugin.token_indices([[1, 0], [1, 1]], 4).tolist() == [0, 2, 3, -1]
    assert trt_fmha_plugin.token_indices([[0, 0]]).tolist() == [-1]
    with pytest.raises(InputError, match="batch, length"):
        trt_fmha_plugin.token_indices([1, 0])


def test_the_commands_fill_the_indices_in(cli, tmp_path):
    name, fused, report = "bert_dy18_sdpa", tmp_path / "fused.onnx", tmp_path / "report.json"
    outcome = cli("rewrite", corpus.path(name), "-o", fused, "--unpad", "--report", report)
    assert "100% of the weights' products" in outcome.out
    assert json.loads(report.read_text())["unpadding"]["mask"] == "attention_mask"
    for given in ([], ["--shapes", "*:2x9"], ["--inputs", corpus.feed_path(name, 1)]):
        assert cli("run", fused, "--backend", "cpu", *given).status == 0
    np.savez(tmp_path / "short.npz", **corpus.feed(name), token_indices=np.zeros(2, np.int32))
    outcome = cli("run", fused, "--backend", "cpu", "--inputs", tmp_path / "short.npz")
    assert outcome.status == 2 and "does not list the real tokens" in outcome.err
    profile = plan_build(fused, tmp_path / "x.engine", max_shapes="*:8x32").profile
    points = (profile.min, profile.opt, profile.max)
    assert [point["token_indices"] for point in points] == [(1,), (128,), (256,)]


@pytest.mark.parametrize("form", ["unpad", "unpad_in_graph"])
def test_it_builds_in_tensorrt_rtx(form, rtx, tmp_path):  # noqa: F811
    g = Encoder()
    x = g.block(g.block(g.x), POSITIONAL["window"])
    model = g.model(x, g.Gather(x, 0, axis=1), HEADS_THAT_WORK["mean"](g, x))
    fused = expand(rewrite(model, strict=True, **{form: True}).model)
    # TensorRT-RTX has no shapes that depend on data, so there the result of NonZero is an input.
    for node in [node for node in fused.graph.node if node.op_type == "NonZero"]:
        fused.graph.input.append(helper.make_tensor_value_info(node.output[0], INT64, [1, "n"]))
        fused.graph.node.remove(node)
    onnx.save(fused, tmp_path / "m.onnx")
    rtx(build_engine, tmp_path / "m.onnx", tmp_path / "m.engine")
    assert is_engine(tmp_path / "m.engine")
    assert read_unpadded(fused).engine_name.encode() in (tmp_path / "m.engine").read_bytes()


def test_an_engine_knows_its_mask_by_its_name():
    feed = {"attention_mask": np.array([[1, 0, 0]]), "ids": np.array([[7, 1, 5]])}
    for name, wanted in ((Unpadded("ids", 1).engine_name, [0, 2]), ("Unnamed Network 0", [0])):
        assert UnpaddedEngine.named(name).complete(feed)["token_indices"].tolist() == wanted


def position_table(g, x):
    table = g.rng.standard_normal((9, WIDTH))
    return g.Add(x, g.Gather(table, g.Range(0, g.length(x, 1), 1)))


def flat(g, x):
    rows = g.Gemm(g.Reshape(x, [-1, WIDTH]), g.rng.standard_normal((WIDTH, WIDTH)) / 6)
    return g.Reshape(rows, g.Shape(x))


def rotated(g, x):
    first, second = g.Split(g.split(x), outputs=2, axis=3)
    return g.merge(g.Concat(g.Neg(second), first, axis=3))


def length_first(g, x):
    rows = g.Reshape(g.Transpose(x, perm=[1, 0, 2]), [0, -1, SIZE])
    rows = g.Reshape(g.Softmax(rows, axis=2), [0, -1, WIDTH])
    return g.Transpose(rows, perm=[1, 0, 2])


def scrambled(g, x):
    """A reshape that looks like a transpose, and moves values between tokens."""
    shape = g.Concat(*(g.Unsqueeze(g.length(x, n), axes=[0]) for n in (0, 2, 1)), axis=0)
    return g.Transpose(g.Reshape(x, shape), perm=[0, 2, 1])


PER_TOKEN = (
    lambda g, x: g.linear(x),
    lambda g, x: g.Mul(x, g.Sigmoid(x)),
    lambda g, x: g.LayerNormalization(x, np.ones(WIDTH)),
    lambda g, x: g.Sub(x, g.ReduceMean(x, axes=[-1])),
    lambda g, x: g.Mul(x, g.column),
    lambda g, x: g.Where(g.is_real, x, 0.5),
    lambda g, x: g.Add(x, g.ReduceMean(g.x, axes=[1])),
    lambda g, x: g.Add(x, g.Gather(x, [0], axis=1)),
    lambda g, x: g.Add(x, HEADS_THAT_WORK["mean"](g, x)),
    lambda g, x: g.block(x),
    lambda g, x: g.block(x, POSITIONAL["alibi"]),
    position_table,
    flat,
    rotated,
    length_first,
)
MIXING = (
    convolved,
    scrambled,
    lambda g, x: g.layer(x),
    lambda g, x: g.CumSum(x, 1),
    lambda g, x: g.Sub(x, g.ReduceMean(x, axes=[0])),
    lambda g, x: g.Softmax(x, axis=1),
    lambda g, x: g.Slice(x, [-1], [-99], [1], [-1]),
    lambda g, x: g.Add(x, g.ReduceMax(x, axes=[1])),
)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_keeps_its_result(seed):
    draw = random.Random(seed)
    g = Encoder(draw.choice([("B", "S"), ("B", 7), MASKS.shape]), seed=seed)
    steps = draw.choices(PER_TOKEN, k=5) + draw.choices(MIXING, k=draw.randrange(2))
    mixes, x = len(steps) > 5, g.x
    for step in draw.sample([*steps, Encoder.block], len(steps) + 1):
        x = step(g, x)
    model = g.model(draw.choice(list(HEADS_THAT_WORK.values()))(g, x))
    report = rewrite(model, unpad=True)
    assert report.unpadding.done or mixes, report.unpadding.refusal
    assert_same(model, report, g.padded())


def test_constant_keys_of_each_head_do_not_count_as_weights():
    """As DeBERTa's relative positions with fixed shapes."""

    def share(batch):
        g = Encoder(shape=(batch, 9))
        q, k, v = (g.split(g.linear(g.x)) for _ in "qkv")
        scores = g.Add(g.scores(q, k), g.MatMul(q, g.rng.standard_normal((batch, HEADS, SIZE, 9))))
        out = g.weigh(g.Where(g.per_key(g.Cast(g.given, to=BOOL)), scores, LOWEST), v)
        return rewrite(g.model(g.linear(g.merge(out))), unpad=True, strict=True).unpadding.share

    assert share(2) == share(64) > 0.5


@pytest.mark.parametrize(
    ("test", "limit", "ids"),
    [("Equal", 1, [1, 1, 2, 2, 0, 0]), ("Greater", 0, [5, 7, 9, -1, -1, 0])],
)
def test_ids_that_hide_more_than_their_padding(test, limit, ids):
    g = Graph()
    x, given = g.input("x", ["B", "S", WIDTH]), g.input("ids", ["B", "S"], INT64, lambda _: [ids])
    shown = g.per_key(getattr(g, test)(given, limit))
    model = g.model(g.layer(x, lambda scores: g.Where(shown, scores, LOWEST)))
    fused = rewrite(model, unpad=True, strict=True).model
    verify(model, fused, backend="cpu", inputs=g.feed(B=1, S=6)).check()
