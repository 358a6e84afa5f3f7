"""One run of an original, as the step of its paged model that does the same."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.small_floats import FP8_MAX
from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.ops.operators import KvAppendSpec
from trt_fmha_plugin.runtime.paged import Chunk, batch_inputs
from trt_fmha_plugin.verification.paged.original import matching_interface


@dataclass(frozen=True)
class _Row:
    """One sequence of the original's batch, with the places of its real past and new tokens."""

    index: int
    past: NDArray[np.intp]
    new: NDArray[np.intp]


class SingleStep:
    """The paged model gives each sequence's last output, as it would for generation."""

    def __init__(self, original: ModelProto, fused: ModelProto, feed: Arrays) -> None:
        self._paged, self._origin = matching_interface(original, fused)
        self._given, self._steps = feed, dict(_steps(fused))
        self._batch, self._length = feed[self._paged.token_inputs[0].name].shape[:2]
        self._rows = [row for row in map(self._row, range(self._batch)) if len(row.new)]
        if not self._rows:
            raise InputError("the mask hides every new token: give other inputs")

    def feed(self) -> Arrays:
        """The paged model's inputs, with the pasts in its pools."""
        paged, chunks, used = self._paged, [], 0
        for row in self._rows:
            pages = paged.pages_for(len(row.past) + len(row.new))
            chunks.append(Chunk(len(row.past), len(row.new), range(used, used + pages)))
            used += pages
        pools = paged.empty_pools(used)
        for name, pool in pools.items():
            past, slots = self._tokens_first(name, pool), pool.reshape(-1, *pool.shape[2:])
            for row, chunk in zip(self._rows, chunks, strict=True):
                start, values = chunk.pages[0] * paged.page_size, past[row.index, row.past]
                if pool.itemsize == 1:
                    values = np.clip(
                        values.astype(np.float32) / self._steps[name], -FP8_MAX, FP8_MAX
                    )
                slots[start : start + chunk.start] = values
        tokens = {
            e.name: np.concatenate([self._given[e.name][row.index, row.new] for row in self._rows])
            for e in paged.token_inputs
        }
        return tokens | batch_inputs(chunks) | pools

    def comparable(self, results: Mapping[str, Any], expected: Mapping[str, Any]) -> Arrays:
        """The expected results, with the paged model's rows in their places."""
        own = dict(expected)
        for name in expected.keys() - self._origin.pools.values():
            own[name] = expected[name].copy()
            tokens = own[name].reshape(self._batch, -1, *results[name].shape[1:])
            for row, values in zip(self._rows, results[name], strict=True):
                # An original may give the outputs of its last tokens only.
                if (place := row.new[-1] - self._length + tokens.shape[1]) >= 0:
                    tokens[row.index, place] = values
        return own

    def _row(self, index: int) -> _Row:
        origin, length = self._origin, self._length
        mask = self._given[origin.mask][index] != 0 if origin.mask else None
        if origin.static:
            end = self._end(index) if mask is None else int(mask.sum())
            row = _Row(index, np.arange(end - length), np.arange(min(end, length)))
        elif mask is None:
            name = next(iter(origin.pools))
            axis = Layout.parse(origin.layouts[name]).groups.index("s")
            row = _Row(index, np.arange(self._given[name].shape[axis]), np.arange(length))
        else:
            row = _Row(index, np.flatnonzero(mask[:-length]), np.flatnonzero(mask[-length:]))
        if origin.positions:
            given = np.broadcast_to(self._given[origin.positions], (self._batch, length))
            if np.any(given[index, row.new] != len(row.past) + np.arange(len(row.new))):
                raise InputError(
                    f"{origin.positions!r} does not count on from the real past tokens of sequence "
                    f"{index}, as a paged model does: give positions that do"
                )
        return row

    def _end(self, index: int) -> int:
        """A sequence's length with its new tokens, by an input that counts them."""
        name, (factor, constant) = next(iter(self._origin.counts.items()))
        count = np.broadcast_to(self._given[name].ravel(), self._batch)[index]
        return int(count + (1 - factor) * self._length - constant)

    def _tokens_first(self, name: str, pool: NDArray[Any]) -> NDArray[Any]:
        """A past as [batch, tokens, heads, size]."""
        layout, past = Layout.parse(self._origin.layouts[name]), self._given[name]
        sizes = {"b": self._batch, "s": past.shape[layout.groups.index("s")]}
        sizes |= {"h": pool.shape[2], "d": pool.shape[3]}
        letters = layout.letters if "h" in layout.letters else f"h{layout.letters}"
        return past.reshape([sizes[x] for x in letters]).transpose([*map(letters.index, "bshd")])


def _steps(fused: ModelProto) -> Iterator[tuple[str, float]]:
    """Each pool, with the step that it has if it is FP8."""
    for node in fused.graph.node:
        if protos.is_kv_append(node):
            spec = KvAppendSpec.from_attributes(protos.attributes(node))
            yield from zip(node.input, (spec.k_scale, spec.v_scale), strict=False)
