"""Tiny random models of transformers, compared with their own eager attention in FP32."""

import copy

import torch
import transformers

from trt_fmha_plugin.torch import register_with_transformers

register_with_transformers()

SIZES = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "pad_token_id": 0,
}
GROUPS = {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
DECODERS = {
    "llama": GROUPS,
    "gpt2": {},
    "mistral": GROUPS | {"sliding_window": 4},
    "gemma2": GROUPS
    | {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gpt_oss": GROUPS | EXPERTS | {"sliding_window": 4},
    "llama4_text": GROUPS | EXPERTS | {"attention_chunk_size": 4, "intermediate_size_mlp": 32},
}
ENCODERS = {
    "bert": {},
    "modernbert": {"local_attention": 4, "global_attn_every_n_layers": 2},
    "t5": {"d_kv": 16, "d_ff": 32},
}
# It applies the mask in an attention of its own.
OWN_ATTENTION = {"bloom": {}}


def models(name, device="cpu", dtype=torch.float16):
    """The model with our attention, with its own, and with its own in FP32."""
    torch.manual_seed(0)
    options = SIZES | (DECODERS | ENCODERS | OWN_ATTENTION)[name]
    config = transformers.AutoConfig.for_model(name, **options)
    kind = transformers.AutoModel if name in ENCODERS else transformers.AutoModelForCausalLM
    ours, eager = (
        kind.from_config(copy.deepcopy(config), attn_implementation=implementation)
        for implementation in ("trt_fmha", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    ours, eager = (model.to(device, dtype).eval() for model in (ours, eager))
    return ours, eager, copy.deepcopy(eager).float()


def tokens(batch, length, padding, device="cpu"):
    """Ids and their mask, in which the first row is padded on the "left" or the "right"."""
    ids = torch.randint(1, 50, (batch, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[0, {"left": slice(3), "right": slice(-3, None), None: slice(0)}[padding]] = 0
    return ids.to(device), mask.to(device)


def assert_as_exact_as_eager(ours, eager, exact):
    def error(result):
        return (result.float() - exact).abs().max()

    assert error(ours) <= 2 * error(eager) < 0.2 * exact.abs().max()


@torch.no_grad()
def check_forward(name, padding, device="cpu", dtype=torch.float16):
    ids, mask = tokens(2, 13, padding, device)
    inputs = {"input_ids": ids, "attention_mask": mask if padding else None}
    if name == "t5":
        inputs["decoder_input_ids"] = ids.flip(1)
    real = mask.bool()
    assert_as_exact_as_eager(*(model(**inputs)[0][real] for model in models(name, device, dtype)))


@torch.no_grad()
def check_steps(name, cache_kind, device="cpu"):
    """A prompt, more of it, and single tokens, which run past any window."""
    ids, mask = tokens(2, 13, "left", device)
    results = []
    for model in models(name, device):
        sizes = {"max_cache_len": 16} if cache_kind == "StaticCache" else {}
        cache, logits = getattr(transformers, cache_kind)(config=model.config, **sizes), []
        for start, end in ((0, 6), (6, 11), (11, 12), (12, 13)):
            step = model(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache)
            logits.append(step.logits)
        results.append(torch.cat(logits, 1)[mask.bool()])
    assert_as_exact_as_eager(*results)
