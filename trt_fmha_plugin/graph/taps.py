"""Reads numbers from inside a model, at any depth of If, Loop and Scan bodies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.element_types import Types
from trt_fmha_plugin.graph.node_replacement import sorted_document
from trt_fmha_plugin.graph.scope import Scope
from trt_fmha_plugin.graph.value import Value

Label = TypeVar("Label")
# The output that holds one number for each label.
READINGS = "trt_fmha_plugin/readings"


class Taps(Generic[Label]):
    """`model` is a copy with the output READINGS, unless there are no `labels`.

    `rule` gives labels and FP32 numbers for a node, and `input_rule` for an input of a graph or
    body. `combine` reduces those of a loop's turns along an axis. A node that did not run reads 0.
    """

    def __init__(
        self,
        model: ModelProto,
        rule: Callable[[Builder, NodeProto, Types], Iterable[tuple[Label, Value]]],
        combine: Callable[[Value, int], Value],
        input_rule: Callable[[Value], Iterable[tuple[Label, Value]]] = lambda _: (),
    ) -> None:
        self.model = protos.inline_functions(model, lambda _: True)
        self.labels: list[Label] = []
        self._rule, self._combine, self._input_rule = rule, combine, input_rule
        root = sorted_document(self.model).root
        builder, parts = self._visit(root)
        if parts:
            root.replace({READINGS: builder.op("Concat", *parts, axis=0)})
            root.add_output(READINGS, TensorProto.FLOAT, [len(self.labels)])
            root.write(prune=False)

    def _visit(self, scope: Scope) -> tuple[Builder, list[Value]]:
        types, builder, parts = scope.types, Builder(scope, "tap"), list[Value]()
        for value in scope.proto.input:
            parts += self._labelled(self._input_rule(builder.value(value.name)))
        # Read at once, a tensor need not stay in memory.
        for node in scope.visit():
            if node.op_type in ("If", "Loop", "Scan"):
                parts += self._through(node, builder)
            parts += self._labelled(self._rule(builder, node, types))
        return builder, parts

    def _labelled(self, readings: Iterable[tuple[Label, Value]]) -> Iterator[Value]:
        for label, value in readings:
            self.labels.append(label)
            yield value.reshape([1])

    def _through(self, node: NodeProto, builder: Builder) -> list[Value]:
        """Gives a node the readings of its bodies as one more output."""
        start, scope = len(self.labels), builder.scope
        bodies = [
            (len(self.labels), *self._visit(body), len(self.labels))
            for body in scope.bodies_of(node)
        ]
        count = len(self.labels) - start
        if not count:
            return []
        for first, inner, parts, last in bodies:
            before, after = (np.zeros(n, np.float32) for n in (first - start, start + count - last))
            whole = inner.op("Concat", before, *parts, after, axis=0)
            inner.scope.add_output(whole, TensorProto.FLOAT, [count])
        readings = scope.name_result(node, len(node.output), builder.fresh_name(node.op_type))
        if node.op_type == "If":
            return [builder.value(readings)]
        for attribute in node.attribute:
            if attribute.name.startswith("scan_output_"):
                attribute.ints.append(0)
        turns = builder.value(np.zeros((1, count), np.float32)).apply("Concat", readings, axis=0)
        return [self._combine(turns, 0).reshape([count])]
