"""The variants of kernels/quantise, which makes block scales on the fly."""

from __future__ import annotations

from variant import Variant

# Columns, tokens and warps of a tile. A thread holds 8 x 8 values.
_TILES = ((64, 256, 8), (128, 128, 8), (256, 128, 16))


def rows() -> list[Variant]:
    """One for each type and tile. Only Hopper has attention with block scales."""
    return [
        Variant(
            family="quantise",
            source="quantise/kernel.cu",
            sms=(90,),
            dtype=dtype,
            head_size=columns,
            v_head_size=columns,
            rows=tokens,
            warps=warps,
        )
        for dtype in ("f16", "bf16")
        for columns, tokens, warps in _TILES
    ]
