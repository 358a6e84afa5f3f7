"""Fixtures for every part of the suite."""

import multiprocessing
import os
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs `trt-fmha` with these arguments in this process."""
    from trt_fmha_plugin.cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def compiler():
    return shutil.which(os.environ.get("CXX", "c++")) or pytest.skip("needs a C++ compiler")


@pytest.fixture(scope="session")
def on_fake_gpu(compiler, tmp_path_factory):
    """Calls a function in a process that has the driver of fake_gpu.py, and returns its result."""
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).parent / "plugin" / "fake_driver.cpp"
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([compiler, *flags, source, "-o", folder / "libcuda.so.1", "-ldl"], check=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, LD_PRELOAD=str(folder / "libcuda.so.1")):
            pool.submit(os.getpid).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()
