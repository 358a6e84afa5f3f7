"""The optimisation profiles of a paged model: one for steps with a prefill, one for decoding."""

from __future__ import annotations

from dataclasses import asdict

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph.signature import ShapesLike, parse_shapes
from trt_fmha_plugin.runtime.engine_profile import Profile
from trt_fmha_plugin.runtime.paged import PagedInterface, StepSizes

# Suggestions for the usual and the largest step: new tokens, sequences, and tokens of a sequence.
_USUAL, _LARGEST = (512, 4, 1024), (2048, 32, 8192)
_POOL_TOKENS = 65536


def paged_profiles(
    paged: PagedInterface,
    min_shapes: ShapesLike | None,
    opt_shapes: ShapesLike | None,
    max_shapes: ShapesLike | None,
) -> tuple[Profile, Profile]:
    """The shapes given are the first's. The second has one new token for each sequence."""
    stated = [
        paged.sizes_in(parse_shapes(given, paged.inputs)) if given else {}
        for given in (min_shapes, opt_shapes, max_shapes)
    ]
    least, usual, most = stated
    low = asdict(StepSizes(1, 1, 1, 1, 1)) | least
    suggested = _suggestion(paged, _LARGEST, most)
    high = {x: max(n, low[x], usual.get(x, 0)) for x, n in suggested.items()} | most
    suggested = _suggestion(paged, _USUAL, usual)
    best = {x: min(max(n, low[x]), high[x]) for x, n in suggested.items()} | usual
    for field in low:
        if not 1 <= low[field] <= best[field] <= high[field]:
            raise InputError(
                f"the shapes are for min {low[field]}, opt {best[field]} and max {high[field]} "
                f"{field}: give them with 1 <= min <= opt <= max"
            )
    is_guess = any(len(own) < len(low) for own in stated[1:])
    prefill = [StepSizes(**point) for point in (low, best, high)]
    decode = [StepSizes(s.sequences, s.sequences, s.width, s.sequences, s.pages) for s in prefill]

    def profile(points: list[StepSizes]) -> Profile:
        first, second, third = map(paged.shapes, points)
        return Profile(first, second, third, is_guess)

    return profile(prefill), profile(decode)


def _suggestion(
    paged: PagedInterface, step: tuple[int, int, int], given: dict[str, int]
) -> dict[str, int]:
    tokens, sequences, length = step
    sequences = given.get("sequences", sequences)
    width = given.get("width", paged.pages_for(min(length, paged.max_length or length)))
    pages = max(width, paged.pages_for(_POOL_TOKENS))
    return asdict(StepSizes(max(tokens, sequences), sequences, width, sequences, pages))
