"""The variants of the gen family."""

from __future__ import annotations

from variant import Variant


def rows() -> list[Variant]:
    """The family's rows of the table."""
    return []
