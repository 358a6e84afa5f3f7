"""Finds TensorRT, and turns what it and Polygraphy log into one exception."""

from __future__ import annotations

import contextlib
import importlib
import logging
from collections.abc import Iterator
from typing import Any

from polygraphy import config
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from trt_fmha_plugin.errors import InputError, UnavailableError

INSTALL = "install it with 'pip install tensorrt' (version 10 or 11)"


def uses_rtx() -> bool:
    """Whether POLYGRAPHY_USE_TENSORRT_RTX chose TensorRT-RTX, which has no plugin layers."""
    return bool(config.USE_TENSORRT_RTX)


def require_plugin_layers() -> None:
    """Raises UnavailableError under TensorRT-RTX, whose parser aborts on a plugin node."""
    if uses_rtx():
        raise UnavailableError(
            "TensorRT-RTX has no plugin layers: unset POLYGRAPHY_USE_TENSORRT_RTX to use TensorRT"
        )


def tensorrt() -> Any:
    """The TensorRT module that Polygraphy uses, or UnavailableError."""
    try:
        module = importlib.import_module("tensorrt_rtx" if uses_rtx() else "tensorrt")
    except (ImportError, OSError) as error:
        if uses_rtx():
            remedy = "install tensorrt-rtx, or unset POLYGRAPHY_USE_TENSORRT_RTX"
            raise UnavailableError(
                f"TensorRT-RTX cannot be imported ({error}): {remedy}"
            ) from error
        raise UnavailableError(f"TensorRT cannot be imported ({error}): {INSTALL}") from error
    if not uses_rtx() and int(module.__version__.split(".")[0]) < 10:
        raise UnavailableError(f"TensorRT {module.__version__} is too old: {INSTALL}")
    return module


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.errors: list[str] = []
        self.warnings: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        text = " ".join(str(record.msg).split())
        text = text.removeprefix("[E] ").removeprefix("[W] ").removeprefix("[!] ")
        (self.errors if record.levelno >= logging.ERROR else self.warnings).append(text)


@contextlib.contextmanager
def explained(action: str) -> Iterator[list[str]]:
    """Yields the list that collects warnings. A failure raises InputError with its first causes."""
    collector, logger = _Collector(), logging.getLogger("Polygraphy")
    saved = G_LOGGER.use_python_logging_system, G_LOGGER.colors, logger.handlers, logger.propagate
    G_LOGGER.use_python_logging_system, G_LOGGER.colors = True, False
    logger.handlers, logger.propagate = [collector], False
    try:
        with G_LOGGER.verbosity(G_LOGGER.WARNING):
            yield collector.warnings
    except (PolygraphyException, OSError, TypeError) as error:
        # The bindings raise TypeError where TensorRT cannot make a builder or a runtime.
        if isinstance(error, TypeError) and not collector.errors:
            raise
        causes = list(dict.fromkeys(collector.errors))[:3] or [str(error)]
        raise InputError(f"TensorRT cannot {action}: {' '.join(causes)}") from error
    finally:
        G_LOGGER.use_python_logging_system, G_LOGGER.colors = saved[:2]
        logger.handlers, logger.propagate = saved[2:]
