"""`python -m trt_fmha_plugin.bench`, which needs none of the ONNX tooling."""

import sys

import typer

from trt_fmha_plugin._process import as_command
from trt_fmha_plugin.bench.command import bench
from trt_fmha_plugin.errors import CheckError, FmhaError

if __name__ == "__main__":
    try:
        with as_command():
            typer.run(bench)
    except FmhaError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(1 if isinstance(error, CheckError) else 2)
