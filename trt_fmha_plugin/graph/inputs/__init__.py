"""Private. What a graph does with its inputs, which says more about them than their names do."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator

from onnx import ModelProto

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.inputs.axes import InputAxes
from trt_fmha_plugin.graph.inputs.uses import find_uses
from trt_fmha_plugin.graph.scope import Document, Node
from trt_fmha_plugin.graph.signature import Input, model_inputs
from trt_fmha_plugin.graph.symbolic.analysis import Analysis


def traced_inputs(model: ModelProto, static: Collection[str] = ()) -> list[Input]:
    """`model_inputs`, with the size and kind of each dynamic axis and the use of each input.

    `static` names the caches that hold room for the new tokens, where an operator takes both kinds.
    """
    inputs = model_inputs(model)
    if model.functions:
        model = protos.inline_functions(model, lambda _: True)
    root = Analysis(Document(model, None).root, passes=2)
    nodes = list(_walk(root))
    uses = find_uses(inputs, nodes, static)
    inputs = [dataclasses.replace(entry, use=uses[entry.name]) for entry in inputs]
    return InputAxes(root, inputs, nodes).traced()


def _walk(analysis: Analysis) -> Iterator[tuple[Analysis, Node]]:
    """Every node in running order, with the analysis of its scope."""
    for node in analysis.scope.nodes:
        for body in analysis.scope.bodies.get(id(node), {}).values():
            yield from _walk(Analysis(body, analysis, passes=1))
        yield analysis, node
