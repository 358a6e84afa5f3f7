"""INT8, with prescribed steps for the probabilities and with steps relative to each row."""

import pytest

from .device import torch
from .problems import Problem, cases, ragged

pytestmark = pytest.mark.parametrize("step", [0.0, 1 / 512], ids=["relative", "fixed"])


@pytest.mark.parametrize("size", range(16, 257, 16))
def test_int8_head_size(int8_route, step, size):
    int8_route.check(Problem(size=size, batch=1, queries=131, keys=203, prob_scale=step))


@pytest.mark.parametrize("length", [1, 17, 63, 64, 65, 128, 129, 197, 384, 512, 700])
def test_int8_length(int8_route, step, length):
    int8_route.check(Problem(queries=length, prob_scale=step))


@cases(
    v_size=Problem(size=192, v_size=128),
    grouped=Problem(heads=6, kv_heads=2, keys=290, causal=True),
    blind_rows=Problem(keys=40, causal=True, output_lse=True),
    lengths=Problem(batch=4, kv_lengths=(0, 1, 65, 150)),
    key_mask=Problem(key_mask="holes"),
    packed_mask=Problem(keys=300, mask="tiles"),
    window=Problem(keys=300, window_left=40, window_right=9, chunk_size=100),
    bias=Problem(keys=131, bias="hst"),
    scores=Problem(softcap=5.0, alibi=True, sinks=True, output_lse=True),
    negative_scale=Problem(scale=-0.125),
    zero_scale=Problem(scale=0.0),
    peaked=Problem(scale=1.0, out_scale=0.7),
    saturated=Problem(scale=0.5, out_scale=9.0),
    packed=Problem(layouts="bs(phd)", out_layout="bs(hd)"),
    sequence_major=Problem(layouts="sbhpd", out_layout="sbhd", size=32),
    heads_first=Problem(layouts="bhsd", out_layout="bhsd"),
    ragged=ragged((5, 0, 129, 64, 1, 200), before=3, after=70, layouts="shpd"),
    many_tiles=Problem(batch=24, heads=12, queries=260, kv_lengths=tuple(range(0, 264, 11))),
    no_keys=Problem(keys=0),
)
def test_int8_feature(int8_route, step, problem):
    int8_route.check(problem.but(prob_scale=step)).repeat(times=1)


def test_int8_small_mean_of_many_keys(int8_route, step):
    """The output's step is far finer than V's, so any drift in the sums would show."""
    problem = Problem(batch=1, queries=70, keys=16384, scale=0.01, out_scale=60.0)
    int8_route.check(problem.but(prob_scale=step / 1024))


def test_int8_full_range_of_probabilities(int8_route, step):
    int8_route.check(Problem(causal=True, prob_scale=step and 1 / 127, out_scale=1.0))


@pytest.mark.parametrize("value", [-128, 127])
def test_int8_extreme_values(int8_route, step, value):
    problem = Problem(queries=100, size=256, scale=1e-3, prob_scale=step, out_scale=0.9)
    tensors = {name: torch.full_like(t, value) for name, t in int8_route.tensors(problem).items()}
    int8_route.check(problem, tensors)
