"""Runs and times TensorRT engines.

Polygraphy's runner is not used: it needs a CUDA runtime library in a toolkit's folders, and a
machine may have only the driver and pip's packages.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from polygraphy.backend import trt as polygraphy_trt
from polygraphy.exception import PolygraphyException

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays, StrPath, check_input
from trt_fmha_plugin.graph.signature import Input, Shapes, check_feed
from trt_fmha_plugin.graph.unpadded import TOKEN_INDICES, UnpaddedEngine
from trt_fmha_plugin.runtime import cuda, gpu
from trt_fmha_plugin.runtime.engine_api import explained, tensorrt, uses_rtx
from trt_fmha_plugin.runtime.library import register
from trt_fmha_plugin.runtime.paged import engine_interface

ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
# An engine starts with a letter for its kind, and then this.
_MAGIC = b"trt"
_MIN, _OPT, _MAX = range(3)
_NUMPY_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}


def is_engine(path: StrPath) -> bool:
    """Whether a file is meant as an engine rather than as an ONNX model."""
    with check_input(path).open("rb") as file:
        return file.read(4)[1:] == _MAGIC or Path(path).suffix in ENGINE_SUFFIXES


class Engine:
    """A loaded engine. An engine may hold code, so load only those that you trust."""

    def __init__(self, path: StrPath) -> None:
        self._path, trt = check_input(path), tensorrt()
        cuda.ensure_context()  # Says why, if there is no GPU.
        if not uses_rtx():
            gpu.require_driver()
            register()
        with explained(f"load {path}"):
            self._engine = engine = polygraphy_trt.engine_from_bytes(self._path.read_bytes())
        self.inputs = [
            Input(
                name,
                _dtype(engine, name),
                tuple("" if size < 0 else size for size in engine.get_tensor_shape(name)),
                unpadded=UnpaddedEngine.named(engine.name) if name == TOKEN_INDICES else None,
            )
            for name in _names(engine, trt.TensorIOMode.INPUT)
        ]
        outputs = _names(engine, trt.TensorIOMode.OUTPUT)
        # The last axis of each output, or 0 if that is open.
        self.output_widths = {x: max((0, *tuple(engine.get_tensor_shape(x))[-1:])) for x in outputs}
        self.paged = engine_interface(engine.name, self.inputs, outputs)

    def optimal_shapes(self) -> Shapes:
        """The shapes that the first profile was tuned for."""
        return self._shapes(0, _OPT)

    def largest_shapes(self) -> Shapes:
        """The largest shapes of the first profile."""
        return self._shapes(0, _MAX)

    @contextlib.contextmanager
    def bound_to(self, feed: Mapping[str, Any]) -> Iterator[Execution]:
        """An execution context and a stream, with these inputs on the GPU."""
        feed = check_feed(self.inputs, feed)
        with explained(f"run {self._path}"), cuda.new_stream() as stream:
            pools = self.paged.pools if self.paged else None
            yield Execution(self._engine, feed, stream, pools, self._profile_for(feed))

    @contextlib.contextmanager
    def keeping(self, pools: Arrays) -> Iterator[Callable[[Arrays], Arrays]]:
        """A function that runs a step of a paged engine. The pools go to the GPU and stay there."""
        assert self.paged
        with cuda.new_stream() as stream:
            with explained(f"run {self._path}"):
                execution = Execution(self._engine, None, stream, self.paged.pools)
                execution.keep(pools)

            def step(feed: Arrays) -> Arrays:
                with explained(f"run {self._path}"):
                    execution.load(feed, self._profile_for(feed | pools))
                    return execution.run()

            yield step

    def run(self, feed: Mapping[str, Any]) -> Arrays:
        """The outputs by name."""
        with self.bound_to(feed) as execution:
            return execution.run()

    def _profile_for(self, feed: Arrays) -> int:
        """The last profile that takes these shapes. In a paged engine, it is for decoding."""
        for index in reversed(range(1, self._engine.num_optimization_profiles)):
            low, high = self._shapes(index, _MIN), self._shapes(index, _MAX)
            bounds = (zip(low[name], x.shape, high[name], strict=True) for name, x in feed.items())
            if all(a <= size <= b for axes in bounds for a, size, b in axes):
                return index
        return 0

    def _shapes(self, profile: int, point: int) -> Shapes:
        return {
            entry.name: tuple(
                self._engine.get_tensor_profile_shape(entry.name, profile)[point]
                if entry.is_dynamic
                else self._engine.get_tensor_shape(entry.name)
            )
            for entry in self.inputs
        }


class Execution:
    """Made by `Engine`, which turns its failures into TensorRT's own reasons.

    `pools` has, for some inputs, the output that is bound to the same address.
    """

    def __init__(
        self,
        engine: Any,
        feed: Arrays | None,
        stream: int,
        pools: Mapping[str, str] | None = None,
        profile: int = 0,
    ) -> None:
        self._engine, self._stream, self._profile = engine, stream, 0
        trt = tensorrt()
        self._outputs, self._host = _names(engine, trt.TensorIOMode.OUTPUT), trt.TensorLocation.HOST
        self._pasts = {present: past for past, present in (pools or {}).items()}
        # A cache that TensorRT updates itself needs that too. Older releases have no such layer.
        if aliased := getattr(engine, "get_aliased_input_tensor", None):
            self._pasts |= {name: past for name in self._outputs if (past := aliased(name))}
        self._context = engine.create_execution_context()
        _require(self._context, "no execution context could be made")
        self._buffers: dict[str, cuda.DeviceArray | NDArray[Any]] = {}
        self._kept: dict[str, cuda.DeviceArray] = {}
        self._allocator = _output_allocator()
        if feed is not None:
            self.load(feed, profile)

    def keep(self, pools: Arrays) -> None:
        """Copies pools to the GPU for all later runs, which neither take nor return them."""
        self._kept = {name: cuda.DeviceArray.from_numpy(pool) for name, pool in pools.items()}

    def load(self, feed: Arrays, profile: int) -> None:
        """Binds the inputs of the next runs, and outputs that fit them."""
        context = self._context
        if profile != self._profile:
            chosen = context.set_optimization_profile_async(profile, self._stream)
            _require(chosen, f"profile {profile} cannot be chosen")
            self._profile = profile
        for name, array in (feed | self._kept).items():
            _require(context.set_input_shape(name, array.shape), f"{name!r} does not fit")
            self._bind(name, array)
        for name in self._outputs:
            if name in self._pasts:
                self._bind(name, self._buffers[self._pasts[name]])
            elif min(shape := tuple(context.get_tensor_shape(name)), default=0) < 0:
                context.set_output_allocator(name, self._allocator)  # The values set its shape.
            else:
                self._bind(name, np.zeros(shape, _dtype(self._engine, name)))

    def run(self) -> Arrays:
        """The outputs by name."""
        self._enqueue()
        cuda.synchronize()
        return {x: self._result(x) for x in self._outputs if self._pasts.get(x) not in self._kept}

    def milliseconds(self, runs: int) -> float:
        """The mean time of runs that follow each other, with no copy to or from the GPU."""
        return cuda.milliseconds(self._stream, self._enqueue, runs)

    def _bind(self, name: str, array: cuda.DeviceArray | NDArray[Any]) -> None:
        if isinstance(array, cuda.DeviceArray):
            self._buffers[name], address = array, array.pointer
        elif self._engine.get_tensor_location(name) == self._host:
            self._buffers[name], address = array, array.ctypes.data
        else:
            self._buffers[name] = on_gpu = cuda.DeviceArray.from_numpy(array)
            address = on_gpu.pointer
        _require(self._context.set_tensor_address(name, address), f"{name!r} cannot be bound")

    def _enqueue(self) -> None:
        _require(self._context.execute_async_v3(self._stream), "the engine failed")

    def _result(self, name: str) -> NDArray[Any]:
        if name in self._buffers:
            buffer = self._buffers[name]
            return buffer.to_numpy() if isinstance(buffer, cuda.DeviceArray) else buffer.copy()
        shape, dtype = self._allocator.shapes[name], _dtype(self._engine, name)
        if 0 in shape:
            return np.empty(shape, dtype)
        data = self._allocator.buffers[name].to_numpy()
        return np.frombuffer(data, dtype, math.prod(shape)).reshape(shape)


def _output_allocator() -> Any:
    base = tensorrt().IOutputAllocator

    class Allocator(base):  # type: ignore[misc, valid-type]
        def __init__(self) -> None:
            base.__init__(self)
            self.buffers: dict[str, cuda.DeviceArray] = {}
            self.shapes: dict[str, tuple[int, ...]] = {}

        def reallocate_output(self, name: str, _memory: int, size: int, *_: int) -> int:
            if name not in self.buffers or self.buffers[name].nbytes < size:
                self.buffers[name] = cuda.DeviceArray([size], "uint8")
            return self.buffers[name].pointer

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()


def _require(result: Any, failure: str) -> None:
    if not result:
        raise PolygraphyException(failure)


def _names(engine: Any, mode: Any) -> list[str]:
    names = map(engine.get_tensor_name, range(engine.num_io_tensors))
    return [name for name in names if engine.get_tensor_mode(name) == mode]


def _dtype(engine: Any, name: str) -> np.dtype[Any]:
    kind = engine.get_tensor_dtype(name).name
    if kind in ("INT4", "FP4", "E8M0"):
        raise InputError(f"the engine's tensor {name!r} is {kind}: cast it in the model")
    return np.dtype(_NUMPY_NAMES.get(kind, kind.lower()))
