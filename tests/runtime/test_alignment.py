"""Torch views that start off a 16-byte boundary are copied. The fake driver runs no kernel."""

import ctypes
from unittest import mock

import pytest

import trt_fmha_plugin
from trt_fmha_plugin import InputError
from trt_fmha_plugin.runtime import host, support

torch = pytest.importorskip("torch")

from ..torch.fake_kernels import cpu_tensors_on_the_gpu  # noqa: E402

SHAPE = (2, 24, 4, 64)


def random(*shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def shifted(tensor):
    """Contiguous, so that `contiguous()` makes no copy, but one element past a boundary."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def inputs_of_latent_attention():
    cache, seen = random(40, 576), []
    k, v = (x[None, :, None] for x in (cache, cache[:, :512]))
    with (
        cpu_tensors_on_the_gpu(),
        mock.patch.object(host.Context, "enqueue", lambda _, shapes, *__: seen.extend(shapes)),
    ):
        trt_fmha_plugin.attention(random(1, 1, 16, 576), k, v)
    return [shape[-1] for shape in seen]


def test_v_is_found_inside_k_whatever_the_strides_of_single_entries(on_fake_gpu):
    assert on_fake_gpu(inputs_of_latent_attention) == [576, 576]


def arguments_of(function):
    if function == "attention":
        return {"q": random(*SHAPE), "k": random(*SHAPE) + 1, "v": random(*SHAPE) + 2}
    if function == "batched_gemm":
        fp8 = torch.float8_e4m3fn
        return {"a": random(2, 16, 64, dtype=fp8), "b": random(2, 32, 64, dtype=fp8)}
    caches = {"k_cache": random(2, 32, 4, 64), "v_cache": random(2, 32, 4, 64)}
    lengths = torch.tensor([24, 30], dtype=torch.int32)
    return caches | {"k": random(*SHAPE), "v": random(*SHAPE) + 1, "kv_lengths": lengths}


def reaches_the_plugin_whole(as_op, function, name):
    """Whether the plugin accepts the launch, and finds the view's bytes at one of its inputs."""
    from trt_fmha_plugin import torch as ops

    arguments = arguments_of(function)
    wanted = arguments[name].view(torch.uint8).numpy().tobytes()
    arguments[name] = shifted(arguments[name])
    found, enqueue = [], host.Context.enqueue

    def watched(context, shapes, inputs, *others):
        enqueue(context, shapes, inputs, *others)
        for shape, address in zip(shapes, inputs, strict=True):
            if tuple(shape) == arguments[name].shape:
                found.append(ctypes.string_at(address, len(wanted)))

    with cpu_tensors_on_the_gpu(), mock.patch.object(host.Context, "enqueue", watched):
        getattr(ops if as_op else trt_fmha_plugin, function)(**arguments)
    return wanted in found


@pytest.mark.parametrize("as_op", [False, True])
@pytest.mark.parametrize(
    ("function", "names"), [("attention", "qkv"), ("kv_append", "kv"), ("batched_gemm", "ab")]
)
def test_a_view_off_alignment_is_copied(on_fake_gpu, as_op, function, names):
    if not any(variant.family == "gemm" for variant in support.variants()):
        pytest.skip("the library was built without SM 90")
    for name in names:
        assert on_fake_gpu(reaches_the_plugin_whole, as_op, function, name)


@pytest.mark.parametrize("as_op", [False, True])
def test_a_cache_off_alignment_is_refused_as_a_copy_would_lose_the_tokens(on_fake_gpu, as_op):
    with pytest.raises(InputError, match="16 bytes"):
        on_fake_gpu(reaches_the_plugin_whole, as_op, "kv_append", "k_cache")
