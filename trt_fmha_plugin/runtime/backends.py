"""The ways to run a fused ONNX model, and the choice among them."""

from __future__ import annotations

import importlib
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx import ModelProto

from trt_fmha_plugin.errors import InputError, UnavailableError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.foreign import foreign_operators
from trt_fmha_plugin.graph.onnx_io import save_model
from trt_fmha_plugin.runtime import cuda, engine_api, gpu
from trt_fmha_plugin.runtime.engine import build_for
from trt_fmha_plugin.runtime.engine_run import Engine
from trt_fmha_plugin.runtime.model import PartitionedModel
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.expand import expand_model

if TYPE_CHECKING:
    from trt_fmha_plugin.runtime.torch_backend.model import TorchModel

BACKENDS = {
    "tensorrt": "a TensorRT engine with the plugin, on the GPU",
    "torch": "the whole model in PyTorch, which stands in for TensorRT",
    "host": "the plugin's kernels on the GPU, and the other nodes in ONNX Runtime",
    "cpu": "plugin nodes expanded to standard ONNX, in ONNX Runtime; no kernel ran",
}

Run = Callable[[Arrays], Mapping[str, Any]]


@dataclass(frozen=True)
class Runner:
    """A model made ready by one back end.

    `notes` say why those before it were passed over. A run may add to them.
    """

    backend: str
    run: Run
    notes: Sequence[str]


def open_runner(
    model: ModelProto, folder: Path | None, backend: str = "auto", *, engines: bool = True
) -> Runner:
    """With "auto", takes the first of BACKENDS that can run here; `engines` admits TensorRT."""
    if backend != "auto" and backend not in BACKENDS:
        raise InputError(f"unknown back end {backend!r}: choose auto, {', '.join(BACKENDS)}")
    notes: list[str] = []
    openers: dict[str, Callable[[], Run]] = {
        "tensorrt": lambda: _open_tensorrt(model, folder),
        "torch": lambda: _open_torch(model, folder, notes),
        "host": lambda: _open_host(model, folder),
    }
    for name, opener in openers.items():
        is_tried = backend == "auto" and (engines or name != "tensorrt")
        if backend == name or (is_tried and (name != "torch" or torch_sees_gpu())):
            try:
                return Runner(name, opener(), notes)
            except UnavailableError as error:
                if backend == name:
                    raise
                notes.append(f"{name} was not used: {error}")
    return Runner("cpu", CpuSession(expand_model(model), folder).run, notes)


def require_torch() -> Any:
    """PyTorch's module, or UnavailableError."""
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise UnavailableError(
            f"PyTorch cannot be imported ({error}): run 'pip install torch'"
        ) from error


def torch_sees_gpu() -> bool:
    """PyTorch is slow to import, so the driver is asked first."""
    try:
        return cuda.gpu_available() and bool(require_torch().cuda.is_available())
    except UnavailableError:
        return False


def open_torch_model(model: ModelProto, folder: Path | None, notes: list[str]) -> TorchModel:
    """On the GPU, or else on the CPU, which adds to the notes."""
    require_torch()
    from trt_fmha_plugin.runtime.torch_backend.model import TorchModel

    if on_gpu := torch_sees_gpu():
        gpu.require_kernels()
    else:
        notes.append("PyTorch sees no GPU, so it ran on the CPU with the plugin nodes expanded")
    return TorchModel(model, folder, "cuda" if on_gpu else "cpu")


def _open_torch(model: ModelProto, folder: Path | None, notes: list[str]) -> Run:
    opened = open_torch_model(model, folder, notes)

    def run(feed: Arrays) -> Arrays:
        execution = opened.load(feed)
        if execution.note and execution.note not in notes:
            notes.append(execution.note)
        return execution.run()

    return run


def _require_gpu() -> None:
    if not cuda.gpu_available():
        raise UnavailableError("no GPU was found ('trt-fmha doctor' says more)")
    gpu.require_kernels()


def _open_host(model: ModelProto, folder: Path | None) -> Run:
    _require_gpu()
    if not any(map(protos.is_plugin, protos.all_nodes(model))):
        raise UnavailableError("the model has no plugin node to run on the GPU")
    return PartitionedModel(model, folder).run


def _open_tensorrt(model: ModelProto, folder: Path | None) -> Run:
    engine_api.require_plugin_layers()
    engine_api.tensorrt()
    _require_gpu()
    if foreign := foreign_operators(model):
        raise UnavailableError(f"TensorRT lacks {', '.join(foreign)}")
    scratch = tempfile.mkdtemp(prefix="trt-fmha-")
    source = Path(scratch, "model.onnx")

    def run(feed: Arrays) -> Arrays:
        # An engine for each feed: a profile around several may break ties between their axes.
        return Engine(build_for(feed, source, source.with_suffix(".engine"), tf32=False)).run(feed)

    weakref.finalize(run, shutil.rmtree, scratch, ignore_errors=True)
    save_model(model, source, source_dir=folder)
    return run
