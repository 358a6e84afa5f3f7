"""The values of small tensors, such as shapes and scale factors."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto

from trt_fmha_plugin.graph.scope import Node, kind
from trt_fmha_plugin.graph.symbolic.facts import (
    FLOATS,
    WIDE_INTEGERS,
    Call,
    Data,
    Info,
    Unknown,
    poly_array,
    sizes,
)
from trt_fmha_plugin.graph.symbolic.poly import ONE, ZERO, Number, Poly, product
from trt_fmha_plugin.graph.symbolic.shapes import python_slice, slice_ranges

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_WHOLE = (*WIDE_INTEGERS, TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8)
ARITHMETIC: dict[str, Callable[[Poly, Poly], Poly]] = {
    "Add": operator.add,
    "Sum": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
}
# Each comparison as `sign * (left - right) - margin >= 0` for integers.
ORDERINGS = {"Greater": (1, 1), "GreaterOrEqual": (1, 0), "Less": (-1, 1), "LessOrEqual": (-1, 0)}
NUMPY: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sum": lambda *terms: sum(terms),
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Mod": np.mod,
    "Pow": np.float_power,
    "Min": np.minimum,
    "Max": np.maximum,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Log": np.log,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Reciprocal": lambda x: np.divide(1, x),
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Not": np.logical_not,
    "Where": lambda condition, yes, no: yes if condition else no,
    "Cast": lambda x: x,
    "CastLike": lambda x: x,
}


def is_small(info: Info) -> bool:
    """Whether a tensor's values are worth following."""
    lengths = [dim.size for dim in info.shape or ()]
    if info.shape is None or None in lengths:
        return False
    elements = math.prod(length or 0 for length in lengths)
    return elements <= 4 if info.dtype in FLOATS else elements <= 32 and info.dtype in _WHOLE


def rounded(number: Any, dtype: int) -> Number:
    """The number as a tensor of this type would hold it."""
    if not dtype or (dtype not in FLOATS and not math.isfinite(number)):
        raise Unknown
    with np.errstate(all="ignore"):
        held = np.array(number).astype(onnx.helper.tensor_dtype_to_np_dtype(dtype))
    return float(held) if dtype in FLOATS else int(held)


def fill_of(node: Node) -> Poly:
    """The value that a ConstantOfShape repeats."""
    fill = node.attrs.get("value")
    return ZERO if fill is None else Poly(fill.values.item() + 0)


def fold(call: Call, output: Info) -> NDArray[Any]:
    """The values of a node's first output, or of any of a Split's. Raises Unknown."""
    op, shape = kind(call.node), sizes(output.dims)
    if op == "Shape":
        return poly_array(
            call.dims()[call.node.attrs.get("start") : call.node.attrs.get("end")], shape
        )
    if op == "Size":
        return poly_array([product(call.dims())], shape)
    if op == "ConstantOfShape":
        return poly_array([fill_of(call.node)] * math.prod(shape), shape)
    arrays = [info.value for info in call.inputs]
    if arrays[0] is None:
        raise Unknown
    if op in RESHAPES:
        return arrays[0].reshape(shape)
    if op == "Expand":
        return np.broadcast_to(arrays[0], shape)
    if op == "Transpose":
        return arrays[0].transpose(call.node.attrs.get("perm"))
    if op == "Gather":
        picked = np.take(arrays[0], call.integers(1) or [], call.axis())
        return picked.reshape(shape)
    if op == "Slice":
        key = [slice(None)] * len(shape)
        for axis, start, stop, step in slice_ranges(call):
            first, last = sizes([start, stop])
            key[axis] = python_slice(arrays[0].shape[axis], first, last, step)
        return arrays[0][tuple(key)]
    if op == "Split" and output.offsets is not None:
        starts = sizes(output.offsets)
        return arrays[0][tuple(slice(n, n + size) for n, size in zip(starts, shape, strict=True))]
    if op == "ReduceProd" and math.prod(shape) == 1:
        return poly_array([product(call.values(0))], shape)
    known = [array for array in (arrays[:1] if op == "CastLike" else arrays) if array is not None]
    if op != "CastLike" and len(known) < len(arrays):
        raise Unknown
    if op == "Range":
        return poly_array([known[0].item() + known[2].item() * n for n in range(shape[0])], shape)
    if op == "Concat":
        return np.concatenate(known, call.axis())
    if op not in NUMPY:
        raise Unknown
    columns = [np.broadcast_to(array, shape).flat for array in known]
    return poly_array(
        [_element(call, output.dtype, row) for row in zip(*columns, strict=True)], shape
    )


def fold_numbers(node: Node, dtype: int, numbers: list[Any]) -> Poly:
    """An element-wise operator on constants."""
    op = kind(node)
    if op not in NUMPY or (op in ("Div", "Mod") and numbers[1] == 0):
        raise Unknown
    function = np.fmod if node.attrs.get("fmod") else NUMPY[op]
    with np.errstate(all="ignore"):
        if op in ("Min", "Max"):
            return Poly(rounded(functools.reduce(function, numbers), dtype))
        value = function(*numbers)
    if math.isnan(value):
        raise Unknown
    return Poly(rounded(value, dtype))


def _element(call: Call, dtype: int, operands: tuple[Poly, ...]) -> Poly:
    numbers = [operand.number for operand in operands]
    if None not in numbers:
        return fold_numbers(call.node, dtype, numbers)
    op = call.node.op
    if op == "Where" and numbers[0] is not None:
        return operands[1] if numbers[0] else operands[2]
    if all(info.dtype in WIDE_INTEGERS for info in call.inputs):
        exact = _integer_element(op, dtype, operands)
        if exact is not None and len(exact.terms) <= 16:
            return exact
        if op == "Equal" and _is_test_of_shape(call, *operands):
            return ZERO
    data = any(isinstance(symbol, Data) for operand in operands for symbol in operand.symbols)
    keeps_sign = op in ("Div", "Mod", "Min", "Max", "Where")
    positive = keeps_sign and all(x.never_negative() for x in operands[op == "Where" :])
    origin = (op, dtype, repr(call.node.attrs), *operands)
    return call.lengths.symbol(*origin, signed=not positive, data=data)


def _integer_element(op: str, dtype: int, operands: tuple[Poly, ...]) -> Poly | None:
    if len(operands) == 1 or op == "CastLike":
        if op.startswith("Cast") and dtype in WIDE_INTEGERS:
            return operands[0]
        return -operands[0] if op == "Neg" else None
    if len(operands) != 2:
        return None
    left, right = operands
    if op in ARITHMETIC:
        return ARITHMETIC[op](left, right)
    if op == "Div":
        return left.divide(right)
    if op == "Mod":
        return None if left.divide(right) is None else ZERO
    if op in ORDERINGS:
        sign, margin = ORDERINGS[op]
        gap = (left - right) * sign - margin
        return ONE if gap.never_negative() else ZERO if (-gap - 1).never_negative() else None
    for low, high in ((left, right), (right, left)):
        if op == "Equal" and (high == low or (high - low - 1).never_negative()):
            return ONE if high == low else ZERO
        if op in ("Min", "Max") and (high - low).never_negative():
            return low if op == "Min" else high
    return None


def _is_test_of_shape(call: Call, left: Poly, right: Poly) -> bool:
    """A length such as S - 1 is not the -1 that Expand's shape is tested for."""
    is_length = not any(isinstance(symbol, Data) for symbol in left.symbols)
    return right == -1 and is_length and _grows(left) and len(call.values(0)) > 1


def _grows(poly: Poly) -> bool:
    """Whether it is never negative once every length in it is at least 1."""
    return poly.substitute({s: Poly(s) + 1 for s in poly.symbols}).never_negative()
