"""Checks that a fused model gives the results of its original."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence

from onnx import ModelProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.onnx_io import ModelSource, open_model
from trt_fmha_plugin.graph.scope import Document
from trt_fmha_plugin.graph.signature import (
    Feed,
    ShapesLike,
    list_feeds,
    model_inputs,
    parse_shapes,
    read_feed,
)
from trt_fmha_plugin.graph.unpadded import read_unpadded
from trt_fmha_plugin.progress import Progress, begin, steps
from trt_fmha_plugin.rewrite.normalise.softmax import spelt
from trt_fmha_plugin.runtime.backends import open_runner
from trt_fmha_plugin.runtime.model_cpu import CpuSession, misreads_attention
from trt_fmha_plugin.runtime.paged import model_interface
from trt_fmha_plugin.transforms.expand import expand_model
from trt_fmha_plugin.verification import probes
from trt_fmha_plugin.verification.cases import Case, make_cases
from trt_fmha_plugin.verification.coverage import Coverage, unreached_window
from trt_fmha_plugin.verification.diagnosis import diagnose
from trt_fmha_plugin.verification.feeds import adapt_feed
from trt_fmha_plugin.verification.paged import verify_steps
from trt_fmha_plugin.verification.paged.original import Original
from trt_fmha_plugin.verification.paged.script import Script
from trt_fmha_plugin.verification.paged.sequences import choose_sequences
from trt_fmha_plugin.verification.result import Comparison, Verification
from trt_fmha_plugin.verification.tolerance import FLOOR_STEPS as FLOOR_STEPS
from trt_fmha_plugin.verification.tolerance import FP32_FLOOR as FP32_FLOOR
from trt_fmha_plugin.verification.tolerance import MAX_TOLERANCE as MAX_TOLERANCE
from trt_fmha_plugin.verification.tolerance import NOISE_FACTOR as NOISE_FACTOR
from trt_fmha_plugin.verification.tolerance import ROW_NOISE_FACTOR as ROW_NOISE_FACTOR
from trt_fmha_plugin.verification.tolerance import Judge

__all__ = ["Comparison", "Verification", "verify"]


def verify(
    original: ModelSource,
    fused: ModelSource,
    *,
    inputs: Feed | Sequence[Feed] | None = None,
    shapes: ShapesLike | None = None,
    right_padded: bool = False,
    backend: str = "auto",
    tolerance: float | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Runs `original` in ONNX Runtime and `fused` on `backend`, and compares every output row.

    `inputs` are .npz files or mappings. Without them, inputs are made: with `shapes`, or in
    several sizes, and with masks that hide only trailing keys if `right_padded`.
    `tolerance` limits a row's relative error; by default it is measured.
    `progress` is called with the name of a phase, its finished steps and all its steps.
    """
    if tolerance is not None and not (
        isinstance(tolerance, numbers.Real) and 0 <= tolerance < math.inf
    ):
        raise InputError(f"the tolerance is {tolerance!r}: give a number from 0, such as 0.01")
    if inputs is not None and shapes:
        raise InputError("inputs have shapes of their own: give inputs or shapes, not both")
    begin(progress, "Loading the models")
    (source, source_folder), (model, folder) = open_model(original), open_model(fused)
    if model_interface(source):
        raise InputError("the first model is paged: give the model as it was exported first")
    if (paged := model_interface(model)) is None:
        check_interfaces(source, model)
    feeds = _read_feeds(source, inputs)
    given = parse_shapes(shapes, model_inputs(source)) if shapes else {}
    runner = open_runner(model, folder, backend)
    judge = Judge(source, model, tolerance)
    if paged:
        alone = Original(source, source_folder, model)
        sequences = choose_sequences(alone, model, paged, list(feeds.values()), given)
        script = Script(paged, alone, sequences)
        result = verify_steps(script, model, folder, runner, judge, progress)
        return dataclasses.replace(result, notes=(*_notes(source, model, ()), *result.notes))

    session, coverage = CpuSession(expand_model(source), source_folder), Coverage(model, folder)
    cases = []
    for name, feed in steps(progress, "Running the original", list(feeds.items())):
        cases.append(Case(name, feed, session.run(feed)))
        coverage.observe(feed)
    static = judge.unspecified.static
    cases = cases or make_cases(source, session, given, right_padded, coverage, progress, static)
    sizes = (size for case in cases for x in case.feed.values() for size in x.shape)
    untested = [*coverage.untested(), *unreached_window(model, max(sizes, default=0))]
    del session, coverage

    phase = "Finding hidden positions"
    hidden = [probes.hidden_rows(source, source_folder, steps(progress, phase, cases))]
    signature = model_inputs(model)
    cases = [dataclasses.replace(case, feed=adapt_feed(case.feed, signature)) for case in cases]
    if _hides_softmax(source):
        hidden.append(probes.empty_rows(model, folder, steps(progress, phase, cases)))
    noise: list[probes.Movement] = [{}] * len(cases)
    if judge.needs_noise:
        noise = probes.rounding_noise(model, folder, cases, judge.is_converted, progress)

    comparisons, unlike = list[Comparison](), list[str]()
    for index, case in enumerate(steps(progress, "Running the fused model", cases)):
        try:
            results = runner.run(case.feed)
        except InputError as error:
            if case.may_be_refused or (case.broadcasts and judge.unspecified.unpadded):
                unlike.append(case.name)
            else:
                output = next(iter(case.expected))
                comparisons.append(Comparison(case=case.name, output=output, mismatch=str(error)))
            continue
        moved = [movements[index] for movements in hidden]
        checks = [
            functools.partial(judge.compare, case, x, moved, noise[index]) for x in case.expected
        ]
        if case.may_differ and not all(compare(results).passed for compare in checks):
            unlike.append(case.name)
            continue
        for compare in checks:
            entry = compare(results)
            if not (entry.passed or entry.mismatch) and all(e.passed for e in comparisons):
                begin(progress, "Looking for the cause")
                entry = diagnose(
                    entry,
                    compare,
                    model,
                    folder,
                    case.feed,
                    is_converted=judge.is_converted,
                    backend=runner.backend,
                )
            comparisons.append(entry)
    notes = (*runner.notes, *_notes(source, model, unlike), *untested)
    return Verification(runner.backend, tuple(comparisons), notes, tuple(untested))


def check_interfaces(original: ModelProto, fused: ModelProto) -> None:
    """Raises InputError unless the two can be fed and compared alike."""
    for kind, names in (
        ("input", lambda model: {e.name for e in model_inputs(model) if not e.unpadded}),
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


def _hides_softmax(model: ModelProto) -> bool:
    """Whether a Softmax cannot be probed, as it lies within an operator or is spelt out."""
    nodes = (node for node in protos.all_nodes(model) if not protos.is_plugin(node))
    operators = {node.op_type for node in nodes if not probes.shows_scores(node)}
    if misreads_attention(model) or any("Attention" in name for name in operators):
        return True
    if "Exp" not in operators:
        return False
    scopes = Document(protos.inline_functions(model, lambda node: node.op_type == "Exp")).scopes
    return any(spelt(scope, node) for scope in scopes for node in scope.nodes)


def _notes(original: ModelProto, fused: ModelProto, unlike: Sequence[str]) -> Iterator[str]:
    if unlike:
        yield (
            f"the original broadcasts an axis of 1 ({unlike[0]}), but the fused model needs it "
            "as long as the axes that it meets"
        )
    if misreads_attention(original):
        yield (
            "this ONNX Runtime may compute the original's Attention operator wrongly: if the "
            "models differ, check again with onnxruntime 1.30 or later (it needs Python 3.11)"
        )
    if (unpadded := read_unpadded(fused)) and unpadded.outputs:
        names = ", ".join(map(repr, unpadded.outputs))
        yield f"the model is unpadded, so the padded positions of {names} need only be finite"
    if not any(map(protos.is_attention, protos.all_nodes(fused))):
        yield "the fused model has no FmhaAttention node"
