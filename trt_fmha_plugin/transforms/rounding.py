"""Makes 16-bit arithmetic round and overflow on a runtime that would compute it in FP32."""

from __future__ import annotations

from onnx import ModelProto, NodeProto, TensorProto

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.dataflow import MOVES
from trt_fmha_plugin.graph.element_types import UNKNOWN, Types
from trt_fmha_plugin.graph.scope import Document
from trt_fmha_plugin.graph.symbolic.facts import HALVES


def round_halves(model: ModelProto) -> ModelProto:
    """The model itself or a copy, in which each 16-bit node computes in FP32 and then casts.

    ONNX Runtime adds such casts too, but then drops each beside the cast before it, and the
    rounding with them. So it must be left no node to add them to.
    """
    if not _reads_halves(model):
        return model
    if model.functions:
        model = protos.inline_functions(model, lambda _: True)
    document = Document(model)
    for scope in document.scopes:
        types, given = scope.types, protos.given_names(scope.proto)
        for node in scope.visit():
            if _needs_casts(node, types, given):
                _add_casts(Builder(scope, "unrounded"), node, types)
    document.root.write(prune=False)
    return model


def _add_casts(builder: Builder, node: NodeProto, types: Types) -> None:
    for position, name in enumerate(node.input):
        if types.get(name) in HALVES:
            node.input[position] = builder.cast(name, types[name], TensorProto.FLOAT)
    for position, name in enumerate(node.output):
        if types.get(name) in HALVES:
            builder.cast_result(node, position, types[name])


def _needs_casts(node: NodeProto, types: Types, given: set[str]) -> bool:
    halves = {name for name in node.input if types.get(name) in HALVES}
    if not halves or node.op_type in ("Cast", "Shape", "Size") or any(protos.subgraphs(node)):
        return False
    if node.op_type in MOVES and halves <= given:  # as from a table of embeddings
        return False
    is_typed = all(
        types.get(name, UNKNOWN) != UNKNOWN for name in (*node.input, *node.output) if name
    )
    return is_typed and not any(attribute.name.endswith("dtype") for attribute in node.attribute)


def _reads_halves(model: ModelProto) -> bool:
    """A quick test that spares an FP32 model, whose only 16-bit tensors lie between two casts."""
    halves = {v.name for v in model.graph.input if v.type.tensor_type.elem_type in HALVES}
    for node in protos.all_nodes(model):
        if node.op_type != "Cast" and not halves.isdisjoint(node.input):
            if node.op_type != "Identity":
                return True
            halves.update(node.output)
        elif any(a.name in ("to", "output_dtype") and a.i in HALVES for a in node.attribute):
            halves.update(node.output)
    return any(tensor.data_type in HALVES for tensor in protos.all_tensors(model))
