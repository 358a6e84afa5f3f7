"""The reference against PyTorch, and the error measure against ideal and faulty kernels."""

import ml_dtypes
import pytest

from trt_fmha_plugin.ops.forms import FORMS
from trt_fmha_plugin.ops.operators import AttentionSpec

torch = pytest.importorskip("torch")
reference = pytest.importorskip("trt_fmha_plugin.bench.reference")
quantised = pytest.importorskip("trt_fmha_plugin.bench.quantised")


def problem(dtype, size, keys, **options):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: torch.randn(100, length, 2, size, generator=generator).to(dtype)
        for name, length in {"q": 32, "k": keys, "v": keys}.items()
    }
    sizes = {"num_heads": 2, "num_kv_heads": 2, "head_size": size, "v_head_size": size}
    return AttentionSpec(**sizes, scale=size**-0.5, **options), tensors


def ideal_kernel(spec, tensors):
    q, k, v = (tensors[name].float().transpose(1, 2) for name in "qkv")
    scores = spec.scale * q @ k.mT
    p = (scores - scores.amax(-1, keepdim=True)).exp()
    out = p.to(tensors["q"].dtype).float() @ v / p.sum(-1, keepdim=True)
    return out.transpose(1, 2).to(tensors["q"].dtype)


def test_reference_agrees_with_pytorch():
    spec, tensors = problem(torch.float16, 16, 32, causal=True)
    q, k, v = (tensors[name].double().transpose(1, 2) for name in "qkv")
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    rows = torch.tensor([0, 7, 31])
    got = reference.attend(spec, tensors, rows).out
    torch.testing.assert_close(got, wanted.transpose(1, 2)[:, rows])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("size", "keys"), [(8, 3), (8, 64), (16, 16), (40, 77), (64, 3), (64, 64)])
def test_ideal_kernel_passes_and_one_slightly_wrong_row_fails(dtype, size, keys):
    spec, tensors = problem(dtype, size, keys)
    expected, out = reference.attend(spec, tensors), ideal_kernel(spec, tensors).double()
    assert expected.errors(out).max() < 0.85
    out[3, 5, 1, 0] += 3 * expected.allowance[3, 5, 1, 0]
    assert (expected.errors(out) > 1).nonzero().tolist() == [[3, 5, 1]]


def test_plain_relative_error_would_fail_an_ideal_kernel():
    spec, tensors = problem(torch.float16, 8, 64)
    wanted = reference.attend(spec, tensors).out
    relative = (ideal_kernel(spec, tensors) - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    assert relative.max() > reference.LIMITS[torch.float16]


@pytest.mark.parametrize("value", [1e-7, float("nan")])
def test_row_without_keys_must_be_exactly_zero(value):
    spec, tensors = problem(torch.float16, 8, 3, causal=True)
    expected = reference.attend(spec, tensors)
    out = expected.out.clone()
    assert not out[:, :29].any()
    out[0, 0, 0, 0] = value
    assert (expected.errors(out) > 1).nonzero().tolist() == [[0, 0, 0]]


def ideal_fp8_kernel(spec, tensors):
    """A row's largest weight lies anywhere in FP8's last two octaves, and is rounded too."""
    q, k, v = (x.float().transpose(1, 2) for x in quantised.dequantise(spec, tensors).values())
    scores = spec.scale * q @ k.mT
    top = scores.amax(-1, keepdim=True)
    gain = 448 / 4 ** torch.rand(top.shape, generator=torch.Generator().manual_seed(0))
    p = quantised.to_fp8((scores - top).exp() * gain).float()
    return (p @ v / p.sum(-1, keepdim=True)).transpose(1, 2)


def quantised_problem(name, size, keys, **options):
    spec, tensors = problem(torch.bfloat16, size, keys, **options)
    spec = FORMS[name].select(spec)
    return spec, quantised.quantise(FORMS[name], spec, tensors)


@pytest.mark.parametrize("name", ["e4m3", "on-the-fly"])
@pytest.mark.parametrize(("size", "keys"), [(16, 3), (16, 64), (64, 2), (64, 5), (64, 200)])
def test_ideal_fp8_kernel_passes_and_one_without_a_key_fails(name, size, keys):
    spec, tensors = quantised_problem(name, size, keys)
    expected = reference.attend(spec, tensors)
    errors = expected.errors(ideal_fp8_kernel(spec, tensors).bfloat16())
    assert errors.max() <= 1
    assert errors.square().mean().sqrt() * reference.LIMITS[quantised.E4M3] < reference.FP8_OVERALL
    fewer = tensors | {name: tensors[name][:, 1:] for name in "kv"}
    assert (expected.errors(ideal_fp8_kernel(spec, fewer)) > 1).float().mean() > 0.1


@pytest.mark.parametrize("out_scale", [0.02, 1.0, 5000.0], ids=["subnormal", "usual", "saturated"])
def test_fp8_output_must_be_the_nearest_value(out_scale):
    spec, tensors = quantised_problem("e4m3-cache", 64, 9, out_type="e4m3", out_scale=out_scale)
    expected = reference.attend(spec, tensors)
    out = quantised.to_fp8(expected.out)
    assert expected.errors(out).max() < 1e-3
    out.view(torch.uint8)[3, 5, 1, out[3, 5, 1].float().abs().argmax()] -= 2
    assert (expected.errors(out) > 1).nonzero().tolist() == [[3, 5, 1]]


@pytest.mark.parametrize("out_scale", [0.02, 1.0, 5000.0], ids=["subnormal", "usual", "saturated"])
def test_fp4_output_must_have_the_nearest_values_and_scales(out_scale):
    spec, tensors = quantised_problem("e2m1-cache", 64, 9, out_type="e2m1", out_scale=out_scale)
    expected = reference.attend(spec, tensors)
    packed, scales = quantised.to_fp4(expected.out)
    assert expected.errors(packed, scales).max() < 1e-3
    packed[3, 5, 1] = packed[3, 5, 1].roll(1)
    scales.view(torch.uint8)[4, 0, 0] //= 2
    scales.view(torch.uint8)[5, 0, 0], packed[5, 0, 0] = 0, 0
    assert (expected.errors(packed, scales) > 1).nonzero().tolist() == [
        [3, 5, 1],
        [4, 0, 0],
        [5, 0, 0],
    ]


def test_fp4_rounds_as_ml_dtypes_does():
    """Each block's largest value is 6, so its scale is 1, and the eighths include every tie."""
    values = torch.full((97, 16), 6.0)
    values[:, 0] = torch.arange(-48, 49) / 8
    packed, scales = quantised.to_fp4(values)
    wanted = values.numpy().astype(ml_dtypes.float4_e2m1fn)
    assert quantised.from_fp4(packed, scales).tolist() == wanted.astype("f").tolist()
    assert (packed[:, 0] & 7).tolist() == (wanted.view("u1")[:, 0] & 7).tolist()
