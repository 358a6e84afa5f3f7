"""Reads the kernels' own constants, such as the bits of Tile::options, so that none is repeated."""

from __future__ import annotations

import re
from pathlib import Path

SOURCES = Path(__file__).resolve().parent.parent / "plugin_src"


def constant(family: str, name: str) -> int:
    """The number that a family's config.h gives this name. Raises ValueError without one."""
    path = SOURCES / "kernels" / family / "config.h"
    found = re.findall(rf"^[\w ]*\b{name} = (\d+)[,;]", path.read_text("utf-8"), re.MULTILINE)
    if len(found) != 1:
        raise ValueError(f"{path} must have one line that sets {name} to a decimal number")
    return int(found[0])
