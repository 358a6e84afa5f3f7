"""The table of a rewrite."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trt_fmha_plugin.cli.output import count, say, table

if TYPE_CHECKING:
    from trt_fmha_plugin.rewrite.report import Block, Report, Unpadding


def show_blocks(report: Report) -> None:
    """Every block and what became of it."""
    if report.blocks:
        headings = ("#", "Block", "Status", "Heads", "Size", "Type", "Mask")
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
    if report.standardised:
        nodes = ", ".join(f"{number} {name}" for name, number in report.standardised.items())
        say(f"Spelt in standard ONNX, for TensorRT: {nodes}.")
    if report.unpadding:
        _show_unpadding(report.unpadding)
    if (paging := report.paging) and paging.done:
        pools = count(paging.pools, "pool")
        say(f"Paged: {pools} with pages of {paging.page_size} tokens, in {paging.dtype}.")
        for role, name in (("mask", paging.mask), ("positions", paging.positions)):
            if name:
                say(f"The input {name} was taken for the {role}, and is gone.")
        if paging.fused_rope:
            say(f"RoPE is fused in {paging.fused_rope} of {count(paging.pools // 2, 'layer')}.")
    elif paging:
        say(f"Warning: {paging.refusal}")
    for hint in report.hints:
        say(f"Hint: {hint}.")


def _show_unpadding(unpadding: Unpadding) -> None:
    if not unpadding.done:
        say(f"Warning: {unpadding.refusal}")
        return
    if unpadding.share is None:
        say("The model was unpadded already.")
        return
    say(
        f"Unpadded: {unpadding.share:.0%} of the weights' products skip the tokens where "
        f"{unpadding.mask} is {unpadding.padding_value}."
    )
    if blocks := unpadding.padded_blocks:
        say(
            f"Note: the attention of {count(len(blocks), 'block')} still runs on padding, as it "
            "needs true positions or a mask of its own; --right-padded may lift that"
        )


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
    )
