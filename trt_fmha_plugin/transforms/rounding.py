"""Makes 16-bit arithmetic round and overflow on a runtime that would compute it in FP32."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.dataflow import MOVES
from trt_fmha_plugin.graph.element_types import UNKNOWN, ElementTypes, Types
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
    element_types = ElementTypes(model)
    names = protos.fresh_names("unrounded", protos.all_names(model))

    def rounded(node: NodeProto, types: Types) -> Iterator[NodeProto]:
        after = []
        for position, name in enumerate(node.input):
            if types.get(name) in HALVES:
                node.input[position] = wide = next(names)
                yield helper.make_node("Cast", [name], [wide], to=TensorProto.FLOAT)
        for position, name in enumerate(node.output):
            if types.get(name) in HALVES:
                node.output[position] = wide = next(names)
                after.append(helper.make_node("Cast", [wide], [name], to=types[name]))
        yield from (node, *after)

    def visit(graph: GraphProto, outer: Types) -> None:
        types, nodes = element_types.of(graph, outer), list[NodeProto]()
        given = protos.given_names(graph)
        for node in graph.node:
            for body in protos.subgraphs(node):
                visit(body, types)
            nodes += rounded(node, types) if _needs_casts(node, types, given) else [node]
        if len(nodes) > len(graph.node):
            del graph.node[:]
            graph.node.extend(nodes)

    visit(model.graph, {})
    return model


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
