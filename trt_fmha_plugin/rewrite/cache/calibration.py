"""Measures the steps of FP8 pools, by running typical tokens through 16-bit ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from onnx import ModelProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays, load_arrays
from trt_fmha_plugin.graph.signature import Input, check_feed, list_feeds
from trt_fmha_plugin.rewrite.emit.precision import fp8_step
from trt_fmha_plugin.runtime.calibration import Calibration
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.runtime.paged import Chunk, PagedInterface, batch_inputs, model_interface
from trt_fmha_plugin.transforms.expand import expand_model

# The tokens of one run, whose scores must fit the CPU's memory.
_CHUNK = 256


def measure_steps(
    model: ModelProto, folder: Path | None, calibration: Calibration
) -> dict[str, float]:
    """The step of each pool of a paged model. Each row of the inputs is one whole sequence."""
    paged = model_interface(model)
    assert paged
    sequences = list(_sequences(paged, calibration))
    if not sequences:
        raise InputError("calibration holds no tokens: give at least one sequence")
    session, peaks = CpuSession(expand_model(model), folder), dict.fromkeys(paged.pools, 0.0)
    for sequence in sequences:
        for past, pool in _filled_pools(session, paged, sequence).items():
            if not np.isfinite(peak := float(np.abs(pool.astype(np.float32)).max())):
                raise InputError(
                    f"the calibration inputs make {past!r} infinite: give inputs that the model "
                    "is meant for, or --precision bf16"
                )
            peaks[past] = max(peaks[past], peak)
    return {past: fp8_step(peak or 1) for past, peak in peaks.items()}


def _sequences(paged: PagedInterface, calibration: Calibration) -> Iterator[Arrays]:
    """Only the tokens count, and the mask if there is one."""
    wanted = [dataclasses.replace(e, axes=("", *(e.axes or ()))) for e in paged.token_inputs]
    mask = (paged.origin.mask if paged.origin else None) or ""
    for entry in list_feeds(calibration):
        arrays = entry if isinstance(entry, Mapping) else load_arrays(entry)
        inputs = [*wanted, *([Input(mask, np.dtype(np.int64), ("", ""))] if mask in arrays else [])]
        try:
            feed = check_feed(inputs, {e.name: arrays[e.name] for e in inputs if e.name in arrays})
            batch, length = feed[wanted[0].name].shape[:2]
            if any(len(x) != batch or x.shape[1] < length for x in feed.values()):
                raise InputError("the inputs differ in batch or length: give one entry per token")
        except InputError as error:
            where = "calibration" if isinstance(entry, Mapping) else entry
            raise InputError(f"{where}: {error}") from error
        yield from paged.sequences_in(feed)


def _filled_pools(session: CpuSession, paged: PagedInterface, sequence: Arrays) -> Arrays:
    length = min(len(next(iter(sequence.values()))), paged.max_length or 2**31)
    pages = range(paged.pages_for(length))
    pools = paged.empty_pools(len(pages))
    for start in range(0, length, _CHUNK):
        count = min(_CHUNK, length - start)
        tokens = {name: array[start : start + count] for name, array in sequence.items()}
        results = session.run(tokens | batch_inputs([Chunk(start, count, pages)]) | pools)
        pools = {past: results[present] for past, present in paged.pools.items()}
    return pools
