"""Carries a model's BF16 and FP8 tensors as FP32, for a runtime with few operators for them."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.element_types import Types
from trt_fmha_plugin.graph.node_replacement import replace_nodes
from trt_fmha_plugin.graph.onnx_io import read_tensor
from trt_fmha_plugin.graph.scope import Document
from trt_fmha_plugin.graph.small_floats import FP8, FP8_OPSET, TRT_PREFIX, round_to_fp8
from trt_fmha_plugin.graph.symbolic.facts import HALVES
from trt_fmha_plugin.graph.value import Value

_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "Cast", "CastLike")


def widen_bfloat16(model: ModelProto, folder: Path | None) -> None:
    """Changes the model itself. Casts to BF16 still round."""
    _widen(model, folder, TensorProto.BFLOAT16, casts=True)


def widen_halves(model: ModelProto, folder: Path | None) -> None:
    """Changes the model itself into one that has no 16-bit tensors, and never rounds to them."""
    for narrow in HALVES:
        for node in protos.all_nodes(model):
            for attribute in node.attribute:
                if attribute.name in ("to", "dtype", "output_dtype") and attribute.i == narrow:
                    attribute.i = TensorProto.FLOAT
        _widen(model, folder, narrow, casts=True)


def widen_fp8(model: ModelProto, folder: Path | None) -> ModelProto:
    """The model, or a copy that rounds to FP8 by arithmetic, also for TensorRT's Q/DQ nodes."""
    if not _holds(model, FP8):
        return model
    model = replace_nodes(model, lambda node: _plain_name(node) in _CONVERSIONS, _convert)
    for graph in protos.all_graphs(model):
        # They may call FP8 tensors UINT8; see ElementTypes.
        del graph.value_info[:]
    _widen(model, folder, FP8, casts=(protos.standard_opset(model) or 0) >= FP8_OPSET)
    return model


def _plain_name(node: NodeProto) -> str:
    return str(node.op_type.removeprefix(TRT_PREFIX))


def _holds(model: ModelProto, narrow: int) -> bool:
    return (
        any(value.type.tensor_type.elem_type == narrow for value in model.graph.input)
        or any(tensor.data_type == narrow for tensor in protos.all_tensors(model))
        or any(
            (narrow == FP8 and node.op_type.startswith(TRT_PREFIX))
            or any(a.name in ("to", "output_dtype") and a.i == narrow for a in node.attribute)
            for node in protos.all_nodes(model)
        )
    )


def _convert(builder: Builder, node: NodeProto, types: Types) -> list[Value]:
    inputs = [Value(builder, name) for name in node.input]
    op_type, result_type = _plain_name(node), types[node.output[0]]
    if op_type == "DequantizeLinear":
        if node.op_type.startswith(TRT_PREFIX) or types.get(node.input[0]) == FP8:
            return [(inputs[0] * _scales(node, *inputs[:2])).cast(result_type)]
    elif result_type == FP8:
        wide = inputs[0].cast()
        return [round_to_fp8(wide if "Cast" in op_type else wide / _scales(node, *inputs[:2]))]
    return builder.copy(node, inputs)


def _scales(node: NodeProto, data: Value, scales: Value) -> Value:
    """Those of a Q or DQ node, in a shape that broadcasts to its data."""
    attributes, scales = protos.attributes(node), scales.cast()
    axis = attributes.get("axis", 1)
    if block := attributes.get("block_size"):
        return scales.take(data.size(axis).indices() / block, axis)
    rank = data.apply("Shape").size(0)
    is_axis = rank.indices().equals(rank + axis if axis < 0 else axis)
    return scales.apply("Reshape", is_axis.where(-1, 1))


def _widen(model: ModelProto, folder: Path | None, narrow: int, *, casts: bool) -> None:
    """Without `casts`, the opset has no Cast from `narrow`, so the weights are loaded."""

    def convert(tensor: TensorProto) -> None:
        wide = read_tensor(tensor, folder).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))

    if model.functions and _holds(model, narrow):
        model.CopyFrom(protos.inline_functions(model, lambda _: True))
    document = Document(model)
    for scope in document.scopes:
        builder, inputs = Builder(scope, "narrow"), {value.name for value in scope.proto.input}
        for tensor in scope.proto.initializer:
            if tensor.data_type == narrow and (tensor.name in inputs or not casts):
                convert(tensor)
            elif tensor.data_type == narrow:
                name, tensor.name = tensor.name, builder.fresh_name("weight")
                scope.replace({name: builder.cast(tensor.name, narrow, TensorProto.FLOAT)})
        for value in (*scope.proto.input, *scope.proto.output, *scope.proto.value_info):
            if value.type.tensor_type.elem_type == narrow:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for node in scope.visit():
            for attribute in node.attribute:
                if attribute.t.data_type == narrow:
                    convert(attribute.t)
                elif attribute.name == "to" and attribute.i == narrow:
                    builder.cast_result(node, 0, TensorProto.FLOAT)
    document.root.write(prune=False)
