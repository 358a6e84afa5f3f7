"""The table of the combinations of types that the operators take (see docs/quantised.md)."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.inputs import HALVES as HALVES
from trt_fmha_plugin.ops.operators import (
    ATTENTION,
    BLOCK_SCALES,
    FP4_BLOCK,
    FP8,
    KV_APPEND,
    USUAL_BLOCKS,
    AttentionSpec,
)

FP4 = "float4_e2m1fn"
USUAL_WIDENING_MIB = 256
_NARROW_INT8_HEAD_SIZE = 64  # as in dispatch/widening.h

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Form:
    """The type of Q, and that of V, which K shares unless Q is INT8."""

    q: str
    kv: str
    on_the_fly: bool = False  # the node gives its 16-bit inputs block scales

    @classmethod
    def of(cls, spec: AttentionSpec, q_type: str, v_type: str) -> Form:
        """That of a node, given the types of the tensors that hold Q and V."""
        on_the_fly = spec.q_block > 0 and q_type in HALVES
        return cls(q_type, FP4 if spec.kv_type == "e2m1" else v_type, on_the_fly)

    @property
    def types(self) -> dict[str, str]:
        """Those of the tensors, as the functions of `runtime.support` take them."""
        v = "int8" if self.kv == FP4 else self.kv
        return {"dtype": self.q, "k_dtype": "int8" if self.q == "int8" else v, "v_dtype": v}

    @property
    def has_blocks(self) -> bool:
        """Whether Q x K is in INT8 with block scales."""
        return self.on_the_fly or (self.q, self.kv) == ("int8", FP8)

    @property
    def is_scaled(self) -> bool:
        """Whether it takes the four scales and any `out_type`."""
        return self.on_the_fly or self.kv in (FP8, FP4)

    @property
    def size_step(self) -> int:
        """Head sizes are multiples of this."""
        return 64 if self.kv == FP4 else 8 if self.kv in HALVES and not self.on_the_fly else 16

    def with_widening(self, spec: AttentionSpec) -> AttentionSpec:
        """Gives a node the usual room for a 16-bit copy of K and V, if it could use one."""
        is_cache = self.q in HALVES and self.kv not in HALVES
        size = max(spec.head_size, spec.v_head_size)
        is_wide_int8 = self.kv == "int8" and size > _NARROW_INT8_HEAD_SIZE
        if spec.widening_mib or not (is_cache or is_wide_int8):
            return spec
        return dataclasses.replace(spec, widening_mib=USUAL_WIDENING_MIB)

    def select(self, spec: AttentionSpec) -> AttentionSpec:
        """Adds the attributes that select the form. Unless it says otherwise, 8 bits give BF16."""
        if self.kv == FP4:
            spec = dataclasses.replace(spec, kv_type="e2m1")
        if self.has_blocks and not spec.q_block:
            spec = dataclasses.replace(spec, **USUAL_BLOCKS)  # type: ignore[arg-type]
        if self.is_scaled and self.q not in HALVES and not spec.out_type:
            spec = dataclasses.replace(spec, out_type="bfloat16")
        return self.with_widening(spec)

    def convert(self, spec: AttentionSpec, shapes: Shapes) -> tuple[AttentionSpec, Shapes]:
        """A 16-bit node in this form. Its separate Q, K and V have the axes [b,] s, h, d."""
        spec, shapes = self.select(spec), dict(shapes)
        if self.kv == FP4:
            for name in sorted({"k", "v"} & set(shapes)):
                *outer, size = shapes[name]
                shapes[name] = (*outer, size // 2)
                shapes[f"{name}_block_scales"] = (*outer, size // FP4_BLOCK)
        elif self.has_blocks and not self.on_the_fly:
            counts = (
                (spec.num_heads, -(-shapes["q"][-3] // spec.q_block)),
                (spec.num_kv_heads, -(-shapes["k"][-3] // spec.k_block)),
                (spec.num_kv_heads, -(-spec.v_head_size // spec.v_block)),
            )
            for name, count in zip(BLOCK_SCALES, counts, strict=True):
                shapes[name] = (math.prod(shapes["q"][:-3]), *count)
        return dataclasses.replace(spec, inputs=tuple(shapes)), shapes


# As the command line names them.
FORMS = {
    "bf16": Form("bfloat16", "bfloat16"),
    "fp16": Form("float16", "float16"),
    "int8": Form("int8", "int8"),
    "e4m3": Form(FP8, FP8),
    "e4m3-cache": Form("bfloat16", FP8),
    "e2m1-cache": Form("bfloat16", FP4),
    "blocks": Form("int8", FP8),
    "on-the-fly": Form("bfloat16", "bfloat16", on_the_fly=True),
    "fp16-e4m3-cache": Form("float16", FP8),
    "fp16-e2m1-cache": Form("float16", FP4),
    "fp16-on-the-fly": Form("float16", "float16", on_the_fly=True),
}

# The same, in the order in which messages offer the types.
ALL_FORMS = sorted(FORMS.values(), key=lambda form: (*HALVES, "int8", FP8).index(form.q))
# FmhaKvAppend takes new tokens in Q's type.
FORMS_OF = {
    ATTENTION: ALL_FORMS,
    KV_APPEND: [form for form in ALL_FORMS if form.q != "int8" and not form.on_the_fly],
}


def form_named(name: str) -> Form:
    """The form that a value of --dtype names."""
    if name not in FORMS:
        raise InputError(f"--dtype has {name!r}: use {', '.join(FORMS)}")
    return FORMS[name]
