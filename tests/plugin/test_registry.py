"""The plugin registries of real TensorRT runtimes, which need no GPU.

TRT_FMHA_TEST_RUNTIMES lists folders, separated by colons, each filled by
``pip install --target FOLDER tensorrt-lean-cu13-libs==V tensorrt-lean-cu13-bindings==V``.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from trt_fmha_plugin.runtime.library import companion_path

from .conftest import SOURCES

RUNTIMES = [Path(f) for f in os.environ.get("TRT_FMHA_TEST_RUNTIMES", "").split(":") if f]


@pytest.fixture(params=RUNTIMES or [None], ids=lambda folder: folder and folder.name)
def runtime(request):
    if request.param is None:
        pytest.skip("TRT_FMHA_TEST_RUNTIMES names no lean TensorRT runtime")
    return request.param


def play(runtime, *scene, **environment):
    result = subprocess.run(
        [sys.executable, "-m", "tests.plugin.in_registry", *scene],
        cwd=SOURCES.parent,
        env=os.environ | {"PYTHONPATH": str(runtime)} | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result


def test_load_twice_unload_and_reload(runtime):
    assert "[trt-fmha]" not in play(runtime, "load_library").stderr


@pytest.mark.parametrize("scene", ["register_twice", "companion", "companion_after_register"])
def test_registration_is_silent_and_repeatable(runtime, scene):
    assert play(runtime, scene).stderr == ""


def test_companion_through_a_link(runtime, tmp_path):
    assert play(runtime, "companion_through_a_link", tmp_path / "é plugin.so").stderr == ""


def test_companion_under_ld_preload(runtime):
    paths = {
        "LD_PRELOAD": str(companion_path()),
        "LD_LIBRARY_PATH": str(runtime / "tensorrt_lean_libs"),
    }
    assert play(runtime, "preloaded", **paths).stderr == ""


def test_refusals_are_explained(runtime):
    errors = play(runtime, "refusals").stderr
    assert "FmhaAttention 'layer': the serialised attribute 'out_scale' is missing" in errors
    assert "the serialised attribute 'v_block' is missing" in errors
    assert "'causal' is given twice" in errors
    assert "FmhaPackMask 'layer': attribute 'schema' is missing" in errors


def test_beside_the_host(runtime):
    result = play(runtime, "beside_the_host")
    assert (result.stdout.count("schema 7"), result.stderr.count("schema 7")) == (2, 0)
    assert result.stderr.count("schema 8") == 2


def test_a_layer_for_a_hand_built_network(runtime):
    attributes, *refusals = play(runtime, "hand_built_network").stdout.splitlines()
    wanted = {
        "inputs=q,k,v,kv_lengths,mask_bits,mask_tiles",
        *("num_heads=8", "num_kv_heads=2", "head_size=64", "v_head_size=32"),
        *("k_layout=bhsd", "out_layout=bhsd", "scale=0.125", "causal=1"),
    }
    assert wanted <= set(attributes.split())
    reasons = ("num_heads cannot be read", "'casual'", "'softcap' is -1")
    assert all(reason in text for reason, text in zip(reasons, refusals, strict=True))
