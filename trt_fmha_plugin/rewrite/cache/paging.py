"""Rebuilds a decoder on packed tokens, with pools in the place of its caches."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.paged import KV_LENGTHS, OUTPUT_INDICES, PAGE_TABLE, Q_OFFSETS, Paged
from trt_fmha_plugin.graph.scope import Blocked, Node, arg, kind, result
from trt_fmha_plugin.graph.small_floats import FP8
from trt_fmha_plugin.graph.symbolic.facts import Unknown, sizes
from trt_fmha_plugin.graph.symbolic.poly import ONE, ZERO
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.operators import AttentionSpec, KvAppendSpec
from trt_fmha_plugin.rewrite.cache.decoder import (
    Decoder,
    NoDecoder,
    on_off_masks,
    per_token,
    sources_of,
)
from trt_fmha_plugin.rewrite.cache.layers import NOT_CAUSAL, Layer
from trt_fmha_plugin.rewrite.cache.positions import Linear, Positions
from trt_fmha_plugin.rewrite.emit.fusion import form_of
from trt_fmha_plugin.rewrite.tokens import packed
from trt_fmha_plugin.rewrite.tokens.axes import Digit, TokenAxes, Tokens
from trt_fmha_plugin.rewrite.tokens.nodes import axes_of, reads_only_form
from trt_fmha_plugin.runtime import support

INT32, INT64, FLOAT = TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT
_BATCH_INPUTS = {
    Q_OFFSETS: ["sequences + 1"],
    KV_LENGTHS: ["sequences"],
    PAGE_TABLE: ["sequences", "width"],
    OUTPUT_INDICES: ["outputs"],
}
_MIXES = "it mixes tokens outside attention, or is not known to treat each token alone"
_NOT_POSITIONAL = "it depends on more than a token's own position, such as the sequence's length"


class Pager:
    """Adds the new nodes when it is made, or raises Blocked. `write` then changes the model.

    The tensors that depend on the tokens' values are followed forward from the inputs. What they
    meet, such as position tables, is built on demand. The nodes after the last attention form the
    head, and run on the wanted tokens alone. A head that picks each sequence's last token takes
    each wanted token as the last, since no token depends on later ones.

    With `steps`, the pools are FP8. It has a step for each past that the graph does not quantise.
    """

    def __init__(self, decoder: Decoder, page_size: int, steps: Mapping[str, float] | None) -> None:
        self._steps = steps
        self._decoder, self._tokens, self._page_size = decoder, decoder.tokens, page_size
        self._analysis = decoder.tokens.analysis
        self._scope, self._positions = self._analysis.scope, Positions(decoder)
        self._build = Builder(self._scope)
        if taken := self._scope.document.taken & _BATCH_INPUTS.keys():
            raise NoDecoder(f"the model has a tensor named {min(taken)}: rename it")
        # Each tensor that depends on the tokens' values, with its axes.
        self._axes: dict[str, TokenAxes] = {}
        self._all: dict[tuple[str, TokenAxes, Tokens], str] = {}
        self._wanted: dict[str, str] = {}
        self._edits: dict[str, str] = {}
        # The type and the shape of each input and output of the result that the original had too.
        self._forms: dict[str, tuple[int, list[int | str]]] = {}
        self._limits = [size for cache in decoder.caches if (size := cache.room.size)]
        # The node that mixed tokens on the way to a tensor. It matters if the tensor is needed.
        self._mixing: dict[str, Node] = {}
        # The tensors of each sequence's last token, whose sequences stand for the wanted tokens.
        self._last: dict[str, TokenAxes] = {}
        self._last_tokens = Tokens(self._analysis, ONE, self._tokens.batch)

        self._take_inputs()
        layers = {id(layer.node): layer for layer in decoder.layers}
        body = sources_of(self._scope, (result(layer.node) for layer in decoder.layers))
        for node in self._scope.nodes:
            if id(node) in layers:
                self._attend(layers[id(node)])
            else:
                self._follow(node, in_head=body.isdisjoint(node.proto.output))
        for name in self._scope.outputs:
            if name not in self._edits:
                self._give_output(name)

    def write(self) -> Paged:
        """Stores the edits, and returns the new interface."""
        scope, decoder = self._scope, self._decoder
        for value in [*scope.proto.input, *scope.proto.output]:
            if value.name in self._forms:
                value.type.CopyFrom(helper.make_tensor_type_proto(*self._forms[value.name]))
            elif value.name not in scope.stored:
                scope.remove_input(value.name)
        for name, shape in _BATCH_INPUTS.items():
            scope.add_input(name, INT32, shape)
        del scope.proto.value_info[:]
        scope.replace(self._edits)
        scope.write()
        counts = {
            x: per_token(decoder, value - decoder.past) for x, value in decoder.counts.items()
        }
        return Paged(
            self._page_size,
            {cache.past: cache.present for cache in decoder.caches},
            min(self._limits, default=None),
            decoder.mask,
            decoder.positions,
            {name: terms for name, terms in counts.items() if terms},
            [cache.past for cache in decoder.caches if cache.write],
            {cache.past: str(cache.layout) for cache in decoder.caches},
        )

    def _take_inputs(self) -> None:
        decoder, tokens = self._decoder, self._tokens
        pasts = {cache.past for cache in decoder.caches}
        axes = TokenAxes(None if tokens.batch == 1 else Digit(0, ONE), Digit(1, ONE))
        for value in self._scope.proto.input:
            name, info = value.name, self._analysis[value.name]
            if info.weight or name in (*pasts, decoder.mask, decoder.positions, *decoder.counts):
                continue
            if not self._scope.readers.get(name):
                continue
            features = [dim.size for dim in (info.shape or ())[2:]]
            if (info.shape or ())[:2] != (tokens.batch, tokens.length) or None in features:
                raise NoDecoder(
                    f"the input {name!r} is neither the cache of a fused block nor one entry for "
                    "each new token, nor a mask whose 1 shows a key: encoder-decoders and "
                    "recurrent states cannot be paged"
                )
            self._forms[name] = info.dtype, ["tokens", *sizes(info.dims[2:])]
            self._axes[name] = axes
            self._all[name, axes, tokens] = self._build.unsqueeze(name, [0])
        if not self._axes:
            raise NoDecoder("it has no input of [batch, new tokens]")
        self._first = next(iter(self._axes))

    def _follow(self, node: Node, *, in_head: bool) -> None:
        """Copies a node that reads the tokens' values. One that mixes them is only noted."""
        names = dict(enumerate(node.proto.input))
        if id(node) in self._scope.bodies:
            names = dict(enumerate(sorted(protos.reads(node.proto))))
        read = {
            place: name
            for place, name in names.items()
            if not reads_only_form(node, place)
            and not (kind(node) == "Concat" and packed.is_empty(self._tokens, name))
        }
        if in_head:
            with contextlib.suppress(Unknown):
                self._follow_last(node, read)
        if causes := [self._mixing[name] for name in read.values() if name in self._mixing]:
            self._mixing.update(dict.fromkeys(node.proto.output, causes[0]))
            return
        if (first := next((p for p, name in read.items() if name in self._axes), None)) is None:
            return
        try:
            axes = self._tokens.forward(node, first, self._axes[read[first]])
            get, count = (self._get_wanted, OUTPUT_INDICES) if in_head else (self._get, self._first)
            outputs = packed.rebuild(
                self._build, self._tokens, node, axes, get, self._build.dim(count, 0)
            )
        except Unknown:
            self._mixing.update(dict.fromkeys(node.proto.output, node))
            return
        for tensor, name in zip(node.outputs, outputs, strict=True):
            self._axes[tensor.name] = axes
            if in_head:
                self._wanted[tensor.name] = name
            else:
                self._all[tensor.name, axes, self._tokens] = name

    def _follow_last(self, node: Node, read: Mapping[int, str]) -> None:
        """Copies a node that picks each sequence's last token, or that reads only that token."""
        build, tokens = self._build, self._last_tokens

        def get(name: str, axes: TokenAxes) -> str:
            if self._last.get(name) == axes:
                return self._wanted[name]
            if axes.position or name in self._mixing:
                raise Unknown
            return self._get(name, axes)

        if (first := next((p for p, name in read.items() if name in self._last), None)) is not None:
            axes = tokens.forward(node, first, self._last[read[first]])
            outputs = packed.rebuild(build, tokens, node, axes, get, build.dim(OUTPUT_INDICES, 0))
        elif (own := self._axes.get(read.get(0, ""))) and self._tokens.picks_last(node, own):
            axes = TokenAxes(position=own.sequence)
            shape = packed.packed_shape(tokens, result(node), axes)
            outputs = [build.reshape(self._get_wanted(arg(node), own), shape)]
        else:
            return
        for tensor, name in zip(node.outputs, outputs, strict=True):
            self._last[tensor.name], self._wanted[tensor.name] = axes, name

    def _get(self, name: str, axes: TokenAxes, tokens: Tokens | None = None) -> str:
        """A tensor for all the packed tokens. If `tokens` are the keys, just the new ones count."""
        tokens = tokens or self._tokens
        if (name, axes, tokens) not in self._all:
            self._all[name, axes, tokens] = self._make(name, axes, tokens)
        return self._all[name, axes, tokens]

    def _make(self, name: str, axes: TokenAxes, tokens: Tokens) -> str:
        info, node = self._analysis[name], self._scope.producer(name)
        if name in self._axes:
            raise Unknown
        if axes == TokenAxes():
            return self._fixed(name)
        if name in self._mixing:
            raise Blocked(self._mixing[name], _MIXES)
        blocked = node and Blocked(node, _NOT_POSITIONAL)
        try:
            if node is not None:
                return self._rebuilt(node, name, axes, tokens)
        except Unknown:
            pass
        except Blocked as deeper:
            blocked = deeper
        try:
            return self._by_position(name, axes, tokens, info.dtype)
        except Unknown:
            if blocked:
                raise blocked from None
            raise

    def _rebuilt(self, node: Node, name: str, axes: TokenAxes, tokens: Tokens) -> str:
        info, decoder = self._analysis[name], self._decoder
        if kind(node) == "Slice" and axes.position and tokens is decoder.tokens:
            # The new tokens' part of something that is computed for all the keys.
            starts = [
                decoder.past if a == axes.position.axis else ZERO for a in range(len(info.dims))
            ]
            whole = [dim + start for dim, start in zip(info.dims, starts, strict=True)]
            if info.offsets == tuple(starts) and self._analysis[arg(node)].dims == tuple(whole):
                return self._get(arg(node), axes, decoder.keys)
        get = functools.partial(self._get, tokens=tokens)
        outputs = packed.rebuild(self._build, tokens, node, axes, get, self._count)
        if kind(node) in ("Gather", "GatherElements") and self._is_table(arg(node)):
            with contextlib.suppress(Unknown):
                row = self._positions.of(tokens, arg(node, 1), tokens.backward(node, axes)[1])
                if isinstance(row, Linear) and row.factor == 1:
                    self._limit(arg(node), self._analysis.call(node).axis(), int(row.offset))
        return outputs[[tensor.name for tensor in node.outputs].index(name)]

    def _is_table(self, name: str) -> bool:
        """Whether a tensor is stored, or repeats one that is."""
        while (node := self._scope.producer(name)) and kind(node) in ("Cast", "Expand", "Tile"):
            name = arg(node)
        return self._analysis[name].weight

    def _by_position(self, name: str, axes: TokenAxes, tokens: Tokens, dtype: int) -> str:
        build, shape = self._build, packed.packed_shape(tokens, name, axes)
        found = self._positions.of(tokens, name, axes)
        if not isinstance(found, Linear):
            self._limit(found.table, found.axis, found.offset)
            rows = build.op("Add", self._token_positions, build.constant(found.offset, INT32))
            return build.reshape(build.op("Gather", found.table, rows, axis=found.axis), shape)
        value = build.constant(found.offset, dtype)
        if found.factor:
            if (
                not axes.position
                or tokens.without_tokens(axes, self._analysis[name].dims)[axes.position.axis] != 1
            ):
                raise Unknown
            column = build.reshape(
                self._token_positions, [-1 if size == -1 else 1 for size in shape]
            )
            steps = build.op(
                "Mul", build.cast(column, INT32, dtype), build.constant(found.factor, dtype)
            )
            value = build.op("Add", steps, value)
        return build.op("Expand", value, packed.spread(build, tokens, name, axes, self._count))

    def _fixed(self, name: str) -> str:
        """A tensor that is the same at every step."""
        info, node = self._analysis[name], self._scope.producer(name)
        if info.weight:
            return name
        numbers: list[Any] = (
            [None] if info.value is None else [entry.number for entry in info.value.flat]
        )
        if None not in numbers:
            return self._build.constant(np.reshape(numbers, sizes(info.dims)), info.dtype)
        if name in self._mixing:
            raise Blocked(self._mixing[name], _MIXES)
        if node is None:
            raise Unknown
        if kind(node) in ("Shape", "Size") or id(node) in self._scope.bodies:
            raise Blocked(node, _NOT_POSITIONAL)
        if kind(node) == "CastLike":
            return self._build.cast(self._get(arg(node), TokenAxes()), 0, info.dtype)
        try:
            inputs = [x.name and self._get(x.name, TokenAxes()) for x in node.inputs]
        except Unknown:
            raise Blocked(node, _NOT_POSITIONAL) from None
        copy = packed.copy_of(self._build, node, inputs, node.attrs)
        return result(copy, [tensor.name for tensor in node.outputs].index(name))

    def _get_wanted(self, name: str, axes: TokenAxes) -> str:
        """A tensor for the tokens whose outputs are wanted."""
        if name in self._wanted and self._axes.get(name) == axes:
            return self._wanted[name]
        whole = self._get(name, axes)
        if axes.position is None:
            return whole
        axis = axes.position.axis
        rest = sizes(self._tokens.without_tokens(axes, self._analysis[name].dims))
        if rest[axis] != 1:
            raise Unknown
        return self._build.op("Gather", whole, OUTPUT_INDICES, axis=axis)

    def _give_output(self, name: str) -> None:
        node, axes = self._scope.producer(name), self._axes.get(name)
        if node is None:
            raise NoDecoder(f"the output {name!r} is not computed from the tokens: leave it out")
        tokens, is_last = self._tokens, name in self._last
        if is_last:
            tokens, axes = self._last_tokens, self._last[name]
        if axes is None or axes.position is None:
            raise Blocked(self._mixing.get(name, node), _MIXES)
        try:
            start = axes.position.axis + 1
            shape = sizes(tokens.without_tokens(axes, self._analysis[name].dims))
            if math.prod(shape[:start]) != 1 or 0 in shape:
                raise Unknown
            rows = self._wanted[name] if is_last else self._get_wanted(name, axes)
        except Unknown:
            raise Blocked(node, f"the output {name!r} is not [batch, tokens, ...]") from None
        # The last token may have kept an axis of its own.
        features = shape[start + (is_last and shape[start : start + 1] == (1,)) :]
        self._edits[name] = self._build.reshape(rows, [-1, *features])
        self._forms[name] = self._analysis[name].dtype, ["outputs", *features]

    def _attend(self, layer: Layer) -> None:
        build, node, roles, caches = self._build, layer.node, layer.roles, layer.caches
        spec = self._causal(layer)
        dtype = self._analysis[roles["q"]].dtype
        q_axes, out_axes = (axes_of(self._tokens, node, holder) for holder in ("q", "out"))
        try:
            if q_axes is None or out_axes is None:
                raise Unknown
            q = self._get(roles["q"], q_axes)
            new = [self._new_tokens(layer, part, dtype) for part in caches]
            extras = self._extras(layer)
        except Unknown:
            raise Blocked(node, "its queries and its new keys are not the same tokens") from None
        pool_type = dtype if self._steps is None else FP8
        k_steps, v_steps = (self._steps_of(layer, part) for part in caches)
        append = KvAppendSpec(
            inputs=("k_cache", "v_cache", "k", "v", KV_LENGTHS, PAGE_TABLE, Q_OFFSETS),
            num_kv_heads=spec.num_kv_heads,
            head_size=spec.head_size,
            v_head_size=spec.v_head_size,
            new_layout="shd",
            k_scale=k_steps[0],
            v_scale=v_steps[0],
        )
        pasts = [cache.past for cache in caches.values()]
        pools = build.node(
            operators.KV_APPEND,
            [*pasts, *new, *append.inputs[4:]],
            2,
            operators.DOMAIN,
            **append.to_attributes(),
        )
        for (part, cache), pool in zip(caches.items(), pools, strict=True):
            [(heads, size)] = spec.parts_of(part)
            form: tuple[int, list[int | str]] = pool_type, ["pages", self._page_size, heads, size]
            self._forms |= {cache.past: form, cache.present: form}
            self._edits[cache.present] = pool
        q_layout, out_layout = spec.layout_of("q"), spec.layout_of("out")
        given = {"q": build.squeeze(q, packed.batch_axis(q_layout)), "k": pools[0], "v": pools[1]}
        given |= {name: name for name in append.inputs[4:]} | extras
        paged = dataclasses.replace(
            spec,
            inputs=tuple(given),
            q_layout=packed.without_batch(q_layout),
            k_layout=append.cache_layout,
            v_layout=append.cache_layout,
            out_layout=packed.without_batch(out_layout),
            k_scale=k_steps[1],
            v_scale=v_steps[1],
            widening_mib=0,
        )
        node_form = form_of(paged, dtype, pool_type)
        paged = node_form.with_widening(paged)
        if refusal := support.refusal(paged, **node_form.types):
            raise Blocked(node, refusal)
        out = result(packed.copy_of(build, node, list(given.values()), dict(paged.to_attributes())))
        self._axes[result(node)] = out_axes
        self._all[result(node), out_axes, self._tokens] = build.unsqueeze(
            out, packed.batch_axis(out_layout)
        )

    def _causal(self, layer: Layer) -> AttentionSpec:
        """The node's attributes, with what its masks hide of a sequence without padding."""
        node, spec = layer.node, layer.spec
        try:
            is_causal, reach = self._positions.window(on_off_masks(self._scope, layer))
        except Unknown:
            reason = "its mask hides more than padding and is no window or chunk"
            raise Blocked(node, reason) from None
        if not (spec.causal or is_causal):
            raise Blocked(node, NOT_CAUSAL)
        left = min((n for n in (spec.window_left, reach) if n >= 0), default=-1)
        return dataclasses.replace(spec, causal=True, alignment="bottom_right", window_left=left)

    def _steps_of(self, layer: Layer, part: str) -> tuple[float, float]:
        """Those with which a pool is written and read."""
        cache = layer.caches[part]
        if self._steps is None:
            return 1.0, 1.0
        if cache.step:
            return cache.step, getattr(layer.spec, f"{part}_scale")
        if step := self._steps.get(cache.past):
            return step, step
        raise Blocked(
            layer.node,
            "no Q/DQ nodes round its keys and values to FP8 with one scale each: give "
            "--calibration for an FP8 cache",
        )

    def _new_tokens(self, layer: Layer, part: str, dtype: int) -> str:
        """The new keys or values as [tokens, heads, size], in the type of the queries."""
        build, cache = self._build, layer.caches[part]
        [(heads, size)], layout = layer.spec.parts_of(part), cache.new_layout
        info = self._analysis[cache.new]
        axes = self._tokens.in_layout(layout, info.dims, {"h": heads, "d": size})
        name = self._get(cache.new, axes)
        if cache.step and self._steps is None:
            name = build.quantise(name, info.dtype, cache.step, FP8)
            name = build.dequantise(name, getattr(layer.spec, f"{part}_scale"), FP8, dtype)
        else:
            name = build.cast(name, info.dtype, dtype)
        if "hs" in layout.letters.replace("b", ""):
            name = build.transpose(build.reshape(name, [heads, -1, size]), [1, 0, 2])
        return build.reshape(name, [-1, heads, size])

    def _extras(self, layer: Layer) -> dict[str, str]:
        """The inputs of each head. A bias becomes ALiBi slopes."""
        build, node, spec, roles = self._build, layer.node, layer.spec, layer.roles
        extras: dict[str, str] = {
            r: self._get(roles[r], TokenAxes()) for r in ("alibi_slopes", "sinks") if r in roles
        }
        if "bias" not in roles:
            return extras
        try:
            if extras:  # A sink would feel what the bias adds to all keys alike.
                raise Unknown
            factors, load = self._positions.slopes(roles["bias"])
        except Unknown:
            raise Blocked(
                node,
                "its bias is not linear in the keys' positions: if it is ALiBi that is rounded to "
                "16 bits, export it in FP32",
            ) from None
        slopes = build.constant(np.broadcast_to(factors, spec.num_heads), FLOAT)
        if load is not None:
            each = build.cast(
                self._get(load.tensor, TokenAxes()), self._analysis[load.tensor].dtype, FLOAT
            )
            slopes = build.op("Mul", slopes, build.reshape(each, [-1]))
        return {"alibi_slopes": slopes} if np.any(factors) else {}

    def _limit(self, table: str, axis: int, offset: int) -> None:
        (rows,) = sizes([self._analysis[table].dims[axis]])
        self._limits.append(rows - offset)

    @functools.cached_property
    def _count(self) -> str:
        return self._build.dim(self._first, 0)

    @functools.cached_property
    def _token_positions(self) -> str:
        """[tokens]: each one's position in its sequence, or 0 if it is in none."""
        build = self._build
        numbers = build.cast(build.range(self._count), INT64, INT32)
        ends = build.slice(Q_OFFSETS, 0, 1, 2**31 - 1)
        column = build.unsqueeze(numbers, [1])
        starts = build.slice(Q_OFFSETS, 0, 0, -1)
        inside = build.op("And", build.at_least(column, starts), build.op("Less", column, ends))
        places = build.op("Add", column, build.op("Sub", KV_LENGTHS, ends))
        return build.reduce_sum(build.op("Where", inside, places, build.constant(0, INT32)), 1)
