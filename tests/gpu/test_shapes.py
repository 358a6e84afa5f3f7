"""Head sizes, lengths, head groups and layouts."""

import pytest

from .device import torch
from .problems import Problem, cases

EDGES = [1, 2, 7, 16, 17, 63, 64, 65, 77, 127, 128, 129, 191, 192, 193, 197, 255, 256, 257, 385]


@pytest.mark.parametrize("size", range(8, 257, 8))
def test_head_size(route, size):
    route.check(Problem(size=size, batch=1, queries=131, keys=203, heads=3, causal=size % 16 == 0))


@pytest.mark.parametrize(
    ("size", "v_size"),
    [(192, 128), (128, 192), (64, 32), (32, 64), (8, 256), (256, 8), (72, 40), (96, 128)],
)
def test_v_size_differs(route, size, v_size):
    route.check(Problem(size=size, v_size=v_size, keys=210))


@pytest.mark.parametrize("length", EDGES)
def test_length(route, length):
    route.check(Problem(queries=length))
    route.check(Problem(queries=length, causal=True, size=128, batch=1))


@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1000), (4, 513), (300, 1), (129, 63), (63, 129), (700, 77), (64, 640)]
)
@pytest.mark.parametrize("corner", [None, "top_left", "bottom_right"])
def test_cross_attention(route, queries, keys, corner):
    causal = {"causal": True, "alignment": corner} if corner else {}
    route.check(Problem(queries=queries, keys=keys, **causal))


@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 1), (8, 2), (6, 2), (5, 1), (14, 2), (1, 1)])
def test_grouped_heads(route, heads, kv_heads):
    route.check(Problem(heads=heads, kv_heads=kv_heads, queries=70, keys=140, causal=True))
    route.check(Problem(heads=heads, kv_heads=kv_heads, queries=1, keys=140, bias="ht"))


STEP = Problem(batch=3, heads=18, kv_heads=2, queries=1, keys=140, causal=True)


@cases(
    plain=STEP,
    uneven=STEP.but(heads=71, kv_heads=1, kv_lengths=(140, 0, 33), size=80),
    heads_first=STEP.but(layouts="bhsd", out_layout="bhsd", key_mask="holes"),
    packed_cache=STEP.but(layouts="bshd bsphd"),
    from_the_top=STEP.but(alignment="top_left"),
    window=STEP.but(window_left=30),
    chunks=STEP.but(chunk_size=64),
    head_by_head=STEP.but(alibi=True, sinks=True, output_lse=True),
)
def test_one_query_with_grouped_heads(route, problem):
    """The context kernels take a key head's group as its queries, if nothing tells them apart."""
    route.check(problem)


@cases(
    lengths=Problem(batch=24, heads=12, queries=260, kv_lengths=tuple(range(0, 264, 11)), size=32),
    causal=Problem(batch=3, heads=16, kv_heads=4, queries=900, size=128, causal=True),
    blind_tiles=Problem(batch=6, heads=16, queries=520, keys=130, causal=True),
    masked=Problem(batch=10, heads=12, queries=330, mask="tiles", bias="hst"),
    short=Problem(batch=150, heads=12, queries=20, key_mask="right"),
)
def test_more_tiles_than_multiprocessors(route, problem):
    run = route.check(problem)
    run.repeat(times=3)


@cases(
    long=Problem(batch=1, queries=2048, size=128),
    very_long_keys=Problem(batch=1, heads=1, queries=65, keys=33000),
    d72=Problem(size=72, queries=1024),
    d40_cross=Problem(size=40, queries=100, keys=77),
    batch_beyond_a_grid_axis=Problem(batch=65536, heads=1, queries=4, size=8),
    most_heads=Problem(batch=2, heads=65535, queries=2, size=8),
)
def test_sizes_that_broke_other_kernels(route, problem):
    route.check(problem)


@cases(
    no_batch=Problem(batch=0),
    no_queries=Problem(queries=0, keys=5),
    no_keys=Problem(keys=0, output_lse=True),
    no_keys_but_sinks=Problem(keys=0, sinks=True, output_lse=True),
)
def test_empty_tensor(route, problem):
    route.check(problem)


@pytest.mark.parametrize(
    ("layouts", "out_layout"),
    [
        *((name, name) for name in ("bhsd", "sbhd", "bs(hd)", "(bh)sd", "s(bh)d", "hbsd", "shbd")),
        ("bshd", "bhsd"),
        ("bhsd", "bs(hd)"),
        ("bs(hd) bhsd sbhd", "(bh)sd"),
        ("bs(phd)", "bs(hd)"),
        ("bsphd", "bshd"),
        ("bshpd", "bshd"),
        ("sb(hpd)", "sb(hd)"),
        ("sbhpd", "sbhd"),
        ("pbhsd", "bhsd"),
        ("bshd bphsd", "bshd"),
        ("bs(hd) bs(phd)", "bs(hd)"),
        ("bhsd bshpd", "bhsd"),
    ],
)
def test_layout(route, layouts, out_layout):
    problem = Problem(layouts=layouts, out_layout=out_layout, heads=3)
    route.check(problem)
    route.check(problem.but(size=40, queries=70, kv_lengths=(70, 9)))


@cases(
    unequal_qkv=Problem(layouts="bs(phd)", heads=6, kv_heads=2, size=72, v_size=40),
    unequal_kv=Problem(layouts="bshd bs(phd)", heads=4, kv_heads=1, keys=90, v_size=32),
    grouped_kv=Problem(layouts="bhsd bphsd", heads=4, kv_heads=2, keys=290),
    no_batch_axis=Problem(layouts="shd", out_layout="hsd", batch=1),
    packed_no_batch_axis=Problem(layouts="s(phd)", out_layout="s(hd)", batch=1),
    no_head_axis=Problem(layouts="bsd", out_layout="sbd", heads=1),
    matrix=Problem(layouts="sd", out_layout="sd", batch=1, heads=1),
)
def test_special_layout(route, problem):
    route.check(problem)


def test_one_context_serves_every_length(route):
    """A softmax sum that is wrong at some length shows when V is all ones."""
    context = route.prepare(Problem(queries=385), dynamic=True).context
    for length in (1, 63, 385, 65, 127, 129, 160, 193, 1):
        problem = Problem(queries=length)
        tensors = route.tensors(problem)
        route.check(problem, tensors, context=context)
        route.check(problem, tensors | {"v": torch.ones_like(tensors["v"])}, context=context)
