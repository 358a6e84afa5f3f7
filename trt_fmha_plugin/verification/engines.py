"""Builds the engines of a model and of its fused form, and compares their results and latency."""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path
from typing import Any

from trt_fmha_plugin.files import StrPath
from trt_fmha_plugin.graph.onnx_io import LoadedModel, load_model
from trt_fmha_plugin.graph.signature import Feed, ShapesLike, model_inputs
from trt_fmha_plugin.progress import Progress
from trt_fmha_plugin.runtime import engine_api, gpu
from trt_fmha_plugin.runtime.engine import build_for
from trt_fmha_plugin.runtime.engine_run import Engine
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.verification.feeds import adapt_feed
from trt_fmha_plugin.verification.trial import Measurement, Pairing, Trial, choose_feed, judge

ROUNDS, RUNS = 20, 10


def require_engines() -> None:
    """Raises UnavailableError unless an engine with the plugin can be built and run here."""
    engine_api.require_plugin_layers()
    engine_api.tensorrt()
    gpu.require_kernels()


def compare_engines(
    original: StrPath,
    fused: StrPath,
    *,
    inputs: Feed | None = None,
    shapes: ShapesLike | None = None,
    precision: str | None = None,
    progress: Progress | None = None,
    **conversion: Any,
) -> Trial:
    """Both engines are built alike, for one set of inputs, and timed in turns.

    `conversion` holds further options of `convert_precision`.
    """
    # A bad file is named before a missing TensorRT.
    changed, model = load_model(fused), load_model(original)
    feed = choose_feed(model, changed, inputs, shapes)
    require_engines()
    folders = Path(original).parent, Path(fused).parent
    pairing = Pairing(LoadedModel(model, folders[0]), LoadedModel(changed, folders[1]), feed)
    checks = pairing.verified()
    expected = CpuSession(model, folders[0]).run(feed)

    feeds = [feed, adapt_feed(pairing.fused_feed, model_inputs(changed))]
    options: dict[str, Any] = {"progress": progress, "precision": precision, **conversion}
    with tempfile.TemporaryDirectory(prefix="trt-fmha-") as scratch:
        paths = [
            build_for(feeds[0], original, Path(scratch, "original.engine"), **options),
            build_for(feeds[1], fused, Path(scratch, "fused.engine"), **options),
        ]
        engines = [Engine(path) for path in paths]
    with engines[0].bound_to(feed) as first, engines[1].bound_to(feeds[1]) as second:
        results = [first.run(), pairing.comparable(second.run(), expected)]
        errors, limits = judge(checks, expected, results)
        times = [(first.milliseconds(RUNS), second.milliseconds(RUNS)) for _ in range(ROUNDS)]
    before, after = map(Measurement, map(statistics.median, zip(*times, strict=True)), errors)
    return Trial({name: array.shape for name, array in feed.items()}, before, after, limits)
