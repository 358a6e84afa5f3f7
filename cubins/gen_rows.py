"""The variants of the gen family. kernels/gen/config.h explains the options."""

from __future__ import annotations

from config import constant
from variant import Variant

LAZY_RESCALE = constant("gen", "kLazyRescale")
TWO_BLOCKS = constant("gen", "kTwoBlocks")
PAGED = constant("gen", "kPaged")
SCORES_FIRST = constant("gen", "kScoresFirst")
BIAS_TILES = constant("gen", "kBiasTiles")
NO_BIAS = constant("gen", "kNoBias")
EXACT_SUM = constant("gen", "kExactSum")
KV_SPLITS = constant("gen", "kKvSplits")
DEVICE_SCALES = constant("gen", "kDeviceScales")

# Head size, V's size, queries, keys, stages, options.
_PLAIN = [
    (32, 32, 256, 80, 4, LAZY_RESCALE),
    (48, 48, 192, 128, 4, LAZY_RESCALE),
    (48, 40, 256, 80, 4, LAZY_RESCALE),
    (64, 64, 64, 128, 2, LAZY_RESCALE | TWO_BLOCKS),
    (64, 64, 192, 128, 4, LAZY_RESCALE),
    (64, 64, 256, 64, 4, LAZY_RESCALE),
    (64, 64, 64, 64, 4, LAZY_RESCALE | TWO_BLOCKS),
    (64, 64, 192, 128, 2, 0),
    (80, 72, 192, 112, 2, LAZY_RESCALE),
    (80, 80, 192, 96, 2, LAZY_RESCALE),
    (96, 96, 192, 96, 2, LAZY_RESCALE),
    (128, 128, 64, 64, 2, TWO_BLOCKS),
    (128, 128, 128, 128, 2, 0),
    (128, 128, 128, 128, 2, LAZY_RESCALE | SCORES_FIRST),
    (128, 128, 192, 80, 2, LAZY_RESCALE),
    (160, 160, 128, 96, 2, LAZY_RESCALE | SCORES_FIRST),
    (192, 128, 128, 128, 2, 0),
    (192, 128, 128, 96, 2, LAZY_RESCALE | SCORES_FIRST),
    (192, 192, 128, 80, 2, LAZY_RESCALE | SCORES_FIRST),
    (256, 256, 128, 64, 2, LAZY_RESCALE | SCORES_FIRST),
    (256, 256, 128, 64, 2, 0),
    (256, 256, 64, 64, 2, LAZY_RESCALE | SCORES_FIRST),
    (512, 256, 64, 48, 2, LAZY_RESCALE | SCORES_FIRST),
    (512, 256, 64, 48, 2, PAGED),
    (32, 32, 128, 160, 4, LAZY_RESCALE | SCORES_FIRST | KV_SPLITS),
    (64, 64, 128, 160, 4, LAZY_RESCALE | SCORES_FIRST | KV_SPLITS),
    (128, 128, 128, 128, 2, LAZY_RESCALE | SCORES_FIRST | KV_SPLITS),
    (192, 192, 128, 80, 2, LAZY_RESCALE | SCORES_FIRST | KV_SPLITS),
    (64, 64, 192, 128, 4, LAZY_RESCALE | EXACT_SUM),
    (128, 128, 128, 128, 2, LAZY_RESCALE | SCORES_FIRST | EXACT_SUM),
    (128, 128, 128, 128, 2, LAZY_RESCALE | SCORES_FIRST | DEVICE_SCALES),
    (64, 64, 128, 128, 2, PAGED),
    (128, 128, 128, 128, 2, PAGED),
    (128, 128, 128, 128, 2, LAZY_RESCALE | SCORES_FIRST | PAGED),
]
_SCORED = [
    (64, 64, 128, 128, 2, LAZY_RESCALE),
    (128, 128, 128, 96, 2, 0),
    (256, 256, 128, 48, 2, 0),
    (256, 256, 128, 48, 2, PAGED),
    (64, 64, 128, 128, 2, LAZY_RESCALE | BIAS_TILES),
    (64, 64, 256, 64, 2, LAZY_RESCALE | BIAS_TILES),
    (128, 128, 192, 64, 2, LAZY_RESCALE | BIAS_TILES),
    (96, 96, 128, 80, 2, LAZY_RESCALE),
    (64, 64, 192, 128, 4, LAZY_RESCALE | NO_BIAS),
    (96, 96, 192, 96, 2, LAZY_RESCALE | NO_BIAS),
    (128, 128, 128, 128, 2, LAZY_RESCALE | SCORES_FIRST | NO_BIAS),
    (128, 128, 192, 80, 2, LAZY_RESCALE | NO_BIAS),
    (128, 128, 64, 128, 2, LAZY_RESCALE | SCORES_FIRST | NO_BIAS),
    (192, 192, 128, 80, 2, LAZY_RESCALE | SCORES_FIRST | NO_BIAS),
    (192, 192, 128, 48, 2, LAZY_RESCALE | SCORES_FIRST | NO_BIAS),
    (256, 256, 128, 64, 2, LAZY_RESCALE | SCORES_FIRST | NO_BIAS),
    (256, 256, 64, 64, 2, LAZY_RESCALE | SCORES_FIRST | NO_BIAS),
    (128, 128, 128, 128, 2, LAZY_RESCALE | SCORES_FIRST | NO_BIAS | PAGED),
    (256, 256, 128, 64, 2, LAZY_RESCALE | SCORES_FIRST | NO_BIAS | PAGED),
]
_INT8 = [
    (64, 64, 192, 128, 4, LAZY_RESCALE),
    (64, 64, 256, 64, 4, LAZY_RESCALE),
    (128, 128, 192, 64, 4, LAZY_RESCALE),
]
_INT8_BESIDE_HALVES = [
    (128, 128, 192, 80, 4, LAZY_RESCALE),
    (128, 128, 128, 128, 2, LAZY_RESCALE | SCORES_FIRST),
]
_PROMOTED = [
    (64, 64, 192, 128, 4, 0),
    (128, 128, 192, 128, 2, 0),
    (256, 256, 128, 128, 2, 0),
]
_SCORED_BLOCKS = [(128, 128, 128, 128, 2, 0), (256, 256, 128, 64, 2, 0)]
_PAGED_FP8 = [(128, 128, 128, 128, 2, PAGED)]
_SCORED_FP8 = [(128, 128, 128, 128, 2, PAGED), (256, 256, 128, 64, 2, PAGED)]
_WIDENED = [
    (128, 128, 128, 96, 2, PAGED),
    (128, 128, 128, 96, 2, LAZY_RESCALE | SCORES_FIRST | PAGED),
]
_SCORED_WIDENED = [(256, 256, 128, 32, 2, PAGED)]


def rows() -> list[Variant]:
    """The family's rows of the table."""
    groups = [(dtype, "", False, _PLAIN) for dtype in ("f16", "bf16")]
    groups += [(dtype, "", True, _SCORED) for dtype in ("f16", "bf16")]
    groups += [("int8", "", False, _INT8), ("int8", "f16", False, _INT8_BESIDE_HALVES)]
    groups += [("e4m3", "", False, _PROMOTED + _PAGED_FP8), ("e4m3", "", True, _SCORED_FP8)]
    groups += [("int8", "e4m3", False, _PROMOTED), ("int8", "e4m3", True, _SCORED_BLOCKS)]
    groups += [
        (dtype, kv_dtype, scored, tiles)
        for dtype in ("f16", "bf16")
        for kv_dtype in ("e4m3", "e2m1")
        for scored, tiles in ((False, _WIDENED), (True, _SCORED_WIDENED))
    ]
    return [
        Variant(
            family="gen",
            source="gen/context.cu",
            sms=(90,),
            dtype=dtype,
            kv_dtype=kv_dtype,
            head_size=head_size,
            v_head_size=v_head_size,
            rows=queries,
            keys=keys,
            warps=queries // 16,
            stages=stages,
            scored=scored,
            options=options,
        )
        for dtype, kv_dtype, scored, tiles in groups
        for head_size, v_head_size, queries, keys, stages, options in tiles
    ]
