"""Printing. Names come from files, so nothing here is read as markup or as a terminal's codes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

# In a pipe or a file each row keeps to one line, for grep.
_UNWRAPPED = 10_000


def printable(text: str, keep: str = "") -> str:
    """The text with escapes for what the terminal cannot or should not get, except for `keep`."""
    escaped = "".join(
        c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text
    )
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "") -> None:
    typer.echo(printable(text))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """None is printed as an empty cell."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(Text("" if cell is None else printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED)
    with console.capture() as capture:
        console.print(grid)
    typer.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


@contextlib.contextmanager
def progress_bar(first_phase: str) -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function of a phase, its finished steps and all its steps. Only for a terminal."""
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task(first_phase, total=None)
        yield lambda phase, done, total: bar.update(
            task, description=printable(phase), completed=done, total=total
        )


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
