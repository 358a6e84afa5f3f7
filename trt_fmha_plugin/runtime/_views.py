"""Finds the operator's layouts that read strided views of Q, K and V in place."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from trt_fmha_plugin.runtime._dlpack import View, dense_strides

ALIGNMENT = 16

_Geometry = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides


class Source(NamedTuple):
    """One input of the node, which starts where the first of its parts does."""

    layout: str
    shape: tuple[int, ...]
    pointer: int


def same_elements(shape: Sequence[int], strides: Sequence[int], wanted: Sequence[int]) -> bool:
    """Whether two sets of strides reach the same addresses."""
    return 0 in shape or all(
        size == 1 or left == right for size, left, right in zip(shape, strides, wanted, strict=True)
    )


def is_dense(view: View) -> bool:
    """Whether the elements lie side by side, in the order of the axes."""
    return same_elements(view.shape, view.strides, dense_strides(view.shape))


def find_source(parts: Sequence[View]) -> Source | None:
    """The tensor whose packed parts are these [b, s, h, d] or [s, h, d] views, if there is one."""
    first = parts[0]
    if first.pointer % ALIGNMENT:
        return None
    candidates = _layouts(tuple((part.shape, part.strides) for part in parts))
    for layout, shape, offsets in candidates:
        if all(
            part.pointer == first.pointer + offset * first.itemsize
            for part, offset in zip(parts, offsets, strict=True)
        ):
            return Source(layout, shape, first.pointer)
    return None


@functools.lru_cache(maxsize=1024)
def _layouts(parts: tuple[_Geometry, ...]) -> list[tuple[str, tuple[int, ...], list[int]]]:
    """Each layout that gives the parts these strides, with its shape and the parts' offsets."""
    shape = parts[0][0]
    letters = "bshd"[-len(shape) :]
    sizes = dict(zip(letters, shape, strict=True), p=len(parts))
    found = []
    if all(part_shape == shape for part_shape, _ in parts):
        for outer in itertools.permutations(letters[:-1] + "p" * (len(parts) > 1)):
            layout = "".join(outer) + "d"
            whole = tuple(sizes[letter] for letter in layout)
            stride = dict(zip(layout, dense_strides(whole), strict=True))
            wanted = [stride[letter] for letter in letters]
            if all(same_elements(*part, wanted) for part in parts):
                found.append((layout, whole, [stride.get("p", 0) * n for n in range(len(parts))]))
    if len(parts) > 1 and all(part_shape[:-2] == shape[:-2] for part_shape, _ in parts):
        widths = (part_shape[-2] * part_shape[-1] for part_shape, _ in parts)
        *offsets, width = itertools.accumulate(widths, initial=0)
        for outer in itertools.permutations(letters[:-2]):
            whole = (*(sizes[letter] for letter in outer), width)
            stride = dict(zip(outer, dense_strides(whole), strict=False))
            wanted = [stride[letter] for letter in letters[:-2]]
            if all(same_elements(*part, [*wanted, part[0][-1], 1]) for part in parts):
                found.append(("".join(outer) + "(phd)", whole, offsets))
    return found
