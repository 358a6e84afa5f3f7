"""What `verify` found."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from trt_fmha_plugin.errors import CheckError

FIND_THE_BLOCK = "To find the block, rewrite with only some blocks fused"


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One output on one set of inputs. A row is a vector along the output's last axis."""

    case: str
    output: str
    # The number of rows compared, the largest relative error among them, and its row.
    # If rows exceed their limits, it is the worst of those, and `tolerance` is that row's limit.
    rows: int = 0
    error: float = float("inf")
    worst_row: tuple[int, ...] = ()
    tolerance: float = 0.0
    # Rows left out, because they depend on a query that sees no key or are NaN in the original.
    hidden: tuple[str, ...] = ()
    # The same rows as a mask.
    left_out: Any = field(default=False, compare=False, repr=False)
    # Set if the two could not be compared at all.
    mismatch: str | None = None
    # Set if it failed, but rounding noise moves this output as far, or changes its shape.
    unstable: bool = False
    # For the first failure: the tensor that first goes non-finite, and the cause with its remedy.
    non_finite: str | None = None
    cause: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class Verification:
    """`backend` is what ran the fused model: "tensorrt", "host" or "cpu"."""

    backend: str
    comparisons: tuple[Comparison, ...]
    notes: tuple[str, ...]
    # Those of the notes that say what the inputs did not test.
    untested: tuple[str, ...] = ()

    @property
    def failure(self) -> str | None:
        """Why the check failed, or None."""
        for entry in self.comparisons:
            if not entry.passed:
                fault = entry.mismatch or (
                    f"row {list(entry.worst_row)} is off by {entry.error:.2g} of its size, and "
                    f"{entry.tolerance:.2g} is allowed"
                )
                if not entry.mismatch and math.isinf(entry.error):
                    fault = f"row {list(entry.worst_row)} has NaN or infinity in one model only"
                remedy = (
                    "Rounding alone can move this model as far, so no fault can be told from it: "
                    "use typical inputs, or verify an export that ends earlier"
                    if entry.unstable and not entry.non_finite
                    else entry.cause or FIND_THE_BLOCK
                )
                return f"output {entry.output!r} differs ({entry.case}): {fault}. {remedy}"
        compared = {entry.output for entry in self.comparisons if entry.rows}
        for entry in self.comparisons:
            if entry.output not in compared and (entry.hidden or not compared):
                return (
                    f"no row could be compared in output {entry.output!r}, as all are hidden or "
                    "NaN: give other inputs"
                )
        return None

    @property
    def passed(self) -> bool:
        return self.failure is None

    def __bool__(self) -> bool:
        return self.passed

    def check(self) -> None:
        """Raises CheckError unless the models agree."""
        if self.failure:
            raise CheckError(self.failure)
