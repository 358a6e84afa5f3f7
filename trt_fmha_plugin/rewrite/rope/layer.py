"""Replaces the FmhaKvAppend of one layer by one that reads the packed projection."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.paged import KV_LENGTHS, OUTPUT_INDICES, PAGE_TABLE, Q_OFFSETS
from trt_fmha_plugin.graph.scope import Node, Scope, kind, result
from trt_fmha_plugin.graph.symbolic.facts import Unknown, sizes
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.ops.operators import AttentionSpec, KvAppendSpec
from trt_fmha_plugin.rewrite.emit.projections import Projections
from trt_fmha_plugin.rewrite.rope.elements import Elements, Numbers, Tensor, Tracer
from trt_fmha_plugin.rewrite.rope.norm import Norm, find_norm
from trt_fmha_plugin.rewrite.rope.rotation import Rotation, find_rotation
from trt_fmha_plugin.rewrite.tokens.axes import Tokens
from trt_fmha_plugin.rewrite.tokens.nodes import reads_only_form, roles_of

FLOAT, FLOAT16 = TensorProto.FLOAT, TensorProto.FLOAT16
_LARGEST_HEAD = 256


class LayerWriter:
    """The edits reach the model when its scope is written."""

    def __init__(self, tokens: Tokens, *, pack_qkv: bool) -> None:
        analysis = self._analysis = tokens.analysis
        self._scope, self._build = analysis.scope, Builder(analysis.scope)
        self._projections = Projections(self._build, analysis) if pack_qkv else None
        self._tracer = Tracer(tokens)
        self._activations = _activations(self._scope)

    def rewrite(self, append: Node) -> None:
        """Raises Unknown if there is nothing to gain."""
        attention = self._attention_after(append)
        spec, roles = KvAppendSpec.from_attributes(append.attrs), roles_of(append)
        attends, queries = AttentionSpec.from_attributes(attention.attrs), roles_of(attention)["q"]
        spec = dataclasses.replace(spec, num_heads=attends.num_heads)
        if max(spec.head_size, spec.v_head_size) > _LARGEST_HEAD:
            raise Unknown
        names = queries, roles.pop("k"), roles.pop("v")
        layouts = attends.q_layout, spec.new_layout, spec.new_layout
        parts = list(map(self._heads, names, layouts, spec.parts))

        if rotation := self._take_rotation(parts):
            roles["cos"] = self._columns(rotation.cos, FLOAT)
            roles["sin"] = self._columns(rotation.sin, FLOAT)
            size = len(rotation.cos.index)
            spec = dataclasses.replace(
                spec, rotary_size=size, rotary_interleaved=rotation.interleaved
            )
        norms = self._take_norms(parts)
        for role, norm in norms.items():
            roles[role] = self._gain(norm, spec.head_size)
            spec = dataclasses.replace(spec, norm_epsilon=norm.epsilon)
        half = self._analysis[queries].dtype
        try:
            roles["qkv"], layout = self._packed(parts, half)
        except Unknown:
            if not (rotation or norms):
                raise
            dtype = self._read_type(
                [x for own in parts for x, _ in self._tracer.by_source(own)], half
            )
            columns = [self._columns(own, dtype) for own in parts]
            roles["qkv"], layout = self._build.op("Concat", *columns, axis=1), "s(phd)"

        spec = dataclasses.replace(spec, inputs=tuple(roles), new_layout=layout)
        *pools, q = self._build.node(
            operators.KV_APPEND, list(roles.values()), 3, operators.DOMAIN, **spec.to_attributes()
        )
        self._scope.replace({result(append, n): pool for n, pool in enumerate(pools)})
        attention.proto.input[attends.inputs.index("q")] = q
        next(a for a in attention.proto.attribute if a.name == "q_layout").s = b"shd"

    def _attention_after(self, append: Node) -> Node:
        """The only node that computes with the pools, so that its queries cannot depend on them."""
        found, names = {}, [tensor.name for tensor in append.outputs]
        for name in names:
            for reader in self._scope.readers.get(name, ()):
                if kind(reader) == "Identity":
                    names.append(result(reader))
                else:
                    found[id(reader)] = reader
        if len(found) != 1 or not protos.is_attention((node := found.popitem()[1]).proto):
            raise Unknown
        return node

    def _heads(self, name: str, text: str, part: tuple[int, int]) -> Elements:
        """Where the [heads, size] values of a token of Q, K or V come from."""
        lengths = {"h": part[0], "d": part[1]}
        axes = self._tracer.tokens.in_layout(Layout.parse(text), self._analysis[name].dims, lengths)
        return self._tracer.origin(Tensor(name, axes), np.arange(math.prod(part)).reshape(part))

    def _take_rotation(self, parts: list[Elements]) -> Rotation | None:
        """If Q and K share one, they are set to what they were before it."""
        with contextlib.suppress(Unknown):
            (one, q), (other, k) = (
                find_rotation(self._tracer, own, self._activations) for own in parts[:2]
            )
            if one.key() == other.key():
                parts[:2] = q, k
                return one
        return None

    def _take_norms(self, parts: list[Elements]) -> dict[str, Norm]:
        """The same for each of their norms, by the input that takes its weights."""
        norms: dict[str, Norm] = {}
        for place, role in enumerate(("q_norm", "k_norm")):
            with contextlib.suppress(Unknown):
                norm, before = find_norm(self._tracer, parts[place])
                if all(other.epsilon == norm.epsilon for other in norms.values()):
                    norms[role], parts[place] = norm, before
        return norms

    def _packed(self, parts: Sequence[Elements], half: int) -> tuple[str, str]:
        """A tensor that holds all three without a copy, and its layout. May raise Unknown."""
        tracer, build = self._tracer, self._build
        sources = list(map(tracer.only_source, parts))
        dtype, widths = self._read_type(sources, half), [own.index.size for own in parts]
        if len(set(sources)) == 1 and tracer.numbers(sources[0]).size == sum(widths):
            indices = [own.index for own in parts]
            if _counts(np.concatenate(indices, axis=None)):
                return self._rows(sources[0], dtype), "s(phd)"
            if len({index.shape for index in indices}) == 1 and _counts(np.hstack(indices)):
                return self._rows(sources[0], dtype), "s(hpd)"
        name, present = self._merged(parts, sources)
        return build.cast(build.reshape(name, [-1, sum(widths)]), present, dtype), "s(phd)"

    def _merged(self, parts: Sequence[Elements], sources: Sequence[Tensor]) -> tuple[str, int]:
        """One product that gives Q, K and V in this order, and its type. May raise Unknown."""
        starts, width = dict.fromkeys(sources, 0), 0
        for tensor in starts:
            size = self._tracer.numbers(tensor).size
            if self._analysis[tensor.name].dims[-1] != size:
                raise Unknown
            starts[tensor], width = width, width + size
        order = np.concatenate(
            [own.index + starts[x] for own, x in zip(parts, sources, strict=True)], axis=None
        )
        if len(np.unique(order)) < width or not self._projections:
            raise Unknown
        if not (siblings := self._projections.siblings([x.name for x in starts])):
            raise Unknown
        return self._projections.merge(siblings, None if _counts(order) else order)

    def _read_type(self, sources: Sequence[Tensor], half: int) -> int:
        """Before a norm, values may be too large for FP16. So the node reads them in FP32."""
        is_wide = any(self._analysis[x.name].dtype != half for x in sources)
        return FLOAT if is_wide and half == FLOAT16 else half

    def _columns(self, elements: Elements, dtype: int) -> str:
        """The elements of all tokens, as [tokens, elements]."""
        build, rows, index, width = self._build, [], elements.index.copy(), 0
        for tensor, own in self._tracer.by_source(elements):
            rows.append(self._rows(tensor, dtype))
            index[own] += width
            width += self._tracer.numbers(tensor).size
        name = build.op("Concat", *rows, axis=1) if rows[1:] else rows[0]
        name = self._taken(name, index.ravel(), width, 1)
        if (elements.sign < 0).any():
            name = build.op("Mul", name, build.constant(elements.sign.ravel(), dtype))
        return name

    def _rows(self, tensor: Tensor, dtype: int) -> str:
        """A tensor as [tokens, elements]."""
        build, info, name = self._build, self._analysis[tensor.name], tensor.name
        if (step := self._tracer.tokens.flat_strides(tensor.axes, info.dims)[1]) is None:
            raise Unknown
        (inner,), width = sizes([step]), self._tracer.numbers(tensor).size
        if inner < width:
            name = build.transpose(build.reshape(name, [width // inner, -1, inner]), [1, 0, 2])
        return build.cast(build.reshape(name, [-1, width]), info.dtype, dtype)

    def _gain(self, norm: Norm, size: int) -> str:
        build = self._build
        if norm.gain is None:
            return build.constant(np.ones(size), FLOAT)
        name, index = norm.gain
        info = self._analysis[name]
        flat = build.reshape(build.cast(name, info.dtype, FLOAT), [-1])
        return self._taken(flat, index, math.prod(sizes(info.dims)), 0)

    def _taken(self, name: str, index: Numbers, length: int, axis: int) -> str:
        if _counts(index - index[0]):
            start = int(index[0])
            is_all = len(index) == length
            return name if is_all else self._build.slice(name, axis, start, start + len(index))
        return self._build.op("Gather", name, index, axis=axis)


def _counts(index: Numbers) -> bool:
    """Whether these are 0, 1, 2 and so on."""
    return np.array_equal(index.ravel(), np.arange(index.size))


def _activations(scope: Scope) -> set[str]:
    """The tensors that depend on more than the tokens' positions."""
    found = {value.name for value in scope.proto.input} - scope.stored.keys()
    found -= {KV_LENGTHS, OUTPUT_INDICES, PAGE_TABLE, Q_OFFSETS}
    for node in scope.nodes:
        read = (x.name for place, x in enumerate(node.inputs) if not reads_only_form(node, place))
        if not found.isdisjoint(read):
            found.update(tensor.name for tensor in node.outputs)
    return found
