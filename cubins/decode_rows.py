"""The variants of the decode family. kernels/decode/config.h explains the options."""

from __future__ import annotations

from config import constant
from variant import Variant

WIDE = constant("decode", "kWide")
LATENT = constant("decode", "kLatent")
_CACHES = ("e4m3", "e2m1")

# Head size, V's size, rows, warps, stages, options.
_Shape = tuple[int, int, int, int, int, int]

# These fit the 99 KB of shared memory that the smallest GPU since Ampere has.
_PORTABLE = [
    (64, 64, 8, 4, 4, 0),
    (128, 128, 8, 4, 3, 0),
    (128, 128, 16, 4, 3, 0),
    (256, 256, 8, 3, 2, 0),
    (512, 256, 8, 2, 2, 0),
    (576, 256, 8, 2, 2, LATENT),
]
_HOPPER = [
    (64, 64, 8, 8, 2, 0),
    (64, 64, 16, 8, 2, 0),
    (64, 64, 24, 8, 3, 0),
    (128, 128, 8, 8, 3, 0),
    (512, 512, 8, 3, 2, 0),
    (128, 128, 64, 12, 6, WIDE),
    (256, 256, 64, 12, 3, WIDE),
    (576, 512, 64, 12, 3, WIDE | LATENT),
    (576, 256, 64, 12, 3, WIDE | LATENT),
]
_HOPPER_FP8 = [
    (128, 128, 64, 12, 8, WIDE),
    (256, 256, 64, 12, 6, WIDE),
    (576, 512, 64, 12, 6, WIDE | LATENT),
]
# MLA has too many rows for the narrow kernel, which would widen the cache again for every eight.
_WIDE_WIDENING = (576, 512, 64, 12, 3, WIDE | LATENT)
# These work in FP16, and take queries of every type that their cache allows.
_NARROW_WIDENING = [
    (64, 64, 8, 4, 6, 0),
    (128, 128, 8, 4, 4, 0),
    (128, 128, 16, 4, 4, 0),
    (256, 256, 8, 4, 3, 0),
    (576, 256, 8, 4, 2, LATENT),
]
_HOPPER_NARROW_WIDENING = (128, 128, 8, 8, 4, 0)


def _variant(shape: _Shape, dtype: str, kv_dtype: str = "", *, portable: bool) -> Variant:
    head_size, v_head_size, tile_rows, warps, stages, options = shape
    return Variant(
        family="decode",
        source="decode/wide.cu" if options & WIDE else "decode/narrow.cu",
        sms=(80, 90) if portable else (90,),
        ptx_sms=(80,) if portable else (),
        dtype=dtype,
        kv_dtype=kv_dtype,
        head_size=head_size,
        v_head_size=v_head_size,
        rows=tile_rows,
        keys=64 if options & WIDE else 16,
        warps=warps,
        stages=stages,
        scored=options != WIDE | LATENT,  # Q leaves that one no registers to change scores
        options=options,
    )


def rows() -> list[Variant]:
    """Every variant of the family. GPUs after Hopper run the PTX."""
    return [
        *(
            _variant(shape, dtype, portable=shape in _PORTABLE)
            for dtype in ("f16", "bf16")
            for shape in _PORTABLE + _HOPPER
        ),
        *(_variant(shape, "e4m3", portable=False) for shape in _HOPPER_FP8),
        *(
            _variant(_WIDE_WIDENING, dtype, cache, portable=False)
            for dtype in ("f16", "bf16")
            for cache in _CACHES
        ),
        *(
            _variant(shape, "f16", cache, portable=shape in _NARROW_WIDENING)
            for cache in _CACHES
            for shape in (*_NARROW_WIDENING, _HOPPER_NARROW_WIDENING)
        ),
    ]
