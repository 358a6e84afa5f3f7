"""Gives nodes and weights the chosen types, with a Cast wherever a writer and a reader differ."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.onnx_io import read_tensor
from trt_fmha_plugin.graph.scope import Document, Scope
from trt_fmha_plugin.graph.writing import keep
from trt_fmha_plugin.transforms.half.selection import Selection

# By a value's old name and a type, the name of the tensor that holds the value in that type.
_Versions = ChainMap[tuple[str, int], str]
# These read a value in whatever type it has.
_ANY_TYPE = ("Cast", "Shape", "Size")


def apply_selection(selection: Selection, folder: Path | None) -> None:
    """Changes the model of the selection. `folder` holds its external data."""
    writer, graph = _Writer(selection, folder), selection.flow.model.graph
    for value in (*graph.input, *graph.output):
        if value.name in selection.interface:
            value.type.tensor_type.elem_type = selection.half
    document = Document(selection.flow.model)
    writer.write(document.root, ChainMap(), [writer.types[value.name] for value in graph.output])
    document.root.write(prune=False)
    for scope in document.scopes:
        writer.declare(scope.proto)


class _Writer:
    def __init__(self, selection: Selection, folder: Path | None) -> None:
        self._selection, self._flow, self._folder = selection, selection.flow, folder
        # By old name, the type in which each value is made.
        self.types = self._flow.types.copy()
        self.types.update(dict.fromkeys(selection.interface, selection.half))
        # Nodes change as they are visited, so the readers are asked first.
        self._weights = set(filter(self._is_read_in_half, self._flow.floats(self._flow.stored)))

    def write(self, scope: Scope, outer: _Versions, result_types: Sequence[int]) -> None:
        graph, builder, versions = scope.proto, Builder(scope, "half"), outer.new_child()
        results = dict(zip(scope.outputs, result_types, strict=True))

        def read(name: str, element_type: int) -> str:
            if (name, element_type) not in versions:
                source = versions.get((name, self.types[name]), name)
                versions[name, element_type] = builder.cast(source, self.types[name], element_type)
            return versions[name, element_type]

        for tensor in graph.initializer:
            if tensor.name in self._weights:
                self._convert(tensor, tensor.name)
        for node in scope.visit():
            for name in node.output:
                self.types[name] = self._selection.type_at(node, name)
            self._write_attributes(node)
            for body in scope.bodies_of(node):
                leading = body.outputs[: len(body.outputs) - len(node.output)]
                kept = [self._flow.types[name] for name in leading]
                self.write(body, versions, [*kept, *(self.types[name] for name in node.output)])
            wanted = [self._input_type(node, name) for name in node.input]
            node.input[:] = list(map(read, node.input, wanted))
            if node.op_type == "Cast" and wanted[0] == self.types[node.output[0]]:
                # ONNX Runtime 1.24 and earlier cannot load some casts from FP16 to FP16.
                node.op_type = "Identity"
                del node.attribute[:]
                if node.output[0] not in results:
                    versions[node.output[0], wanted[0]] = node.input[0]
                    scope.remove(node)
            for index, name in enumerate(node.output):
                if results.get(name, self.types[name]) != self.types[name]:
                    versions[name, self.types[name]] = builder.cast_result(
                        node, index, results[name]
                    )
                    versions[name, results[name]] = name
        for value, element_type in zip(graph.output, result_types, strict=True):
            if element_type != self._flow.types[value.name]:
                _retype(value, element_type)
            value.name = read(value.name, element_type)
        scope.outputs = [value.name for value in graph.output]

    def declare(self, graph: GraphProto) -> None:
        """Corrects the value_info of a graph that has been written."""
        inner = protos.defined_names(graph) - {x.name for x in (*graph.input, *graph.output)}
        keep(graph.value_info, lambda value: value.name in inner)
        for value in graph.value_info:
            if self.types[value.name] != self._flow.types[value.name]:
                _retype(value, self.types[value.name])

    def _input_type(self, node: NodeProto, name: str) -> int:
        if node.op_type in _ANY_TYPE:
            return self.types[name]
        return self._selection.type_at(node, name)

    def _is_read_in_half(self, name: str) -> bool:
        readers = [node for node in self._flow.readers[name] if node.op_type not in _ANY_TYPE[1:]]
        types = {self._selection.type_at(node, name) for node in readers}
        changes = self._flow.types[name] != self._selection.half
        return changes and types == {self._selection.half} and name not in self._flow.borders

    def _convert(self, tensor: TensorProto, name: str) -> None:
        self.types[name] = self._selection.half
        dtype = helper.tensor_dtype_to_np_dtype(self._selection.half)
        values = read_tensor(tensor, self._folder).astype(dtype)
        tensor.CopyFrom(TensorProto(name=tensor.name, dims=values.shape))
        tensor.data_type, tensor.raw_data = self._selection.half, values.tobytes()

    def _write_attributes(self, node: NodeProto) -> None:
        """Those that state types or hold weights."""
        types = [self.types[name] for name in node.output]
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to":
                attribute.i = types[0]
            elif node.op_type == "Constant" and node.output[0] in self._weights:
                if attribute.name.startswith("value_float"):
                    values = np.asarray(helper.get_attribute_value(attribute), np.float32)
                    tensor = numpy_helper.from_array(values)
                    attribute.CopyFrom(helper.make_attribute("value", tensor))
                if attribute.HasField("t"):
                    self._convert(attribute.t, node.output[0])
            elif attribute.name == "out_type" and attribute.s == b"float16":
                attribute.s = helper.tensor_dtype_to_np_dtype(types[0]).name.encode()


def _retype(value: ValueInfoProto, element_type: int) -> None:
    value.type.tensor_type.elem_type = element_type
