"""Matrix products with something fused into them."""

from __future__ import annotations

from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.rewrite.standardise.operator import Operator, Spelling


def _operand(it: Operator, place: int) -> Value:
    """`transBatch` moves the first axis behind the batch's, and `trans` then swaps the last two."""
    moves, swaps = (it.attribute(name + "AB"[place], 0) for name in ("transBatch", "trans"))
    if not (moves or swaps):
        return it[place]
    # With a vector on either side, ONNX Runtime's kernel does not do what its flags say.
    it.refuse(min(it.rank(0), it.rank(1)) < 2, "it transposes in a product with a vector")
    order = list(range(it.rank(place)))
    if moves:
        it.refuse(len(order) < 3, f"its input {place} has no batch axes to transpose")
        order = [*order[1:-1], order[0], order[-1]]
    return it[place].transpose([*order[:-2], *order[:-3:-1]] if swaps else order)


def _fused_product(it: Operator) -> list[Value]:
    left, right, alpha = _operand(it, 0), _operand(it, 1), it.attribute("alpha", 1)
    if alpha == 1:
        return [left @ right]
    factor = it.number(alpha, it.dtype(0, 1))
    # The kernel scales before it rounds, so nothing here may be larger than its result.
    return [(left * factor) @ right if abs(alpha) < 1 else (left @ right) * factor]


SPELLINGS = {
    "com.microsoft.FusedMatMul": Spelling(
        _fused_product, 2, "alpha transA transB transBatchA transBatchB"
    ),
}
