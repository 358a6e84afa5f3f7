"""Which images a build has, which compilers may make them, and which drivers load them. No GPU.

TRT_FMHA_TEST_CUDA names a folder whose subfolders 12 and 13 have the packages that pyproject.toml
lists for each. The test for Arm needs aarch64-linux-gnu-g++.
"""

import importlib
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ELF_AARCH64, ELF_CUDA = 183, 190

# Reports what the test has put into REPORT, and makes empty images.
FAKE_NVCC = """#!/bin/sh
[ "$1" = --version ] && exec echo "Cuda compilation tools, release {release}, V{release}.1"
for output; do :; done
: >"$output"
echo "$REPORT; Used 40 registers"
"""


@pytest.fixture
def cubins(monkeypatch):
    """The module cubins/build.py."""
    monkeypatch.syspath_prepend(ROOT / "cubins")
    return importlib.import_module("build")


def environment(**settings):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TRT_FMHA_")}
    return kept | settings


def embedded(folder):
    """The SM of each image in a build, and whether it is PTX, with the driver that it needs."""
    rows = re.findall(
        r'Family::\w+, (\d+), (true|false), .*, \{(\d+), "(.*)"\}\},',
        (folder / "variants.cpp").read_text(),
    )
    return {(int(sm), ptx == "true"): (int(cuda), name) for sm, ptx, cuda, name in rows}


@pytest.fixture
def build_with(tmp_path):
    """Builds one kernel into tmp_path, with a stand-in for the nvcc of a release."""

    def build(release, **settings):
        nvcc = tmp_path / "nvcc"
        nvcc.write_text(FAKE_NVCC.format(release=release))
        nvcc.chmod(0o755)
        command = [sys.executable, ROOT / "cubins/build.py", "--nvcc", nvcc, "--out", tmp_path]
        env = environment(TRT_FMHA_ONLY="pack_mask", **settings)
        return subprocess.run(
            [*command, "--processor", "x86_64"], env=env, capture_output=True, text=True
        )

    return build


@pytest.mark.parametrize(
    ("release", "hopper", "blackwell", "ptx"),
    [
        ("13.0", 13000, 13000, (13000, "driver 580 (CUDA 13.0)")),
        ("13.9", 13000, 13000, (13090, "a driver for CUDA 13.9")),
        ("12.9", 12000, 12080, (12090, "driver 575 (CUDA 12.9)")),
        ("12.4", 12000, None, (12040, "driver 550 (CUDA 12.4)")),
    ],
)
def test_the_least_driver_follows_from_the_compiler(
    build_with, tmp_path, release, hopper, blackwell, ptx
):
    outcome = build_with(release)
    assert outcome.returncode == 0, outcome.stderr
    images = embedded(tmp_path)
    needs = {sm: cuda for (sm, is_ptx), (cuda, _) in images.items() if not is_ptx}
    assert (needs[90], needs.get(100), needs.get(120)) == (hopper, blackwell, blackwell)
    assert images[75, True] == ptx
    assert ("those GPUs will run PTX" in outcome.stderr) == (blackwell is None)


@pytest.mark.parametrize(
    ("release", "settings", "message"),
    [
        ("11.8", {}, "CUDA 11.8, and the kernels need"),
        ("none", {}, "names no CUDA release"),
        ("12.6", {"TRT_FMHA_ARCHS": "90;120"}, "cannot compile for SM 120: use CUDA 12.8"),
        ("13.0", {"TRT_FMHA_CUDA": "12"}, "TRT_FMHA_CUDA is 12, but the compiler is of CUDA 13.0"),
        ("13.0", {"TRT_FMHA_CUDA": "12.9"}, "set it to 12 or 13"),
        ("13.0", {"TRT_FMHA_ARCHS": "8.6"}, "list SMs from 75 up"),
    ],
)
def test_a_build_that_cannot_be_made_says_why(build_with, tmp_path, release, settings, message):
    outcome = build_with(release, **settings)
    assert outcome.returncode == 1
    assert message in outcome.stderr and "Traceback" not in outcome.stderr
    assert not (tmp_path / "variants.cpp").exists()


@pytest.mark.parametrize(
    ("report", "fault"),
    [("8 bytes spill stores", "spills"), ("Potential Performance Loss", "serialised")],
)
def test_a_slow_kernel_stops_only_the_pinned_compiler(build_with, report, fault):
    pinned, own = (build_with(release, REPORT=report) for release in ("13.0", "12.6"))
    assert (pinned.returncode, own.returncode) == (1, 0)
    assert fault in pinned.stderr and fault in own.stderr


def test_orin_has_the_kernels_of_sm_80_and_only_on_arm(cubins):
    def names(sm, archs="", arm=False):
        jobs = cubins.select_jobs(archs, "", arm)
        return {job.variant.name for job in jobs if job.sm == sm and not job.ptx}

    assert names(87, arm=True) == names(87, "87") == names(80) != set()
    assert names(87) == names(87, "86;89") == names(80, "87") == set()


def machine_of(elf):
    return struct.unpack_from("<H", elf, 18)[0]


@pytest.mark.parametrize(
    ("program", "driver"),
    [
        ("12/nvidia/cuda_nvcc/bin/ptxas", "driver 525 (CUDA 12.0)"),
        ("13/nvidia/cu13/bin/nvcc", "driver 580 (CUDA 13.0)"),
    ],
)
def test_both_toolkits_compile_every_kernel_source(cubins, tmp_path, program, driver):
    """NVRTC has no standard library, and nvcc 13.0 may neither warn nor spill."""
    folder = os.environ.get("TRT_FMHA_TEST_CUDA") or pytest.skip("TRT_FMHA_TEST_CUDA is unset")
    toolkit = cubins.toolkit_of(f"{folder}/{program}", debug=False)
    assert toolkit.is_pinned == program.endswith("nvcc")
    assert toolkit.least_driver(90, ptx=False).name == driver
    assert toolkit.least_driver(80, ptx=True) == toolkit.least_driver(100, ptx=False)
    compiler = cubins.Compiler(toolkit, tmp_path)
    jobs = [job for job in cubins.select_jobs("90", "") if not job.ptx]
    for job in {job.variant.source: job for job in reversed(jobs)}.values():
        image = compiler.compile(job).path.read_bytes()
        assert machine_of(image) == ELF_CUDA
        assert b"\0" + job.variant.name.encode() + b"\0" in image


def test_the_libraries_cross_compile_for_arm(tmp_path):
    tools = [shutil.which(name) for name in ("cmake", "aarch64-linux-gnu-g++", "nvcc")]
    if not all(tools):
        pytest.skip("needs cmake, aarch64-linux-gnu-g++ and nvcc")
    cmake, compiler, nvcc = tools
    # One unit for each library, unoptimised, is much the quickest.
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_BUILD_TYPE": "None",
        "CMAKE_UNITY_BUILD": "ON",
        "CMAKE_UNITY_BUILD_BATCH_SIZE": "0",
        "Python_EXECUTABLE": sys.executable,
        "TRT_FMHA_NVCC": nvcc,
        "TRT_FMHA_WERROR": "ON",
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    env = environment(TRT_FMHA_ONLY="pack_mask")
    subprocess.run([cmake, "-S", ROOT, "-B", tmp_path, *options], env=env, check=True)
    subprocess.run([cmake, "--build", tmp_path], env=env, check=True)
    assert [machine_of(path.read_bytes()) for path in tmp_path.glob("*.so")] == [ELF_AARCH64] * 3
    assert (87, False) in embedded(tmp_path / "cubins")
