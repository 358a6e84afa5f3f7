"""Joins the weights of several projections, through the nodes that quantise or turn them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.external_data import is_external
from trt_fmha_plugin.graph.scope import Node, Scope, arg, kind, result
from trt_fmha_plugin.graph.small_floats import TRT_PREFIX
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import FLOATS, Unknown, sizes
from trt_fmha_plugin.rewrite.match.reading import QUANTISERS

# A model with more external weights than this has them joined by a Concat node, which TensorRT
# folds, so that none has to be loaded.
_MAX_EXTERNAL_BYTES = 1 << 30
# The first opset in which a Q or DQ node may have a scale for each channel.
_PER_CHANNEL_OPSET = 13
# What a quantisation tool puts in front of each projection.
_PREPARATIONS = (*QUANTISERS, "Cast", "Mul")


def are_equal(scope: Scope, first: str, second: str) -> bool:
    """Whether two names are one tensor, equal constants, or equal roundings of one tensor."""
    names = scope.original(first), scope.original(second)
    if names[0] == names[1] or not all(names):
        return names[0] == names[1]
    one, other = map(scope.constant, names)
    if one is not None and other is not None:
        is_alike = (one.data_type, one.dims) == (other.data_type, other.dims)
        return is_alike and scope.read(one).tobytes() == scope.read(other).tobytes()
    left, right = map(scope.producer, names)
    if left is None or right is None or kind(left) not in _PREPARATIONS:
        return False
    # One kind of Q node has several operators, which round to different types.
    return (kind(left), left.op, left.attrs) == (kind(right), right.op, right.attrs) and all(
        are_equal(scope, arg(left, place), arg(right, place)) for place in range(3)
    )


class Joiner:
    """Lays constants side by side. A method raises Unknown if it cannot keep their values."""

    def __init__(self, builder: Builder, analysis: Analysis) -> None:
        self._build, self._analysis, self._scope = builder, analysis, analysis.scope
        self._joined: dict[tuple[int, tuple[str, ...]], str] = {}

    def join(self, names: Sequence[str], axis: int, *, is_quantised: bool = False) -> str:
        """Their concatenation, which is made from stored tensors by the same nodes as each part."""
        names = tuple(self._scope.original(name) for name in names)
        if (axis, names) not in self._joined:
            is_stored = all(name in self._scope.owner(name).stored for name in names)
            make = self._stored if is_stored else self._computed
            self._joined[axis, names] = make(names, axis, is_quantised)
        return self._joined[axis, names]

    def _stored(self, names: Sequence[str], axis: int, is_quantised: bool) -> str:
        scope = self._scope
        if len({scope.owner(name).stored[name].data_type for name in names}) > 1:
            raise Unknown
        tensors = [tensor for name in names if (tensor := scope.constant(name)) is not None]
        large = scope.document.external_bytes > _MAX_EXTERNAL_BYTES
        if len(tensors) == len(names) and not (large and any(map(is_external, tensors))):
            return scope.add_constant(np.concatenate(list(map(scope.read, tensors)), axis))
        # TensorRT takes only a stored tensor for a quantised weight.
        if is_quantised or scope.owner(names[0]).stored[names[0]].data_type not in FLOATS:
            raise Unknown
        return self._build.op("Concat", *names, axis=axis)

    def _computed(self, names: Sequence[str], axis: int, is_quantised: bool) -> str:
        nodes = [node for name in names if (node := self._scope.producer(name)) is not None]
        if len(nodes) < len(names) or len({(node.op, node.domain) for node in nodes}) > 1:
            raise Unknown
        first, sources = nodes[0], list(map(arg, nodes))
        if kind(first) in QUANTISERS:
            return self._quantised(nodes, axis)
        if kind(first) not in ("Cast", "Transpose") or any(n.attrs != first.attrs for n in nodes):
            raise Unknown
        if kind(first) == "Transpose":
            axis = first.attrs.get("perm", range(len(self._shape(names[0])))[::-1])[axis]
        source = self.join(sources, axis, is_quantised=is_quantised)
        return self._build.op(first.op, source, **first.attrs)

    def _quantised(self, nodes: Sequence[Node], axis: int) -> str:
        """One Q or DQ node. Weights with one scale each get one for each channel."""
        first, *others = ({k: v for k, v in n.attrs.items() if k != "axis"} for n in nodes)
        if any(attrs != first for attrs in others):
            raise Unknown
        rank = len(self._shape(result(nodes[0])))
        is_whole = [self._shape(arg(node, 1)) in ((), (1,)) for node in nodes]
        along = {
            node.attrs.get("axis", 1) % rank
            for node, whole in zip(nodes, is_whole, strict=True)
            if not whole
        }
        is_shared = all(
            are_equal(self._scope, arg(nodes[0], place), arg(node, place))
            for node in nodes
            for place in (1, 2)
        )
        places = [place for place in (1, 2) if any(arg(node, place) for node in nodes)]
        if first.get("block_size"):
            # A part need not end where a block does.
            if any(is_whole) or len(along) != 1 or axis in along:
                raise Unknown
            arrays = [[self._read(arg(node, place)) for node in nodes] for place in places]
            factors = [self._constant(parts, axis) for parts in arrays]
        elif is_shared and len(along) <= 1 and axis not in along:
            factors = [arg(nodes[0], place) for place in places]
        elif along <= {axis} and self._takes_channels(nodes[0]):
            along = {axis}
            factors = [self._per_channel(nodes, place, axis) for place in places]
        else:
            raise Unknown
        source = self.join(list(map(arg, nodes)), axis, is_quantised=True)
        attrs = first | ({"axis": along.pop()} if along else {})
        op, domain = nodes[0].op, nodes[0].domain or ""
        return self._build.node(op, [source, *factors], 1, domain, **attrs)[0]

    def _takes_channels(self, node: Node) -> bool:
        return self._build.opset >= _PER_CHANNEL_OPSET and not node.op.startswith(TRT_PREFIX)

    def _per_channel(self, nodes: Sequence[Node], place: int, axis: int) -> str:
        """The nodes' scales, or their zero points."""
        parts = []
        for node in nodes:
            given, channels = self._read(arg(node, place)), self._shape(result(node))[axis]
            if given.shape not in ((), (1,), (channels,)):
                raise Unknown
            parts.append(np.broadcast_to(given, channels))
        return self._constant(parts, 0)

    def _constant(self, parts: Sequence[NDArray[Any]], axis: int) -> str:
        if len({part.dtype for part in parts}) > 1:
            raise Unknown
        return self._scope.add_constant(np.concatenate(parts, axis))

    def _read(self, name: str) -> NDArray[Any]:
        if (tensor := self._scope.constant(self._scope.original(name))) is None:
            raise Unknown
        return self._scope.read(tensor)

    def _shape(self, name: str) -> tuple[int, ...]:
        return tuple(sizes(self._analysis[name].dims))
