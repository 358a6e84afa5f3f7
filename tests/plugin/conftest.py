"""Builds the plugin's sources around a stand-in for the dispatcher, to see what they launch."""

import ctypes
import json
import subprocess
from pathlib import Path

import pytest

from scripts import operator_header
from trt_fmha_plugin.runtime import host

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "plugin_src"


@pytest.fixture(scope="session")
def compile_with_plugin(compiler, tmp_path_factory):
    """Compiles the plugin and further sources as one unit, which is much the quickest."""
    unused = ("companion.cpp", "query.cpp")
    plugin = [path for path in sorted(SOURCES.glob("tensorrt/*.cpp")) if path.name not in unused]
    plugin.append(SOURCES / "dispatch/problem.cpp")
    generated = tmp_path_factory.mktemp("generated")
    operator_header.write(generated / "operator_tables.h")
    includes = [f"-I{SOURCES}", f"-I{generated}"]

    def compile_unit(sources, *flags, with_plugin=True):
        output = tmp_path_factory.mktemp("native") / "output"
        unit = "".join(f'#include "{path}"\n' for path in plugin * with_plugin + sources)
        command = [compiler, "-std=c++17", *includes, *flags, "-o", output, "-xc++", "-"]
        subprocess.run([*command, "-ldl", "-pthread"], input=unit.encode(), check=True)
        return output

    return compile_unit


@pytest.fixture(scope="session")
def probe_library(compile_with_plugin):
    return compile_with_plugin([HERE / "probe.cpp"], "-shared", "-fPIC", "-fvisibility=hidden")


@pytest.fixture
def launches(probe_library, monkeypatch):
    """Makes new layers record their launches. Calling it returns those since the last call."""
    monkeypatch.setattr(host, "library_path", lambda: probe_library)
    take = ctypes.CDLL(str(probe_library)).takeLaunches
    take.restype = ctypes.c_char_p
    take()
    return lambda: [json.loads(line) for line in take().splitlines()]
