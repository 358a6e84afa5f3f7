"""Tells the mask of the padding from masks that hide real tokens, which only their names can do."""

from __future__ import annotations

import re
from collections.abc import Iterable

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.dataflow import reach
from trt_fmha_plugin.graph.scope import Blocked, Node, kind
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.products import PRODUCTS
from trt_fmha_plugin.rewrite.tokens.nodes import ATTENTION

# From the likeliest to mark the padding that users mean.
_NAMES = ("^attention_mask$", "pad(?!ded)|^(attention|input)_mask(?!ed)", "mask", "")
_LENGTHS = re.compile(r"len(gth)?s?$", re.IGNORECASE)


def rank_of_name(name: str) -> int:
    """The lower, the likelier it marks the padding."""
    return next(n for n, pattern in enumerate(_NAMES) if re.search(pattern, name, re.IGNORECASE))


def sources_of(analysis: Analysis, names: Iterable[str]) -> set[str]:
    """These tensors, and those from whose values they are computed. A projection is no mask."""

    def before(name: str) -> list[str]:
        source = analysis.scope.producer(name)
        if source is None or kind(source) in ("Shape", ATTENTION):
            return []
        if id(source) in analysis.scope.bodies:
            return list(protos.reads(analysis.scope.proto_of(source)))
        inputs = [x.name for x in source.inputs]
        is_projection = kind(source) in PRODUCTS and any(analysis[x].weight for x in inputs[:2])
        return [] if is_projection else inputs

    return set(reach(names, before))


def check_name(analysis: Analysis, mask: str, blocks: Iterable[tuple[Node, list[str]]]) -> None:
    """Raises Blocked if an attention node reads `mask`, but another input may mark the padding.

    `blocks` has each attention node or Softmax, with the tensors that may hide the mask's keys.
    """
    sources = [(node, sources_of(analysis, key_masks)) for node, key_masks in blocks]
    inputs = {value.name for value in analysis.scope.proto.input} - analysis.scope.defaults
    others = sorted(inputs - {mask}, key=lambda name: (rank_of_name(name), name))
    of_all = set().union(*(own for _, own in sources))
    node = next((node for node, own in sources if mask in own), None)
    if node is None:
        return
    for name in others:
        is_beside = name in of_all or analysis[name].shape == analysis[mask].shape
        if _is_usual(mask):
            is_rival = _is_usual(name) and is_beside
        elif _is_usual(name) and is_beside:
            reason = f"{name!r} is not proved to hide its padding"
            raise Blocked(node, f"{reason}: export it as integers of [batch, length]")
        else:
            is_rival = name in of_all or bool(_LENGTHS.search(name))
        if is_rival and not _is_pattern(analysis, name, mask):
            reason = f"either of {mask!r} and {name!r} may mark its padding"
            more = ", and the other key_mask" if _is_usual(name) else ""
            raise Blocked(node, f"{reason}: name the one that does attention_mask{more}")


def _is_pattern(analysis: Analysis, name: str, mask: str) -> bool:
    """Whether an input is one for several sequences, as a pattern of queries by keys is."""
    (batch, length), shape = analysis[mask].dims, analysis[name].shape
    if shape is None or batch == 1 or batch in shape:
        return False
    named = (x.substitute(analysis.lengths.namesakes(x, length.symbols)) for x in shape)
    return all(x in (1, length) for x in named)


def _is_usual(name: str) -> bool:
    return rank_of_name(name) < _NAMES.index("mask")
