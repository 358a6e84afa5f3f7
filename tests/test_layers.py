"""Each layer imports only those below it (docs/architecture.md)."""

import ast
from pathlib import Path

import trt_fmha_plugin
from trt_fmha_plugin import _aliases

PACKAGE = Path(trt_fmha_plugin.__file__).parent
# From the top down. Those in one row may use each other.
LAYERS = (
    {"__init__", "__main__"},
    {"cli"},
    {"verification", "generation", "bench", "torch", "graphsurgeon"},
    {"rewrite"},
    {"runtime"},
    {"transforms"},
    {"graph"},
    {"ops"},
    {"_aliases", "_process", "errors", "files", "progress"},
)
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports():
    for path in sorted(PACKAGE.rglob("*.py")):
        for name in imports(path):
            if name.startswith("trt_fmha_plugin."):
                yield path.relative_to(PACKAGE), name


def test_no_module_imports_a_higher_layer():
    upward = [
        f"{path} imports {name}"
        for path, name in own_imports()
        if DEPTH[name.split(".")[1]] < DEPTH[path.parts[0].removesuffix(".py")]
    ]
    assert not upward


def test_the_package_uses_no_old_path():
    assert not [f"{path} imports {name}" for path, name in own_imports() if _aliases.new_path(name)]
