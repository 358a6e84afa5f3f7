"""Optimisation profiles: the user's shapes, completed by suggestions for what they leave open."""

from __future__ import annotations

import dataclasses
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
    fixed = {name: shape for name, shape in best.items() if name not in low | high}
    given = [fixed | low, _past_suggestion(inputs, low, high | best) | high | best, fixed | high]
    dynamic = [entry.name for entry in inputs if entry.is_dynamic]

    def complete(sizes: Sequence[Sizes]) -> list[Shapes]:
        chosen = (choose_shapes(inputs, *pair) for pair in zip(sizes, given, strict=True))
        return [{name: shapes[name] for name in dynamic} for shapes in chosen]

    low, best, high = complete([_within_caches(inputs, sizes) for sizes in SUGGESTED_SIZES])
    # A shape is a guess if other suggestions would have changed it.
    suggested = [low, best, high] != complete([Sizes(batch=3, length=5, past=7, side=9)] * 3)
    for name in dynamic:
        if not all(a <= b <= c for a, b, c in zip(low[name], best[name], high[name], strict=False)):
            raise InputError(
                f"input {name!r} has the shapes min {list(low[name])}, opt {list(best[name])} and "
                f"max {list(high[name])}: give all three, with min <= opt <= max on every axis"
            )
    return Profile(low, best, high, suggested)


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
