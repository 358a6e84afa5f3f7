"""A node that the rewriter adds, and what the plugin library says about it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnx import helper

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.scope import Blocked, Node
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.forms import Form
from trt_fmha_plugin.ops.operators import HOLDERS, MASK_TILE, MASK_WORD_BITS, SCALES, AttentionSpec
from trt_fmha_plugin.runtime import support

HOPPER = 90
# The kernel depends on the shapes. These stand in for dynamic axes.
_BATCH, _TOKENS = 8, 512


class Refused(Blocked):
    """The plugin would not build the node, or could not run it."""


@dataclass(frozen=True)
class Fusion:
    """A node, its form, and notes for the report. A dynamic length is None."""

    spec: AttentionSpec
    form: Form
    notes: tuple[str, ...] = ()
    batch: int | None = None
    queries: int | None = None
    keys: int | None = None


def form_of(spec: AttentionSpec, q_type: int, v_type: int) -> Form:
    """That of a node, given the ONNX types of the tensors that hold Q and V."""
    return Form.of(spec, *(helper.tensor_dtype_to_np_dtype(x).name for x in (q_type, v_type)))


def add_attention(builder: Builder, blamed: Node, fusion: Fusion, inputs: Sequence[str]) -> str:
    """Adds the node and returns its output, or raises Refused."""
    spec = fusion.spec
    if refusal := support.refusal(spec, **fusion.form.types):
        raise Refused(blamed, refusal)
    if fusion.form.is_scaled and not best_family(fusion, HOPPER):
        raise Refused(blamed, "no kernel in this library has its head sizes and masks")
    return builder.node(operators.ATTENTION, inputs, 1, operators.DOMAIN, **spec.to_attributes())[0]


def families(fusion: Fusion, sm: int) -> list[str]:
    """Those with a kernel that can run the node on a typical GPU of `sm`."""
    counts = [fusion.queries] if fusion.queries else [1, _TOKENS]
    return sorted({family for queries in counts for family in _families(fusion, sm, queries)})


def best_family(fusion: Fusion, sm: int) -> str | None:
    """The family of the kernel that would run the node at typical shapes, if any can."""
    return next(iter(_families(fusion, sm, fusion.queries or _TOKENS)), None)


@functools.lru_cache(maxsize=64)
def _families(fusion: Fusion, sm: int, queries: int) -> tuple[str, ...]:
    shapes = _shapes(fusion, queries)
    try:
        plans = support.plans(fusion.spec, shapes=shapes, sm=sm, **fusion.form.types)
    except InputError:
        return ()
    return tuple(plan.variant.family for plan in plans)


def _shapes(fusion: Fusion, queries: int) -> dict[str, tuple[int, ...]]:
    spec = fusion.spec
    batch, keys = fusion.batch or _BATCH, fusion.keys or _TOKENS
    shapes = {
        "kv_lengths": (batch,),
        "key_mask": (1, keys),
        "mask_bits": (1, 1, 1, -(-keys // MASK_WORD_BITS)),
        "mask_tiles": (1, 1, 1, -(-keys // MASK_TILE)),
        "bias": (1, 1, queries, keys),
        "alibi_slopes": (spec.num_heads,),
        "sinks": (spec.num_heads,),
        "q_offsets": (batch + 1,),
        **dict.fromkeys(SCALES, (1,)),
    }
    for name in set(HOLDERS).intersection(spec.inputs):
        layout, parts = spec.layout_of(name), spec.parts_of(name)
        tokens, (heads, size) = queries if name[0] == "q" else keys, parts[0]
        shape = layout.shape({"b": batch, "s": tokens, "h": heads, "d": size, "p": len(parts)})
        shapes[name] = (*shape[:-1], sum(map(math.prod, parts))) if layout.concatenates else shape
    return shapes
