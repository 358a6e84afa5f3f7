"""The one table of kernel variants. Each family lists its rows in a file of its own."""

from __future__ import annotations

from collections import Counter

import bert_rows
import decode_rows
import gemm_rows
import gen_rows
import quantise_rows
from variant import Variant

PACK_MASK = Variant(
    family="pack_mask", source="common/pack_mask.cu", sms=(75, 80, 90, 100, 120), ptx_sms=(75,)
)
KV_APPEND = Variant(
    family="kv_append", source="common/kv_append.cu", sms=(75, 80, 90, 100, 120), ptx_sms=(75,)
)

QKV_APPEND = Variant(
    family="qkv_append", source="common/qkv_append.cu", sms=(75, 80, 90, 100, 120), ptx_sms=(75,)
)

COMBINE = Variant(family="combine", source="common/combine.cu", sms=(90,))
WIDEN = Variant(family="widen", source="common/widen.cu", sms=(80, 90, 100, 120), ptx_sms=(80,))


def rows() -> list[Variant]:
    """Every variant. Raises ValueError if two of them have the same traits and SM."""
    table = [PACK_MASK, KV_APPEND, QKV_APPEND, COMBINE, WIDEN]
    table += [*gen_rows.rows(), *bert_rows.rows(), *decode_rows.rows()]
    table += quantise_rows.rows()
    table += gemm_rows.rows()
    keys = Counter(
        (row.name, sm, ptx)
        for row in table
        for ptx, sms in ((False, row.sms), (True, row.ptx_sms))
        for sm in sms
    )
    repeated = [f"{name} for SM {sm}" for (name, sm, _), count in keys.items() if count > 1]
    if repeated:
        raise ValueError(f"the variant table repeats {', '.join(repeated)}: remove one of each")
    return table
