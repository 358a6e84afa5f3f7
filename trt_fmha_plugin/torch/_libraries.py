"""The calls that connect model libraries. Each imports its library only when it is made."""

from __future__ import annotations

import torch

from trt_fmha_plugin.errors import UnavailableError

_NAME = "trt_fmha"


def register_with_transformers() -> None:
    """Lets models of transformers 5 take ``attn_implementation="trt_fmha"``.

    Such a model computes what it does with "eager", in FP16 or BF16 and for inference, and
    ``torch.onnx.export`` writes its attention as plugin nodes.
    """
    import transformers

    # Earlier models pass other things as the mask, such as factors for the heads.
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise UnavailableError(
            f'transformers is {transformers.__version__}, but "{_NAME}" needs 5 or later: run '
            "'pip install -U transformers'"
        )
    from transformers import AttentionInterface, AttentionMaskInterface

    from trt_fmha_plugin.torch._transformers import attention_forward
    from trt_fmha_plugin.torch._transformers_masks import create_mask

    AttentionInterface.register(_NAME, attention_forward)
    AttentionMaskInterface.register(_NAME, create_mask)


def use_in_diffusers(model: torch.nn.Module, enabled: bool = True) -> None:
    """Makes a model of diffusers, such as a pipeline's ``unet`` or ``transformer``, use the plugin.

    Wherever its attention processors call PyTorch's ``scaled_dot_product_attention``, as they do by
    default, they get this package's, in ``torch.onnx.export`` too. ``enabled=False`` undoes it.
    """
    from trt_fmha_plugin.torch._diffusers import set_hooks

    set_hooks(model, _NAME, enabled)
