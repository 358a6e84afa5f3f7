"""Compares tensors row by row, so that one wrong token cannot hide in an average."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A row much smaller than the typical one is judged against this share of the typical size.
_SMALL_ROW = 0.1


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
        errors = np.linalg.norm(np.where(same, 0, actual - expected), axis=-1)
        # Fill values, as in masked logits, would drown every other element.
        sizes = np.linalg.norm(np.where(np.abs(expected) < 1e30, expected, 0), axis=-1)
        typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
        relative = errors / np.maximum(sizes, _SMALL_ROW * typical)
    return np.where(np.isnan(relative), np.inf, relative)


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
