"""The `build` command."""

from pathlib import Path
from typing import Annotated

import typer

from trt_fmha_plugin.cli.options import CalibrationOption, EnginePrecisionOption, HalfCacheOption
from trt_fmha_plugin.cli.output import progress_bar, say, table
from trt_fmha_plugin.errors import InputError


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
    calibration: CalibrationOption = None,
    half_cache: HalfCacheOption = False,
    timing_cache: Annotated[
        Path | None, typer.Option(help="A file that speeds up later builds.")
    ] = None,
    embed_plugin: Annotated[
        bool, typer.Option("--embed-plugin", help="Store the plugin library in the engine.")
    ] = False,
    tf32: Annotated[bool, typer.Option(help="Let FP32 products use TF32, as trtexec does.")] = True,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Check the operators and print the command; build nothing."),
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
        calibration=calibration or None,
        half_cache=half_cache,
    )
    if precision:
        say(f"Wrote {plan.source}, the model in {precision.value.upper()}")
    for note in plan.notes:
        say(f"Note: {note}")
    later_pools = list(plan.paged.pools)[1:] if plan.paged else []
    for index, profile in enumerate(plan.profiles):
        if plan.decode_profile:
            say(f"Profile {index}, for {('steps with a prefill', 'decoding')[index]}:")
        points = (profile.min, profile.opt, profile.max)
        if names := [name for name in profile.opt if name not in later_pools]:
            rows = ((name, *(list(point[name]) for point in points)) for name in names)
            table(("Input", "Min", "Opt", "Max"), rows)
    if later_pools:
        say("The other pools have as many pages.")
    if plan.profile.suggested:
        say("These shapes are suggestions: see --min-shapes, --opt-shapes and --max-shapes.")
    say(f"The same with trtexec: {plan.trtexec}")
    if dry_run and plan.refusal:
        raise InputError(plan.refusal)
    if dry_run:
        return
    with progress_bar("Parsing") as progress:
        warnings = plan.run(progress)
    for warning in warnings:
        say(f"Warning: {warning}")
    say(f"Wrote {output}")
