"""The table of the operators' attributes, in the order that engines store them.

As from inputs.py, C++ and docs are generated from it, so it may use only the standard library.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

SCHEMA = 1
# A node has a later one only if it needs an attribute that came with it.
SCALED_SCHEMA = 2
LATEST_SCHEMA = QKV_SCHEMA = WIDENING_SCHEMA = 3

REQUIRED = dataclasses.MISSING


def _attribute(default: Any, meaning: str, schema: int = SCHEMA) -> Any:
    return dataclasses.field(default=default, metadata={"meaning": meaning, "schema": schema})


def _scaled(default: Any, meaning: str) -> Any:
    return _attribute(default, meaning, SCALED_SCHEMA)


_INPUTS = "the inputs that are present, in order"
_SCALE = "see [scales](quantised.md#scales)"
_FP4 = "`e2m1` for an [FP4 cache](quantised.md#fp4)"


@dataclass(frozen=True, kw_only=True)
class AttentionAttributes:
    """Those of FmhaAttention."""

    inputs: tuple[str, ...] = _attribute(("q", "k", "v"), _INPUTS)
    num_heads: int = _attribute(REQUIRED, "H")
    num_kv_heads: int = _attribute(REQUIRED, "Hk, which divides H")
    head_size: int = _attribute(
        REQUIRED,
        "D: a multiple of 8 up to 512, or in 8 bits of 16 up to 256; with V inside K, up to 576",
    )
    v_head_size: int = _attribute(REQUIRED, "Dv: likewise; with V inside K, up to 512")
    q_layout: str = _attribute("bshd", "the [layout](#layouts) of `q` or `qkv`")
    k_layout: str = _attribute("bshd", "that of `k` or `kv`, and otherwise ignored")
    v_layout: str = _attribute("bshd", "that of `v`, and otherwise ignored")
    out_layout: str = _attribute("bshd", "that of the output")
    scale: float = _attribute(REQUIRED, "factor on the dot product")
    causal: bool = _attribute(False, "1 hides `j > pos`")
    alignment: str = _attribute("bottom_right", "or `top_left`; see `pos`")
    window_left: int = _attribute(-1, "hides `j < pos - window_left`; -1 is no limit")
    window_right: int = _attribute(-1, "hides `j > pos + window_right`; -1 is no limit")
    chunk_size: int = _attribute(
        0, "hides keys unless `floor(j / chunk_size) = floor(pos / chunk_size)`; 0 is off"
    )
    softcap: float = _attribute(0.0, "0 is off")
    output_lse: bool = _attribute(False, "1 adds the second output")
    prob_scale: float = _attribute(0.0, "for [INT8](#int8)")
    out_scale: float = _attribute(1.0, f"for [INT8](#int8); otherwise {_SCALE}")
    q_scale: float = _scaled(1.0, _SCALE)
    k_scale: float = _scaled(1.0, _SCALE)
    v_scale: float = _scaled(1.0, _SCALE)
    kv_type: str = _scaled("", _FP4)
    out_type: str = _scaled("", "the [output's type](quantised.md#output), if it is not Q's")
    q_block: int = _scaled(0, "the queries that share a [block scale](quantised.md#block-scales)")
    k_block: int = _scaled(0, "the keys that share one")
    v_block: int = _scaled(0, "the columns of V that share one")
    widening_mib: int = _attribute(
        0,
        "the most workspace that [widening](quantised.md#widening) may take",
        WIDENING_SCHEMA,
    )


@dataclass(frozen=True, kw_only=True)
class KvAppendAttributes:
    """Those of FmhaKvAppend."""

    inputs: tuple[str, ...] = _attribute(("k_cache", "v_cache", "k", "v", "kv_lengths"), _INPUTS)
    num_kv_heads: int = _attribute(REQUIRED, "Hk")
    head_size: int = _attribute(REQUIRED, "D, a multiple of 8")
    v_head_size: int = _attribute(REQUIRED, "Dv, likewise; ignored without `v`")
    new_layout: str = _attribute("bshd", "the [layout](#layouts) of the new tokens")
    cache_layout: str = _attribute("bshd", "that of the caches")
    k_scale: float = _scaled(1.0, "for tokens that are [quantised](quantised.md#fmhakvappend)")
    v_scale: float = _scaled(1.0, "likewise")
    kv_type: str = _scaled("", _FP4)
    num_heads: int = _attribute(0, "H, with `qkv`", QKV_SCHEMA)
    norm_epsilon: float = _attribute(0.0, "added to the mean square of a head", QKV_SCHEMA)
    rotary_size: int = _attribute(0, "R, a multiple of 4 up to D; 0 is off", QKV_SCHEMA)
    rotary_interleaved: bool = _attribute(False, "1 pairs neighbours, and 0 halves", QKV_SCHEMA)


@dataclass(frozen=True, kw_only=True)
class BatchedGemmAttributes:
    """Those of FmhaBatchedGemm."""

    inputs: tuple[str, ...] = _attribute(("a", "b"), _INPUTS)
    a_layout: str = _attribute("bmk", "or `mbk`, or `mk` for one matrix that all batches share")
    b_layout: str = _attribute("bnk", "likewise `nbk` or `nk`")
    out_layout: str = _attribute(
        "bmn",
        "or `mbn`, `bnm`, `nbm`. With offsets, or if neither operand has a `b` axis, `mn` or `nm`",
    )
    out_type: str = _attribute(REQUIRED, "`float16`, `bfloat16` or `e4m3`, which saturates")
    a_scale: float = _attribute(1.0, "positive")
    b_scale: float = _attribute(1.0, "positive")
    out_scale: float = _attribute(1.0, "positive")
    output_block_scales: bool = _attribute(
        False, "with 1, an `e4m3` output has block scales, as a second output"
    )
