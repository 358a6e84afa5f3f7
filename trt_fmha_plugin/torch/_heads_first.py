"""Attention on [batch, heads, length, size] views, which is how PyTorch's models hold them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.node_specs import attention_spec
from trt_fmha_plugin.runtime import support
from trt_fmha_plugin.runtime.attention import attend
from trt_fmha_plugin.torch._eager import type_of
from trt_fmha_plugin.torch._nodes import attention
from trt_fmha_plugin.torch._ops import needs_dispatcher

_HALVES = (torch.float16, torch.bfloat16)


def always(condition: Any) -> bool:
    """Whether it holds at all sizes. Under ``torch.jit.trace`` it is a tensor, which cannot say."""
    return not isinstance(condition, Tensor) and bool(statically_known_true(condition))


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as PyTorch's own attention would take it under ``torch.autocast``."""
    device = "cuda" if tensor.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and tensor.dtype in (torch.float32, *_HALVES):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def is_tokens_first(tensor: Tensor) -> bool:
    """Whether the heads of a token lie together, as a projection leaves them."""
    return always(tensor.stride(1) < tensor.stride(2))


def mask_options(mask: Tensor, keys: int) -> dict[str, Tensor]:
    """The cheapest input for a mask of four axes, which is boolean or additive."""
    if mask.is_floating_point():
        return {"bias": mask}
    if mask.dtype is not torch.bool:
        raise InputError(
            f"the mask is {type_of(mask)}: give booleans, where True lets a key be seen, or "
            "floating-point values to add to the scores"
        )
    if not always(mask.shape[3] == keys):
        mask = mask.expand(-1, -1, -1, keys)
    if always(mask.shape[1] == 1) and always(mask.shape[2] == 1):
        return {"key_mask": mask.flatten(1).int()}
    return {"mask": mask}


def attend_heads_first(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """``options`` are inputs and attributes of FmhaAttention. The result has ``out_layout``."""
    q, k, v = autocast(q), autocast(k), autocast(v)
    if q.dtype not in _HALVES or not q.dtype == k.dtype == v.dtype:
        raise InputError(
            f"the query, key and value are {type_of(q)}, {type_of(k)} and {type_of(v)}, but the "
            "kernels take all float16 or all bfloat16: cast them or the model, or use "
            "torch.autocast"
        )
    parts = {"q": q, "k": k, "v": v}
    if not needs_dispatcher([q, k, v, *(x for x in options.values() if isinstance(x, Tensor))]):
        # Unlike a node's inputs, these may be any views, such as the slices of one projection.
        return attend({name: x.transpose(1, 2) for name, x in parts.items()} | options)
    for name, x in parts.items():
        if is_tokens_first(x):
            x, options[f"{name}_layout"] = x.transpose(1, 2), "bshd"
        options[name] = x
    # Nothing else would ask the plugin during an export.
    if reason := support.refusal(attention_spec(options, "bhsd", type_of)[0], type_of(q)):
        raise InputError(reason)
    return attention(layout="bhsd", **options)


torch.compiler.allow_in_graph(attend_heads_first)
