"""Fits the constants of plugin_src/dispatch/fitted.h to recorded timings. It needs no GPU.

    python -m scripts.cost_model.fit [--only REGEX] [--write] [--timings FILE]

It is a robust least-squares fit of two things: the logarithms of the random shapes' times, and the
time that each choice loses, in which the benchmark's rows count most.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
from scipy.optimize import least_squares
from scipy.special import softmax

from . import shapes, timings
from .model import FITTED, Model, with_constants
from .timings import BENCHMARK, NEAR, Candidate, Timing

Array = npt.NDArray[np.float64]

_RIVAL = 1.6  # a candidate is fitted if its time is within this multiple of the fastest
_COMMON_WEIGHT = 0.3  # of the error that a shape's candidates share, which changes no choice
_CHOICE_WEIGHT, _BENCHMARK_CHOICE_WEIGHT = 5, 50
_SOFTNESS = 0.02  # estimates this close share a choice, which gives its loss a gradient
_OUTLIER = 0.05  # larger errors of the logarithm count in proportion rather than squared
_INERTIA = 0.1  # holds the constants of which the timings say little
_MOST_ITERATIONS = 12
_DIGITS = 3


def _loss(estimates: Array, times: Array) -> float:
    """The logarithm of the slowdown that a choice by the estimates brings."""
    if not times.size:
        return 0
    return float(softmax(-np.log(estimates) / _SOFTNESS) @ np.log(times / times.min()))


class Sample:
    """One shape's timings beside the model's estimates. Kernels that are gone are left out."""

    def __init__(self, model: Model, timing: Timing) -> None:
        self.timing, self._model = timing, model
        self._problem = model.add(shapes.node_of(timing.row))
        times = np.array([timing.microseconds.get(own, np.inf) for own in self._problem.candidates])
        self._rivals = times <= _RIVAL * min(timing.microseconds.values())
        self._times = times[self._rivals]
        # GPUs other than Hopper choose among these alone.
        self._bert = np.isfinite(times) & [own.family == "bert" for own in self._problem.candidates]
        self._bert_times = times[self._bert]

    def choice(self) -> Candidate:
        """The cheapest by the model's present constants."""
        return self._problem.candidates[int(self._model.estimates(self._problem).argmin())]

    def errors(self) -> Array:
        """The logarithm of estimate / time, for each candidate that competes."""
        ratios: Array = self._model.estimates(self._problem)[self._rivals] / self._times
        return np.log(ratios)

    def residuals(self) -> Array:
        """What the fit makes small."""
        if not self._times.size:
            return self._times
        errors, estimates = self.errors(), self._model.estimates(self._problem)
        loss = _loss(estimates[self._rivals], self._times)
        bert = _CHOICE_WEIGHT * _loss(estimates[self._bert], self._bert_times)
        if self.timing.group == BENCHMARK:  # one of its rows has lengths that no host can guess
            return np.array([_BENCHMARK_CHOICE_WEIGHT * loss, bert])
        return np.append(
            errors - (1 - _COMMON_WEIGHT) * errors.mean(), [_CHOICE_WEIGHT * loss, bert]
        )


def fit(model: Model, samples: Sequence[Sample], start: Mapping[str, float]) -> dict[str, float]:
    """New values for the constants of `start`, which the model then has."""
    first = np.array(list(start.values()))

    def residuals(changes: Array) -> Array:
        model.set(dict(zip(start, first * np.exp(changes), strict=True)))
        return np.concatenate([*(sample.residuals() for sample in samples), _INERTIA * changes])

    result = least_squares(
        residuals, np.zeros(len(start)), loss="soft_l1", f_scale=_OUTLIER, max_nfev=_MOST_ITERATIONS
    )
    values = (float(f"{value:.{_DIGITS}g}") for value in first * np.exp(result.x))
    fitted = dict(zip(start, values, strict=True))
    model.set(fitted)
    return fitted


def _report(title: str, samples: Sequence[Sample]) -> None:
    print(f"{title:<12}shapes  within 10%  mean slowdown  worst  median error of an estimate")
    for group in dict.fromkeys(sample.timing.group for sample in samples):
        own = [sample for sample in samples if sample.timing.group == group]
        slowdowns = np.array([sample.timing.slowdown(sample.choice()) for sample in own])
        timed = slowdowns[np.isfinite(slowdowns)]
        error = np.median(np.abs(np.concatenate([sample.errors() for sample in own])))
        print(
            f"  {group:<10}{len(own):6}{np.mean(slowdowns <= NEAR):12.1%}"
            f"{timed.mean() - 1:15.1%}{slowdowns.max():7.2f}{error:8.1%}"
        )


def main() -> None:
    """The command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", type=re.compile, default="", help="constants such as 'decode::'")
    parser.add_argument("--write", action="store_true", help="put the result into fitted.h")
    parser.add_argument("--timings", type=Path, default=timings.RECORDED)
    arguments = parser.parse_args()
    if not arguments.timings.is_file():
        parser.error(f"{arguments.timings} does not exist: write it with scripts.cost_model.record")
    model = Model()
    start = {name: x for name, x in model.checked_in.items() if arguments.only.search(name)}
    if not start:
        parser.error(f"--only matches none of {', '.join(model.checked_in)}")
    samples = [Sample(model, timing) for timing in timings.read(arguments.timings)]
    _report("Now", samples)
    before = {sample: sample.choice() for sample in samples if sample.timing.group == BENCHMARK}
    fitted = fit(model, samples, start)
    _report("Fitted", samples)
    for name, value in fitted.items():
        print(f"{name:<50}{start[name]:12g}{value:12g}")
    for sample, old in before.items():
        timing = sample.timing
        if (ratio := timing.slowdown(sample.choice()) / timing.slowdown(old)) > 1:
            print(f"{timing.row.name} gets a slower kernel, by {ratio - 1:.1%}")
    if arguments.write:
        header = with_constants(FITTED.read_text(encoding="utf-8"), fitted)
        FITTED.write_text(header, encoding="utf-8")


if __name__ == "__main__":
    main()
