"""Tiny random models of diffusers, with inputs for them."""

import copy

import diffusers
import torch

from trt_fmha_plugin.torch import use_in_diffusers


def unet():
    """Its processors call PyTorch themselves, with an additive mask."""
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    return model, {
        "sample": torch.randn(2, 4, 4, 4),
        "timestep": torch.tensor([3, 7]),
        "encoder_hidden_states": 4 * torch.randn(2, 5, 16),
        "encoder_attention_mask": torch.tensor([[1, 1, 0, 0, 0], [1] * 5]),
    }


def flux():
    """Its processors go through diffusers' choice of a back end."""
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 4, 8),
    )
    return model, {
        "hidden_states": torch.randn(2, 9, 4),
        "encoder_hidden_states": torch.randn(2, 5, 16),
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.tensor([0.25, 0.5]),
        "img_ids": torch.randint(4, (9, 3)),
        "txt_ids": torch.zeros(5, 3).long(),
    }


MODELS = [unet, flux]


def cast(inputs, device, dtype):
    return {n: x.to(device, dtype if x.is_floating_point() else None) for n, x in inputs.items()}


@torch.no_grad()
def prepare(make, device="cpu"):
    """The model on our attention, its inputs, and a check of a result against its own attention."""
    torch.manual_seed(0)
    model, inputs = make()
    model, inputs = model.to(device).half().eval(), cast(inputs, device, torch.float16)
    native = model(**inputs)[0]
    exact = copy.deepcopy(model).float()(**cast(inputs, device, torch.float32))[0]
    use_in_diffusers(model)

    def check(result):
        assert (result - exact).abs().max() <= 2 * (native - exact).abs().max() < 0.02

    return model, inputs, check
