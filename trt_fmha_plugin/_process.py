"""How a command meets signals and closed pipes. Only for `main`: a library changes neither."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO


@contextlib.contextmanager
def as_command() -> Iterator[None]:
    """Within it, SIGTERM and SIGHUP clean up as Ctrl-C does, and output may lose its reader."""
    with (
        _interrupted_by(signal.SIGTERM, signal.SIGHUP),
        contextlib.redirect_stdout(_outliving_its_reader(sys.stdout, sys.__stdout__)),
        contextlib.redirect_stderr(_outliving_its_reader(sys.stderr, sys.__stderr__)),
    ):
        yield


@contextlib.contextmanager
def _interrupted_by(*signals: signal.Signals) -> Iterator[None]:
    received: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        received.append(number)
        # A second signal must not cut short the clean-up after the first.
        if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
            raise KeyboardInterrupt

    # One that is ignored, as under nohup, stays so. Only the main thread may set handlers.
    is_main = threading.current_thread() is threading.main_thread()
    taken = [number for number in signals if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            sys.exit(128 + received[0])


class _Discarding(io.FileIO):
    """Drops what is written once the pipe has no reader, or the terminal has hung up."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.ECONNRESET, errno.EIO):
                raise
            return len(data)


def _outliving_its_reader(stream: TextIO | None, original: TextIO | None) -> TextIO:
    if stream is None:
        # It was closed from the start. This also keeps an output file from taking its descriptor.
        return open(os.devnull, "w", encoding="utf-8")
    if stream is not original:
        return stream
    stream.flush()
    raw = _Discarding(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(
        io.BufferedWriter(raw), stream.encoding, stream.errors, line_buffering=True
    )
