"""Finds the damage in a model that parses, before other code trips over it."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator

import onnx
from onnx import ModelProto, TensorProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph import protos

MAX_CALL_DEPTH = 32
_REMEDY = "export or copy the model again"


def check_model(model: ModelProto) -> None:
    """Raises InputError for a damaged name, type, shape, node or function. Changes nothing.

    ONNX's own checker refuses models that TensorRT takes, and needs the weights in memory.
    """
    # Protobuf hands back bytes for a name that is not UTF-8.
    if any(isinstance(name, bytes) for name in _names(model)):
        raise InputError(f"a name is not UTF-8: {_REMEDY}")
    _check_tensors(model)
    _check_nodes(model)
    _check_calls(model)


def _values(model: ModelProto) -> Iterator[onnx.ValueInfoProto]:
    for graph in protos.all_graphs(model):
        yield from (*graph.input, *graph.output, *graph.value_info)


def _names(model: ModelProto) -> Iterator[str | bytes]:
    yield from (opset.domain for opset in model.opset_import)
    for node in protos.all_nodes(model):
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)
    for value in _values(model):
        yield from (value.name, *(axis.dim_param for axis in value.type.tensor_type.shape.dim))
    for tensor in protos.all_tensors(model):
        yield from (tensor.name, *(entry.value for entry in tensor.external_data))


def _check_tensors(model: ModelProto) -> None:
    known = set(TensorProto.DataType.values())
    types = [(value.name, value.type.tensor_type.elem_type) for value in _values(model)]
    for tensor in protos.all_tensors(model):
        if min(tensor.dims, default=0) < 0 or not tensor.data_type:
            raise InputError(f"tensor {tensor.name!r} has no type, or a negative size: {_REMEDY}")
        types.append((tensor.name, tensor.data_type))
    for name, found in types:
        if found not in known:
            raise InputError(f"{name!r} has the unknown type {found}: upgrade onnx, or {_REMEDY}")


def _check_nodes(model: ModelProto) -> None:
    opset = protos.standard_opset(model) or onnx.defs.onnx_opset_version()
    if not 0 < opset < 2**31:
        raise InputError(f"its opset is {opset}: {_REMEDY}")
    for node in protos.all_nodes(model):
        if node.domain not in protos.STANDARD_DOMAINS or (node.input and node.output):
            continue
        schema = protos.schema(node.op_type, opset)
        if schema and (schema.min_input if node.output else schema.min_output):
            lacking = "input" if node.output else "output"
            raise InputError(f"{protos.label(node)} has no {lacking}: {_REMEDY}")


def _check_calls(model: ModelProto) -> None:
    functions = protos.local_functions(model)
    calls = {
        key: set(map(protos.callee, protos.walk(function.node))) & set(functions)
        for key, function in functions.items()
    }
    depths: dict[protos.FunctionId, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            depths[key] = 1 + max((depths[callee] for callee in calls[key]), default=0)
    except graphlib.CycleError as error:
        raise InputError(f"its local functions call each other in a cycle: {_REMEDY}") from error
    if max(depths.values(), default=0) > MAX_CALL_DEPTH:
        raise InputError(f"its local functions nest more than {MAX_CALL_DEPTH} deep: inline some")
