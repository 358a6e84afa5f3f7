"""Exports sentence-transformers/all-MiniLM-L6-v2 and its tokenizer, for embed_sentences.py.

python models/export_minilm.py minilm --precision fp16
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from exporting import export, tokens
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="receives model.onnx and tokenizer.json")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32")
    parser.add_argument("--model", default=NAME, help="a Hugging Face name, or a local folder")
    arguments = parser.parse_args()

    model = AutoModel.from_pretrained(arguments.model, dtype=PRECISIONS[arguments.precision])
    inputs = {name: tokens() for name in ("input_ids", "attention_mask", "token_type_ids")}
    export(model, arguments.folder / "model.onnx", inputs, ["last_hidden_state"])
    tokenizer = AutoTokenizer.from_pretrained(arguments.model).backend_tokenizer
    tokenizer.save(str(arguments.folder / "tokenizer.json"), pretty=False)
    print(f"Wrote {arguments.folder}")


if __name__ == "__main__":
    main()
