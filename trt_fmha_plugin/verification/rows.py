"""Compares tensors row by row, so that one wrong token cannot hide in an average."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A row much smaller than the typical one is judged against this share of the typical size.
_SMALL_ROW = 0.1
# Exporters hide a key with -10,000 or less; no real score is so low.
HIDDEN_BELOW = -5000.0
# Such numbers are fills if they are this many times as large as any other in their tensor.
_FILL_GAP = 50


def is_float(array: NDArray[Any]) -> bool:
    """numpy files BF16 under the kind V."""
    return array.dtype.kind in "fV"


def row_errors(actual: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.float64]:
    """For each row along the last axis, the size of its error relative to its own size.

    NaN or infinity where `expected` has none gives infinity. For integers and truth values,
    the error is the share of elements that differ.
    """
    actual, expected = np.atleast_1d(actual), np.atleast_1d(expected)
    if not is_float(expected):
        return np.asarray((actual != expected).sum(-1) / max(1, expected.shape[-1]))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        gaps = np.where(same, 0, actual - expected)
        # Fill values, as in masked logits, would drown every other element.
        fills, peak = _fills(expected)
        if fills.any():
            gaps = np.where(fills & ~same, gaps * (peak / expected), gaps)
        errors = np.linalg.norm(gaps, axis=-1)
        sizes = np.linalg.norm(np.where((np.abs(expected) < 1e30) & ~fills, expected, 0), axis=-1)
        typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
        relative = errors / np.maximum(sizes, _SMALL_ROW * typical)
    return np.where(np.isnan(relative), np.inf, relative)


def _fills(array: NDArray[Any]) -> tuple[NDArray[np.bool_], float]:
    """The elements that lie far below all others, and the largest magnitude of those others."""
    low = array < HIDDEN_BELOW
    peak = float(np.abs(array[~low & np.isfinite(array)]).max(initial=0)) if low.any() else 0.0
    return low & (0 < _FILL_GAP * peak < -array[low].max(initial=-np.inf)), peak


def nan_rows(array: NDArray[Any]) -> NDArray[np.bool_]:
    array = np.atleast_1d(array)
    return np.asarray((array != array).any(-1))


def describe_rows(chosen: NDArray[np.bool_]) -> tuple[str, ...]:
    """The chosen rows as indices with runs joined, such as ``[1, 0:3]``."""
    if chosen.ndim == 0:
        return ("[:]",) if chosen else ()
    texts = []
    indices = enumerate(np.argwhere(chosen).tolist())
    for (outer, _), run in itertools.groupby(indices, lambda x: (x[1][:-1], x[1][-1] - x[0])):
        last = [index[-1] for _, index in run]
        span = str(last[0]) if len(last) == 1 else f"{last[0]}:{last[-1] + 1}"
        texts.append(f"[{', '.join([*map(str, outer), span])}]")
    return tuple(texts)
