"""The variants of the batched GEMM. kernels/gemm/config.h explains the traits."""

from __future__ import annotations

from config import constant
from variant import Variant

_BLOCK = constant("gemm", "kBlock")

# Tokens, and as many stages as fit. Below 64 tokens, two blocks share an SM.
_TILES = [(8, 6), (16, 5), (32, 4), (64, 8), (128, 6), (256, 4)]


def rows() -> list[Variant]:
    """Every variant of the family. The output's type and the scales are chosen at run time."""
    return [
        Variant(
            family="gemm",
            source="gemm/kernel.cu",
            sms=(90,),
            dtype="e4m3",
            head_size=_BLOCK,
            v_head_size=_BLOCK,
            rows=tokens,
            keys=_BLOCK,
            warps=8,
            stages=stages,
        )
        for tokens, stages in _TILES
    ]
