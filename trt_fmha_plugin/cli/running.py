"""The commands that run a model: verify, build, run and compare."""

import enum
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from trt_fmha_plugin.cli.output import progress_bar, say, table
from trt_fmha_plugin.cli.reports import show_backend, show_trial, show_verification
from trt_fmha_plugin.cli.rewriting import RightPadded
from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import check_output, save_arrays


class Backend(str, enum.Enum):
    auto = "auto"
    tensorrt = "tensorrt"
    host = "host"
    cpu = "cpu"


class EnginePrecision(str, enum.Enum):
    fp16 = "fp16"


Original = Annotated[Path, typer.Argument(metavar="ORIGINAL", help="The ONNX file as exported.")]
Fused = Annotated[Path, typer.Argument(metavar="FUSED", help="The result of rewrite.")]
EnginePrecisionOption = Annotated[
    EnginePrecision | None,
    typer.Option(help="Convert an FP32 model first. By default its own types are kept."),
]
BackendOption = Annotated[
    Backend, typer.Option(help="What runs the fused model; auto takes the best that is present.")
]
ShapesOption = Annotated[
    str | None, typer.Option(help="Shapes for the inputs that are made, such as input_ids:2x512.")
]


def verify(
    original: Original,
    fused: Fused,
    inputs: Annotated[
        list[Path] | None, typer.Option(help="An .npz file of inputs; may be repeated.")
    ] = None,
    shapes: ShapesOption = None,
    right_padded: RightPadded = False,
    backend: BackendOption = Backend.auto,
    tolerance: Annotated[
        float | None,
        typer.Option(help="The relative error allowed in a row. By default, measured."),
    ] = None,
) -> None:
    """Compare a fused model's outputs with its original's, row by row."""
    from trt_fmha_plugin import verification

    result = verification.verify(
        original,
        fused,
        inputs=inputs or None,
        shapes=shapes,
        right_padded=right_padded,
        backend=backend.value,
        tolerance=tolerance,
    )
    show_verification(result)
    result.check()


def build(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The engine to write.")],
    min_shapes: Annotated[
        str | None, typer.Option("--min-shapes", "--minShapes", help="The smallest inputs.")
    ] = None,
    opt_shapes: Annotated[
        str | None,
        typer.Option(
            "--opt-shapes",
            "--optShapes",
            "--shapes",
            help="The usual inputs: name:8x128,other:8x128.",
        ),
    ] = None,
    max_shapes: Annotated[
        str | None, typer.Option("--max-shapes", "--maxShapes", help="The largest inputs.")
    ] = None,
    precision: EnginePrecisionOption = None,
    timing_cache: Annotated[
        Path | None, typer.Option(help="A file that speeds up later builds.")
    ] = None,
    embed_plugin: Annotated[
        bool, typer.Option("--embed-plugin", help="Store the plugin library in the engine.")
    ] = False,
    tf32: Annotated[bool, typer.Option(help="Let FP32 products use TF32, as trtexec does.")] = True,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the profile and the command; build nothing.")
    ] = False,
) -> None:
    """Build a TensorRT engine, and print the equal trtexec command."""
    from trt_fmha_plugin.runtime.engine import plan_build

    plan = plan_build(
        model,
        output,
        min_shapes=min_shapes,
        opt_shapes=opt_shapes,
        max_shapes=max_shapes,
        timing_cache=timing_cache,
        embed_plugin=embed_plugin,
        tf32=tf32,
        precision=precision.value if precision else None,
    )
    if precision:
        say(f"Wrote {plan.source}, the model in FP16")
    profile = plan.profile
    if profile.opt:
        points = (profile.min, profile.opt, profile.max)
        rows = ((name, *(list(point[name]) for point in points)) for name in profile.opt)
        table(("Input", "Min", "Opt", "Max"), rows)
    if profile.suggested:
        say("These shapes are suggestions: see --min-shapes, --opt-shapes and --max-shapes.")
    say(f"The same with trtexec: {plan.trtexec}")
    if dry_run:
        return
    with progress_bar("Parsing") as progress:
        warnings = plan.run(progress)
    for warning in warnings:
        say(f"Warning: {warning}")
    say(f"Wrote {output}")


def run(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An engine, or an ONNX file.")],
    inputs: Annotated[
        Path | None, typer.Option(help="An .npz file of inputs. By default they are made.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="An .npz file for the outputs.")
    ] = None,
    shapes: ShapesOption = None,
    backend: BackendOption = Backend.auto,
) -> None:
    """Run an engine or a fused ONNX file, and summarise the outputs."""
    from trt_fmha_plugin.backends import Runner, open_runner
    from trt_fmha_plugin.onnx_io import load_model, model_files
    from trt_fmha_plugin.runtime.engine_run import Engine, is_engine
    from trt_fmha_plugin.signature import (
        Sizes,
        choose_shapes,
        model_inputs,
        parse_shapes,
        read_feed,
    )
    from trt_fmha_plugin.verification.feeds import FeedMaker

    if inputs and shapes:
        raise InputError("--inputs have shapes of their own: give --inputs or --shapes, not both")
    graph = None if is_engine(model) else load_model(model)
    if output:
        check_output(output, *(model_files(graph, model) if graph else [model]), inputs or model)
    if graph is None:
        if backend not in (Backend.auto, Backend.tensorrt):
            raise InputError(f"only TensorRT runs an engine: drop --backend {backend.value}")
        engine = Engine(model)
        signature, usual = engine.inputs, engine.optimal_shapes()
    else:
        signature, usual = model_inputs(graph), {}
    if inputs:
        feed = read_feed(signature, inputs)
    else:
        given = usual | (parse_shapes(shapes, signature) if shapes else {})
        chosen = choose_shapes(signature, Sizes(batch=2, length=16, past=4), given)
        feed = FeedMaker(signature, graph).make(chosen)
    if graph is None:
        runner = Runner("tensorrt", engine.run, ())
    else:
        runner = open_runner(graph, model.parent, backend.value, engines=False)

    show_backend(runner.backend, runner.notes)
    results = runner.run(feed)
    table(
        ("Output", "Type", "Shape", "Min", "Mean", "Max"),
        ((name, x.dtype, list(x.shape), *_summary(x)) for name, x in results.items()),
    )
    if output:
        save_arrays(results, output)
        say(f"Wrote {output}")


def compare(
    original: Original,
    fused: Fused,
    shapes: ShapesOption = None,
    precision: EnginePrecisionOption = None,
) -> None:
    """Build both models' engines, and compare their results and latency."""
    from trt_fmha_plugin.verification.engines import compare_engines

    name = precision.value if precision else None
    with progress_bar("Checking the rewrite") as progress:
        trial = compare_engines(original, fused, shapes=shapes, precision=name, progress=progress)
    show_trial(trial, name)
    trial.check()


def _summary(array: NDArray[Any]) -> list[str]:
    if array.size == 0 or array.dtype.kind not in "biufV":
        return []
    with np.errstate(all="ignore"):
        values = array.astype(np.float64)
        return [f"{figure:.4g}" for figure in (values.min(), values.mean(), values.max())]
