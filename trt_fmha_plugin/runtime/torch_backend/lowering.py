"""Brings a model down to the operators of the table, or names what the table lacks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper

from trt_fmha_plugin.errors import UnavailableError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.element_types import UNKNOWN, ElementTypes, Types
from trt_fmha_plugin.graph.node_replacement import replace_nodes
from trt_fmha_plugin.graph.small_floats import TRT_DOMAIN, TRT_PREFIX
from trt_fmha_plugin.graph.symbolic.facts import HALVES
from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.runtime.torch_backend.operators import OPERATORS
from trt_fmha_plugin.runtime.torch_backend.tensors import DTYPES

CONTROL_FLOW = ("If", "Loop")


def lower(model: ModelProto) -> ModelProto:
    """A sorted copy without functions: neither local ones, nor those that ONNX itself defines."""
    model = protos.inline_functions(model, lambda _: True)
    protos.sort_graph(model.graph)
    is_function = functools.partial(_is_function, opset=opset_of(model))
    while any(map(is_function, protos.walk(model.graph.node))):
        model = replace_nodes(model, is_function, _inline)
    _check(model.graph, ElementTypes(model), {}, opset_of(model))
    return model


def opset_of(model: ModelProto) -> int:
    return protos.standard_opset(model) or int(onnx.defs.onnx_opset_version())


def lacks(node: NodeProto, feature: str | None = None) -> UnavailableError:
    """The error for an operator, or for a feature of it, that the back end does not have."""
    name = ".".join(filter(None, (node.domain, node.op_type)))
    what = f"{name} with {feature}" if feature else f"the operator {name}"
    return UnavailableError(f"the torch back end lacks {what} ({protos.label(node)})")


def _is_function(node: NodeProto, opset: int) -> bool:
    if node.domain not in protos.STANDARD_DOMAINS or node.op_type in OPERATORS:
        return False
    schema: Any = protos.schema(node.op_type, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def _inline(builder: Builder, node: NodeProto, types: Types) -> Sequence[Value]:
    schema: Any = onnx.defs.get_schema(node.op_type, builder.opset)
    if (
        node.op_type == "GroupNormalization"
        and builder.opset < 21
        and types.get(node.input[0]) in HALVES
    ):
        raise lacks(node, "16 bits before opset 21")  # Its definition would overflow.
    if schema.has_function:
        body = schema.function_body
    else:
        described = [
            helper.make_tensor_type_proto(types.get(name, UNKNOWN), None).SerializeToString()
            for name in node.input
        ]
        body = FunctionProto.FromString(
            schema.get_context_dependent_function(node.SerializeToString(), described)
        )
    if not body.node or any(any(protos.subgraphs(inner)) for inner in body.node):
        raise lacks(node)
    attributes = {name: a.default_value for name, a in schema.attributes.items()}
    attributes |= {attribute.name: attribute for attribute in node.attribute}
    names = dict(zip(body.input, node.input, strict=False))
    for inner in body.node:
        for attribute in inner.attribute:
            if attribute.ref_attr_name:
                name = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
        outputs = builder.copy(inner, [names.get(name, "") for name in inner.input])
        names.update((old, new.name) for old, new in zip(inner.output, outputs, strict=True) if old)
    return [Value(builder, names.get(name, "")) for name in body.output[: len(node.output)]]


def _check(graph: GraphProto, element_types: ElementTypes, outer: Types, opset: int) -> None:
    if graph.sparse_initializer:
        raise UnavailableError("the torch back end lacks sparse initializers")
    types = element_types.of(graph, outer)
    for node in graph.node:
        for body in protos.subgraphs(node):
            _check(body, element_types, types, opset)
        is_standard = node.domain in protos.STANDARD_DOMAINS or (
            node.domain == TRT_DOMAIN and node.op_type.removeprefix(TRT_PREFIX).endswith("Linear")
        )
        if is_standard and (operator := OPERATORS.get(node.op_type)):
            if feature := operator.refusal(node, operator.keywords(node, opset)):
                raise lacks(node, feature)
        elif not (protos.is_plugin(node) or (is_standard and node.op_type in CONTROL_FLOW)):
            raise lacks(node)
        for name in (*node.input, *node.output):
            if (found := types.get(name, UNKNOWN)) not in (UNKNOWN, *DTYPES):
                raise lacks(node, f"the type {TensorProto.DataType.Name(found)}")
    for value in (*graph.input, *graph.output):
        if value.type.WhichOneof("value") not in (None, "tensor_type"):
            raise UnavailableError(
                f"the torch back end has only tensors, and {value.name!r} is none"
            )
