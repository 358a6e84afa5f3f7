"""The `verify` command."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trt_fmha_plugin.cli.options import (
    Backend,
    BackendOption,
    Fused,
    Original,
    ShapesOption,
    show_backend,
)
from trt_fmha_plugin.cli.output import count, say, table
from trt_fmha_plugin.cli.progress import show_progress
from trt_fmha_plugin.cli.rewriting import RightPadded

if TYPE_CHECKING:
    from trt_fmha_plugin.verification import Verification

_SHOWN_POSITIONS = 8


def verify(
    original: Original,
    fused: Fused,
    inputs: Annotated[
        list[Path] | None, typer.Option(help="An .npz file of inputs; may be repeated.")
    ] = None,
    shapes: ShapesOption = None,
    right_padded: RightPadded = False,
    backend: BackendOption = Backend.auto,
    tolerance: Annotated[
        float | None,
        typer.Option(help="The relative error allowed in a row. By default, measured."),
    ] = None,
) -> None:
    """Compare a fused model's outputs with its original's, row by row."""
    from trt_fmha_plugin import verification

    with show_progress("Loading the models") as progress:
        result = verification.verify(
            original,
            fused,
            inputs=inputs or None,
            shapes=shapes,
            right_padded=right_padded,
            backend=backend.value,
            tolerance=tolerance,
            progress=progress,
        )
    show_verification(result)
    result.check()


def show_verification(result: "Verification") -> None:
    """For each set of inputs, the output that comes nearest to its tolerance."""
    show_backend(result.backend, tuple(n for n in result.notes if n not in result.untested))
    rows, hidden = [], []
    for case, group in itertools.groupby(result.comparisons, lambda entry: entry.case):
        entries = list(group)
        worst = max(entries, key=lambda entry: entry.error / max(entry.tolerance, 1e-300))
        figures = (f"{worst.error:.1e}", f"{worst.tolerance:.1e}")
        verdict = "ok" if worst.passed else "DIFFERS"
        rows.append((case, sum(entry.rows for entry in entries), worst.output, *figures, verdict))
        if affected := [entry for entry in entries if entry.hidden]:
            first, others = affected[0], len(affected) - 1
            places = " ".join(first.hidden[:_SHOWN_POSITIONS])
            places += " ..." if len(first.hidden) > _SHOWN_POSITIONS else ""
            places += f", and rows of {count(others, 'more output')}" if others else ""
            hidden.append(f"  {case}: {first.output} {places}")
    table(("Inputs", "Rows", "Worst output", "Error", "Tolerance", "Result"), rows)
    if hidden:
        say("Not compared, as the mask hides every key there or the original gives NaN:")
        for line in hidden:
            say(line)
    for gap in result.untested:
        say(f"Warning: {gap}")
    if result.passed:
        reach = ", but only as far as these inputs test it" if result.untested else ""
        say(f"The fused model matches the original{reach}.")
