"""ONNX's element types and numpy's arrays in PyTorch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import helper
from torch import Tensor

_NAMES = (
    *("bool", "int8", "uint8", "int16", "int32", "int64"),
    *("float8_e4m3fn", "float16", "bfloat16", "float32", "float64"),
)
DTYPES: dict[int, torch.dtype] = {
    helper.np_dtype_to_tensor_dtype(np.dtype(name)): getattr(torch, name) for name in _NAMES
}


def type_name(tensor: Tensor) -> str:
    """The name that numpy has for its type."""
    return str(tensor.dtype).removeprefix("torch.")


def from_numpy(array: NDArray[Any], device: torch.device) -> Tensor:
    """A copy on the device. It goes as integers, since PyTorch knows no BF16 or FP8 arrays."""
    bits = np.require(array, requirements=["C", "W"]).view(f"i{array.itemsize}")
    return torch.from_numpy(bits).to(device, copy=True).view(getattr(torch, array.dtype.name))


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """A copy on the host."""
    bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    copy = bits.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return np.asarray(copy.numpy().view(type_name(tensor)))


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    """Raises MemoryError if the GPU is too full for a tensor, or for the driver's own needs."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "CUDA error: out of memory" in str(error):
            raise MemoryError from error
        raise
