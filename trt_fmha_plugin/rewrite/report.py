"""What the rewriter did with each attention block, and why."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from onnx import ModelProto

from trt_fmha_plugin.errors import CheckError

# The precision of a block, by its form or else by its type.
_PRECISIONS: dict[str | None, str] = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "int8": "int8",
    "FP8": "fp8",
    "block scales": "block8",
}


@dataclass(frozen=True, kw_only=True)
class Block:
    """One Softmax or attention operator of the source model."""

    index: int
    name: str
    # "fused"; "unfused" for attention that had to stay; "skipped" by `only` or `skip`; "other"
    # for a Softmax that weights no values, such as a classifier's.
    status: str

    num_heads: int | None = None
    num_kv_heads: int | None = None
    head_size: int | None = None
    v_head_size: int | None = None
    # The type of Q, and "FP8", "FP8 cache", "FP4 cache" or "block scales" for a quantised form.
    dtype: str | None = None
    form: str | None = None
    mask: str | None = None
    # The kernel families among which the dispatcher chooses, by the shapes of each run.
    family: str | None = None
    notes: tuple[str, ...] = ()

    blocking_node: str | None = None
    reason: str | None = None

    @property
    def fused(self) -> bool:
        """Whether the block is an FmhaAttention node in the result."""
        return self.status == "fused"

    def misses(self, precision: str | None) -> bool:
        """Whether the block is fused in another precision than this one, if one is given."""
        return self.fused and precision not in (None, _PRECISIONS.get(self.form or self.dtype))


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What became of a pass over the whole model that was asked for."""

    participle: ClassVar[str]
    done: bool = False
    blocking_node: str | None = None
    reason: str | None = None

    @property
    def refusal(self) -> str:
        """Why it was not done, as a sentence without its full stop."""
        place = f", at node {self.blocking_node}" if self.blocking_node else ""
        return f"the model was not {self.participle}{place}: {self.reason}"


@dataclass(frozen=True, kw_only=True)
class Paging(Outcome):
    """Of `cache="paged"`. A layer has two pools, for its keys and its values."""

    participle = "paged"
    pools: int = 0
    page_size: int = 0
    dtype: str | None = None
    # The layers whose RoPE runs inside FmhaKvAppend.
    fused_rope: int = 0
    # The original's inputs that were taken for its mask and its positions, and are gone.
    mask: str | None = None
    positions: str | None = None


@dataclass(frozen=True, kw_only=True)
class Unpadding(Outcome):
    """Of `unpad`."""

    participle = "unpadded"
    # The input that marks padding, and what it holds there.
    mask: str | None = None
    padding_value: int = 0
    # Of the weights that products read, the part that meets packed tokens. None if not counted.
    share: float | None = None
    # The attention nodes that need true positions, and so run in the padded form.
    padded_blocks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    """The rewritten model, its blocks in running order, and warnings about the whole."""

    model: ModelProto = dataclasses.field(repr=False)
    blocks: tuple[Block, ...]
    warnings: tuple[str, ...]
    # The one that was asked for.
    precision: str | None = None
    # None unless it was asked for.
    unpadding: Unpadding | None = None
    # What else could be done for the model.
    hints: tuple[str, ...] = ()
    paging: Paging | None = None
    # How many nodes of each of ONNX Runtime's own operators were spelt in standard ONNX.
    standardised: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def check(self) -> None:
        """Raises CheckError if a block that was not skipped is unfused or misses the precision,
        or if the model was to be unpadded or paged and is not."""
        left = [block for block in self.blocks if block.status == "unfused"]
        if left:
            raise CheckError(
                f"{len(left)} attention block(s) stayed unfused; the first is {left[0].index} "
                f"({left[0].name}), at node {left[0].blocking_node}: {left[0].reason}. "
                "Skip such blocks, or rewrite without the strict option"
            )
        if missed := [block for block in self.blocks if block.misses(self.precision)]:
            raise CheckError(
                f"{len(missed)} attention block(s) did not get the precision {self.precision}; the "
                f"first is {missed[0].index} ({missed[0].name}): {'; '.join(missed[0].notes)}"
            )
        for outcome in (self.unpadding, self.paging):
            if outcome and not outcome.done:
                raise CheckError(outcome.refusal)

    def to_json(self) -> str:
        """The blocks and the warnings as JSON text."""
        blocks = [{**dataclasses.asdict(block), "fused": block.fused} for block in self.blocks]
        passes = {
            name: dataclasses.asdict(own)
            for name in ("unpadding", "paging")
            if (own := getattr(self, name))
        }
        if self.standardised:
            passes["standardised"] = dict(self.standardised)
        return json.dumps({"blocks": blocks, "warnings": self.warnings, **passes}, indent=2)
