"""Prints how exact the encoder of flan-t5-small, whose values overflow FP16, stays in 16 bits.

    python models/half_precision.py exports

ONNX's reference evaluator runs the expanded model, as it rounds and overflows like each type.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import transformers
from embed_sentences import CALIBRATION, SENTENCES
from fusion_table import text_to_text
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto
from onnx.reference import ReferenceEvaluator

from trt_fmha_plugin import expand, rewrite
from trt_fmha_plugin.graph.dataflow import Dataflow
from trt_fmha_plugin.runtime.conversion import convert_precision
from trt_fmha_plugin.verification.rows import row_errors

SOURCE = "google/flan-t5-small"


def tokenize(sentences: Sequence[str]) -> dict[str, NDArray[np.int64]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SOURCE)
    return dict(tokenizer(list(sentences), padding=True, return_tensors="np"))


def half_products(model: ModelProto) -> str:
    """Counts the products with a weight matrix."""
    types = Dataflow(model).weight_product_types()
    return f"{sum(kind != TensorProto.FLOAT for kind in types)} of {len(types)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="receives the export")
    folder = parser.parse_args().folder / "flan-t5-small"
    text_to_text(SOURCE, folder)
    original = onnx.load(folder / "encoder.onnx")
    fused = rewrite(original, strict=True).model
    feed = tokenize(SENTENCES)
    real = feed["attention_mask"] == 1

    def real_tokens(model: ModelProto) -> NDArray[np.float32]:
        with np.errstate(all="ignore"):
            [states] = ReferenceEvaluator(model).run(None, feed)
        tokens: NDArray[np.float32] = np.asarray(states)[real]
        return tokens

    expected = real_tokens(original)
    print("| Precision | Products in 16 bits | Error of the worst token |\n|---|---|---|")
    for precision, typical in (("fp16", None), ("fp16", tokenize(CALIBRATION)), ("bf16", None)):
        half = convert_precision(fused, None, precision, calibration=typical)
        error = row_errors(real_tokens(expand(half)), expected).max()
        name = f"{precision}, calibrated" if typical else precision
        print(f"| {name} | {half_products(half)} | {error:.1e} |")


if __name__ == "__main__":
    main()
