"""A call that resembles an earlier one must not take over more of it than they share."""

import importlib
from unittest import mock

import pytest

import trt_fmha_plugin
from trt_fmha_plugin.runtime import _decisions

torch = pytest.importorskip("torch")
fmha = importlib.import_module("trt_fmha_plugin.torch")
fake = importlib.import_module("tests.torch.fake_kernels")
SHAPE = (2, 5, 2, 16)


def random(*shape):
    return torch.randn(shape or SHAPE).half()


def parts(**others):
    return {"q": random(), "k": random(), "v": random(), **others}


def strides():
    heads_first, sliced = random(2, 2, 5, 16).transpose(1, 2), random(2, 5, 2, 32)[..., :16]
    unaligned = random(321)[1:].view(SHAPE)
    return [parts(), *(parts(k=k) for k in (heads_first, sliced, unaligned))]


def one_projection():
    (q, k, v), (_, other, _) = (random(2, 5, 3, 2, 16).unbind(2) for _ in range(2))
    return [dict(zip("qkv", x, strict=True)) for x in ((q, k, v), (q, v, k), (q, other, v))]


def v_inside_k():
    k, other = random(), random()
    return [parts(k=k, v=v) for v in (k[..., :8], k[..., 8:], other[..., :8])]


def numbers():
    return [parts(scale=0.5), parts(scale=1), parts(scale=torch.tensor(2.0)), parts(window_left=1)]


def masks():
    flags = torch.rand(2, 2, 5, 5) < 0.6
    given = [("mask", flags), ("mask", flags.int()), ("bias", random(2, 2, 5, 5))]
    given += [("bias", random(2, 2, 5, 5).mT), ("bias", random(1, 2, 1, 5).expand(2, 2, 5, 5))]
    given += [("key_mask", flags[0, :, 0]), ("key_mask", flags[0, :, 0].int())]
    return [parts(**{name: x}) for name, x in given]


def check_calls(make):
    """Each call is made again on other tensors. Returns how many were decided anew then."""
    torch.manual_seed(0)
    _decisions._decisions.clear()
    for calls in (make(), make()):
        with mock.patch.object(_decisions, "remember", wraps=_decisions.remember) as remember:
            for call in calls:
                with fake.computing_launches():
                    out = trt_fmha_plugin.attention(**call)
                torch.testing.assert_close(out, fmha.attention(**call))
    return remember.call_count


@pytest.mark.parametrize(
    ("make", "decided"),
    [(strides, 2), (one_projection, 2), (v_inside_k, 2), (numbers, 1), (masks, 4)],
)
def test_similar_calls_give_their_own_results(on_fake_gpu, make, decided):
    assert on_fake_gpu(check_calls, make) == decided


def test_an_attribute_that_is_a_tensor_is_read_at_each_call():
    given, scale = parts(), torch.tensor(0.0)
    for value in (0.5, 2.0):
        out = fmha.attention(**given, scale=scale.fill_(value))
        assert torch.equal(out, fmha.attention(**given, scale=value))
