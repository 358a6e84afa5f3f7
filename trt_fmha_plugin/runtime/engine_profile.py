"""Optimisation profiles: the user's shapes, completed by suggestions for what they leave open."""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx import ModelProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph.dataflow import reach
from trt_fmha_plugin.graph.signature import (
    Axis,
    Input,
    Shapes,
    ShapesLike,
    Sizes,
    axis_lengths,
    choose_shapes,
    evaluate,
    parse_shapes,
)

SUGGESTED_SIZES = (
    Sizes(batch=1, length=1, past=0, side=224),
    Sizes(batch=4, length=128, past=128, side=224),
    Sizes(batch=16, length=512, past=512, side=224),
)
# Latents are smaller than images: these are those of 512 x 512 pixels.
_LATENT_SIDE = 64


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

    def complete(choose: Callable[..., Shapes], sizes: Sequence[Sizes]) -> list[Shapes]:
        chosen = (choose(inputs, *pair) for pair in zip(sizes, given, strict=True))
        return [{name: shapes[name] for name in dynamic} for shapes in chosen]

    low, best, high = complete(_suggest, SUGGESTED_SIZES)
    # A shape is a guess if other suggestions would have changed it.
    others = [Sizes(batch=3, length=5, past=7, side=9)] * 3
    suggested = [low, best, high] != complete(choose_shapes, others)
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


def with_total_lengths(profile: Profile, model: ModelProto, inputs: Sequence[Input]) -> Profile:
    """Adds the range of each input that counts all tokens and sets a shape with that count.

    As in trtexec, such an input's value takes the place of its shape.
    """
    producers = {name: node for node in model.graph.node for name in node.output}

    def sources(name: str) -> Sequence[str]:
        node = producers.get(name)
        return node.input if node and node.op_type not in ("Shape", "Size") else ()

    def tokens(shapes: Shapes) -> int:
        axes = [(e, n, axis) for e in inputs for n, axis in e.dynamic_axes.items()]
        return sum(
            max((shapes[e.name][n] for e, n, axis in axes if axis.kind == kind), default=0)
            for kind in ("past", "length")
        )

    counted = reach(
        [node.input[1] for node in model.graph.node if node.op_type == "Range"], sources
    )
    names = [
        entry.name
        for entry in inputs
        if entry.name in counted and "total" in entry.name.lower() and entry.axes in ((), (1,))
    ]
    points = zip(
        (profile.min, profile.opt, profile.max),
        (1, tokens(profile.opt), tokens(profile.max)),
        strict=True,
    )
    low, best, high = (own | dict.fromkeys(names, (max(1, value),)) for own, value in points)
    return Profile(low, best, high, profile.suggested)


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


def _suggest(inputs: Sequence[Input], sizes: Sizes, given: Shapes) -> Shapes:
    """Shapes near these sizes, with no more tokens than static caches and tables have room for."""
    uses = [entry.use for entry in inputs if entry.use and entry.use.count]
    rooms = [room for use in uses if use.extent and (room := use.extent.size)]
    sizes = dataclasses.replace(sizes, length=min([sizes.length, *rooms]))
    usual = choose_shapes(inputs, sizes, given, _own_lengths(inputs, sizes))
    known = axis_lengths(inputs, usual)
    limits = {x for e in inputs for x in e.limits if all(s.key in known for s in x.symbols)}
    if all(evaluate(-limit, known) == 0 for limit in limits):
        return usual
    kinds = ("length", "past", "side")
    free = {key: known[key] for _, axis, key in _free_axes(inputs) if axis.kind in kinds}
    limited = {symbol.key for limit in limits for symbol in limit.symbols}
    if not limited <= free.keys():  # such as a mask's length, which follows from the others
        limited = set(free)
    pasts = {key for _, axis, key in _free_axes(inputs) if axis.kind == "past"}
    limited |= pasts if pasts & limited else set()

    def up_to(most: int) -> Shapes:
        lengths = free | {key: min(free[key], most) for key in limited}
        return choose_shapes(inputs, sizes, given, lengths)

    def exceeded(most: int) -> int:
        lengths = axis_lengths(inputs, up_to(most))
        return sum(evaluate(-limit, lengths) > 0 for limit in limits)

    # What the given shapes exceed by themselves is not for a suggestion to mend.
    return up_to(bisect.bisect(range(1, max([1, *free.values()]) + 1), exceeded(1), key=exceeded))


def _free_axes(inputs: Sequence[Input]) -> list[tuple[Input, Axis, str]]:
    """The axes that follow from no other, each with its input and its symbol."""
    axes = ((entry, axis) for entry in inputs for axis in entry.dynamic_axes.values())
    return [(entry, axis, symbol.key) for entry, axis in axes if (symbol := axis.size.symbol)]


def _own_lengths(inputs: Sequence[Input], sizes: Sizes) -> dict[str, int]:
    """Those of latents, and of signals, which get as many frames as a text gets tokens."""
    axes = _free_axes(inputs)
    lengths = {key: _LATENT_SIDE for e, axis, key in axes if axis.kind == "side" and _is_latent(e)}
    signals = {
        key: axis.first_frame + (sizes.length - 1) * axis.hop
        for entry, axis, key in axes
        if entry.use and entry.use.role == "signal" and axis.kind == "length"
    }
    texts = {key: sizes.length for _, axis, key in axes if axis.kind == "length" and signals}
    return lengths | texts | signals


def _is_latent(entry: Input) -> bool:
    """An image has one channel or three. Some latents have three too, so their name counts."""
    fixed = [axis.size.size for axis in entry.dynamic_axes.values()]
    fixed += [axis for axis in (entry.axes or ())[1:] if isinstance(axis, int)]
    is_mask = entry.use is not None and entry.use.role in ("mask", "additive")
    is_deep = 3 not in fixed and any(size and size > 3 for size in fixed)
    return "latent" in entry.name.lower() or (is_deep and not is_mask)


def _past_suggestion(inputs: Sequence[Input], low: Shapes, others: Shapes) -> Shapes:
    """The minimal shapes that must be the optimal ones too, as the suggestion lies below them."""
    unranked = {entry.name for entry in inputs if entry.axes is None} & set(low)
    usual = _suggest(inputs, SUGGESTED_SIZES[1], {n: low[n] for n in unranked} | others)
    fits = all(a <= b for name in low for a, b in zip(low[name], usual[name], strict=False))
    return {name: low[name] for name in unranked} if fits else low
