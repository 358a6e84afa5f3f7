"""Rotary position embeddings in plain nodes, which treat each token alone."""

from __future__ import annotations

from trt_fmha_plugin.graph.builder import Builder


def rotate(
    build: Builder, heads: str, cos: str, sin: str, *, half: int, size: int, interleaved: bool
) -> str:
    """Turns the first `half` pairs of each head of a 4-D tensor, whose last axis has `size`.

    `cos` and `sin` have `half` columns, and broadcast along the other axes.
    """
    pairs, axis = ([half, 2], 4) if interleaved else ([2, half], 3)
    turned = build.slice(heads, 3, 0, 2 * half) if 2 * half < size else heads
    turned = build.reshape(turned, [0, 0, 0, *pairs])
    x, y = (build.value(turned).take(n, axis) for n in (0, 1))
    first, second = (part.unsqueeze(axis) for part in (x * cos - y * sin, y * cos + x * sin))
    name = build.reshape(build.op("Concat", first, second, axis=axis), [0, 0, 0, 2 * half])
    if 2 * half < size:
        name = build.op("Concat", name, build.slice(heads, 3, 2 * half, size), axis=3)
    return name
