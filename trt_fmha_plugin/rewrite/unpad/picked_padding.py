"""Proves that a picked token keeps its value even if it is padding and sees other padding.

A bias that fills a padded query's whole row, as DeBERTa's does, lets it see every key. The dropped
tokens then count. That does no harm if all padded tokens of a sequence are equal, since the picked
one stands in for them when a tensor is padded again.
"""

from __future__ import annotations

import contextlib

from trt_fmha_plugin.graph.scope import Blocked, Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.ops.operators import HOLDERS
from trt_fmha_plugin.rewrite.tokens.axes import TokenAxes
from trt_fmha_plugin.rewrite.tokens.nodes import ATTENTION, axes_of, roles_of
from trt_fmha_plugin.rewrite.unpad.padding import Padding, depends_on_positions
from trt_fmha_plugin.rewrite.unpad.reach import Reach, bias_axes

_MAX_DEPTH = 100
_REASON = (
    "a head may pick a padded token, which sees the other padding here: if it picks the first "
    "token, give --right-padded; or else export the model without that head"
)


def check_picked_padding(padding: Padding, reach: Reach) -> None:
    """Raises Blocked if a padded token that is kept depends on those that are dropped."""
    nodes = [
        node
        for node in padding.tokens.analysis.scope.nodes
        if kind(node) == ATTENTION
        and result(node) in reach.loose
        and padding.shows_padding_to_itself(node)
    ]
    equal = _EqualPadding(padding, reach) if nodes else None
    for node in nodes:
        if equal and not equal.holders(node, "kv"):
            raise Blocked(node, _REASON)


class _EqualPadding:
    """Which tensors hold the same values at all padded positions of a sequence."""

    def __init__(self, padding: Padding, reach: Reach) -> None:
        self._padding, self._tokens, self._loose = padding, padding.tokens, set(reach.loose)
        self._known: dict[tuple[str, TokenAxes], bool] = {}
        # In running order, which keeps each search short.
        for name, found in reach.loose.items():
            for axes in found:
                self._holds(name, axes, 0)

    def holders(self, node: Node, parts: str, depth: int = 0) -> bool:
        """Whether the inputs of an attention node with any of these parts do."""
        return all(
            (axes := axes_of(self._tokens, node, role)) and self._holds(name, axes, depth)
            for role, name in roles_of(node).items()
            if role in HOLDERS and set(role) & set(parts)
        )

    def _holds(self, name: str, axes: TokenAxes, depth: int) -> bool:
        if axes.position is None:
            return True
        if (name, axes) not in self._known:
            self._known[name, axes] = False
            with contextlib.suppress(Unknown):
                self._known[name, axes] = depth < _MAX_DEPTH and self._derive(name, axes, depth + 1)
        return self._known[name, axes]

    def _derive(self, name: str, axes: TokenAxes, depth: int) -> bool:
        if self._tokens.is_whole(axes) and self._padding.is_zero(name, axes, self._loose):
            return True
        if (node := self._tokens.analysis.scope.producer(name)) is None:
            return False
        if kind(node) != ATTENTION:
            operands = enumerate(self._tokens.backward(node, axes))
            return all(self._holds(arg(node, place), own, depth) for place, own in operands)
        roles = roles_of(node)
        if depends_on_positions(node) or "mask_bits" in roles or "bias" not in roles:
            return False
        row = set(self._padding.values(roles["bias"], bias_axes(self._tokens, 2), self._loose))
        is_constant = len(row) == 1 and row.pop().number is not None
        is_ours = axes == axes_of(self._tokens, node, "out")
        return is_constant and is_ours and self.holders(node, "q", depth)
