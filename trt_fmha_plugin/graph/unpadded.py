"""The interface of an unpadded model: its input `token_indices`, and its outputs' padding."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import ModelProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays

TOKEN_INDICES = "token_indices"
_KEY = "trt_fmha_plugin.unpadded"
_ENGINE_NAME = f"{_KEY} "


def token_indices(
    attention_mask: ArrayLike, multiple: int = 1, *, padding_value: int = 0
) -> NDArray[np.int32]:
    """The input `token_indices` of a model that `rewrite --unpad` wrote.

    Args:
        attention_mask: The model's input of [batch, length] that marks the padding.
        multiple: The result is filled up with -1 to a multiple of this, so that a few lengths and
            their CUDA graphs serve all batches.
        padding_value: What the mask holds at padded positions. The rewrite's report gives it.
    """
    mask = np.asarray(attention_mask)
    if mask.ndim != 2:
        raise InputError(f"the mask has the shape {list(mask.shape)}: give one of [batch, length]")
    if not isinstance(multiple, int | np.integer) or multiple < 1:
        raise InputError(f"multiple is {multiple!r}: give an integer from 1, such as 64")
    real = np.flatnonzero(mask != padding_value).astype(np.int32)
    length = -(-max(len(real), 1) // multiple) * multiple
    return np.pad(real, (0, length - len(real)), constant_values=-1)


@dataclass(frozen=True)
class OutputTokens:
    """An output in memory: [..., batch, between, length, inner], or with the length first."""

    between: int
    inner: int
    is_length_first: bool


@dataclass(frozen=True)
class Unpadded:
    """What an unpadded model stores in its metadata. `outputs` have padded positions."""

    mask: str = "attention_mask"
    padding_value: int = 0
    outputs: Mapping[str, OutputTokens] = dataclasses.field(default_factory=dict)

    @property
    def engine_name(self) -> str:
        return _ENGINE_NAME + json.dumps([self.mask, self.padding_value])

    def complete(self, feed: Mapping[str, Any]) -> Arrays:
        """The feed with `token_indices`. If it has them, they must cover its mask."""
        if self.mask not in feed:
            raise InputError(f"the inputs lack {self.mask!r}: give it, or give {TOKEN_INDICES}")
        wanted = token_indices(feed[self.mask], padding_value=self.padding_value)
        given = np.asarray(feed.get(TOKEN_INDICES, wanted))
        if not np.array_equal(given[given != -1], wanted[wanted != -1]):
            raise InputError(
                f"{TOKEN_INDICES} does not list the real tokens of {self.mask!r}: leave it out, "
                "or make it with trt_fmha_plugin.token_indices"
            )
        return {**feed, TOKEN_INDICES: given}

    def aligned(
        self, feed: Mapping[str, Any], results: Mapping[str, Any], expected: Mapping[str, Any]
    ) -> Arrays:
        """The results, with the expected values in place of finite ones at padded positions."""
        return dict(results) | {
            name: self._aligned(feed, place, results[name], expected[name])
            for name, place in self.outputs.items()
            if name in results and name in expected
        }

    def _aligned(
        self, feed: Mapping[str, Any], place: OutputTokens, actual: Any, expected: Any
    ) -> Any:
        if actual.shape != expected.shape or not actual.size:
            return actual
        padded = np.asarray(feed[self.mask]) == self.padding_value
        padded = padded.T if place.is_length_first else padded
        shape = (-1, padded.shape[0], place.between, padded.shape[1], place.inner)
        own, other = actual.reshape(shape), expected.astype(actual.dtype).reshape(shape)
        free = padded[:, None, :, None] & np.isfinite(own.astype(np.float32))
        return np.where(free, other, own).reshape(actual.shape)


class UnpaddedEngine(Unpadded):
    """An engine keeps no metadata but its name, so given indices are trusted."""

    @classmethod
    def named(cls, name: str) -> UnpaddedEngine:
        """If another tool built the engine, its mask must have the usual name and padding."""
        is_ours = name.startswith(_ENGINE_NAME)
        return cls(*json.loads(name.removeprefix(_ENGINE_NAME))) if is_ours else cls()

    def complete(self, feed: Mapping[str, Any]) -> Arrays:
        return dict(feed) if TOKEN_INDICES in feed else super().complete(feed)


def mark_unpadded(model: ModelProto, unpadded: Unpadded) -> None:
    """Marks a model as unpadded."""
    model.metadata_props.add(key=_KEY, value=json.dumps(dataclasses.asdict(unpadded)))


def read_unpadded(model: ModelProto) -> Unpadded | None:
    """What `mark_unpadded` stored, if anything."""
    text = next((entry.value for entry in model.metadata_props if entry.key == _KEY), None)
    if text is None:
        return None
    try:
        stored = json.loads(text)
        outputs = {name: OutputTokens(**place) for name, place in stored.pop("outputs").items()}
        return Unpadded(**stored, outputs=outputs)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"the metadata {_KEY!r} is damaged: rewrite the original again") from error
