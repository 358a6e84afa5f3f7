"""The `bench` command."""

import dataclasses
import enum
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from trt_fmha_plugin.bench import report, workloads
from trt_fmha_plugin.errors import CheckError, InputError, UnavailableError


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
    ] = 16,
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
) -> None:
    """Time the plugin's kernels beside cuDNN and FlashAttention, checking every output."""
    if sweep and workloads_file:
        raise InputError("--sweep and --workloads both give the shapes: use one of them")
    if page_size % 8:
        raise InputError(f"--page-size is {page_size}: give a multiple of 8")
    if plot and not peers:
        raise InputError("--plot draws ratios to the peers: drop --no-peers")
    for path in (json_file, plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise InputError(f"cannot write {path}: name a file in a folder that exists")
    if sweep:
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
    results = _measure(chosen, forced, prob_scale, peers, kernels, json_file)
    typer.echo("\n".join(report.summary(results)))
    if plot:
        report.write_chart(results, plot, device)
    if failed := [result.name for result in results if result.failure]:
        raise CheckError(f"the plugin failed on {', '.join(failed)}: see the table")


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

    def publish(line: str) -> None:
        typer.echo(line)
        if json_file:
            report.write_json(results, json_file)

    table = report.Table(workload.name for workload in chosen)
    typer.echo(table.header())
    stream = torch.cuda.Stream()  # the default stream cannot be captured
    for workload in chosen:
        result = report.Result(workload.name, workload.group)
        try:
            with torch.cuda.stream(stream):
                measurement = Measurement(Inputs(workload, prob_scale), family, result)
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
