"""Tells the mask of the padding from masks that hide real tokens, which only their names can do."""

from __future__ import annotations

import re
from collections.abc import Iterable

from trt_fmha_plugin.graph.dataflow import reach
from trt_fmha_plugin.graph.scope import Blocked, Node, kind
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.products import PRODUCTS

# From the likeliest to mark the padding that users mean.
_NAMES = ("^attention_mask$", "pad(?!ded)|^(attention|input)_mask", "mask", "")


def rank_of_name(name: str) -> int:
    """The lower, the likelier it marks the padding."""
    return next(n for n, pattern in enumerate(_NAMES) if re.search(pattern, name, re.IGNORECASE))


def sources_of(analysis: Analysis, names: Iterable[str]) -> set[str]:
    """These tensors, and those from whose values they are computed. A product is no mask."""

    def before(name: str) -> list[str]:
        source = analysis.scope.producer(name)
        if source is None or kind(source) in ("Shape", *PRODUCTS):
            return []
        return [x.name for x in source.inputs]

    return set(reach(names, before))


def check_name(analysis: Analysis, node: Node, mask: str, key_masks: Iterable[str]) -> None:
    """Raises Blocked if an attention node reads `mask`, but another input may mark the padding."""
    if mask not in (sources := sources_of(analysis, key_masks)):
        return
    inputs = {value.name for value in analysis.scope.proto.input} - analysis.scope.defaults
    for name in sorted(inputs - {mask}, key=lambda name: (rank_of_name(name), name)):
        has_its_shape = analysis[name].shape == analysis[mask].shape
        if _is_usual(name) and not _is_usual(mask) and (has_its_shape or name in sources):
            reason = f"{name!r} is not proved to hide its padding"
            raise Blocked(node, f"{reason}: export it as integers of [batch, length]")
        # A pattern of queries by keys cannot be the padding, but lengths can.
        may_mark = has_its_shape or analysis[name].shape == analysis[mask].dims[:1]
        if may_mark and name in sources and _is_usual(name) == _is_usual(mask):
            reason = f"either of {mask!r} and {name!r} may mark its padding"
            remedy = "name the one that does attention_mask, and the other key_mask"
            raise Blocked(node, f"{reason}: {remedy}")


def _is_usual(name: str) -> bool:
    return rank_of_name(name) < _NAMES.index("mask")
