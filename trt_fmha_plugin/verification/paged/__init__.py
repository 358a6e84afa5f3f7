"""Private. Checks a paged model over a prefill and mixed steps, against each sequence alone."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import numpy as np
from onnx import ModelProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.progress import Progress, steps
from trt_fmha_plugin.runtime.backends import Runner
from trt_fmha_plugin.verification import probes
from trt_fmha_plugin.verification.coverage import unreached_window
from trt_fmha_plugin.verification.feeds import adapt_feed
from trt_fmha_plugin.verification.paged.script import Script
from trt_fmha_plugin.verification.result import Comparison, Verification
from trt_fmha_plugin.verification.tolerance import Judge

_CAUSE = "To see whether paging is the cause, verify a rewrite without --cache"


def verify_steps(
    script: Script,
    model: ModelProto,
    folder: Path | None,
    runner: Runner,
    judge: Judge,
    progress: Progress | None,
) -> Verification:
    """Each step reads the pools that the one before it wrote, so those are checked too."""
    paged, pools, cases = script.paged, script.pools, script.cases()
    outputs = {value.name for value in model.graph.output} - set(paged.pools.values())
    ran, results, failures = [], [], []
    for _ in steps(progress, "Running both models", range(script.steps)):
        case = next(cases)
        if different := outputs ^ set(case.expected):
            raise InputError(
                f"only one of the models has the output {min(different)!r}: "
                "give a model and the result of rewriting it"
            )
        feed = adapt_feed(case.feed | pools, paged.inputs)
        try:
            own = dict(runner.run(feed))
        except InputError as error:
            failures.append(Comparison(case=case.name, output=min(outputs), mismatch=str(error)))
            break
        pools = {past: own.pop(present) for past, present in paged.pools.items()}
        ran.append(dataclasses.replace(case, feed=feed))
        results.append(own)

    noise: list[probes.Movement] = [{}] * len(ran)
    if judge.needs_noise and ran:
        noise = probes.rounding_noise(model, folder, ran, judge.is_converted, progress)
    # A step may have a single row, whose noise alone is too rough an estimate.
    peaks = dict.fromkeys(outputs, 0.0)
    for name, rows in (pair for moved in noise for pair in moved.items()):
        peaks[name] = rows.max(initial=peaks[name], where=np.isfinite(rows))
    comparisons = [
        dataclasses.replace(judge.compare(case, name, (), moved, own, peaks[name]), cause=_CAUSE)
        for case, moved, own in zip(ran, noise, results, strict=True)
        for name in case.expected
    ]
    untested = tuple(unreached_window(model, script.longest))
    notes = (*runner.notes, *untested)
    return Verification(runner.backend, (*comparisons, *failures), notes, untested)
