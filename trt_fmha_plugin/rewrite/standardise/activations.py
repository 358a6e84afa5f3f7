"""The Gelu family, and the other activations with a bias fused into them."""

from __future__ import annotations

import math

from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.rewrite.standardise.operator import Operator, Spelling

_GELU_OPSET = 20
_CUBIC = 0.044715


def gelu(it: Operator, x: Value, dtype: int, *, tanh: bool = False) -> Value:
    """Gelu, or its approximation by tanh."""
    if it.build.opset >= _GELU_OPSET:
        return x.apply("Gelu", approximate="tanh" if tanh else "none")
    if tanh:
        inner = x + x * x * x * it.number(_CUBIC, dtype)
        step = (inner * it.number(math.sqrt(2 / math.pi), dtype)).apply("Tanh")
    else:
        step = (x / it.number(math.sqrt(2), dtype)).apply("Erf")
    # Halving comes first, since twice the result may overflow.
    return x * it.number(0.5, dtype) * (step + it.number(1, dtype))


def _gelu(it: Operator) -> list[Value]:
    return [gelu(it, it.plus(it[0], 1), it.dtype(0, 1), tanh=it.node.op == "FastGelu")]


def _quick_gelu(it: Operator) -> list[Value]:
    x, alpha = it[0], it.attribute("alpha", 1.702)
    return [x * (x if alpha == 1 else x * it.number(alpha, it.dtype(0))).apply("Sigmoid")]


def _split_gelu(it: Operator) -> list[Value]:
    """GEGLU: the first half of the features times the Gelu of the second."""
    x, half = it[0] + it[1], it.size(1, 0) // 2
    return [x.slice(0, half, 2) * gelu(it, x.slice(half, 2 * half, 2), it.dtype(0, 1))]


def _softmax(it: Operator) -> list[Value]:
    """Its bias repeats along either the inner or the outer axes before the last."""
    rank, is_inner = it.rank(0), it.attribute("is_inner_broadcast")
    it.refuse(it.attribute("axis", 1) not in (-1, rank - 1), "it is not along the last axis")
    scores, bias = (it.analysis[it[place].name].dims for place in (0, 1))
    it.refuse(not 0 < len(bias) <= rank or bias[-1] == 1, "its bias does not fit its rows")
    pairs = zip(scores[:-1], (*[1] * (rank - len(bias)), *bias[:-1]), strict=True)
    repeats = [own == 1 for length, own in pairs if length != 1]
    it.refuse(repeats != sorted(repeats, reverse=not is_inner), "its bias repeats in another order")
    return [(it[0] + it[1]).apply("Softmax", axis=rank - 1)]


SPELLINGS = {
    "com.microsoft.BiasSoftmax": Spelling(_softmax, 2, "axis is_inner_broadcast"),
    "com.microsoft.Gelu": Spelling(_gelu, 1),
    "com.microsoft.BiasGelu": Spelling(_gelu, 2),
    "com.microsoft.FastGelu": Spelling(_gelu, 2),
    "com.microsoft.QuickGelu": Spelling(_quick_gelu, 1, "alpha"),
    "com.microsoft.BiasSplitGelu": Spelling(_split_gelu, 2),
    "com.microsoft.BiasAdd": Spelling(lambda it: [it[0] + it[1] + it[2]], 3),
}
