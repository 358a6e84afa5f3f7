"""How attention() reads, copies and allocates the arrays of the caller's framework."""

from __future__ import annotations

import sys
from typing import Any

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.runtime import _dlpack, cuda
from trt_fmha_plugin.runtime._dlpack import View


class Framework:
    """Any producer of DLPack arrays. Nothing is known of its allocator, so each call waits."""

    pools_memory = False  # whether `empty` is cheap

    def __init__(self, q: Any, stream: int | None, first: str = "q") -> None:
        self._first = first  # the name of `q`
        self.device = self._device_of(first, q)
        self._namespace = sys.modules.get(type(q).__module__.partition(".")[0])
        if hasattr(q, "__array_namespace__"):
            self._namespace = q.__array_namespace__()
        if stream is None:
            cupy = sys.modules.get("cupy")
            from_cupy = cupy is not None and isinstance(q, cupy.ndarray)
            stream = cupy.cuda.get_current_stream(self.device).ptr if cupy and from_cupy else 0
        self.stream = int(stream)

    def view(self, name: str, array: Any) -> View:
        """Makes the stream wait for whatever still writes the array."""
        if (device := self._device_of(name, array)) != self.device:
            raise InputError(
                f"{name} is on GPU {device}, but {self._first} is on GPU {self.device}: move it"
            )
        return _dlpack.read_capsule(array.__dlpack__(stream=self.stream or _dlpack.LEGACY_STREAM))

    def copy(self, name: str, view: View, dtype: str, *, as_mask: bool = False) -> View:
        """A contiguous, aligned copy in this type."""
        raise InputError(
            f"{name} is {view.dtype} with the shape {list(view.shape)} and the strides "
            f"{list(view.strides)}, which cannot be read in place: give a contiguous {dtype} copy"
        )

    def empty(self, shape: tuple[int, ...], dtype: str) -> View:
        """A new contiguous array."""
        array = cuda.DeviceArray(shape, dtype)
        strides = _dlpack.dense_strides(shape)
        return View(array.pointer, dtype, array.dtype.itemsize, shape, strides, array)

    def is_capturing(self) -> bool:
        """Whether launches are recorded into a CUDA graph, which allocating and waiting forbid."""
        if cuda.is_capturing(self.stream):
            raise InputError(
                "the stream is being captured into a CUDA graph, which attention() allows for "
                "torch tensors only: call it outside the capture"
            )
        return False

    def finish(self, outputs: list[View]) -> list[Any]:
        """The results as the caller's kind of array, once the launches are made."""
        cuda.call("cuStreamSynchronize", self.stream)
        adopt = getattr(self._namespace, "from_dlpack", lambda array: array)
        return [adopt(view.owner) for view in outputs]

    @staticmethod
    def _device_of(name: str, array: Any) -> int:
        if not hasattr(array, "__dlpack_device__"):
            raise InputError(f"{name} is a {type(array).__name__}: give a GPU array with DLPack")
        kind, device = array.__dlpack_device__()
        if kind not in (_dlpack.CUDA, _dlpack.CUDA_MANAGED):
            raise InputError(f"{name} is not in an NVIDIA GPU's memory: move it there")
        return int(device)


class Torch(Framework):
    """PyTorch. Its allocator follows its current stream, so nothing waits."""

    pools_memory = True

    def __init__(self, q: Any, stream: int | None, first: str = "q") -> None:
        self._first = first
        self._torch = sys.modules["torch"]
        if not q.is_cuda:
            raise InputError(f"{first} is on the device '{q.device}': move it to an NVIDIA GPU")
        self._torch_device = q.device
        self.device = self._torch_device.index
        self.stream = current_stream(self._torch, self.device)
        if stream is not None and stream != self.stream:
            raise InputError(
                "torch tensors run on torch's current stream: leave out 'stream', and call inside "
                "'with torch.cuda.stream(...)'"
            )

    def view(self, name: str, array: Any) -> View:
        if not isinstance(array, self._torch.Tensor):
            raise InputError(
                f"{name} is a {type(array).__name__}: give a torch tensor, like {self._first}"
            )
        if array.device != self._torch_device:
            raise InputError(
                f"{name} is on {array.device}, but {self._first} is on {self._torch_device}: "
                "move it"
            )
        dtype = str(array.dtype).removeprefix("torch.")
        return View(
            array.data_ptr(), dtype, array.element_size(), tuple(array.shape), array.stride(), array
        )

    def copy(self, name: str, view: View, dtype: str, *, as_mask: bool = False) -> View:
        source = view.owner.detach().as_strided(view.shape, view.strides)
        if as_mask:
            source = source != 0
        elif view.dtype == "int64":
            source = source.clamp(-1, 2**31 - 1)
        result = self.empty(view.shape, dtype)
        result.owner.copy_(source)
        return result

    def empty(self, shape: tuple[int, ...], dtype: str) -> View:
        kind = getattr(self._torch, dtype)
        array = self._torch.empty(shape, dtype=kind, device=self._torch_device)
        return View(array.data_ptr(), dtype, kind.itemsize, shape, array.stride(), array)

    def is_capturing(self) -> bool:
        return cuda.is_capturing(self.stream)

    def finish(self, outputs: list[View]) -> list[Any]:
        return [view.owner for view in outputs]


def current_stream(torch: Any, device: int) -> int:
    """Its handle. Torch's compiler reads it by the first way, which makes no Stream object."""
    if read := getattr(torch._C, "_cuda_getCurrentRawStream", None):
        return int(read(device))
    return int(torch.cuda.current_stream(device).cuda_stream)


def framework_of(q: Any, stream: int | None, first: str = "q") -> Framework:
    """Imports no framework: one that made ``q`` is loaded already."""
    torch = sys.modules.get("torch")
    return (Torch if torch is not None and isinstance(q, torch.Tensor) else Framework)(
        q, stream, first
    )
