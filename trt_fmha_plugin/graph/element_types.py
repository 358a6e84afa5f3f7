"""Element types of a graph's values, read from the operators' signatures.

ONNX's own inference stops at the first operator that it does not know, which ours are, and it
needs a serialised copy of the weights.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.small_floats import FP8, TRT_PREFIX
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.outputs import output_types

UNKNOWN = int(TensorProto.UNDEFINED)
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_CONSTANT_TYPES = {"value_float": TensorProto.FLOAT, "value_int": TensorProto.INT64}

Types = Mapping[str, int]


class ElementTypes:
    """Answers for the graphs of one model."""

    def __init__(self, model: ModelProto) -> None:
        self._opset = protos.standard_opset(model) or onnx.defs.onnx_opset_version()
        self._functions = protos.local_functions(model)
        # TensorRT Model Optimizer declares the results of its FP8 nodes as UINT8.
        is_custom = any(node.op_type.startswith(TRT_PREFIX) for node in protos.all_nodes(model))
        self._doubtful = TensorProto.UINT8 if is_custom else UNKNOWN

    def of(
        self,
        graph: GraphProto | FunctionProto,
        outer: Types | None = None,
        inputs: Sequence[int] = (),
    ) -> Types:
        """The type of each value that `graph` sees, or UNKNOWN. Its nodes must be sorted.

        `inputs` are the types of what is passed to it, for the inputs that declare none.
        """
        names = [value if isinstance(value, str) else value.name for value in graph.input]
        own = dict.fromkeys(names, UNKNOWN) | dict(zip(names, inputs, strict=False))
        types = ChainMap[str, int](own, outer or {})  # type: ignore[arg-type]
        if isinstance(graph, GraphProto):
            for value in (*graph.input, *graph.value_info, *graph.output):
                declared = value.type.tensor_type.elem_type
                if declared and (declared != self._doubtful or value in graph.input):
                    types[value.name] = declared
            types.update({tensor.name: tensor.data_type for tensor in graph.initializer})
        for node in graph.node:
            if not all(name in own for name in node.output):
                for name, found in zip(node.output, self._outputs(node, types), strict=False):
                    if name:
                        own.setdefault(name, found)
        return types

    def _outputs(self, node: NodeProto, types: Types) -> Sequence[int]:
        inputs = [types.get(name, UNKNOWN) for name in node.input]
        if function := self._functions.get(protos.callee(node)):
            inner = self.of(function, inputs=inputs)
            return [inner.get(name, UNKNOWN) for name in function.output]
        if protos.is_plugin(node):
            return plugin_outputs(node.op_type, protos.attributes(node), inputs)
        if body := next(protos.subgraphs(node), None):
            inner = self.of(body, types, inputs)
            results = body.output[len(body.output) - len(node.output) :]
            return [inner.get(value.name, UNKNOWN) for value in results]
        if stated := _stated_type(node, inputs):
            return [stated]
        schema = protos.schema(node.op_type, self._opset)
        if schema is None or node.domain not in protos.STANDARD_DOMAINS:
            # Contributed operators return the type of their first floating-point input.
            return [next((found for found in inputs if found in FLOATS), UNKNOWN)]
        return _signature_outputs(schema, inputs, len(node.output))


def declare_plugin_outputs(model: ModelProto) -> bool:
    """Adds value_info for them, and says whether any lacked it. The nodes must be sorted.

    ONNX Runtime's TensorRT provider cannot infer a plugin's types.
    """
    if not any(map(protos.is_plugin, protos.all_nodes(model))):
        return False
    element_types, added = ElementTypes(model), []

    def visit(graph: GraphProto, outer: Types) -> None:
        types = element_types.of(graph, outer)
        declared = {value.name: value for value in (*graph.value_info, *graph.output)}
        for node in graph.node:
            for name in filter(types.get, node.output) if protos.is_plugin(node) else ():
                value = declared.get(name) or graph.value_info.add(name=name)
                if value.type.tensor_type.elem_type != types[name]:
                    value.type.tensor_type.elem_type = types[name]
                    added.append(name)
            for body in protos.subgraphs(node):
                visit(body, types)

    visit(model.graph, {})
    return bool(added)


def plugin_outputs(
    op_type: str, attributes: Mapping[str, Any], inputs: Sequence[int]
) -> Sequence[int]:
    """The type of each output of one of our nodes."""
    # A node that cannot be read is refused by whatever runs or expands it.
    with contextlib.suppress(InputError):
        given = dict(enumerate(inputs))
        return output_types(op_type, attributes, lambda n: given.get(n, UNKNOWN), _named)
    return []


def _named(name: str) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)))


def attention_outputs(spec: operators.AttentionSpec, q_type: int) -> list[int]:
    """The type of each output of an FmhaAttention node."""
    return [_named(name) if name else q_type for name in spec.output_types("").values()]


def gemm_outputs(spec: operators.BatchedGemmSpec) -> list[int]:
    """The same for FmhaBatchedGemm."""
    return list(map(_named, spec.output_types().values()))


def _stated_type(node: NodeProto, inputs: Sequence[int]) -> int:
    """The output type of the operators that choose it by an attribute or a default."""
    for attribute in node.attribute:
        if attribute.name in ("to", "dtype", "output_dtype") and attribute.i:
            return int(attribute.i)
        if attribute.name == "value" and attribute.HasField("t"):
            return int(attribute.t.data_type)
        if attribute.name.rstrip("s") in _CONSTANT_TYPES:
            return _CONSTANT_TYPES[attribute.name.rstrip("s")]
    if node.op_type == "ConstantOfShape":
        return TensorProto.FLOAT
    if node.op_type.removeprefix(TRT_PREFIX) == "DequantizeLinear" and len(inputs) > 1:
        return inputs[1]
    if node.op_type == f"{TRT_PREFIX}QuantizeLinear":
        return FP8
    if node.op_type == "QuantizeLinear":
        return inputs[2] if len(inputs) > 2 and node.input[2] else TensorProto.UINT8
    return UNKNOWN


def _signature_outputs(schema: onnx.defs.OpSchema, inputs: Sequence[int], count: int) -> list[int]:
    formal_inputs, formal_outputs = schema.inputs, schema.outputs
    bound = {
        formal_inputs[min(index, len(formal_inputs) - 1)].type_str: found
        for index, found in enumerate(inputs)
        if found and formal_inputs
    }
    outputs = []
    for index in range(count):
        formal = formal_outputs[min(index, len(formal_outputs) - 1)]
        allowed = list(formal.types)
        if formal.type_str in bound:
            outputs.append(bound[formal.type_str])
        elif len(allowed) == 1 and allowed[0].startswith("tensor("):
            outputs.append(TensorProto.DataType.Value(allowed[0][len("tensor(") : -1].upper()))
        else:
            outputs.append(UNKNOWN)
    return outputs
