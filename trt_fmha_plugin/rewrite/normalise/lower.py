"""Spells attention operators out in plain nodes, which the matcher then reads like any export.

The plain nodes stay only if the block fuses.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import dataclass

from onnx import TensorProto

from trt_fmha_plugin.graph.builder import Builder, Length
from trt_fmha_plugin.graph.scope import Blocked, Node, arg, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import Unknown, sizes
from trt_fmha_plugin.graph.symbolic.poly import Poly
from trt_fmha_plugin.rewrite.emit.block import Options

INT64, BOOL = TensorProto.INT64, TensorProto.BOOL
_PLAIN = Options(precision=None, pack_qkv=True, right_padded=False)
_STANDARD = {"is_causal", "kv_num_heads", "q_num_heads", "scale", "softcap", "softmax_precision"}
_STANDARD |= {"qk_matmul_output_mode", "left_window_size", "right_window_size"}


@dataclass(frozen=True)
class Heads:
    """A tensor of shape [batch, count, tokens, size]."""

    name: str
    count: int
    size: int


class Lowering:
    """The steps that attention operators have in common, for one node."""

    def __init__(
        self, builder: Builder, analysis: Analysis, node: Node, options: Options = _PLAIN
    ) -> None:
        self.build = builder
        self.analysis = analysis
        self.node = node
        self.options = options
        self.dtype = analysis[arg(node)].dtype
        # New tensors for the node's outputs.
        self.outputs: dict[str, str] = {}
        self.softmax = ""
        # Vectors that hold a valid number of keys for each sequence.
        self.lengths: set[str] = set()
        self._steps: list[Callable[[str], str]] = []
        if not self.dtype:
            raise Unknown

    def switch(self, name: str) -> bool:
        """An attribute that is 0 or 1. Runtimes disagree about other values."""
        value = self.node.attrs.get(name, 0)
        self.refuse(value not in (0, 1), f"{name}={value}")
        return bool(value)

    def refuse(self, condition: object, feature: str) -> None:
        """Raises Blocked if the node uses a feature."""
        if condition:
            raise Blocked(self.node, f"{self.node.op} with {feature} is not converted")

    def check(self, attributes: str, *, inputs: Container[int], outputs: int) -> None:
        """Refuses whatever the lowering of one of ONNX Runtime's operators does not read."""
        node = self.node
        for name in sorted(set(node.attrs) - set(attributes.split())):
            value, default = node.attrs[name], "NONE" if name.endswith("quant_type") else 0
            self.refuse(value != default and "epsilon" not in name, f"{name}={value}")
        for place in range(len(node.inputs)):
            name = arg(node, place)
            self.refuse(place not in inputs and name, f"input {place} ({name})")
        for place in range(outputs, len(node.outputs)):
            self.refuse(self.is_used(place), "the scores as an output")

    def is_used(self, output: int) -> bool:
        """Whether anything reads an output."""
        return self.analysis.scope.is_used(result(self.node, output))

    def give(self, output: int, name: str) -> None:
        """Sets an output, if the node has it."""
        if result(self.node, output):
            self.outputs[result(self.node, output)] = name

    def rank(self, name: str) -> int:
        """The rank of an original tensor."""
        return len(self.analysis[name].dims)

    def size(self, name: str, axis: int) -> int:
        """A constant length of an original tensor."""
        return sizes([self.analysis[name].dims[axis]])[0]

    def length(self, name: str, axis: int) -> str:
        """Any length of an original tensor, from its earliest source, so that layers share it."""
        symbol = self.analysis[name].dims[axis].symbol
        source = symbol and self.analysis.source(symbol)
        if source and not source.is_element:
            name, axis = source.tensor, source.position
        return self.build.dim(name, axis)

    def is_as_long(self, length: Poly, other: Poly) -> bool:
        """Whether two lengths are equal, going by declared names where nothing else tells."""
        return length == other.substitute(self.analysis.lengths.namesakes(other, length.symbols))

    def number(self, value: float) -> str:
        """A scalar of the node's type."""
        return self.build.constant(value, self.dtype)

    def heads(self, name: str) -> Heads:
        """An original 4-D tensor."""
        return Heads(name, self.size(name, 1), self.size(name, 3))

    def split(self, name: str, count: int, width: int) -> Heads:
        """From [batch, tokens, width]."""
        parts = self.build.reshape(name, [0, 0, count, width // count])
        return Heads(self.build.transpose(parts, [0, 2, 1, 3]), count, width // count)

    def unpack(self, packed: str, counts: list[int], widths: list[int]) -> list[Heads]:
        """Q, K and V, which follow each other along the last axis."""
        starts = [sum(widths[:part]) for part in range(3)]
        return [
            self.split(self.build.slice(packed, 2, start, start + width), count, width)
            for start, count, width in zip(starts, counts, widths, strict=True)
        ]

    def merge(self, heads: Heads) -> str:
        """To [batch, tokens, width]."""
        tokens = self.build.transpose(heads.name, [0, 2, 1, 3])
        return self.build.reshape(tokens, [0, 0, heads.count * heads.size])

    def after(self, past: str, new: Heads) -> Heads:
        """The new tokens behind the past ones, if there are any."""
        name = self.build.op("Concat", past, new.name, axis=2) if past else new.name
        return Heads(name, new.count, new.size)

    def tokens(self, heads: Heads) -> str:
        """The number of tokens, as a one-element vector."""
        return self.build.dim(heads.name, 2)

    def per_sequence(self, vector: str) -> str:
        """From [batch] to [batch, 1, 1, 1]."""
        return self.build.unsqueeze(vector, [1, 2, 3])

    def keep(self, visible: str, fill: float = -math.inf) -> None:
        """Adds `fill` to the scores wherever a condition is false."""
        self.add(self.build.op("Where", visible, self.number(0), self.number(fill)))

    def add(self, bias: str) -> None:
        """Adds a tensor to the scores."""
        self._steps.append(lambda scores: self.build.op("Add", scores, bias))

    def keep_first(self, lengths: str, k: Heads, fill: float = -math.inf) -> str:
        """Hides the keys past each sequence's length; returns the lengths as [batch, 1, 1, 1]."""
        own = self.build.op("Cast", lengths, to=INT64)
        self.lengths.add(own)
        limit = self.per_sequence(own)
        self.keep(self.build.op("Less", self.build.range(self.tokens(k)), limit), fill)
        return limit

    def keep_window(self, q: Heads, k: Heads, shift: Length, left: int, right: int) -> None:
        """Query i sees so many keys on each side of key i + shift; -1 is no limit."""
        build = self.build
        rows = build.op("Add", build.unsqueeze(build.range(self.tokens(q)), [1]), shift)
        columns = build.range(self.tokens(k))
        if right >= 0:
            self.keep(build.at_least(build.op("Add", rows, right), columns))
        if left >= 0:
            self.keep(build.at_least(columns, build.op("Sub", rows, left)))

    def attend(self, q: Heads, k: Heads, v: Heads, sinks: str = "") -> Heads:
        """Scale, cap, the masks recorded so far, Softmax, and the product with V."""
        build, attrs = self.build, self.node.attrs
        self.refuse(q.count % k.count, "query heads that the key heads do not divide")
        keys = build.transpose(self._repeat(k, q.count), [0, 1, 3, 2])
        scores = build.scope.add_node("MatMul", [q.name, keys]).outputs[0].name
        scale = attrs.get("scale") or q.size**-0.5
        scores = build.op("Cast", scores, to=TensorProto.FLOAT)
        scores = build.op("Mul", scores, build.constant(scale, TensorProto.FLOAT))
        if attrs.get("softcap", 0) > 0:
            cap = build.constant(attrs["softcap"], TensorProto.FLOAT)
            scores = build.op("Mul", build.op("Tanh", build.op("Div", scores, cap)), cap)
        scores = build.op("Cast", scores, to=self.dtype)
        for step in self._steps:
            scores = step(scores)
        if sinks:
            shape = build.vector([build.dim(q.name, 0), q.count, self.tokens(q), 1])
            column = build.op("Expand", build.unsqueeze(sinks, [1, 2]), shape)
            scores = build.op("Concat", scores, column, axis=3)
        self.softmax = build.op("Softmax", scores, axis=3)
        weights = build.slice(self.softmax, 3, 0, -1) if sinks else self.softmax
        return Heads(build.op("MatMul", weights, self._repeat(v, q.count)), q.count, v.size)

    def _repeat(self, heads: Heads, count: int) -> str:
        if heads.count == count:
            return heads.name
        copies = self.build.constant([1, 1, count // heads.count, 1, 1])
        repeated = self.build.op("Expand", self.build.unsqueeze(heads.name, [2]), copies)
        return self.build.reshape(repeated, [0, count, -1, heads.size])


def lower_standard(it: Lowering) -> None:
    """The Attention operator of opsets 23 to 25."""
    node, build = it.node, it.build
    it.refuse(set(node.attrs) - _STANDARD or arg(node, 7), "an unknown attribute or input")
    it.refuse(it.is_used(3), "the scores as an output")
    it.refuse(node.attrs.get("scale") == 0, "a scale of 0")
    flat = it.rank(arg(node)) == 3
    counts = [node.attrs.get(key, 0) for key in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    q, k, v = (
        it.split(name, count, it.size(name, 2)) if it.rank(name) == 3 else it.heads(name)
        for name, count in zip((arg(node, place) for place in range(3)), counts, strict=True)
    )
    k, v = it.after(arg(node, 4), k), it.after(arg(node, 5), v)
    shift: Length = build.dim(arg(node, 4), 2) if arg(node, 4) else 0
    if arg(node, 6):
        it.refuse(arg(node, 4), "both a past and valid lengths")
        shift = build.op("Sub", it.keep_first(arg(node, 6), k), it.tokens(q))
    right = 0 if it.switch("is_causal") else node.attrs.get("right_window_size", -1)
    it.keep_window(q, k, shift, node.attrs.get("left_window_size", -1), right)
    if mask := arg(node, 3):
        info = it.analysis[mask]
        is_bool = info.dtype == BOOL
        if build.scope.document.opset >= 24 and not _covers_keys(it, mask):
            # From opset 24 a short mask hides the keys beyond it.
            missing = build.op("Sub", it.tokens(k), build.dim(mask, len(info.dims) - 1))
            pads = build.vector([*[0] * (2 * len(info.dims) - 1), missing])
            fill = build.constant(False if is_bool else -math.inf, info.dtype)
            mask = build.op("Pad", mask, pads, fill)
        if is_bool:
            it.keep(mask)
        else:
            it.add(build.cast(mask, info.dtype, it.dtype))
    context = it.attend(q, k, v)
    for output, name in enumerate([it.merge(context) if flat else context.name, k.name, v.name]):
        it.give(output, name)


def _covers_keys(it: Lowering, mask: str) -> bool:
    """Whether the mask is as long as the keys."""
    keys = it.analysis[arg(it.node, 1)].dims[-2]
    if past := arg(it.node, 4):
        keys += it.analysis[past].dims[2]
    return it.is_as_long(it.analysis[mask].dims[-1], keys)
