"""Checks that a fused model gives the results of its original."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.onnx_io import ModelSource, open_model
from trt_fmha_plugin.graph.signature import (
    Feed,
    ShapesLike,
    list_feeds,
    model_inputs,
    parse_shapes,
    read_feed,
)
from trt_fmha_plugin.ops.operators import AttentionSpec
from trt_fmha_plugin.runtime.backends import open_runner
from trt_fmha_plugin.runtime.model_cpu import CpuSession, misreads_attention
from trt_fmha_plugin.transforms.expand import expand_model
from trt_fmha_plugin.verification import probes, rows
from trt_fmha_plugin.verification.cases import Case, make_cases
from trt_fmha_plugin.verification.result import Comparison, Verification

__all__ = ["Comparison", "Verification", "verify"]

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


def verify(
    original: ModelSource,
    fused: ModelSource,
    *,
    inputs: Feed | Sequence[Feed] | None = None,
    shapes: ShapesLike | None = None,
    right_padded: bool = False,
    backend: str = "auto",
    tolerance: float | None = None,
) -> Verification:
    """Runs `original` in ONNX Runtime and `fused` on `backend`, and compares every output row.

    `inputs` are .npz files or mappings. Without them, inputs are made: with `shapes`, or in
    several sizes, and with masks that hide only trailing keys if `right_padded`.
    `tolerance` limits a row's relative error; by default it is measured.
    """
    if tolerance is not None and not (
        isinstance(tolerance, numbers.Real) and 0 <= tolerance < math.inf
    ):
        raise InputError(f"the tolerance is {tolerance!r}: give a number from 0, such as 0.01")
    if inputs is not None and shapes:
        raise InputError("inputs have shapes of their own: give inputs or shapes, not both")
    (source, source_folder), (model, folder) = open_model(original), open_model(fused)
    _check_interfaces(source, model)
    feeds = _read_feeds(source, inputs)
    runner = open_runner(model, folder, backend)

    session = CpuSession(expand_model(source), source_folder)
    cases = [Case(name, feed, session.run(feed)) for name, feed in feeds.items()]
    cases = cases or make_cases(
        source, session, parse_shapes(shapes, model_inputs(source)) if shapes else {}, right_padded
    )
    del session

    hidden = [probes.hidden_rows(source, source_folder, cases)]
    if any(map(_hides_softmax, protos.all_nodes(source))):
        hidden.append(probes.empty_rows(model, folder, cases))
    noise = probes.rounding_noise(model, folder, cases) if tolerance is None else None
    floor, is_fused = _floor(source), any(map(protos.is_attention, protos.all_nodes(model)))

    comparisons = []
    for index, case in enumerate(cases):
        try:
            results = runner.run(case.feed)
        except InputError as error:
            output = next(iter(case.expected))
            comparisons.append(Comparison(case=case.name, output=output, mismatch=str(error)))
            continue
        for name, expected in case.expected.items():
            left_out = rows.nan_rows(expected)
            for movements in hidden:
                left_out = left_out | (movements[index].get(name, 0) > _NEGLIGIBLE)
            limits = np.asarray(tolerance or 0.0)
            if noise is not None:
                limits = _limits(noise[index].get(name, np.zeros(())), left_out, floor)
                # Rounding flips an integer in any row, whether or not the noise did.
                limits = limits if rows.is_float(expected) else np.asarray(limits.max(initial=0))
            entry = _compare(case, name, results[name], left_out, limits)
            if noise is not None and is_fused and not (entry.passed or entry.mismatch):
                moved = noise[index].get(name)
                unstable = moved is None or entry.error <= NOISE_FACTOR * moved[entry.worst_row]
                entry = dataclasses.replace(entry, unstable=bool(unstable))
            comparisons.append(entry)
    notes = (*runner.notes, *_notes(source, model, cases))
    return Verification(runner.backend, tuple(comparisons), notes)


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


def _read_feeds(model: ModelProto, given: Feed | Sequence[Feed] | None) -> dict[str, Arrays]:
    if given is None:
        return {}
    inputs = model_inputs(model)
    return {
        f"inputs {index}" if isinstance(entry, Mapping) else str(entry): read_feed(inputs, entry)
        for index, entry in enumerate(list_feeds(given))
    }


def _hides_softmax(node: NodeProto) -> bool:
    """Whether the node is fused attention, whose Softmax cannot be probed."""
    return "Attention" in node.op_type and not protos.is_plugin(node)


def _floor(original: ModelProto) -> float:
    """What the rounding of the other nodes may add, by the narrowest type of the original."""
    values = (*original.graph.input, *original.graph.output)
    types = {value.type.tensor_type.elem_type for value in values}
    types.update(tensor.data_type for tensor in protos.all_tensors(original))
    return max([FP32_FLOOR, *(FLOOR_STEPS * probes.EPSILON.get(found, 0) for found in types)])


def _limits(noise: NDArray[Any], left_out: NDArray[np.bool_], floor: float) -> NDArray[Any]:
    """Each row's tolerance. One very sensitive row must not excuse a fault in the others."""
    usable = np.where(left_out | np.isinf(noise), 0, noise)
    typical = np.median(usable[usable > 0]) if usable.any() else 0.0
    own = ROW_NOISE_FACTOR * np.maximum(noise, typical)
    shared = NOISE_FACTOR * usable.max(initial=0)
    return np.asarray(np.minimum(MAX_TOLERANCE, np.minimum(own, shared) + floor))


def _compare(
    case: Case, output: str, actual: NDArray[Any], left_out: NDArray[np.bool_], limits: NDArray[Any]
) -> Comparison:
    expected = case.expected[output]
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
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
    )


def _notes(original: ModelProto, fused: ModelProto, cases: Sequence[Case]) -> Iterator[str]:
    if misreads_attention(original):
        yield (
            "this ONNX Runtime may compute the original's Attention operator wrongly: if the "
            "models differ, check again with onnxruntime 1.30 or later (it needs Python 3.11)"
        )
    nodes = protos.all_nodes(protos.inline_functions(fused, protos.is_attention))
    specs = [
        AttentionSpec.from_attributes(protos.attributes(n))
        for n in filter(protos.is_attention, nodes)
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
