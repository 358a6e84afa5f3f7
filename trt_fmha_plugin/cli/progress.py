"""Progress on standard error, for commands that are usually quick but can take minutes."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

import typer

from trt_fmha_plugin.cli.output import printable, progress_bar
from trt_fmha_plugin.progress import Progress

# Seconds before the first line in a log, and between lines.
FIRST_LINE, NEXT_LINE = 3.0, 10.0


def show_progress(first_phase: str) -> contextlib.AbstractContextManager[Progress]:
    """A bar on a terminal. A file or a pipe gets a line now and then, and none for quick work."""
    return progress_bar(first_phase) if sys.stderr.isatty() else _lines(first_phase)


@contextlib.contextmanager
def _lines(first_phase: str) -> Iterator[Progress]:
    text, start, finished = first_phase, time.monotonic(), threading.Event()

    def update(phase: str, done: int, total: int) -> None:
        nonlocal text
        text = f"{phase}, {done + 1} of {total}" if total > 1 else phase

    def write() -> None:
        pause = FIRST_LINE
        with contextlib.suppress(OSError):  # The work goes on if the reader has left.
            while not finished.wait(pause):
                typer.echo(f"[{time.monotonic() - start:.0f} s] {printable(text)}", err=True)
                pause = NEXT_LINE

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    try:
        yield update
    finally:
        finished.set()
        writer.join()
