"""TensorRT's plain structs as ctypes, shared by the host and the library's queries."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping, Sequence

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.operators import Attribute

MAX_RANK = 8

_DATA_TYPES = {
    "float32": 0,
    "float16": 1,
    "int8": 2,
    "int32": 3,
    "bool": 4,
    "uint8": 5,
    "float8_e4m3fn": 6,
    "bfloat16": 7,
    "int64": 8,
}
_DTYPE_NAMES = {code: name for name, code in _DATA_TYPES.items()}

_FLOAT32, _FLOAT64, _INT32, _CHAR, _INT64 = 1, 2, 5, 6, 10
_SCALAR_FORMATS = {_FLOAT32: "f", _INT32: "i"}

# The ONNX parser uses these to find the creator, and does not pass them on.
_LOOKUP_ATTRIBUTES = ("plugin_version", "plugin_namespace")


class Dims(ctypes.Structure):
    _fields_ = (("rank", ctypes.c_int32), ("sizes", ctypes.c_int64 * MAX_RANK))


class PluginTensorDesc(ctypes.Structure):
    _fields_ = (
        ("dims", Dims),
        ("type", ctypes.c_int32),
        ("format", ctypes.c_int32),
        ("scale", ctypes.c_float),
    )


class DynamicPluginTensorDesc(ctypes.Structure):
    _fields_ = (("desc", PluginTensorDesc), ("min", Dims), ("max", Dims), ("opt", Dims))


class PluginField(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.POINTER(ctypes.c_char)),
        ("type", ctypes.c_int32),
        ("length", ctypes.c_int32),
    )


class PluginFieldCollection(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int32), ("fields", ctypes.POINTER(PluginField)))


def data_type(dtype: str) -> int:
    """TensorRT's DataType for a numpy type's name."""
    if dtype not in _DATA_TYPES:
        raise InputError(f"TensorRT has no type {dtype!r}: use one of {', '.join(_DATA_TYPES)}")
    return _DATA_TYPES[dtype]


def dtype_name(code: int) -> str:
    """The inverse of data_type."""
    return _DTYPE_NAMES[code]


def dims(shape: Sequence[int]) -> Dims:
    """A shape as Dims. ctypes would wrap a size that is too large in silence."""
    if len(shape) > MAX_RANK or not all(-1 <= size < 2**63 for size in shape):
        raise InputError(
            f"{list(shape)} is not a shape: give up to {MAX_RANK} sizes that fit in 63 bits"
        )
    return Dims(len(shape), tuple(shape))


def dims_array(shapes: Sequence[Sequence[int]]) -> ctypes.Array[Dims]:
    """Shapes of tensors that exist, so without dynamic axes."""
    for shape in shapes:
        if min(shape, default=0) < 0:
            raise InputError(f"the shape {list(shape)} has a negative size: give every axis's size")
    return (Dims * len(shapes))(*map(dims, shapes))


def to_text(value: Attribute | bytes) -> str:
    """An attribute's text; ONNX stores strings as bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def to_fields(attributes: Mapping[str, Attribute | bytes]) -> PluginFieldCollection:
    """A node's attributes as plugin fields. The result keeps its data alive."""
    fields = [
        _to_field(name, value)
        for name, value in attributes.items()
        if name not in _LOOKUP_ATTRIBUTES
    ]
    return PluginFieldCollection(len(fields), (PluginField * len(fields))(*fields))


def _to_field(name: str, value: Attribute | bytes) -> PluginField:
    # Numbers go in 64 bits, so that the plugin sees and refuses one that is out of range.
    if isinstance(value, str | bytes):
        data, kind = to_text(value).encode() + b"\0", _CHAR
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        data, kind = struct.pack("q", value), _INT64
    elif isinstance(value, float):
        data, kind = struct.pack("d", value), _FLOAT64
    else:
        raise InputError(f"attribute {name!r} is {value!r}: give one 32-bit int, float or string")
    buffer = ctypes.create_string_buffer(data)
    return PluginField(name.encode(), buffer, kind, len(data) if kind == _CHAR else 1)


def from_fields(collection: PluginFieldCollection) -> dict[str, Attribute]:
    """The values of serialised fields, which are strings, INT32 or FLOAT32."""
    return {
        field.name.decode(): (
            field.data[: field.length].rstrip(b"\0").decode()
            if field.type == _CHAR
            else struct.unpack(_SCALAR_FORMATS[field.type], field.data[:4])[0]
        )
        for field in collection.fields[: collection.count]
    }
