"""Sends the attention of a diffusers model to the plugin's kernels.

The list of diffusers' attention back ends is closed, and many of its processors bypass it. Nearly
all of them end in PyTorch's ``scaled_dot_product_attention``, so that is the call to replace.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from diffusers.hooks import HookRegistry, ModelHook
from torch.overrides import TorchFunctionMode

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.torch._sdpa import scaled_dot_product_attention


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            return scaled_dot_product_attention(*args, **(kwargs or {}))
        if function is torch.Tensor.unflatten:  # torch.compile cannot follow this method here.
            function = torch.unflatten
        return function(*args, **(kwargs or {}))


class _Hook(ModelHook):
    def new_forward(self, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with _Redirect():
            return self.fn_ref.original_forward(*args, **kwargs)

    def __deepcopy__(self, _: Any) -> NoReturn:
        raise InputError(
            "a copy of a model with a hook of diffusers would use the original's weights: copy "
            "the model before use_in_diffusers(), or after undoing it with enabled=False"
        )


def set_hooks(model: Any, name: str, enabled: bool) -> None:
    """Adds or removes the hook of each module that has an attention processor."""
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"the model is a {type(model).__name__}: give a torch module, such as a pipeline's "
            "unet or transformer"
        )
    modules = [module for module in model.modules() if hasattr(module, "processor")]
    if not modules:
        raise InputError(
            f"{type(model).__name__} has no attention processor of diffusers: give a pipeline's "
            "unet or transformer, or use register_with_transformers() for a text encoder"
        )
    for module in modules:
        hooks = HookRegistry.check_if_exists_or_initialize(module)
        hooks.remove_hook(name, recurse=False)
        if enabled:
            hooks.register_hook(_Hook(), name)
