"""Keeps the module paths of earlier releases importable."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PREFIX = f"{__package__}."

# The modules of a package move with it.
MOVED = {
    "backends": "runtime.backends",
    "demo": "cli.demo",
    "doctor": "cli.doctor",
    "element_types": "graph.element_types",
    "external_data": "graph.external_data",
    "forms": "ops.forms",
    "graphs": "graph.protos",
    "half": "transforms.half",
    "layout": "ops.layout",
    "model_checks": "graph.model_checks",
    "node_builder": "graph.legacy",
    "node_replacement": "graph.legacy",
    "node_specs": "ops.node_specs",
    "onnx_io": "graph.onnx_io",
    "operators": "ops.operators",
    "rewrite.builder": "graph.builder",
    "rewrite.core": "rewrite.match.core",
    "rewrite.emit": "rewrite.emit.block",
    "rewrite.empty_rows": "rewrite.masks.empty_rows",
    "rewrite.expand": "transforms.expand",
    "rewrite.flags": "rewrite.masks.flags",
    "rewrite.fusion": "rewrite.emit.fusion",
    "rewrite.layouts": "rewrite.match.layouts",
    "rewrite.lower": "rewrite.normalise.lower",
    "rewrite.lower_contrib": "rewrite.normalise.contrib",
    "rewrite.lower_softmax": "rewrite.normalise.softmax",
    "rewrite.mask_inputs": "rewrite.emit.mask_inputs",
    "rewrite.masks": "rewrite.masks.conditions",
    "rewrite.match": "rewrite.match.tracing",
    "rewrite.materialize": "rewrite.emit.materialize",
    "rewrite.packing": "rewrite.emit.packing",
    "rewrite.precision": "rewrite.emit.precision",
    "rewrite.probabilities": "rewrite.match.probabilities",
    "rewrite.reading": "rewrite.match.reading",
    "rewrite.routes": "rewrite.match.routes",
    "rewrite.scope": "graph.scope",
    "rewrite.scores": "rewrite.match.scores",
    "rewrite.symbolic": "graph.symbolic",
    "signature": "graph.signature",
    "small_floats": "graph.small_floats",
    "widening": "transforms.widening",
}


def new_path(path: str) -> str | None:
    """Where the module of this full name lies now, if it has moved."""
    for old, new in MOVED.items():
        # An old name that is now a package, such as rewrite.match, is found as that package.
        if not new.startswith(f"{old}.") and f"{path}.".startswith(f"{_PREFIX}{old}."):
            return _PREFIX + new + path.removeprefix(_PREFIX + old)
    return None


def moved_attribute(package: str, name: str) -> Any:
    """A package's attribute that is a moved module, or was in the module that it replaced."""
    if path := new_path(f"{package}.{name}"):
        return importlib.import_module(path)
    home = MOVED.get(package.removeprefix(_PREFIX))
    if home and name[:2] != "__" and not importlib.util.find_spec(f"{package}.{name}"):
        return getattr(importlib.import_module(_PREFIX + home), name)
    raise AttributeError(f"module {package!r} has no attribute {name!r}")


class Finder(MetaPathFinder, Loader):
    """Imports an old path as the very module of the new one."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        moved = new_path(fullname) if fullname.startswith(_PREFIX) else None
        if moved is None or importlib.util.find_spec(moved) is None:
            return None
        return ModuleSpec(fullname, self, loader_state=moved)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)
