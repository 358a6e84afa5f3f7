"""Turns plugin nodes back into standard ONNX, from their attributes and inputs alone."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from onnx import GraphProto, ModelProto, NodeProto

from trt_fmha_plugin import graphs, operators
from trt_fmha_plugin.element_types import ElementTypes, Types
from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import StrPath
from trt_fmha_plugin.onnx_io import ModelSource, open_model, save_model
from trt_fmha_plugin.rewrite.expand.attention import expand_attention
from trt_fmha_plugin.rewrite.expand.builder import Builder
from trt_fmha_plugin.rewrite.expand.packed_mask import expand_pack_mask

MIN_OPSET = 11
_DEFAULT_OPSET = 17
_RULES = {operators.ATTENTION: expand_attention, operators.PACK_MASK: expand_pack_mask}


def expand(source: ModelSource, output: StrPath | None = None) -> ModelProto:
    """Returns `source` with standard operators for its plugin nodes, and writes it to `output`."""
    model, folder = open_model(source)
    expanded = expand_model(model)
    if output is not None:
        save_model(expanded, output, source_dir=folder)
    return expanded


def expand_model(model: ModelProto) -> ModelProto:
    """A copy of the model with standard operators of its own opset for every plugin node.

    They compute in FP32 and round once, at the end. Functions with plugin nodes are inlined.
    """
    model = graphs.inline_plugin_functions(model)
    if not any(map(graphs.is_plugin, graphs.all_nodes(model))):
        return model
    opset = graphs.standard_opset(model)
    if opset is None:
        opset = model.opset_import.add(domain="", version=_DEFAULT_OPSET).version
    if opset < MIN_OPSET:
        raise InputError(f"the model has opset {opset}: convert it to {MIN_OPSET} or later")
    graphs.sort_graph(model.graph)
    _Expander(model, opset).expand_graph(model.graph, {})
    if all(node.domain != operators.DOMAIN for node in graphs.all_nodes(model)):
        for index in reversed(range(len(model.opset_import))):
            if model.opset_import[index].domain == operators.DOMAIN:
                del model.opset_import[index]
    return model


class _Expander:
    def __init__(self, model: ModelProto, opset: int) -> None:
        self._opset = opset
        self._types = ElementTypes(model)
        self._taken = graphs.given_names(model.graph)
        for node in graphs.all_nodes(model):
            self._taken.update(
                [node.name], node.output, *map(graphs.given_names, graphs.subgraphs(node))
            )

    def expand_graph(self, graph: GraphProto, outer: Types) -> None:
        types = self._types.of(graph, outer)
        for index in reversed(range(len(graph.node))):
            node = graph.node[index]
            if graphs.is_plugin(node):
                replacement = self._expand_node(node, types)
                del graph.node[index]
                for offset, new in enumerate(replacement):
                    graph.node.insert(index + offset, new)
            elif any(map(graphs.is_plugin, graphs.walk([node]))):
                for body in graphs.subgraphs(node):
                    self.expand_graph(body, types)

    def _expand_node(self, node: NodeProto, types: Types) -> list[NodeProto]:
        builder = Builder(self._opset, self._names(node.name or node.op_type))
        try:
            operators.check_schema(node.op_type, graphs.attributes(node))
            if node.op_type not in _RULES:
                raise InputError("this release does not know it: upgrade trt-fmha-plugin")
            results = _RULES[node.op_type](builder, node, types)
            if len(results) != len(node.output):
                raise InputError(f"it has {len(node.output)} outputs and needs {len(results)}")
        except InputError as error:
            raise InputError(f"cannot expand {graphs.label(node)}: {error}") from error
        for result, name in zip(results, node.output, strict=True):
            if name:
                builder.name(result, name)
        return builder.nodes

    def _names(self, prefix: str) -> Iterator[str]:
        for number in itertools.count():
            name = f"{prefix}/expanded_{number}"
            if name not in self._taken:
                self._taken.add(name)
                yield name
