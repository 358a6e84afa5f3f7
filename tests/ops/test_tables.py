"""What is derived from the tables of inputs, attributes and forms agrees with them."""

import dataclasses
import inspect
import re
import subprocess
import sys

import pytest

from cubins.config import constant
from scripts import operator_docs, operator_header
from tests.plugin import nodes
from trt_fmha_plugin import InputError, attention, kv_append
from trt_fmha_plugin.ops import inputs, operators
from trt_fmha_plugin.runtime.host import TensorDesc

PAGES = {path.name: path.read_text(encoding="utf-8") for path in operator_docs.DOCS.glob("*.md")}
SHAPED = [row for row in inputs.ATTENTION.values() if not isinstance(row.shape, str)]


def test_the_tables_in_the_docs_are_current():
    stale = [name for name, page in PAGES.items() if operator_docs.updated(page) != page]
    assert not stale, "run: python -m scripts.operator_docs"
    shown = re.findall(r"<!-- generated: (.+) -->", "".join(PAGES.values()))
    assert sorted(shown) == sorted(operator_docs.tables())


def test_the_header_is_generated_with_the_standard_library_alone(tmp_path):
    command = [sys.executable, "-B", "-E", "-S", "-m", "scripts.operator_header", tmp_path / "x.h"]
    subprocess.run(command, cwd=operator_docs.DOCS.parent, check=True)
    assert (tmp_path / "x.h").read_text() == operator_header.header()


def test_the_gemm_has_the_kernels_block():
    assert constant("gemm", "kBlock") == inputs.GEMM_BLOCK


def test_the_functions_on_arrays_offer_every_input_and_have_the_tables_defaults():
    for function, kind, derived in (
        (attention, operators.AttentionSpec, {"kv", "qkv", "mask_bits", "mask_tiles"}),
        (kv_append, operators.KvAppendSpec, {"kv_cache", "qkv", "q_norm", "k_norm", "cos", "sin"}),
    ):
        parameters = inspect.signature(function).parameters
        assert kind.table.keys() - parameters.keys() == derived
        for field in dataclasses.fields(kind):
            if field.name in parameters and field.default is not dataclasses.MISSING:
                assert parameters[field.name].default == field.default


@pytest.mark.parametrize("row", SHAPED, ids=lambda row: row.name)
def test_the_plugin_takes_the_shapes_of_the_table_and_no_others(row):
    sizes = {"B": nodes.BATCH, "H": nodes.HEADS, "S": nodes.QUERIES, "T": nodes.KEYS}
    whole = [-(-sizes[axis.size] // axis.per) for axis in row.shape]
    spec = nodes.spec_of(row.name, *["mask_tiles"] * (row.name == "mask_bits"))

    def is_taken(shape):
        tensors = nodes.inputs_of(spec) | {row.name: TensorDesc(row.dtype, tuple(shape))}
        if "mask_tiles" in tensors:
            tensors["mask_tiles"] = TensorDesc("int32", (-1,) * 4)
        try:
            nodes.static_layer(spec, tensors)
        except InputError as error:
            assert f"input '{row.name}' has the shape" in str(error)
            return False
        return True

    assert is_taken(whole)
    assert not is_taken([*whole, 1])
    for n, axis in enumerate(row.shape):
        assert is_taken([*whole[:n], 1, *whole[n + 1 :]]) == axis.broadcasts
        assert not is_taken([*whole[:n], whole[n] + 1, *whole[n + 1 :]])
