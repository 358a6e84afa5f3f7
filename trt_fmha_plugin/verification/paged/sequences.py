"""The tokens that a paged model is tried on."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from onnx import ModelProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph.signature import Shapes
from trt_fmha_plugin.runtime.paged import Chunk, PagedInterface, StepSizes, batch_inputs
from trt_fmha_plugin.verification.coverage import widest_window
from trt_fmha_plugin.verification.feeds import FeedMaker
from trt_fmha_plugin.verification.paged.original import Original

# The longest sequence by default, the widest window that it passes, and by how much.
_LONGEST, _LIMIT, _PAST_WINDOW = 261, 2048, 37


def choose_sequences(
    original: Original,
    model: ModelProto,
    paged: PagedInterface,
    feeds: Sequence[Arrays],
    shapes: Shapes,
) -> list[Arrays]:
    """Those of the feeds, or else random ones. One passes the window; one just enters a page."""
    if feeds:
        sequences = [sequence for feed in feeds for sequence in paged.sequences_in(feed)]
        if not sequences:
            raise InputError("the masks of the inputs hide every token: give other inputs")
        return sequences
    window = widest_window(model)
    longest = _LONGEST if window > _LIMIT else max(_LONGEST, window + _PAST_WINDOW)
    longest = max(1, original.longest_in(shapes)) if shapes else longest
    longest = min(longest, paged.max_length or longest)
    lengths = [min(n, longest) for n in (longest, 9, paged.page_size + 2, 1, 23)]
    tokens = _random_tokens(paged, model, sum(lengths))
    spans = itertools.pairwise([0, *itertools.accumulate(lengths)])
    return [{name: array[start:end] for name, array in tokens.items()} for start, end in spans]


def make_feed(paged: PagedInterface, model: ModelProto | None) -> Arrays:
    """A valid step on empty pools: the prefill of two sequences."""
    chunks = [Chunk(0, 5, [0]), Chunk(0, 3, [1])]
    return _random_tokens(paged, model, 8) | batch_inputs(chunks) | paged.empty_pools(2)


def _random_tokens(paged: PagedInterface, model: ModelProto | None, count: int) -> Arrays:
    shapes = paged.shapes(StepSizes(count, 1, 1, 1, 1))
    feed = FeedMaker(paged.inputs, model).make(shapes)
    return {entry.name: feed[entry.name] for entry in paged.token_inputs}
