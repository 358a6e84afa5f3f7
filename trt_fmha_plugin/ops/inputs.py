"""The table of the operators' inputs.

The plugin's C++ (scripts/operator_header.py) and the tables in docs/ (scripts/operator_docs.py) are
generated from it, so it may use only the standard library.
"""

from __future__ import annotations

import dataclasses
import enum
from dataclasses import dataclass

# Types are named as in numpy. FP4 has no name there: two values travel in one int8.
FP8 = "float8_e4m3fn"
HALVES = ("float16", "bfloat16")

MASK_WORD_BITS = 32
MASK_TILE = 64
FP4_BLOCK = 16
GEMM_BLOCK = 128


class Kind(enum.Enum):
    """What an input holds. That decides its type, and how a caller's array is converted to it."""

    # These three have the types of one of the forms in forms.py.
    Q = enum.auto()
    K = enum.auto()
    V = enum.auto()
    INDEX = enum.auto()  # lengths, offsets or page numbers
    FLAGS = enum.auto()  # zero is off, and anything else is on
    BITS = enum.auto()  # packed into words, so that no other type converts to it
    REAL = enum.auto()
    SCALE = enum.auto()  # also an attribute; where both are given, their product counts
    BIAS = enum.auto()  # may have the type of a 16-bit Q instead
    CACHE_SCALES = enum.auto()  # FP8 instead if the cache is FP4
    E4M3 = enum.auto()


_DTYPES = {
    **dict.fromkeys((Kind.INDEX, Kind.FLAGS, Kind.BITS), "int32"),
    **dict.fromkeys((Kind.REAL, Kind.SCALE, Kind.BIAS, Kind.CACHE_SCALES), "float32"),
    Kind.E4M3: FP8,
}


@dataclass(frozen=True)
class Axis:
    """An axis with one entry for each `per` of a node's sequences, heads, queries or keys."""

    size: str  # B, H, S or T, as in docs/operators.md
    per: int = 1
    broadcasts: bool = False  # whether it may be 1 instead

    @property
    def or_1(self) -> Axis:
        """The same axis, but it broadcasts."""
        return dataclasses.replace(self, broadcasts=True)


B, H, S, T = map(Axis, "BHST")


@dataclass(frozen=True)
class Input:
    """One row. The plugin checks a shape of axes by itself; one in words needs code of its own."""

    name: str
    kind: Kind
    shape: tuple[Axis, ...] | str
    meaning: str
    written: bool = False  # whether it comes out again, as an output that may share its address

    @property
    def dtype(self) -> str:
        """Its usual type, or nothing if the form decides."""
        return _DTYPES.get(self.kind, "")

    def dtype_for(self, given: str, q_type: str) -> str:
        """The type that an array of the `given` type is converted to."""
        stays = self.kind is Kind.BIAS and given == q_type and given in HALVES
        return given if stays else self.dtype


def _table(*rows: Input) -> dict[str, Input]:
    return {row.name: row for row in rows}


def names_of(table: dict[str, Input], *kinds: Kind) -> tuple[str, ...]:
    """The names of a table's inputs of these kinds."""
    return tuple(name for name, row in table.items() if row.kind in kinds)


_BLOCKS = "[block scales](quantised.md#block-scales)"

ATTENTION = _table(
    Input("q", Kind.Q, "by `q_layout`", "the queries"),
    Input("k", Kind.K, "by `k_layout`", "the keys"),
    Input("v", Kind.V, "by `v_layout`", "the values"),
    Input("kv", Kind.K, "by `k_layout`", "K and V, packed"),
    Input("qkv", Kind.Q, "by `q_layout`", "Q, K and V, packed"),
    Input(
        "kv_lengths",
        Kind.INDEX,
        (B,),
        "keys from this index on are hidden, and may hold anything, NaN too; clamped to 0..T",
    ),
    Input("key_mask", Kind.FLAGS, (B.or_1, T), "zero hides a key; see also [offsets](#offsets)"),
    Input(
        "mask_bits",
        Kind.BITS,
        (B.or_1, H.or_1, S.or_1, Axis("T", MASK_WORD_BITS)),
        "the first output of [FmhaPackMask](#fmhapackmask)",
    ),
    Input("mask_tiles", Kind.BITS, "to match `mask_bits`", "its second; give both or neither"),
    Input(
        "bias",
        Kind.BIAS,
        (B.or_1, H.or_1, S.or_1, T.or_1),
        "added to the scores; see also [offsets](#offsets)",
    ),
    Input("alibi_slopes", Kind.REAL, (H,), "each head's penalty on distance; see the formula"),
    Input("sinks", Kind.REAL, (H,), "each head's extra score, which has no value; see the formula"),
    Input("q_offsets", Kind.INDEX, "[B + 1]", "cumulative lengths of a variable-length batch"),
    Input("kv_offsets", Kind.INDEX, "[B + 1]", "likewise for its keys"),
    Input(
        "page_table", Kind.INDEX, "[B, W]", "each sequence's [pages](#pages); clamped to the pool"
    ),
    Input(
        "tree_mask",
        Kind.BITS,
        (B.or_1, S, Axis("S", MASK_WORD_BITS)),
        "bit `n % 32` of word `n / 32` says whether the query sees key `keys - S + n`; "
        "earlier keys stay visible",
    ),
    *(
        Input(f"{name}_scale", Kind.SCALE, "one element", "multiplies the attribute of its name")
        for name in ("q", "k", "v", "out")
    ),
    Input("q_block_scales", Kind.REAL, "by the form", f"for {_BLOCKS}"),
    *(
        Input(
            f"{name}_block_scales",
            Kind.CACHE_SCALES,
            "by the form",
            f"for {_BLOCKS}, or an [FP4 cache](quantised.md#fp4)",
        )
        for name in "kv"
    ),
)

PACK_MASK = _table(Input("mask", Kind.FLAGS, (B.or_1, H.or_1, S.or_1, T), "zero hides a key"))

# New tokens come in the type of the queries that they were projected with.
KV_APPEND = _table(
    Input("k_cache", Kind.K, "by `cache_layout`", "contiguous, or with pages a pool", written=True),
    Input("v_cache", Kind.V, "by `cache_layout`", "likewise; left out for MLA", written=True),
    Input("kv_cache", Kind.K, "by `cache_layout`", "both in one tensor, instead", written=True),
    Input("k", Kind.Q, "by `new_layout`", "the new keys"),
    Input("v", Kind.Q, "by `new_layout`", "the new values; left out for MLA"),
    Input("kv_lengths", Kind.INDEX, (B,), "the keys of each sequence, new ones included"),
    Input("page_table", Kind.INDEX, "[B, W]", "optional; each sequence's [pages](#pages)"),
    Input("q_offsets", Kind.INDEX, "[B + 1]", "optional; `new_layout` then has no `b`"),
    *(ATTENTION[f"{name}_scale"] for name in "kv"),
    *(
        Input(
            f"{name}_block_scales",
            Kind.E4M3,
            "by `cache_layout`",
            "for an [FP4 cache](quantised.md#fp4)",
            written=True,
        )
        for name in "kv"
    ),
    Input(
        "qkv", Kind.Q, "by `new_layout`", "a [packed projection](#norms-and-rope), for `k` and `v`"
    ),
    *(
        Input(f"{name}_norm", Kind.REAL, "[D]", f"optional; the weights of {name.upper()}'s norm")
        for name in "qk"
    ),
    *(
        Input(name, Kind.REAL, "[B, S, R], or with offsets [S, R]", "each new token's, for RoPE")
        for name in ("cos", "sin")
    ),
)

BATCHED_GEMM = _table(
    *(
        Input(name, Kind.E4M3, f"by `{name}_layout`", "required; K is a positive multiple of 16")
        for name in "ab"
    ),
    *(
        Input(f"{name}_scale", Kind.SCALE, "[], [1] or [B]", "multiplies the attribute of its name")
        for name in ("a", "b", "out")
    ),
    *(
        Input(f"{name}_block_scales", Kind.REAL, "by its operand", "[block scales](#block-scales)")
        for name in "ab"
    ),
    *(
        Input(
            f"{axis}_offsets",
            Kind.INDEX,
            "[B + 1]",
            "for [ragged batches](#ragged-batches); give at most one of the two",
        )
        for axis in "mn"
    ),
)
