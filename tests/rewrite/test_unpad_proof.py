"""Graphs at the edges of the proof that unpadding keeps every real result."""

import numpy as np
import pytest

from trt_fmha_plugin import InputError, expand, rewrite, token_indices
from trt_fmha_plugin.runtime.model_cpu import CpuSession

from .building import BOOL, FLOAT, INT64, LOWEST, Graph
from .encoders import (
    MASKS,
    RIGHT,
    WIDTH,
    Encoder,
    assert_same,
    branch,
    flat_gather,
    refused_at,
    unpadded_alike,
)

END = 2**63 - 1


def test_padded_keys_that_an_attention_sees_keep_their_values():
    g = Encoder()
    q = g.split(g.linear(g.block(g.x)))
    k, v = (g.split(g.linear(g.x)) for _ in "kv")
    unpadded_alike(g.model(g.merge(g.weigh(g.scores(q, k), v))), g.padded())


@pytest.mark.parametrize("by_slice", [False, True])
def test_the_first_sequence_is_not_the_first_token(by_slice):
    g = Encoder(("B", 7))
    x = g.block(g.x)
    first = g.Slice(x, [0], [1], [0]) if by_slice else g.Gather(x, 0, axis=0)
    unpadded_alike(g.model(first), g.padded(RIGHT), right_padded=True)


def test_a_body_that_reads_tokens_is_named():
    g = Encoder()
    x = g.block(g.x)
    is_batch = g.Greater(g.length(g.x, 0), 1)
    y = g.If(is_batch, then_branch=branch("Neg", x), else_branch=branch("Relu", x))
    refused_at(g.model(y), "If")


def test_the_if_that_torchscript_writes_for_squeeze():
    g = Encoder()
    x = g.linear(g.block(g.x), columns=1)
    squeeze, is_one = branch("Squeeze", x, g.constant([2])), g.Equal(g.length(x, 2), 1)
    y = g.If(is_one, then_branch=squeeze, else_branch=branch("Identity", x))
    assert unpadded_alike(g.model(g.Sigmoid(y)), g.padded()).unpadding.share == 1


def test_a_pick_may_read_the_shape_of_a_tensor_that_stays_padded():
    g = Encoder()
    x = g.Add(g.block(g.x), g.ReduceMean(g.x, axes=[1]))
    unpadded_alike(g.model(flat_gather(g, x)), g.padded())


SECOND_OUTPUTS = {
    "Dropout": lambda g, x: g.Dropout(x, outputs=2)[0],
    "LayerNormalization": lambda g, x: g.LayerNormalization(x, np.ones(WIDTH), outputs=3)[0],
    "TopK": lambda g, x: g.GatherElements(x, g.TopK(x, [3], outputs=2)[1], axis=2),
}


@pytest.mark.parametrize("op", SECOND_OUTPUTS)
def test_a_node_with_several_outputs(op):
    g = Encoder()
    unpadded_alike(g.model(SECOND_OUTPUTS[op](g, g.block(g.x))), g.padded())


def paired(g, x):
    """As in DeBERTa, a padded query has nothing but fills, and so sees every key."""
    pairs = g.Cast(g.Mul(g.per_key(g.given), g.Unsqueeze(g.given, axes=[1, 3])), to=BOOL)
    return g.Add(x, g.layer(x, lambda scores: g.Where(pairs, scores, LOWEST)))


@pytest.mark.parametrize("position", [0, -1])
def test_picked_padding_stands_in_for_equal_padding(position):
    g = Encoder()
    x = paired(g, paired(g, g.Mul(g.x, g.column)))
    unpadded_alike(g.model(g.Gather(x, position, axis=1)), g.padded())


def test_picked_padding_that_sees_unequal_padding_needs_a_promise():
    g = Encoder()
    model = g.model(g.Gather(paired(g, g.x), 0, axis=1))
    assert "--right-padded" in refused_at(model, "")
    unpadded_alike(model, g.padded(RIGHT), right_padded=True)


class FloatMasked(Encoder):
    def mask(self, name, shape):
        return super().mask(name, shape, self.dtype)

    def padded(self):
        return super().padded(MASKS.astype(np.float32))


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_mask_of_floats_that_multiplies_the_fill(is_gated):
    g = FloatMasked()
    fill = g.Mul(g.Sub(1.0, g.column), -1e9)
    x = g.x
    for _ in range(2):
        column = g.Add(g.linear(x, columns=1), fill) if is_gated else fill
        bias = g.Unsqueeze(g.Transpose(g.Mul(column, 0.5), perm=[0, 2, 1]), axes=[1])
        x = g.layer(x, lambda scores, bias=bias: g.Add(scores, bias))
    unpadded_alike(g.model(x, g.Gather(x, 0, axis=1)), g.padded())


def test_a_fill_is_followed_to_its_softmax():
    g = Encoder()
    x = g.block(g.x)
    scores = g.Add(g.linear(x, columns=1), g.Mul(g.Sub(1.0, g.column), -1e9))
    weights = g.Softmax(g.Transpose(g.Mul(scores, 0.5), perm=[0, 2, 1]), axis=2)
    unpadded_alike(g.model(g.MatMul(weights, x)), g.padded())


def test_a_second_fill_may_bring_the_real_tokens_down_to_the_padding():
    g = Encoder()
    x = g.block(g.x)
    fills = (g.Mul(own, -1e4) for own in (g.Sub(1.0, g.column), g.input("skip", ["B", "S", 1])))
    weights = g.Softmax(g.Add(g.linear(x, columns=1), g.Add(*fills)), axis=1)
    refused_at(g.model(g.MatMul(g.Transpose(weights, perm=[0, 2, 1]), x)), "Softmax")


@pytest.mark.parametrize("earlier", ["Where", "Add", "Sub"])
def test_an_earlier_fill_may_undo_that_of_the_padding(earlier):
    g = Encoder()
    x, flag = g.block(g.x), g.input("flag", ["B", "S", 1])
    scores = g.linear(x, columns=1)
    if earlier == "Where":
        scores = g.Where(g.Greater(flag, 0.0), scores, -1e9)
    else:
        scores = getattr(g, earlier)(scores, g.Mul(flag, 1e9))
    weights = g.Softmax(g.Add(scores, g.Mul(g.Sub(1.0, g.column), -1e9)), axis=1)
    refused_at(g.model(g.MatMul(g.Transpose(weights, perm=[0, 2, 1]), x)), "Softmax")


@pytest.mark.parametrize(
    "fill",
    [
        lambda g, out, x: g.Where(out, -np.inf, x),
        lambda g, out, x: g.Concat(g.Where(out, -np.inf, x), x, axis=2),
        lambda g, out, x: g.ReduceMax(g.Where(out, -np.inf, x), axes=[2]),
        lambda g, out, x: g.Min(x, g.Where(out, -np.inf, np.inf)),
        lambda g, out, x: g.Log(g.Softmax(g.Concat(g.Where(out, -np.inf, x), x, axis=2), axis=2)),
        lambda g, out, x: g.Log(g.Sigmoid(g.Where(out, -np.inf, x))),
    ],
)
def test_the_infinite_fill_of_a_real_token_does_not_reach_the_padding(fill):
    g = Encoder()
    is_left_out = g.Cast(g.input("left_out", ["B", "S", 1], INT64), to=BOOL)
    weights = g.Mul(fill(g, is_left_out, g.Relu(g.block(g.x))), g.column)
    last = MASKS * (MASKS[:, ::-1].cumsum(1)[:, ::-1] == 1)
    feed = g.padded() | {"left_out": last[..., None]}
    unpadded_alike(g.model(g.ReduceMax(weights, axes=[1])), feed)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_fill_that_cancels_hides_nothing(is_scaled):
    g = Encoder()
    filled = g.Sub(g.block(g.x), g.Mul(g.Sub(1.0, g.column), 1e4))
    centred = g.Sub(filled, g.ReduceMean(filled, axes=[2]))
    refused_at(
        g.model(g.ReduceMax(g.Mul(centred, 2.0) if is_scaled else centred, axes=[1])), "ReduceMax"
    )


def test_a_nan_stays_in_its_sequence():
    g = Encoder()
    model = g.model(g.ReduceSum(g.Mul(g.block(g.x), g.column), axes=[1]))
    feed = g.padded() | {"token_indices": token_indices(MASKS)}
    feed["x"][0, 1] = np.nan
    session = CpuSession(expand(rewrite(model, unpad=True, strict=True).model))
    [sums] = session.run(feed).values()
    assert np.isnan(sums).any((1, 2)).tolist() == [True, False, False, False, False]


def test_a_mask_whose_zeros_show_keys_may_be_additive():
    g = Graph()
    x, mask = g.input("x", ["B", "S", WIDTH]), g.mask(dtype=FLOAT)
    y = g.layer(x, lambda scores: g.Where(g.per_key(g.Cast(mask, to=BOOL)), LOWEST, scores))
    model = g.model(g.Gather(y, 0, axis=1))
    feed = g.feed(B=len(RIGHT), S=RIGHT.shape[1]) | {"mask": np.float32((1 - RIGHT) * -1e4)}
    unpadded_alike(model, feed)


def test_a_type_may_come_from_the_tokens_for_both_a_fill_and_a_pick():
    g = Encoder()
    x = g.block(g.x)
    mask = g.CastLike(g.given, x)
    filled = g.Sub(x, g.Mul(g.Sub(1.0, g.Unsqueeze(mask, axes=[2])), 1e4))
    last = g.Sub(g.Cast(g.ReduceSum(mask, axes=[1]), to=INT64), 1)
    model = g.model(g.ReduceMax(filled, axes=[1]), g.GatherND(x, last, batch_dims=1))
    unpadded_alike(model, g.padded(RIGHT))


def test_a_fill_of_the_rows_hides_no_columns():
    g = Encoder()
    x = g.block(g.x)
    pairs = g.Add(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])), g.Mul(g.Sub(1.0, g.column), -1e4))
    refused_at(g.model(g.ReduceMax(g.Where(g.is_real, pairs, -1e9), axes=[2])), "ReduceMax")


@pytest.mark.parametrize("part", [np.s_[:1], np.s_[:, :1]], ids=["one row", "one column"])
def test_a_mask_that_would_broadcast_fails_at_run_time(part):
    g = Encoder()
    fused = rewrite(g.model(g.Gather(g.block(g.x), 0, axis=1)), unpad=True, strict=True).model
    feed = g.padded() | {"mask": MASKS[part], "token_indices": token_indices(MASKS[part])}
    with pytest.raises(InputError, match="Reshape"):
        CpuSession(expand(fused)).run(feed)


def cut(start, stop):
    g = Encoder()
    first = start(g) if callable(start) else [start]
    x, mask = (g.Slice(whole, first, [stop], [1]) for whole in (g.x, g.given))
    keys = g.per_key(g.Cast(mask, to=BOOL))
    return g.model(g.layer(x, lambda scores: g.Where(keys, scores, LOWEST))), g.padded()


def test_a_mask_that_is_cut_to_its_own_length_from_the_end():
    unpadded_alike(*cut(lambda g: g.Unsqueeze(g.Neg(g.length(g.x, 1)), axes=[0]), END))


@pytest.mark.parametrize(("start", "stop"), [(0, -1), (1, END), (0, 5), (-5, END)])
def test_a_mask_that_is_cut_shorter_is_refused(start, stop):
    model, feed = cut(start, stop)
    report = rewrite(model, unpad=True)
    assert not report.unpadding.done
    assert_same(model, report, feed)


def longest(g):
    return g.ReduceMax(g.ReduceSum(g.given, axes=[1], keepdims=0), axes=[0])


CUTS = {
    "to the longest": lambda g, x: g.Slice(x, [0], longest(g), [1]),
    "from the longest": lambda g, x: g.Slice(x, g.Neg(longest(g)), [END], [1]),
    "by a gather": lambda g, x: g.Gather(x, g.Range(0, g.Squeeze(longest(g), axes=[0]), 1), axis=1),
    "the first sequence": lambda g, x: g.Slice(x, [0], [1], [0]),
    "all but the last": lambda g, x: g.Slice(x, [0], [-1], [0]),
}


@pytest.mark.parametrize("shape", [("B", "S"), ("B", 7)], ids=str)
@pytest.mark.parametrize("name", CUTS)
def test_a_model_that_cuts_its_tokens_is_refused(name, shape):
    g = Encoder(shape)
    x, mask = (CUTS[name](g, whole) for whole in (g.x, g.given))
    keys = g.per_key(g.Cast(mask, to=BOOL))
    model = g.model(g.Gather(g.layer(x, lambda s: g.Where(keys, s, LOWEST)), -1, axis=1))
    report = rewrite(model, unpad=True)
    assert report.blocks[0].fused
    assert not report.unpadding.done
    assert_same(model, report, g.padded(MASKS[1:3]))


@pytest.mark.parametrize("asks_if_any", [True, False])
def test_a_check_for_overflow(asks_if_any):
    g = Encoder()
    x = g.block(g.x)
    total = g.ReduceSum(g.Cast(g.IsInf(x), to=INT64), axes=[0, 1, 2], keepdims=0)
    limit = g.Where(g.Greater(total, 0 if asks_if_any else 9), 1.0, 2.0)
    model = g.model(g.block(g.Clip(x, g.Neg(limit), limit)))
    if asks_if_any:
        assert unpadded_alike(model, g.padded()).unpadding.share == 1
    else:
        refused_at(model, "ReduceSum")


@pytest.mark.parametrize("assigned", [0.0, 1.0])
def test_an_assignment_through_the_mask(assigned):
    g = Encoder()
    x = g.block(g.x)
    places = g.Transpose(g.NonZero(g.Equal(g.Expand(g.column, g.Shape(x)), assigned)), perm=[1, 0])
    fills = g.Expand(-1e9, g.Shape(places, end=1))
    model = g.model(g.ReduceMax(g.ScatterND(x, places, fills), axes=[1]))
    if assigned:
        refused_at(model, "ScatterND")
    else:
        unpadded_alike(model, g.padded())


SHAPE_READERS = {
    "positions": lambda g, c: g.block(g.Add(g.Add(g.x, c), g.Unsqueeze(steps(g, c), axes=[1]))),
    "a mean": lambda g, c: g.Div(g.block(g.Add(g.x, c)), g.Cast(g.Size(c), to=FLOAT)),
    "after the block": lambda g, c: g.Div(
        g.Add(g.block(g.x), c), g.Cast(g.length(g.Add(c, pooled(g)), 1), to=FLOAT)
    ),
}


def steps(g, x):
    return g.Cast(g.Range(0, g.length(x, 1), 1), to=FLOAT)


def pooled(g):
    return g.ReduceSum(g.Mul(g.block(g.x), g.column), axes=[1])


@pytest.mark.parametrize("sizes", [(5, 7), (5, 1), (1, 7)], ids=str)
@pytest.mark.parametrize("name", SHAPE_READERS)
def test_a_tensor_that_broadcasts_keeps_its_own_shape(name, sizes):
    g = Encoder()
    style = g.linear(g.input("style", ["C", "T", WIDTH]))
    model = g.model(SHAPE_READERS[name](g, style))
    unpadded_alike(model, g.feed(B=5, S=7, C=sizes[0], T=sizes[1]) | {"mask": MASKS})


DERIVED = {
    "a crop": lambda g, c: g.Slice(c, [0], g.Unsqueeze(g.length(g.x, 1), axes=[0]), [1]),
    "a stride": lambda g, c: g.Slice(g.Concat(c, c, axis=1), [0], [END], [1], [2]),
}


@pytest.mark.parametrize("length", [1, 7])
@pytest.mark.parametrize("name", DERIVED)
def test_so_does_one_whose_length_the_graph_computes(name, length):
    g = Encoder()
    style = g.linear(DERIVED[name](g, g.input("style", ["B", "T", WIDTH])))
    model = g.model(SHAPE_READERS["a mean"](g, style))
    unpadded_alike(model, g.feed(B=5, S=7, T=length) | {"mask": MASKS})


@pytest.mark.parametrize("is_clamped", [False, True])
def test_a_slice_that_may_keep_one_token_is_refused(is_clamped):
    g = Encoder()
    style = g.input("style", ["B", "T", WIDTH])
    stop = g.Min(g.length(g.x, 1), 1) if is_clamped else g.length(style, 1)
    x = g.block(g.Add(g.x, style))
    refused_at(g.model(g.Add(x, g.Slice(x, [0], g.Unsqueeze(stop, axes=[0]), [1]))), "Slice")
