"""The variants of the bert family (mma.sync). kernels/bert/config.h explains the options."""

from __future__ import annotations

from dataclasses import dataclass

from config import constant
from variant import Variant

TALL_WARPS = constant("bert", "kTallWarps")
HELD_QUERIES = constant("bert", "kHeldQueries")
HALF_KV_TILES = constant("bert", "kHalfKvTiles")
FIXED_PROB_SCALE = constant("bert", "kFixedProbScale")
PADDING_ONLY = constant("bert", "kPaddingOnly")
OFFSETS_ONLY = constant("bert", "kOffsetsOnly")
SHARED_BIAS = constant("bert", "kSharedBias")
_RESIDENT_UNIT = constant("bert", "kResidentUnit")


@dataclass(frozen=True)
class Shape:
    """A variant without its type and SMs."""

    head_size: int
    rows: int
    keys: int
    warps: int
    stages: int
    resident: int  # blocks for which a multiprocessor must have registers
    options: int = 0
    scored: bool = False

    def variant(self, dtype: str, sms: tuple[int, ...], ptx_sms: tuple[int, ...] = ()) -> Variant:
        """The row of the table."""
        fixed_prob_scale = FIXED_PROB_SCALE if dtype == "int8" and self.scored else 0
        return Variant(
            family="bert",
            source="bert/shared_bias.cu" if self.options & SHARED_BIAS else "bert/kernel.cu",
            sms=sms,
            ptx_sms=ptx_sms,
            dtype=dtype,
            head_size=self.head_size,
            v_head_size=self.head_size,
            rows=self.rows,
            keys=self.keys,
            warps=self.warps,
            stages=self.stages,
            scored=self.scored,
            options=self.options | fixed_prob_scale | self.resident * _RESIDENT_UNIT,
        )


# Head size, rows, keys, warps, stages, resident blocks, options.

# These serve every problem in the 99 KB of shared memory that the smallest GPU since Ampere has.
_GENERAL = (
    Shape(64, 64, 64, 4, 2, 2, scored=True),
    Shape(128, 64, 64, 4, 1, 2, scored=True),
    Shape(256, 64, 32, 4, 1, 2, scored=True),
    Shape(512, 32, 32, 4, 1, 1, scored=True),
)

_GENERAL_INT8 = (_GENERAL[0], Shape(128, 64, 32, 4, 2, 2, scored=True), _GENERAL[2])

# Turing has 64 KB and no asynchronous copies.
_TURING = (
    Shape(64, 64, 64, 4, 1, 2, scored=True),
    Shape(128, 64, 32, 4, 1, 2, scored=True),
    Shape(256, 64, 32, 4, 1, 1, scored=True),
    Shape(64, 128, 64, 4, 1, 2, TALL_WARPS | PADDING_ONLY),
)

_ENCODER = PADDING_ONLY | HALF_KV_TILES

_TUNED_16_BIT = (
    Shape(32, 128, 64, 4, 2, 3, _ENCODER | TALL_WARPS | HELD_QUERIES),
    Shape(48, 128, 64, 4, 2, 3, _ENCODER | TALL_WARPS),
    Shape(64, 32, 128, 4, 2, 2, PADDING_ONLY),
    Shape(64, 64, 64, 4, 2, 4, _ENCODER | HELD_QUERIES),
    Shape(64, 64, 64, 4, 2, 3, HELD_QUERIES),
    Shape(64, 128, 64, 4, 2, 2, _ENCODER | TALL_WARPS | HELD_QUERIES),
    Shape(64, 128, 64, 4, 2, 2, TALL_WARPS | HELD_QUERIES),
    Shape(80, 128, 64, 4, 2, 2, _ENCODER | TALL_WARPS),
    Shape(128, 16, 128, 4, 2, 1, PADDING_ONLY),
    Shape(128, 32, 64, 4, 2, 2),
    Shape(128, 128, 32, 4, 1, 2, TALL_WARPS),
    Shape(256, 32, 64, 4, 1, 1),
    Shape(256, 128, 64, 8, 1, 1),
    Shape(32, 64, 64, 4, 1, 4, scored=True),
)

_SHORT = OFFSETS_ONLY | HELD_QUERIES

# Small blocks, of which a multiprocessor holds enough to hide each other's loads.
_SHORT_SEQUENCES = (
    Shape(32, 16, 32, 1, 2, 20, _SHORT),
    Shape(32, 32, 32, 1, 2, 16, _SHORT | TALL_WARPS),
    Shape(32, 64, 64, 4, 2, 5, _SHORT | HALF_KV_TILES),
    Shape(64, 16, 32, 1, 1, 16, _SHORT),
    Shape(64, 32, 32, 2, 2, 8, _SHORT),
    Shape(128, 32, 32, 2, 1, 6, OFFSETS_ONLY),
    Shape(64, 16, 32, 1, 1, 16, PADDING_ONLY | HELD_QUERIES),
    Shape(128, 32, 32, 2, 1, 6, PADDING_ONLY),
    Shape(256, 16, 32, 1, 1, 5, PADDING_ONLY),
    Shape(32, 64, 64, 4, 3, 4, PADDING_ONLY | SHARED_BIAS, scored=True),
)

_TUNED_INT8 = (
    Shape(32, 64, 128, 4, 2, 3, _ENCODER | HELD_QUERIES),
    Shape(64, 64, 128, 4, 2, 2, _ENCODER | HELD_QUERIES),
    Shape(64, 64, 64, 4, 2, 3, HELD_QUERIES),
)


def rows() -> list[Variant]:
    """Every variant of the family. SM 86 and 89 run the code of SM 80."""
    table = [shape.variant(dtype, (75,), (75,)) for dtype in ("f16", "int8") for shape in _TURING]
    for dtype in ("f16", "bf16", "int8"):
        general = _GENERAL_INT8 if dtype == "int8" else _GENERAL
        table += [shape.variant(dtype, (80, 90, 100, 120), (80,)) for shape in general]
        tuned = _TUNED_INT8 if dtype == "int8" else _TUNED_16_BIT + _SHORT_SEQUENCES
        table += [shape.variant(dtype, (80, 90)) for shape in tuned]
    return table
