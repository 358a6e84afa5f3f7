"""Checks that a fused model gives the results of its original."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from trt_fmha_plugin import graphs
from trt_fmha_plugin.backends import open_runner
from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import StrPath, load_arrays
from trt_fmha_plugin.onnx_io import ModelSource, open_model
from trt_fmha_plugin.operators import AttentionSpec
from trt_fmha_plugin.rewrite.expand import expand_model
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.signature import ShapesLike, check_feed, model_inputs, parse_shapes
from trt_fmha_plugin.verification import probes, rows
from trt_fmha_plugin.verification.cases import Case, make_cases
from trt_fmha_plugin.verification.result import Comparison, Verification

__all__ = ["Comparison", "Verification", "verify"]

Feed = StrPath | Mapping[str, Any]
# For each case and output, a number or a truth value for each row.
ByRow = list[dict[str, NDArray[Any]]]

# The tolerance is NOISE_FACTOR times the effect of rounding noise, plus the rounding of the other
# nodes. The limit keeps a very sensitive model, or a fault that makes one, from passing anything.
NOISE_FACTOR = 3
NOISE_RUNS = 3
FP32_FLOOR = 1e-4
FLOOR_STEPS = 4
MAX_TOLERANCE = 0.25


def verify(
    original: ModelSource,
    fused: ModelSource,
    *,
    inputs: Feed | Sequence[Feed] | None = None,
    shapes: ShapesLike | None = None,
    backend: str = "auto",
    tolerance: float | None = None,
) -> Verification:
    """Runs `original` in ONNX Runtime and `fused` on `backend`, and compares every output row.

    `inputs` are .npz files or mappings. Without them, inputs are made: with `shapes`, or in
    several sizes. `tolerance` limits a row's relative error; by default it is measured.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"the tolerance is {tolerance}: give a number from 0, such as 0.01")
    if inputs is not None and shapes:
        raise InputError("inputs have shapes of their own: give inputs or shapes, not both")
    (source, source_folder), (model, folder) = open_model(original), open_model(fused)
    _check_interfaces(source, model)
    feeds = _read_feeds(source, inputs)
    runner = open_runner(model, folder, backend)

    session = CpuSession(expand_model(source), source_folder)
    cases = [Case(name, feed, session.run(feed)) for name, feed in feeds]
    cases = cases or make_cases(
        source, session, parse_shapes(shapes, model_inputs(source)) if shapes else {}
    )
    del session

    changed = _differences(probes.with_hidden_rows_changed(source), source_folder, cases)
    hidden = [{name: errors > 0 for name, errors in found.items()} for found in changed]
    if any(_hides_softmax(node) for node in graphs.all_nodes(source)):
        _add_empty_rows(hidden, model, folder, cases)
    noise = _noise(model, folder, cases) if tolerance is None else [{} for _ in cases]
    floor = _floor(source)

    comparisons = []
    for case, case_hidden, case_noise in zip(cases, hidden, noise, strict=True):
        try:
            results = runner.run(case.feed)
        except InputError as error:
            results = dict.fromkeys(case.expected, error)
        for name, expected in case.expected.items():
            limit = case_noise.get(name) if tolerance is None else tolerance
            comparisons.append(
                _compare(
                    case.name, name, results[name], expected, case_hidden.get(name), limit, floor
                )
            )
    return Verification(runner.backend, tuple(comparisons), (*runner.notes, *_notes(model, cases)))


def _check_interfaces(original: ModelProto, fused: ModelProto) -> None:
    for kind, names in (
        ("input", lambda model: {entry.name for entry in model_inputs(model)}),
        ("output", lambda model: {value.name for value in model.graph.output}),
    ):
        if different := names(original) ^ names(fused):
            raise InputError(
                f"only one of the models has the {kind} {min(different)!r}: "
                "give a model and the result of rewriting it"
            )
    for value in original.graph.output:
        if value.type.WhichOneof("value") not in (None, "tensor_type"):
            raise InputError(f"output {value.name!r} is not a tensor: only tensors are compared")


def _read_feeds(model: ModelProto, given: Feed | Sequence[Feed] | None) -> list[tuple[str, Any]]:
    feeds = []
    entries = [given] if isinstance(given, str | os.PathLike | Mapping) else given or ()
    for index, entry in enumerate(entries):
        name = f"inputs {index}" if isinstance(entry, Mapping) else os.fspath(entry)
        arrays = entry if isinstance(entry, Mapping) else load_arrays(entry)
        try:
            feeds.append((name, check_feed(model_inputs(model), arrays)))
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
    return feeds


def _hides_softmax(node: Any) -> bool:
    """Whether the node is fused attention, whose Softmax cannot be probed."""
    return "Attention" in node.op_type and not graphs.is_plugin(node)


def _errors(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """Outputs whose shapes depend on values may differ in shape, and are then left out."""
    return {
        name: rows.row_errors(actual[name], array)
        for name, array in expected.items()
        if actual[name].shape == array.shape
    }


def _differences(model: ModelProto, folder: Path | None, cases: Sequence[Case]) -> ByRow:
    session = CpuSession(model, folder)
    return [_errors(session.run(case.feed), case.expected) for case in cases]


def _add_empty_rows(
    hidden: ByRow, fused: ModelProto, folder: Path | None, cases: Sequence[Case]
) -> None:
    plain = CpuSession(expand_model(fused), folder)
    changed = CpuSession(probes.with_empty_rows_changed(fused), folder)
    for case, found in zip(cases, hidden, strict=True):
        try:
            differences = _errors(changed.run(case.feed), plain.run(case.feed))
        except InputError:
            continue  # The comparison itself reports this.
        for name, errors in differences.items():
            if name in found and found[name].shape == errors.shape:
                found[name] = found[name] | (errors > 0)


def _noise(fused: ModelProto, folder: Path | None, cases: Sequence[Case]) -> ByRow:
    """How far each row moves between runs that differ only in the plugin nodes' rounding."""
    session = CpuSession(probes.with_rounding_noise(fused), folder)
    noise: ByRow = []
    for case in cases:
        noise.append({})
        try:
            first = session.run(case.feed)
            for _ in range(NOISE_RUNS - 1):
                for name, errors in _errors(session.run(case.feed), first).items():
                    noise[-1][name] = np.maximum(errors, noise[-1].get(name, 0))
        except InputError:
            continue  # The comparison itself reports this.
    return noise


def _floor(original: ModelProto) -> float:
    """What the rounding of the other nodes may add, by the narrowest type of the original."""
    values = (*original.graph.input, *original.graph.output)
    types = {value.type.tensor_type.elem_type for value in values}
    types.update(tensor.data_type for tensor in graphs.all_tensors(original))
    return max([FP32_FLOOR, *(FLOOR_STEPS * probes.EPSILON.get(found, 0) for found in types)])


def _compare(
    case: str,
    output: str,
    actual: NDArray[Any] | InputError,
    expected: NDArray[Any],
    hidden: NDArray[np.bool_] | None,
    limit: NDArray[Any] | float | None,
    floor: float,
) -> Comparison:
    """`limit` is a tolerance, or the noise of each row."""
    if isinstance(actual, InputError):
        return Comparison(case=case, output=output, mismatch=str(actual))
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        found, wanted = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
        return Comparison(case=case, output=output, mismatch=f"it is {found}, not {wanted}")
    left_out = rows.nan_rows(expected) | (False if hidden is None else hidden)
    errors = np.where(left_out, 0, rows.row_errors(actual, expected))
    if not isinstance(limit, int | float):
        noise = np.zeros(errors.shape) if limit is None or limit.shape != errors.shape else limit
        largest = np.where(left_out | np.isinf(noise), 0, noise).max(initial=0)
        limit = min(MAX_TOLERANCE, NOISE_FACTOR * float(largest) + floor)
    worst = np.unravel_index(errors.argmax(), errors.shape) if errors.size else ()
    return Comparison(
        case=case,
        output=output,
        rows=int(errors.size - left_out.sum()),
        error=float(errors.max(initial=0)),
        worst_row=tuple(map(int, worst)),
        tolerance=limit,
        hidden=rows.describe_rows(left_out),
    )


def _notes(fused: ModelProto, cases: Sequence[Case]) -> Iterator[str]:
    nodes = graphs.all_nodes(graphs.inline_functions(fused, probes.is_attention))
    specs = [
        AttentionSpec.from_attributes(graphs.attributes(n))
        for n in filter(probes.is_attention, nodes)
    ]
    if not specs:
        yield "the fused model has no FmhaAttention node"
    reach = max(
        (max(s.window_left + 1, s.window_right + 1, s.chunk_size) for s in specs), default=0
    )
    longest = max(
        (size for case in cases for x in case.feed.values() for size in x.shape), default=0
    )
    if reach >= longest > 0:
        yield f"the window or chunk of {reach} tokens was not reached: give longer shapes"
