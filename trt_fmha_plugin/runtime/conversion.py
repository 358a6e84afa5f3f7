"""Converts a model to FP16 or BF16, after running it on any calibration inputs."""

from __future__ import annotations

import functools
from pathlib import Path

from onnx import ModelProto, TensorProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph.caches import find_caches
from trt_fmha_plugin.graph.dataflow import Dataflow
from trt_fmha_plugin.graph.signature import model_inputs
from trt_fmha_plugin.runtime.calibration import Calibration, measure_peaks, read_calibration
from trt_fmha_plugin.transforms.half import to_half

PRECISIONS = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}


def convert_precision(
    model: ModelProto,
    folder: Path | None,
    precision: str,
    *,
    calibration: Calibration | None = None,
    half_cache: bool = False,
) -> ModelProto:
    """A copy of the model that computes in "fp16" or "bf16" (see docs/build.md).

    Args:
        folder: Holds the model's external data. The copy holds the converted weights itself, so it
            may pass protobuf's 2 GB, and still reads the others from there.
        calibration: Typical inputs: an .npz file, arrays by input name, or several of either.
            Nodes whose values come near the type's limits on them stay FP32.
        half_cache: Give the past and present tensors, if there are any, 16 bits too.
    """
    if precision not in PRECISIONS:
        raise InputError(f"precision is {precision!r}: choose 'fp16' or 'bf16', or leave it out")
    measure = None
    if calibration is not None:
        feeds = read_calibration(model_inputs(model), calibration)
        measure = functools.partial(measure_peaks, folder=folder, feeds=feeds)
    return to_half(model, folder, PRECISIONS[precision], measure=measure, half_cache=half_cache)


def precision_notes(model: ModelProto, precision: str | None, half_cache: bool) -> tuple[str, ...]:
    """What is FP32 and costs time in a model that was converted, or not, with these options."""
    flow, notes = Dataflow(model), []
    products = flow.weight_product_types()
    if precision and (wide := products.count(TensorProto.FLOAT)):
        notes.append(
            f"{wide} of {len(products)} weight products stay FP32, as they are quantised, their "
            f"values may pass {precision.upper()}'s range, or their operator lacks that type"
        )
    if precision == "fp16" and TensorProto.BFLOAT16 in products:
        notes.append("the model's BF16 layers keep their type: for FP16, convert an FP32 export")
    pasts = {cache.past: flow.types[cache.past] for cache in find_caches(flow)}
    if half_cache and not pasts:
        notes.append(
            "--half-cache changed nothing, as no output is an input that attention extends: "
            "export the model with its past and present tensors"
        )
    elif wide := list(pasts.values()).count(TensorProto.FLOAT):
        options = "--half-cache" if precision else "--precision fp16 --half-cache"
        notes.append(
            f"{wide} past tensor(s) are FP32, and are cast at every step: with {options}, they and "
            "their present tensors become 16-bit inputs and outputs"
        )
    return tuple(notes)
