"""How far each row of an output may be off, and whether it is."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.dataflow import PRODUCTS, Dataflow
from trt_fmha_plugin.graph.paged import read_paged
from trt_fmha_plugin.verification import rows
from trt_fmha_plugin.verification.cases import Case
from trt_fmha_plugin.verification.probes import EPSILON, Movement
from trt_fmha_plugin.verification.result import Comparison
from trt_fmha_plugin.verification.unspecified import Unspecified

# The tolerance is NOISE_FACTOR times the effect of rounding noise, plus the rounding of the other
# nodes. The limit keeps a very sensitive model, or a fault that makes one, from passing anything.
NOISE_FACTOR = 2
FP32_FLOOR = 1e-4
FLOOR_STEPS = 4
MAX_TOLERANCE = 0.25
# One row's noise is a rough estimate, so its own limit has a wider margin.
ROW_NOISE_FACTOR = 8
# A row that a query with no key moves by less than this is still compared.
_NEGLIGIBLE = FP32_FLOOR / 10


class Judge:
    """Compares the outputs of `fused`, within `tolerance` or else within what noise explains."""

    def __init__(self, original: ModelProto, fused: ModelProto, tolerance: float | None) -> None:
        self._tolerance, self.unspecified = tolerance, Unspecified(fused)
        self.needs_noise = tolerance is None
        stored = {tensor.data_type for tensor in protos.all_tensors(original)}
        flow = Dataflow.of_copy(fused)
        narrow = _narrow_types(flow)
        own = stored & set(EPSILON)
        # Whether nodes outside the attention have become narrower.
        self.is_converted = bool(narrow) and bool(
            narrow - _narrow_types(Dataflow.of_copy(original))
        )
        # What the rounding of those nodes may add.
        self._floor = max([FP32_FLOOR, *(FLOOR_STEPS * EPSILON[found] for found in own | narrow)])
        self._cache_floors = _cache_floors(flow, self.unspecified.static.values())
        self._rounds = self.is_converted or any(map(protos.is_attention, protos.all_nodes(fused)))

    def compare(
        self,
        case: Case,
        output: str,
        hidden: Sequence[Movement],
        noise: Movement,
        results: Mapping[str, Any],
        peak: float = 0.0,
    ) -> Comparison:
        """One output. Rows that an entry of `hidden` moves are left out.

        `peak` is the most that noise moved any other row of the same sequences.
        """
        expected, moved = case.expected[output], noise.get(output)
        results = self.unspecified.aligned(case.feed, results, {output: expected})
        left_out = rows.nan_rows(expected)
        for movement in hidden:
            left_out = left_out | (movement.get(output, 0) > _NEGLIGIBLE)
        if self._tolerance is not None:
            return _compare(case, output, results[output], left_out, np.asarray(self._tolerance))
        floor = max(self._floor, self._cache_floors.get(output, 0))
        limits = _limits(np.zeros(()) if moved is None else moved, left_out, floor, peak)
        # Rounding flips an integer in any row, whether or not the noise did.
        limits = limits if rows.is_float(expected) else np.asarray(limits.max(initial=0))
        entry = _compare(case, output, results[output], left_out, limits)
        if entry.passed or entry.mismatch or not self._rounds:
            return entry
        unstable = moved is None or entry.error <= NOISE_FACTOR * moved[entry.worst_row]
        return dataclasses.replace(entry, unstable=bool(unstable))


def _narrow_types(flow: Dataflow) -> set[int]:
    """The 16-bit types of a model's inputs, outputs and products. Pools belong to attention."""
    model, paged = flow.model, read_paged(flow.model)
    pools = {*paged.pools, *paged.pools.values()} if paged else set()
    names = [value.name for value in (*model.graph.input, *model.graph.output)]
    names += [node.output[0] for node in flow.nodes if node.op_type in PRODUCTS]
    return {flow.types[name] for name in names if name not in pools} & set(EPSILON)


def _cache_floors(flow: Dataflow, presents: Collection[str]) -> dict[str, float]:
    """FmhaKvAppend rounds a cache to 16 bits once, even if the model gives it out in FP32."""
    if read_paged(flow.model):
        return {}
    appends = filter(protos.is_kv_append, flow.nodes)
    step = max((EPSILON.get(flow.types[node.input[0]], 0) for node in appends), default=0)
    return dict.fromkeys(presents, step)


def _limits(
    noise: NDArray[Any], left_out: NDArray[np.bool_], floor: float, peak: float
) -> NDArray[Any]:
    """Each row's tolerance. One very sensitive row must not excuse a fault in the others."""
    usable = np.where(left_out | np.isinf(noise), 0, noise)
    typical = np.median(usable[usable > 0]) if usable.any() else 0.0
    own = ROW_NOISE_FACTOR * np.maximum(noise, typical)
    shared = NOISE_FACTOR * usable.max(initial=peak)
    return np.asarray(np.minimum(MAX_TOLERANCE, np.minimum(own, shared) + floor))


def _compare(
    case: Case, output: str, actual: NDArray[Any], left_out: NDArray[np.bool_], limits: NDArray[Any]
) -> Comparison:
    expected = case.expected[output]
    # A conversion may give an output 16 bits, and the search for a cause may take them away.
    is_alike = actual.dtype == expected.dtype or (
        rows.is_float(actual)
        and rows.is_float(expected)
        and 2 in (actual.itemsize, expected.itemsize)
    )
    if actual.shape != expected.shape or not is_alike:
        found, wanted = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
        return Comparison(case=case.name, output=output, mismatch=f"it is {found}, not {wanted}")
    errors = np.where(left_out, 0, rows.row_errors(actual, expected))
    failed = errors > limits
    shown = np.where(failed, errors, 0) if failed.any() else errors
    worst = np.unravel_index(shown.argmax(), errors.shape) if errors.size else ()
    limit = np.broadcast_to(limits, errors.shape)[worst] if failed.any() else limits.max(initial=0)
    return Comparison(
        case=case.name,
        output=output,
        rows=int(errors.size - left_out.sum()),
        error=float(shown.max(initial=0)),
        worst_row=tuple(map(int, worst)),
        tolerance=float(limit),
        hidden=rows.describe_rows(left_out),
        left_out=left_out,
    )
