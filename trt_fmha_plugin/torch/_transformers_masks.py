"""The masks that transformers builds for ``attn_implementation="trt_fmha"``.

Some models slice their mask, add to it, or apply it in an attention of their own. So each mask is
the additive one of ``attn_implementation="eager"`` to all who read it. One that reaches our
attention untouched also carries the attributes and the key mask that replace it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from trt_fmha_plugin.torch._heads_first import always
from trt_fmha_plugin.torch._ops import is_traced

Options = dict[str, Any]


class _LazyMask(Tensor):
    """Has a shape, but takes no memory until something reads or writes its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    built: Tensor | None  # torch.compile would ignore a functools.cache, and lose what was written.

    @staticmethod
    def __new__(cls: Any, build: Callable[[], Tensor], shape: tuple[int, ...], **kind: Any) -> Any:
        mask = Tensor._make_wrapper_subclass(cls, shape, **kind)
        mask.build, mask.built = build, None
        return mask

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return function(*args, **kwargs)

    def dense(self) -> Tensor:
        """The values. From now on they may change, so the options no longer stand for them."""
        self.trt_fmha_options = None
        if self.built is None:
            self.built = self.build().contiguous()
        return self.built


def create_mask(**arguments: Any) -> Tensor | None:
    """Takes the arguments of transformers' mask functions."""
    build = functools.partial(masking_utils.eager_mask, **arguments)
    # Neither of these counts the writes to a tensor, so a changed mask would go unnoticed.
    if torch.compiler.is_dynamo_compiling() or (
        is_traced(()) and torch.is_inference_mode_enabled()
    ):
        return build()
    if (options := _pattern(**arguments)) is None:
        return build()
    keys, first = arguments["kv_length"], arguments.get("kv_offset", 0)
    if (padding := arguments.get("attention_mask")) is not None:
        if not always(padding.shape[-1] == first + keys):
            padding = masking_utils.prepare_padding_mask(padding, keys, first)
        options["key_mask"] = padding[:, first : first + keys].int()
    elif not options:
        return None
    build = functools.partial(build, allow_is_bidirectional_skip=False)
    if is_traced(()):
        # The graph drops these values if nothing reads them.
        mask = build()
        mask.trt_fmha_version = mask._version
    else:
        shape = (arguments["batch_size"], 1, arguments["q_length"], keys)
        dtype, device = arguments.get("dtype", torch.float32), arguments.get("device", "cpu")
        mask = _LazyMask(build, shape, dtype=dtype, device=device)
    mask.trt_fmha_options = options
    return mask


def options_of(mask: Tensor) -> Options | None:
    """What replaces the mask, if it is one of ours and nothing has changed it."""
    options: Options | None = getattr(mask, "trt_fmha_options", None)
    if options is None or isinstance(mask, _LazyMask) or mask.trt_fmha_version == mask._version:
        return options
    return None


def values_of(mask: Tensor) -> Tensor:
    """The mask as a tensor that has an address."""
    return mask.dense() if isinstance(mask, _LazyMask) else mask


def _pattern(
    *,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **_: Any,
) -> Options | None:
    """The attributes that hide the keys that the function hides, if there are any."""
    # A model forbids skipping when it needs the values, as for a compiled step on a static cache.
    if not (allow_is_causal_skip or allow_is_bidirectional_skip):
        return None
    if mask_function is masking_utils.bidirectional_mask_function:
        return {} if allow_is_bidirectional_skip else None
    if always(q_offset + q_length == kv_offset + kv_length):
        corner = {"alignment": "bottom_right"}
    elif always(q_offset == kv_offset):
        corner = {"alignment": "top_left"}
    else:
        return None
    if mask_function is masking_utils.causal_mask_function:
        return {"causal": True, **corner}
    if local_size is None or local_size < 1:
        return None
    if _same(mask_function, masking_utils.sliding_window_causal_mask_function(local_size)):
        return {"causal": True, "window_left": local_size - 1, **corner}
    if _same(mask_function, masking_utils.sliding_window_bidirectional_mask_function(local_size)):
        return {"window_left": local_size, "window_right": local_size, **corner}
    return None


def _same(a: Any, b: Any) -> bool:
    """Whether two functions have the same code, and close over the same functions and integers."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        return a.__code__ is b.__code__ and _same(_closed_over(a), _closed_over(b))
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, int) and isinstance(b, int) and a == b


def _closed_over(function: FunctionType) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())
