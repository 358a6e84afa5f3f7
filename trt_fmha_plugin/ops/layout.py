"""Layout strings such as ``bs(hd)``, which spell the axes of a tensor (see docs/operators.md)."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from trt_fmha_plugin.errors import InputError

_GROUP = r"[bshdp]|\([bshdp]+\)"


@dataclass(frozen=True)
class Layout:
    """The letters of each tensor axis: ``bs(hd)`` has the groups ``("b", "s", "hd")``."""

    groups: tuple[str, ...]

    @classmethod
    @functools.lru_cache(maxsize=256)
    def parse(cls, text: str) -> Layout:
        """Reads a layout string, or raises InputError."""
        layout = cls(tuple(group.strip("()") for group in re.findall(_GROUP, text)))
        letters = layout.letters
        if not (
            re.fullmatch(f"(?:{_GROUP})+", text)
            and len(set(letters)) == len(letters)
            and "s" in letters
            and letters.endswith("d")
            and not any("b" in group and "s" in group for group in layout.groups)
        ):
            raise InputError(
                f"{text!r} is not a layout: use each of b, s, h, p and d at most once, with s "
                "present, d last, and b and s in separate axes, as in 'bshd' or 'bs(hd)'"
            )
        return layout

    @property
    def letters(self) -> str:
        """All letters, outermost first."""
        return "".join(self.groups)

    @property
    def concatenates(self) -> bool:
        """Whether the packed parts lie one after another in the last axis, free to differ."""
        return self.groups[-1] == "phd"

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """The tensor's shape, given the size of each letter."""
        return tuple(math.prod(sizes[letter] for letter in group) for group in self.groups)

    def __str__(self) -> str:
        return "".join(group if len(group) == 1 else f"({group})" for group in self.groups)
