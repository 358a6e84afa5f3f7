"""The blocks that the user chose to fuse, by number or by name."""

from __future__ import annotations

import fnmatch
import numbers
from collections.abc import Iterable, Sequence

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.rewrite.report import Block

Selector = int | str


class Selection:
    """All blocks, or `only` some, without those in `skip`."""

    def __init__(self, only: Iterable[Selector], skip: Iterable[Selector]) -> None:
        self._only, self._skip = _selectors(only), _selectors(skip)

    def wants(self, index: int, name: str) -> bool:
        chosen = not self._only or any(_matches(selector, index, name) for selector in self._only)
        return chosen and not any(_matches(selector, index, name) for selector in self._skip)

    def check(self, blocks: Sequence[Block]) -> None:
        """Raises InputError for a number or a name that no block has."""
        for selector in (*self._only, *self._skip):
            if not any(_matches(selector, block.index, block.name) for block in blocks):
                raise InputError(
                    f"no block matches {selector!r}: give an index or a name from "
                    "'trt-fmha inspect'"
                )


def _selectors(given: Iterable[Selector]) -> list[Selector]:
    selectors = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    if not all(isinstance(selector, numbers.Integral | str) for selector in selectors):
        raise InputError(f"blocks are chosen by {given!r}: give numbers or names")
    return selectors  # type: ignore[return-value]


def _matches(selector: Selector, index: int, name: str) -> bool:
    text = str(selector)
    return (
        text == str(index) if text.isdecimal() else text == name or fnmatch.fnmatchcase(name, text)
    )
