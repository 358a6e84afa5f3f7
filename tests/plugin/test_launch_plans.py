"""Which kernels one enqueue launches, and whether they may start early, on a fake driver."""

import os
from unittest import mock

import pytest

from tests.fake_gpu import driver, take_calls, take_launches
from trt_fmha_plugin.ops.operators import ATTENTION
from trt_fmha_plugin.runtime import cuda
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

from .nodes import spec_of
from .test_driver import STREAM, _needs_gen_kernels, another_machine, enqueue, new_layer  # noqa: F401


def families_of(tokens, sequences, keys, sm):
    shapes = {
        "q": (tokens, 32, 128),
        **dict.fromkeys("kv", (99, 64, 8, 128)),
        "q_offsets": (sequences + 1,),
        "kv_lengths": (sequences,),
        "page_table": (sequences, keys // 64),
    }
    sizes = {"num_heads": 32, "num_kv_heads": 8, "head_size": 128, "v_head_size": 128}
    spec = spec_of(qkv=tuple(shapes), q_layout="shd", out_layout="shd", causal=True, **sizes)
    descs = [TensorDesc("float16" if len(x) > 2 else "int32", x) for x in shapes.values()]
    with another_machine(sm):
        context = Layer(ATTENTION, spec.to_attributes(), descs).create_context()
        take_calls()
        context.enqueue(list(shapes.values()), [0x10000] * len(shapes), [0x20000], STREAM)
        return [launch["kernel"].split("_")[1] for launch in take_launches()]


@pytest.mark.parametrize(
    ("batch", "families"),
    [
        ((2056, 9, 32768, 90), ["gen", "decode"]),
        ((2056, 9, 32768, 80), ["bert", "decode"]),
        ((1064, 65, 8192, 90), ["gen", "decode"]),
        ((2048, 1, 32768, 90), ["gen"]),
        ((2056, 9, 512, 90), ["gen"]),
        ((64, 64, 8192, 90), ["decode"]),
        ((4 * 32, 32, 8192, 90), ["decode"]),
    ],
)
def test_a_batch_that_may_be_mixed_gets_two_kernels(on_fake_gpu, batch, families):
    assert on_fake_gpu(families_of, *batch) == families


def frees_while_capturing():
    array = cuda.DeviceArray([4], "uint8")
    held = driver().fakeAllocations()
    driver().fakeCapture(STREAM)
    try:
        del array
    finally:
        driver().fakeCapture(None)
    return held - driver().fakeAllocations()


def test_collecting_an_array_does_not_spoil_a_capture(on_fake_gpu):
    assert on_fake_gpu(frees_while_capturing) == 1


def starts_early(sm, version, setting):
    cuda.ensure_context()
    with another_machine(sm, version=version), mock.patch.dict(os.environ, TRT_FMHA_PDL=setting):
        take_calls()
        enqueue(new_layer().create_context())
        return bool(take_launches()[0]["attributes"])


@pytest.mark.parametrize(
    ("machine", "early"),
    [((90, 13000, ""), True), ((90, 13000, "0"), False), ((80, 13000, ""), False)],
)
def test_dependent_launch_is_the_default_from_hopper_on(on_fake_gpu, machine, early):
    assert on_fake_gpu(starts_early, *machine) == early
