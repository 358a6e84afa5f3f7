"""Reads a user's calibration inputs, and measures how large a model's values become on them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays, load_arrays
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.dataflow import MOVES, Dataflow
from trt_fmha_plugin.graph.element_types import Types
from trt_fmha_plugin.graph.signature import Feed, Input, check_feed, list_feeds
from trt_fmha_plugin.graph.taps import READINGS, Taps
from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.expand import expand_model

Calibration = Feed | Sequence[Feed]
_BATCH = 8


def read_calibration(inputs: Sequence[Input], calibration: Calibration) -> list[Arrays]:
    """The checked feeds, in batches of a size that suits the CPU."""
    feeds = []
    for entry in list_feeds(calibration):
        arrays = entry if isinstance(entry, Mapping) else load_arrays(entry)
        try:
            feeds += [check_feed(inputs, batch) for batch in _batches(inputs, arrays)]
        except InputError as error:
            where = "calibration" if isinstance(entry, Mapping) else os.fspath(entry)
            raise InputError(f"{where}: {error}") from error
        if not all(np.isfinite(np.asarray(x, float)).any() for x in arrays.values() if np.size(x)):
            raise InputError("a calibration input is all NaN or infinite: give typical inputs")
    if not feeds:
        raise InputError("calibration holds no inputs: give at least one set")
    return feeds


def _batches(inputs: Sequence[Input], arrays: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Many samples in small batches, where the first axis of every input is plainly the batch."""
    firsts = {entry.axes[0] if entry.axes else "" for entry in inputs}
    counts = {np.shape(array)[:1] for array in arrays.values()}
    first, count = min(firsts, key=str, default=""), sum(min(counts, default=()))
    size = first if isinstance(first, int) else _BATCH * ("batch" in first.lower())
    if len(firsts) > 1 or len(counts) > 1 or not 0 < size < count:
        yield arrays
        return
    for start in range(0, count, size):
        yield {name: array[start : start + size] for name, array in arrays.items()}


def measure_peaks(
    model: ModelProto, folder: Path | None, feeds: Sequence[Arrays]
) -> dict[str, float]:
    """The largest finite magnitude of each floating-point value that is neither stored nor a copy.

    It is 0 in a body that never ran. No two values of the model may share a name.
    """
    flow = Dataflow(model)

    def peaks(value: Value) -> Iterator[tuple[str, Value]]:
        if flow.varying([value.name]):
            wide = value if flow.types[value.name] == TensorProto.FLOAT else value.cast()
            size = wide.apply("Abs")
            # Masks hold infinities, and a query that sees no key may give NaN.
            yield value.name, (size < math.inf).where(size, 0.0).max(keep=False)

    def rule(builder: Builder, node: NodeProto, types: Types) -> Iterator[tuple[str, Value]]:
        # A move is measured if it takes its elements from integers or from a table.
        if node.op_type != "If" and not (node.op_type in MOVES and flow.varying(node.input)):
            for name in node.output:
                yield from peaks(Value(builder, name))

    taps = Taps(model, rule, Value.max, peaks)
    if not taps.labels:
        return {}
    del taps.model.graph.output[:-1]
    session = CpuSession(expand_model(taps.model), folder)
    largest = np.max([session.run(feed)[READINGS] for feed in feeds], axis=0, initial=0)
    return dict(zip(taps.labels, largest.tolist(), strict=True))
