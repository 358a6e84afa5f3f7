"""How a paged model is called: its inputs, their sizes, and the batch of one step."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph.paged import (
    KV_LENGTHS,
    OUTPUT_INDICES,
    PAGE_TABLE,
    Q_OFFSETS,
    Paged,
    read_paged,
)
from trt_fmha_plugin.graph.signature import Input, Shapes, model_inputs

BATCH_INPUTS = (Q_OFFSETS, KV_LENGTHS, PAGE_TABLE, OUTPUT_INDICES)
# Starts the name of an engine, which is all the metadata that one keeps.
_ENGINE_NAME = "trt_fmha_plugin.paged "


@dataclass(frozen=True)
class StepSizes:
    """The dynamic axes of a paged model. `width` is the page table's, and `pages` a pool's."""

    tokens: int
    sequences: int
    width: int
    outputs: int
    pages: int


@dataclass(frozen=True)
class Chunk:
    """A sequence's part in a step: `count` new tokens after `start` cached ones."""

    start: int
    count: int
    pages: Sequence[int]


@dataclass(frozen=True)
class PagedInterface:
    """`pools` has the present output of each past input."""

    inputs: Sequence[Input]
    pools: Mapping[str, str]
    max_length: int | None = None
    # What became of the original's inputs. An engine does not know it.
    origin: Paged | None = None

    @property
    def page_size(self) -> int:
        return self._fixed_axes(next(e for e in self.inputs if e.name in self.pools))[0]

    @property
    def token_inputs(self) -> list[Input]:
        """Those with an entry for each new token."""
        return [e for e in self.inputs if e.name not in (*BATCH_INPUTS, *self.pools)]

    @property
    def engine_name(self) -> str:
        return _ENGINE_NAME + json.dumps([dict(self.pools), self.max_length])

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def sequences_in(self, feed: Arrays) -> Iterator[Arrays]:
        """The new tokens in each row of a feed of the original, without their padding."""
        tokens = {entry.name: feed[entry.name] for entry in self.token_inputs}
        batch, length = next(iter(tokens.values())).shape[:2]
        real = np.ones((batch, length), bool)
        if self.origin and self.origin.mask in feed:
            mask = feed[self.origin.mask] != 0
            if self.origin.static:
                real &= np.arange(length) < mask.sum(1, keepdims=True)
            else:
                real &= mask[:, -length:]
        for row in np.flatnonzero(real.any(1)):
            yield {name: array[row][real[row]] for name, array in tokens.items()}

    def shapes(self, sizes: StepSizes) -> Shapes:
        own = {
            Q_OFFSETS: (sizes.sequences + 1,),
            KV_LENGTHS: (sizes.sequences,),
            PAGE_TABLE: (sizes.sequences, sizes.width),
            OUTPUT_INDICES: (sizes.outputs,),
        }
        return {
            e.name: own.get(e.name)
            or (sizes.pages if e.name in self.pools else sizes.tokens, *self._fixed_axes(e))
            for e in self.inputs
        }

    def sizes_in(self, shapes: Shapes) -> dict[str, int]:
        """The fields of StepSizes that these shapes give. Raises InputError if two disagree."""
        found: dict[str, int] = {}
        for name, shape in shapes.items():
            own = {
                Q_OFFSETS: {"sequences": shape[0] - 1},
                KV_LENGTHS: {"sequences": shape[0]},
                PAGE_TABLE: {"sequences": shape[0], "width": shape[-1]},
                OUTPUT_INDICES: {"outputs": shape[0]},
            }.get(name) or {"pages" if name in self.pools else "tokens": shape[0]}
            for field, size in own.items():
                if found.setdefault(field, size) != size:
                    raise InputError(
                        f"the shape of {name!r} is for {size} {field}, and another for "
                        f"{found[field]}: give only one of them"
                    )
        return found

    def empty_pools(self, pages: int) -> Arrays:
        pools = (e for e in self.inputs if e.name in self.pools)
        return {e.name: np.zeros((pages, *self._fixed_axes(e)), e.dtype) for e in pools}

    def padded(self, feed: Arrays, sizes: StepSizes) -> Arrays:
        """A step at larger sizes. Added sequences are empty, and added tokens belong to none."""
        shapes = self.shapes(sizes)
        return {
            name: np.pad(
                array,
                [
                    (0, wanted - size)
                    for wanted, size in zip(shapes[name], array.shape, strict=True)
                ],
                "edge" if name == Q_OFFSETS else "constant",
            )
            for name, array in feed.items()
        }

    def sizes_of(self, feed: Arrays, pages: int) -> StepSizes:
        """Those of a step without its pools."""
        return StepSizes(**self.sizes_in({name: x.shape for name, x in feed.items()}), pages=pages)

    @staticmethod
    def _fixed_axes(entry: Input) -> tuple[int, ...]:
        axes = (entry.axes or ())[1:]
        fixed = tuple(size for size in axes if isinstance(size, int))
        if fixed != axes:
            raise InputError(
                f"input {entry.name!r} of a paged model has a second dynamic axis: fix its size"
            )
        return fixed


def batch_inputs(chunks: Sequence[Chunk], wanted: Sequence[int] | None = None) -> Arrays:
    """The inputs that describe a step. By default each sequence's last output is wanted."""
    offsets = [0, *itertools.accumulate(chunk.count for chunk in chunks)]
    width = max(len(chunk.pages) for chunk in chunks)
    values = {
        Q_OFFSETS: offsets,
        KV_LENGTHS: [chunk.start + chunk.count for chunk in chunks],
        PAGE_TABLE: [
            [*chunk.pages, *[chunk.pages[0]] * (width - len(chunk.pages))] for chunk in chunks
        ],
        OUTPUT_INDICES: [end - 1 for end in offsets[1:]] if wanted is None else wanted,
    }
    return {name: np.array(numbers, np.int32) for name, numbers in values.items()}


def model_interface(model: ModelProto) -> PagedInterface | None:
    """None unless `rewrite --cache paged` wrote the model."""
    paged = read_paged(model)
    if paged is None:
        return None
    inputs = model_inputs(model)
    names = {value.name for value in (*model.graph.input, *model.graph.output)}
    if lost := {*BATCH_INPUTS, *paged.pools, *paged.pools.values()} - names:
        raise InputError(f"the paged model has lost {min(lost)!r}: rewrite the original again")
    return PagedInterface(inputs, paged.pools, paged.max_length, paged)


def engine_interface(
    name: str, inputs: Sequence[Input], outputs: Sequence[str]
) -> PagedInterface | None:
    """That of an engine. If another tool built it, the names of its pools have to pair them."""
    if name.startswith(_ENGINE_NAME):
        return PagedInterface(inputs, *json.loads(name.removeprefix(_ENGINE_NAME)))
    if not {entry.name for entry in inputs}.issuperset(BATCH_INPUTS):
        return None
    pasts = [entry.name for entry in inputs if len(entry.axes or ()) == 4]
    pairs = [(a, b) for a in pasts for b in outputs if "present" in b and _place(a) == _place(b)]
    is_paired = pasts and [past for past, _ in pairs] == pasts
    if not is_paired or len({present for _, present in pairs}) < len(pasts):
        return None
    return PagedInterface(inputs, dict(pairs))


def _place(name: str) -> list[str]:
    """The layer and part that the name of a cache gives."""
    return re.findall("[a-z]+|[0-9]+", re.sub("(past|present)(_key_values?)?", "", name.lower()))
