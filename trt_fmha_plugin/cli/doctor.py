"""What is installed, what is missing, and what to do about it."""

from __future__ import annotations

import importlib.metadata
import platform
import shutil
from collections.abc import Callable
from dataclasses import dataclass

from trt_fmha_plugin.errors import FmhaError, UnavailableError
from trt_fmha_plugin.runtime import cuda, gpu, library, support


@dataclass(frozen=True)
class Finding:
    """`detail` describes the thing if it is usable, and else says what to do."""

    subject: str
    usable: bool
    detail: str
    # Whether rewriting a model depends on it.
    essential: bool


def examine() -> list[Finding]:
    """Looks at each thing that some command needs."""
    checks: list[tuple[str, bool, Callable[[], str]]] = [
        ("Python", True, lambda: f"{platform.python_version()} on {platform.platform(terse=True)}"),
        ("Packages", True, _packages),
        ("Plugin library", True, _libraries),
        ("Embedded kernels", True, _kernels),
        ("Driver", False, _driver),
        ("GPU", False, _gpus),
        ("TensorRT", False, _tensorrt),
        ("trtexec", False, _trtexec),
        (
            "PyTorch",
            False,
            lambda: _version("torch", "'bench' and the torch back end need it: pip install torch"),
        ),
    ]
    findings = []
    for subject, essential, check in checks:
        try:
            findings.append(Finding(subject, True, check(), essential))
        except FmhaError as error:
            findings.append(Finding(subject, False, str(error), essential))
    return findings


def own_version() -> str:
    """This package's name and version."""
    installed = importlib.metadata.distributions(name="trt-fmha-plugin")
    return f"trt-fmha-plugin {next((d.version for d in installed), '(not installed)')}"


def _version(package: str, remedy: str) -> str:
    # A variant, such as onnxruntime-gpu, supplies the same module.
    for name in (package, f"{package}-gpu"):
        for distribution in importlib.metadata.distributions(name=name):
            return f"{name} {distribution.version}"
    raise UnavailableError(f"{package} is not installed; {remedy}")


def _packages() -> str:
    names = ("onnx", "onnx-graphsurgeon", "onnxruntime", "polygraphy", "cuda-bindings")
    versions = (_version(name, f"pip install {name}") for name in names)
    return ", ".join((own_version(), *versions))


def _libraries() -> str:
    library.companion_path()
    for name in (library.PLUGIN_LIBRARY, library.HOST_LIBRARY):
        library.load_library(name)
    return str(library.library_path())


def _kernels() -> str:
    targets: dict[str, set[tuple[int, bool]]] = {}
    for variant in support.variants():
        targets.setdefault(variant.family, set()).add((variant.sm, variant.ptx))
    return "; ".join(
        f"{family}: SM " + ", ".join(f"{sm} (PTX)" if ptx else str(sm) for sm, ptx in sorted(found))
        for family, found in targets.items()
    )


def _driver() -> str:
    if reason := cuda.unavailable_reason():
        _, name = gpu.least_driver()
        raise UnavailableError(
            f"{reason}: install {name} or later from NVIDIA, and give a container '--gpus all'"
        )
    return f"supports CUDA {gpu.require_driver()}"


def _gpus() -> str:
    if not cuda.gpu_available():
        raise UnavailableError("none found: rewrite, inspect, expand and verify work without one")
    found = [gpu.Gpu.at(index) for index in range(cuda.call("cuDeviceGetCount"))]
    text = "; ".join(
        f"{card.name} (SM {card.sm}, kernels: {', '.join(card.families()) or 'none'}"
        + "".join(f"; {family} needs {name} or later" for family, name in card.held_back().items())
        + ")"
        for card in found
    )
    if not any(card.families() for card in found):
        raise UnavailableError(f"{text}: {gpu.NO_KERNEL_REMEDY}")
    return "; ".join((text, *gpu.speed_notes()))


def _tensorrt() -> str:
    try:
        from trt_fmha_plugin.runtime import engine_api
    except ImportError as error:
        raise UnavailableError(f"{error}: pip install polygraphy") from error
    version = engine_api.tensorrt().__version__
    engine_api.require_plugin_layers()
    library.register()
    return f"{version}, and it loads the plugin"


def _trtexec() -> str:
    if path := shutil.which("trtexec"):
        return path
    raise UnavailableError("not on the PATH; 'trt-fmha build' does without it")
