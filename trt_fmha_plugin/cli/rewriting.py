"""The commands that read a model and write another: rewrite, inspect and expand."""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trt_fmha_plugin.cli.output import say
from trt_fmha_plugin.cli.progress import show_progress
from trt_fmha_plugin.cli.reports import show_blocks
from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import atomic_write, check_output

if TYPE_CHECKING:
    from onnx import ModelProto


class Precision(str, enum.Enum):
    fp16 = "fp16"
    bf16 = "bf16"
    int8 = "int8"
    fp8 = "fp8"
    block8 = "block8"


class Cache(str, enum.Enum):
    paged = "paged"
    in_place = "in-place"
    growing = "growing"


class CacheType(str, enum.Enum):
    fp8 = "fp8"


Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")]
PrecisionOption = Annotated[
    Precision | None,
    typer.Option(
        help="The type of Q, K and V. By default the model's own, and FP16 for FP32. "
        "block8 is 8 bits without calibration; it and fp8 are for Hopper GPUs."
    ),
]
Calibration = Annotated[
    list[Path] | None,
    typer.Option(
        help="An .npz file of typical inputs, to measure INT8 or FP8 scales on; may be repeated."
    ),
]
Strict = Annotated[
    bool,
    typer.Option(
        "--strict",
        help="Exit with 1, writing no model, if a block stays unfused or does not get the "
        "--precision, if none is found, or if --unpad or --cache is refused.",
    ),
]
ReportFile = Annotated[Path | None, typer.Option("--report", help="Also write the table as JSON.")]
Only = Annotated[
    list[str] | None,
    typer.Option(metavar="BLOCK", help="Fuse only these, by number or name; repeat or use commas."),
]
Skip = Annotated[list[str] | None, typer.Option(metavar="BLOCK", help="Leave these unfused.")]
PackQkv = Annotated[bool, typer.Option(help="Join the three projections into one MatMul.")]

RightPadded = Annotated[
    bool, typer.Option("--right-padded", help="Promise that masks hide only trailing keys.")
]
Unpad = Annotated[
    bool,
    typer.Option("--unpad", help="Do no work on padding. The model gains the input token_indices."),
]
UnpadInGraph = Annotated[
    bool,
    typer.Option(
        "--unpad-in-graph",
        help="The same without that input, at the price of a shape that depends on data.",
    ),
]

CacheOption = Annotated[
    Cache | None,
    typer.Option(
        help="paged gives a decoder a paged cache and a packed batch, for trt-fmha generate. "
        "The others say whether GroupQueryAttention's past and present share a buffer."
    ),
]
CacheTypeOption = Annotated[
    CacheType | None,
    typer.Option(help="Store the pages in 8 bits, with scales from Q/DQ nodes or --calibration."),
]
PageSize = Annotated[int, typer.Option(help="The tokens of a page, a multiple of 8.")]


def rewrite(
    model: Model,
    output: Output,
    precision: PrecisionOption = None,
    calibration: Calibration = None,
    strict: Strict = False,
    report: ReportFile = None,
    only: Only = None,
    skip: Skip = None,
    pack_qkv: PackQkv = True,
    right_padded: RightPadded = False,
    unpad: Unpad = False,
    unpad_in_graph: UnpadInGraph = False,
    cache: CacheOption = None,
    page_size: PageSize = 64,
    cache_type: CacheTypeOption = None,
) -> None:
    """Replace a model's attention by plugin nodes, and list each block."""
    _rewrite(
        model,
        output,
        precision,
        calibration,
        strict,
        report,
        only,
        skip,
        pack_qkv=pack_qkv,
        right_padded=right_padded,
        unpad=unpad,
        unpad_in_graph=unpad_in_graph,
        cache=cache and cache.value,
        page_size=page_size,
        cache_type=cache_type and cache_type.value,
    )


def inspect(
    model: Model,
    precision: PrecisionOption = None,
    calibration: Calibration = None,
    strict: Strict = False,
    report: ReportFile = None,
    only: Only = None,
    skip: Skip = None,
    pack_qkv: PackQkv = True,
    right_padded: RightPadded = False,
    unpad: Unpad = False,
    unpad_in_graph: UnpadInGraph = False,
    cache: CacheOption = None,
    page_size: PageSize = 64,
    cache_type: CacheTypeOption = None,
) -> None:
    """List what rewrite would do with each block, and write no model."""
    _rewrite(
        model,
        None,
        precision,
        calibration,
        strict,
        report,
        only,
        skip,
        pack_qkv=pack_qkv,
        right_padded=right_padded,
        unpad=unpad,
        unpad_in_graph=unpad_in_graph,
        cache=cache and cache.value,
        page_size=page_size,
        cache_type=cache_type and cache_type.value,
    )


def expand(model: Model, output: Output) -> None:
    """Turn plugin nodes back into standard ONNX, for ONNX Runtime."""
    import trt_fmha_plugin

    check_output(output)
    _save(trt_fmha_plugin.expand(model), output, model.parent)


def _rewrite(
    model: Path,
    output: Path | None,
    precision: Precision | None,
    calibration: list[Path] | None,
    strict: bool,
    report_file: Path | None,
    only: list[str] | None,
    skip: list[str] | None,
    **flags: Any,
) -> None:
    from trt_fmha_plugin.graph.onnx_io import LoadedModel, load_model, model_files
    from trt_fmha_plugin.rewrite import check_strict
    from trt_fmha_plugin.rewrite import rewrite as rewrite_model

    loaded = load_model(model)
    sources = [*model_files(loaded, model), *(calibration or ())]
    if output:
        check_output(output, *sources[1:])
    if report_file:
        check_output(report_file, *sources)
        if output and report_file.resolve() == output.resolve():
            raise InputError(f"{output} is both the model and the report: choose two names")
    with show_progress("Preparing the model") as progress:
        report = rewrite_model(
            LoadedModel(loaded, model.parent),
            precision=precision.value if precision else None,
            calibration=calibration or None,
            only=_blocks(only),
            skip=_blocks(skip),
            progress=progress,
            **flags,
        )
    show_blocks(report)
    if report_file:
        with atomic_write(report_file) as file:
            file.write(f"{report.to_json()}\n".encode())
    if strict:
        check_strict(report)
    if output:
        _save(report.model, output, model.parent)


def _save(model: "ModelProto", output: Path, source_dir: Path) -> None:
    from trt_fmha_plugin.graph.external_data import data_path
    from trt_fmha_plugin.graph.onnx_io import save_model

    data, usual = save_model(model, output, source_dir=source_dir), data_path(output)
    say(f"Wrote {output}")
    if data not in (None, usual):
        say(
            f"Its weights are in {data}. Earlier data files, such as {usual.name}, are kept for "
            "any model that still uses them: delete them if none does."
        )


def _blocks(given: list[str] | None) -> list[str]:
    return [word for entry in given or () for word in entry.split(",")]
