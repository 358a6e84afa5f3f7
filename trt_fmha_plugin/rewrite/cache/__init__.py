"""Private. The pass that gives a decoder a paged cache and a packed batch (docs/generation.md).

Each sequence of the result computes what the original does for it alone: with its own past, a mask
of ones, and positions that count on from that past. `decoder` finds the parts of the original,
`positions` what depends on positions alone, and `paging` rebuilds the graph on packed tokens.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from onnx import ModelProto

from trt_fmha_plugin.graph.paged import Paged, mark_paged, read_paged
from trt_fmha_plugin.graph.scope import Blocked, Document, title
from trt_fmha_plugin.graph.signature import model_inputs
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.ops.inputs import FP8
from trt_fmha_plugin.rewrite.cache.decoder import NoDecoder, find_decoder, may_broadcast
from trt_fmha_plugin.rewrite.cache.paging import Pager
from trt_fmha_plugin.rewrite.report import Paging


def page(
    model: ModelProto, folder: Path | None, page_size: int, steps: Mapping[str, float] | None = None
) -> Paging:
    """Edits a fused model in place, or changes nothing and says why. `steps` is for FP8 pools."""
    if known := read_paged(model):
        found = _outcome(model, known)
        if (found.page_size, found.dtype == FP8) == (page_size, steps is not None):
            return found
        return Paging(
            reason=f"it has {found.dtype} pages of {found.page_size}: rewrite the original instead"
        )
    try:
        decoder = find_decoder(Analysis(Document(model, folder).root))
        unproved = may_broadcast(decoder.tokens)
        pager = Pager(decoder, page_size, steps)
        if unproved:  # only now, as the pager's reasons say more
            reason = "its length is not proved to be that of the tokens, so it may broadcast"
            raise Blocked(unproved, f"{reason}: take that length from the input's shape")
    except Blocked as blocked:
        return Paging(blocking_node=title(blocked.node), reason=str(blocked))
    except NoDecoder as error:
        return Paging(reason=str(error))
    paged = pager.write()
    mark_paged(model, paged)
    return _outcome(model, paged)


def _outcome(model: ModelProto, paged: Paged) -> Paging:
    dtype = next(entry.dtype.name for entry in model_inputs(model) if entry.name in paged.pools)
    return Paging(
        done=True,
        pools=len(paged.pools),
        page_size=paged.page_size,
        dtype=dtype,
        mask=paged.mask,
        positions=paged.positions,
    )
