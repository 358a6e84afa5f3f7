"""What the decode family does in its own way for the quantised forms."""

import pytest

from .device import torch
from .harness import device_sm
from .problems import Problem, cases

# isort: split
from trt_fmha_plugin.bench.reference import LIMITS

STEP = Problem(batch=2, queries=1, keys=1040, heads=8, kv_heads=2, size=128, page_size=16)
MLA = STEP.but(heads=64, kv_heads=1, size=576, v_size=512, latent=True)
FP8_KERNELS = {
    "fmha_decode_e4m3_d128_64x64_w12s8o1_scored": STEP.but(heads=64),
    "fmha_decode_e4m3_d576v512_64x64_w12s6o3": MLA,
}


@pytest.fixture(params=["via_decode", "via_sm80"])
def path(request):
    return request.param


@pytest.fixture(params=["e4m3", "e2m1"])
def bf16_route(request, path, open_route):
    return open_route(f"{path}-bf16_{request.param}")


@pytest.fixture(params=list(FP8_KERNELS))
def fp8_kernel(request):
    if device_sm() != 90:
        pytest.skip("FP8 products need a Hopper GPU")
    return request.param


@pytest.mark.parametrize("types", ["bf16_e4m3", "bf16_e2m1", "e4m3"])
@cases(gqa=STEP.but(queries=4, causal=True, bias="hst"), mla=MLA.but(heads=8, softcap=9.0))
def test_one_kernel_takes_every_type_of_query(open_route, path, types, problem):
    open_route(f"{path}-{types}").check(problem.but(device_scales="q k v out", output_lse=True))


@pytest.mark.parametrize("exponent", [-100, 20, 100])
@cases(gqa=STEP, mla=MLA)
def test_bf16_queries_outside_fp16(bf16_route, problem, exponent):
    """Beside them are rows of zeros, and rows 2^20 times smaller."""

    def edit(q, *_):
        q *= 2.0**exponent
        q[:, :, 1], q[:, :, 2] = 0, q[:, :, 2] * 2.0**-20

    problem = problem.but(scale=problem.size**-0.5 * 2.0**-exponent)
    bf16_route.check(problem, bf16_route.tensors(problem, edit))


def test_large_query_value_spares_its_row(bf16_route):
    """It meets zeros in K, so the result depends on values a billion times smaller."""

    def edit(q, k, _):
        q[..., 3], k[..., 3] = 1e9, 0

    bf16_route.check(STEP, bf16_route.tensors(STEP, edit))


def _behind_one_key(lead):
    """The first key scores this much more than the others, and has no value."""

    def edit(q, k, v):
        k[..., -1], v[:, 0] = 0, 0
        q[..., -1], k[:, 0, :, -1] = 32, lead * q.shape[-1] ** 0.5 / 32

    return edit


def test_weights_of_bf16_queries_reach_below_fp16(bf16_route):
    bf16_route.check(STEP, bf16_route.tensors(STEP, _behind_one_key(16)))


@pytest.mark.parametrize("split", ["1,1", "16,1"])
def test_fp8_keeps_many_keys_behind_a_large_one(open_route, fp8_kernel, split):
    """Relative to that key, FP8 would round every other weight to zero."""
    route = open_route("via_decode-e4m3", fp8_kernel, split)
    problem = FP8_KERNELS[fp8_kernel].but(batch=1, keys=8192, output_lse=True)
    tensors = route.tensors(problem, _behind_one_key(16))
    # Those of its own step are lost, as in any FP8 product.
    shown = torch.ones(1, 8192, dtype=torch.int32)
    shown[:, 1:64] = 0
    route.check(problem.but(key_mask="holes"), tensors | {"key_mask": shown})


def test_fp8_result_does_not_change_with_the_split(open_route, fp8_kernel):
    """The weights round alike, so the results agree as closely as 16-bit ones do."""
    problem = FP8_KERNELS[fp8_kernel].but(keys=4096, out_type="float16")
    whole, *others = (
        open_route("via_decode-e4m3", fp8_kernel, split).check(problem).out.double()
        for split in ("1,1", "31,1", "2,8", "5,3")
    )
    for out in others:
        assert ((out - whole).norm(dim=-1) <= LIMITS[torch.float16] * whole.norm(dim=-1)).all()
