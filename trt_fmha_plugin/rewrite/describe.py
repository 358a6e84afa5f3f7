"""The report's words for a fused node."""

from __future__ import annotations

import functools
import math

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.operators import HOLDERS, MASK_TILE, MASK_WORD_BITS, AttentionSpec
from trt_fmha_plugin.rewrite.emit import Fusion
from trt_fmha_plugin.rewrite.report import Block
from trt_fmha_plugin.runtime import support

# The kernel family depends on the GPU and the shapes. These stand in for dynamic axes.
_SMS = (90, 80)
_BATCH, _TOKENS = 8, 512
_INPUT_WORDS = {
    "kv_lengths": "lengths",
    "key_mask": "key mask",
    "mask_bits": "packed mask",
    "bias": "bias",
    "alibi_slopes": "ALiBi",
    "sinks": "sinks",
    "q_offsets": "offsets",
}


def fused_block(index: int, name: str, fusion: Fusion) -> Block:
    """The report's entry for a node."""
    spec = fusion.spec
    return Block(
        index=index,
        name=name,
        status="fused",
        num_heads=spec.num_heads,
        num_kv_heads=spec.num_kv_heads,
        head_size=spec.head_size,
        v_head_size=spec.v_head_size,
        dtype=fusion.dtype,
        mask=_mask_words(spec),
        family=_family(fusion),
        notes=fusion.notes,
    )


def _mask_words(spec: AttentionSpec) -> str:
    words = ["causal"] * spec.causal
    if max(spec.window_left, spec.window_right) >= 0:
        reach = (("-", spec.window_left), ("+", spec.window_right))
        words.append("window " + "/".join(f"{sign}{n}" for sign, n in reach if n >= 0))
    if spec.chunk_size:
        words.append(f"chunks of {spec.chunk_size}")
    if words and spec.alignment == "top_left":
        words[-1] += " (top left)"
    words += [word for name, word in _INPUT_WORDS.items() if name in spec.inputs]
    if spec.softcap:
        words.append(f"soft cap {spec.softcap:g}")
    return ", ".join(words) or "none"


@functools.lru_cache(maxsize=64)
def _family(fusion: Fusion) -> str | None:
    families = {}
    for sm in _SMS:
        try:
            plans = support.plans(fusion.spec, fusion.dtype, _shapes(fusion), sm)
        except InputError:
            continue
        if plans:
            families[sm] = plans[0].variant.family
    if len(families) == len(_SMS) and len(set(families.values())) == 1:
        return families[_SMS[0]]
    return ", ".join(f"{family} (sm{sm})" for sm, family in families.items()) or None


def _shapes(fusion: Fusion) -> dict[str, tuple[int, ...]]:
    spec = fusion.spec
    batch, queries, keys = fusion.batch or _BATCH, fusion.queries or _TOKENS, fusion.keys or _TOKENS
    shapes = {
        "kv_lengths": (batch,),
        "key_mask": (1, keys),
        "mask_bits": (1, 1, 1, -(-keys // MASK_WORD_BITS)),
        "mask_tiles": (1, 1, 1, -(-keys // MASK_TILE)),
        "bias": (1, 1, queries, keys),
        "alibi_slopes": (spec.num_heads,),
        "sinks": (spec.num_heads,),
        "q_offsets": (batch + 1,),
    }
    for name in set(HOLDERS).intersection(spec.inputs):
        layout, parts = spec.layout_of(name), spec.parts_of(name)
        tokens, (heads, size) = queries if name[0] == "q" else keys, parts[0]
        shape = layout.shape({"b": batch, "s": tokens, "h": heads, "d": size, "p": len(parts)})
        shapes[name] = (*shape[:-1], sum(map(math.prod, parts))) if layout.concatenates else shape
    return shapes
