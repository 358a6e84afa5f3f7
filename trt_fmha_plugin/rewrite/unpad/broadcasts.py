"""Finds the tensors whose shape is read, but which may be smaller than the tokens at run time.

The analysis takes lengths that meet in a broadcast to be equal. The mask's sizes cannot stand in
for those of a tensor that is given once for all positions, or for all sequences.
"""

from __future__ import annotations

from trt_fmha_plugin.graph.scope import arg, kind
from trt_fmha_plugin.graph.symbolic.poly import Poly, Symbol
from trt_fmha_plugin.ops.operators import HOLDERS
from trt_fmha_plugin.rewrite.tokens.nodes import ATTENTION, roles_of
from trt_fmha_plugin.rewrite.unpad.padding import Padding


def may_broadcast(padding: Padding) -> set[str]:
    """A length is full if it follows the same input axes as one of the mask or of its keys."""
    strict = padding.tokens.analysis.strict

    def axes_of_lengths(name: str) -> list[set[Symbol]]:
        lengths = (Poly(symbol) for dim in strict[name].shape or () for symbol in dim.symbols)
        return [strict.lengths.input_axes(x) for x in lengths if strict.lengths.follows_inputs(x)]

    full = axes_of_lengths(padding.mask)
    for node in strict.scope.nodes:
        if kind(node) == ATTENTION and padding.hides(node):
            keys = (
                name for role, name in roles_of(node).items() if role in HOLDERS and "k" in role
            )
            full += axes_of_lengths(next(keys))
    measured = {arg(node) for node in strict.scope.nodes if kind(node) in ("Shape", "Size")}
    return {
        name
        for name in measured
        if not all(any(map(own.issuperset, full)) for own in axes_of_lengths(name))
    }
