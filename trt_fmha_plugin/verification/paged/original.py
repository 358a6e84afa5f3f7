"""What the original of a paged model gives for a sequence."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph.inputs import traced_inputs
from trt_fmha_plugin.graph.paged import Paged
from trt_fmha_plugin.graph.signature import Shapes, Sizes, choose_shapes
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.runtime.paged import PagedInterface, model_interface
from trt_fmha_plugin.transforms.expand import expand_model
from trt_fmha_plugin.verification.coverage import widest_window


class Original:
    """The model as it was exported. It runs one sequence at a time, with a mask of ones."""

    def __init__(self, model: ModelProto, folder: Path | None, fused: ModelProto) -> None:
        paged, self._origin = matching_interface(model, fused)
        self._inputs = traced_inputs(model, self._origin.static)
        self._session = CpuSession(expand_model(model), folder)
        self._tokens = paged.token_inputs[0].name
        self._features = {
            value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim[1:]]
            for value in fused.graph.output
        }
        # Otherwise it is as long as a static cache.
        self._mask_grows = any(
            e.name == self._origin.mask and 1 in e.dynamic_axes and e.dynamic_axes[1].kind != "room"
            for e in self._inputs
        )
        # A cache that is made for a window may have to hold all of it.
        self._least_room = min(widest_window(fused) + 1, paged.max_length or 2**31)

    def longest_in(self, shapes: Shapes) -> int:
        if self._tokens not in shapes:
            raise InputError(
                f"for a paged model, shapes give the longest sequence: write {self._tokens}:1x512"
            )
        return shapes[self._tokens][1]

    def run(self, sequence: Arrays, counts: Sequence[int]) -> Iterator[Arrays]:
        """The outputs of each chunk, as [tokens, ...]."""
        origin, start = self._origin, 0
        room = max(sum(counts), self._least_room)
        roomy = choose_shapes(self._inputs, Sizes(batch=1, length=1, past=room - 1))
        caches: Arrays = {name: np.zeros(roomy[name]) for name in origin.static}
        for count in counts:
            sizes = Sizes(batch=1, length=count, past=start)
            shapes = choose_shapes(self._inputs, sizes, {n: x.shape for n, x in caches.items()})
            if self._mask_grows:
                shapes[origin.mask or ""] = (shapes[self._tokens][0], start + count)
            values = {name: array[start : start + count] for name, array in sequence.items()}
            values |= caches | self._place(start, count, shapes)
            # If the export fixes its batch, each row gets the sequence.
            feed = {
                e.name: np.full(shapes[e.name], values.get(e.name, 1), e.dtype)
                for e in self._inputs
            }
            results = self._session.run(feed)
            caches = {past: results.pop(present) for past, present in origin.pools.items()}
            start += count
            batch = shapes[self._tokens][0]
            yield {name: self._first_rows(name, array, batch) for name, array in results.items()}

    def _first_rows(self, name: str, array: NDArray[Any], batch: int) -> NDArray[Any]:
        """The first sequence's part of an output, whose tokens need not have their own axis."""
        features = self._features.get(name)
        if features is None or 0 in features or array.size % math.prod([batch, *features]):
            return np.asarray(array[0])
        return np.asarray(array.reshape(batch, -1, *features)[0])

    def _place(self, start: int, count: int, shapes: Shapes) -> Arrays:
        """The inputs which say that `count` new tokens follow `start` others."""
        origin, end = self._origin, start + count
        values: dict[str, Any] = {
            e.name: end - e.use.offset for e in self._inputs if e.use and e.use.role == "total"
        }
        values |= {name: start + a * count + b for name, (a, b) in origin.counts.items()}
        if origin.mask:
            values[origin.mask] = np.arange(shapes[origin.mask][-1]) < end
        if origin.positions:
            values[origin.positions] = np.arange(start, end)
        return values


def matching_interface(original: ModelProto, fused: ModelProto) -> tuple[PagedInterface, Paged]:
    """That of a paged model. Raises InputError unless it could have come from the original."""
    paged = model_interface(fused)
    assert paged and paged.origin
    known = {value.name for value in (*original.graph.input, *original.graph.output)}
    wanted = {entry.name for entry in paged.token_inputs}.union(*paged.pools.items())
    wanted.update(filter(None, (paged.origin.mask, paged.origin.positions, *paged.origin.counts)))
    if missing := wanted - known:
        raise InputError(
            f"only the paged model has {min(missing)!r}: give a model and the result of "
            "rewriting it"
        )
    return paged, paged.origin
