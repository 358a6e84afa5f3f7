"""Tiny models of many architectures, with random weights, and the inputs to export them with."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from exporting import Example, Forward, first_output, tokens, with_past

WIDTH = 64
# Each configuration takes the settings that it has.
_TINY: dict[str, Any] = {
    **dict.fromkeys(["hidden_size", "d_model", "embedding_size", "word_embed_proj_dim"], WIDTH),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "d_ff", "d_inner"], WIDTH),
    **dict.fromkeys(["ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim"], WIDTH),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_decoder_layers", "num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_attention_heads", "encoder_attention_heads", "num_local_experts"], 4),
    **dict.fromkeys(["decoder_attention_heads", "num_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["sliding_window", "local_attention"], 6),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1),
    **{"vocab_size": 100, "head_dim": 16, "d_kv": 16, "max_position_embeddings": 600},
    **{"image_size": 32, "patch_size": 8, "use_cache": False},
}
_BATCH = {0: "batch"}


@dataclass(frozen=True)
class Sample:
    """The arguments of `export`."""

    model: Any
    inputs: dict[str, Example]
    outputs: Sequence[str] = ("output",)
    forward: Forward = first_output


# Takes "eager" or "sdpa", and whether a decoder gets past keys and values.
Maker = Callable[[str, bool], Sample]


def _configured(kind: str, attention: str, **settings: Any) -> Any:
    defaults = transformers.AutoConfig.for_model(kind)
    names = {defaults.attribute_map.get(name, name): value for name, value in _TINY.items()}
    tiny = {name: value for name, value in names.items() if name in vars(defaults)}
    config = transformers.AutoConfig.for_model(kind, **{**tiny, **settings})
    config._attn_implementation, config._experts_implementation = attention, "batched_mm"
    return config


def _built(kind: str, attention: str, head: str = "AutoModel", **settings: Any) -> Any:
    config, holder = _configured(kind, attention, **settings), getattr(transformers, head)
    if head.startswith("Auto"):
        return holder.from_config(config, attn_implementation=attention)
    return holder(config)


def _floats(*shape: int, axes: dict[int, str] = _BATCH) -> Example:
    return torch.randn(*shape), axes


def _states(length: int, axis: str) -> Example:
    return _floats(2, length, WIDTH, axes={0: "batch", 1: axis})


def _image(channels: int = 3, side: int = 32) -> Example:
    return _floats(2, channels, side, side, axes={0: "batch", 2: "height", 3: "width"})


def _text() -> dict[str, Example]:
    return {"input_ids": tokens(), "attention_mask": tokens()}


def decoder(kind: str, **settings: Any) -> Maker:
    def make(attention: str, past: bool) -> Sample:
        model = _built(kind, attention, **settings)
        if not past:
            return Sample(model, _text())
        cache = transformers.DynamicCache()
        model(tokens(5)[0], past_key_values=cache, use_cache=True)
        inputs, outputs, forward = with_past([(x.keys.shape, x.values.shape) for x in cache.layers])
        if "position_ids" in inspect.signature(model.forward).parameters:
            inputs["position_ids"] = tokens()
        return Sample(model, inputs, outputs, forward)

    return make


def encoder(kind: str, inputs: dict[str, Example] | None = None, **settings: Any) -> Maker:
    return lambda attention, _: Sample(_built(kind, attention, **settings), inputs or _text())


def translator(kind: str, **settings: Any) -> Maker:
    return encoder(kind, {**_text(), "decoder_input_ids": tokens(7, "target")}, **settings)


def vision(kind: str, side: int = 32, **settings: Any) -> Maker:
    return encoder(kind, {"pixel_values": _floats(2, 3, side, side)}, **settings)


def speech(kind: str, **settings: Any) -> Maker:
    axes = {0: "batch", 1: "samples"}
    inputs = {"input_values": _floats(2, 80, axes=axes), "attention_mask": tokens(80, "samples")}
    front = {"conv_dim": (16, 16), "conv_stride": (2, 2), "conv_kernel": (3, 3)}
    return encoder(kind, inputs, num_conv_pos_embeddings=8, **front, **settings)


def diffusion(name: str, inputs: dict[str, Example], **settings: Any) -> Maker:
    def make(attention: str, _: bool) -> Sample:
        return Sample(getattr(importlib.import_module("diffusers"), name)(**settings), inputs)

    return make


def _packed_images(attention: str, _: bool) -> Sample:
    def forward(model: Any, patches: torch.Tensor) -> Sequence[torch.Tensor]:
        return [model(patches, torch.tensor([[1, 2, 4], [1, 4, 4]]))[0]]

    module = importlib.import_module("transformers.models.qwen2_vl.modeling_qwen2_vl")
    config = transformers.Qwen2VLVisionConfig(
        depth=2, embed_dim=WIDTH, hidden_size=WIDTH, num_heads=4, patch_size=2
    )
    config._attn_implementation = attention
    inputs = {"patches": _floats(24, 24, axes={})}
    return Sample(module.Qwen2VisionTransformerPretrainedModel(config), inputs, forward=forward)


def _transformer(attention: str, _: bool) -> Sample:
    def forward(model: Any, **x: torch.Tensor) -> Sequence[torch.Tensor]:
        causal = model.generate_square_subsequent_mask(x["target"].shape[1])
        padding = dict.fromkeys(["src_key_padding_mask", "memory_key_padding_mask"], x["mask"] == 0)
        return [model(x["source"], x["target"], tgt_mask=causal, tgt_is_causal=False, **padding)]

    inputs = {"source": _states(9, "sequence"), "target": _states(7, "target"), "mask": tokens()}
    model = torch.nn.Transformer(WIDTH, 4, 1, 1, WIDTH, batch_first=True)
    return Sample(model, inputs, forward=forward)


def _multi_head(attention: str, _: bool, **settings: Any) -> Sample:
    def forward(model: Any, **x: torch.Tensor) -> Sequence[torch.Tensor]:
        keys, weights = x["keys"], attention == "eager"
        return [model(x["queries"], keys, keys, x["mask"] == 0, need_weights=weights)[0]]

    inputs = {"queries": _states(7, "target"), "keys": _states(9, "sequence"), "mask": tokens()}
    model = torch.nn.MultiheadAttention(WIDTH, 4, batch_first=True, **settings)
    return Sample(model, inputs, forward=forward)


_MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
_SWIN: dict[str, Any] = {"embed_dim": 32, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
_SWIN["patch_size"] = 2
_RELATIVE: dict[str, Any] = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
_STEP = {"timestep": (torch.ones(2), _BATCH)}
_PROMPT = {"encoder_hidden_states": _states(7, "sequence")}
_POOLED = {**_STEP, **_PROMPT, "pooled_projections": _floats(2, 16)}
_BLOCKS = {"block_out_channels": (32, 32), "layers_per_block": 1, "norm_num_groups": 8}
_JOINT = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2, "in_channels": 4}
_JOINT |= {"joint_attention_dim": WIDTH, "pooled_projection_dim": 16}

_DECODERS = {
    "Llama": decoder("llama"),
    "Mistral": decoder("mistral"),
    "Mixtral": decoder("mixtral"),
    "Qwen2": decoder("qwen2", use_sliding_window=True, max_window_layers=1),
    "Qwen3": decoder("qwen3"),
    "Gemma2": decoder("gemma2", query_pre_attn_scalar=16, attn_logit_softcapping=5.0),
    "Gemma3": decoder("gemma3_text", query_pre_attn_scalar=16, **_MIXED),
    "Gemma4": decoder("gemma4_text", vocab_size_per_layer_input=100, **_MIXED),
    "Phi": decoder("phi"),
    "Phi-3": decoder("phi3"),
    "Falcon": decoder("falcon"),
    "Falcon-40B": decoder("falcon", new_decoder_architecture=True, num_kv_heads=2),
    "Falcon-RW": decoder("falcon", alibi=True, multi_query=False, parallel_attn=False),
    "Bloom": decoder("bloom"),
    "MPT": decoder("mpt"),
    "OPT": decoder("opt"),
    "GPT-2": decoder("gpt2", scale_attn_by_inverse_layer_idx=True, reorder_and_upcast_attn=True),
    "GPT-NeoX": decoder("gpt_neox"),
    "GPT-J": decoder("gptj", rotary_dim=8),
    "CodeGen": decoder("codegen", rotary_dim=8),
    "GPT-Neo": decoder("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=6),
    "GPT-BigCode": decoder("gpt_bigcode"),
    "StarCoder2": decoder("starcoder2"),
    "XGLM": decoder("xglm"),
    "gpt-oss": decoder("gpt_oss"),
    "DeepSeek-V3": decoder(
        "deepseek_v3", num_key_value_heads=4, q_lora_rank=32, kv_lora_rank=16, head_dim=8,
        qk_rope_head_dim=8, qk_nope_head_dim=16, v_head_dim=16,
    ),
    "Cohere2": decoder("cohere2", **_MIXED),
    "OLMo2": decoder("olmo2"),
}  # fmt: skip
_OTHERS: dict[str, Maker] = {
    "ModernBERT": encoder("modernbert", cls_token_id=1, sep_token_id=1),
    "DeBERTa": encoder("deberta", **_RELATIVE),
    "DeBERTa-v2": encoder("deberta-v2", position_buckets=8, **_RELATIVE),
    "MPNet": encoder("mpnet"),
    "ALBERT": encoder("albert"),
    "ELECTRA": encoder("electra"),
    "XLM": encoder("xlm"),
    "XLNet": encoder("xlnet", d_head=16),
    "RoFormer": encoder("roformer"),
    "ESM": encoder("esm", position_embedding_type="rotary"),
    "MobileBERT": encoder("mobilebert", intra_bottleneck_size=32, embedding_size=32),
    "SqueezeBERT": encoder("squeezebert"),
    "ConvBERT": encoder("convbert"),
    "Longformer": encoder("longformer", attention_window=4),
    "LayoutLMv3": encoder("layoutlmv3", coordinate_size=8, shape_size=16, visual_embed=False),
    "CLIP-text": encoder("clip_text_model", head="CLIPTextModel"),
    "BART": translator("bart"),
    "Marian": translator("marian", decoder_vocab_size=100),
    "M2M100": translator("m2m_100"),
    "T5": translator("t5"),
    "UMT5": translator("umt5"),
    "LongT5": translator("longt5", local_radius=3),
    "CLIP": vision("clip_vision_model"),
    "SigLIP": vision("siglip_vision_model"),
    "DINOv2": encoder("dinov2", {"pixel_values": _image()}),
    "BEiT": vision("beit", use_relative_position_bias=True),
    "Swin": vision("swin", **_SWIN),
    "SwinV2": vision("swinv2", **_SWIN),
    "SegFormer": encoder("segformer", {"pixel_values": _image(side=64)}, depths=[1] * 4,
                         num_attention_heads=[1, 2, 5, 8]),
    "SAM": vision("sam_vision_model", mlp_dim=WIDTH, window_size=3, global_attn_indexes=[1]),
    "DETR": encoder(
        "detr", {"pixel_values": _image()}, num_queries=5,
        backbone_config={"model_type": "resnet", "hidden_sizes": [8, 8], "depths": [1, 1]},
    ),
    "MobileViT": vision("mobilevit", 128, image_size=128, patch_size=2, hidden_sizes=[32, 32, 32]),
    "LeViT": vision("levit", 224, image_size=224, patch_size=16, depths=[1] * 3,
                    num_attention_heads=[4, 8, 12]),
    "CvT": vision("cvt", 64, depth=[1, 2, 3]),
    "Qwen2-VL": _packed_images,
    "wav2vec2": speech("wav2vec2"),
    "WavLM": speech("wavlm"),
    "Conformer": speech("wav2vec2-conformer", position_embeddings_type="relative"),
    "Conformer-rotary": speech("wav2vec2-conformer", position_embeddings_type="rotary"),
    "nn.Transformer": _transformer,
    "nn.MultiheadAttention": _multi_head,
    "nn.MultiheadAttention-bias-kv": functools.partial(_multi_head, add_bias_kv=True),
    "UNet": diffusion(
        "UNet2DConditionModel", {"sample": _image(4, 8), **_STEP, **_PROMPT}, **_BLOCKS,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), attention_head_dim=2,
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), cross_attention_dim=WIDTH,
    ),
    "VAE": diffusion("AutoencoderKL", {"sample": _image(3, 8)}, block_out_channels=(32,)),
    "SD3": diffusion(
        "SD3Transformer2DModel", {"hidden_states": _floats(2, 4, 8, 8), **_POOLED}, **_JOINT,
        caption_projection_dim=32,
    ),
    "Flux": diffusion(
        "FluxTransformer2DModel",
        {
            "hidden_states": _floats(2, 6, 4, axes={0: "batch", 1: "patches"}), **_POOLED,
            "img_ids": _floats(6, 3, axes={0: "patches"}),
            "txt_ids": _floats(7, 3, axes={0: "sequence"}),
        },
        num_single_layers=1, axes_dims_rope=(4, 6, 6), **_JOINT,
    ),
}  # fmt: skip
ARCHITECTURES = {**_DECODERS, **_OTHERS}


def sample(name: str, attention: str, past: bool) -> Sample:
    """Its weights are large enough that attention is far from uniform, so a wrong mask shows."""
    torch.manual_seed(0)
    made = ARCHITECTURES[name](attention, past)
    with torch.no_grad():
        for weight in made.model.parameters():
            if weight.squeeze().ndim > 1:
                weight.normal_(0, weight[0].numel() ** -0.5)
            else:
                weight += torch.randn_like(weight) / 4
    return made
