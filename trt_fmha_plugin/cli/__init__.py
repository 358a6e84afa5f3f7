"""Private. The ``trt-fmha`` command. Each subcommand imports what it needs when it runs."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from trt_fmha_plugin._process import as_command
from trt_fmha_plugin.bench.command import bench
from trt_fmha_plugin.cli import (
    building,
    comparing,
    generating,
    installation,
    rewriting,
    running,
    verifying,
)
from trt_fmha_plugin.cli.doctor import own_version
from trt_fmha_plugin.cli.output import printable, say
from trt_fmha_plugin.errors import CheckError, FmhaError

FAILED_CHECK, BAD_INPUT = 1, 2

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    rewriting.rewrite,
    rewriting.inspect,
    rewriting.expand,
    verifying.verify,
    building.build,
    running.run,
    generating.generate,
    comparing.compare,
    bench,
    installation.kernels,
    installation.library,
    installation.doctor,
    installation.demo,
):
    app.command()(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(own_version())
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Fused attention for TensorRT: rewrite an ONNX model, check it, and build its engine."""


@as_command()
def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 on success, 1 on a failed check, and 2 on bad input or a missing part."""
    try:
        app(arguments, prog_name="trt-fmha")
    except CheckError as error:
        _fail(FAILED_CHECK, f"failed: {error}")
    except (FmhaError, OSError) as error:
        _fail(BAD_INPUT, f"error: {error}")
    except MemoryError:
        _fail(
            BAD_INPUT, "error: out of memory: use smaller shapes, or end other programs on the GPU"
        )
    except ImportError as error:
        _fail(BAD_INPUT, f"error: {error}: run 'trt-fmha doctor'")
    except Exception as error:
        if os.environ.get("TRT_FMHA_LOG") == "debug":
            raise
        _fail(
            BAD_INPUT,
            f"error: unexpected {type(error).__name__}: {error}. If the input is sound, please "
            "report this with the traceback that TRT_FMHA_LOG=debug prints",
        )


def _fail(status: int, message: str) -> NoReturn:
    typer.echo(printable(message), err=True)
    sys.exit(status)
