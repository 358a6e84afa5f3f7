"""Attributes arrive as meant through a real ONNX parser, and messages reach its logger."""

import dataclasses
import importlib.util
import subprocess
import sys

import onnx
import pytest
from onnx import helper

from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.runtime.library import library_path

from .conftest import HERE
from .nodes import STORED, UNUSUAL, inputs_of

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("tensorrt_rtx") is None, reason="needs tensorrt-rtx"
)


def parse(folder, op_type, attributes):
    inputs = inputs_of(UNUSUAL)
    node = helper.make_node(op_type, inputs, ["y", "lse"], "block", domain=operators.DOMAIN)
    node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    graph = helper.make_graph(
        [node],
        "graph",
        [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, tensor.shape)
            for name, tensor in inputs.items()
        ],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT16, None)],
    )
    opsets = [
        helper.make_opsetid("", 17),
        helper.make_opsetid(operators.DOMAIN, operators.DOMAIN_VERSION),
    ]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "model.onnx")
    command = [sys.executable, HERE / "in_parser.py", library_path(), folder / "model.onnx"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def received(log):
    return dict(word.split("=") for word in log.partition("created with")[2].split())


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "q_scale": 0.5,
            "k_scale": 1.5,
            "v_scale": 2.5,
            "out_type": "e2m1",
            "q_block": 2,
            "k_block": 64,
            "v_block": 8,
        },
    ],
)
def test_every_attribute_arrives(tmp_path, changes):
    """Among those of schema 2 is an empty string."""
    attributes = dataclasses.replace(UNUSUAL, **changes).to_attributes()
    log = parse(tmp_path, operators.ATTENTION, attributes)
    stored = next(s["fields"] for s in STORED if s["fields"]["schema"] == attributes["schema"])
    wanted = {name: str(value) for name, value in attributes.items() if name in stored}
    assert received(log) == wanted
    assert "WARNING" not in log


def test_an_integer_scale_arrives(tmp_path):
    log = parse(tmp_path, operators.ATTENTION, UNUSUAL.to_attributes() | {"scale": 3})
    assert received(log)["scale"] == "3"


def test_pack_mask_is_found(tmp_path):
    assert received(parse(tmp_path, operators.PACK_MASK, operators.common_attributes())) == {
        "schema": "1"
    }


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"schema": 4}, "the node has schema 4"),
        ({"num_heads": [4, 4]}, "attribute 'num_heads' has 2 values"),
        ({"inputs": ["q", "k", "v"]}, "attribute 'inputs' is not one string"),
        # The parser labels an INT64 tensor as FLOAT16.
        (
            {"causal": helper.make_tensor("", onnx.TensorProto.INT64, [1], [1])},
            "attribute 'causal' has",
        ),
    ],
)
def test_refusals_reach_the_logger(tmp_path, attributes, reason):
    log = parse(tmp_path, operators.ATTENTION, UNUSUAL.to_attributes() | attributes)
    assert f"ERROR: FmhaAttention 'block': {reason}" in log
