"""Every way to hide keys, and FmhaPackMask."""

import itertools
import math

import pytest

from trt_fmha_plugin.ops.operators import PACK_MASK, common_attributes

from .device import torch
from .harness import Call
from .problems import Problem, cases, make_tensors, pack_mask

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
WIDE = Problem(queries=200, keys=450)
TALL = Problem(queries=450, keys=200)
LENGTHS = Problem(batch=8, heads=1, keys=300, kv_lengths=(0, 1, 63, 64, 128, 129, 299, 300))


@cases(
    plain=LENGTHS,
    bottom_right=LENGTHS.but(causal=True),
    top_left=LENGTHS.but(causal=True, alignment="top_left"),
    wide_heads=LENGTHS.but(size=256),
    heads_first=LENGTHS.but(layouts="bhsd", size=72),
    with_key_mask=LENGTHS.but(key_mask="holes"),
    cache=Problem(queries=2, keys=8, kv_lengths=(5, 1), causal=True),
    clamped=Problem(batch=5, kv_lengths=(-1, INT_MIN, INT_MAX, 151, 1 << 30), causal=True),
)
def test_key_lengths(route, problem):
    route.check(problem)


@pytest.mark.parametrize("slack", [math.nan, math.inf])
def test_unused_cache_changes_no_bit(route, slack):
    problem = Problem(queries=16, keys=128, kv_lengths=(1, 107))
    tensors = route.tensors(problem)

    def output(fill):
        cache = {name: tensors[name].masked_fill(tensors[name].isnan(), fill) for name in "kv"}
        return route.check(problem, tensors | cache).out

    assert torch.equal(output(slack), output(0))


@pytest.mark.parametrize("pattern", ["holes", "left", "right", "sparse", "tiles", "shared holes"])
@pytest.mark.parametrize("keys", [77, 512])
def test_key_mask(route, pattern, keys):
    problem = Problem(batch=4, heads=1, keys=keys, key_mask=pattern)
    route.check(problem)
    route.check(problem.but(causal=True, seed=1))


def test_key_mask_is_not_a_length(route):
    problem = Problem(batch=3, queries=8)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1], [1, 0, 1, 0, 1, 1, 0, 0], [0] * 8]).int()
    route.check(problem, route.tensors(problem) | {"key_mask": mask})


def test_key_mask_over_many_keys(route):
    route.check(Problem(batch=3, heads=1, queries=20, keys=9001, key_mask="tiles"))


@pytest.mark.parametrize("axes", ["", "b", "h", "s", "bs", "hs", "bh", "bhs"])
def test_packed_mask_shape(route, axes):
    route.check(WIDE.but(mask="tiles", mask_axes=axes, heads=3))


@cases(
    holes=WIDE.but(mask="holes"),
    blind_rows=WIDE.but(mask="sparse", output_lse=True),
    tiny=Problem(queries=8, mask="sparse"),
    whole_tiles=Problem(queries=256, keys=384, mask="tiles"),
    causal=TALL.but(mask="tiles", causal=True),
    lengths=WIDE.but(mask="tiles", kv_lengths=(130, 449)),
    grouped=WIDE.but(mask="tiles", mask_axes="hs", heads=4, kv_heads=2, size=128),
    many_keys=Problem(batch=1, queries=70, keys=4500, mask="tiles"),
)
def test_packed_mask(route, problem):
    route.check(problem)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "window_left": 0},
        {"causal": True, "window_left": 37},
        {"causal": True, "window_left": 128},
        {"causal": True, "window_right": 50},
        {"window_left": 64, "window_right": 64},
        {"window_left": 5},
        {"window_right": 70},
        {"window_left": INT_MAX, "window_right": INT_MAX},
        {"chunk_size": 1},
        {"chunk_size": 50},
        {"chunk_size": 128, "causal": True},
        {"chunk_size": 100, "window_left": 30, "window_right": 3},
        {"chunk_size": INT_MAX},
    ],
    ids=lambda options: "-".join(f"{name}{value:d}" for name, value in options.items()),
)
def test_window_and_chunks(route, options):
    route.check(WIDE.but(kv_lengths=(450, 170), heads=1, **options))
    route.check(TALL.but(alignment="top_left", batch=1, **options))


@pytest.mark.parametrize("length", [128, 200])
@pytest.mark.parametrize("with_lengths", [False, True])
def test_every_combination_of_mask_inputs(route, length, with_lengths):
    base = Problem(queries=length, heads=1, kv_lengths=(length, 70) if with_lengths else None)
    for key_mask, mask, bias in itertools.product((None, "holes"), (None, "tiles"), (None, "st")):
        route.check(base.but(key_mask=key_mask, mask=mask, bias=bias))


@pytest.mark.sanitizer
def test_garbage_mask_tiles_stay_inside_the_tensors(route):
    run = route.prepare(WIDE.but(mask="holes", batch=1))
    tiles = run.inputs["mask_tiles"]
    garbage = torch.tensor([INT_MIN, -1, 0, 1, 2, 3, INT_MAX], dtype=torch.int32)
    tiles.write(garbage[torch.arange(math.prod(tiles.shape)) % 7].view(tiles.shape))
    run.launch()
    assert run.finish()[0].isfinite().all()


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((1, 1, 1, 1), marks=pytest.mark.sanitizer),
        pytest.param((2, 3, 65, 129), marks=pytest.mark.sanitizer),
        (3, 1, 1, 77),
        (1, 2, 64, 64),
        (2, 1, 70, 1),
        (1, 1, 63, 31),
        (1, 1, 200, 33),
        (2, 1, 128, 96),
        (1, 1, 700, 2100),
        (66000, 1, 1, 3),
    ],
    ids=lambda shape: "x".join(map(str, shape)),
)
@pytest.mark.parametrize("pattern", ["tiles", "sparse", "right"])
def test_pack_mask_is_bit_exact(shape, pattern):
    batch, heads, queries, keys = shape
    problem = Problem(batch=batch, heads=heads, queries=queries, keys=keys, size=1)
    mask = make_tensors(problem.but(mask=pattern, mask_axes="bhs"), "float16")["mask"]
    call = Call(PACK_MASK, common_attributes(), {"mask": mask})
    call.launch()
    for name, got, wanted in zip(("bits", "tiles"), call.finish(), pack_mask(mask), strict=True):
        assert got.shape == wanted.shape
        wrong = (got != wanted).nonzero()
        assert not len(wrong), f"{len(wrong)} mask_{name} differ, first at {wrong[:4].tolist()}"
