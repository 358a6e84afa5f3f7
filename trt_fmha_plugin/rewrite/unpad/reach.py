"""Proves that what is computed at padded positions reaches no real result.

A tensor is *loose* if the unpadded model may give it other values at padded positions. That starts
at the output of self-attention, and spreads through every node that treats each token alone. It
ends where the graph hides or zeroes those positions, or picks single tokens, which are then kept
even if they are padding. Any other reader of a loose tensor is in the way.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.scope import Blocked, Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.facts import FLOATS, Unknown
from trt_fmha_plugin.graph.symbolic.poly import ONE
from trt_fmha_plugin.graph.symbolic.products import PRODUCTS, Contraction
from trt_fmha_plugin.ops.operators import HOLDERS
from trt_fmha_plugin.rewrite.tokens.axes import Digit, TokenAxes, Tokens
from trt_fmha_plugin.rewrite.tokens.nodes import ATTENTION, axes_of, reads_only_form, roles_of
from trt_fmha_plugin.rewrite.unpad.broadcasts import Broadcasts
from trt_fmha_plugin.rewrite.unpad.idioms import (
    assigned_where,
    checks_overflow,
    reshaped_by_branches,
)
from trt_fmha_plugin.rewrite.unpad.padding import Padding
from trt_fmha_plugin.rewrite.unpad.picks import Pick, pick_of

_MIXES = "padded positions reach its result: mask them first, or export a model that ends before it"


@dataclass
class Reach:
    """`loose` has the axes along which each such tensor is so; a bias may have two sets."""

    loose: dict[str, frozenset[TokenAxes]] = field(default_factory=dict)
    picks: list[Pick] = field(default_factory=list)
    # Loose tensors with a fill, and the axes along which it hides the padding, if any. They stay
    # padded, as packing would lose the padding's fill, or give it that of a real token.
    filled: dict[str, set[TokenAxes]] = field(default_factory=dict)
    # What depends on the values of a loose tensor, and so cannot say which tokens are kept.
    late: set[str] = field(default_factory=set)
    # Tensors whose shape must be read from themselves: see broadcasts.py.
    may_broadcast: set[str] = field(default_factory=set)


def trace(padding: Padding) -> Reach:
    """Raises Blocked if a padded position can change a real result."""
    return _Tracer(padding).reach


def bias_axes(tokens: Tokens, axis: int) -> TokenAxes:
    """Those of an attention node's bias: along its queries at axis 2, or its keys at axis 3."""
    return TokenAxes(None if tokens.batch == 1 else Digit(0, ONE), Digit(axis, ONE))


def weight_of(tokens: Tokens, node: Node) -> str | None:
    """The weight matrix of a product, if it has one."""
    if kind(node) not in (*PRODUCTS, "Conv", "com.microsoft.MatMulNBits"):
        return None
    stored = [arg(node, place) for place in (0, 1) if tokens.analysis[arg(node, place)].weight]
    return stored[0] if len(stored) == 1 else None


class _Tracer:
    def __init__(self, padding: Padding) -> None:
        self._padding, self._tokens = padding, padding.tokens
        self._analysis = padding.tokens.analysis
        broadcasts = Broadcasts(padding)
        broadcasts.check_slices()
        self.reach = Reach(may_broadcast=broadcasts.measured())
        self._loose = self.reach.loose
        # The loose tensors that may be padded again, and so hold anything at padded positions.
        self._opaque: set[str] = set()
        self._late = self.reach.late
        self._infinite: set[str] = set()  # in places, because of a constant
        self._from_fill: set[str] = set()  # loose, and with a part of a fill that no formula shows
        for node in self._analysis.scope.nodes:
            self._visit(node)

    def _visit(self, node: Node) -> None:
        read = [(p, x.name) for p, x in enumerate(node.inputs) if not reads_only_form(node, p)]
        loose = [(place, axes) for place, name in read for axes in self._loose.get(name, ())]
        if id(node) in self._analysis.scope.bodies:
            read = list(enumerate(protos.reads(self._analysis.scope.proto_of(node))))
            found = self._control_flow(node, {name for _, name in read if name in self._loose})
        elif kind(node) == ATTENTION:
            found = self._attention(node)
        else:
            found = frozenset(x for place, axes in loose for x in self._follow(node, place, axes))
        outputs = [tensor.name for tensor in node.outputs if tensor.name]
        self._follow_extremes(node, [name for _, name in read], is_loose=bool(found))
        if found:
            self._loose.update(dict.fromkeys(outputs, found))
            self._opaque.update(name for name in outputs if name not in self.reach.filled)
        names = [name for _, name in read]
        names += [
            x.name for x in node.inputs if x.name in self._late and not self._is_formed(x.name)
        ]
        if found or not self._late.isdisjoint(names):
            self._late.update(outputs)

    def _follow_extremes(self, node: Node, read: list[str], *, is_loose: bool) -> None:
        """Notes the outputs that an infinity or a fill reaches."""
        outputs, filled = [x.name for x in node.outputs if x.name], self.reach.filled
        # A Log may undo a Softmax, so only one across tokens ends them.
        if kind(node) == ATTENTION or (kind(node) == "Softmax" and not is_loose):
            return
        if kind(node) != "Clip" and any(map(self._is_infinite, read)):
            floats = [name for name in outputs if self._analysis[name].dtype in FLOATS]
            self._infinite.update(floats)
            for name in floats if is_loose else ():
                filled.setdefault(name, set())
        if is_loose and not self._from_fill.isdisjoint(read):
            self._from_fill.update(outputs)
        elif is_loose and not filled.keys().isdisjoint(read):
            self._from_fill.update(name for name in outputs if name not in filled)

    def _is_infinite(self, name: str) -> bool:
        return name in self._infinite or abs(self._analysis[name].number or 0) == math.inf

    def _control_flow(self, node: Node, loose: set[str]) -> frozenset[TokenAxes]:
        if not loose:
            return frozenset()
        with contextlib.suppress(Unknown):
            if loose == {reshaped_by_branches(self._analysis, node)}:
                [name] = loose
                dims = self._analysis[name].dims, self._analysis[result(node)].dims
                return frozenset(self._tokens.reshaped(axes, *dims) for axes in self._loose[name])
        raise Blocked(node, "its body may read padded positions: export a model without it")

    def _is_formed(self, name: str) -> bool:
        """Whether a tensor's shape and type are known without computing it."""
        if name in self.reach.may_broadcast:
            return False
        with contextlib.suppress(Unknown):
            info = self._analysis[name]
            return bool(info.dtype) and all(map(self._tokens.factors, info.dims))
        return False

    def _follow(self, node: Node, place: int, axes: TokenAxes) -> Iterator[TokenAxes]:
        """Nothing if the looseness ends here."""
        try:
            after = self._tokens.forward(node, place, axes)
        except Unknown:
            if not self._ignores_padding(node, place, axes):
                raise Blocked(node, self._reason(node)) from None
            return
        may_fill = kind(node) in ("Add", "Sub", "Where") or arg(node, place) in self.reach.filled
        if may_fill and self._padding.has_fill(result(node), after, self._opaque):
            hidden = self.reach.filled.setdefault(result(node), set())
            may_cancel = any(x.name in self._from_fill for x in node.inputs)
            if not may_cancel and self._padding.is_filled(result(node), after, self._opaque):
                hidden.add(after)
        if not self._overwrites_padding(node, after):
            yield after

    def _reason(self, node: Node) -> str:
        if all(self._analysis[tensor.name].shape is not None for tensor in node.outputs[:1]):
            return _MIXES
        return "it is not known to treat each token alone: export the model with standard operators"

    def _overwrites_padding(self, node: Node, axes: TokenAxes) -> bool:
        """Whether a node that treats each token alone multiplies by the mask, or selects by it."""
        if kind(node) not in ("Mul", "And", "Where"):
            return False
        with contextlib.suppress(Unknown):
            masks = [
                (arg(node, place), own)
                for place, own in enumerate(self._tokens.backward(node, axes))
                if self._tokens.is_whole(own) and own not in self._loose.get(arg(node, place), ())
            ]
            if kind(node) != "Where":
                return any(self._padding.is_zero(*mask, self._opaque) for mask in masks)
            if masks and masks[0][0] == arg(node):
                truths = self._padding.values(*masks[0], self._opaque)
                chosen = {1 if truth == 1 else 2 if truth == 0 else 0 for truth in truths}
                return 0 not in chosen and not any(arg(node, p) in self._loose for p in chosen)
        return False

    def _ignores_padding(self, node: Node, place: int, axes: TokenAxes) -> bool:
        """Whether a node that reads across tokens does not depend on padded ones, or keeps them."""
        name, padding = arg(node, place), self._padding
        with contextlib.suppress(Unknown):
            if kind(node) in PRODUCTS and place < 2:
                other = _contracted(self._tokens, node, place, axes)
                return padding.is_zero(arg(node, 1 - place), other, self._opaque)
            if place or len(self._loose[name]) > 1:
                return False
            if checks_overflow(self._analysis, node):
                return True
            if kind(node) in ("Softmax", "ReduceMax"):
                return axes in self.reach.filled.get(name, ()) and padding.spans_positions(
                    node, axes
                )
            if condition := assigned_where(self._analysis, node):
                rank = len(self._analysis[condition].dims)
                return all(digit.axis < rank for digit in axes if digit) and all(
                    truth == 1 for truth in padding.values(condition, axes, self._opaque)
                )
            if not any(tensor.name in self._late for tensor in node.inputs[1:]):
                self.reach.picks.append(pick_of(self._tokens, node, axes))
                return True
        return False

    def _attention(self, node: Node) -> frozenset[TokenAxes]:
        roles, tokens = roles_of(node), self._tokens
        holders = {role: axes_of(tokens, node, role) for role in roles if role in HOLDERS}
        q, k = (next(role for role in holders if part in role) for part in "qk")
        hides = holders[k] is not None and self._padding.hides(node)
        bias = self._padding.hiding_bias(node) or ""
        if bias_axes(tokens, 3) in self._loose.get(bias, ()):
            hides &= bias_axes(tokens, 3) in self.reach.filled.get(bias, ())
        # Where looseness does no harm, and where it makes the output loose.
        of_keys = {role: holders[role] for role in holders if role != "q"}
        of_keys["bias"] = bias_axes(tokens, 3)
        of_queries = {q: holders[q], "bias": bias_axes(tokens, 2)}
        is_loose = hides and self._share_tokens(roles[q], holders[q], roles[k], holders[k])
        for role, name in roles.items():
            for axes in self._loose.get(name, ()):
                is_key, is_query = axes == of_keys.get(role), axes == of_queries.get(role)
                if (is_key and not hides) or not (is_key or is_query):
                    raise Blocked(node, "its queries can see padded keys: give it the same mask")
                is_loose |= is_query
        if not is_loose:
            return frozenset()
        out = axes_of(tokens, node, "out")
        if out is None or len(node.outputs) > 1 or roles.keys() & {"q_offsets", "page_table"}:
            raise Blocked(node, "it has offsets, pages or a second output: use a plain export")
        return frozenset([out])

    def _share_tokens(
        self, q: str, q_axes: TokenAxes | None, k: str, k_axes: TokenAxes | None
    ) -> bool:
        """Whether it is self-attention. Equal lengths alone do not show that."""
        if q_axes is None or k_axes is None:
            return False
        return q in self._loose or not self._projected(q, q_axes).isdisjoint(
            self._projected(k, k_axes)
        )

    def _projected(self, name: str, axes: TokenAxes) -> set[tuple[str, TokenAxes]]:
        """The tensors whose product with a weight gives this one, token by token."""
        found, seen, pending = set(), {(name, axes)}, [(name, axes)]
        while pending:
            name, axes = pending.pop()
            if (node := self._analysis.scope.producer(name)) is None:
                continue
            with contextlib.suppress(Unknown):
                inputs = {
                    (arg(node, place), own)
                    for place, own in enumerate(self._tokens.backward(node, axes))
                    if self._tokens.is_whole(own)
                }
                if weight_of(self._tokens, node):
                    found |= {self._unviewed(*entry) for entry in inputs}
                else:
                    pending += inputs - seen
                    seen |= inputs
        return found

    def _unviewed(self, name: str, axes: TokenAxes) -> tuple[str, TokenAxes]:
        """The tensor from before the casts, views and Q/DQ nodes that each projection may have."""
        views = ("Cast", "Transpose", "QuantizeLinear", "DequantizeLinear")
        while (node := self._analysis.scope.producer(name)) is not None and (
            kind(node) in views or self._tokens.reshapes(node)
        ):
            name, axes = arg(node), self._tokens.backward(node, axes)[0]
        return name, axes


def _contracted(tokens: Tokens, node: Node, place: int, axes: TokenAxes) -> TokenAxes:
    """The axes of a product's other operand, in which the same tokens meet those of this one."""
    shapes = [tokens.analysis[arg(node, side)].dims for side in (0, 1)]
    operands = Contraction.of(node, list(map(len, shapes))).operands

    def met(digit: Digit) -> Digit:
        label = operands[place][digit.axis]
        if label not in operands[1 - place]:
            raise Unknown
        axis = operands[1 - place].index(label)
        if shapes[1 - place][axis] != shapes[place][digit.axis]:
            raise Unknown
        return Digit(axis, digit.stride)

    if len(node.inputs) > 2 and kind(node) == "Einsum":
        raise Unknown
    return TokenAxes(*(digit and met(digit) for digit in axes))
