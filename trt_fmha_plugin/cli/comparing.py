"""The `compare` command."""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trt_fmha_plugin.cli.doctor import examine
from trt_fmha_plugin.cli.options import (
    CalibrationOption,
    EnginePrecisionOption,
    Fused,
    HalfCacheOption,
    Original,
    ShapesOption,
    show_backend,
)
from trt_fmha_plugin.cli.output import progress_bar, say, table
from trt_fmha_plugin.errors import InputError, UnavailableError
from trt_fmha_plugin.files import check_output, save_json

if TYPE_CHECKING:
    from trt_fmha_plugin.verification.trial import Trial


class TimingBackend(str, enum.Enum):
    auto = "auto"
    tensorrt = "tensorrt"
    torch = "torch"


def compare(
    original: Original,
    fused: Fused,
    inputs: Annotated[
        Path | None,
        typer.Option(help="An .npz file of typical inputs. By default they are made, unpadded."),
    ] = None,
    shapes: ShapesOption = None,
    precision: EnginePrecisionOption = None,
    calibration: CalibrationOption = None,
    half_cache: HalfCacheOption = False,
    backend: Annotated[
        TimingBackend, typer.Option(help="What runs both models; auto prefers TensorRT.")
    ] = TimingBackend.auto,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Also write the figures to this file.")
    ] = None,
) -> None:
    """Time a model and its fused form on the GPU, and compare their results."""
    from trt_fmha_plugin.graph.onnx_io import LoadedModel, load_model, model_files
    from trt_fmha_plugin.verification.engines import compare_engines
    from trt_fmha_plugin.verification.trial import choose_feed

    paths = (original, fused)
    before, after = (LoadedModel(load_model(path), path.parent) for path in paths)
    if json_file:
        files = (*model_files(before.model, original), *model_files(after.model, fused))
        check_output(json_file, *files, inputs or original)
    feed = choose_feed(before.model, after.model, inputs, shapes)
    name = precision.value if precision else None
    if (calibration or half_cache) and not name:
        raise InputError("--calibration and --half-cache belong to a conversion: give --precision")
    options: dict[str, Any] = {"calibration": calibration or None, "half_cache": half_cache}
    passed_over = _why_no_engines(backend)
    with progress_bar("Checking the rewrite") as progress:
        if backend is not TimingBackend.torch and not passed_over:
            trial = compare_engines(
                *paths, inputs=feed, precision=name, progress=progress, **options
            )
        else:
            from trt_fmha_plugin.verification.stand_in import compare_in_torch

            trial = compare_in_torch(
                before, after, feed, precision=name, progress=progress, **options
            )
    if json_file:
        save_json(trial.to_json(), json_file)
    _show(trial, name, passed_over)
    trial.check()


def _why_no_engines(backend: TimingBackend) -> list[str]:
    """A note if `auto` passes TensorRT over. Raises UnavailableError if nothing can be timed."""
    from trt_fmha_plugin.runtime import gpu
    from trt_fmha_plugin.runtime.backends import torch_sees_gpu
    from trt_fmha_plugin.verification.engines import require_engines

    reasons = []
    if backend is not TimingBackend.torch:
        try:
            require_engines()
            return []
        except UnavailableError as error:
            if backend is TimingBackend.tensorrt:
                raise
            reasons.append(f"tensorrt was not used: {error}")
    if not torch_sees_gpu():
        remedy = "the torch back end needs a GPU, and a CUDA build of PyTorch (pip install torch)"
        raise UnavailableError("; ".join([*reasons, remedy]))
    gpu.require_kernels()
    return reasons


def _show(trial: "Trial", precision: str | None, passed_over: list[str]) -> None:
    """All that is needed to judge the figures elsewhere."""
    from trt_fmha_plugin.graph.signature import format_shapes

    is_engine = trial.backend == "tensorrt"
    for finding in examine():
        if finding.subject in ("Packages", "Driver", "GPU", *["TensorRT"] * is_engine):
            say(f"{finding.subject}: {finding.detail}")
    show_backend(trial.backend, [*passed_over, *trial.notes])
    if trial.peers:
        say(f"The original's attention: {', '.join(trial.peers)}")
    if len(trial.shapes) > 8:
        first = dict(list(trial.shapes.items())[:4])
        say(f"Shapes: {format_shapes(first)} and {len(trial.shapes) - len(first)} more")
    else:
        say(f"Shapes: {format_shapes(trial.shapes)}")
    say(f"Precision: {precision or 'as in the models'}")
    shares = ["Attention's share"] * (not is_engine)
    table(
        (trial.subject.title(), "Milliseconds", f"Worst row against {trial.reference}", *shares),
        (
            (
                name,
                f"{own.milliseconds:.4f}",
                f"{own.error:.1e}",
                *(f"{own.attention_share:.0%}" for _ in shares),
            )
            for name, own in (("original", trial.original), ("fused", trial.fused))
        ),
    )
    say(f"The fused {trial.subject} runs at {trial.speedup:.2f}x the original's speed.")
    if is_engine:
        say("Please send this report to the project's maintainers. It holds no path or weight.")
    else:
        say("These are PyTorch's times, not TensorRT's.")
