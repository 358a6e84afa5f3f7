"""Cuts sequences into the steps of a paged model, as a server would."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.runtime.paged import Chunk, PagedInterface, batch_inputs
from trt_fmha_plugin.verification.cases import Case
from trt_fmha_plugin.verification.paged.original import Original

# The new tokens of each sequence's last steps.
_TAIL = (1, 3, 1, 1)
_CHUNK = 200
# More rows of logits in a step would take much memory and show little.
_ROWS = 96


@dataclass(frozen=True)
class _Part:
    """One sequence in one step."""

    chunk: Chunk
    tokens: Arrays
    expected: Arrays


class Script:
    """Sequences that join one after the other, on shuffled pages of pools that start as NaN."""

    def __init__(
        self, paged: PagedInterface, original: Original, sequences: Sequence[Arrays]
    ) -> None:
        self.longest, self._original = max(map(length_of, sequences)), original
        self.paged, self._sequences, self._rng = paged, sequences, np.random.default_rng(0)
        counts = [paged.pages_for(length_of(sequence)) for sequence in sequences]
        order = self._rng.permutation(sum(counts) + 1)
        self._pages = np.split(order, list(itertools.accumulate(counts)))
        self._counts = [_chunk_sizes(length_of(sequence)) for sequence in sequences]
        # The first two prefill together, and the others join the steps after that.
        self._joins = [min(max(0, index - 1), len(_TAIL)) for index in range(len(sequences))]
        self.steps = max(
            first + len(own) for first, own in zip(self._joins, self._counts, strict=True)
        )
        self.pools = {
            name: np.full_like(x, np.nan) for name, x in paged.empty_pools(len(order)).items()
        }

    def cases(self) -> Iterator[Case]:
        """Each step's inputs without the pools, and the original's outputs for them."""
        runs = [
            itertools.chain([None] * first, self._parts(index))
            for index, first in enumerate(self._joins)
        ]
        for number, step in enumerate(itertools.zip_longest(*runs)):
            parts = [part for part in step if part]
            yield self._case(number, [parts[index] for index in self._rng.permutation(len(parts))])

    def _parts(self, index: int) -> Iterator[_Part]:
        sequence, counts, start = self._sequences[index], self._counts[index], 0
        for count, expected in zip(counts, self._original.run(sequence, counts), strict=True):
            tokens = {name: array[start : start + count] for name, array in sequence.items()}
            yield _Part(Chunk(start, count, self._pages[index].tolist()), tokens, expected)
            start += count

    def _case(self, number: int, parts: Sequence[_Part]) -> Case:
        # An original may give the outputs of its last tokens only.
        kept = [min(map(len, part.expected.values())) for part in parts]
        ends = list(itertools.accumulate(part.chunk.count for part in parts))
        places = np.concatenate(
            [np.arange(end - n, end) for end, n in zip(ends, kept, strict=True)]
        )
        rows = self._rng.permutation(len(places))
        rows = rows[(np.arange(len(rows)) < _ROWS) | np.isin(places[rows] + 1, ends)]
        tails = [
            {name: array[-n:] for name, array in part.expected.items()}
            for part, n in zip(parts, kept, strict=True)
        ]
        feed = _joined([part.tokens for part in parts])
        feed |= batch_inputs([part.chunk for part in parts], places[rows].tolist())
        listed = " ".join(f"{part.chunk.start}+{part.chunk.count}" for part in parts)
        expected = {name: array[rows] for name, array in _joined(tails).items()}
        return Case(f"step {number + 1}, cached+new tokens {listed}", feed, expected)


def _chunk_sizes(length: int) -> list[int]:
    """A prefill in chunks, and then as many short steps as there are tokens for."""
    tail = [
        n for n, total in zip(_TAIL, itertools.accumulate(_TAIL), strict=True) if total < length
    ]
    whole, rest = divmod(length - sum(tail), _CHUNK)
    return [*[_CHUNK] * whole, *[rest] * bool(rest), *tail]


def _joined(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def length_of(sequence: Arrays) -> int:
    return len(next(iter(sequence.values())))
