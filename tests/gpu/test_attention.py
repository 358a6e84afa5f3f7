"""`attention()` on torch tensors, with the dispatcher's own choice of kernel."""

import pytest

from trt_fmha_plugin import InputError, attention, batched_gemm, kv_append
from trt_fmha_plugin.ops.forms import FORMS
from trt_fmha_plugin.ops.operators import FP8, SCALES
from trt_fmha_plugin.runtime.cuda import DeviceArray

from .device import torch, wait
from .harness import capture, needs_hopper
from .problems import Problem, arrange, cases, expect, make_tensors, ragged

# isort: split
from trt_fmha_plugin import torch as ops

SPEC_OPTIONS = ("causal", "alignment", "window_left", "window_right", "chunk_size", "softcap")


def on_gpu(problem, dtype="float16"):
    return {name: tensor.cuda() for name, tensor in make_tensors(problem, dtype).items()}


def shifted(tensor):
    """Contiguous, but one element off alignment."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def assert_right(out, problem, dtype="float16"):
    wait()
    tensors = make_tensors(problem, dtype)
    expected = expect(problem, arrange(problem, tensors)[0], tensors)
    assert (out.dtype, out.shape) == (tensors["q"].dtype, expected.out.shape)
    worst = float(expected.errors(out).max())
    assert worst <= 1, f"{problem}: {worst:.3g}x the error limit"
    return expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@cases(
    plain=Problem(),
    grouped=Problem(heads=6, kv_heads=2, keys=290, size=192, v_size=128, causal=True),
    window=Problem(keys=200, window_left=30, window_right=5, chunk_size=90, alignment="top_left"),
    masks=Problem(keys=300, kv_lengths=(300, 140), key_mask="holes", mask="tiles"),
    scores=Problem(bias="hst", softcap=6.0, alibi=True, sinks=True, scale=0.2),
)
def test_attention(problem, dtype):
    options = {name: getattr(problem, name) for name in ("scale", *SPEC_OPTIONS)}
    assert_right(attention(**on_gpu(problem, dtype), **options), problem, dtype)


def test_bias_at_an_odd_address():
    """Its strides would suit TMA."""
    problem = Problem(batch=8, heads=8, queries=512, bias="hst")
    tensors = on_gpu(problem)
    assert_right(attention(**tensors), problem)
    tensors["bias"] = shifted(tensors["bias"])
    assert_right(attention(**tensors), problem)


def test_attention_int8():
    problem = Problem()
    spec, _ = arrange(problem, make_tensors(problem, "int8"))
    out = attention(**on_gpu(problem, "int8"), scale=spec.scale, out_scale=spec.out_scale)
    assert_right(out, problem, "int8")


def quantised_call(problem, name):
    """The arguments of `attention` for a form, and the reference."""
    form = FORMS[name]
    tensors = make_tensors(problem, form)
    spec, _ = arrange(problem, tensors, form)
    options = {name: getattr(spec, name) for name in ("scale", "out_type", *SCALES)}
    options |= {name: tensor.cuda() for name, tensor in tensors.items()}
    return options | {"quantize": form.on_the_fly}, expect(problem, spec, tensors)


@needs_hopper
@pytest.mark.parametrize("out_type", ["", "e2m1"])
@pytest.mark.parametrize("name", ["e4m3", "e4m3-cache", "e2m1-cache", "blocks", "on-the-fly"])
def test_attention_quantised(name, out_type):
    """K, V and their scales are heads-first views, but for V's scales, which must be copied."""
    options, expected = quantised_call(Problem(out_type=out_type, device_scales="k out"), name)
    for part in ("k", "v", "k_block_scales"):
        if part in options and options[part].ndim == 4:
            [options[part]] = VIEWS["heads_first"]([options[part]])
    options["k_scale"] = options["k_scale"][0].double()
    results = attention(**options)
    wait()
    assert expected.errors(*(results if out_type else [results])).max() <= 1


@needs_hopper
def test_attention_with_v_inside_an_unsigned_fp4_cache():
    problem = Problem(queries=1, keys=200, heads=16, kv_heads=1, size=576, v_size=512, latent=True)
    options, expected = quantised_call(problem, "e2m1-cache")
    k, scales = options["k"].view(torch.uint8), options["k_block_scales"]
    out = attention(**options | {"k": k, "v": k[..., :256], "v_block_scales": scales[..., :32]})
    wait()
    assert expected.errors(out).max() <= 1


@needs_hopper
def test_attention_in_fp8_through_dlpack():
    options, expected = quantised_call(Problem(out_type="e4m3"), "e4m3")
    for name in "qkv":
        array = options[name].view(torch.uint8).cpu().numpy().view(FP8)
        options[name] = DeviceArray.from_numpy(array)
    out = torch.from_dlpack(attention(**options | {"out_type": ""}))
    assert out.dtype == torch.float8_e4m3fn
    assert expected.errors(out).max() <= 1


def test_attention_lse():
    out, lse = attention(**on_gpu(Problem()), output_lse=True)
    wanted = assert_right(out, Problem()).lse.transpose(1, 2)
    torch.testing.assert_close(lse.to(wanted), wanted, atol=5.6e-4, rtol=0)


def test_attention_ragged():
    problem = ragged((5, 0, 129, 64), after=3)
    tensors = on_gpu(problem)
    out = attention(*(tensors[name][0] for name in "qkv"), q_offsets=tensors["q_offsets"])
    assert_right(out[None], problem)


VIEWS = {
    "heads_first": lambda parts: [t.transpose(1, 2).contiguous().transpose(1, 2) for t in parts],
    "packed": lambda parts: torch.stack(parts, 2).unbind(2),
    "interleaved": lambda parts: torch.stack(parts, 3).unbind(3),
    "strided": lambda parts: [t.repeat_interleave(2, -1)[..., ::2] for t in parts],
    "unaligned": lambda parts: [torch.cat([t[..., :1], t], -1)[..., 1:] for t in parts],
    "shifted": lambda parts: list(map(shifted, parts)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_attention_on_views(view):
    assert_right(attention(*VIEWS[view](list(on_gpu(Problem()).values()))), Problem())


@pytest.mark.parametrize("function", [attention, ops.attention])
@pytest.mark.parametrize("name", "qkv")
def test_attention_with_one_tensor_off_alignment(function, name):
    tensors = on_gpu(Problem())
    assert_right(function(**tensors | {name: shifted(tensors[name])}), Problem())


@pytest.mark.parametrize("function", [kv_append, ops.kv_append])
def test_new_tokens_off_alignment(function):
    k, v = torch.randn(2, 2, 5, 4, 64, device="cuda").half()
    caches = torch.zeros(2, 2, 8, 4, 64, device="cuda").half()
    function(*caches, shifted(k), shifted(v), torch.tensor([5, 5], device="cuda"))
    wait()
    assert torch.equal(caches[:, :, :5], torch.stack([k, v]))


@needs_hopper
@pytest.mark.parametrize("function", [batched_gemm, ops.batched_gemm])
def test_gemm_operands_off_alignment(function):
    a, b = torch.randn(2, 3, 32, 64, device="cuda").to(torch.float8_e4m3fn)
    products = function(a, b), function(shifted(a), shifted(b))
    wait()
    assert products[0].any()
    assert torch.equal(*products)


def test_attention_with_a_boolean_mask():
    problem = Problem(mask="holes", mask_axes="s")
    tensors = on_gpu(problem)
    assert_right(attention(**tensors | {"mask": tensors["mask"][0, 0] != 0}), problem)


def test_attention_in_a_graph():
    problem = Problem(mask="tiles")
    tensors = on_gpu(problem)
    attention(**tensors)
    wait()
    graph, out = capture(lambda: attention(**tensors))
    for name, tensor in on_gpu(problem.but(seed=1)).items():
        tensors[name].copy_(tensor)
    graph.replay()
    assert_right(out, problem.but(seed=1))


def test_attention_names_what_it_refuses():
    with pytest.raises(InputError, match="float32"):
        attention(**on_gpu(Problem(), "float32"))
    with pytest.raises(InputError, match="multiples of 8"):
        attention(**on_gpu(Problem(size=100)))
