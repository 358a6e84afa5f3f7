"""Private. How long work says where it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

# Called with the name of a phase, its finished steps and all its steps.
Progress = Callable[[str, int, int], None]
T = TypeVar("T")


def begin(progress: Progress | None, phase: str) -> None:
    """Announces a phase of one step."""
    if progress:
        progress(phase, 0, 1)


def steps(progress: Progress | None, phase: str, items: Sequence[T]) -> Iterator[T]:
    """The items, each announced as a step of the phase."""
    for done, item in enumerate(items):
        if progress:
            progress(phase, done, len(items))
        yield item
