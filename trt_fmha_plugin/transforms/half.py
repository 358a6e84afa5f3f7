"""Converts an FP32 model to FP16, which a strongly typed builder does not do itself.

This module chooses the nodes, and ONNX Runtime's converter changes them. FP16 starts at each
product with a weight matrix and follows the data from there. So shapes, positions, rotary tables
and masks, which FP16 would spoil, stay in FP32, and so do the model's inputs and outputs.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.element_types import UNKNOWN, ElementTypes, Types
from trt_fmha_plugin.graph.external_data import is_external
from trt_fmha_plugin.graph.onnx_io import read_tensor
from trt_fmha_plugin.ops import operators

_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
# Their results overflow FP16, as in the variance of a normalisation, or they need exact values.
_WIDE = {
    *("CumSum", "Exp", "Pow", "Reciprocal", "Range", "TopK", "QuantizeLinear", "DequantizeLinear"),
    *("ReduceL1", "ReduceL2", "ReduceMean", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
}
_VIEWS = {"Expand", "Reshape", "Slice", "Split"}
_SCALE_STEPS = {"Add", "Cast", "Clip", "Div", "Max", "Mul", "Reshape", "Squeeze", "Unsqueeze"}
_LARGEST = float(np.finfo(np.float16).max)


def to_float16(model: ModelProto, folder: Path | None = None) -> ModelProto:
    """A copy of the model in FP16. `folder` holds its external data."""
    model = protos.inline_functions(model, lambda _: True)
    protos.sort_graph(model.graph)
    _Converter(model, folder).convert(model.graph, {})
    protos.sort_graph(model.graph)
    return model


class _Converter:
    def __init__(self, model: ModelProto, folder: Path | None) -> None:
        self._model, self._folder = model, folder
        self._types = ElementTypes(model)
        self._opset = protos.standard_opset(model) or onnx.defs.onnx_opset_version()
        self._names = protos.fresh_names("half", protos.all_names(model))
        self._stored: set[str] = set()  # values that hold only stored numbers
        self._matrices: set[str] = set()  # those of them that come from a matrix
        self._huge: set[str] = set()  # values that may pass FP16's range, such as masks
        self._dequantized: set[str] = set()
        self._scales = _scales(model)
        self._narrow: set[str] = set()  # values whose readers go to FP16

    def convert(self, graph: GraphProto, outer: Types) -> None:
        types = self._types.of(graph, outer)
        for tensor in graph.initializer:
            self._note_stored(tensor.name, tensor)
        chosen: list[NodeProto] = []
        others: list[NodeProto] = []
        for node in graph.node:
            for body in protos.subgraphs(node):
                self.convert(body, types)
            (chosen if self._choose(node, types) else others).append(node)
        if chosen:
            self._narrow_nodes(graph, chosen, others, types)

    def _note_stored(self, name: str, tensor: TensorProto) -> None:
        self._stored.add(name)
        if sum(size > 1 for size in tensor.dims) > 1:
            self._matrices.add(name)
        if tensor.data_type == TensorProto.FLOAT:
            values = read_tensor(tensor, self._folder)
            if np.abs(values[np.isfinite(values)]).max(initial=0) > _LARGEST:
                self._huge.add(name)

    def _choose(self, node: NodeProto, types: Types) -> bool:
        """Whether the node goes to FP16. Notes what is known of its outputs."""
        inputs = protos.reads(node)
        floats = {name for name in inputs if types.get(name) == TensorProto.FLOAT}
        if node.op_type in ("Constant", "ConstantOfShape"):
            for value in protos.attributes(node).values():
                if isinstance(value, float | list):
                    value = numpy_helper.from_array(np.asarray(value, np.float32))
                if isinstance(value, TensorProto):
                    self._note_stored(node.output[0], value)
        if set(node.input[:1] if node.op_type in _VIEWS else inputs) <= self._stored:
            self._stored.update(node.output)
            if inputs & self._matrices:
                self._matrices.update(node.output)
        if protos.is_plugin(node):
            if node.op_type == operators.ATTENTION:
                self._narrow.add(node.output[0])
            return False
        starts = node.op_type in _PRODUCTS and bool(floats & self._matrices)
        if floats & self._huge:
            if node.op_type == "Softmax":
                # Cast at once: TensorRT's own fusion fails on a cast after a NaN guard.
                self._narrow.update(node.output)
            elif "Attention" not in node.op_type and not starts:
                self._huge.update(node.output)
            return False
        if node.op_type.endswith("DequantizeLinear"):
            self._dequantized.update(node.output)
        # A Cast after a DQ node would keep TensorRT from computing in 8 bits.
        if inputs & self._dequantized or self._scales.intersection(node.output):
            return False
        is_square = node.op_type == "Mul" and len(inputs) == 1
        if not (starts or inputs & self._narrow) or is_square or not self._allows(node, types):
            return False
        self._narrow.update(name for name in node.output if types.get(name) == TensorProto.FLOAT)
        return True

    def _allows(self, node: NodeProto, types: Types) -> bool:
        """Whether each FP32 tensor of the node may be FP16."""
        if node.domain not in protos.STANDARD_DOMAINS or node.op_type in _WIDE:
            return False
        if any(protos.subgraphs(node)) or not onnx.defs.has(node.op_type, self._opset):
            return False
        for names, formal in zip(
            (node.input, node.output), _takes_half(node.op_type, self._opset), strict=True
        ):
            for index, name in enumerate(names):
                found = types.get(name, UNKNOWN)
                fits = formal[min(index, len(formal) - 1)]
                if name and (found == UNKNOWN or (found == TensorProto.FLOAT and not fits)):
                    return False
        return True

    def _narrow_nodes(
        self, graph: GraphProto, chosen: list[NodeProto], others: list[NodeProto], types: Types
    ) -> None:
        """Hands the nodes to the converter as a model of their own, with FP32 at its borders."""

        def floats(names: Iterable[str]) -> list[str]:
            return sorted(name for name in names if types.get(name) == TensorProto.FLOAT)

        def described(names: Iterable[str]) -> list[onnx.ValueInfoProto]:
            return [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]

        for node in chosen:
            # ONNX Runtime 1.24 and earlier cannot load some casts from FP16 to FP16.
            if node.op_type == "Cast" and len(floats([*node.input, *node.output])) == 2:
                node.op_type = "Identity"
                del node.attribute[:]
        written = {name for node in chosen for name in node.output}
        read = set(floats({name for node in chosen for name in node.input} - written))
        shared = {value.name for value in (*graph.input, *graph.output)}
        shared.update(*map(protos.reads, others))
        weights = [t for t in graph.initializer if t.name in read and t.name not in shared]
        moved = {tensor.name for tensor in weights}
        part = helper.make_model(
            helper.make_graph(
                chosen,
                "half",
                described(sorted(read - moved)),
                described(floats(written & shared)),
                self._loaded(weights),
            ),
            opset_imports=self._model.opset_import,
        )
        half = convert_float_to_float16(
            part, keep_io_types=True, disable_shape_infer=True, op_block_list=[]
        ).graph

        # The converter numbers its casts from 0 in every graph.
        made = {name for node in half.node for name in node.output} - written
        renamed = {name: next(self._names) for name in sorted(made)}
        for node in half.node[len(chosen) :]:
            node.name = next(self._names)
        for node in half.node:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        changed = moved | (written - shared)
        kept = [tensor for tensor in graph.initializer if tensor.name not in moved]
        infos = [value for value in graph.value_info if value.name not in changed]
        del graph.node[:], graph.initializer[:], graph.value_info[:]
        graph.node.extend([*others, *half.node])
        graph.initializer.extend([*kept, *half.initializer])
        graph.value_info.extend(infos)

    def _loaded(self, weights: list[TensorProto]) -> list[TensorProto]:
        return [
            numpy_helper.from_array(read_tensor(t, self._folder), t.name) if is_external(t) else t
            for t in weights
        ]


def _scales(model: ModelProto) -> set[str]:
    """The results of the arithmetic that gives plugin nodes their scales, too small for FP16."""
    read, scales = set[str](), set[str]()
    for node in reversed(list(protos.all_nodes(model))):
        if protos.is_plugin(node):
            roles = protos.attributes(node).get("inputs", b"").split(b",")
            read.update(x for role, x in zip(roles, node.input, strict=False) if b"scale" in role)
        elif node.op_type in _SCALE_STEPS and read.intersection(node.output):
            read.update(node.input)
            scales.update(node.output)
    return scales


@functools.cache
def _takes_half(op_type: str, opset: int) -> tuple[list[bool], ...]:
    """For the operator's inputs, and then its outputs, whether each may be FP16."""
    schema = onnx.defs.get_schema(op_type, opset)
    return tuple(
        ["tensor(float16)" in entry.types for entry in formal] or [False]
        for formal in (schema.inputs, schema.outputs)
    )
