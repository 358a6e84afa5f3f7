"""Chooses the next token from its logits."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_fmha_plugin.errors import InputError


class Sampler:
    """Greedy at a temperature of 0. Each request has its own, so no other changes its draws."""

    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        if not (isinstance(temperature, numbers.Real) and 0 <= temperature < math.inf):
            raise InputError(f"the temperature is {temperature!r}: give a number from 0")
        if not (isinstance(top_p, numbers.Real) and 0 < top_p <= 1):
            raise InputError(f"top-p is {top_p!r}: give a number above 0 and up to 1")
        if top_p < 1 and temperature == 0:
            raise InputError("top-p has no effect on greedy decoding: give a temperature too")
        if seed is not None and not (isinstance(seed, numbers.Integral) and seed >= 0):
            raise InputError(f"the seed is {seed!r}: give an integer from 0")
        self._temperature: float = temperature
        self._top_p: float = top_p
        self._rng: np.random.Generator = np.random.default_rng(seed)

    def __call__(self, logits: NDArray[Any]) -> int:
        if self._temperature == 0:
            return int(logits.argmax())
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits.max()) / self._temperature)
        if self._top_p < 1:
            order = np.argsort(-weights, kind="stable")
            kept = np.searchsorted(weights[order].cumsum(), self._top_p * weights.sum()) + 1
            weights[order[kept:]] = 0
        return int(self._rng.choice(len(weights), p=weights / weights.sum()))
