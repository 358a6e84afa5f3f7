"""Measures what the inputs have shown of each fused block. With one key, any mask looks right."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.dataflow import PRODUCTS
from trt_fmha_plugin.graph.element_types import Types
from trt_fmha_plugin.graph.signature import model_inputs
from trt_fmha_plugin.graph.taps import READINGS, Taps
from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.ops.operators import ATTENTION, MASK_ROLES, AttentionSpec
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.expand import expand_model
from trt_fmha_plugin.transforms.expand.operands import Inputs, read_qkv
from trt_fmha_plugin.transforms.expand.packed_mask import unpack_mask
from trt_fmha_plugin.verification.feeds import FeedMaker, adapt_feed
from trt_fmha_plugin.verification.rows import HIDDEN_BELOW

# Inputs are enlarged until each block has this many keys: an image then has 3 x 3 patches.
ENOUGH_KEYS = 8
# Fewer are reported.
SEVERAL_KEYS = 3
# If padding hides none of so many, it will hide none of more.
_MANY_KEYS = 64


class Coverage:
    """For each FmhaAttention node, the most keys that it has had, and the most with one hidden."""

    def __init__(self, fused: ModelProto, folder: Path | None) -> None:
        self._inputs = model_inputs(fused)
        if fused.functions:
            fused = protos.inline_functions(fused, lambda _: True)
        taps = Taps(
            fused, functools.partial(_readings, _fed_values(fused), _masking(fused)), Value.max
        )
        self._blocks = [node for node, what in taps.labels if what == "keys"]
        self._session = CpuSession(expand_model(taps.model), folder) if taps.labels else None
        self._most = np.zeros((len(self._blocks), 3))
        self._has_run = False

    @property
    def wants_larger(self) -> bool:
        """Whether larger inputs may show more of some block."""
        keys, masked, _ = self._most.T
        return bool(((masked < ENOUGH_KEYS) & (keys > 0) & (keys < _MANY_KEYS)).any())

    @property
    def strength(self) -> int:
        """Grows whenever a block that lacks something gets more."""
        return int(np.minimum(self._most[:, 1], ENOUGH_KEYS).sum())

    @property
    def is_blind(self) -> bool:
        """Whether a block has run, but so that its result says next to nothing."""
        return bool(((self._most[:, 0] > 0) & (self._most[:, 1] < SEVERAL_KEYS)).any())

    @property
    def most_scores(self) -> int:
        """The size of the largest matrix of scores so far."""
        return int(self._most[:, 2].max(initial=0))

    def observe(self, feed: Arrays) -> None:
        """Takes in what a feed of the original shows, unless nothing is lacking."""
        if self._session and self.strength < ENOUGH_KEYS * len(self._blocks):
            # A fused model that cannot run is reported by the comparison itself.
            with contextlib.suppress(InputError):
                readings = self._session.run(adapt_feed(feed, self._inputs))[READINGS]
                self._most = np.maximum(self._most, readings.reshape(-1, 3))
                self._has_run = True

    def untested(self) -> Iterator[str]:
        """A sentence for each kind of gap."""
        gaps = defaultdict(list)
        for node, (keys, masked, _) in zip(self._blocks, self._most, strict=True):
            if not keys:
                gap = "never ran, and went untested: give inputs that reach it"
            elif keys < SEVERAL_KEYS:
                count = "one key" if keys == 1 else f"{keys:.0f} keys"
                gap = f"saw only {count}, so its scores and mask went untested: give larger inputs"
            elif masked < SEVERAL_KEYS:
                gap = "saw no hidden key, so its mask went untested: give inputs with padding"
            else:
                continue
            gaps[gap].append(node)
        for gap, nodes in gaps.items() if self._has_run else ():
            others = f" (and {len(nodes) - 1} more)" if len(nodes) > 1 else ""
            yield f"{protos.label(nodes[0])}{others} {gap}"


def _fed_values(model: ModelProto) -> set[str]:
    """The tensors that depend on an input's values. No padding changes a mask among the others."""
    fed = {value.name for graph in protos.all_graphs(model) for value in graph.input}
    return _following(model, fed, ("Shape", "Size"))


def _masking(model: ModelProto) -> set[str]:
    """The tensors that are made from an input that hides keys. A bias among them holds a mask."""
    blocks = filter(protos.is_attention, protos.all_nodes(model))
    if not any(b"bias" in protos.attributes(node).get("inputs", b"") for node in blocks):
        return set()
    ends = (*PRODUCTS, "CumSum", "Shape", "Size", "Softmax", ATTENTION)
    return _following(model, FeedMaker(model_inputs(model), model).masks, ends)


def _following(model: ModelProto, starts: set[str], ends: Sequence[str]) -> set[str]:
    found = set(starts)
    for node in protos.all_nodes(model):
        if node.op_type not in ends and not found.isdisjoint(protos.reads(node)):
            found.update(node.output)
    return found


def _readings(
    fed: set[str], masking: set[str], builder: Builder, node: NodeProto, types: Types
) -> Iterator[tuple[tuple[NodeProto, str], Value]]:
    if not protos.is_attention(node):
        return
    spec = AttentionSpec.from_attributes(protos.attributes(node))
    inputs = Inputs(builder, node, spec.inputs, types)
    q, k, _ = read_qkv(spec, inputs)
    keys = k.size(2) * inputs["page_table"].size(1) if "page_table" in inputs else k.size(2)
    sources = {role: masking if role == "bias" else fed for role in MASK_ROLES if role in inputs}
    roles = [role for role, names in sources.items() if inputs[role].name in names]
    masked = keys.cast()
    for visible in (_visible(role, inputs[role], keys) for role in roles):
        # A query must have a key of each sort.
        is_mixed = visible.cast().max(-1) * (~visible).cast().max(-1)
        masked *= is_mixed.reshape([-1]).max(0)
    yield (node, "keys"), keys.cast()
    yield (node, "masked"), masked
    yield (node, "scores"), (q.size(0) * q.size(1) * q.size(2) * keys).cast()


def _visible(role: str, mask: Value, keys: Value) -> Value:
    if role == "mask_bits":
        return unpack_mask(mask, keys)
    if role == "bias":
        return mask.cast() > HIDDEN_BELOW
    mask = mask.cast(TensorProto.INT64)
    return keys.indices() < mask.unsqueeze(1) if role == "kv_lengths" else ~mask.equals(0)


def widest_window(fused: ModelProto) -> int:
    """The most tokens that a window or chunk of the model's attention spans, or 0."""
    nodes = protos.all_nodes(protos.inline_functions(fused, protos.is_attention))
    specs = [
        AttentionSpec.from_attributes(protos.attributes(n))
        for n in filter(protos.is_attention, nodes)
    ]
    return max((max(s.window_left + 1, s.window_right + 1, s.chunk_size) for s in specs), default=0)


def unreached_window(fused: ModelProto, longest: int) -> Iterator[str]:
    """A note if no sequence is longer than that."""
    if (reach := widest_window(fused)) >= longest > 0:
        yield f"the window or chunk of {reach} tokens was not reached: give longer shapes"
