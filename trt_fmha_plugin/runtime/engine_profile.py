"""Optimisation profiles: the user's shapes, completed by suggestions for what they leave open."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph.signature import (
    Input,
    Shapes,
    ShapesLike,
    Sizes,
    choose_shapes,
    parse_shapes,
)

SUGGESTED_SIZES = (
    Sizes(batch=1, length=1, past=0, side=224),
    Sizes(batch=4, length=128, past=128, side=224),
    Sizes(batch=16, length=512, past=512, side=224),
)


@dataclass(frozen=True)
class Profile:
    """The shapes of the dynamic inputs. `suggested` says whether any size is a guess."""

    min: Shapes
    opt: Shapes
    max: Shapes
    suggested: bool


def make_profile(
    inputs: Sequence[Input],
    min_shapes: ShapesLike | None = None,
    opt_shapes: ShapesLike | None = None,
    max_shapes: ShapesLike | None = None,
) -> Profile:
    """As in trtexec, an input with only an optimal shape is fixed to it.

    A size given for a named axis holds for every input with that axis.
    """
    low, best, high = (
        parse_shapes(given, inputs) if given else {}
        for given in (min_shapes, opt_shapes, max_shapes)
    )
    stated = [low, best, high]
    derived = [entry for entry in inputs if entry.unpadded]
    inputs = [entry for entry in inputs if not entry.unpadded]
    low, best, high = ({e.name: own[e.name] for e in inputs if e.name in own} for own in stated)
    fixed = {name: shape for name, shape in best.items() if name not in low | high}
    given = [fixed | low, _past_suggestion(inputs, low, high | best) | high | best, fixed | high]
    dynamic = [entry.name for entry in inputs if entry.is_dynamic]

    def complete(sizes: Sequence[Sizes]) -> list[Shapes]:
        chosen = (choose_shapes(inputs, *pair) for pair in zip(sizes, given, strict=True))
        return [{name: shapes[name] for name in dynamic} for shapes in chosen]

    low, best, high = complete([_within_caches(inputs, sizes) for sizes in SUGGESTED_SIZES])
    # A shape is a guess if other suggestions would have changed it.
    suggested = [low, best, high] != complete([Sizes(batch=3, length=5, past=7, side=9)] * 3)
    for entry in derived:
        _add_token_indices(entry, inputs, stated, (low, best, high))
        suggested |= entry.name not in stated[1]
    for name in low:
        if not all(a <= b <= c for a, b, c in zip(low[name], best[name], high[name], strict=False)):
            raise InputError(
                f"input {name!r} has the shapes min {list(low[name])}, opt {list(best[name])} and "
                f"max {list(high[name])}: give all three, with min <= opt <= max on every axis"
            )
    return Profile(low, best, high, suggested)


def _add_token_indices(
    entry: Input, inputs: Sequence[Input], stated: Sequence[Shapes], points: Sequence[Shapes]
) -> None:
    """From one token to a whole batch, and by default half of the usual batch."""
    assert entry.unpadded
    mask = next((other for other in inputs if other.name == entry.unpadded.mask), None)
    if mask is None:
        raise InputError(f"the model lacks its mask {entry.unpadded.mask!r}: rewrite it again")
    fixed = [size for size in mask.axes or () if isinstance(size, int)]
    _, usual, most = (math.prod(point.get(mask.name, fixed)) for point in points)
    least, best, largest = (own.get(entry.name, ()) for own in stated)
    if not (least or largest):
        least = largest = best
    least, largest = least or (1,), largest or (most,)
    best = best or min(max(least, (usual // 2,)), largest)
    for point, shape in zip(points, (least, best, largest), strict=True):
        point[entry.name] = shape


def _within_caches(inputs: Sequence[Input], sizes: Sizes) -> Sizes:
    """No more new tokens than a static cache has room for."""
    uses = [entry.use for entry in inputs if entry.use and entry.use.count]
    rooms = [room for use in uses if use.extent and (room := use.extent.size)]
    return dataclasses.replace(sizes, length=min([sizes.length, *rooms]))


def _past_suggestion(inputs: Sequence[Input], low: Shapes, others: Shapes) -> Shapes:
    """The minimal shapes that must be the optimal ones too, as the suggestion lies below them."""
    unranked = {entry.name for entry in inputs if entry.axes is None} & set(low)
    sizes = _within_caches(inputs, SUGGESTED_SIZES[1])
    usual = choose_shapes(inputs, sizes, {n: low[n] for n in unranked} | others)
    fits = all(a <= b for name in low for a, b in zip(low[name], usual[name], strict=False))
    return {name: low[name] for name in unranked} if fits else low
