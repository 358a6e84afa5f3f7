"""Finds TensorRT, and turns what it and Polygraphy log into one exception."""

from __future__ import annotations

import contextlib
import importlib
import logging
import re
from collections.abc import Iterator
from typing import Any

from polygraphy import config
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from trt_fmha_plugin.errors import InputError, UnavailableError
from trt_fmha_plugin.runtime import gpu

INSTALL = "install it with 'pip install tensorrt' (version 10 or 11)"
_MOST_CAUSES = 3
# The parser's entries that print a node, and leave the cause to another.
_NODE_DUMP = re.compile("While parsing node number|--- (Begin|End) node ---|^Node name:")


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
    if not uses_rtx():
        gpu.require_driver_for_tensorrt()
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


class ParseError(PolygraphyException):
    """The ONNX parser's own list of errors. Nodes that fail for the same reason are named once."""

    def __init__(self, parser: Any, remark: str | None) -> None:
        nodes: dict[tuple[str, str], list[str]] = {}
        for error in map(parser.get_error, range(parser.num_errors)):
            # The text is a failed assertion, which may end in an explanation.
            text = " ".join(error.desc().split())
            reason = found[1] if (found := re.search('&& "(.*)"', text)) else text
            reason = "the parser does not support it" if reason == "false" else reason
            name = repr(error.node_name()) if error.node_name() else f"number {error.node()}"
            nodes.setdefault((error.node_operator(), reason.rstrip(".?")), []).append(name)
        causes = [
            f"{operator} at node {first}{f' and {len(rest)} more' if rest else ''}: {reason}"
            if operator
            else reason
            for (operator, reason), (first, *rest) in nodes.items()
        ]
        if len(causes) > _MOST_CAUSES:
            causes[_MOST_CAUSES:] = [f"and {len(causes) - _MOST_CAUSES} more"]
        super().__init__(". ".join(filter(None, ("; ".join(causes), remark))))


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
        logged = [x for x in dict.fromkeys(collector.errors) if not _NODE_DUMP.search(x)]
        if isinstance(error, ParseError) and str(error):
            # The parser says only that a plugin could not be made. The plugin has logged why.
            causes = [*[f"{x}." for x in logged if x.startswith("Fmha")][:1], str(error)]
        else:
            causes = logged[:_MOST_CAUSES] or [str(error) or "the ONNX parser refused it"]
        raise InputError(f"TensorRT cannot {action}: {' '.join(causes)}") from error
    finally:
        G_LOGGER.use_python_logging_system, G_LOGGER.colors = saved[:2]
        logger.handlers, logger.propagate = saved[2:]
