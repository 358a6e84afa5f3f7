"""Runs one node on contiguous torch tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.forms import HALVES
from trt_fmha_plugin.ops.operators import (
    Attribute,
)
from trt_fmha_plugin.runtime import cuda
from trt_fmha_plugin.runtime._frameworks import Torch
from trt_fmha_plugin.runtime._launch import launch
from trt_fmha_plugin.runtime.host import Layer, TensorDesc


def type_of(tensor: Tensor) -> str:
    """The name that numpy has for its type."""
    return str(tensor.dtype).removeprefix("torch.")


def run(
    op_type: str,
    attributes: Mapping[str, Attribute],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    """Fills the outputs. The plugin checks the inputs on either kind of device."""
    if first := [tensor for tensor in inputs if tensor.is_cuda][:1]:
        framework = Torch(first[0], None)
        spec = operators.read_spec(op_type, attributes)
        names = str(attributes.get("inputs", "mask")).split(",")
        with cuda.on_device(framework.device):
            views = [framework.view(*pair) for pair in zip(names, inputs, strict=True)]
            launch(framework, spec, views, [framework.view("", tensor) for tensor in outputs])
        return

    descs = tuple(TensorDesc(type_of(t), (-1,) * t.ndim) for t in inputs)
    layer, compute = _on_cpu(op_type, tuple(attributes.items()), descs)
    layer.create_context(own_workspace=False).set_shapes([tuple(t.shape) for t in inputs])
    arrays = [(t.float() if t.is_floating_point() else t).numpy(force=True) for t in inputs]
    for output, result in zip(outputs, compute(arrays), strict=True):
        output.copy_(torch.from_numpy(result))


@functools.lru_cache(maxsize=64)
def _on_cpu(
    op_type: str, attributes: tuple[tuple[str, Attribute], ...], descs: tuple[TensorDesc, ...]
) -> tuple[Layer, Callable[[Sequence[Any]], list[Any]]]:
    """The node as a layer, and its expansion on FP32 arrays."""
    from onnx import helper

    from trt_fmha_plugin.runtime.model_cpu import CpuSession
    from trt_fmha_plugin.transforms.expand import expand_model

    layer = Layer(op_type, dict(attributes), descs)
    names = [f"input{index}" for index in range(len(descs))]
    results = [f"output{index}" for index in range(layer.output_count)]
    dtypes = [np.dtype("float32" if desc.dtype in HALVES else desc.dtype) for desc in descs]
    node = helper.make_node(op_type, names, results, domain=operators.DOMAIN)
    node.attribute.extend(helper.make_attribute(*pair) for pair in attributes)
    graph = helper.make_graph(
        [node],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
            for name, dtype in zip(names, dtypes, strict=True)
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    session = CpuSession(expand_model(model), None)

    def compute(arrays: Sequence[Any]) -> list[Any]:
        values = session.run(dict(zip(names, arrays, strict=True)))
        return [values[name] for name in results]

    return layer, compute
