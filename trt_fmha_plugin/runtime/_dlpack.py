"""Reads and makes DLPack capsules of GPU arrays."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from trt_fmha_plugin.ops.operators import FP8

CUDA = 2
CUDA_MANAGED = 13
LEGACY_STREAM = 1  # DLPack's name for the default stream, whose handle is 0

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
_BFLOAT, _E4M3 = 4, 10
_BEYOND_NUMPY = {"bfloat16": _BFLOAT, FP8: _E4M3}


class _Tensor(ctypes.Structure):
    """DLTensor, which starts the struct that a "dltensor" capsule points to."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(slots=True)
class View:
    """Where an array's elements lie. Strides count elements; ``owner`` keeps the memory alive."""

    pointer: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    owner: Any


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a C-contiguous array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def read_capsule(capsule: Any) -> View:
    """The capsule is not consumed, so its producer frees it when the view dies."""
    tensor = _capsule_pointer(capsule, b"dltensor").contents
    kind = _KINDS.get(tensor.code, f"DLPack type {tensor.code} of width ")
    dtype = kind if kind == "bool" else f"{kind}{tensor.bits * tensor.lanes}"
    shape = tuple(tensor.shape[: tensor.rank])
    return View(
        pointer=(tensor.data or 0) + tensor.byte_offset,
        dtype=FP8 if (tensor.code, tensor.lanes) == (_E4M3, 1) else dtype,
        itemsize=tensor.bits // 8,
        shape=shape,
        strides=tuple(tensor.strides[: tensor.rank]) if tensor.strides else dense_strides(shape),
        owner=capsule,
    )


def make_capsule(
    owner: Any, pointer: int, shape: tuple[int, ...], dtype: np.dtype[Any], device: int
) -> Any:
    """A capsule of contiguous GPU memory, which keeps ``owner`` alive.

    NumPy exports a view of the address, which it never reads, and the device is then corrected.
    That leaves the deleter to NumPy's C code, which is safe on any thread and at exit.
    """
    code = _BEYOND_NUMPY.get(dtype.name)
    interface = {
        "version": 3,
        "data": (pointer, False),
        "shape": shape,
        "typestr": f"<u{dtype.itemsize}" if code else dtype.str,
    }
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    tensor = _capsule_pointer(capsule, b"dltensor").contents
    tensor.device_type, tensor.device_id = CUDA, device
    if code:
        tensor.code = code
    return capsule
