"""Runs one node on torch tensors."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.forms import HALVES
from trt_fmha_plugin.ops.operators import Spec
from trt_fmha_plugin.runtime import cuda
from trt_fmha_plugin.runtime._frameworks import Torch
from trt_fmha_plugin.runtime._launch import launch
from trt_fmha_plugin.runtime._views import ALIGNMENT
from trt_fmha_plugin.runtime.host import Layer, TensorDesc


def type_of(tensor: Tensor) -> str:
    """The name that numpy has for its type."""
    return str(tensor.dtype).removeprefix("torch.")


def compute(op_type: str, text: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The new outputs of a node whose attributes are this JSON."""
    return _run(op_type, text, list(map(_readable, inputs)), None)


def append(caches: list[Tensor], others: list[Tensor], attributes: str) -> None:
    """FmhaKvAppend, in place."""
    if not all(cache.is_contiguous() for cache in caches):
        raise InputError("a cache is not contiguous: give the whole tensor, and its cache_layout")
    _run(operators.KV_APPEND, attributes, [*caches, *map(_readable, others)], caches)


def _readable(tensor: Tensor) -> Tensor:
    """Contiguous, and aligned if it has 8 or 16 bits: the kernels read those 16 bytes at a time."""
    tensor = tensor.contiguous()
    is_off = tensor.data_ptr() % ALIGNMENT and tensor.element_size() < 4
    return tensor.clone() if is_off else tensor


@functools.lru_cache(maxsize=256)
def _read(op_type: str, text: str) -> tuple[Spec | None, list[str]]:
    """The node, and the names of its inputs."""
    attributes = json.loads(text)
    return operators.read_spec(op_type, attributes), attributes.get("inputs", "mask").split(",")


def _run(
    op_type: str, text: str, inputs: list[Tensor], outputs: list[Tensor] | None
) -> list[Tensor]:
    """Fills the outputs, or new ones. The plugin checks the inputs on either kind of device."""
    for first in inputs:
        if first.is_cuda:
            framework = Torch(first, None)
            spec, names = _read(op_type, text)
            with cuda.on_device(framework.device):
                views = [framework.view(*pair) for pair in zip(names, inputs, strict=True)]
                given = outputs and [framework.view("", tensor) for tensor in outputs]
                return framework.finish(launch(framework, spec, views, given))

    descs = tuple(TensorDesc(type_of(t), (-1,) * t.ndim) for t in inputs)
    layer, evaluate = _on_cpu(op_type, text, descs)
    shapes = [tuple(t.shape) for t in inputs]
    layer.create_context(own_workspace=False).set_shapes(shapes)
    outputs = outputs or [
        inputs[0].new_empty(desc.shape, dtype=getattr(torch, desc.dtype))
        for desc in layer.output_descs(shapes)
    ]
    if any(output.numel() for output in outputs):
        arrays = [(t.float() if t.is_floating_point() else t).numpy(force=True) for t in inputs]
        for output, result in zip(outputs, evaluate(arrays), strict=True):
            output.copy_(torch.from_numpy(result))
    return outputs


@functools.lru_cache(maxsize=64)
def _on_cpu(
    op_type: str, text: str, descs: tuple[TensorDesc, ...]
) -> tuple[Layer, Callable[[Sequence[Any]], list[Any]]]:
    """The node as a layer, and its expansion on FP32 arrays."""
    from onnx import helper

    from trt_fmha_plugin.runtime.model_cpu import CpuSession
    from trt_fmha_plugin.transforms.expand import expand_model

    attributes = json.loads(text)
    layer = Layer(op_type, attributes, descs)
    names = [f"input{index}" for index in range(len(descs))]
    results = [f"output{index}" for index in range(layer.output_count)]
    dtypes = [np.dtype("float32" if desc.dtype in HALVES else desc.dtype) for desc in descs]
    node = helper.make_node(op_type, names, results, domain=operators.DOMAIN)
    node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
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

    def evaluate(arrays: Sequence[Any]) -> list[Any]:
        values = session.run(dict(zip(names, arrays, strict=True)))
        return [values[name] for name in results]

    return layer, evaluate
