"""Packed variable-length batches."""

import math

import pytest

from .device import torch
from .problems import cases, ragged

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
LENGTHS = (5, 0, 129, 64, 1, 0, 0, 200, 63)
KV_LENGTHS = (70, 9, 0, 300, 1, 0, 4, 65, 128)


@cases(
    plain=ragged(LENGTHS),
    one_sequence=ragged((257,)),
    whole_tiles=ragged((128, 64, 256)),
    causal=ragged(LENGTHS, causal=True, size=128),
    empty_ends=ragged((0, 0, 70, 0)),
    all_empty=ragged((0, 0), after=70),
    tokens_outside=ragged(LENGTHS, before=131, after=300),
    cross=ragged(LENGTHS, KV_LENGTHS, after=3, output_lse=True),
    cross_bottom_right=ragged(LENGTHS, KV_LENGTHS, causal=True),
    cross_top_left=ragged(LENGTHS, KV_LENGTHS, causal=True, alignment="top_left"),
    packed=ragged(LENGTHS, layouts="s(phd)", out_layout="s(hd)", heads=4, kv_heads=2, size=40),
    interleaved=ragged(LENGTHS, layouts="shpd"),
    heads_first=ragged(LENGTHS, KV_LENGTHS, layouts="hsd", out_layout="hsd", after=9),
    wide_heads=ragged(LENGTHS, size=256, v_size=192),
    window=ragged(LENGTHS, KV_LENGTHS, window_left=20, window_right=7, chunk_size=48),
    scores=ragged(LENGTHS, KV_LENGTHS, alibi=True, sinks=True, softcap=8.0, output_lse=True),
    many=ragged([(n * 37) % 150 for n in range(40)], heads=12, size=32),
    clamped=ragged((100, 50)).but(q_offsets=(-7, 100, INT_MAX)),
)
def test_ragged_batch(route, problem):
    route.check(problem)


# Long sequences at one end put a query tile far from where equal lengths would.
SKEWED = [300] * 12 + [n % 3 for n in range(1100)]


@cases(
    longest_first=ragged(SKEWED, size=32),
    longest_last=ragged(SKEWED[::-1], size=32, causal=True, before=70),
    every_class=ragged([(n * 37) % 400 for n in range(70)], heads=6, after=200),
)
def test_many_sequences_launch_after_launch(route, problem):
    route.check(problem, context=route.check(problem).context)


@pytest.mark.sanitizer
def test_many_garbage_offsets_leave_the_next_launch_right(route):
    problem = ragged([n % 9 for n in range(70)], heads=8, size=32)
    run = route.check(problem)
    generator = torch.Generator().manual_seed(0)
    for low, high in ((-50, problem.queries + 50), (INT_MIN, INT_MAX), (0, 1)):
        run.inputs["q_offsets"].write(torch.randint(low, high, (71,), generator=generator).int())
        run.launch()
        run.finish()
    route.check(problem, context=run.context)


CROSS = ragged(LENGTHS, KV_LENGTHS, before=3, after=9)
MASKED = cases(
    key_mask=ragged(LENGTHS, key_mask="holes", before=3, layouts="s(phd)"),
    key_mask_of_tiles=CROSS.but(key_mask="tiles", size=128, output_lse=True),
    hidden_keys_keep_positions=CROSS.but(key_mask="holes", causal=True, window_left=40, alibi=True),
    shared_bias=ragged(LENGTHS, bias="hst", padded=(200, 200), layouts="s(phd)"),
    bias_of_each_sequence=CROSS.but(bias="bhst"),
    bias_longer_than_all_tokens=ragged((30, 9), bias="bst", padded=(256, 256), size=128),
    unaligned_bias=CROSS.but(bias="bst", padded=(201, 301)),
    f32_bias=CROSS.but(bias="bhst", bias_f32=True, padded=(200, 300)),
    bias_of_keys=CROSS.but(bias="bt"),
    bias_of_queries=CROSS.but(bias="bs", output_lse=True),
    longer_than_the_bias=CROSS.but(bias="bhst", padded=(129, 128), sinks=True, output_lse=True),
    longer_than_a_bias_of_queries=CROSS.but(bias="bs", padded=(64, 1), output_lse=True),
    empty_bias=CROSS.but(bias="hst", padded=(0, 8)),
    both=CROSS.but(bias="bhst", key_mask="holes", causal=True, softcap=8.0, heads=4, kv_heads=2),
)


@pytest.mark.sanitizer
@MASKED
def test_ragged_masks(route, problem):
    route.check(problem)


@MASKED
def test_ragged_int8_masks(int8_route, problem):
    int8_route.check(problem)


@MASKED
def test_ragged_quantised_masks(quantised_route, problem):
    quantised_route.check(problem)


@pytest.mark.parametrize("padded", [(208, 304), (201, 301)])
def test_padding_of_the_bias_may_hold_anything(route, padded):
    """Not bit for bit: in the lazy softmax, any row may make its warp take new maxima."""
    problem = CROSS.but(bias="bhst", padded=padded)
    tensors = route.tensors(problem)
    for bias, queries, keys in zip(tensors["bias"], LENGTHS, KV_LENGTHS, strict=True):
        bias[:, queries:] = bias[:, :, keys:] = math.nan
    route.check(problem, tensors)


@pytest.mark.parametrize("fill", [math.nan, math.inf])
def test_neighbours_change_no_bit(route, fill):
    problem = ragged((30, 1, 90, 107, 200))
    tensors = route.tensors(problem)
    clean = route.check(problem, tensors).out
    spoilt = torch.ones(problem.queries, dtype=torch.bool)
    spoilt[30:31] = spoilt[121:228] = False
    for name in "qkv":
        tensors[name][:, spoilt] = fill
    run = route.prepare(problem, tensors)
    run.launch()
    assert torch.equal(run.finish()[0][~spoilt], clean[0, ~spoilt])


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "masks",
    [
        {},
        {"key_mask": "holes", "bias": "bhst", "padded": (60, 96)},
        {"key_mask": "holes", "bias": "bhst", "padded": (61, 91)},
        {"bias": "bs", "padded": (60, 1)},
    ],
    ids=["plain", "aligned", "unaligned", "rows"],
)
def test_garbage_offsets_stay_inside_the_tensors(route, masks):
    problem = ragged((40, 50, 60, 20), (10, 90, 30, 5), causal=True, output_lse=True, **masks)
    run = route.check(problem)
    garbage = [
        (170, 100, 50, 3, 0),
        (INT_MIN, INT_MAX, INT_MIN, INT_MAX, -1),
        (0, 169, 1, 170, 2),
        (INT_MAX,) * 5,
        (120, 170, 0, 0, 170),
        (80, 135, 0, 0, 40),
    ]
    for offsets in zip(garbage, garbage[1:] + garbage[:1], strict=True):
        for name, values in zip(("q_offsets", "kv_offsets"), offsets, strict=True):
            run.inputs[name].write(torch.tensor(values, dtype=torch.int32))
        run.launch()
        run.finish()
    route.check(problem, context=run.context)
