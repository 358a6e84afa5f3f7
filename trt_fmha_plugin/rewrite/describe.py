"""The report's words for a fused node."""

from __future__ import annotations

from trt_fmha_plugin.ops.forms import FP4, Form
from trt_fmha_plugin.ops.operators import FP8, AttentionSpec
from trt_fmha_plugin.rewrite.emit.fusion import HOPPER, Fusion, families
from trt_fmha_plugin.rewrite.report import Block

_SMS = (HOPPER, 80)
_FOR_HOPPER = (
    "its FP8 kernels are for Hopper (SM 90), and elsewhere slow or missing: for other GPUs, "
    "rewrite the original with --precision fp16 or bf16"
)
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
    spec, form = fusion.spec, _form_name(fusion.form)
    return Block(
        index=index,
        name=name,
        status="fused",
        num_heads=spec.num_heads,
        num_kv_heads=spec.num_kv_heads,
        head_size=spec.head_size,
        v_head_size=spec.v_head_size,
        dtype=fusion.form.q,
        form=form,
        mask=_mask_words(spec),
        family=_family(fusion),
        notes=(*fusion.notes, *[_FOR_HOPPER] * bool(form)),
    )


def _form_name(form: Form) -> str | None:
    if form.has_blocks:
        return "block scales"
    return "FP8" if form.q == FP8 else {FP8: "FP8 cache", FP4: "FP4 cache"}.get(form.kv)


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


def _family(fusion: Fusion) -> str | None:
    found = {sm: " or ".join(own) for sm in _SMS if (own := families(fusion, sm))}
    return ", ".join(f"{words} (sm{sm})" for sm, words in found.items()) or None
