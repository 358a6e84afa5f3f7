"""Exports six full-size models with their real weights, and prints how much of each is fused.

    python models/fusion_table.py exports [NAME ...]

Exports that are already in the folder are kept. The exit status is 1 if a block stays unfused.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import torch
import transformers
from exporting import Example, export, tokens, with_past

from trt_fmha_plugin import rewrite


def text_encoder(source: str, folder: Path) -> None:
    inputs = {name: tokens() for name in ("input_ids", "attention_mask", "token_type_ids")}
    model = transformers.AutoModel.from_pretrained(source)
    export(model, folder / "model.onnx", inputs, ["last_hidden_state"])


def image_classifier(source: str, folder: Path) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained(source)
    side = model.config.image_size
    inputs = {"pixel_values": (torch.zeros(2, 3, side, side), {0: "batch"})}
    export(model, folder / "model.onnx", inputs, ["logits"])


def language_model(source: str, folder: Path) -> None:
    """One graph for the prompt and for generation, with past keys and values."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config, past = model.config, 5
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    shape = (2, heads, past, config.hidden_size // config.num_attention_heads)
    inputs, outputs, forward = with_past([(shape, shape)] * config.num_hidden_layers)
    inputs["position_ids"] = tokens()
    export(model, folder / "model.onnx", inputs, outputs, forward)


def text_to_text(source: str, folder: Path) -> None:
    # PyTorch cannot export T5 with its default, scaled_dot_product_attention.
    model = transformers.AutoModel.from_pretrained(
        source, use_cache=False, attn_implementation="eager"
    )
    inputs = {"input_ids": tokens(), "attention_mask": tokens()}
    export(model.get_encoder(), folder / "encoder.onnx", inputs, ["last_hidden_state"])
    inputs = {
        "input_ids": tokens(),
        "encoder_hidden_states": (
            torch.zeros(2, 7, model.config.d_model),
            {0: "batch", 1: "source"},
        ),
        "encoder_attention_mask": tokens(7, "source"),
    }
    export(model.get_decoder(), folder / "decoder.onnx", inputs, ["last_hidden_state"])


def speech_to_text(source: str, folder: Path) -> None:
    model = transformers.AutoModel.from_pretrained(source, use_cache=False)
    config, batch = model.config, {0: "batch"}
    frames = config.max_source_positions
    inputs: dict[str, Example] = {
        "input_features": (torch.zeros(2, config.num_mel_bins, 2 * frames), batch)
    }
    export(model.get_encoder(), folder / "encoder.onnx", inputs, ["last_hidden_state"])
    inputs = {
        "input_ids": tokens(),
        "encoder_hidden_states": (torch.zeros(2, frames, config.d_model), batch),
    }
    export(model.get_decoder(), folder / "decoder.onnx", inputs, ["last_hidden_state"])


MODELS = {
    "bert-base-uncased": ("google-bert", text_encoder),
    "gpt2": ("openai-community", language_model),
    "t5-small": ("google-t5", text_to_text),
    "whisper-tiny": ("openai", speech_to_text),
    "vit-base-patch16-224": ("google", image_classifier),
    "SmolLM2-135M-Instruct": ("HuggingFaceTB", language_model),
}


def exported(name: str, root: Path) -> list[Path]:
    """The model's ONNX files, exported if need be. An interrupted export is never reused."""
    folder, (owner, exporter) = root / name, MODELS[name]
    if not folder.exists():
        partial = root / f"{name}.partial"
        exporter(f"{owner}/{name}", partial)
        partial.rename(folder)
    return sorted(folder.glob("*.onnx"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="receives a folder for each model")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MODELS):
        parser.error(f"unknown model {min(unknown)}: choose from {', '.join(MODELS)}")

    paths = [p for name in arguments.names or MODELS for p in exported(name, arguments.folder)]
    print("| Model | File | Blocks fused | Masks |\n|---|---|---|---|")
    complete = True
    for path in paths:
        blocks = [block for block in rewrite(path).blocks if block.status != "other"]
        fused = [block for block in blocks if block.fused]
        masks = "; ".join(dict.fromkeys(str(block.mask) for block in fused))
        print(f"| {path.parent.name} | {path.name} | {len(fused)} of {len(blocks)} | {masks} |")
        complete &= 0 < len(fused) == len(blocks)
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
