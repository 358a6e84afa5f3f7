"""Replaces chosen nodes, at any depth, by what a rule writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx import GraphProto, ModelProto, NodeProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.element_types import ElementTypes, Types
from trt_fmha_plugin.graph.node_builder import Builder, Value

MIN_OPSET = 11
_DEFAULT_OPSET = 17

# Writes the nodes that stand for a node, and returns a value for each of its outputs.
Rule = Callable[[Builder, NodeProto, Types], Sequence[Value]]


def replace_nodes(model: ModelProto, wanted: Callable[[NodeProto], bool], rule: Rule) -> ModelProto:
    """A copy of the model with `rule` applied. Functions with wanted nodes are inlined."""
    model = protos.inline_functions(model, wanted)
    if not any(map(wanted, protos.all_nodes(model))):
        return model
    opset = protos.standard_opset(model)
    opset = opset or int(model.opset_import.add(domain="", version=_DEFAULT_OPSET).version)
    if opset < MIN_OPSET:
        raise InputError(f"the model has opset {opset}: convert it to {MIN_OPSET} or later")
    protos.sort_graph(model.graph)
    element_types, taken = ElementTypes(model), protos.all_names(model)

    def replacement(node: NodeProto, types: Types) -> list[NodeProto]:
        builder = Builder(opset, protos.fresh_names(f"{node.name or node.op_type}/expanded", taken))
        try:
            results = rule(builder, node, types)
            if len(results) != len(node.output):
                raise InputError(f"it has {len(node.output)} outputs and needs {len(results)}")
        except InputError as error:
            raise InputError(f"cannot expand {protos.label(node)}: {error}") from error
        for result, name in zip(results, node.output, strict=True):
            if name:
                builder.name(result, name)
        return builder.nodes

    def visit(graph: GraphProto, outer: Types) -> None:
        types = element_types.of(graph, outer)
        nodes: list[NodeProto] = []
        for node in graph.node:
            for body in protos.subgraphs(node):
                visit(body, types)
            nodes += replacement(node, types) if wanted(node) else [node]
        # Standard operators need no declared types.
        inferred = {name for node in graph.node if protos.is_plugin(node) for name in node.output}
        inferred -= {name for node in nodes if protos.is_plugin(node) for name in node.output}
        values = [value for value in graph.value_info if value.name not in inferred]
        del graph.node[:], graph.value_info[:]
        graph.value_info.extend(values)
        graph.node.extend(nodes)

    visit(model.graph, {})
    return model
