"""The `run` command."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from trt_fmha_plugin.cli.options import (
    Backend,
    BackendOption,
    ShapesOption,
    show_backend,
)
from trt_fmha_plugin.cli.output import say, table
from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import check_output, save_arrays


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
    from trt_fmha_plugin.graph.inputs import traced_inputs
    from trt_fmha_plugin.graph.onnx_io import load_model, model_files
    from trt_fmha_plugin.graph.signature import (
        Sizes,
        choose_shapes,
        parse_shapes,
        read_feed,
    )
    from trt_fmha_plugin.runtime.backends import Runner, open_runner
    from trt_fmha_plugin.runtime.engine_run import Engine, is_engine
    from trt_fmha_plugin.runtime.paged import model_interface
    from trt_fmha_plugin.verification.feeds import FeedMaker
    from trt_fmha_plugin.verification.paged.sequences import make_feed

    if inputs and shapes:
        raise InputError("--inputs have shapes of their own: give --inputs or --shapes, not both")
    graph = None if is_engine(model) else load_model(model)
    if output:
        check_output(output, *(model_files(graph, model) if graph else [model]), inputs or model)
    if graph is None:
        if backend not in (Backend.auto, Backend.tensorrt):
            raise InputError(f"only TensorRT runs an engine: drop --backend {backend.value}")
        engine = Engine(model)
        signature, usual, paged = engine.inputs, engine.optimal_shapes(), engine.paged
    else:
        signature, usual, paged = traced_inputs(graph), {}, model_interface(graph)
    if inputs:
        feed = read_feed(signature, inputs)
    elif paged and shapes:
        raise InputError("shapes do not say what a paged model's step holds: give --inputs instead")
    elif paged:
        feed = make_feed(paged, graph)
    else:
        given = usual | (parse_shapes(shapes, signature) if shapes else {})
        chosen = choose_shapes(signature, Sizes(batch=2, length=16, past=4), given)
        feed = FeedMaker(signature, graph).make(chosen)
    if graph is None:
        runner = Runner("tensorrt", engine.run, ())
    else:
        runner = open_runner(graph, model.parent, backend.value, engines=False)

    results = runner.run(feed)
    show_backend(runner.backend, runner.notes)
    table(
        ("Output", "Type", "Shape", "Min", "Mean", "Max"),
        ((name, x.dtype, list(x.shape), *_summary(x)) for name, x in results.items()),
    )
    if output:
        save_arrays(results, output)
        say(f"Wrote {output}")


def _summary(array: NDArray[Any]) -> list[str]:
    if array.size == 0 or array.dtype.kind not in "biufV":
        return []
    with np.errstate(all="ignore"):
        values = array.astype(np.float64)
        return [f"{figure:.4g}" for figure in (values.min(), values.mean(), values.max())]
