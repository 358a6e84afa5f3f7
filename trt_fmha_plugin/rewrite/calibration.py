"""Measures the ranges of Q, K, V and the output of each block on typical inputs."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.scope import Document
from trt_fmha_plugin.graph.signature import model_inputs
from trt_fmha_plugin.rewrite.blocks import traced_blocks
from trt_fmha_plugin.rewrite.emit.block import Options
from trt_fmha_plugin.rewrite.emit.precision import Ranges
from trt_fmha_plugin.runtime.calibration import Calibration as Calibration
from trt_fmha_plugin.runtime.calibration import read_calibration
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.expand import expand_model


def measure_ranges(
    model: ModelProto, folder: Path | None, options: Options, calibration: Calibration
) -> dict[int, Ranges]:
    """The ranges by block index, for the blocks of the main graph. It spoils `model`."""
    feeds = read_calibration(model_inputs(model), calibration)
    probes = _add_probes(model, folder, options)
    if not probes:
        return {}
    session = CpuSession(expand_model(model), folder)
    results = [session.run(feed) for feed in feeds]
    ranges: dict[int, dict[str, float]] = {}
    for (index, part), name in probes.items():
        peak = float(np.max([result[name] for result in results]))
        if not np.isfinite(peak):
            raise InputError(
                f"the calibration inputs make {part} of block {index} infinite or empty: "
                "give inputs that the model is meant for"
            )
        ranges.setdefault(index, {})[part] = peak
    return dict(ranges)


def _add_probes(
    model: ModelProto, folder: Path | None, options: Options
) -> dict[tuple[int, str], str]:
    """Makes the largest magnitude of each operand the model's only outputs."""
    scope = Document(model, folder).root
    build, probes = Builder(scope), {}
    for index, core in traced_blocks(scope, options):
        for part, element in {"q": core.q, "k": core.k, "v": core.v, "out": core.out}.items():
            size = build.value(element.tensor).cast().apply("Abs")
            # A query that sees no key may give NaN.
            probes[index, part] = size.apply("IsNaN").where(0.0, size).max(keep=False).name
    for name in scope.outputs:
        scope.remove_output(name)
    for name in dict.fromkeys(probes.values()):
        scope.add_output(name, TensorProto.FLOAT, [])
    scope.write()
    return probes
