"""Heads above 256, where blocks or warps share out V's columns."""

import pytest

from .problems import Problem, cases, mixed, ragged

WIDE = Problem(size=512, queries=150, keys=333)


@pytest.fixture(params=["via_gen-f16", "via_gen-bf16", "via_bert-bf16", "via_decode-f16"])
def wide_route(request, open_route):
    return open_route(request.param)


@pytest.mark.parametrize(
    ("size", "v_size"), [(264, 264), (320, 320), (384, 64), (64, 392), (504, 504), (512, 256)]
)
def test_head_size(wide_route, size, v_size):
    wide_route.check(WIDE.but(size=size, v_size=v_size, causal=size % 16 == 0))


@cases(
    plain=WIDE,
    masked=WIDE.but(sinks=True, key_mask="holes", mask="tiles"),
    many_uneven_tiles=WIDE.but(batch=9, heads=8, causal=True, kv_lengths=tuple(range(0, 333, 40))),
    packed=ragged([n * 37 % 90 for n in range(40)], heads=3, size=512, before=2, after=9),
    pages=WIDE.but(
        keys=336, page_size=16, kv_lengths=(336, 170), causal=True, kv_heads=1, output_lse=True
    ),
    mixed_batch=mixed((1, 200, 1, 0), (700, 900, 64, 5), 16, heads=8, kv_heads=2, size=512),
)
def test_problem(wide_route, problem):
    wide_route.check(problem).repeat(times=2)
