"""The attention function of ``attn_implementation="trt_fmha"`` in transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.torch._heads_first import attend_heads_first, mask_options
from trt_fmha_plugin.torch._sdpa import check_no_dropout
from trt_fmha_plugin.torch._transformers_masks import options_of, values_of

# Arguments that change the result in ways that the kernels cannot follow.
_UNSERVED = {
    "head_mask": "a factor for each head's probabilities",
    "sinks": "a sink for each token",
}
# Arguments that select keys. They are honoured only where the model also wrote them into a mask.
_SELECTIONS = {
    "indices": "sparse attention",
    "block_indices": "block-sparse attention",
    "cu_seq_lens_q": "a packed batch",
}


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Computes what the model's eager attention does, as [batch, queries, heads, size].

    As there, the mask alone says which keys are seen, and not ``is_causal`` or ``sliding_window``.
    """
    check_no_dropout(dropout)
    options = {} if attention_mask is None else options_of(attention_mask)
    _check_served(module, others, _UNSERVED if options is None else _UNSERVED | _SELECTIONS)
    if {query.ndim, key.ndim, value.ndim} != {4}:
        raise _refusal(module, f"a query of the shape {list(query.shape)}")
    if options and attention_mask is not None:
        lengths = (query.shape[2], key.shape[2])
        options = dict(options) if attention_mask.shape[2:] == lengths else None
    if options is None:
        options = mask_options(_four_axes(values_of(attention_mask)), key.shape[2])
    if position_bias is not None:
        bias = _four_axes(position_bias)
        options["bias"] = bias + options["bias"] if "bias" in options else bias
    if s_aux is not None:
        options["sinks"] = s_aux.float()
    if softcap is not None:
        options["softcap"] = softcap
    if scaling is not None:
        options["scale"] = scaling
    # Learned queries serve a whole batch.
    if query.shape[0] != key.shape[0]:
        query = query.expand(key.shape[0], -1, -1, -1)
    return attend_heads_first(query, key, value, out_layout="bshd", **options), None


def _four_axes(mask: Tensor) -> Tensor:
    return mask[(None,) * (4 - mask.ndim)] if mask.ndim < 4 else mask


def _check_served(module: torch.nn.Module, given: dict[str, Any], unserved: dict[str, str]) -> None:
    if given.get("output_attentions"):
        raise _refusal(module, "the probabilities (output_attentions), which are never stored")
    for name, meaning in unserved.items():
        if given.get(name) is not None:
            raise _refusal(module, f"{meaning} ({name})")


def _refusal(module: torch.nn.Module, what: str) -> InputError:
    return InputError(
        f'{type(module).__name__} asks "trt_fmha" for {what}: use attn_implementation="eager"'
    )
