import numpy as np
import pytest

from tests import corpus
from trt_fmha_plugin import InputError
from trt_fmha_plugin.graph.signature import (
    Input,
    Sizes,
    check_feed,
    choose_shapes,
    format_shapes,
    model_inputs,
    parse_shapes,
)
from trt_fmha_plugin.runtime.engine_profile import make_profile

SIZES = Sizes(batch=2, length=9, past=5, stagger=4)


def inputs(**axes):
    return [Input(name, np.dtype(np.int32), entry) for name, entry in axes.items()]


ENCODER = inputs(input_ids=("batch", "seq"), attention_mask=("batch", "seq"))


@pytest.mark.parametrize(
    "axes",
    [
        {"input_ids": (("b", "n"), (2, 9)), "attention_mask": (("b", "n"), (2, 9))},
        {"input_ids": (("", ""), (2, 9)), "attention_mask": (("", ""), (2, 9))},
        {"x": (("seq", "batch", 8), (9, 2, 8)), "memory": (("source_len", "batch", 8), (13, 2, 8))},
        {"a": (("n", "half"), (2, 9)), "b": (("n", "2*half + 1"), (2, 19))},
        {"pixel_values": (("n", "num_channels", "height", "width"), (2, 3, 32, 32))},
        {
            "input_ids": (("batch_size", "sequence_length"), (2, 9)),
            "attention_mask": (("batch_size", "past_sequence_length + 1"), (2, 14)),
            "past_key_values.0.key": (("batch_size", 4, "past_sequence_length", 8), (2, 4, 5, 8)),
        },
        {
            "input_ids": (("batch", 1), (2, 1)),
            "attention_mask": (("batch", "total"), (2, 6)),
            "past_0": ((2, "batch", 4, "old", 8), (2, 2, 4, 5, 8)),
        },
        {
            "input_ids": (("batch", "seq"), (2, 9)),
            "encoder_attention_mask": (("batch", "source"), (2, 13)),
            "past_key_values.0.decoder.key": (("batch", 4, "past", 8), (2, 4, 5, 8)),
            "past_key_values.0.encoder.key": (("batch", 4, "source", 8), (2, 4, 13, 8)),
        },
    ],
)
def test_sizes_follow_the_meaning_of_axes(axes):
    signature = inputs(**{name: entry[0] for name, entry in axes.items()})
    assert choose_shapes(signature, SIZES) == {name: entry[1] for name, entry in axes.items()}


def test_trtexec_syntax():
    signature = inputs(**{"in:0": ("n",), "past.0": ("n", 2), "past.1": ("n", 2), "flag": ()})
    shapes = parse_shapes("past.1:4x2,'in:0':7,past.*:3x2,flag:scalar", signature)
    assert shapes == {"in:0": (7,), "past.0": (3, 2), "past.1": (4, 2), "flag": ()}
    assert parse_shapes(format_shapes(shapes), signature) == shapes
    for text, message in (
        ("past.0", "cannot read"),
        ("x:1", "no input 'x'"),
        ("past.0:1x3", "n, 2"),
    ):
        with pytest.raises(InputError, match=message):
            parse_shapes(text, signature)


def test_suggested_profile_keeps_the_mask_as_long_as_past_and_new_tokens():
    profile = make_profile(model_inputs(corpus.model("gpt2_past_dy18_sdpa")))
    assert profile.suggested
    for shapes in (profile.min, profile.opt, profile.max):
        total = shapes["input_ids"][1] + shapes["past_key_values.0.key"][2]
        assert shapes["attention_mask"] == (shapes["input_ids"][0], total)


def test_given_shapes_spread_along_named_axes():
    fixed = make_profile(ENCODER, opt_shapes="input_ids:8x77")
    assert fixed.min == fixed.opt == fixed.max == {"input_ids": (8, 77), "attention_mask": (8, 77)}
    assert not fixed.suggested
    bounded = make_profile(ENCODER, max_shapes={"input_ids": [2, 64]})
    assert [p["attention_mask"] for p in (bounded.min, bounded.max)] == [(1, 1), (2, 64)]
    assert bounded.suggested
    with pytest.raises(InputError, match="min <= opt <= max"):
        make_profile(ENCODER, "input_ids:4x8", "input_ids:2x8", "input_ids:8x8")


def test_a_minimum_alone_is_not_what_the_engine_is_tuned_for():
    for low, best in (((1, 1), (4, 128)), ((8, 1), (8, 1))):
        profile = make_profile(ENCODER, min_shapes={"input_ids": low})
        assert profile.opt == {"input_ids": best, "attention_mask": best}


@pytest.mark.parametrize(
    "shapes", [(2, 8), {0: (2, 8)}, *({"*": s} for s in (8, "28", (2, -1), (2, 8.5), (2**40,) * 2))]
)
def test_wrong_shapes_are_refused(shapes):
    with pytest.raises(InputError, match="shape"):
        parse_shapes(shapes, ENCODER)


def test_feeds_are_converted_without_loss_or_refused():
    ids = np.ones((1, 2), np.int64)
    assert (
        check_feed(ENCODER, {"input_ids": ids, "attention_mask": ids > 0})["input_ids"].dtype == "i"
    )
    for feed, message in (
        ({}, "lack 'attention_mask'"),
        ({"attention_mask": ids, "other": ids}, "unknown 'other'"),
        ({"arr_0": ids}, "lack 'attention_mask' and have the unknown 'arr_0'"),
        ({"attention_mask": [[1], [1, 1]]}, "is no array"),
        ({"attention_mask": ids[0]}, r"give \[batch, seq\]"),
        ({"attention_mask": ids / 2}, "is float64: give int32"),
        ({"attention_mask": ids << 40}, "is int64: give int32"),
        ({"attention_mask": ids.astype(str)}, "give int32"),
    ):
        with pytest.raises(InputError, match=message):
            check_feed(ENCODER, {"input_ids": ids, **feed})
