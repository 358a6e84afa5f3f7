"""Builds the engines of a model and of its fused form, and compares their results and latency."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_fmha_plugin.errors import CheckError
from trt_fmha_plugin.files import Arrays, StrPath
from trt_fmha_plugin.graph.onnx_io import load_model
from trt_fmha_plugin.graph.signature import Shapes, ShapesLike, Sizes, choose_shapes, model_inputs
from trt_fmha_plugin.runtime import engine_api, gpu
from trt_fmha_plugin.runtime.engine import Progress, build_for
from trt_fmha_plugin.runtime.engine_profile import make_profile
from trt_fmha_plugin.runtime.engine_run import Engine
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.verification import MAX_TOLERANCE, NOISE_FACTOR, rows, verify
from trt_fmha_plugin.verification.feeds import FeedMaker

ROUNDS, RUNS = 20, 10


@dataclass(frozen=True)
class Measurement:
    """One engine: its time, and each output's worst row against ONNX Runtime on the original."""

    milliseconds: float
    errors: Mapping[str, float]


@dataclass(frozen=True)
class Trial:
    """`limits` has the error that each output of the fused engine may have."""

    shapes: Shapes
    original: Measurement
    fused: Measurement
    limits: Mapping[str, float]

    def check(self) -> None:
        """Raises CheckError if the fused engine is wrong. It may be slower."""
        for name, limit in self.limits.items():
            if not self.fused.errors[name] <= limit:
                raise CheckError(
                    f"output {name!r} of the fused engine is off by {self.fused.errors[name]:.2g} "
                    f"of its size, and {limit:.2g} is allowed: 'trt-fmha verify' says more"
                )


def compare_engines(
    original: StrPath,
    fused: StrPath,
    *,
    shapes: ShapesLike | None = None,
    precision: str | None = None,
    progress: Progress | None = None,
) -> Trial:
    """Both engines are built alike, for one set of shapes, and timed in turns."""
    load_model(fused)  # A bad file is named before a missing TensorRT.
    model = load_model(original)
    inputs = model_inputs(model)
    chosen = choose_shapes(inputs, Sizes(1, 1), make_profile(inputs, opt_shapes=shapes).opt)
    engine_api.require_plugin_layers()
    engine_api.tensorrt()
    gpu.require_kernels()
    feed = FeedMaker(inputs, model).make(chosen)
    rewrite = verify(original, fused, inputs=feed, backend="cpu")
    rewrite.check()
    expected = CpuSession(model, Path(original).parent).run(feed)

    with tempfile.TemporaryDirectory(prefix="trt-fmha-") as scratch:
        paths = [
            build_for(feed, source, Path(scratch, name), precision=precision, progress=progress)
            for source, name in ((original, "original.engine"), (fused, "fused.engine"))
        ]
        engines = [Engine(path) for path in paths]
    with engines[0].bound_to(feed) as first, engines[1].bound_to(feed) as second:
        errors = [_errors(execution.run(), expected) for execution in (first, second)]
        times = [(first.milliseconds(RUNS), second.milliseconds(RUNS)) for _ in range(ROUNDS)]
    before, after = map(Measurement, map(statistics.median, zip(*times, strict=True)), errors)
    # The other layers round in both engines, which the original's error shows.
    limits = {
        entry.output: min(MAX_TOLERANCE, entry.tolerance + NOISE_FACTOR * errors[0][entry.output])
        for entry in rewrite.comparisons
    }
    return Trial(chosen, before, after, limits)


def _errors(results: Arrays, expected: Mapping[str, Any]) -> dict[str, float]:
    return {
        name: float(rows.row_errors(results[name], array).max(initial=0))
        if results[name].shape == array.shape
        else float("inf")
        for name, array in expected.items()
    }
