"""Reads numbers from inside a model, at any depth of If, Loop and Scan bodies."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.element_types import ElementTypes, Types
from trt_fmha_plugin.graph.node_builder import Builder, Value
from trt_fmha_plugin.graph.node_replacement import MIN_OPSET

Label = TypeVar("Label")
# The output that holds one number for each label.
READINGS = "trt_fmha_plugin/readings"


class Taps(Generic[Label]):
    """`model` is a copy with the output READINGS, unless there are no `labels`.

    `rule` gives labels and FP32 numbers for a node. `combine` reduces those of a loop's turns
    along an axis. A node that did not run reads 0.
    """

    def __init__(
        self,
        model: ModelProto,
        rule: Callable[[Builder, NodeProto, Types], Iterable[tuple[Label, Value]]],
        combine: Callable[[Value, int], Value],
    ) -> None:
        self.model = protos.inline_functions(model, lambda _: True)
        protos.sort_graph(self.model.graph)
        self.labels: list[Label] = []
        self._rule, self._combine = rule, combine
        self._types = ElementTypes(self.model)
        self._names = protos.fresh_names("tap", protos.all_names(self.model))
        self._opset = protos.standard_opset(self.model) or int(
            self.model.opset_import.add(domain="", version=MIN_OPSET).version
        )
        builder, parts = self._visit(self.model.graph, {})
        if parts:
            self._export(self.model.graph, builder, parts, READINGS, len(self.labels))

    def _visit(self, graph: GraphProto, outer: Types) -> tuple[Builder, list[Value]]:
        types, builder = self._types.of(graph, outer), Builder(self._opset, self._names)
        parts, nodes = [], list[NodeProto]()
        for node in graph.node:
            if node.op_type in ("If", "Loop", "Scan"):
                parts += self._through(node, types, builder)
            for label, value in self._rule(builder, node, types):
                self.labels.append(label)
                parts.append(value.reshape([1]))
            # Read at once, a tensor need not stay in memory.
            nodes += [node, *builder.nodes]
            builder.nodes.clear()
        del graph.node[:]
        graph.node.extend(nodes)
        return builder, parts

    def _through(self, node: NodeProto, types: Types, builder: Builder) -> list[Value]:
        """Gives a node the readings of its bodies as one more output."""
        start, bodies = len(self.labels), []
        for body in protos.subgraphs(node):
            bodies.append((body, len(self.labels), *self._visit(body, types), len(self.labels)))
        count = len(self.labels) - start
        if not count:
            return []
        for body, first, inner, parts, last in bodies:
            before, after = (np.zeros(n, np.float32) for n in (first - start, start + count - last))
            whole = inner.op("Concat", before, *parts, after, axis=0)
            self._export(body, inner, [whole], next(self._names), count)
        node.output.append(next(self._names))
        readings = Value(builder, node.output[-1])
        if node.op_type == "If":
            return [readings]
        for attribute in node.attribute:
            if attribute.name.startswith("scan_output_"):
                attribute.ints.append(0)
        turns = builder.op("Concat", np.zeros((1, count), np.float32), readings, axis=0)
        return [self._combine(turns, 0).reshape([count])]

    @staticmethod
    def _export(
        graph: GraphProto, builder: Builder, parts: list[Value], name: str, count: int
    ) -> None:
        builder.name(builder.op("Concat", *parts, axis=0), name)
        graph.node.extend(builder.nodes)
        graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [count]))
