"""Runs TensorRT engines, through Polygraphy."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from polygraphy.backend import trt as polygraphy_trt

from trt_fmha_plugin.files import Arrays, StrPath, check_input
from trt_fmha_plugin.runtime import cuda
from trt_fmha_plugin.runtime.engine_api import explained, tensorrt, uses_rtx
from trt_fmha_plugin.runtime.library import register
from trt_fmha_plugin.signature import Input, Shapes, check_feed

# An engine starts with a letter for its kind, and then this.
_MAGIC = b"trt"


def is_engine(path: StrPath) -> bool:
    """Whether a file is meant as an engine rather than as an ONNX model."""
    with check_input(path).open("rb") as file:
        return file.read(4)[1:] == _MAGIC or Path(path).suffix in (".engine", ".plan", ".trt")


class Engine:
    """A loaded engine. An engine may hold code, so load only those that you trust."""

    def __init__(self, path: StrPath) -> None:
        self._path, trt = check_input(path), tensorrt()
        cuda.driver()  # Says why, if there is no GPU.
        if not uses_rtx():
            register()
        with explained(f"load {path}"):
            self._engine = engine = polygraphy_trt.engine_from_bytes(self._path.read_bytes())
        names = [name for name in engine if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.inputs = [
            Input(
                name,
                np.dtype(trt.nptype(engine.get_tensor_dtype(name))),
                tuple("" if size < 0 else size for size in engine.get_tensor_shape(name)),
            )
            for name in names
        ]

    def optimal_shapes(self) -> Shapes:
        """The shapes that the first profile was tuned for."""
        return {
            entry.name: tuple(
                self._engine.get_tensor_profile_shape(entry.name, 0)[1]
                if entry.is_dynamic
                else self._engine.get_tensor_shape(entry.name)
            )
            for entry in self.inputs
        }

    def run(self, feed: Mapping[str, Any]) -> Arrays:
        """The outputs by name."""
        feed = check_feed(self.inputs, feed)
        with explained(f"run {self._path}"), polygraphy_trt.TrtRunner(self._engine) as runner:
            # The runner reuses its buffers.
            return {name: np.array(array) for name, array in runner.infer(feed).items()}
