"""Branches of the gen kernels that only particular sizes or values reach."""

import math

import pytest

from cubins.config import constant
from trt_fmha_plugin import attention
from trt_fmha_plugin.runtime import support

from .device import torch
from .harness import device_sm, needs_hopper, route_name
from .problems import Problem, cases
from .refusals import needs_a_copy, splits_keys

_PAGED, _BIAS_TILES = constant("gen", "kPaged"), constant("gen", "kBiasTiles")


def _variants(keep):
    own = [v for v in support.variants() if v.family == "gen" and v.sm == device_sm()]
    chosen = [v for v in own if keep(v) and not (splits_keys(v) or needs_a_copy(v))]
    return pytest.mark.parametrize("variant", chosen, ids=[variant.name for variant in chosen])


def _check(route, problem, edit):
    route.check(problem, route.tensors(problem, edit))


def _open(open_route, variant):
    route = open_route(route_name("via_gen", variant), variant.name)
    return route, Problem(size=variant.head_size, v_size=variant.v_head_size)


@_variants(
    lambda v: v.dtype != "float16" and not v.scored and v.rows > 64 and not v.options & _PAGED
)
def test_last_wave_is_cut_into_parts(open_route, variant):
    """Tails for every count of parts, after whole tiles of which some leave a warpgroup idle."""
    route, base = _open(open_route, variant)
    blocks = torch.cuda.get_device_properties(0).multi_processor_count
    for tail in (2, blocks // 3 // 2 * 2, blocks // 2 // 2 * 2):
        heads = (blocks + tail) // 2
        keys = 2 * variant.keys + 8
        route.check(base.but(batch=1, heads=heads, queries=2 * variant.rows - 70, keys=keys))


@pytest.mark.sanitizer
@pytest.mark.parametrize("form", ["e4m3", "int8_e4m3", "bf16_fly"])
@cases(
    one_tile=Problem(batch=1, heads=1, queries=100, keys=9000, size=128, output_lse=True),
    across_tiles=Problem(batch=1, heads=47, kv_heads=1, queries=20, keys=4000, sinks=True),
    wide=Problem(batch=1, heads=7, queries=130, keys=3333, size=256, out_type="e4m3"),
    scored=Problem(batch=2, heads=3, queries=40, keys=3000, size=128, bias="hst", alibi=True),
    after_a_wave=Problem(batch=1, heads=139, kv_heads=1, queries=5, keys=2500),
)
def test_keys_of_the_last_wave_are_shared(open_route, form, problem):
    open_route(f"via_gen-{form}").check(problem).repeat(times=2)


@_variants(lambda v: v.options & _BIAS_TILES)
def test_bias_tiles(open_route, variant):
    route, base = _open(open_route, variant)
    base = base.but(batch=3, heads=4, queries=variant.rows + 70, keys=3 * variant.keys + 24)
    for axes in ("st", "hst", "bst", "bhst"):
        route.check(base.but(bias=axes))
    route.check(base.but(bias="hst", causal=True, window_left=75, kv_lengths=(9, 0, 200)))
    route.check(base.but(bias="bhst", softcap=5.0, alibi=True, sinks=True, mask="tiles"))
    route.check(base.but(bias="hst", batch=40, queries=100))


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("form", ["e4m3", "int8_e4m3"])
@pytest.mark.parametrize("offset", [-3, 3])
def test_fp8_weights_of_scores_of_one_sign(open_route, form, size, offset):
    """Whole steps of them, whose maximum is found through their bits."""

    def edit(q, k, _):
        q[..., :16] = 4
        k[..., :16] = offset

    _check(open_route(f"via_gen-{form}"), Problem(batch=1, queries=200, keys=512, size=size), edit)


@pytest.mark.parametrize("form", ["e4m3", "int8_e4m3"])
@pytest.mark.parametrize("scale", [1e-20, 30.0, 3e4])
def test_fp8_weights_at_any_scale(open_route, form, scale):
    problem = Problem(batch=1, queries=200, keys=512, size=128, scale=scale)

    def edit(q, k, _):
        # Each query has one key far ahead, so that rounding cannot change which wins.
        q.copy_(k[:, : q.shape[1]])

    _check(open_route(f"via_gen-{form}"), problem, edit)


@needs_hopper
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_query_that_is_not_finite_spoils_its_own_row_on_the_fly(value):
    q, k, v = torch.randn(3, 1, 384, 2, 128, dtype=torch.bfloat16, device="cuda")
    q[0, 77, 1, 100] = value
    finite = attention(q, k, v, q_block=1, k_block=128, v_block=1).isfinite()
    assert not finite[0, 77, 1].any()
    assert finite.sum() == finite.numel() - 128
