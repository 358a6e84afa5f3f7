"""Makes inputs that a model accepts and that exercise its masks."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph.inputs import traced_inputs
from trt_fmha_plugin.graph.signature import (
    Input,
    Shapes,
    Use,
    axis_lengths,
    complete_feed,
    evaluate,
)
from trt_fmha_plugin.verification.rows import is_float

_SMALL_VOCABULARY = 32
_ADDITIVE_FILL = 1e4
_PADDING_ROLES = ("mask", "additive", "lengths", "starts")


def adapt_feed(feed: Arrays, inputs: Sequence[Input]) -> Arrays:
    """The feed of an original model, for the `inputs` of its fused or converted form."""
    feed = dict(complete_feed(inputs, feed))
    with np.errstate(over="ignore"):
        return {
            entry.name: array.astype(entry.dtype, copy=False)
            if is_float(array := feed[entry.name]) and entry.dtype.kind in "fV"
            else array
            for entry in inputs
        }


@dataclass(frozen=True)
class _Draw:
    """What the inputs of one feed share."""

    rng: np.random.Generator
    padding: str
    seed: int
    lengths: dict[str, int]
    # The tokens before the new ones, and all together.
    past: int
    total: int

    def missing(self, shape: tuple[int, ...], total: int) -> NDArray[Any]:
        """By how many tokens each sequence is shorter than `total`, the same for every input."""
        most = min(self.past or total * 2 // 3, total - 1) if self.padding != "none" else 0
        counts = np.random.default_rng(self.seed).integers(min(most, 1), max(most, 0) + 1, shape)
        if counts.size > 1:
            counts.flat[0] = 0
        return counts


class FeedMaker:
    """Makes feeds for `inputs`, from their uses in `model`. Names fill in what those leave open."""

    def __init__(self, inputs: Sequence[Input], model: ModelProto | None = None) -> None:
        if model is not None and any(entry.use is None for entry in inputs):
            traced = {entry.name: entry for entry in traced_inputs(model)}
            inputs = [traced.get(entry.name, entry) for entry in inputs]
        self._inputs = inputs
        self._uses = {entry.name: _use(entry) for entry in inputs}

    @property
    def pads(self) -> bool:
        """Whether the padding changes a feed."""
        return bool(self.masks)

    @property
    def masks(self) -> set[str]:
        """The inputs that hide keys."""
        return {name for name, use in self._uses.items() if use.role in _PADDING_ROLES}

    def make(self, shapes: Shapes, padding: str = "none", seed: int = 0) -> Arrays:
        """`padding` is "none", "right", or "left", which also puts holes into the masks."""
        lengths = axis_lengths(self._inputs, shapes)
        rng = np.random.default_rng(seed)
        draw = _Draw(rng, padding, seed, lengths, *self._tokens(shapes, lengths))
        feed = {
            entry.name: np.asarray(self._values(entry, shapes[entry.name], draw), order="C").astype(
                entry.dtype
            )
            for entry in self._inputs
            if not entry.unpadded
        }
        return dict(complete_feed(self._inputs, feed))

    def _tokens(self, shapes: Shapes, lengths: dict[str, int]) -> tuple[int, int]:
        """The past tokens, and all. A static cache is filled to its end."""
        uses = self._uses.values()
        for use in uses:
            if use.extent and use.count:
                room = evaluate(use.extent, lengths)
                return max(0, room - evaluate(use.count, lengths)), room
        pasts = [
            evaluate(use.extent, lengths) for use in uses if use.role == "cache" and use.extent
        ]
        pasts += [shapes[entry.name][-2] for entry in self._inputs if entry.is_cache]
        past = next(iter(pasts), 0)
        totals = [shapes[e.name][-1] for e in self._inputs if e.name == "attention_mask" and e.axes]
        totals += [
            past + shapes[entry.name][index]
            for entry in self._inputs
            for index, axis in entry.dynamic_axes.items()
            if axis.kind == "length"
        ]
        return past, next(iter(totals), past + 1)

    def _values(self, entry: Input, shape: tuple[int, ...], draw: _Draw) -> NDArray[Any]:
        name, use, rng = entry.name.lower(), self._uses[entry.name], draw.rng
        rows = max(1, min((evaluate(size, draw.lengths) for size in use.rows), default=2**31 - 1))
        if use.role in ("mask", "additive"):
            # The tokens of [batch, tokens, 1] are not on its last axis.
            axes = shape[:-1] if len(shape) > 2 and (entry.axes or (0,))[-1] == 1 else shape
            visible = (_visible_pixels if use.is_plane else _visible)(axes, draw.padding, rng)
            visible = visible.reshape(shape)
            if use.role == "additive":
                # Such a mask may hold a bias too.
                is_biased = draw.padding == "none" and draw.seed > 0
                shown = rng.standard_normal(shape) if is_biased else 0.0
                return np.where(visible, shown, use.hidden * _ADDITIVE_FILL)
            # A table of two rows may be that of the mask's own values.
            if not use.rows or rows <= 2:
                return np.where(visible, use.shown, use.hidden)
            ids = rng.integers(0, rows - 1, shape)
            return np.where(visible, ids + (use.hidden >= 0) * (ids >= use.hidden), use.hidden)
        if entry.dtype.kind == "b" and np.prod(shape) == 1:
            has_cache = any(other.role == "cache" for other in self._uses.values())
            return np.full(shape, draw.past > 0 if has_cache else draw.seed % 2)
        if entry.dtype.kind == "b":
            return rng.random(shape) < 0.8
        if entry.dtype.kind not in "iu":
            is_scale = name.endswith(("scale", "scales"))
            return np.asarray(
                rng.uniform(0.5, 1.5, shape) if is_scale else rng.standard_normal(shape)
            )
        if (counts := _counts(use, shape, draw)) is not None:
            return np.asarray(counts % rows)
        if entry.dtype.itemsize == 1 and not use.rows:
            return rng.integers(np.iinfo(entry.dtype).min, np.iinfo(entry.dtype).max, shape)
        if not use.rows and re.search("type|segment", name):
            # Every other feed has just zeros, in case they index a table of one row.
            return np.sort(rng.integers(0, 1 + draw.seed % 2, shape or 1)).reshape(shape)
        rows = min(rows if use.rows else _SMALL_VOCABULARY, np.iinfo(entry.dtype).max)
        return rng.integers(0, rows, shape)


def _counts(use: Use, shape: tuple[int, ...], draw: _Draw) -> NDArray[Any] | None:
    """The values of an input that counts tokens, or None for any other."""
    total = evaluate(use.extent, draw.lengths) if use.extent else draw.total
    if use.role == "positions":
        positions = np.arange(draw.past, draw.past + shape[-1])
        if draw.padding == "left" and len(shape) > 1 and not (draw.past or use.extent):
            positions %= shape[-1] * 2 // 3 + 1  # as when a row holds two texts
        return np.broadcast_to(positions, shape)
    if use.role == "offsets":
        return np.linspace(0, total, shape[0]).round()
    if use.role == "lengths":
        return np.asarray(np.maximum(0, total - draw.missing(shape, total) - use.offset))
    if use.role == "starts":
        return np.asarray(np.maximum(0, draw.past - draw.missing(shape, total)))
    if use.role in ("past", "total"):
        return np.full(shape, draw.past if use.role == "past" else total - use.offset)
    return None


def _use(entry: Input) -> Use:
    """The use of an input, with the role that its values are drawn for."""
    use, name, axes = entry.use or Use(), entry.name.lower(), entry.axes or ()
    kinds = [axis.kind for axis in entry.dynamic_axes.values()]
    use = dataclasses.replace(use, is_plane=use.is_plane or kinds[-2:] == ["side"] * 2)
    has_tokens = "length" in kinds or (len(axes) > 1 and axes[-1] != 1)
    role = use.role
    if role == "additive" and "mask" not in name:
        role = ""  # Normal values test a bias, and an additive mask as well.
    elif role in ("", "summed", "bound") and "mask" in name and axes:
        is_inverted = "padding" in name
        use = dataclasses.replace(use, shown=int(not is_inverted), hidden=int(is_inverted), rows=())
        role = "mask"
    elif role in ("", "summed", "bound") and entry.dtype.kind in "iu" and (hint := _hint(entry)):
        role = hint
        use = dataclasses.replace(use, offset=use.offset or int(name == "seqlens_k"))
    elif role == "summed":
        role = "" if use.rows else "mask"
    elif role == "bound":
        role = "positions" if has_tokens else "lengths"
    elif role == "slots":
        is_run = has_tokens or (use.count is not None and axes[-1:] == (use.count.size,))
        role = "positions" if is_run else "starts"
    elif role == "mask" and axes == (1,) * len(axes) and entry.axes is not None:
        role = ""  # A switch, such as whether attention is causal.
    return dataclasses.replace(use, role=role)


def _hint(entry: Input) -> str:
    """What the name says of an input of integers."""
    name, rank = entry.name.lower(), len(entry.axes or ())
    if "position" in name and rank:
        return "positions"
    if re.search("offsets|cu_seq", name) and rank == 1:
        return "offsets"
    if "len" in name and not (entry.use and entry.use.rows):
        return "past" if "past" in name else "total" if "total" in name else "lengths"
    return ""


def _visible(shape: tuple[int, ...], padding: str, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Each sequence keeps a key. In a batch, the first keeps all."""
    visible = np.ones(shape, bool)
    batch, keys = visible if len(shape) > 1 else visible[None], shape[-1] if shape else 1
    if padding == "none" or keys < 2:
        return visible
    for index in range(int(len(batch) > 1), len(batch)):
        count = int(rng.integers(1, keys // 2 + 1))
        if padding == "right":
            batch[index, ..., keys - count :] = False
        elif index % 2 or len(batch) == 1:
            batch[index, ..., :count] = False
            if len(batch) == 1 and len(shape) > 2:  # No other sequence has holes.
                batch[index, ..., :-1] &= rng.random(batch[index, ..., :-1].shape) > 0.3
        else:
            batch[index, ..., 1:] = rng.random(batch[index, ..., 1:].shape) > 0.3
    return visible


def _visible_pixels(
    shape: tuple[int, ...], padding: str, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Smaller images in one corner. The last fills a quarter, which any grid of patches shows."""
    visible = np.ones(shape, bool)
    for index in range(int(shape[0] > 1), shape[0]) if padding != "none" else ():
        shares = (0.5, 0.5) if index == shape[0] - 1 else rng.uniform(0.3, 0.9, 2)
        height, width = (
            max(1, int(n * share)) for n, share in zip(shape[-2:], shares, strict=True)
        )
        visible[index, ..., height:, :] = visible[index, ..., width:] = False
    return visible[..., ::-1, ::-1] if padding == "left" else visible
