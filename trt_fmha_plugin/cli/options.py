"""The arguments and options that several commands share."""

import enum
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from trt_fmha_plugin.cli.output import say


class Backend(str, enum.Enum):
    auto = "auto"
    tensorrt = "tensorrt"
    torch = "torch"
    host = "host"
    cpu = "cpu"


class EnginePrecision(str, enum.Enum):
    fp16 = "fp16"
    bf16 = "bf16"


Original = Annotated[Path, typer.Argument(metavar="ORIGINAL", help="The ONNX file as exported.")]
Fused = Annotated[Path, typer.Argument(metavar="FUSED", help="The result of rewrite.")]
EnginePrecisionOption = Annotated[
    EnginePrecision | None,
    typer.Option(help="Convert an FP32 model first. By default its own types are kept."),
]
CalibrationOption = Annotated[
    list[Path] | None,
    typer.Option(
        help="An .npz file of typical inputs; may be repeated. With --precision, nodes whose "
        "values near the type's limits on them stay FP32."
    ),
]
HalfCacheOption = Annotated[
    bool,
    typer.Option(
        "--half-cache",
        help="With --precision, make the past and present tensors 16-bit inputs and outputs.",
    ),
]
BackendOption = Annotated[
    Backend, typer.Option(help="What runs the fused model; auto takes the best that is present.")
]
ShapesOption = Annotated[
    str | None, typer.Option(help="Shapes for the inputs that are made, such as input_ids:2x512.")
]


def show_backend(backend: str, notes: Sequence[str]) -> None:
    from trt_fmha_plugin.runtime.backends import BACKENDS

    say(f"Back end: {backend} ({BACKENDS[backend]})")
    for note in notes:
        say(f"Note: {note}")
