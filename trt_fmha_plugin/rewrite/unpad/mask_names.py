"""Tells the mask of the padding from masks that hide real tokens, which only their names can do."""

from __future__ import annotations

import re
from collections.abc import Iterable

from trt_fmha_plugin.graph.dataflow import reach
from trt_fmha_plugin.graph.scope import Blocked, Node, kind
from trt_fmha_plugin.graph.symbolic.analysis import Analysis

# From the likeliest to mark the padding that users mean.
_NAMES = ("^attention_mask$", "pad|^(attention|input)_mask", "mask", "")
_UNUSUAL = _NAMES.index("mask")


def rank_of_name(name: str) -> int:
    """The lower, the likelier it marks the padding."""
    return next(n for n, pattern in enumerate(_NAMES) if re.search(pattern, name, re.IGNORECASE))


def sources_of(analysis: Analysis, names: Iterable[str]) -> set[str]:
    """These tensors, and those from whose values they are computed."""

    def before(name: str) -> list[str]:
        source = analysis.scope.producer(name)
        return [x.name for x in source.inputs] if source and kind(source) != "Shape" else []

    return set(reach(names, before))


def check_name(analysis: Analysis, node: Node, mask: str, key_masks: Iterable[str]) -> None:
    """Raises Blocked if an attention node reads `mask`, but another input may mark the padding."""
    rank = rank_of_name(mask)
    inputs = [value.name for value in analysis.scope.proto.input if value.name != mask]
    rivals = [name for name in inputs if rank_of_name(name) <= _UNUSUAL]
    if rank < _UNUSUAL or not rivals or mask not in (sources := sources_of(analysis, key_masks)):
        return
    for name in rivals:
        has_its_shape = analysis[name].shape == analysis[mask].shape
        if rank_of_name(name) < _UNUSUAL and (has_its_shape or name in sources):
            reason = f"{name!r} is not proved to hide its padding"
            raise Blocked(node, f"{reason}: export it as integers of [batch, length]")
        if has_its_shape and name in sources:
            reason = f"either of {mask!r} and {name!r} may mark its padding"
            raise Blocked(node, f"{reason}: name the one that does attention_mask")
