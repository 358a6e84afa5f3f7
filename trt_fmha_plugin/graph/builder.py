"""The node builder: adds operators to a scope, spelt as the model's opset requires."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

from trt_fmha_plugin.graph.scope import Scope, make_node
from trt_fmha_plugin.graph.small_floats import FP8, FP8_OPSET, TRT_DOMAIN, TRT_PREFIX, held
from trt_fmha_plugin.graph.value import Operand, Value

MIN_OPSET = 11
# From these opsets on, the axes are an input.
_AXES_SINCE = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}
_OTHER_AXES_SINCE = 18

# A number, or the name of a one-element INT64 vector.
Length = str | int


class Builder:
    """Methods return the names of tensors, which start with `prefix`. Equal requests share a node.

    `value` gives a tensor Python's operators.
    """

    def __init__(self, scope: Scope, prefix: str = "fmha") -> None:
        self.scope = scope
        self.opset = scope.document.opset
        self._prefix = prefix
        self._made: dict[Hashable, Any] = {}

    def fresh_name(self, hint: str) -> str:
        """A name that the model does not have."""
        return self.scope.document.fresh_name(hint, self._prefix)

    def value(self, operand: Operand) -> Value:
        """A name or a constant as a Value."""
        return Value(self, self._name(operand))

    def node(
        self, op: str, inputs: Sequence[Operand], outputs: int, domain: str = "", /, **attrs: Any
    ) -> list[str]:
        """The outputs of a node of any domain."""
        names = tuple(map(self._name, inputs))
        key = (op, names, outputs, repr(attrs))
        if key not in self._made:
            self._made[key] = [self.fresh_name(op) for _ in range(outputs)]
            self.scope.add(make_node(op, names, self._made[key], domain, attrs))
        return list(self._made[key])

    def op(self, op: str, *inputs: Operand, **attrs: Any) -> str:
        """The output of a standard node."""
        return self.node(op, inputs, 1, **attrs)[0]

    def copy(self, node: NodeProto, inputs: Sequence[Operand]) -> list[Value]:
        """The outputs of a copy of `node` with other inputs."""
        copy = NodeProto()
        copy.CopyFrom(node)
        copy.input[:] = list(map(self._name, inputs))
        copy.output[:] = [self.fresh_name(node.op_type) for _ in node.output]
        return list(map(self.value, self.scope.add(copy).output))

    def constant(self, value: Any, dtype: int = TensorProto.INT64) -> str:
        """A small stored tensor."""
        array = as_array(value, dtype)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._made:
            self._made[key] = self.scope.add_constant(array)
        return str(self._made[key])

    def cast_result(self, node: NodeProto, position: int, wanted: int) -> str:
        """Puts a Cast between a node and its readers, and returns the name of what it casts."""
        name = node.output[position]
        source = self.scope.name_result(node, position, self.fresh_name(node.op_type))
        self.scope.add(helper.make_node("Cast", [source], [name], f"{source}/Cast", to=wanted))
        return source

    def cast(self, name: str, present: int, wanted: int) -> str:
        """The tensor in the type `wanted`."""
        return name if present == wanted else self.op("Cast", name, to=int(wanted))

    def quantise(self, name: str, present: int, step: float, narrow: int) -> str:
        """The tensor as INT8 or FP8, in units of `step`."""
        if present == narrow:
            return name
        dtype = self._step_type(step, narrow, present)
        return self._convert("QuantizeLinear", self.cast(name, present, dtype), step, narrow, dtype)

    def dequantise(self, name: str, step: float, narrow: int, wanted: int) -> str:
        """An INT8 or FP8 tensor in units of `step`, in the type `wanted`."""
        dtype = self._step_type(step, narrow, wanted)
        return self.cast(
            self._convert("DequantizeLinear", name, step, narrow, dtype), dtype, wanted
        )

    def vector(self, entries: Sequence[Length | Value]) -> str:
        """An INT64 vector of numbers and one-element vectors."""
        if not any(isinstance(entry, str | Value) for entry in entries):
            return self.constant(entries)
        names = [self._name(x if isinstance(x, str | Value) else [x]) for x in entries]
        return names[0] if len(names) == 1 else self.op("Concat", *names, axis=0)

    def dim(self, name: str, axis: int) -> str:
        """The length of an axis, as a one-element vector."""
        return self.op("Gather", self.op("Shape", name), [axis])

    def range(self, length: Length) -> str:
        """0, 1, ... up to a number or a one-element vector."""
        return self.op(
            "Range", 0, self.squeeze(length, [0]) if isinstance(length, str) else length, 1
        )

    def reshape(self, name: str, shape: Sequence[Length | Value], allow_zero: bool = False) -> str:
        """Reshape, with its meanings of 0 and -1. From opset 14, `allow_zero` makes 0 a size."""
        attrs = {"allowzero": 1} if allow_zero and self.opset >= 14 else {}
        return self.op("Reshape", name, shape, **attrs)

    def transpose(self, name: str, perm: Sequence[int]) -> str:
        """Transpose, unless nothing moves."""
        return name if list(perm) == sorted(perm) else self.op("Transpose", name, perm=list(perm))

    def slice(self, name: str, axis: int, start: Length | Value, stop: Length | Value) -> str:
        """A range of one axis."""
        return self.op("Slice", name, [start], [stop], [axis])

    def squeeze(self, name: str, axes: Sequence[int]) -> str:
        """Without these axes of length 1."""
        return self._with_axes("Squeeze", name, axes)

    def unsqueeze(self, name: str, axes: Sequence[int]) -> str:
        """With new axes of length 1 at these places."""
        return self._with_axes("Unsqueeze", name, axes)

    def reduce(self, op: str, name: str, axes: Sequence[int], *, keep: bool = False) -> str:
        """A reduction such as ReduceMax over these axes, or else over all."""
        if not axes:
            return self.op(op, name, keepdims=int(keep))
        return self._with_axes(op, name, axes, keepdims=int(keep))

    def reduce_sum(self, name: str, axis: int) -> str:
        """The sum over an axis, which is dropped."""
        return self.reduce("ReduceSum", name, [axis])

    def at_least(self, left: Operand, right: Operand) -> str:
        """`left >= right`, which has no operator before opset 12."""
        return self.op("Not", self.op("Less", left, right))

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, str | Value):
            return str(operand)
        if isinstance(operand, np.ndarray):
            return str(self.constant(operand, helper.np_dtype_to_tensor_dtype(operand.dtype)))
        if isinstance(operand, float):
            return str(self.constant(operand, TensorProto.FLOAT))
        return str(
            self.vector(operand) if isinstance(operand, Sequence) else self.constant(operand)
        )

    def _step_type(self, step: float, narrow: int, wide: int) -> int:
        """The wide tensor's type, if a Q or DQ node can have the step in that; or else FP32."""
        takes_halves = narrow == FP8 or self.opset >= 19
        return wide if takes_halves and held(step, wide) == step else TensorProto.FLOAT

    def _convert(self, op: str, name: str, step: float, narrow: int, wide: int) -> str:
        inputs = [name, self.constant(step, wide)]
        if narrow == FP8 and self.opset < FP8_OPSET:
            return self.node(TRT_PREFIX + op, inputs, 1, TRT_DOMAIN)[0]
        return self.op(op, *inputs, self.constant(0, narrow))

    def _with_axes(self, op: str, name: str, axes: Sequence[int], **attrs: Any) -> str:
        if not axes:
            return name
        if self.opset < _AXES_SINCE.get(op, _OTHER_AXES_SINCE):
            return self.op(op, name, axes=list(axes), **attrs)
        return self.op(op, name, self.constant(axes), **attrs)


def as_array(value: Any, dtype: int) -> NDArray[Any]:
    """Numbers in an ONNX element type."""
    return np.array(value, helper.tensor_dtype_to_np_dtype(dtype))
