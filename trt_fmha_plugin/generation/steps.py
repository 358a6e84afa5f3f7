"""Opens a paged model or engine as a function that runs one step, and that owns the pools."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto

from trt_fmha_plugin.errors import InputError, UnavailableError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph.onnx_io import LoadedModel, ModelSource, open_model
from trt_fmha_plugin.graph.paged import PAGE_TABLE
from trt_fmha_plugin.runtime import backends
from trt_fmha_plugin.runtime.engine_run import Engine, is_engine
from trt_fmha_plugin.runtime.paged import PagedInterface, StepSizes, model_interface

# From the inputs to the outputs, both without the pools.
Step = Callable[[Arrays], Arrays]
DEFAULT_POOL_TOKENS = 16384


@dataclass(frozen=True)
class Steps:
    """`widths` has each output's last axis, or 0 if that is open. Only an engine has `limits`."""

    run: Step
    paged: PagedInterface
    pages: int
    widths: Mapping[str, int]
    backend: str
    notes: Sequence[str] = ()
    limits: StepSizes | None = None


def open_steps(
    source: ModelSource, backend: str, pages: int | None, resources: contextlib.ExitStack
) -> Steps:
    """`resources` takes what must be closed afterwards."""
    if not isinstance(source, ModelProto | LoadedModel) and is_engine(source):
        if backend not in ("auto", "tensorrt"):
            raise InputError(f"only TensorRT runs an engine: drop the back end {backend!r}")
        return _open_engine(Engine(source), pages, resources)
    if backend == "tensorrt":
        raise InputError("TensorRT generates from an engine: make one with 'trt-fmha build'")
    model, folder = open_model(source)
    if (paged := model_interface(model)) is None:
        raise InputError("the model is not paged: run 'trt-fmha rewrite --cache paged' on it first")
    pages = pages or paged.pages_for(DEFAULT_POOL_TOKENS)
    widths = {
        value.name: axes[-1].dim_value if (axes := value.type.tensor_type.shape.dim) else 0
        for value in model.graph.output
    }
    if backend == "torch" or (backend == "auto" and backends.torch_sees_gpu()):
        notes: list[str] = []
        try:
            opened = backends.open_torch_model(model, folder, notes)
        except UnavailableError:
            if backend == "torch":
                raise  # Otherwise `open_runner` passes it over, and says why.
        else:
            from trt_fmha_plugin.runtime.torch_backend.steps import CapturedSteps

            return Steps(
                CapturedSteps(opened, paged, pages, notes), paged, pages, widths, "torch", notes
            )
    runner = backends.open_runner(model, folder, backend, engines=False)
    run = _with_pools_in_memory(runner.run, paged, pages)
    return Steps(run, paged, pages, widths, runner.backend, runner.notes)


def _with_pools_in_memory(run: backends.Run, paged: PagedInterface, pages: int) -> Step:
    """Such a back end copies its pools, so it gets only the pages that the step uses."""
    pools = paged.empty_pools(pages)

    def step(feed: Arrays) -> Arrays:
        used, table = np.unique(feed[PAGE_TABLE], return_inverse=True)
        own = {name: pool[used] for name, pool in pools.items()}
        own[PAGE_TABLE] = table.astype(np.int32).reshape(feed[PAGE_TABLE].shape)
        results = dict(run(feed | own))
        for past, present in paged.pools.items():
            pools[past][used] = results.pop(present)
        return results

    return step


def _open_engine(engine: Engine, pages: int | None, resources: contextlib.ExitStack) -> Steps:
    if (paged := engine.paged) is None:
        raise InputError(
            "the engine has no pools that can be paired: build it with 'trt-fmha build' from a "
            "model that 'trt-fmha rewrite --cache paged' wrote"
        )
    limits = StepSizes(**paged.sizes_in(engine.largest_shapes()))
    pages = pages or min(limits.pages, paged.pages_for(DEFAULT_POOL_TOKENS))
    if pages > limits.pages:
        raise InputError(
            f"the engine takes {limits.pages} pages, not {pages}: ask for fewer, or build it with "
            "larger pools in --max-shapes"
        )
    run = resources.enter_context(engine.keeping(paged.empty_pools(pages)))
    return Steps(run, paged, pages, engine.output_widths, "tensorrt", limits=limits)
