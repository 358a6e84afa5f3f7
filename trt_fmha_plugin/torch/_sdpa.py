"""PyTorch's ``scaled_dot_product_attention`` on the plugin's kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.torch._heads_first import (
    always,
    attend_heads_first,
    autocast,
    is_tokens_first,
    mask_options,
)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As ``torch.nn.functional.scaled_dot_product_attention``, for inference in FP16 or BF16.

    The tensors are [..., heads, length, size], and their leading axes broadcast. ``attn_mask`` is
    boolean, where True lets a key be seen, or is added to the scores. ``is_causal`` aligns the
    first query with the first key. A query that sees no key gives zeros.

    Dropout, other types and head sizes that no kernel serves raise InputError, as does a backward
    pass through the result.
    """
    check_no_dropout(dropout_p)
    for name, x in (("query", query), ("key", key), ("value", value)):
        _check_tensor(name, x, 2)
    rank = max(query.ndim, key.ndim, value.ndim)
    # An export fixes the number of heads, so a single leading axis is taken for the batch.
    has_heads = rank > 3 or (enable_gqa and rank == 3)
    q, k, v = (_with_heads(x, rank, has_heads) for x in (query, key, value))
    *batch, heads, queries, size = q.shape
    if k.shape[-1] != size or k.shape[-2] != v.shape[-2]:
        raise _shape_error(query, key, value, "[..., L, E], [..., S, E] and [..., S, Ev]")
    if not (rank <= 4 and q.shape[:2] == k.shape[:2] == v.shape[:2]):
        try:
            batch, q, k, v = _broadcast(q, k, v, grouped=enable_gqa)
        except RuntimeError:
            wanted = "leading axes that broadcast. With enable_gqa=True, the key and value may have"
            raise _shape_error(query, key, value, f"{wanted} a divisor of the heads") from None
        heads = q.shape[1]

    options: dict[str, Any] = {"out_layout": "bshd" if is_tokens_first(q) else "bhsd"}
    if is_causal:
        options |= {"causal": True, "alignment": "top_left"}
    if scale is not None:
        options["scale"] = scale
    if isinstance(attn_mask, CausalBias):
        options |= _corner(attn_mask, queries, k.shape[2], is_causal=is_causal)
    elif attn_mask is not None:
        mask = _mask(attn_mask, rank, has_heads, (*batch, heads, queries, k.shape[2]))
        options |= mask_options(mask, k.shape[2])
    out = attend_heads_first(q, k, v, **options)
    if options["out_layout"] == "bshd":
        out = out.transpose(1, 2)
    if rank > 4:
        return out.unflatten(0, batch)
    if not has_heads:
        out = out.squeeze(1)
    return out.squeeze(0) if out.ndim > rank else out


def check_no_dropout(probability: float) -> None:
    """Refuses dropout, which no kernel has."""
    if probability != 0:
        raise InputError(
            f"the dropout is {probability}, but the kernels are for inference and have none: "
            "give 0, or call model.eval()"
        )


def _check_tensor(name: str, x: Any, least_rank: int) -> None:
    if not isinstance(x, Tensor):
        raise InputError(f"{name} is a {type(x).__name__}: give a torch tensor")
    if x.is_nested or x.layout is not torch.strided:
        raise InputError(f"{name} is nested or sparse: give a dense tensor, padded if need be")
    if x.ndim < least_rank:
        raise InputError(f"{name} has the shape {list(x.shape)}: give [..., length, size]")


def _shape_error(query: Tensor, key: Tensor, value: Tensor, wanted: str) -> InputError:
    return InputError(
        f"query, key and value have the shapes {list(query.shape)}, {list(key.shape)} and "
        f"{list(value.shape)}: give {wanted}"
    )


def _with_heads(x: Tensor, rank: int, has_heads: bool) -> Tensor:
    """The tensor as [batch axes, heads, rows, columns], with at least one batch axis."""
    while x.ndim < max(rank, 3 + has_heads):
        x = x.unsqueeze(0)
    return x if has_heads else x.unsqueeze(1)


def _broadcast(
    q: Tensor, k: Tensor, v: Tensor, *, grouped: bool
) -> tuple[list[int], Tensor, Tensor, Tensor]:
    """The batch axes, and the tensors with one such axis and as many heads of K as of V."""
    counts = [x.shape[-3] for x in (q, k, v)]
    if not grouped:
        (heads,) = torch.broadcast_shapes(*((count,) for count in counts))
    elif any(count == 0 or counts[0] % count for count in counts):
        raise RuntimeError("the heads do not form groups")
    else:
        heads = counts[0]
    if counts[0] != heads:
        q = q.repeat_interleave(heads, -3)
    if counts[1] != counts[2]:
        k, v = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (k, v))
    if q.ndim == 4 and q.shape[0] == k.shape[0] == v.shape[0]:
        return [q.shape[0]], q, k, v
    batch = list(torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v))))
    q, k, v = (x.expand(*batch, -1, -1, -1).flatten(0, -4) for x in (q, k, v))
    return batch, q, k, v


def _corner(bias: CausalBias, queries: int, keys: int, *, is_causal: bool) -> dict[str, Any]:
    """The attributes for a mask of ``torch.nn.attention.bias``, which holds no values."""
    if is_causal or (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise InputError(
            f"attn_mask is a CausalBias of {bias.seq_len_q} x {bias.seq_len_kv}: give one of "
            f"{queries} x {keys}, and leave out is_causal"
        )
    is_lower = bias.variant == CausalVariant.LOWER_RIGHT
    return {"causal": True, "alignment": "bottom_right" if is_lower else "top_left"}


def _mask(given: Tensor, rank: int, has_heads: bool, scores: tuple[int, ...]) -> Tensor:
    """The mask with four axes."""
    _check_tensor("attn_mask", given, 0)
    mask = _with_heads(autocast(given), rank, has_heads)
    if given.ndim > rank or any(
        size != whole and size != 1 for size, whole in zip(mask.shape, scores, strict=True)
    ):
        raise InputError(
            f"attn_mask has the shape {list(given.shape)}: give one that broadcasts to the "
            f"scores, which are [..., {scores[-2]}, {scores[-1]}] with the query's leading axes"
        )
    if not all(always(size == 1) for size in mask.shape[:-3]) and mask.ndim > 4:
        mask = mask.expand(*scores[:-3], -1, -1, -1)
    return mask.flatten(0, -4)


torch.compiler.allow_in_graph(scaled_dot_product_attention)
