"""Python's operators for the tensors that a Builder makes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Union

from numpy.typing import NDArray
from onnx import TensorProto

if TYPE_CHECKING:
    from trt_fmha_plugin.graph.builder import Builder

# The size of an axis: known now, or an INT64 tensor of shape [1].
Size = Union["Value", int]
# A string is a tensor's name. An int becomes an INT64 constant, a float an FP32 one, and a list an
# INT64 vector.
Operand = Union["Value", str, int, float, Sequence[Union["Value", str, int]], NDArray[Any]]


@dataclass(frozen=True)
class Value:
    """A tensor's name, with the builder that its operators call.

    It is no string itself, because sorting names would then add nodes.
    """

    builder: Builder
    name: str

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: Operand) -> Value:
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.apply("Sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> Value:
        """Integers are rounded toward zero."""
        return self.apply("Div", other)

    def __matmul__(self, other: Operand) -> Value:
        return self.apply("MatMul", other)

    def __and__(self, other: Operand) -> Value:
        return self.apply("And", other)

    def __invert__(self) -> Value:
        return self.apply("Not")

    def __lt__(self, other: Operand) -> Value:
        return self.apply("Less", other)

    def __gt__(self, other: Operand) -> Value:
        return self.apply("Greater", other)

    def apply(self, op_type: str, *others: Operand, **attributes: Any) -> Value:
        """Any standard operator, with this as its first input."""
        return self.builder.value(self.builder.op(op_type, self, *others, **attributes))

    def equals(self, other: Operand) -> Value:
        return self.apply("Equal", other)

    def where(self, chosen: Operand, other: Operand) -> Value:
        return self.apply("Where", chosen, other)

    def clamp(self, low: Operand, high: Operand) -> Value:
        """Clip, which takes no integers before opset 12."""
        return (self < low).where(low, (self > high).where(high, self))

    def cast(self, element_type: int = TensorProto.FLOAT) -> Value:
        return self.apply("Cast", to=element_type)

    def take(self, indices: Operand, axis: int = 0) -> Value:
        return self.apply("Gather", indices, axis=axis)

    def size(self, axis: int) -> Value:
        return self.builder.value(self.builder.dim(self.name, axis))

    def indices(self) -> Value:
        """0, 1, ... up to this size."""
        return self.builder.value(self.builder.range(self.name))

    def slice(self, start: Size, end: Size, axis: int) -> Value:
        return self.builder.value(self.builder.slice(self.name, axis, start, end))

    def transpose(self, order: Sequence[int]) -> Value:
        return self.builder.value(self.builder.transpose(self.name, order))

    def reshape(self, sizes: Sequence[Size]) -> Value:
        """A size of 0 means 0, where the opset can say so."""
        return self.builder.value(self.builder.reshape(self.name, sizes, allow_zero=True))

    def squeeze(self, axis: int) -> Value:
        return self.builder.value(self.builder.squeeze(self.name, [axis]))

    def unsqueeze(self, *axes: int) -> Value:
        return self.builder.value(self.builder.unsqueeze(self.name, axes))

    def sum(self, *axes: int, keep: bool = True) -> Value:
        """Over these axes, or else over all."""
        return self.builder.value(self.builder.reduce("ReduceSum", self.name, axes, keep=keep))

    def max(self, *axes: int, keep: bool = True) -> Value:
        """Over these axes, or else over all."""
        return self.builder.value(self.builder.reduce("ReduceMax", self.name, axes, keep=keep))
