"""Adds attention to a TensorRT network that is built layer by layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.node_specs import attention_spec, input_types
from trt_fmha_plugin.ops.operators import Attribute
from trt_fmha_plugin.runtime import _abi, support
from trt_fmha_plugin.runtime.engine_api import require_plugin_layers, tensorrt
from trt_fmha_plugin.runtime.library import register


def add_attention(
    network: Any, q: Any, k: Any, v: Any, *, layout: str = "bshd", name: str = "", **options: Any
) -> Any:
    """Adds an FmhaAttention layer to an ``INetworkDefinition``, and returns the layer.

    ``q``, ``k`` and ``v`` are its tensors, and ``layout`` is theirs and the output's. ``options``
    are the other inputs and attributes of docs/operators.md, and ``mask``: an INT32 on/off mask
    of [batch or 1, heads or 1, queries or 1, keys]. Head counts and sizes are read from the
    shapes where the layout gives them an axis, and ``scale`` defaults to 1 / sqrt(size). The
    forms of docs/quantised.md are selected as in ``trt_fmha_plugin.attention``.
    """
    require_plugin_layers()
    arguments = {"q": q, "k": k, "v": v, **options}
    spec, tensors = attention_spec(arguments, layout, _dtype)
    mask = tensors.pop("mask", None)
    bias_dtype = _dtype(tensors["bias"]) if "bias" in tensors else "float32"
    if reason := support.refusal(spec, **input_types(tensors, _dtype), bias_dtype=bias_dtype):
        raise InputError(reason)

    register()
    inputs = list(tensors.values())
    if mask is not None:
        packing = _add(network, operators.PACK_MASK, operators.common_attributes(), [mask], "")
        inputs += [packing.get_output(0), packing.get_output(1)]
    return _add(network, operators.ATTENTION, spec.to_attributes(), inputs, name)


def _dtype(tensor: Any) -> str:
    return _abi.dtype_name(int(tensor.dtype))


def _add(
    network: Any,
    op_type: str,
    attributes: Mapping[str, Attribute],
    inputs: Sequence[Any],
    name: str,
) -> Any:
    trt = tensorrt()
    creator = trt.get_plugin_registry().get_creator(
        op_type, operators.PLUGIN_VERSION, operators.PLUGIN_NAMESPACE
    )
    fields = []
    for declared in creator.field_names:
        value = attributes[declared.name]
        if isinstance(value, str):
            data, kind = np.frombuffer(value.encode(), np.int8), trt.PluginFieldType.CHAR
        elif isinstance(value, int):
            data, kind = np.array([value], np.int32), trt.PluginFieldType.INT32
        else:
            data, kind = np.array([value], np.float32), trt.PluginFieldType.FLOAT32
        fields.append(trt.PluginField(declared.name, data, kind))
    plugin = creator.create_plugin(name, trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD)
    layer = None if plugin is None else network.add_plugin_v3(list(inputs), [], plugin)
    if layer is None:
        raise InputError(f"TensorRT refused the {op_type} layer: its logger has the reason")
    if name:
        layer.name = name
    return layer
