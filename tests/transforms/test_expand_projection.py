"""The expansion of FmhaKvAppend with a packed projection, and the plugin's checks of it."""

import dataclasses

import numpy as np
import pytest
from onnx import helper

from tests.problems import attention_node, model_of, value
from tests.projections import CASES, Projection
from trt_fmha_plugin import InputError, expand
from trt_fmha_plugin.ops.operators import KV_APPEND
from trt_fmha_plugin.runtime.host import Layer, TensorDesc
from trt_fmha_plugin.runtime.model_cpu import CpuSession

OUTPUTS = ("k", "v", "q")


def layer_of(spec, feed):
    descs = [TensorDesc(feed[name].dtype.name, feed[name].shape) for name in spec.inputs]
    return Layer(KV_APPEND, spec.to_attributes(), descs).output_descs([d.shape for d in descs])


@pytest.mark.parametrize("name", CASES)
def test_the_expansion_has_the_values_and_the_plugins_shapes(name):
    case = Projection(**CASES[name])
    descs = layer_of(case.spec, case.feed)
    model = model_of(
        [attention_node(case.spec, case.spec.inputs, OUTPUTS)],
        [value(name, x.dtype, x.shape) for name, x in case.feed.items()],
        [value(name, desc.dtype, desc.shape) for name, desc in zip(OUTPUTS, descs, strict=True)],
        opset=21,
    )
    assert helper.get_node_attr_value(model.graph.node[0], "schema") == 3
    results = CpuSession(expand(model)).run(case.feed)
    assert [(x.dtype.name, x.shape) for x in results.values()] == [
        (d.dtype, d.shape) for d in descs
    ]
    case.check(*results.values())


@pytest.mark.parametrize(
    ("attributes", "tensors", "message"),
    [
        ({"rotary_size": 0}, {}, "together"),
        ({"rotary_size": 30}, {}, "multiple of 4"),
        ({"rotary_size": 132}, {}, "up to head_size"),
        ({"num_heads": 0}, {}, "num_heads"),
        ({"norm_epsilon": -1.0}, {}, "norm_epsilon"),
        ({"new_layout": "shd"}, {}, "lacks the p axis"),
        ({}, {"cos": np.zeros((33, 128), "f")}, r"'cos' has the shape"),
        ({}, {"q_norm": np.zeros(64, "f")}, r"'q_norm' has the shape"),
        ({}, {"sin": np.zeros((34, 128), "e")}, "cast it to"),
    ],
)
def test_refusals(attributes, tensors, message):
    case = Projection(**CASES["norms"])
    with pytest.raises(InputError, match=message):
        layer_of(dataclasses.replace(case.spec, **attributes), case.feed | tensors)
