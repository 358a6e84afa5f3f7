"""What the original of a paged model gives for a sequence."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph.inputs import traced_inputs
from trt_fmha_plugin.graph.signature import Shapes, Sizes, choose_shapes
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.runtime.paged import PagedInterface
from trt_fmha_plugin.transforms.expand import expand_model


class Original:
    """The model as it was exported. It runs one sequence at a time, with a mask of ones."""

    def __init__(self, model: ModelProto, folder: Path | None, paged: PagedInterface) -> None:
        self._inputs, self._paged = traced_inputs(model), paged
        known = {value.name for value in (*model.graph.input, *model.graph.output)}
        wanted = {entry.name for entry in paged.token_inputs}.union(*paged.pools.items())
        wanted.update(filter(None, (paged.mask, paged.positions)))
        if missing := wanted - known:
            raise InputError(
                f"only the paged model has {min(missing)!r}: give a model and the result of "
                "rewriting it"
            )
        self._session = CpuSession(expand_model(model), folder)
        self._tokens = paged.token_inputs[0].name

    def sequences_in(self, feed: Arrays) -> Iterator[Arrays]:
        """The rows of a feed, without their padding."""
        tokens = {entry.name: feed[entry.name] for entry in self._paged.token_inputs}
        batch, length = feed[self._tokens].shape[:2]
        real = np.ones((batch, length), bool)
        if self._paged.mask:
            real &= feed[self._paged.mask][:, -length:] != 0
        for row in np.flatnonzero(real.any(1)):
            yield {name: array[row][real[row]] for name, array in tokens.items()}

    def longest_in(self, shapes: Shapes) -> int:
        if self._tokens not in shapes:
            raise InputError(
                f"for a paged model, shapes give the longest sequence: write {self._tokens}:1x512"
            )
        return shapes[self._tokens][1]

    def run(self, sequence: Arrays, counts: Sequence[int]) -> Iterator[Arrays]:
        """The outputs of each chunk, as [tokens, ...]."""
        caches, start = dict[str, NDArray[Any]](), 0
        for count in counts:
            sizes = Sizes(batch=1, length=count, past=start)
            shapes = choose_shapes(
                self._inputs, sizes, {name: x.shape for name, x in caches.items()}
            )
            values = {name: array[start : start + count] for name, array in sequence.items()}
            if self._paged.positions:
                values[self._paged.positions] = np.arange(start, start + count)
            values |= caches
            # The ones are for the mask. If the export fixes its batch, each row gets the sequence.
            feed = {
                e.name: np.full(shapes[e.name], values.get(e.name, 1), e.dtype)
                for e in self._inputs
            }
            results = self._session.run(feed)
            caches = {past: results.pop(present) for past, present in self._paged.pools.items()}
            start += count
            yield {name: array[0] for name, array in results.items()}
