"""Writes standard ONNX nodes, hiding how their spelling changes between opsets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Union

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

# A Python int becomes an INT64 constant and a float an FP32 one.
Operand = Union["Value", int, float, Sequence[int], NDArray[Any]]
# The size of an axis: known now, or an INT64 tensor of shape [1].
Size = Union["Value", int]


@dataclass(frozen=True)
class Value:
    """A tensor of the graph being written. Its Python operators append nodes."""

    builder: Builder
    name: str

    def __add__(self, other: Operand) -> Value:
        return self.builder.op("Add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.op("Sub", self, other)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.op("Mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        """Integers are rounded toward zero."""
        return self.builder.op("Div", self, other)

    def __matmul__(self, other: Value) -> Value:
        return self.builder.op("MatMul", self, other)

    def __and__(self, other: Value) -> Value:
        return self.builder.op("And", self, other)

    def __invert__(self) -> Value:
        return self.builder.op("Not", self)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.op("Less", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.op("Greater", self, other)

    def equals(self, other: Operand) -> Value:
        return self.builder.op("Equal", self, other)

    def apply(self, op_type: str) -> Value:
        """An operator of one input, such as Exp."""
        return self.builder.op(op_type, self)

    def where(self, chosen: Operand, other: Operand) -> Value:
        return self.builder.op("Where", self, chosen, other)

    def clamp(self, low: Operand, high: Operand) -> Value:
        """Clip, which takes no integers before opset 12."""
        return (self < low).where(low, (self > high).where(high, self))

    def cast(self, element_type: int = TensorProto.FLOAT) -> Value:
        return self.builder.op("Cast", self, to=element_type)

    def size(self, axis: int) -> Value:
        return self.apply("Shape").take([axis])

    def take(self, indices: Operand, axis: int = 0) -> Value:
        return self.builder.op("Gather", self, indices, axis=axis)

    def slice(self, start: int, end: int, axis: int) -> Value:
        return self.builder.op("Slice", self, [start], [end], [axis])

    def transpose(self, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return self
        return self.builder.op("Transpose", self, perm=list(order))

    def reshape(self, sizes: Sequence[Size]) -> Value:
        zero = {"allowzero": 1} if self.builder.opset >= 14 else {}
        return self.builder.op("Reshape", self, self.builder.vector(sizes), **zero)

    def unsqueeze(self, *axes: int) -> Value:
        return self._with_axes("Unsqueeze", axes, since=13)

    def sum(self, *axes: int, keep: bool = True) -> Value:
        return self._with_axes("ReduceSum", axes, since=13, keepdims=int(keep))

    def max(self, *axes: int, keep: bool = True) -> Value:
        return self._with_axes("ReduceMax", axes, since=18, keepdims=int(keep))

    def squeeze(self, axis: int) -> Value:
        return self._with_axes("Squeeze", [axis], since=13)

    def indices(self) -> Value:
        """0, 1, ... up to this size."""
        return self.builder.op("Range", 0, self.squeeze(0), 1)

    def _with_axes(self, op_type: str, axes: Sequence[int], since: int, **attributes: int) -> Value:
        if self.builder.opset >= since:
            return self.builder.op(op_type, self, axes, **attributes)
        return self.builder.op(op_type, self, axes=list(axes), **attributes)


class Builder:
    """Collects the nodes that replace one plugin node."""

    def __init__(self, opset: int, names: Iterator[str]) -> None:
        self.opset = opset
        self.nodes: list[NodeProto] = []
        self._names = names
        self._known: dict[bytes, Value] = {}

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> Value:
        """Appends a node, unless an equal one exists."""
        node = helper.make_node(op_type, [self._value(x).name for x in inputs], [], **attributes)
        key = node.SerializeToString()
        if key not in self._known:
            node.name = next(self._names)
            node.output.append(node.name)
            self.nodes.append(node)
            self._known[key] = Value(self, node.name)
        return self._known[key]

    def vector(self, sizes: Sequence[Size]) -> Value:
        """The sizes as one INT64 tensor."""
        return self.op("Concat", *(s if isinstance(s, Value) else [s] for s in sizes), axis=0)

    def copy(self, node: NodeProto, inputs: Sequence[Value]) -> list[Value]:
        """Appends a copy of `node` with other inputs, and returns its outputs."""
        copy = NodeProto()
        copy.CopyFrom(node)
        copy.input[:] = [value.name for value in inputs]
        copy.output[:] = [next(self._names) for _ in node.output]
        self.nodes.append(copy)
        return [Value(self, name) for name in copy.output]

    def name(self, value: Value, name: str) -> None:
        """Makes `value` available under `name`."""
        self.nodes.append(helper.make_node("Identity", [value.name], [name], next(self._names)))

    def _value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, np.ndarray):
            operand = np.array(operand, np.float32 if isinstance(operand, float) else np.int64)
        return self.op("Constant", value=numpy_helper.from_array(operand))
