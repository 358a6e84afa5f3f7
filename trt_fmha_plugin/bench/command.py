"""The `bench` command."""

import enum
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trt_fmha_plugin.bench import report, workloads
from trt_fmha_plugin.errors import CheckError, InputError, UnavailableError
from trt_fmha_plugin.files import check_input, check_output, save_json
from trt_fmha_plugin.ops.forms import FORMS, form_named

if TYPE_CHECKING:
    from trt_fmha_plugin.bench.inputs import Inputs
    from trt_fmha_plugin.bench.tracing import Call

_PAGE_SIZE = 16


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
        list[str] | None,
        typer.Option(
            metavar="TYPE",
            help="The type of workloads that do not name one; by default bf16. Several, repeated "
            f"or with commas, are compared with the first. Use {', '.join(FORMS)}.",
        ),
    ] = None,
    accuracy: Annotated[
        bool,
        typer.Option("--accuracy", help="Print the errors against the stored and 16-bit inputs."),
    ] = False,
    outliers: Annotated[
        bool, typer.Option("--outliers", help="Give Q and K a few channels far from zero.")
    ] = False,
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
    models: Annotated[
        bool, typer.Option("--models", help="Time built-in whole models instead, as compare does.")
    ] = False,
) -> None:
    """Time the plugin's kernels beside cuDNN, FlashAttention and cuBLAS, checking every output."""
    dtypes = list(dict.fromkeys(name for text in dtype or ["bf16"] for name in text.split(",")))
    for name in dtypes:
        form_named(name)
    if sum(map(bool, (sweep, workloads_file, model))) > 1:
        raise InputError("--sweep, --workloads and --model each give the shapes: use one of them")
    if models:
        for_kernels = (sweep, workloads_file, model, shapes, inputs, dtype, accuracy, outliers)
        if any(
            (*for_kernels, prob_scale, family, kernels, plot, not peers, page_size != _PAGE_SIZE)
        ):
            raise InputError(
                "--models takes only --group, --only and --json: drop the other options"
            )
        _bench_models(group or (), only, json_file)
        return
    if (shapes or inputs) and not model:
        raise InputError("--shapes and --inputs describe a model: give --model too")
    if shapes and inputs:
        raise InputError("--inputs have shapes of their own: give --inputs or --shapes, not both")
    if model and (
        dtypes != ["bf16"] or prob_scale or page_size != _PAGE_SIZE or accuracy or outliers
    ):
        raise InputError("a model has its own types and pages: drop --dtype and the like")
    if page_size % 8:
        raise InputError(f"--page-size is {page_size}: give a multiple of 8")
    if plot and not peers:
        raise InputError("--plot draws ratios to the peers: drop --no-peers")
    for path in filter(None, (json_file, plot)):
        check_output(path)
    calls = _trace(model, shapes, inputs) if model else {}
    table: Sequence[workloads.Row]
    if model:
        table = [call.workload for call in calls.values()]
    elif sweep:
        table = workloads.sweep(sweep, seed, typed=not dtype)
    else:
        table = workloads.load(workloads_file or workloads.BUILT_IN)
    chosen = [
        workloads.in_types(workload, dtypes, page_size)
        for workload in workloads.select(table, group or (), only)
    ]
    device = _device_name()
    typer.echo(device)

    def inputs_of(workload: workloads.Workload) -> "Inputs":
        if calls:
            from trt_fmha_plugin.bench.model_inputs import ModelInputs

            return ModelInputs(calls[workload.name])
        from trt_fmha_plugin.bench.inputs import Inputs
        from trt_fmha_plugin.bench.packed_inputs import PackedInputs

        return PackedInputs(workload) if workload.packed else Inputs(workload, prob_scale, outliers)

    results = _measure(
        chosen,
        inputs_of,
        {name: call.count for name, call in calls.items()},
        family=family.value if family else None,
        with_peers=peers,
        with_candidates=kernels,
        with_errors=accuracy,
        json_file=json_file,
    )
    typer.echo("\n".join(report.summary(results)))
    if model:
        typer.echo(report.model_total(results))
    if plot:
        report.write_chart(results, plot, device)
    if failed := [result.name for result in results if result.failure]:
        raise CheckError(f"the plugin failed on {', '.join(failed)}: see the table")


def _bench_models(groups: Sequence[str], only: str | None, json_file: Path | None) -> None:
    """Each result is printed and saved as it comes."""
    from trt_fmha_plugin.bench import models

    chosen = workloads.select(models.MODELS, groups, only)
    if json_file:
        check_output(json_file)
    typer.echo(_device_name())
    typer.echo("Whole models in PyTorch, which stands in for TensorRT; microseconds")
    line = "{:32} {:>9} {:>9} {:>7} {:>12} {:>8}  {}".format
    typer.echo(line("Model", "Original", "Fused", "Ratio", "Attention", "Error", "Peer"))
    results = []
    for workload in chosen:
        with tempfile.TemporaryDirectory(prefix="trt-fmha-") as scratch:
            trial = models.measure(workload, Path(scratch))
        results.append({"name": workload.name} | trial.to_json())
        sides = (trial.original, trial.fused)
        times = (f"{1000 * own.milliseconds:.0f}" for own in sides)
        shares = " to ".join(f"{own.attention_share:.0%}" for own in sides)
        figures = (f"{trial.speedup:.2f}", shares, f"{trial.fused.error:.1e}")
        typer.echo(line(workload.name, *times, *figures, ", ".join(trial.peers)))
        if json_file:
            save_json(results, json_file)
    if failed := [result["name"] for result in results if not result["passed"]]:
        raise CheckError(f"the fused model is wrong for {', '.join(failed)}: see its error")


def _trace(model: Path, shapes: str | None, inputs: Path | None) -> dict[str, "Call"]:
    """The model's calls, by the names of their workloads."""
    from trt_fmha_plugin.bench.tracing import trace
    from trt_fmha_plugin.graph.signature import format_shapes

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
    chosen: Sequence[Sequence[workloads.Row]],
    inputs_of: Callable[[workloads.Workload], "Inputs"],
    counts: Mapping[str, int],
    *,
    family: str | None,
    with_peers: bool,
    with_candidates: bool,
    with_errors: bool,
    json_file: Path | None,
) -> list[report.Result]:
    """Times each workload, with all of its types in the same rounds.

    Each result is printed and saved as it comes, so that a fault or a timeout loses none.
    """
    import torch

    from trt_fmha_plugin.bench.gemm import GemmInputs, GemmMeasurement
    from trt_fmha_plugin.bench.inputs import UnsupportedError
    from trt_fmha_plugin.bench.measure import AttentionMeasurement, Measurement, time_together
    from trt_fmha_plugin.runtime.library import library_path

    library_path()  # fails early if the library is not built
    results: list[report.Result] = []

    def blank(w: workloads.Row, typed: bool) -> report.Result:
        suffix = f":{w.dtype}" if typed and isinstance(w, workloads.Workload) else ""
        return report.Result(w.name + suffix, w.group + suffix, calls=counts.get(w.name, 1))

    def publish(line: str) -> None:
        typer.echo(line)
        if json_file:
            report.write_json(results, json_file)

    def measure(rows: Sequence[tuple[workloads.Row, report.Result]]) -> None:
        measurements: list[Measurement | None] = []
        for workload, result in rows:
            try:
                measurement = (
                    GemmMeasurement(GemmInputs(workload), result)
                    if isinstance(workload, workloads.GemmWorkload)
                    else AttentionMeasurement(inputs_of(workload), family, result)
                )
                measurement.record(with_peers)
                measurements.append(measurement)
            except UnsupportedError as error:
                result.unsupported = str(error)
                measurements.append(None)
        time_together(list(filter(None, measurements)))
        first = rows[0][1]
        for (_, result), own in zip(rows, measurements, strict=True):
            if result is not first and first.us and result.us:
                result.speedup = first.us / result.us
            results.append(result)
            publish(table.row(result))
            for candidate in own.time_candidates() if own and with_candidates else ():
                publish(report.candidate_line(candidate))

    planned = [[(w, blank(w, len(types) > 1)) for w in types] for types in chosen]
    names = (result.name for rows in planned for _, result in rows)
    is_gemm = [types[0].group == workloads.GEMM for types in chosen]
    decodes = any(types[0].group in workloads.COLD_GROUPS for types in chosen)
    peers = [
        *report.PEER_NAMES * (not all(is_gemm)),
        *report.DECODE_PEER_NAMES * decodes,
        *[report.GEMM_PEER] * any(is_gemm),
    ]
    table = report.Table(names, any(len(types) > 1 for types in chosen), with_errors, peers)
    typer.echo(table.header())
    stream = torch.cuda.Stream()  # the default stream cannot be captured
    for rows in planned:
        name = rows[0][0].name
        try:
            with torch.cuda.stream(stream):
                measure(rows)
        except torch.cuda.OutOfMemoryError as error:
            raise InputError(f"{name} does not fit the GPU: make it smaller") from error
        except RuntimeError as error:  # a CUDA fault, which no later call survives
            started = [result.kernel for _, result in rows if result.kernel]
            started += [candidate.kernel for _, result in rows for candidate in result.candidates]
            kernel, cause = (started or ["no kernel"])[-1], str(error).partition("\n")[0]
            raise CheckError(f"the GPU failed on {name} ({kernel}): {cause}") from error
    return results
