"""The tables of a rewrite, a verification and a comparison of engines."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from trt_fmha_plugin.cli.output import count, say, table
from trt_fmha_plugin.doctor import examine

if TYPE_CHECKING:
    from trt_fmha_plugin.rewrite.report import Block, Report
    from trt_fmha_plugin.verification import Verification
    from trt_fmha_plugin.verification.engines import Trial

_SHOWN_POSITIONS = 8


def show_blocks(report: Report) -> None:
    """Every block and what became of it."""
    if report.blocks:
        headings = ("#", "Block", "Status", "Heads", "Size", "Type", "Mask", "Kernels")
        table(headings, map(_block_row, report.blocks))
    remarks: dict[str, list[str]] = {}
    for block in report.blocks:
        for note in block.notes:
            remarks.setdefault(note, []).append(str(block.index))
        if block.reason:
            place = f" at node {block.blocking_node}" if block.blocking_node else ""
            say(f"Block {block.index} is not fused{place}: {block.reason}")
    for note, indices in remarks.items():
        say(f"Note on block {', '.join(indices)}: {note}")
    for warning in report.warnings:
        say(f"Warning: {warning}")
    total = sum(block.status != "other" for block in report.blocks)
    fused = sum(block.fused for block in report.blocks)
    say(f"{fused} of {count(total, 'attention block')} fused." if total else "No attention found.")


def _block_row(block: Block) -> tuple[object, ...]:
    def pair(first: int | None, second: int | None) -> object:
        return first if second in (None, first) else f"{first}/{second}"

    return (
        block.index,
        block.name,
        block.status,
        pair(block.num_heads, block.num_kv_heads),
        pair(block.head_size, block.v_head_size),
        f"{block.dtype}, {block.form}" if block.form not in (None, "FP8") else block.dtype,
        block.mask,
        block.family,
    )


def show_backend(backend: str, notes: tuple[str, ...]) -> None:
    from trt_fmha_plugin.backends import BACKENDS

    say(f"Back end: {backend} ({BACKENDS[backend]})")
    for note in notes:
        say(f"Note: {note}")


def show_verification(result: Verification) -> None:
    """For each set of inputs, the output that comes nearest to its tolerance."""
    show_backend(result.backend, result.notes)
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
    if result.passed:
        say("The fused model matches the original.")


def show_trial(trial: Trial, precision: str | None) -> None:
    """All that is needed to judge the figures elsewhere."""
    from trt_fmha_plugin.signature import format_shapes

    for finding in examine():
        if finding.subject in ("Packages", "Driver", "GPU", "TensorRT"):
            say(f"{finding.subject}: {finding.detail}")
    say(f"Shapes: {format_shapes(trial.shapes)}")
    say(f"Precision: {precision or 'as in the models'}")
    table(
        ("Engine", "Milliseconds", "Worst row against ONNX Runtime"),
        (
            (name, f"{engine.milliseconds:.4f}", f"{max(engine.errors.values()):.1e}")
            for name, engine in (("original", trial.original), ("fused", trial.fused))
        ),
    )
    ratio = trial.original.milliseconds / trial.fused.milliseconds
    say(f"The fused engine runs at {ratio:.2f}x the original's speed.")
    say("Please send this report to the project's maintainers. It holds no path or weight.")
