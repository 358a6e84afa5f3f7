"""Programs written against an earlier release still find its modules, functions and classes."""

import importlib
import inspect
import operator
import subprocess
import sys
from pathlib import Path

import pytest

import trt_fmha_plugin

DATA = Path(__file__).parent / "data"


def table(name):
    return {key: rest for key, *rest in map(str.split, (DATA / name).read_text().splitlines())}


# On each line, a module of the last release and what it defined.
RELEASED = table("released_names.txt")
# Likewise a callable and its parameters: `*` marks those that are keywords only, and `=` a default.
ARGUMENTS = table("released_arguments.txt")


def module_at(path):
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        pytest.skip("needs PyTorch")


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_module_has_its_names(path):
    module = module_at(path)
    assert [name for name in RELEASED[path] if not hasattr(module, name)] == []


@pytest.mark.parametrize("place", ARGUMENTS)
def test_a_released_callable_takes_its_arguments(place):
    path, name = place.split(":")
    signature = inspect.signature(operator.attrgetter(name)(module_at(f"trt_fmha_plugin.{path}")))
    words = ARGUMENTS[place]
    ordered = [word.strip("=") for word in words if word[0] != "*"]
    assert list(signature.parameters)[: len(ordered)] == ordered
    signature.bind(**{word.strip("*="): None for word in words})
    signature.bind(**{word.strip("*"): None for word in words if word[-1] != "="})


def test_an_old_path_is_the_new_module_itself():
    program = """
import trt_fmha_plugin as fmha
import trt_fmha_plugin.rewrite.symbolic.poly as old
from trt_fmha_plugin.graph.symbolic import poly
from trt_fmha_plugin.rewrite.expand import expand
from trt_fmha_plugin import graphs
assert old is poly and poly.__spec__.name == poly.__name__
assert expand is fmha.expand and graphs is fmha.graph.protos
assert fmha.operators is fmha.ops.operators and callable(fmha.rewrite)
"""
    root = Path(trt_fmha_plugin.__file__).parents[1]
    subprocess.run([sys.executable, "-c", program], check=True, cwd=root)


def test_a_path_that_never_existed_is_not_found():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("trt_fmha_plugin.rewrite.expand.nothing")
    assert not hasattr(trt_fmha_plugin, "nothing")
