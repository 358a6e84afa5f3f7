"""A model on one device, and its run for one set of input shapes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor

from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.runtime.torch_backend import fusion, plan
from trt_fmha_plugin.runtime.torch_backend.lowering import lower
from trt_fmha_plugin.runtime.torch_backend.plan import Plan, Value
from trt_fmha_plugin.runtime.torch_backend.plugin import PluginBinder
from trt_fmha_plugin.runtime.torch_backend.recording import Binder, Weights, record
from trt_fmha_plugin.runtime.torch_backend.tensors import from_numpy, memory_errors, to_numpy
from trt_fmha_plugin.runtime.torch_backend.timing import capture
from trt_fmha_plugin.transforms.expand import expand_model


class TorchModel:
    """Raises UnavailableError at once if the model has an operator that the back end lacks.

    `bind` makes what runs the plugin nodes. By default that is the plugin on a GPU, and on the CPU
    the nodes are expanded.
    """

    def __init__(
        self,
        model: ModelProto,
        folder: Path | None = None,
        device: str = "cuda",
        bind: Binder | None = None,
    ) -> None:
        self._model = lower(expand_model(model) if device == "cpu" and bind is None else model)
        self._weights, self._bind = Weights(folder, torch.device(device)), bind
        self._last: Execution | None = None

    def prepare(self, feed: Mapping[str, Any], *, fused: bool = False) -> Execution:
        """The run for inputs of these shapes. With `fused`, the other nodes are compiled."""
        tensors = self.tensors(feed)
        with _running():
            recorded, _ = record(self._model, self._weights, self._bind or PluginBinder(), tensors)
            return Execution(fusion.fuse(recorded) if fused else recorded, tensors)

    def run_once(self, feed: Mapping[str, Any]) -> Arrays:
        """The outputs by name, node by node, and with no memory kept for another run."""
        with _running():
            bind = self._bind or PluginBinder()
            _, results = record(self._model, self._weights, bind, self.tensors(feed))
        return {name: to_numpy(tensor) for name, tensor in results.items()}

    def load(self, feed: Mapping[str, Any]) -> Execution:
        """The run for these inputs. If they have the last ones' shapes, it is the same graph."""
        if self._last is not None and self._last.suits(feed):
            self._last.load(self.tensors(feed))
        else:
            self._last = None  # frees its memory first
            self._last = self.prepare(feed)
        return self._last

    def tensors(self, feed: Mapping[str, Any]) -> dict[str, Tensor]:
        """Arrays are copied to the device. Tensors are used as they are, so runs may share them."""
        return {
            name: x if isinstance(x, Tensor) else from_numpy(np.asarray(x), self._weights.device)
            for name, x in feed.items()
        }


class Execution:
    """A plan with its input tensors: on a GPU one CUDA graph, unless the plan reads values back."""

    def __init__(self, recorded: Plan, inputs: Mapping[str, Tensor]) -> None:
        self._plan = recorded
        self._inputs = {recorded.inputs[name]: tensor for name, tensor in inputs.items()}
        self._outputs: list[Tensor] = []
        self._on_gpu = any(tensor.is_cuda for tensor in inputs.values())
        self.is_captured = self._on_gpu and bool(recorded.steps) and not recorded.reads_back
        self.launch = capture(self._step_through) if self.is_captured else self._step_through
        self.note = recorded.reads_back and (
            f"the model runs without a CUDA graph, because a shape or a branch at "
            f"{recorded.reads_back} depends on the inputs' values"
        )

    def suits(self, feed: Mapping[str, Any]) -> bool:
        """Whether the plan holds for these inputs too."""
        shapes = {name: value.shape for name, value in self._plan.inputs.items()}
        return not self._plan.reads_back and shapes == {n: np.shape(x) for n, x in feed.items()}

    def load(self, inputs: Mapping[str, Tensor]) -> None:
        """Takes new values for the inputs, or raises InputError if an index is out of range."""
        for name, tensor in inputs.items():
            self._inputs[self._plan.inputs[name]].copy_(tensor)
        with _running():
            plan.run(self._plan.checks, self._inputs, ())

    def run(self) -> Arrays:
        """The outputs by name."""
        return {name: to_numpy(tensor) for name, tensor in self.results().items()}

    def results(self) -> dict[str, Tensor]:
        """Runs, and leaves the outputs on the device, where the next run overwrites them."""
        self.launch()
        return dict(zip(self._plan.outputs, self._outputs, strict=True))

    def only(self, kind: str) -> Callable[[], None]:
        """A function that launches just the steps of one kind, on the tensors that they read."""
        steps = [step for step in self._plan.steps if step.kind == kind]
        made = {value for step in steps for value in step.outputs}
        read: list[Value] = [v for step in steps for v in step.inputs if v not in made]
        with _running():
            given = dict(zip(read, plan.run(self._plan.steps, self._inputs, read), strict=True))

        def launch() -> None:
            plan.run(steps, given, ())

        return capture(launch) if self._on_gpu and steps else launch

    def _step_through(self) -> None:
        with _running():
            self._outputs = plan.run(self._plan.steps, self._inputs, self._plan.outputs.values())


@contextlib.contextmanager
def _running() -> Iterator[None]:
    """No gradients, and FP32 convolutions in FP32, which PyTorch by default does in TF32."""
    with (
        memory_errors(),
        torch.no_grad(),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        yield
