"""Rebuilds the nodes that treat each token alone, so that they run on packed tokens.

The padded originals stay where something still reads them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

from onnx import TensorProto

from trt_fmha_plugin.graph.builder import Builder, Length
from trt_fmha_plugin.graph.scope import Node, arg, kind, result, title
from trt_fmha_plugin.graph.small_floats import FP8
from trt_fmha_plugin.graph.symbolic.facts import Unknown, sizes
from trt_fmha_plugin.graph.symbolic.poly import ONE, Poly, product
from trt_fmha_plugin.ops.operators import HOLDERS, AttentionSpec
from trt_fmha_plugin.rewrite.emit.fusion import form_of
from trt_fmha_plugin.rewrite.tokens.axes import TokenAxes, Tokens
from trt_fmha_plugin.rewrite.tokens.labels import only_broadcasts
from trt_fmha_plugin.rewrite.tokens.nodes import ATTENTION, axes_of, roles_of
from trt_fmha_plugin.rewrite.tokens.packed import (
    batch_axis,
    copy_of,
    packed_shape,
    spread,
    without_batch,
)
from trt_fmha_plugin.rewrite.unpad.indices import Indices
from trt_fmha_plugin.rewrite.unpad.padding import Padding, depends_on_distances
from trt_fmha_plugin.rewrite.unpad.reach import Reach, weight_of
from trt_fmha_plugin.runtime import support

_MASKS = ("key_mask", "kv_lengths", "mask_bits", "mask_tiles")
# How far before the first attention the packing may start.
_MAX_DEPTH = 100


@dataclass(frozen=True)
class Memory:
    """A tensor as [outer, batch, between, length, inner], or with the length first."""

    outer: int
    between: int
    inner: int
    is_length_first: bool

    @classmethod
    def of(cls, tokens: Tokens, name: str, axes: TokenAxes) -> Memory:
        """Raises Unknown if another axis is dynamic."""
        dims = tokens.analysis[name].dims
        whole = math.prod(sizes(tokens.without_tokens(axes, dims)))
        sequence, position = tokens.flat_strides(axes, dims)
        if position is None:
            raise Unknown
        between, inner, is_length_first = ONE, position, False
        if sequence is not None:
            gap = sequence.divide(position * tokens.length)
            if is_length_first := gap is None:
                gap, inner = position.divide(sequence * tokens.batch), sequence
            between = gap or ONE
        middle, last = sizes([between, inner])
        if not middle * last:
            raise Unknown
        return cls(whole // (middle * last), middle, last, is_length_first)

    @property
    def around(self) -> tuple[int, int]:
        """The sizes before and after the token axis of the packed tensor."""
        if self.is_length_first:
            return self.outer, self.between * self.inner
        return self.outer * self.between, self.inner


class Packer:
    """Edits the scope when it is made. `padded_blocks` names attention that stays padded."""

    def __init__(
        self, build: Builder, padding: Padding, reach: Reach, indices: Indices, right_padded: bool
    ) -> None:
        self._build, self._padding, self._indices = build, padding, indices
        self._tokens, self._analysis = padding.tokens, padding.tokens.analysis
        self._right_padded = right_padded
        self._packed: dict[tuple[str, TokenAxes], str] = {}
        # The tensors that a copy of their node gives in packed form.
        self._rebuilt: dict[str, TokenAxes] = {}
        self.padded_blocks: list[str] = []
        # Each copy of a product with a weight, and that weight.
        self.products: list[tuple[Node, str]] = []

        scope, edits = self._analysis.scope, dict[str, str]()
        self._readers = dict(scope.readers)
        self._used = {*self._readers, *scope.outputs}
        for node in scope.nodes:
            loose = reach.loose.get(result(node), frozenset())
            with contextlib.suppress(Unknown):
                if len(loose) == 1 and kind(node) == ATTENTION:
                    edits |= self._attention(node)
                elif len(loose) == 1:
                    self._rebuild(node, next(iter(loose)), 0)
        for name, axes in self._rebuilt.items():
            if name in reach.loose and name not in reach.filled:
                edits[name] = self._unpack(self._packed[name, axes], name, axes)
        for name in sorted({*self._rebuilt, *reach.late} - reach.may_broadcast):
            for reader in self._readers.get(name, ()):
                with contextlib.suppress(Unknown):
                    edits = self._form(reader, name) | edits
        scope.replace(edits)

    def _get(self, name: str, axes: TokenAxes, depth: int = 0) -> str:
        """A tensor in packed form: from a copy of its node if possible, and otherwise gathered."""
        if axes == TokenAxes():
            return name
        node = self._analysis.scope.producer(name)
        is_early = name not in self._rebuilt and depth < _MAX_DEPTH
        if (name, axes) not in self._packed and node and is_early and self._tokens.is_whole(axes):
            with contextlib.suppress(Unknown):
                self._rebuild(node, axes, depth + 1)
        if (name, axes) not in self._packed:
            self._packed[name, axes] = self._pack(name, axes)
        return self._packed[name, axes]

    def _rebuild(self, node: Node, axes: TokenAxes, depth: int) -> None:
        build, shape = self._build, self._packed_shape(result(node), axes)
        for tensor in node.outputs[1:]:
            if tensor.name and tensor.name in self._used:
                self._packed_shape(tensor.name, axes)
        operands = self._tokens.backward(node, axes)
        inputs = [self._get(arg(node, place), own, depth) for place, own in enumerate(operands)]
        if kind(node) == "Identity":
            outputs = inputs
        elif self._tokens.reshapes(node):
            outputs = [build.reshape(inputs[0], shape)]
        elif only_broadcasts(self._analysis.call(node)):
            target = spread(build, self._tokens, result(node), axes, self._indices.count)
            outputs = [build.op("Expand", inputs[0], target)]
        else:
            copy = copy_of(build, node, inputs, node.attrs)
            outputs = [tensor.name for tensor in copy.outputs]
            if weight := weight_of(self._tokens, node):
                self.products.append((copy, weight))
        for tensor, name in zip(node.outputs, outputs, strict=True):
            if tensor.name and tensor.name in self._used:
                self._packed[tensor.name, axes], self._rebuilt[tensor.name] = name, axes

    def _attention(self, node: Node) -> dict[str, str]:
        """Gives the node offsets, or else padded operands. Returns the edits for the latter."""
        spec, roles = AttentionSpec.from_attributes(node.attrs), roles_of(node)
        holders = {role: axes_of(self._tokens, node, role) for role in roles if role in HOLDERS}
        packed = {role: self._get(roles[role], axes) for role, axes in holders.items() if axes}
        out = axes_of(self._tokens, node, "out")
        if out is None or len(packed) < len(holders) or not (ragged := self._ragged(node, spec)):
            self.padded_blocks.append(title(node))
            is_hidden = self._padding.hides(node)
            for role, axes in holders.items():
                # Padded keys that the node sees must keep their values.
                if axes and roles[role] in self._rebuilt and (role == "q" or is_hidden):
                    roles[role] = self._unpack(packed[role], roles[role], axes)
            return {
                result(node): result(copy_of(self._build, node, list(roles.values()), node.attrs))
            }
        for role, name in packed.items():
            for axis in batch_axis(spec.layout_of(role)):
                # TensorRT takes FP8 in a Reshape, but not in a Squeeze.
                shape = self._packed_shape(roles[role], holders[role] or out)
                packed[role] = self._build.reshape(name, shape[:axis] + shape[axis + 1 :])
        given = roles | packed | {"q_offsets": self._indices.offsets}
        if self._indices.keeps_padding:
            given["key_mask"] = self._indices.key_mask
        inputs = [given[role] for role in ragged.inputs]
        name = result(copy_of(self._build, node, inputs, dict(ragged.to_attributes())))
        name = self._build.reshape(name, self._packed_shape(result(node), out))
        self._packed[result(node), out], self._rebuilt[result(node)] = name, out
        return {}

    def _ragged(self, node: Node, spec: AttentionSpec) -> AttentionSpec | None:
        """The node's attributes with offsets, if it gives the same result so."""
        roles, keeps_padding = roles_of(node), self._indices.keeps_padding
        has_distances = depends_on_distances(node) or "bias" in roles
        # Lengths move a diagonal that starts at the bottom right.
        is_moved = "kv_lengths" in roles and spec.alignment == "bottom_right"
        if (
            (has_distances and (keeps_padding or not self._right_padded))
            or (is_moved and (spec.causal or has_distances))
            or not (self._padding.hides(node) and self._padding.hides_only_padding(node))
        ):
            return None
        inputs = [role for role in roles if role not in _MASKS]
        layouts = {
            f"{name}_layout": without_batch(spec.layout_of(name)) for name in ("q", "k", "v", "out")
        }
        ragged = dataclasses.replace(
            spec,
            inputs=(*inputs, "q_offsets", *["key_mask"] * keeps_padding),
            **layouts,  # type: ignore[arg-type]
        )
        types = {part: self._analysis[roles[r]].dtype for r in roles if r in HOLDERS for part in r}
        form = form_of(ragged, types["q"], types.get("v", types["k"]))
        return None if support.refusal(ragged, **form.types) else ragged

    def _form(self, reader: Node, name: str) -> dict[str, str]:
        """Edits that keep a node from reading a padded tensor for its shape or its type alone."""
        build, info = self._build, self._analysis[name]
        if kind(reader) == "Shape":
            dims = info.dims[reader.attrs.get("start") : reader.attrs.get("end")]
            return {result(reader): build.vector(list(map(self._indices.size, dims)))}
        if kind(reader) == "Size":
            size = build.vector([self._indices.size(product(info.dims))])
            return {result(reader): build.squeeze(size, [0])}
        if kind(reader) == "CastLike" and info.dtype and arg(reader) != name:
            return {result(reader): build.cast(arg(reader), 0, info.dtype)}
        return {}

    def _packed_shape(self, name: str, axes: TokenAxes) -> list[int]:
        """With -1 for the token axis. Raises Unknown if another is dynamic, or there is none."""
        if axes.position is None:
            raise Unknown
        return packed_shape(self._tokens, name, axes)

    def _pack(self, name: str, axes: TokenAxes) -> str:
        return self._moved(name, name, lambda padded: self._gather(padded, name, axes))

    def _unpack(self, name: str, like: str, axes: TokenAxes) -> str:
        return self._moved(name, like, lambda packed: self._spread(packed, like, axes))

    def _moved(self, name: str, like: str, move: Callable[[str], str]) -> str:
        """TensorRT gathers no FP8, so that is widened for the move, which loses nothing."""
        if self._analysis[like].dtype != FP8:
            return move(name)
        wide = move(self._build.dequantise(name, 1.0, FP8, TensorProto.FLOAT16))
        return self._build.quantise(wide, TensorProto.FLOAT16, 1.0, FP8)

    def _gather(self, padded: str, like: str, axes: TokenAxes) -> str:
        build, indices = self._build, self._indices
        shape, memory = self._packed_shape(like, axes), Memory.of(self._tokens, like, axes)
        dims = self._analysis[like].dims
        if any(dim.size is None for dim in dims):
            # An axis of 1 is broadcast, as it was where it met the tokens.
            padded = build.op("Expand", padded, self._vector(dims))
        first, last = memory.around
        view: list[Length]
        if axes.sequence is None:
            rows = build.reshape(padded, [first, indices.length, last])
            places = indices.sources if self._tokens.batch == 1 else indices.positions
            return build.reshape(build.op("Gather", rows, places, axis=1), shape)
        if memory.is_length_first:
            view = [memory.outer, indices.length, memory.between, indices.batch, memory.inner]
            padded = build.transpose(build.reshape(padded, view), [0, 3, 1, 2, 4])
        elif memory.between != 1:
            view = [memory.outer, indices.batch, memory.between, indices.length, memory.inner]
            padded = build.transpose(build.reshape(padded, view), [0, 2, 1, 3, 4])
        rows = build.reshape(padded, [first, build.op("Mul", indices.batch, indices.length), last])
        return build.reshape(build.op("Gather", rows, indices.sources, axis=1), shape)

    def _spread(self, packed: str, like: str, axes: TokenAxes) -> str:
        build, indices, memory = self._build, self._indices, Memory.of(self._tokens, like, axes)
        first, last = memory.around
        view: list[Length]
        padded = build.op(
            "Gather", build.reshape(packed, [first, -1, last]), indices.targets, axis=1
        )
        if memory.is_length_first:
            view = [memory.outer, indices.batch, indices.length, memory.between, memory.inner]
            padded = build.transpose(build.reshape(padded, view), [0, 2, 3, 1, 4])
        elif memory.between != 1:
            view = [memory.outer, memory.between, indices.batch, indices.length, memory.inner]
            padded = build.transpose(build.reshape(padded, view), [0, 2, 1, 3, 4])
        return build.op("Reshape", padded, self._vector(self._analysis[like].dims))

    def _vector(self, dims: tuple[Poly, ...]) -> str:
        return self._build.vector(list(map(self._indices.size, dims)))
