"""The interface of a model that `rewrite --cache paged` wrote."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx import ModelProto

from trt_fmha_plugin.errors import InputError

Q_OFFSETS, KV_LENGTHS = "q_offsets", "kv_lengths"
PAGE_TABLE, OUTPUT_INDICES = "page_table", "output_indices"
_KEY = "trt_fmha_plugin.paged"


@dataclass(frozen=True)
class Paged:
    """What a paged model stores in its metadata. A pool is [pages, page_size, key heads, size]."""

    page_size: int
    # Each past input, and the present output that is the same pool.
    pools: Mapping[str, str]
    # The most positions that the model's tables have, if it has any.
    max_length: int | None = None
    # The original's inputs that are gone.
    mask: str | None = None
    positions: str | None = None
    # Those that held the past's length, plus a multiple of the new tokens, plus a constant.
    counts: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    # The past inputs that the original wrote into.
    static: Sequence[str] = ()
    # The layout that each past input had.
    layouts: Mapping[str, str] = dataclasses.field(default_factory=dict)


def mark_paged(model: ModelProto, paged: Paged) -> None:
    """Marks a model as paged."""
    model.metadata_props.add(key=_KEY, value=json.dumps(dataclasses.asdict(paged)))


def read_paged(model: ModelProto) -> Paged | None:
    """What `mark_paged` stored, if anything."""
    text = next((entry.value for entry in model.metadata_props if entry.key == _KEY), None)
    try:
        return None if text is None else Paged(**json.loads(text))
    except (TypeError, ValueError) as error:
        raise InputError(f"the metadata {_KEY!r} is damaged: rewrite the original again") from error
