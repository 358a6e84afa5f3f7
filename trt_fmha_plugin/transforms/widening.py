"""Carries a model's BF16 and FP8 tensors as FP32, for a runtime with few operators for them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.element_types import Types
from trt_fmha_plugin.graph.node_builder import Builder, Value
from trt_fmha_plugin.graph.node_replacement import replace_nodes
from trt_fmha_plugin.graph.onnx_io import read_tensor
from trt_fmha_plugin.graph.small_floats import FP8, FP8_OPSET, TRT_PREFIX, round_to_fp8
from trt_fmha_plugin.graph.symbolic.facts import HALVES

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
    if not _holds_fp8(model):
        return model
    model = replace_nodes(model, lambda node: _plain_name(node) in _CONVERSIONS, _convert)
    for graph in protos.all_graphs(model):
        # They may call FP8 tensors UINT8; see ElementTypes.
        del graph.value_info[:]
    _widen(model, folder, FP8, casts=(protos.standard_opset(model) or 0) >= FP8_OPSET)
    return model


def _plain_name(node: NodeProto) -> str:
    return str(node.op_type.removeprefix(TRT_PREFIX))


def _holds_fp8(model: ModelProto) -> bool:
    return (
        any(value.type.tensor_type.elem_type == FP8 for value in model.graph.input)
        or any(tensor.data_type == FP8 for tensor in protos.all_tensors(model))
        or any(
            node.op_type.startswith(TRT_PREFIX)
            or any(a.name in ("to", "output_dtype") and a.i == FP8 for a in node.attribute)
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
    attributes, builder, scales = protos.attributes(node), data.builder, scales.cast()
    axis = attributes.get("axis", 1)
    if block := attributes.get("block_size"):
        return scales.take(data.size(axis).indices() / block, axis)
    rank = data.apply("Shape").size(0)
    is_axis = rank.indices().equals(rank + axis if axis < 0 else axis)
    return builder.op("Reshape", scales, is_axis.where(-1, 1))


def _widen(model: ModelProto, folder: Path | None, narrow: int, *, casts: bool) -> None:
    """Without `casts`, the opset has no Cast from `narrow`, so the weights are loaded."""
    names = protos.fresh_names("narrow", protos.all_names(model))

    def cast(source: str, result: str) -> NodeProto:
        return helper.make_node("Cast", [source], [result], to=TensorProto.FLOAT)

    def convert(tensor: TensorProto) -> None:
        wide = read_tensor(tensor, folder).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))

    def weights(graph: GraphProto) -> Iterator[NodeProto]:
        inputs = {value.name for value in graph.input}
        for tensor in graph.initializer:
            if tensor.data_type == narrow and (tensor.name in inputs or not casts):
                convert(tensor)
            elif tensor.data_type == narrow:
                name, tensor.name = tensor.name, next(names)
                yield cast(tensor.name, name)

    def visit(graph: GraphProto | FunctionProto) -> None:
        nodes, values = list[NodeProto](), list(graph.value_info)
        if isinstance(graph, GraphProto):
            values += [*graph.input, *graph.output]
            nodes += weights(graph)
        for value in values:
            if value.type.tensor_type.elem_type == narrow:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for node in graph.node:
            nodes.append(node)
            for body in protos.subgraphs(node):
                visit(body)
            for attribute in node.attribute:
                if attribute.t.data_type == narrow:
                    convert(attribute.t)
                elif attribute.name == "to" and attribute.i == narrow:
                    name, node.output[0] = node.output[0], next(names)
                    nodes.append(cast(node.output[0], name))
        if len(nodes) > len(graph.node):
            del graph.node[:]
            graph.node.extend(nodes)

    for graph in (model.graph, *model.functions):
        visit(graph)
