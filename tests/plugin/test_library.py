"""The built files, how they are found, and the questions that they answer."""

import ctypes
import shutil
import subprocess
import sys

import pytest

from trt_fmha_plugin.errors import InputError, UnavailableError
from trt_fmha_plugin.runtime import _abi, cuda, library, support

from .nodes import inputs_of, spec_of

needs_binutils = pytest.mark.skipif(
    not (shutil.which("nm") and shutil.which("readelf")), reason="needs binutils"
)


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def exports_of(name):
    return set(
        output_of("nm", "-D", "--defined-only", "-P", library.find_library(name)).split()[::4]
    )


@needs_binutils
def test_only_entry_points_are_exported():
    queries = {"trtFmhaVariants", "trtFmhaCheck", "trtFmhaPlans", "trtFmhaGemmPlans"}
    queries |= {"trtFmhaCheckTypes", "trtFmhaPlansOfTypes"}
    assert exports_of(library.PLUGIN_LIBRARY) == {"getCreators", "setLoggerFinder", *queries}
    assert exports_of(library.COMPANION_LIBRARY) == set()
    host = exports_of(library.HOST_LIBRARY)
    assert {name for name in host if not name.startswith("trtHost")} == {"getInferLibVersion"}


def test_the_queries_for_one_type_keep_their_arguments():
    spec = spec_of()
    half, single = (ctypes.c_int32(_abi.data_type(name)) for name in ("float16", "float32"))
    assert support._ask("trtFmhaCheck", support._fields(spec), half, single) is None
    with pytest.raises(InputError, match="'q' is FP32"):
        support._ask("trtFmhaCheck", support._fields(spec), single, single)
    shapes = {name: desc.shape for name, desc in inputs_of(spec).items()}
    dims = _abi.dims_array(list(shapes.values()))
    rows = support._ask("trtFmhaPlans", support._fields(spec), half, dims, 90, single)
    plans = support.plans(spec, "float16", shapes, 90)
    assert [row["variant"]["name"] for row in rows] == [plan.variant.name for plan in plans]


@needs_binutils
@pytest.mark.parametrize(
    "name", [library.PLUGIN_LIBRARY, library.COMPANION_LIBRARY, library.HOST_LIBRARY]
)
def test_nothing_of_nvidia_is_linked(name):
    needed = [
        line
        for line in output_of("readelf", "-d", library.find_library(name)).splitlines()
        if "NEEDED" in line
    ]
    assert needed
    assert not [
        line for line in needed if any(word in line for word in ("cuda", "nvinfer", "fmha"))
    ]


def test_a_chosen_folder_is_the_only_one_searched(tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_FMHA_LIBRARY_DIR", str(tmp_path))
    with pytest.raises(UnavailableError, match="unset TRT_FMHA_LIBRARY_DIR"):
        library.library_path()
    (tmp_path / library.PLUGIN_LIBRARY).write_text("not a library")
    assert library.library_path() == tmp_path.resolve() / library.PLUGIN_LIBRARY
    with pytest.raises(UnavailableError, match="cannot load"):
        library.load_library(library.PLUGIN_LIBRARY)


def test_register_says_how_to_get_tensorrt(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(UnavailableError, match="pip install tensorrt"):
        library.register()


def test_plans_are_embedded_variants_and_cheapest_first():
    variants, spec = support.variants(), spec_of()
    fitting = [v for v in variants if v.dtype == "float16" and v.head_size >= 64]
    if not fitting:
        pytest.skip("the library was built without FP16 attention kernels")
    shapes = {name: tensor.shape for name, tensor in inputs_of(spec).items()}
    plans = support.plans(spec, "float16", shapes, sm=fitting[0].sm)
    assert plans
    assert all(plan.variant in fitting and plan.blocks > 0 for plan in plans)
    assert plans == sorted(plans, key=lambda plan: plan.microseconds)


def test_plans_check_their_arguments():
    spec = spec_of()
    shapes = {name: tensor.shape for name, tensor in inputs_of(spec).items()}
    with pytest.raises(InputError, match="no shape is given for k, v"):
        support.plans(spec, "float16", {"q": shapes["q"]}, sm=90)
    with pytest.raises(InputError, match="input 'v' has the shape"):
        support.plans(spec, "float16", shapes | {"v": shapes["k"]}, sm=90)
    with pytest.raises(InputError, match="negative size"):
        support.plans(spec, "float16", shapes | {"q": (-1, 1, 4, 64)}, sm=90)
    with pytest.raises(InputError, match="70"):
        support.plans(spec, "float16", shapes, sm=70)
    assert "no type 'float128'" in support.refusal(spec, "float128")


@pytest.mark.skipif(cuda.gpu_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_the_error_says_so():
    with pytest.raises(UnavailableError, match="needs an NVIDIA GPU"):
        cuda.DeviceArray([1], "float32")
