"""Commands that get a signal, or lose the reader of their output."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import trt_fmha_plugin
from trt_fmha_plugin.cli.demo import demo_model
from trt_fmha_plugin.graph.onnx_io import load_model, save_model

ROOT = Path(trt_fmha_plugin.__file__).parents[1]

# Sends itself a signal while the model is being written.
SIGNALLED = """
import os, signal
from trt_fmha_plugin import cli, expand, files
from trt_fmha_plugin.graph import onnx_io
serialize = onnx_io.serialize
onnx_io._MAX_INLINE_BYTES = 0
onnx_io.serialize = lambda model: os.kill(os.getpid(), {number}) or serialize(model)
"""
AS_ON_NFS = "files._open_nameless = lambda folder: None\n"


@pytest.fixture
def model(tmp_path):
    save_model(demo_model(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def run(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, **options)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_the_old_output_and_nothing_else(model, tmp_path, number):
    output = tmp_path / "out.onnx"
    output.write_bytes(b"old")
    program = f"{SIGNALLED.format(number=int(number))}{AS_ON_NFS}cli.main()"
    result = run("-c", program, "expand", model, "-o", output, capture_output=True)
    assert (result.returncode, result.stdout) == (128 + number, b"")
    assert b"Traceback" not in result.stderr
    assert (sorted(tmp_path.iterdir()), output.read_bytes()) == ([model, output], b"old")


def test_the_library_sets_no_handler_and_still_leaves_nothing(model, tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no nameless files")
    call = f"expand({str(model)!r}, {str(tmp_path / 'out.onnx')!r})"
    result = run("-c", SIGNALLED.format(number=int(signal.SIGTERM)) + call)
    assert (result.returncode, list(tmp_path.iterdir())) == (-signal.SIGTERM, [model])


def test_a_hangup_under_nohup_is_ignored(model, tmp_path):
    program = f"{SIGNALLED.format(number=int(signal.SIGHUP))}{AS_ON_NFS}"
    program += "signal.signal(signal.SIGHUP, signal.SIG_IGN); cli.main()"
    run("-c", program, "expand", model, "-o", tmp_path / "out.onnx", check=True)
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "out.onnx", "out.onnx.data"]


def test_a_command_in_a_program_gives_the_signals_back(cli):
    before = signal.getsignal(signal.SIGTERM)
    assert cli("--version").status == 0
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize("closed_from_the_start", [False, True])
def test_files_are_written_though_nobody_reads_the_output(model, tmp_path, closed_from_the_start):
    reader, writer = os.pipe()
    os.close(reader)
    output, report = tmp_path / "out.onnx", tmp_path / "report.json"
    result = run(
        *("-m", "trt_fmha_plugin", "rewrite", model, "-o", output, "--report", report),
        stdout=writer,
        stderr=subprocess.PIPE,
        preexec_fn=(lambda: os.close(1)) if closed_from_the_start else None,
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")
    assert load_model(output) == trt_fmha_plugin.rewrite(model).model
    assert report.stat().st_size > 0
