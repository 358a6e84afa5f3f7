"""Finds the tensors that may be smaller than the tokens at run time, where that matters.

The analysis takes lengths that meet in a broadcast to be equal. That is untrue of a tensor that is
given once for all positions, or for all sequences.
"""

from __future__ import annotations

import contextlib

from trt_fmha_plugin.graph.scope import Blocked, Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.graph.symbolic.poly import Poly
from trt_fmha_plugin.graph.symbolic.shapes import reaches_end, slice_ranges
from trt_fmha_plugin.rewrite.tokens.nodes import ATTENTION, key_holder, roles_of
from trt_fmha_plugin.rewrite.unpad.padding import Padding


class Broadcasts:
    """A length is full if it is one of the mask or of its keys, or a broadcast of one."""

    def __init__(self, padding: Padding) -> None:
        self._tokens, self._proved = padding.tokens, padding.tokens.analysis.strictest
        self._nodes = self._proved.scope.nodes
        blocks = (node for node in self._nodes if kind(node) == ATTENTION and padding.hides(node))
        names = [padding.mask, *(roles_of(node)[key_holder(node)] for node in blocks)]
        dims = (dim for name in names for dim in self._proved[name].shape or ())
        self._full = {self._parts(Poly(symbol)) for dim in dims for symbol in dim.symbols}

    def measured(self) -> set[str]:
        """The tensors whose shape is read, and for which the mask's sizes cannot stand in."""
        names = {arg(node) for node in self._nodes if kind(node) in ("Shape", "Size")}
        shapes = {name: self._proved[name].shape for name in names}
        return {name for name, x in shapes.items() if x is None or not all(map(self._is_full, x))}

    def check_slices(self) -> None:
        """Raises Blocked at a Slice that was taken to keep all tokens, but may keep one."""
        for node in self._nodes:
            with contextlib.suppress(Unknown):
                if kind(node) == "Slice" and self._may_cut(node):
                    reason = "it may keep only a part of the tokens"
                    raise Blocked(node, f"{reason}: cut the inputs before the model")

    def _may_cut(self, node: Node) -> bool:
        tokens, proved = self._tokens, self._proved
        before, after = (tokens.analysis[name].dims for name in (arg(node), result(node)))
        for axis, start, stop, _ in slice_ranges(proved.call(node)):
            if before[axis] == after[axis] and before[axis] in (tokens.batch, tokens.length):
                to_end = reaches_end(proved[arg(node)].dims[axis], stop)
                if not (self._is_full(start) and (to_end or self._is_full(stop))):
                    return True
        return False

    def _is_full(self, length: Poly) -> bool:
        parts = (self._parts(Poly(symbol)) for symbol in length.symbols)
        return all(any(map(own.issuperset, self._full)) for own in parts)

    def _parts(self, length: Poly) -> frozenset[Poly]:
        lengths = self._proved.lengths
        parts = lengths.broadcasts.get(length.symbols[0], (length,))
        return frozenset(map(lengths.at_most, parts))
