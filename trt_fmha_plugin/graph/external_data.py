"""Tensors whose bytes lie in a file beside the model: finding, checking and copying them."""

from __future__ import annotations

import errno
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import TensorProto

from trt_fmha_plugin.errors import InputError

_PAGE = 4096
_CHUNK = 8 << 20
_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}


def is_external(tensor: TensorProto) -> bool:
    """Whether the tensor's bytes are in another file."""
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def byte_size(tensor: TensorProto) -> int:
    """The bytes that the tensor's shape and type call for."""
    try:
        bits = _PACKED_BITS.get(TensorProto.DataType.Name(tensor.data_type))
        bits = bits or 8 * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    except (KeyError, ValueError) as error:
        raise InputError(
            f"tensor {tensor.name!r} has the unknown type {tensor.data_type}: upgrade onnx"
        ) from error
    return -(-math.prod(tensor.dims) * bits // 8)


def data_path(model: Path, number: int = 0) -> Path:
    """One of the names for a model's data. ONNX stores it as UTF-8, so other bytes are dropped."""
    name = os.fsencode(model.name).decode(errors="ignore")
    suffix = f".{number}.data" if number else ".data"
    return model.with_name(os.fsdecode(f"{name}{suffix}".encode()))


def relocate(tensor: TensorProto, name: str) -> None:
    """Points an external tensor at the same bytes of another file."""
    for entry in tensor.external_data:
        if entry.key == "location":
            entry.value = os.fsencode(name).decode()


@dataclass(frozen=True)
class Extent:
    """A range of bytes in a file."""

    path: Path
    offset: int
    length: int

    @classmethod
    def of(cls, tensor: TensorProto, folder: Path | None) -> Extent:
        """Where an external tensor lies. Raises InputError unless all of it is in `folder`."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        about = f"the external data of tensor {tensor.name!r}"
        if folder is None:
            raise InputError(f"{about} cannot be found: pass the model's path, not its contents")
        if os.path.isabs(location) or ".." in Path(location).parts or "\0" in location:
            raise InputError(
                f"{about}, {location!r}, leaves the model's folder: "
                "save the model again with its data beside it"
            )
        path, needed = folder / os.fsdecode(location.encode()), byte_size(tensor)
        if not os.path.isfile(path):
            raise InputError(f"{about} is missing: put {location!r} beside the model")
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
        except ValueError:
            offset = length = -1
        if min(offset, length) < 0 or length != needed:
            raise InputError(f"{about} has a wrong offset or length: export the model again")
        if offset + length > path.stat().st_size:
            raise InputError(
                f"{about} ends past the end of {path}, which is truncated: copy it again"
            )
        return cls(path, offset, length)

    def copy_to(self, target: BinaryIO, start: int) -> None:
        """Copies the bytes to `start` in `target` without holding them in memory."""
        target.flush()
        end = self.offset + self.length
        with self.path.open("rb", buffering=0) as source:
            position = _skip_hole(source.fileno(), self.offset, end)
            while position < end:
                count = min(_CHUNK, end - position)
                destination = start + position - self.offset
                copied = _copy(source.fileno(), target.fileno(), count, position, destination)
                if copied == 0:
                    raise InputError(f"{self.path} shrank while it was being read: try again")
                position = _skip_hole(source.fileno(), position + copied, end)


def _skip_hole(descriptor: int, position: int, end: int) -> int:
    try:
        return os.lseek(descriptor, position, os.SEEK_DATA)
    except OSError as error:
        return end if error.errno == errno.ENXIO else position


def _copy(source: int, target: int, count: int, source_offset: int, target_offset: int) -> int:
    try:
        # Shares the blocks on file systems that can, and otherwise copies inside the kernel.
        return os.copy_file_range(source, target, count, source_offset, target_offset)
    except (AttributeError, OSError):
        return os.pwrite(target, os.pread(source, count, source_offset), target_offset)


def append(tensor: TensorProto, folder: Path | None, target: BinaryIO, location: str) -> None:
    """Moves a tensor's bytes to the end of `target`, and points the tensor there."""
    length = byte_size(tensor)
    alignment = _PAGE if length >= 16 * _PAGE else 64
    start = -(-target.seek(0, os.SEEK_END) // alignment) * alignment
    if is_external(tensor):
        Extent.of(tensor, folder).copy_to(target, start)
    else:
        if not tensor.HasField("raw_data"):
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
            )
        target.seek(start)
        target.write(tensor.raw_data)
    target.truncate(start + length)
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", start), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
