"""Which input, and which value in it, unpadding takes for the padding."""

import pytest

from trt_fmha_plugin import rewrite

from .building import BOOL, FLOAT, INT64, LOWEST, Graph
from .encoders import HEADS, WIDTH, Encoder, branch, refused_at, unpadded_alike


def test_of_two_towers_that_with_the_usual_mask_is_unpadded():
    g = Encoder()
    first = g.block(g.x)
    g.x, g.given = g.input("text", ["B", "T", WIDTH]), g.mask("attention_mask", ["B", "T"])
    model = g.model(*(g.Gather(x, 0, axis=1) for x in (first, g.block(g.x))))
    assert rewrite(model, unpad=True).unpadding.mask == "attention_mask"


def test_another_mask_does_not_stand_in_for_the_usual_one():
    g = Encoder()
    usual = g.per_key(g.mask("attention_mask", dtype=FLOAT))
    x = g.block(g.x, lambda g, scores: g.Add(scores, g.Mul(g.Sub(1.0, usual), -1e4)))
    assert not rewrite(g.model(x), unpad=True).unpadding.done


def test_nor_does_it_if_a_later_block_has_no_other():
    g = Encoder()
    usual = g.per_key(g.mask("attention_mask", dtype=FLOAT))
    x = g.block(g.x, lambda g, scores: g.Add(scores, g.Mul(g.Sub(1.0, usual), -1e4)))
    assert "attention_mask" in rewrite(g.model(g.block(x)), unpad=True).unpadding.reason


@pytest.mark.parametrize("name", ["attn_mask", "valid", "input_ids"])
def test_two_masks_of_unusual_names_are_refused(name):
    g = Encoder()
    other = g.per_key(g.mask(name, dtype=BOOL))
    x = g.block(g.x, lambda g, scores: g.Where(other, scores, LOWEST))
    assert "name the one that does attention_mask" in refused_at(g.model(x), "")


def outer_product(g):
    real = g.mask("real", dtype=FLOAT)
    pairs = g.MatMul(g.Unsqueeze(real, axes=[2]), g.Unsqueeze(real, axes=[1]))
    return g.Unsqueeze(g.Cast(pairs, to=BOOL), axes=[1])


OTHER_PADDING = {
    "a row": lambda g: g.Unsqueeze(g.mask("real", ("B", 1, "S"), BOOL), axes=[1]),
    "pairs": lambda g: g.Unsqueeze(g.mask("real", ("B", "S", "S"), BOOL), axes=[1]),
    "length first": lambda g: g.per_key(g.Transpose(g.mask("real", ("S", "B"), BOOL), perm=[1, 0])),
    "lengths": lambda g: g.per_key(
        g.Less(g.Range(0, g.length(g.x, 1), 1), g.input("real", ["B", 1], INT64))
    ),
    "an outer product": outer_product,
}


@pytest.mark.parametrize("is_earlier", [False, True])
@pytest.mark.parametrize("form", OTHER_PADDING)
def test_the_padding_may_be_another_input_of_any_shape_in_any_block(form, is_earlier):
    g = Encoder()
    real = OTHER_PADDING[form](g)

    def hidden(scores):
        return g.Where(real, scores, LOWEST)

    x = g.block(g.layer(g.x, hidden)) if is_earlier else g.block(g.x, lambda _, s: hidden(s))
    assert "either of 'mask' and 'real'" in refused_at(g.model(x), "")


def under_lengths(g):
    lengths = g.input("real", ["B"], INT64)
    return g.merge(g.Attention(*(g.split(g.linear(g.x)) for _ in "qkv"), "", "", "", lengths))


def under_a_mask_for_each_head(g):
    real = g.Reshape(g.mask("real", (5 * HEADS, 7, 7), BOOL), [5, HEADS, 7, 7])
    return g.layer(g.x, lambda scores: g.Where(real, scores, LOWEST))


def unfused(g, sinks=0):
    q, k, v = (g.split(g.linear(g.x)) for _ in "qkv")
    scores = g.Where(g.per_key(g.mask("real", dtype=BOOL)), g.scores(q, k), LOWEST)
    weights = g.Softmax(g.Pad(scores, [0] * 7 + [sinks]), axis=3)
    weights = g.Pad(weights, [0] * 7 + [-sinks])
    return g.merge(g.MatMul(g.Mul(weights, weights), v))


@pytest.mark.parametrize(
    ("earlier", "shape"),
    [
        (under_lengths, ("B", "S")),
        (under_a_mask_for_each_head, (5, 7)),
        (unfused, ("B", "S")),
        (lambda g: unfused(g, sinks=1), ("B", "S")),
    ],
)
def test_the_padding_may_be_known_to_another_kind_of_block(earlier, shape):
    g = Encoder(shape, opset=24)
    assert "either of 'mask' and 'real'" in refused_at(g.model(g.block(earlier(g))), "")


@pytest.mark.parametrize("shape", [("B", "S"), (5, 7), (4, 8)])
def test_a_pattern_of_queries_by_keys_marks_no_padding(shape):
    g = Encoder(shape)
    pattern = g.mask("pattern", (shape[1], shape[1]), BOOL)
    x = g.block(g.x, lambda _, scores: g.Where(pattern, scores, LOWEST))
    assert rewrite(g.model(x), unpad=True).unpadding.mask == "mask"


def test_a_second_tower_has_a_padding_of_its_own():
    g = Encoder()
    keys = g.per_key(g.mask("shown", ("B", "T"), BOOL))
    other = g.layer(g.input("other", ["B", "T", WIDTH]), lambda s: g.Where(keys, s, LOWEST))
    assert rewrite(g.model(g.block(g.x), other), unpad=True).unpadding.mask == "mask"


def test_two_masks_of_usual_names_are_refused():
    g = Graph()
    x = g.input("x", ["B", "S", WIDTH])
    names = ("key_padding_mask", "attention_mask")
    seen = g.And(*(g.per_key(g.mask(name, dtype=BOOL)) for name in names))
    assert "either of" in refused_at(g.model(g.layer(x, lambda s: g.Where(seen, s, LOWEST))), "")


def test_padded_tokens_are_no_mask():
    g = Encoder()
    x = g.Add(g.x, g.Unsqueeze(g.input("padded_ids", ["B", "S"]), axes=[2]))
    unpadded_alike(g.model(g.block(x)), g.padded())


def test_a_usual_mask_outside_attention_is_the_one_that_users_mean():
    g = Encoder()
    usual = g.Unsqueeze(g.mask("attention_mask", dtype=FLOAT), axes=[2])
    assert "attention_mask" in refused_at(g.model(g.Mul(g.block(g.x), usual)), "")


def test_a_mask_that_hides_its_ones_too_is_refused():
    g = Encoder()
    first = g.block(g.x)
    keys = g.per_key(g.Equal(g.given, 0))
    second = g.layer(g.x, lambda scores: g.Where(keys, scores, LOWEST))
    assert "other values" in refused_at(g.model(g.Add(first, second)), "")


def test_of_two_masks_the_usual_name_marks_the_padding():
    g = Graph()
    x = g.input("x", ["B", "S", WIDTH])
    seen = g.And(*(g.per_key(g.mask(name, dtype=BOOL)) for name in ("a", "attention_mask")))
    model = g.model(g.layer(x, lambda scores: g.Where(seen, scores, LOWEST)))
    assert rewrite(model, unpad=True).unpadding.mask == "attention_mask"


def under(g, keys, x):
    return g.layer(x, lambda scores: g.Where(g.per_key(keys), scores, LOWEST))


SHOWN_IDS = {
    "0 and 1": lambda g, ids: g.Greater(ids, 1),
    "2 and 3": lambda g, ids: g.Not(g.Or(g.Equal(ids, 2), g.Equal(ids, 3))),
    "100 and 101": lambda g, ids: g.Less(ids, 100),
}


@pytest.mark.parametrize("hidden", SHOWN_IDS)
def test_ids_of_which_two_are_hidden_are_refused(hidden):
    g = Graph()
    x, ids = g.input("x", ["B", "S", WIDTH]), g.input("ids", ["B", "S"], INT64)
    assert f"either of {hidden}" in refused_at(g.model(under(g, SHOWN_IDS[hidden](g, ids), x)), "")


def test_the_padding_may_pass_through_the_if_of_a_squeeze():
    g = Encoder()
    real = g.mask("real", ("B", "N", "S"), FLOAT)
    squeeze, is_one = branch("Squeeze", real, g.constant([1])), g.Equal(g.length(real, 1), 1)
    keys = g.Cast(g.If(is_one, then_branch=squeeze, else_branch=branch("Identity", real)), to=BOOL)
    assert "either of 'mask' and 'real'" in refused_at(g.model(g.block(under(g, keys, g.x))), "")


@pytest.mark.parametrize(("batch", "shape"), [(1, []), (1, ["S"]), (5, [6])], ids=str)
def test_the_padding_of_a_fixed_batch_needs_no_batch_axis(batch, shape):
    g = Encoder((batch, "S"))
    real = g.input("real", shape, INT64)
    if batch > 1:
        real = g.Unsqueeze(g.Sub(g.Slice(real, [1], [6]), g.Slice(real, [0], [5])), axes=[1])
    keys = g.Less(g.Unsqueeze(g.Range(0, g.length(g.x, 1), 1), axes=[0]), real)
    assert "either of 'mask' and 'real'" in refused_at(g.model(g.block(under(g, keys, g.x))), "")


@pytest.mark.parametrize("in_a_block", [False, True])
def test_a_second_usual_mask_is_refused_wherever_it_is_read(in_a_block):
    g = Encoder(mask_name="attention_mask")
    other, x = g.mask("padding_mask", dtype=FLOAT), g.block(g.x)
    x = (
        under(g, g.Cast(other, to=BOOL), x)
        if in_a_block
        else g.Mul(x, g.Unsqueeze(other, axes=[2]))
    )
    assert "either of 'attention_mask' and 'padding_mask'" in refused_at(g.model(x), "")


def test_lengths_outside_attention_may_mark_the_padding():
    g = Encoder()
    real = g.Less(g.Range(0, g.length(g.x, 1), 1), g.input("lengths", ["B", 1], INT64))
    x = g.Where(g.Unsqueeze(real, axes=[2]), g.block(g.x), 0.0)
    assert "either of 'mask' and 'lengths'" in refused_at(g.model(x), "")
