"""Moves tensors between their layouts and FP32 [batch, heads, tokens, size]."""

from __future__ import annotations

import math
from collections.abc import Sequence

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph.value import Size, Value
from trt_fmha_plugin.ops.layout import Layout

# The head count and head size of Q, K or V.
Part = tuple[int, int]


def write(tensors: Sequence[Value], layout: Layout, parts: Sequence[Part]) -> Value:
    """The inverse of `read`."""
    first = tensors[0]
    if layout.concatenates:
        single = Layout((*layout.groups[:-1], "hd"))
        columns = [write([t], single, [part]) for t, part in zip(tensors, parts, strict=True)]
        return columns[0].apply("Concat", *columns[1:], axis=-1)

    _check(layout, parts)
    known = {"p": len(parts), "h": parts[0][0], "d": parts[0][1]}
    shape: list[Size] = []
    for group in layout.groups:
        factor = math.prod(known.get(letter, 1) for letter in group)
        axis = 0 if "b" in group else 2 if "s" in group else None
        shape.append(factor if axis is None else first.size(axis) * factor)
    stacked, axes = first, "bhsd"
    if len(parts) > 1:
        stacked = first.unsqueeze(0).apply("Concat", *(t.unsqueeze(0) for t in tensors[1:]), axis=0)
        axes = "pbhsd"
    order = [axes.index(letter) for letter in _completed(layout) if letter in axes]
    return stacked.transpose(order).reshape(shape)


def read(tensor: Value, layout: Layout, parts: Sequence[Part]) -> list[Value]:
    """Each part of a tensor, as [batch, heads, tokens, size]."""
    if layout.concatenates:
        single = Layout((*layout.groups[:-1], "hd"))
        tensors, start = [], 0
        for heads, size in parts:
            columns = tensor.slice(start, start + heads * size, len(layout.groups) - 1)
            tensors += read(columns, single, [(heads, size)])
            start += heads * size
        return tensors

    _check(layout, parts)
    known = {"p": len(parts), "h": parts[0][0], "d": parts[0][1]}
    sizes: dict[str, Size] = {"b": 1, **known}
    for axis, group in enumerate(layout.groups):
        for letter in set(group) - set(known):
            sizes[letter] = tensor.size(axis) / math.prod(known.get(other, 1) for other in group)
    letters = _completed(layout)
    stacked = tensor.reshape([sizes[letter] for letter in letters])
    stacked = stacked.transpose([letters.index(letter) for letter in "pbhsd"])
    return [stacked.take(part) for part in range(len(parts))]


def _completed(layout: Layout) -> str:
    """The layout's letters, led by those that it leaves out because their size is 1."""
    return "".join(letter for letter in "pbh" if letter not in layout.letters) + layout.letters


def _check(layout: Layout, parts: Sequence[Part]) -> None:
    if len(parts) > 1 and ("p" not in layout.letters or len(set(parts)) > 1):
        raise InputError(f"the packed layout {layout} needs a p, and parts of equal size")
    if parts[0][0] > 1 and "h" not in layout.letters:
        raise InputError(f"the layout {layout} needs an h for its {parts[0][0]} heads")
