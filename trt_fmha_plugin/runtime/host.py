"""Runs one plugin node without TensorRT, through a host that makes TensorRT's calls in its order.

Everything short of ``enqueue`` works without a GPU. What the plugin refuses raises InputError with
the reason that it logged.
"""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.operators import Attribute
from trt_fmha_plugin.runtime import _abi, cuda
from trt_fmha_plugin.runtime.library import HOST_LIBRARY, library_path, load_library

Shapes = Sequence[Sequence[int]]

_UNBOUNDED = 2**31 - 1
# A workspace up to this size is taken at its bound. A larger one follows the shapes.
_SMALL_WORKSPACE = 2**26


@dataclass(frozen=True)
class TensorDesc:
    """A numpy type's name, and a shape in which -1 is a dynamic axis."""

    dtype: str
    shape: tuple[int, ...]


@functools.cache
def _host() -> ctypes.CDLL:
    library = load_library(HOST_LIBRARY)
    pointer, text = ctypes.c_void_p, ctypes.c_char_p
    signatures: dict[str, tuple[Any, list[Any]]] = {
        "CreateLayer": (text, [pointer, text, text, text, text, pointer, pointer, ctypes.c_int32]),
        "DestroyLayer": (None, [pointer]),
        "OutputCount": (ctypes.c_int32, [pointer]),
        "WorkspaceBytes": (ctypes.c_size_t, [pointer]),
        "WorkspaceBytesFor": (text, [pointer] * 3),
        "SerializedFields": (ctypes.POINTER(_abi.PluginFieldCollection), [pointer]),
        "Outputs": (text, [pointer] * 3),
        "CreateContext": (text, [pointer] * 2),
        "DestroyContext": (None, [pointer]),
        "SetShapes": (text, [pointer] * 2),
        "Enqueue": (text, [pointer] * 5),
    }
    for name, (result, arguments) in signatures.items():
        function = getattr(library, f"trtHost{name}")
        function.restype, function.argtypes = result, arguments
    return library


def _check(reason: bytes | None) -> None:
    if reason is not None:
        raise InputError(_abi.to_text(reason))


def _check_count(what: str, given: Sequence[Any], wanted: int) -> None:
    if len(given) != wanted:
        raise InputError(f"{len(given)} {what} are given, but the layer needs {wanted}")


def _profile(tensor: TensorDesc, largest: Sequence[int] | None) -> _abi.DynamicPluginTensorDesc:
    shape = tensor.shape
    if largest is None:
        declared, largest = shape, [_UNBOUNDED if size < 0 else size for size in shape]
    else:
        _check_count(f"maximum sizes for the shape {list(shape)}", largest, len(shape))
        declared = (-1,) * len(shape)
    return _abi.DynamicPluginTensorDesc(
        desc=_abi.PluginTensorDesc(_abi.dims(declared), _abi.data_type(tensor.dtype), 0, -1.0),
        min=_abi.dims([max(size, 0) for size in declared]),
        max=_abi.dims(largest),
        opt=_abi.dims([abs(size) for size in shape]),
    )


class Layer:
    """An engine of one node: built, serialised and deserialised.

    An axis of -1 may have any size at run time, and the others are fixed. With ``max_shapes`` (one
    per input), every axis may instead have any size up to its maximum.
    """

    def __init__(
        self,
        op_type: str,
        attributes: Mapping[str, Attribute | bytes],
        inputs: Sequence[TensorDesc],
        *,
        max_shapes: Shapes | None = None,
    ) -> None:
        self.inputs = tuple(inputs)
        if max_shapes is not None:
            _check_count("maximum shapes", max_shapes, len(inputs))
        profiles = [
            _profile(tensor, None if max_shapes is None else max_shapes[index])
            for index, tensor in enumerate(inputs)
        ]
        version = attributes.get("plugin_version", operators.PLUGIN_VERSION)
        namespace = attributes.get("plugin_namespace", operators.PLUGIN_NAMESPACE)
        self._handle = ctypes.c_void_p()
        _check(
            _host().trtHostCreateLayer(
                ctypes.byref(self._handle),
                os.fsencode(library_path()),
                *(_abi.to_text(text).encode() for text in (op_type, version, namespace)),
                ctypes.byref(_abi.to_fields(attributes)),
                (_abi.DynamicPluginTensorDesc * len(profiles))(*profiles),
                len(profiles),
            )
        )
        weakref.finalize(self, _host().trtHostDestroyLayer, self._handle).atexit = False
        self.output_count: int = _host().trtHostOutputCount(self._handle)
        self.workspace_bytes: int = _host().trtHostWorkspaceBytes(self._handle)

    def serialized_fields(self) -> dict[str, Attribute]:
        """What an engine would store for this node."""
        return _abi.from_fields(_host().trtHostSerializedFields(self._handle).contents)

    def output_descs(self, input_shapes: Shapes) -> list[TensorDesc]:
        """The outputs for these inputs, from the expressions that the plugin gave at build time."""
        outputs = (_abi.PluginTensorDesc * self.output_count)()
        _check(_host().trtHostOutputs(self._handle, self._dims(input_shapes), outputs))
        return [
            TensorDesc(_abi.dtype_name(output.type), tuple(output.dims.sizes[: output.dims.rank]))
            for output in outputs
        ]

    def workspace_bytes_for(self, input_shapes: Shapes) -> int:
        """Enough for these shapes. ``workspace_bytes`` is for all, and is vast if it grows with an
        axis that has no maximum."""
        size = ctypes.c_size_t()
        dims = self._dims(input_shapes)
        _check(_host().trtHostWorkspaceBytesFor(self._handle, dims, ctypes.byref(size)))
        return size.value

    def create_context(self, *, own_workspace: bool = True) -> Context:
        """Attaches a copy of the plugin to the current GPU, if there is one.

        The TRT_FMHA_* variables are read now. Without ``own_workspace``, each ``enqueue`` must be
        given the memory of ``workspace_bytes_for``.
        """
        return Context(self, own_workspace)

    def _dims(self, input_shapes: Shapes) -> ctypes.Array[_abi.Dims]:
        _check_count("input shapes", input_shapes, len(self.inputs))
        return _abi.dims_array(input_shapes)


class Context:
    """An execution context. As in TensorRT, it serves one thread and one stream at a time."""

    def __init__(self, layer: Layer, own_workspace: bool = True) -> None:
        self.layer = layer
        if cuda.gpu_available():
            cuda.ensure_context()
        self._handle = ctypes.c_void_p()
        _check(_host().trtHostCreateContext(ctypes.byref(self._handle), layer._handle))
        weakref.finalize(self, _host().trtHostDestroyContext, self._handle).atexit = False
        self._shapes: tuple[tuple[int, ...], ...] | None = None
        self._inputs = (ctypes.c_void_p * len(layer.inputs))()
        self._outputs = (ctypes.c_void_p * layer.output_count)()
        self._owns_workspace = own_workspace and cuda.gpu_available()
        # The last is in use. A captured graph may still use the others.
        self._workspaces: list[cuda.DeviceArray] = []
        if self._owns_workspace and layer.workspace_bytes <= _SMALL_WORKSPACE:
            self._reserve(layer.workspace_bytes)

    def _reserve(self, size: int) -> None:
        held = self._workspaces[-1].nbytes if self._workspaces else 0
        if size > held:
            self._workspaces.append(cuda.DeviceArray([max(size, 2 * held)], "uint8"))

    def set_shapes(self, input_shapes: Shapes) -> None:
        """Tells the plugin of new shapes, which it checks. ``enqueue`` does this itself."""
        shapes = tuple(map(tuple, input_shapes))
        if shapes != self._shapes:
            self._shapes = None
            _check(_host().trtHostSetShapes(self._handle, self.layer._dims(shapes)))
            if self._owns_workspace:
                self._reserve(self.layer.workspace_bytes_for(shapes))
            self._shapes = shapes

    def enqueue(
        self,
        input_shapes: Shapes,
        input_pointers: Sequence[int],
        output_pointers: Sequence[int],
        stream: int = 0,
        workspace: int | None = None,
    ) -> None:
        """Launches on a CUDA stream, given by its handle. It may be captured into a graph."""
        self.set_shapes(input_shapes)
        _check_count("input addresses", input_pointers, len(self._inputs))
        _check_count("output addresses", output_pointers, len(self._outputs))
        self._inputs[:] = list(input_pointers)
        self._outputs[:] = list(output_pointers)
        if workspace is None and self._workspaces:
            workspace = self._workspaces[-1].pointer
        reason = _host().trtHostEnqueue(
            self._handle, self._inputs, self._outputs, workspace, int(stream)
        )
        if reason is not None:
            self._shapes = None
            _check(reason)

    def run(self, arrays: Sequence[npt.NDArray[Any]]) -> list[npt.NDArray[Any]]:
        """Copies the inputs to the GPU, runs the node, and returns copies of its outputs."""
        arrays = [np.asarray(array) for array in arrays]
        shapes = [array.shape for array in arrays]
        self.set_shapes(shapes)
        for index, (array, tensor) in enumerate(zip(arrays, self.layer.inputs, strict=True)):
            if array.dtype != np.dtype(tensor.dtype):
                raise InputError(
                    f"input {index} is {array.dtype}, but the layer was built for {tensor.dtype}"
                )
        inputs = [cuda.DeviceArray.from_numpy(array) for array in arrays]
        outputs = [cuda.DeviceArray(d.shape, d.dtype) for d in self.layer.output_descs(shapes)]
        self.enqueue(shapes, [a.pointer for a in inputs], [a.pointer for a in outputs])
        return [output.to_numpy() for output in outputs]
