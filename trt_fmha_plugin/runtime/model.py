"""Runs a fused ONNX model without TensorRT: plugin nodes on the GPU, the rest in ONNX Runtime.

Tensors cross between the two through the CPU's memory, so this shows results and not speed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from trt_fmha_plugin.errors import InputError, UnavailableError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.element_types import UNKNOWN, ElementTypes, Types
from trt_fmha_plugin.graph.onnx_io import read_tensor
from trt_fmha_plugin.runtime.host import Layer, TensorDesc
from trt_fmha_plugin.runtime.model_cpu import CpuSession, in_own_type

Values = dict[str, Any]
Executor = Callable[[NodeProto, Sequence[NDArray[Any]]], Sequence[NDArray[Any]]]


def build_layer(node: NodeProto, inputs: Sequence[NDArray[Any]]) -> Layer:
    """The node as a layer of the host, for inputs like these. Needs no GPU."""
    descs = [TensorDesc(array.dtype.name, array.shape) for array in inputs]
    return Layer(node.op_type, protos.attributes(node), descs)


def run_on_gpu(node: NodeProto, inputs: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
    """Runs one plugin node through the host."""
    return build_layer(node, inputs).create_context().run(inputs)


class PartitionedModel:
    """A model cut at its plugin nodes, each of which `executor` runs."""

    def __init__(
        self, model: ModelProto, folder: Path | None = None, executor: Executor = run_on_gpu
    ) -> None:
        self.model = protos.inline_functions(model, protos.is_plugin)
        self.folder, self.executor = folder, executor
        self.element_types = ElementTypes(self.model)
        protos.sort_graph(self.model.graph)
        self._program = _Program(self, self.model.graph, {}, {})

    def run(self, feed: Mapping[str, Any]) -> Values:
        """The outputs by name."""
        results = self._program.run(dict(feed))
        return dict(zip((value.name for value in self.model.graph.output), results, strict=True))


def _holds_plugin(node: NodeProto) -> bool:
    return any(map(protos.is_plugin, protos.walk([node])))


class _Program:
    """One graph as steps: plugin nodes, the If and Loop nodes around them, and runs of others."""

    def __init__(
        self,
        owner: PartitionedModel,
        graph: GraphProto,
        outer_types: Types,
        outer_weights: Mapping[str, TensorProto],
    ) -> None:
        self.owner, self.graph = owner, graph
        self.types = owner.element_types.of(graph, outer_types)
        local = protos.given_names(graph)
        self.weights = {name: t for name, t in outer_weights.items() if name not in local}
        self.weights.update({tensor.name: tensor for tensor in graph.initializer})

        # From the last node back, so that each step knows which values are needed after it.
        self._steps: list[tuple[Callable[[Values], Values], set[str]]] = []
        needed = {value.name for value in graph.output}
        for is_special, group in itertools.groupby(reversed(graph.node), _holds_plugin):
            for nodes in [[node] for node in group] if is_special else [list(group)]:
                after = set(needed)
                live: list[NodeProto] = []
                for node in nodes:
                    if needed.intersection(node.output):
                        live.insert(0, node)
                        needed = needed.difference(node.output) | protos.reads(node)
                if live:
                    step = self._special(live[0]) if is_special else _Segment(self, live, after)
                    self._steps.insert(0, (step, after))

    def run(self, values: Values) -> list[Any]:
        for step, needed in self._steps:
            values = {name: x for name, x in (values | step(values)).items() if name in needed}
        return [self._get(values, output.name) for output in self.graph.output]

    def _get(self, values: Values, name: str) -> Any:
        if name in values or not name:
            return values.get(name)
        return read_tensor(self.weights[name], self.owner.folder)

    def _special(self, node: NodeProto) -> Callable[[Values], Values]:
        if not protos.is_plugin(node) and node.op_type not in ("If", "Loop"):
            raise UnavailableError(
                f"the host cannot reach the plugin nodes inside {protos.label(node)}: "
                "use the tensorrt or cpu back end"
            )
        bodies = {
            attribute.name: _Program(self.owner, attribute.g, self.types, self.weights)
            for attribute in node.attribute
            if attribute.HasField("g")
        }

        def step(values: Values) -> Values:
            inputs = [self._get(values, name) for name in node.input]
            results: Sequence[Any]
            if node.op_type == "If":
                results = bodies["then_branch" if inputs[0].item() else "else_branch"].run(values)
            elif node.op_type == "Loop":
                results = _loop(bodies["body"], values, *inputs)
            else:
                try:
                    results = self.owner.executor(node, [np.asarray(x, order="C") for x in inputs])
                except InputError as error:
                    raise InputError(f"{protos.label(node)}: {error}") from error
            return dict(zip(node.output, results, strict=True))

        return step


def _loop(body: _Program, outer: Values, limit: Any, going: Any = None, *carried: Any) -> list[Any]:
    names, count = [value.name for value in body.graph.input], len(carried)
    turns: list[list[Any]] = []
    condition = np.array(True) if going is None else going
    while (limit is None or len(turns) < limit.item()) and condition.item():
        arguments = [np.array(len(turns), np.int64), condition, *carried]
        condition, *results = body.run(outer | dict(zip(names, arguments, strict=True)))
        carried = tuple(results[:count])
        turns.append(results[count:])
    if turns:
        return [*carried, *(np.stack(column) for column in zip(*turns, strict=True))]
    empty = []
    for value in body.graph.output[1 + count :]:
        shape = [0, *(axis.dim_value for axis in value.type.tensor_type.shape.dim)]
        empty.append(np.empty(shape, helper.tensor_dtype_to_np_dtype(body.types[value.name])))
    return [*carried, *empty]


class _Segment:
    """Standard nodes. Their session is made at the first run, which shows the inputs' types."""

    def __init__(self, program: _Program, nodes: list[NodeProto], needed_after: set[str]) -> None:
        self._program, self._nodes = program, nodes
        written = {name for node in nodes for name in node.output}
        self._reads = sorted(set().union(*map(protos.reads, nodes)) - written)
        self._outputs = sorted(written & needed_after)
        self._session: CpuSession | None = None

    def __call__(self, values: Values) -> Values:
        feed = {name: values[name] for name in self._reads if name in values}
        self._session = self._session or self._open(feed)
        return {
            name: in_own_type(x, self._program.types.get(name, UNKNOWN))
            for name, x in self._session.run(feed).items()
        }

    def _open(self, feed: Values) -> CpuSession:
        program, whole = self._program, self._program.owner.model
        stored = set(self._reads) - set(feed)
        graph = helper.make_graph(
            self._nodes,
            "segment",
            [_describe(name, value) for name, value in feed.items()],
            [helper.make_empty_tensor_value_info(name) for name in self._outputs],
            [tensor for name, tensor in program.weights.items() if name in stored],
            sparse_initializer=[
                t for t in program.graph.sparse_initializer if t.values.name in stored
            ],
        )
        model = helper.make_model(
            graph,
            # Before version 4, initializers had to be inputs as well.
            ir_version=max(whole.ir_version, 4),
            opset_imports=whole.opset_import,
            functions=whole.functions,
        )
        return CpuSession(model, program.owner.folder)


def _describe(name: str, value: Any) -> ValueInfoProto:
    if isinstance(value, list):
        dtype = value[0].dtype if value else np.dtype(np.float32)
        return helper.make_tensor_sequence_value_info(
            name, helper.np_dtype_to_tensor_dtype(dtype), None
        )
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
