"""The little of the CUDA driver that the package needs, so that no framework is required."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy the names of BF16 and FP8)
import numpy as np
import numpy.typing as npt

from trt_fmha_plugin.errors import InputError, UnavailableError
from trt_fmha_plugin.runtime import _dlpack


@functools.cache
def _load_driver() -> tuple[Any, str | None]:
    """The bindings of an initialised driver, or why there is none."""
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except Exception as error:  # the type for a missing libcuda differs between releases
        reason = str(error).strip().partition("\n")[0]
        return None, f"the CUDA driver cannot be loaded ({reason})"
    if status != 0:
        return None, f"the CUDA driver found no usable GPU ({status.name})"
    return driver, None


def unavailable_reason() -> str | None:
    """Why no GPU can be used, or None if one can."""
    return _load_driver()[1]


def gpu_available() -> bool:
    """Whether there is a CUDA driver and a GPU."""
    return unavailable_reason() is None


def driver() -> Any:
    """``cuda.bindings.driver``, initialised. Raises UnavailableError without a GPU."""
    bindings, reason = _load_driver()
    if reason is not None:
        raise UnavailableError(f"this needs an NVIDIA GPU, but {reason}: check nvidia-smi")
    return bindings


def call(function: str, *arguments: Any) -> Any:
    """Calls a driver function, and returns its result, if any, without the status."""
    status, *results = getattr(driver(), function)(*arguments)
    if status != 0:
        raise UnavailableError(f"the GPU reported {status.name} in {function}")
    return results[0] if len(results) == 1 else tuple(results)


@functools.cache
def _primary_context(device: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))


def ensure_context() -> Any:
    """Returns the thread's context, after making it the first GPU's primary one if it has none."""
    context = call("cuCtxGetCurrent")
    if not int(context):
        context = _primary_context(0)
        call("cuCtxSetCurrent", context)
    return context


class _Current:
    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        call("cuCtxPopCurrent")


_UNCHANGED = contextlib.nullcontext()


def on_device(device: int) -> contextlib.AbstractContextManager[None]:
    """Makes a GPU's primary context, the one that frameworks use, current for a while."""
    context = _primary_context(device)
    return _UNCHANGED if int(call("cuCtxGetCurrent")) == int(context) else _Current(context)


def synchronize() -> None:
    """Waits for all streams of the current context."""
    call("cuCtxSynchronize")


def is_capturing(stream: int) -> bool:
    """Whether the stream is being recorded into a CUDA graph."""
    return stream != 0 and int(call("cuStreamIsCapturing", stream)) != 0


@contextlib.contextmanager
def new_stream() -> Iterator[int]:
    """The handle of a stream in the current context."""
    stream = call("cuStreamCreate", 0)
    try:
        yield int(stream)
    finally:
        driver().cuStreamDestroy(stream)


def _elapsed(start: Any, end: Any) -> float:
    # cuda-bindings 13 binds only the form of this function that came with CUDA 12.8.
    elapsed, events = ctypes.c_float(), (ctypes.c_void_p(int(event)) for event in (start, end))
    if status := ctypes.CDLL("libcuda.so.1").cuEventElapsedTime(ctypes.byref(elapsed), *events):
        name = driver().CUresult(status).name
        raise UnavailableError(f"the GPU reported {name} in cuEventElapsedTime")
    return elapsed.value


def milliseconds(stream: int, launch: Callable[[], None], runs: int) -> float:
    """The GPU's mean time for the work that each call of ``launch`` puts on the stream."""
    start, end = call("cuEventCreate", 0), call("cuEventCreate", 0)
    try:
        call("cuEventRecord", start, stream)
        for _ in range(runs):
            launch()
        call("cuEventRecord", end, stream)
        call("cuEventSynchronize", end)
        return _elapsed(start, end) / runs
    finally:
        driver().cuEventDestroy(start)
        driver().cuEventDestroy(end)


def _free(context: Any, pointer: int) -> None:
    """The garbage collector may call this while a graph is captured, which it must not spoil."""
    relaxed = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    # After a fault in a kernel the context is unusable, and its memory goes with it.
    with contextlib.suppress(UnavailableError), _Current(context):
        mode = call("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            call("cuMemFree", pointer)
        finally:
            call("cuThreadExchangeStreamCaptureMode", mode)


class DeviceArray:
    """A contiguous, uninitialised array on the current GPU. Frameworks take it through DLPack.

    Reading it, exporting it and freeing it each wait for all work on the GPU.
    """

    def __init__(self, shape: Sequence[int], dtype: npt.DTypeLike) -> None:
        self.shape = tuple(int(size) for size in shape)
        self.dtype = np.dtype(dtype)
        if min(self.shape, default=0) < 0:
            raise InputError(f"the shape {list(self.shape)} has a negative size")
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self._context = ensure_context()
        self.device = int(call("cuCtxGetDevice"))
        self.pointer = int(call("cuMemAlloc", max(self.nbytes, 1)))
        weakref.finalize(self, _free, self._context, self.pointer).atexit = False

    @classmethod
    def from_numpy(cls, array: npt.NDArray[Any]) -> DeviceArray:
        """Copies an array to the GPU. It is ready for any stream on return."""
        source = np.asarray(array, order="C")
        result = cls(source.shape, source.dtype)
        if result.nbytes:
            call("cuMemcpyHtoD", result.pointer, source.ctypes.data, result.nbytes)
            call("cuStreamSynchronize", 0)
        return result

    def to_numpy(self) -> npt.NDArray[Any]:
        """Copies the array from the GPU."""
        result = np.empty(self.shape, self.dtype)
        with _Current(self._context):
            synchronize()
            if self.nbytes:
                call("cuMemcpyDtoH", result.ctypes.data, self.pointer, self.nbytes)
        return result

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a DeviceArray is exported only in place: use to_numpy() to copy it")
        if stream != -1:
            with _Current(self._context):
                synchronize()
        return _dlpack.make_capsule(self, self.pointer, self.shape, self.dtype, self.device)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"
