"""Embeds a padded batch of sentences through the plugin, and compares with the original model.

    python models/embed_sentences.py minilm

The folder comes from export_minilm.py. This needs `tokenizers`, but no network and no PyTorch.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from trt_fmha_plugin import FmhaError, rewrite, token_indices
from trt_fmha_plugin.graph.onnx_io import load_model
from trt_fmha_plugin.rewrite.emit.precision import EIGHT_BITS
from trt_fmha_plugin.runtime.backends import BACKENDS, open_runner

SENTENCES = (
    "A cat is asleep on the sofa.",
    "The kitten naps on a couch.",
    "Interest rates rose again in March, and mortgages became dearer for new buyers.",
    "Hello!",
    "After three days of rain the river broke its banks, flooded the lower fields and the old "
    "mill, and cut the only road to the village, so that bread, letters and medicine had to be "
    "brought in by boat until the water fell again at the end of the following week, when the "
    "farmers could at last walk out along the dyke and count what they had lost.",
    "How do I make a transformer run faster on a GPU?",
)
# The scales of INT8 and FP8 are measured on other sentences than those that are compared.
CALIBRATION = (
    "The train to the coast leaves at a quarter past nine.",
    "Why does bread rise when yeast is added?",
    "Thanks.",
    "The committee postponed its vote until the auditors had seen last year's accounts.",
    "Two goals in the final minutes gave the visitors an unlikely win.",
    "Install the package, restart the server and check the log for errors.",
    "She planted beans, onions and a row of sunflowers along the southern wall of the garden, "
    "watered them every evening through a long dry summer, and by September had more than the "
    "whole street could eat, so she left baskets by the gate for anyone who passed.",
    "Jupiter has at least 95 moons, four of them larger than any asteroid.",
)


def tokenize(folder: Path, sentences: Sequence[str]) -> dict[str, NDArray[np.int64]]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    batch = tokenizer.encode_batch(list(sentences))
    return {
        "input_ids": np.array([entry.ids for entry in batch]),
        "attention_mask": np.array([entry.attention_mask for entry in batch]),
        "token_type_ids": np.array([entry.type_ids for entry in batch]),
    }


def pool(states: NDArray[Any], mask: NDArray[np.int64]) -> NDArray[np.float64]:
    """The mean of each sentence's tokens, scaled to length 1."""
    sums = (states.astype(np.float64) * mask[..., None]).sum(axis=1)
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def compare(folder: Path, backend: str, precision: str | None, unpad: bool = False) -> float:
    """Prints each sentence's cosine, and returns the lowest."""
    typical = tokenize(folder, CALIBRATION) if precision in ("int8", "fp8") else None
    report = rewrite(
        folder / "model.onnx", precision=precision, calibration=typical, strict=True, unpad=unpad
    )
    print(f"{sum(block.fused for block in report.blocks)} of {len(report.blocks)} blocks fused")
    fused = open_runner(report.model, folder, backend)
    print(f"Back end: {fused.backend} ({BACKENDS[fused.backend]})")
    original = open_runner(load_model(folder / "model.onnx"), folder, "cpu")

    feed = tokenize(folder, SENTENCES)
    indices = {"token_indices": token_indices(feed["attention_mask"])} if unpad else {}
    ours, theirs = (
        pool(results["last_hidden_state"], feed["attention_mask"])
        for results in (fused.run(feed | indices), original.run(feed))
    )
    cosines = (ours * theirs).sum(axis=1)
    for cosine, length, text in zip(cosines, feed["attention_mask"].sum(1), SENTENCES, strict=True):
        print(f"{cosine:.7f}  {length:3} tokens  {text[:60]}")
    return float(cosines.min())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds model.onnx and tokenizer.json")
    parser.add_argument("--backend", choices=["auto", *BACKENDS], default="auto")
    parser.add_argument("--precision", choices=["fp16", "bf16", *EIGHT_BITS])
    parser.add_argument("--min-cosine", type=float, help="by default 0.9999, and 0.99 in 8 bits")
    parser.add_argument("--unpad", action="store_true", help="do no work on padding")
    arguments = parser.parse_args()
    try:
        lowest = compare(arguments.folder, arguments.backend, arguments.precision, arguments.unpad)
    except FmhaError as error:
        parser.exit(2, f"error: {error}\n")
    print(f"Lowest cosine to ONNX Runtime on the original: {lowest:.7f}")
    needed = arguments.min_cosine or (0.99 if arguments.precision in EIGHT_BITS else 0.9999)
    return 0 if lowest >= needed else 1


if __name__ == "__main__":
    sys.exit(main())
