"""The variants of the gen family."""

from __future__ import annotations

from variant import Variant

# The options of kernels/gen/config.h.
TURNS = 1
INTEGER_MAX = 2
ONES = 4
POLYNOMIAL = 8

# Head size, V's size, queries, keys, stages, options.
_PLAIN = [
    (32, 32, 128, 128, 4, TURNS),
    (48, 48, 192, 128, 4, TURNS),
    (64, 64, 64, 128, 4, 0),
    (64, 64, 128, 128, 4, TURNS),
    (64, 64, 192, 128, 4, TURNS),
    (80, 80, 128, 128, 2, TURNS),
    (96, 96, 128, 128, 2, TURNS),
    (128, 128, 128, 128, 2, TURNS),
    (128, 128, 128, 176, 2, TURNS),
    (192, 128, 128, 128, 2, 0),
    (192, 192, 128, 96, 2, 0),
    (256, 256, 128, 80, 2, 0),
]
_SCORED = [
    (64, 64, 128, 128, 2, TURNS),
    (128, 128, 128, 96, 2, TURNS),
    (256, 256, 128, 48, 2, 0),
]


def rows() -> list[Variant]:
    """The family's rows of the table."""
    return [
        Variant(
            family="gen",
            source="gen/context.cu",
            sms=(90,),
            dtype=dtype,
            head_size=head_size,
            v_head_size=v_head_size,
            rows=queries,
            keys=keys,
            warps=queries // 16,
            stages=stages,
            scored=scored,
            options=options,
        )
        for dtype in ("f16", "bf16")
        for scored, tiles in ((False, _PLAIN), (True, _SCORED))
        for head_size, v_head_size, queries, keys, stages, options in tiles
    ]
