"""Each folder of plugin_src includes only those that docs/architecture.md puts below it."""

import re

from .conftest import SOURCES

GENERATED = {"operator_tables.h": "tensorrt", "wgmma_widths.inc": "kernels/ptx"}
FAMILIES = {f"kernels/{path.name}" for path in (SOURCES / "kernels").iterdir()} - {
    "kernels/common",
    "kernels/ptx",
}
ALLOWED = {
    "host": {"tensorrt", "base"},
    "tensorrt": {"dispatch", "kernels/common", "base"},
    "dispatch": {*FAMILIES, "kernels/common", "base"},
    **{family: {"kernels/common", "kernels/ptx"} for family in FAMILIES},
    "kernels/common": {"kernels/ptx"},
    "kernels/ptx": set(),
    "base": set(),
}


def includes():
    for path in sorted(SOURCES.glob("*/**/*.*")):
        for name in re.findall(r'^#include "(.+)"', path.read_text("utf-8"), re.MULTILINE):
            yield path.relative_to(SOURCES), name


def test_no_file_includes_a_higher_layer():
    wrong = [
        f"{path} includes {name}"
        for path, name in includes()
        if GENERATED.get(name, name.rpartition("/")[0])
        not in {str(path.parent), *ALLOWED[str(path.parent)]}
        or not (name in GENERATED or (SOURCES / name).is_file())
    ]
    assert not wrong


def test_the_host_knows_only_tensorrts_interfaces():
    """So that it tests the plugin as TensorRT would, and not through its insides."""
    used = {name for path, name in includes() if path.parts[0] == "host"}
    assert {name for name in used if name.startswith("tensorrt/")} == {"tensorrt/api.h"}
