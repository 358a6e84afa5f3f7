"""The `bench` command."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trt_fmha_plugin.bench import report, workloads
from trt_fmha_plugin.errors import CheckError, InputError, UnavailableError
from trt_fmha_plugin.files import check_input, check_output

if TYPE_CHECKING:
    from trt_fmha_plugin.bench.tracing import Call

_PAGE_SIZE = 16


class DType(str, enum.Enum):
    """The types that a workload without one of its own can take."""

    bf16 = "bf16"
    fp16 = "fp16"
    int8 = "int8"


class Family(str, enum.Enum):
    """The kernel families."""

    gen = "gen"
    bert = "bert"
    decode = "decode"


def bench(
    group: Annotated[
        list[str] | None, typer.Option(help="Only these groups: repeat it, or use commas.")
    ] = None,
    only: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Only workloads whose name matches.")
    ] = None,
    peers: Annotated[bool, typer.Option(help="Also time the installed peers.")] = True,
    dtype: Annotated[
        DType, typer.Option(help="The type of workloads that do not name one.")
    ] = DType.bf16,
    prob_scale: Annotated[
        float, typer.Option(min=0, help="INT8: the step of the probabilities; 0 follows each row.")
    ] = 0.0,
    family: Annotated[Family | None, typer.Option(help="Force a kernel family.")] = None,
    page_size: Annotated[
        int,
        typer.Option(min=0, help="Tokens of a page in the groups decode and mla; 0: contiguous."),
    ] = _PAGE_SIZE,
    workloads_file: Annotated[
        Path | None, typer.Option("--workloads", help="A JSON list of your own shapes.")
    ] = None,
    sweep: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Time N random shapes instead.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of --sweep.")] = 0,
    kernels: Annotated[
        bool, typer.Option("--kernels", help="Also time every candidate kernel, for tuning.")
    ] = False,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Write the results to this file.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the ratios into this .svg or .png file.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option(help="Time the attention nodes of this fused ONNX file instead.")
    ] = None,
    shapes: Annotated[
        str | None, typer.Option(help="The shapes of --model's inputs, such as input_ids:8x128.")
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(help="An .npz file of --model's inputs, for real padding.")
    ] = None,
) -> None:
    """Time the plugin's kernels beside cuDNN and FlashAttention, checking every output."""
    if sum(map(bool, (sweep, workloads_file, model))) > 1:
        raise InputError("--sweep, --workloads and --model each give the shapes: use one of them")
    if (shapes or inputs) and not model:
        raise InputError("--shapes and --inputs describe a model: give --model too")
    if shapes and inputs:
        raise InputError("--inputs have shapes of their own: give --inputs or --shapes, not both")
    if model and (dtype != DType.bf16 or prob_scale or page_size != _PAGE_SIZE):
        raise InputError("a model has its own types and pages: drop --dtype and the like")
    if page_size % 8:
        raise InputError(f"--page-size is {page_size}: give a multiple of 8")
    if plot and not peers:
        raise InputError("--plot draws ratios to the peers: drop --no-peers")
    for path in filter(None, (json_file, plot)):
        check_output(path)
    calls = _trace(model, shapes, inputs) if model else {}
    if model:
        table = [call.workload for call in calls.values()]
    elif sweep:
        table = workloads.sweep(sweep, seed)
    else:
        table = workloads.load(workloads_file or workloads.BUILT_IN)
    chosen = [
        dataclasses.replace(
            workload,
            dtype=workload.dtype or dtype.value,
            page_size=workload.page_size or page_size * workload.cold,
        )
        for workload in workloads.select(table, group or (), only)
    ]
    device = _device_name()
    typer.echo(device)
    forced = family.value if family else None
    results = _measure(chosen, calls, forced, prob_scale, peers, kernels, json_file)
    typer.echo("\n".join(report.summary(results)))
    if model:
        typer.echo(report.model_total(results))
    if plot:
        report.write_chart(results, plot, device)
    if failed := [result.name for result in results if result.failure]:
        raise CheckError(f"the plugin failed on {', '.join(failed)}: see the table")


def _trace(model: Path, shapes: str | None, inputs: Path | None) -> dict[str, "Call"]:
    """The model's calls, by the names of their workloads."""
    from trt_fmha_plugin.bench.tracing import trace
    from trt_fmha_plugin.signature import format_shapes

    check_input(model)
    _device_name()  # fails before the model runs, which may take long
    calls, used = trace(model, shapes, inputs)
    typer.echo(f"Inputs: {format_shapes(used)!r}")
    return {call.workload.name: call for call in calls}


def _device_name() -> str:
    try:
        import torch
    except ImportError as error:
        raise UnavailableError("bench needs PyTorch with CUDA: pip install torch") from error
    if not torch.cuda.is_available():
        raise UnavailableError(
            f"bench needs a GPU, and PyTorch {torch.__version__} finds none: "
            "check the driver, and that this is a CUDA build of PyTorch"
        )
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"


def _measure(
    chosen: Sequence[workloads.Workload],
    calls: Mapping[str, "Call"],
    family: str | None,
    prob_scale: float,
    with_peers: bool,
    with_candidates: bool,
    json_file: Path | None,
) -> list[report.Result]:
    """Prints and saves each result as it comes, so that a fault or a timeout loses none."""
    import torch

    from trt_fmha_plugin.bench.inputs import Inputs
    from trt_fmha_plugin.bench.measure import Measurement
    from trt_fmha_plugin.runtime.library import library_path

    library_path()  # fails early if the library is not built
    results: list[report.Result] = []

    def inputs_of(workload: workloads.Workload) -> Inputs:
        if not calls:
            return Inputs(workload, prob_scale)
        from trt_fmha_plugin.bench.model_inputs import ModelInputs

        return ModelInputs(calls[workload.name])

    def publish(line: str) -> None:
        typer.echo(line)
        if json_file:
            report.write_json(results, json_file)

    table = report.Table(workload.name for workload in chosen)
    typer.echo(table.header())
    stream = torch.cuda.Stream()  # the default stream cannot be captured
    for workload in chosen:
        count = calls[workload.name].count if calls else 1
        result = report.Result(workload.name, workload.group, calls=count)
        try:
            with torch.cuda.stream(stream):
                measurement = Measurement(inputs_of(workload), family, result)
                measurement.compare(with_peers)
                results.append(result)
                publish(table.row(result))
                for candidate in measurement.time_candidates() if with_candidates else ():
                    publish(report.candidate_line(candidate))
        except torch.cuda.OutOfMemoryError as error:
            raise InputError(f"{workload.name} does not fit the GPU: make it smaller") from error
        except RuntimeError as error:  # a CUDA fault, which no later call survives
            kernel = result.candidates[-1].kernel if result.candidates else result.kernel
            cause = str(error).partition("\n")[0]
            raise CheckError(f"the GPU failed on {workload.name} ({kernel}): {cause}") from error
    return results
