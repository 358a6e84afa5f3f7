"""The inputs that `verify` tries when it is given none."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from onnx import ModelProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph.signature import Shapes, Sizes, choose_shapes, model_inputs
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.verification.feeds import FeedMaker

# Lengths that fill no tile, within one tile and across several, and one step of generation.
_PLANS = (
    (Sizes(batch=2, length=9, past=0, stagger=4), "none"),
    (Sizes(batch=3, length=70, past=5, stagger=-33), "right"),
    (Sizes(batch=3, length=37, past=11, stagger=8), "left"),
    (Sizes(batch=2, length=1, past=67, stagger=6), "right"),
    (Sizes(batch=1, length=261, past=3, side=64, stagger=-130), "none"),
)
_PADDINGS = {"none": "no padding", "right": "right padding", "left": "left padding and holes"}


@dataclass(frozen=True)
class Case:
    """Inputs, and what the original model makes of them."""

    name: str
    feed: Arrays
    expected: Mapping[str, Any]


def make_cases(
    model: ModelProto, session: CpuSession, given: Shapes, right_padded: bool
) -> list[Case]:
    """Cases that the model can run, with the shapes in `given` and guesses for the others."""
    inputs = model_inputs(model)
    maker, has_mask = FeedMaker(inputs, model), any("mask" in e.name.lower() for e in inputs)
    is_audio = any(re.search("input_values|audio|wav|speech", e.name.lower()) for e in inputs)
    cases: dict[str, Case] = {}
    failures: dict[str, InputError] = {}
    for seed, (sizes, planned) in enumerate(_PLANS):
        padding = "right" if right_padded and planned == "left" else planned
        for attempt in _attempts(sizes, is_audio):
            shapes = choose_shapes(inputs, attempt, given)
            name = _describe(shapes) + (f", {_PADDINGS[padding]}" if has_mask else "")
            if name in cases:
                break
            if name not in failures:
                feed = maker.make(shapes, padding, seed)
                try:
                    cases[name] = Case(name, feed, session.run(feed))
                    break
                except InputError as error:
                    failures[name] = error
    if not cases:
        name, failure = next(iter(failures.items()))
        raise InputError(
            f"the original model refuses the inputs made for it ({name}): give shapes, or inputs "
            f"in an .npz file. {failure}"
        )
    return list(cases.values())


def _attempts(sizes: Sizes, is_audio: bool) -> Iterator[Sizes]:
    """Models tie axes of different names, limit their lengths and need certain image sizes."""
    yield sizes
    sizes = dataclasses.replace(sizes, stagger=0)
    yield sizes
    if is_audio:  # A speech model's first frame takes 400 samples, and each further one 320.
        yield dataclasses.replace(sizes, length=400 + 64 * sizes.length)
    yield dataclasses.replace(sizes, side=64)
    yield dataclasses.replace(sizes, side=224)
    while sizes.length + sizes.past > 8:
        sizes = dataclasses.replace(sizes, length=-(-sizes.length // 2), past=sizes.past // 2)
        yield sizes


def _describe(shapes: Shapes) -> str:
    return " ".join(dict.fromkeys("x".join(map(str, shape)) for shape in shapes.values() if shape))
