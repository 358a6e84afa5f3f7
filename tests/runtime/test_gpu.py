"""What builds of each CUDA release do on the drivers of each, seen through the fake driver."""

import contextlib
import dataclasses
import importlib.metadata
import subprocess
import sys
from unittest import mock

import pytest

from tests.fake_gpu import driver
from trt_fmha_plugin.cli import doctor
from trt_fmha_plugin.errors import UnavailableError
from trt_fmha_plugin.runtime import cuda, gpu, support

DRIVERS = {12000: "driver 525", 12080: "driver 570", 13000: "driver 580"}


@pytest.fixture(autouse=True)
def _needs_every_image():
    if not {80, 90, 100} <= {variant.sm for variant in support.variants()}:
        pytest.skip("the library was built for some SMs only")


@contextlib.contextmanager
def machine(compiler, version, sm):
    """The library reports the needs that a compiler of this major release gives its images."""

    def as_compiled(variant):
        least = 13000 if compiler == 13 else 12080 if variant.ptx or variant.sm >= 100 else 12000
        return dataclasses.replace(variant, least_cuda=least, least_driver=DRIVERS[least])

    make = support.Variant
    driver().fakeSetCuda(version)
    driver().fakeSetSm(sm)
    try:
        with mock.patch.object(support, "Variant", lambda **row: as_compiled(make(**row))):
            yield
    finally:
        driver().fakeSetCuda(13000)
        driver().fakeSetSm(90)


def refusal_on(*traits):
    cuda.ensure_context()
    with machine(*traits):
        try:
            gpu.require_kernels()
        except UnavailableError as error:
            return str(error)
    return None


@pytest.mark.parametrize(
    "traits", [(12, 12000, 80), (12, 12020, 90), (12, 12080, 100), (12, 13000, 90), (13, 13000, 90)]
)
def test_a_driver_of_the_same_or_a_later_major_release_serves(on_fake_gpu, traits):
    assert on_fake_gpu(refusal_on, *traits) is None


@pytest.mark.parametrize(
    ("traits", "ending"),
    [
        (
            (13, 12080, 90),
            "580 or later: install that, or install this package again with TRT_FMHA_CUDA=12",
        ),
        ((13, 11080, 90), "driver 580 or later: install that"),
        ((12, 11080, 90), "driver 525 or later: install that"),
        ((12, 12040, 100), "(SM 100) need driver 570 or later: install that"),
    ],
)
def test_an_older_driver_is_told_its_remedy(on_fake_gpu, traits, ending):
    assert on_fake_gpu(refusal_on, *traits).endswith(ending)


def gpus_of_doctor(*traits):
    cuda.ensure_context()
    with machine(*traits):
        return doctor._gpus()


def test_doctor_names_the_families_that_the_driver_holds_back(on_fake_gpu):
    assert "decode needs driver 570" in on_fake_gpu(gpus_of_doctor, 12, 12040, 100)
    assert "needs" not in on_fake_gpu(gpus_of_doctor, 12, 12080, 100)


def check_tensorrt(package, version):
    cuda.ensure_context()
    with (
        machine(12, version, 90),
        mock.patch.object(importlib.metadata, "distributions", lambda name: [name == package]),
    ):
        gpu.require_driver_for_tensorrt()


def test_tensorrt_must_suit_the_driver_too(on_fake_gpu):
    on_fake_gpu(check_tensorrt, "tensorrt-cu12-libs", 12040)
    on_fake_gpu(check_tensorrt, "tensorrt-cu13-libs", 13000)
    with pytest.raises(UnavailableError, match="pip install tensorrt-cu12"):
        on_fake_gpu(check_tensorrt, "tensorrt-cu13-libs", 12040)


# cuda-bindings looks up its functions once, so this needs a process of its own.
ON_THE_FIRST_DRIVER = """
import ctypes, numpy
ctypes.CDLL("libcuda.so.1").fakeSetCuda(12000)
from trt_fmha_plugin.runtime import cuda, gpu
with cuda.on_device(0), cuda.new_stream() as stream:
    array = cuda.DeviceArray.from_numpy(numpy.arange(3)).to_numpy()
    time = cuda.milliseconds(stream, cuda.synchronize, 4)
    print(gpu.Gpu.at(0).sm, array, cuda.is_capturing(stream), time)
"""


def test_the_package_calls_nothing_that_the_driver_of_cuda_12_0_lacks(on_fake_gpu):
    command = [sys.executable, "-W", "error", "-c", ON_THE_FIRST_DRIVER]
    assert on_fake_gpu(subprocess.check_output, command) == b"90 [0 1 2] False 0.25\n"
