"""Adds standard operators to a scope, spelt as the model's opset requires."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from trt_fmha_plugin.graph.scope import Scope, result
from trt_fmha_plugin.graph.small_floats import FP8, FP8_OPSET, TRT_DOMAIN, TRT_PREFIX, held

# A tensor's name, or a number that stands for an INT64 scalar.
Value = str | int


class Builder:
    """Each method returns the name of a tensor. Equal requests share one node."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._opset = scope.document.opset
        self._made: dict[Hashable, Any] = {}

    def node(
        self, op: str, inputs: Sequence[Value], outputs: int, domain: str = "", /, **attrs: Any
    ) -> list[str]:
        """The outputs of a node of any domain."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        key = (op, tuple(names), outputs, repr(attrs))
        if key not in self._made:
            self._made[key] = self.scope.add_node(op, names, outputs, domain, **attrs)
        return [result(self._made[key], position) for position in range(outputs)]

    def op(self, op: str, *inputs: Value, **attrs: Any) -> str:
        """The output of a standard node."""
        return self.node(op, inputs, 1, **attrs)[0]

    def constant(self, value: Any, dtype: int = TensorProto.INT64) -> str:
        """A small stored tensor."""
        array = np.array(value, onnx.helper.tensor_dtype_to_np_dtype(dtype))
        key = (dtype, array.shape, array.tobytes())
        if key not in self._made:
            self._made[key] = self.scope.add_constant(array)
        return str(self._made[key])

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

    def vector(self, entries: Sequence[Value]) -> str:
        """An INT64 vector of numbers and one-element vectors."""
        if all(isinstance(entry, int) for entry in entries):
            return self.constant(entries)
        names = [entry if isinstance(entry, str) else self.constant([entry]) for entry in entries]
        return names[0] if len(names) == 1 else self.op("Concat", *names, axis=0)

    def dim(self, name: str, axis: int) -> str:
        """The length of an axis, as a one-element vector."""
        return self.op("Gather", self.op("Shape", name), self.constant([axis]))

    def range(self, length: Value) -> str:
        """0, 1, ... up to a number or a one-element vector."""
        return self.op(
            "Range", 0, self.squeeze(length, [0]) if isinstance(length, str) else length, 1
        )

    def reshape(self, name: str, shape: Sequence[Value]) -> str:
        """Reshape, with its meanings of 0 and -1."""
        return self.op("Reshape", name, self.vector(shape))

    def transpose(self, name: str, perm: Sequence[int]) -> str:
        """Transpose, unless nothing moves."""
        return name if list(perm) == sorted(perm) else self.op("Transpose", name, perm=list(perm))

    def slice(self, name: str, axis: int, start: Value, stop: Value) -> str:
        """A range of one axis."""
        return self.op("Slice", name, *(self.vector([value]) for value in (start, stop, axis)))

    def squeeze(self, name: str, axes: Sequence[int]) -> str:
        """Without these axes of length 1."""
        return self._with_axes("Squeeze", name, axes)

    def unsqueeze(self, name: str, axes: Sequence[int]) -> str:
        """With new axes of length 1 at these places."""
        return self._with_axes("Unsqueeze", name, axes)

    def reduce_sum(self, name: str, axis: int) -> str:
        """The sum over an axis, which is dropped."""
        return self._with_axes("ReduceSum", name, [axis], keepdims=0)

    def at_least(self, left: Value, right: Value) -> str:
        """`left >= right`, which has no operator before opset 12."""
        return self.op("Not", self.op("Less", left, right))

    def _step_type(self, step: float, narrow: int, wide: int) -> int:
        """The wide tensor's type, if a Q or DQ node can have the step in that; or else FP32."""
        takes_halves = narrow == FP8 or self._opset >= 19
        return wide if takes_halves and held(step, wide) == step else TensorProto.FLOAT

    def _convert(self, op: str, name: str, step: float, narrow: int, wide: int) -> str:
        inputs = [name, self.constant(step, wide)]
        if narrow == FP8 and self._opset < FP8_OPSET:
            return self.node(TRT_PREFIX + op, inputs, 1, TRT_DOMAIN)[0]
        return self.op(op, *inputs, self.constant(0, narrow))

    def _with_axes(self, op: str, name: str, axes: Sequence[int], **attrs: Any) -> str:
        if not axes:
            return name
        if self._opset < 13:
            return self.op(op, name, axes=list(axes), **attrs)
        return self.op(op, name, self.constant(axes), **attrs)
