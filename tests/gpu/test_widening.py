"""Long prefills over a 16-bit copy of an FP8 or FP4 cache, or of INT8's V."""

import pytest

from trt_fmha_plugin.ops.forms import HALVES

from .problems import Problem, arrange, cases, mixed, ragged
from .test_quantised import CROSS, FEATURES

LONG = CROSS.but(queries=200)
UNEVEN = LONG.but(batch=4, keys=384, kv_lengths=(0, 1, 129, 384), causal=True)
PAGED = UNEVEN.but(page_size=16)
MIXED = mixed((1, 150, 0, 1, 133), (700, 150, 9, 1, 300), 16, after=5, causal=True, size=128)
MANY = mixed([n * 7 % 11 for n in range(70)], [n * 13 % 90 + 11 for n in range(70)], 8, size=64)
SHARED = """plain causal blind_rows window chunks key_mask packed_mask bias aligned_bias softcap
alibi sinks lse negative_scale peaked seven_heads_a_group narrow_v wide_v three_layouts packed
packed_kv many_tiles ragged ragged_cross tiny_scales"""
PROBLEMS = {name: FEATURES[name] for name in SHARED.split()} | {
    "lengths": UNEVEN,
    "clamped_lengths": UNEVEN.but(kv_lengths=(-1, -(2**31), 2**31 - 1, 385)),
    "heads_first": UNEVEN.but(layouts="bhsd", out_layout="bhsd"),
    "size_80": LONG.but(size=80),
    "pages": PAGED,
    "pages_of_24": PAGED.but(page_size=24, layouts="bhsd", window_left=70),
    "paged_scores": PAGED.but(bias="bst", softcap=9.0, alibi=True, key_mask="holes"),
    "mixed": MIXED,
    "many_sequences": MANY,
}


def widening(route, problem):
    """The kernels of the route's family that take the problem after widening, cheapest first."""
    route.kernel = None
    plans = route.plans(*arrange(route.fit(problem), route.tensors(problem), route.form))
    return [plan.variant.name for plan in plans if plan.variant.kv_dtype in HALVES]


def check(route, problem, edit=None):
    route.kernel, *_ = widening(route, problem)
    return route.check(problem, route.tensors(problem, edit))


@pytest.fixture(params=["via_gen-bf16_e4m3", "via_gen-f16_e2m1", "via_bert-bf16_e2m1", "ptx"])
def cache_route(request, open_route):
    if request.param != "ptx":
        return open_route(request.param)
    route = open_route("via_sm80-f16_e4m3")
    route.family = "bert"
    return route


@cases(**PROBLEMS)
def test_feature(cache_route, problem):
    check(cache_route, problem).repeat(times=1)


@pytest.mark.parametrize("name", ["via_gen-bf16_e4m3", "via_bert-f16_e2m1"])
@pytest.mark.parametrize("size", [64, 128])
def test_every_kernel_applies_the_scale_of_v(open_route, name, size):
    """With keys enough to split."""
    route, problem = open_route(name), LONG.but(keys=2000, heads=2, size=size)
    for kernel in widening(route, problem):
        route.kernel = kernel
        route.check(problem)


@pytest.mark.parametrize("name", ["via_gen-f16_e4m3", "via_gen-bf16_e2m1"])
@cases(
    every=LONG.but(device_scales="q k v out both", sinks=True),
    two=PAGED.but(device_scales="k v"),
    mixed=MIXED.but(device_scales="q out"),
    many_tiles=Problem(batch=4, heads=12, queries=260, size=128, device_scales="k v"),
    tiny=LONG.but(scales=(1e-12, 1e-9, 1e-15), out_scale=1e15, device_scales="q k v out"),
)
def test_scales_on_the_device(open_route, name, problem):
    run = check(open_route(name), problem)
    run.check_replays([problem.but(seed=1, scales=(0.4, 0.9, 1.5), out_scale=0.7)])


@pytest.mark.parametrize("gain", [2**-7, 150], ids=["subnormal", "saturated"])
def test_ends_of_the_stored_range(cache_route, gain):
    def edit(*parts):
        for part in parts:
            part *= gain

    check(cache_route, LONG.but(scale=LONG.size**-0.5 / gain**2), edit)


def test_a_prefill_beside_long_decodes(open_route):
    """Two launches share the workspace, and the copy leaves out the decoding sequences."""
    route = open_route("via_gen-bf16_e4m3")
    route.family = None
    lengths, keys = (1, 3000, 1), (3000, 3000, 2100)
    problem = mixed(lengths, keys, 16, causal=True, size=128, heads=16, kv_heads=2)
    assert route.check(problem).kernel in widening(route, problem)


@pytest.mark.sanitizer
@cases(paged=PAGED, contiguous=UNEVEN, mixed=MIXED, ragged=FEATURES["ragged"])
def test_garbage_stays_inside_the_tensors(cache_route, problem):
    check(cache_route, problem).survive_garbage()


@pytest.mark.sanitizer
@cases(
    plain=LONG,
    lengths=UNEVEN,
    masks=LONG.but(key_mask="holes", mask="tiles", window_left=150, sinks=True),
    narrow=LONG.but(size=96, v_size=80, out_layout="bhsd"),
    ragged=ragged((5, 0, 129, 64, 1), before=3, after=70, causal=True, size=128),
    packed=Problem(heads=4, kv_heads=2, size=128, layouts="bs(phd)"),
    many_tiles=Problem(batch=12, heads=12, queries=260, size=128),
)
def test_int8(open_route, problem):
    route = open_route("via_gen-int8")
    kernels = widening(route, problem)
    assert kernels
    for kernel in kernels:
        route.kernel = kernel
        route.check(problem).repeat(times=1)
