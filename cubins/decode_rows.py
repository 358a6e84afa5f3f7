"""The variants of the decode family. kernels/decode/config.h explains the options."""

from __future__ import annotations

from variant import Variant

WIDE = 1
LATENT = 2

# Head size, V's size, rows, warps, stages, options.

# These fit the 99 KB of shared memory that the smallest GPU since Ampere has.
_PORTABLE = [
    (64, 64, 8, 4, 4, 0),
    (128, 128, 8, 4, 3, 0),
    (128, 128, 16, 4, 3, 0),
    (256, 256, 8, 3, 2, 0),
    (576, 256, 8, 2, 2, LATENT),
]
_HOPPER = [
    (128, 128, 8, 8, 3, 0),
    (128, 128, 64, 12, 6, WIDE),
    (256, 256, 64, 12, 3, WIDE),
    (576, 512, 64, 12, 3, WIDE | LATENT),
    (576, 256, 64, 12, 3, WIDE | LATENT),
]


def rows() -> list[Variant]:
    """Every variant of the family. GPUs after Hopper run the PTX."""
    return [
        Variant(
            family="decode",
            source="decode/wide.cu" if options & WIDE else "decode/narrow.cu",
            sms=(80, 90) if portable else (90,),
            ptx_sms=(80,) if portable else (),
            dtype=dtype,
            head_size=head_size,
            v_head_size=v_head_size,
            rows=tile_rows,
            keys=64 if options & WIDE else 16,
            warps=warps,
            stages=stages,
            scored=options != WIDE | LATENT,  # Q leaves that one no registers to change scores
            options=options,
        )
        for dtype in ("f16", "bf16")
        for portable, shapes in ((True, _PORTABLE), (False, _HOPPER))
        for head_size, v_head_size, tile_rows, warps, stages, options in shapes
    ]
