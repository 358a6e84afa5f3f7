"""FP8, FP4 and block scales, each against float64 on its own quantised inputs."""

import dataclasses
import math

import pytest

from trt_fmha_plugin import attention
from trt_fmha_plugin.ops.forms import FORMS, FP4
from trt_fmha_plugin.ops.operators import AttentionSpec
from trt_fmha_plugin.runtime import support

from .device import torch, wait
from .harness import needs_hopper
from .problems import Problem, arrange, cases, fit, make_tensors, mixed, ragged

# isort: split
from trt_fmha_plugin.bench import quantised
from trt_fmha_plugin.bench.inputs import add_outliers
from trt_fmha_plugin.bench.reference import LIMITS, attend

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
SCALED_FORMS = [name for name, form in FORMS.items() if form.is_scaled]
CROSS = Problem(queries=140, keys=333, heads=4, kv_heads=2, batch=1, size=128)
UNEVEN = CROSS.but(
    batch=5, queries=70, heads=2, kv_heads=1, keys=384, kv_lengths=(0, 1, 129, 255, 384)
)
PAGED = UNEVEN.but(page_size=16, causal=True)
MLA = PAGED.but(queries=1, heads=16, size=576, v_size=512, latent=True)
LENGTHS, KV_LENGTHS = (5, 0, 129, 64, 1), (70, 9, 0, 300, 1)

FEATURES = {
    "plain": CROSS,
    "causal": CROSS.but(causal=True),
    "top_left": CROSS.but(causal=True, alignment="top_left"),
    "blind_rows": CROSS.but(keys=30, causal=True, sinks=True, output_lse=True),
    "window": CROSS.but(window_left=90, window_right=20),
    "chunks": CROSS.but(chunk_size=150),
    "lengths": UNEVEN,
    "clamped_lengths": UNEVEN.but(kv_lengths=(-1, INT_MIN, INT_MAX, 385, 7), causal=True),
    "key_mask": CROSS.but(batch=2, key_mask="holes"),
    "packed_mask": CROSS.but(mask="tiles", mask_axes="hs"),
    "sparse_mask": CROSS.but(mask="sparse", output_lse=True),
    "bias": CROSS.but(bias="hst"),
    "aligned_bias": CROSS.but(keys=336, bias="st", size=64),
    "key_bias": CROSS.but(bias="t", bias_f32=True),
    "softcap": CROSS.but(softcap=5.0),
    "alibi": CROSS.but(alibi=True),
    "sinks": CROSS.but(sinks=True),
    "lse": CROSS.but(output_lse=True),
    "all_at_once": UNEVEN.but(
        causal=True,
        window_left=200,
        key_mask="holes",
        mask="tiles",
        bias="bst",
        softcap=9.0,
        alibi=True,
        sinks=True,
        output_lse=True,
        device_scales="q k v out",
    ),
    "negative_scale": CROSS.but(scale=-0.1),
    "zero_scale": CROSS.but(scale=0.0, causal=True),
    "peaked": CROSS.but(scale=0.5),
    "no_keys": CROSS.but(keys=0),
    "seven_heads_a_group": CROSS.but(heads=7, kv_heads=1),
    "narrow_v": CROSS.but(size=192, v_size=128),
    "wide_v": CROSS.but(size=64, v_size=256),
    "heads_first": UNEVEN.but(kv_heads=2, layouts="bhsd", out_layout="bhsd"),
    "three_layouts": CROSS.but(batch=2, layouts="sbhd (bh)sd bs(hd)", out_layout="s(bh)d"),
    "packed": Problem(heads=4, kv_heads=2, layouts="bs(phd)", out_layout="bs(hd)"),
    "packed_kv": CROSS.but(batch=2, layouts="bshd bphsd"),
    "many_tiles": Problem(batch=12, heads=12, queries=260, kv_lengths=tuple(range(0, 264, 22))),
    "ragged": ragged(LENGTHS, before=3, after=70, causal=True),
    "ragged_cross": ragged(LENGTHS, KV_LENGTHS, layouts="hsd", after=9, size=128, output_lse=True),
    "pages_of_8": PAGED.but(page_size=8, size=64),
    "pages_of_16": PAGED,
    "pages_of_24": PAGED.but(page_size=24, kv_heads=2, layouts="bhsd"),
    "pages_of_128": PAGED.but(page_size=128, layouts="bshd bphsd", size=256),
    "paged_scores": PAGED.but(bias="bst", softcap=9.0, alibi=True),
    "mixed": mixed((1, 150, 0, 1, 33), (700, 150, 9, 1, 300), 16, after=5, causal=True, size=128),
    "tree": PAGED.but(queries=9, causal=False, tree="b"),
    "v_in_k": PAGED.but(v_size=64, latent=True),
    "mla": MLA,
    "mla_128_heads": MLA.but(heads=128, page_size=64, output_lse=True),
    "mla_speculative": MLA.but(heads=40, queries=3, page_size=0, device_scales="k v"),
    "mla_fp8_out": MLA.but(out_type="e4m3"),
    "mla_fp4_out": MLA.but(heads=64, out_type="e2m1"),
    "scale_inputs": CROSS.but(device_scales="q k v out"),
    "scale_inputs_and_attributes": CROSS.but(device_scales="q k v out both", softcap=5.0),
    "two_scale_inputs": CROSS.but(device_scales="k out", output_lse=True, sinks=True),
    "other_two_scale_inputs": CROSS.but(device_scales="q v", alibi=True),
    "tiny_scales": CROSS.but(scales=(1e-12, 1e-9, 1e-15), out_scale=1e15),
    "large_scales": CROSS.but(scales=(3e4, 1e12, 1e20), out_type="bfloat16", device_scales="k v"),
    "fp16_out": CROSS.but(out_type="float16"),
    "bf16_out": CROSS.but(out_type="bfloat16"),
    "fp8_out": UNEVEN.but(out_type="e4m3", output_lse=True),
    "fp8_out_saturated": CROSS.but(out_type="e4m3", out_scale=2000.0, size=80),
    "fp8_out_subnormal": CROSS.but(out_type="e4m3", out_scale=0.03, out_layout="bhsd"),
    "fp8_out_ragged": ragged(LENGTHS, before=3, after=70, out_type="e4m3"),
    "fp4_out": UNEVEN.but(out_type="e2m1", output_lse=True),
    "fp4_out_saturated": CROSS.but(out_type="e2m1", out_scale=9000.0, size=96),
    "fp4_out_subnormal": CROSS.but(out_type="e2m1", out_scale=0.03, out_layout="bhsd", size=32),
    "fp4_out_wide": CROSS.but(out_type="e2m1", size=256, out_layout="bs(hd)"),
    "fp4_out_ragged": ragged(LENGTHS, before=3, after=70, out_type="e2m1"),
}


@pytest.fixture(params=["via_gen-int8_e4m3", "via_gen-bf16_fly", "via_gen-f16_fly"])
def block_route(request, open_route):
    return open_route(request.param)


def check(route, problem, edit=None):
    """The decode family also gets few queries, for which it has other kernels."""
    problems = [problem]
    if route.family == "decode" and problem.queries > 16 and not problem.q_offsets:
        problems.insert(0, problem.but(queries=3, keys=problem.sizes["t"], layouts=_apart(problem)))
    for own in problems:
        run = route.check(own, route.tensors(own, edit))
    return run


def _apart(problem):
    """The layouts, with Q in a tensor of its own."""
    whole = "p" in problem.layouts and " " not in problem.layouts
    return "bshd " * whole + problem.layouts


@needs_hopper
@pytest.mark.parametrize("name", SCALED_FORMS)
def test_some_kernel_takes_every_feature(name):
    """The other tests pass over what their route declines."""
    form, missing = FORMS[name], []
    for feature, problem in FEATURES.items():
        if problem := fit(problem, form):
            spec, inputs = arrange(problem, make_tensors(problem, form), form)
            shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
            missing += [feature] * (not support.plans(spec, shapes=shapes, **form.types))
    assert not missing, f"no kernel takes {', '.join(missing)}"


@cases(**FEATURES)
def test_feature(quantised_route, problem):
    check(quantised_route, problem).repeat(times=1)


@pytest.mark.parametrize("size", [16, 48, 64, 80, 112, 144, 192, 240, 256])
def test_head_size(quantised_route, size):
    if size % quantised_route.form.size_step:
        pytest.skip("the form has no such size")
    check(quantised_route, Problem(batch=1, queries=131, keys=203, size=size))


@pytest.mark.parametrize("length", [1, 17, 63, 64, 65, 129, 257, 700])
def test_length(quantised_route, length):
    check(quantised_route, Problem(batch=1, queries=length, size=64 if length % 3 else 128))


@pytest.mark.parametrize("shift", range(10))
def test_block_sizes(block_route, shift):
    """Each size once for each tensor, beside other sizes of the other two."""
    limits = (8, 8, 10) if block_route.form.on_the_fly else (10, 10, 10)
    blocks = [2 ** ((shift + 3 * part) % limit) for part, limit in enumerate(limits)]
    problem = CROSS.but(queries=300, keys=600, size=(128, 80, 256)[shift % 3], blocks=tuple(blocks))
    block_route.check(problem.but(batch=2, heads=2, kv_heads=1, kv_lengths=(600, 259)))


@pytest.mark.parametrize("lse", [False, True], ids=["centred", "lse"])
def test_blocks_of_zeros(quantised_route, lse):
    """Their scales are zero. On the fly, K's stay zero only where its mean is left in."""

    def edit(q, k, v):
        q[:, :2], q[:, 64:128], k[:, :128], k[..., 16:32], v[:, 128:256], v[..., :16] = [0] * 6
        q[:, :, 1], k[:, :, 2], v[:, :, 3] = 0, 0, 0

    check(quantised_route, CROSS.but(kv_heads=4, output_lse=lse), edit)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("gain", [2**-7, 150], ids=["subnormal", "saturated"])
def test_ends_of_the_stored_range(quantised_route, size, gain):
    if quantised_route.form.has_blocks:
        gain = gain**4  # their scales are FP32

    def edit(*parts):
        for part in parts:
            part *= gain

    check(quantised_route, CROSS.but(size=size, scale=size**-0.5 / gain**2), edit)


def test_every_stored_value_of_v(quantised_route):
    """Each head has one key, and values of one size, so that no error hides behind a larger one."""
    problem = Problem(batch=1, queries=2, keys=1, heads=126, out_scale=1.0)
    tensors = quantised_route.tensors(problem)
    codes = torch.arange(1, 127, dtype=torch.uint8).view(1, 1, -1, 1)
    if quantised_route.form.kv == FP4:
        tensors["v_block_scales"].view(torch.uint8)[:] = codes
    else:
        signs = 128 * (tensors["v"].float() < 0).to(torch.uint8)
        tensors["v"].copy_((codes + signs).view(quantised.E4M3))
    quantised_route.check(problem, tensors)


@pytest.mark.parametrize("slope", [0.002, 0.02, -0.02])
@pytest.mark.parametrize("size", [64, 128])
def test_maximum_moves_with_every_key(quantised_route, slope, size):
    def edit(q, k, _):
        q[..., 0], k[..., 0] = 8, slope * torch.arange(1100).view(1, -1, 1)

    check(quantised_route, Problem(queries=130, keys=1100, batch=1, size=size), edit)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("lead", [4, 6, 10, 100])
def test_one_key_far_ahead(quantised_route, size, lead):
    """FP8 weights must neither saturate at that key nor lose the many small ones beside it."""

    def edit(q, k, _):
        q[..., 0], k[..., 0] = 0, 0
        q[:, 2::7, :, 0] = 8
        for head, key in enumerate([0, 35, 127, 128, 203, 256, 385, 399]):
            k[:, key, head, 0] = lead

    problem = Problem(queries=100, keys=400, batch=1, heads=8, size=size, scale=0.125)
    check(quantised_route, problem, edit)


@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -math.inf])
def test_row_that_the_bias_hides(quantised_route, fill):
    problem = Problem(queries=8, keys=300, bias="st", bias_f32=True)
    tensors = quantised_route.tensors(problem)
    tensors["bias"][:, :, 3] = tensors["bias"][:, :, 4, :-1] = tensors["bias"][:, :, 5, 1:] = fill
    quantised_route.check(problem, tensors)


@pytest.mark.parametrize("sink", [-math.inf, 12.0, 200.0])
def test_extreme_sink(quantised_route, sink):
    """The sink is no weight of a product, so it must not push the keys' weights out of FP8."""
    problem = Problem(keys=100, causal=True, output_lse=True, out_type="bfloat16")
    tensors = quantised_route.tensors(problem) | {"sinks": torch.tensor([sink, 0])}
    quantised_route.check(problem, tensors)


@pytest.mark.parametrize("queries", [1, 70])
def test_graph_replays_with_new_data_and_scales(quantised_route, queries):
    problem = UNEVEN.but(queries=queries, device_scales="q k v out")

    def changed(seed):
        lengths = problem.kv_lengths[seed:] + problem.kv_lengths[:seed]
        scales = {"scales": (0.2 * seed, 0.9, 3.0 / seed), "out_scale": 0.7 * seed}
        return problem.but(seed=seed, kv_lengths=lengths, **scales)

    quantised_route.check(problem).check_replays(map(changed, (1, 2)))


@pytest.mark.sanitizer
@cases(few=PAGED.but(queries=1), many=PAGED, contiguous=UNEVEN, mixed=FEATURES["mixed"], mla=MLA)
def test_garbage_stays_inside_the_tensors(quantised_route, problem):
    quantised_route.check(problem).survive_garbage()


def _on_gpu(form, q, k, v, **options):
    """The spec and the inputs for these values in a form."""
    heads, size = q.shape[2:]
    sizes = {"num_heads": heads, "num_kv_heads": k.shape[2], "head_size": size, "v_head_size": size}
    spec = form.select(AttentionSpec(**sizes, scale=size**-0.5, **options))
    tensors = quantised.quantise(form, spec, {"q": q, "k": k, "v": v})
    return dataclasses.replace(spec, inputs=tuple(tensors)), tensors


def _attend(route, spec, tensors):
    route.plan_or_skip(spec, tensors)
    with route.environment():
        out = attention(**tensors, quantize=route.form.on_the_fly, out_type=spec.out_type)
    wait()
    return out.double()


def _relative(out, wanted):
    return float((out - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("split", [None, "1,1", "31,1"])
def test_error_does_not_grow_with_length(quantised_route, size, split):
    """The tensor cores sum FP8 products in a short accumulator, which a long sum outgrows.

    Q is zero, so the weights are equal, their rounding cancels, and the result is the mean of V. It
    must be as good as in BF16, and no worse over 131,072 keys than over 8,192.
    """
    route = quantised_route
    if split and route.family != "decode":
        pytest.skip("only the decode family splits the keys")
    route.split, generator = split, torch.Generator("cuda").manual_seed(0)
    for queries in (128, 4) if route.family == "decode" else (128,):
        errors = []
        for keys in (8192, 131072):
            v = 0.5 + torch.rand(1, keys, 1, size, device="cuda", generator=generator)
            q = v.new_zeros(1, queries, 1, size)
            spec, tensors = _on_gpu(route.form, q, v - 1, v, out_type="float16")
            mean = quantised.dequantise(spec, tensors)["v"].double().mean(1, keepdim=True)
            errors.append(_relative(_attend(route, spec, tensors), mean.expand_as(q)))
        short, long = errors
        limit = min(LIMITS[torch.bfloat16], 1.5 * short + LIMITS[torch.float16])
        assert long <= limit, f"{queries} queries: {short:.2e} at 8,192 keys, {long:.2e} at 131,072"


def test_on_the_fly_is_more_accurate_than_fp8_on_outliers(open_route):
    """Ideal kernels are off by about 0.05 and 0.3."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 1024, 2, 128, device="cuda").bfloat16()
    add_outliers(q)
    add_outliers(k)
    wanted = attend(*_on_gpu(FORMS["bf16"], q, k, v)).out
    on_the_fly, fp8 = (
        _relative(_attend(route, *_on_gpu(route.form, q, k, v)), wanted)
        for route in map(open_route, ("via_gen-bf16_fly", "via_gen-e4m3"))
    )
    assert on_the_fly < fp8 / 3
