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
def test_garbage_offsets_stay_inside_the_tensors(route):
    problem = ragged((40, 50, 60, 20), (10, 90, 30, 5), causal=True, output_lse=True)
    run = route.check(problem)
    garbage = [
        (170, 100, 50, 3, 0),
        (INT_MIN, INT_MAX, INT_MIN, INT_MAX, -1),
        (0, 169, 1, 170, 2),
        (INT_MAX,) * 5,
    ]
    for offsets in zip(garbage, garbage[1:] + garbage[:1], strict=True):
        for name, values in zip(("q_offsets", "kv_offsets"), offsets, strict=True):
            run.inputs[name].write(torch.tensor(values, dtype=torch.int32))
        run.launch()
        run.finish()
    route.check(problem, context=run.context)
