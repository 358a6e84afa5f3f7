"""Few query tiles over many keys: the gen kernels that split the keys, and their merging."""

import pytest

from trt_fmha_plugin.runtime import support

from .device import torch
from .harness import needs_hopper, route_name
from .problems import Problem, cases
from .refusals import splits_keys

pytestmark = needs_hopper
FEW = Problem(batch=2, queries=70, keys=5003, heads=4, kv_heads=2)
STEP = FEW.but(queries=1, heads=18, causal=True)  # a key head's queries may share a tile


@pytest.fixture(params=list(filter(splits_keys, support.variants())), ids=lambda v: v.name)
def variant(request):
    return request.param


@pytest.fixture
def splitter(open_route, variant):
    return open_route(route_name("via_gen", variant), variant.name)


@cases(
    plain=FEW,
    most_splits=FEW.but(batch=1, heads=1, kv_heads=1, queries=3, keys=40_000),
    several_tiles=FEW.but(batch=1, queries=600, out_layout="bhsd", layouts="bhsd"),
    empty_splits=FEW.but(batch=4, kv_lengths=(5003, 0, 1, 700), sinks=True),
    no_keys=FEW.but(kv_lengths=(0, 40), causal=True),
    causal=FEW.but(queries=300, causal=True, alignment="top_left"),
    window=FEW.but(causal=True, window_left=3001, sinks=True),
    key_mask=FEW.but(key_mask="left"),
    packed_mask=FEW.but(mask="blocks", key_mask="holes"),
    decoding=STEP,
    decoding_heads_first=STEP.but(out_layout="bhsd", layouts="bhsd", key_mask="left"),
    decoding_uneven=STEP.but(kv_lengths=(4321, 0), heads=150, kv_heads=1),
    decoding_in_a_window=STEP.but(window_left=3001),
    decoding_from_the_top=STEP.but(causal=False, window_right=4000, alignment="top_left"),
    decoding_with_sinks=STEP.but(sinks=True),
    decoding_under_a_mask=STEP.but(mask="blocks"),
)
def test_problem(splitter, variant, problem):
    splitter.check(problem.but(size=variant.head_size)).repeat(times=2)


def test_narrower_heads(splitter, variant):
    splitter.check(FEW.but(size=variant.head_size - 8, v_size=24))


def test_shares_of_several_accumulation_intervals(splitter):
    splitter.check(FEW.but(batch=1, heads=44, kv_heads=1, queries=2, keys=140_000, size=16))


def test_one_graph_serves_every_length(splitter, variant):
    problem = FEW.but(size=variant.head_size, kv_lengths=(5003, 5003))
    run = splitter.check(problem)
    run.check_replays([problem.but(kv_lengths=own) for own in ((3, 4999), (0, 1024))])
    run.survive_garbage()


@pytest.mark.parametrize("score", [-4e8, 4e8])
def test_equal_scores_of_any_size_weigh_all_keys_alike(splitter, score):
    """The last split is the shortest, which a log-sum-exp of this size would not show."""
    problem = FEW.but(size=32, scale=1.0)
    tensors = splitter.tensors(problem)
    tensors["q"][:], tensors["k"][:] = 0, 0
    tensors["q"][..., 0], tensors["k"][..., 0] = 2e4, score / 2e4
    splitter.check(problem, tensors)


def test_a_nan_reaches_only_its_own_row(splitter):
    problem = FEW.but(size=32)
    tensors = splitter.tensors(problem)
    tensors["q"][1, 5, 2, 0] = torch.nan
    run = splitter.prepare(problem, tensors)
    run.launch()
    assert run.finish()[0].isnan().any(-1).nonzero().tolist() == [[1, 5, 2]]
