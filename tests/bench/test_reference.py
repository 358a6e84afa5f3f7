"""The reference against PyTorch, and the error measure against ideal and faulty kernels."""

import pytest

from trt_fmha_plugin.operators import AttentionSpec

torch = pytest.importorskip("torch")
reference = pytest.importorskip("trt_fmha_plugin.bench.reference")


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
