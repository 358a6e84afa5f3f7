"""Refuses models that cut their batch or their sequences.

The analysis is told that the mask is as large as the tokens that attention has. A cut makes that
untrue.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from trt_fmha_plugin.graph.scope import Blocked, Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.graph.symbolic.poly import ZERO, Poly
from trt_fmha_plugin.graph.symbolic.shapes import reaches_end, slice_ranges

_PARTS = ("batch", "sequences")


def check_extents(analysis: Analysis, node: Node, mask: str, extents: Sequence[Poly]) -> None:
    """Raises Blocked unless an attention node's batch and length are those of some input."""
    shapes = (analysis[value.name].shape or () for value in analysis.scope.proto.input)
    given = {dim for shape in shapes if len(shape) > 1 for dim in shape[:2]}
    for part, dim, extent in zip(_PARTS, analysis[mask].dims, extents, strict=True):
        if (own := analysis.lengths.resolve(extent)) not in given:
            cuts = (x for x in analysis.scope.nodes if _shortens(analysis, x, dim, own))
            raise Blocked(next(cuts, node), _reason(part))


def check_slices(analysis: Analysis, mask: str) -> None:
    """Raises Blocked at a Slice whose result a broadcast has equated with all of the mask."""
    for node in analysis.scope.nodes:
        for place, part in enumerate(_PARTS if kind(node) == "Slice" else ()):
            with contextlib.suppress(Unknown):
                if _cuts(analysis, node, mask, place):
                    raise Blocked(node, _reason(part))


def _reason(part: str) -> str:
    return f"it has only a part of the {part}: cut the inputs before the model"


def _shortens(analysis: Analysis, node: Node, whole: Poly, part: Poly) -> bool:
    if kind(node) not in ("Gather", "Slice", "Split"):
        return False
    shapes = (analysis[name].shape or () for name in (arg(node), result(node)))
    return (whole, part) in zip(*shapes, strict=False)


def _cuts(analysis: Analysis, node: Node, mask: str, place: int) -> bool:
    whole = analysis[mask].dims[place]
    for axis, start, stop, _ in slice_ranges(analysis.call(node)):
        dim = analysis[arg(node)].dims[axis]
        is_whole = start in (ZERO, -dim) and reaches_end(dim, stop)
        if not is_whole and analysis[result(node)].dims[axis] == whole:
            # Strict lengths go by the names of the inputs' axes.
            before, after = (analysis.strict[x].dims[axis] for x in (arg(node), result(node)))
            if before != after and (dim == whole or before == analysis.strict[mask].dims[place]):
                return True
    return False
