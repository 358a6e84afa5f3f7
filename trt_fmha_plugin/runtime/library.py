"""Finds the compiled libraries, and registers the plugins with TensorRT."""

from __future__ import annotations

import ctypes
import importlib
import importlib.metadata
import os
import threading
from pathlib import Path
from typing import Any

from trt_fmha_plugin.errors import UnavailableError
from trt_fmha_plugin.ops import operators

PLUGIN_LIBRARY = "libtrt_fmha_plugin.so"
COMPANION_LIBRARY = "libtrt_fmha_register.so"
HOST_LIBRARY = "libtrt_fmha_host.so"

_registration_lock = threading.Lock()


def library_path() -> Path:
    """The plugin library, for ``trtexec --dynamicPlugins`` or ``load_library``."""
    return find_library(PLUGIN_LIBRARY)


def companion_path() -> Path:
    """The library that registers the plugins when it is merely loaded, as by Triton."""
    return find_library(COMPANION_LIBRARY)


def find_library(name: str) -> Path:
    """Looks in $TRT_FMHA_LIBRARY_DIR if that is set, else in the package."""
    chosen = os.environ.get("TRT_FMHA_LIBRARY_DIR")
    if chosen:
        path = Path(chosen) / name
        if not path.is_file():
            raise UnavailableError(f"{path} does not exist: correct or unset TRT_FMHA_LIBRARY_DIR")
        return path.resolve()
    path = Path(__file__).parents[1] / "lib" / name
    if path.is_file():
        return path.resolve()
    # A checkout's sources are being run, and the build went to the environment.
    for distribution in importlib.metadata.distributions(name="trt-fmha-plugin"):
        installed = Path(str(distribution.locate_file(f"trt_fmha_plugin/lib/{name}")))
        if installed.is_file():
            return installed.resolve()
    raise UnavailableError(
        f"{name} has not been built: run 'pip install .' in the checkout, or set "
        "TRT_FMHA_LIBRARY_DIR to the folder that holds it"
    )


def load_library(name: str) -> ctypes.CDLL:
    """Loads one of the libraries, with local scope."""
    path = find_library(name)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise UnavailableError(f"cannot load {path}: {error}; install the package again") from error


def register(registry: Any = None) -> None:
    """Makes the plugins known to TensorRT. It is safe to repeat.

    Call it before parsing a rewritten model or deserialising its engine. ``registry`` is an
    ``IPluginRegistry``; the default is the global one of the ``tensorrt`` package.
    """
    if registry is None:
        try:
            registry = importlib.import_module("tensorrt").get_plugin_registry()
        except (ImportError, OSError) as error:
            raise UnavailableError(
                f"TensorRT cannot be imported ({error}): run 'pip install tensorrt'"
            ) from error
    if not hasattr(registry, "all_creators"):
        raise UnavailableError(
            f"a {type(registry).__name__} cannot hold the plugins: use an IPluginRegistry of "
            "TensorRT 10 or 11"
        )
    key = (operators.ATTENTION, operators.PLUGIN_VERSION, operators.PLUGIN_NAMESPACE)
    with _registration_lock:
        # A second load would fail as a duplicate, and get_creator logs an error on a miss.
        for creator in registry.all_creators or ():
            if (creator.name, creator.plugin_version, creator.plugin_namespace) == key:
                return
        path = library_path()
        if registry.load_library(str(path)) is None:
            raise UnavailableError(f"TensorRT could not load {path}: it needs TensorRT 10 or 11")
