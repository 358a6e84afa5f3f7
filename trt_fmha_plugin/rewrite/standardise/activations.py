"""The Gelu family, and the other operators that work on each element alone."""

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


SPELLINGS = {
    "com.microsoft.Gelu": Spelling(_gelu, 1),
    "com.microsoft.BiasGelu": Spelling(_gelu, 2),
    "com.microsoft.FastGelu": Spelling(_gelu, 2),
    "com.microsoft.QuickGelu": Spelling(_quick_gelu, 1, "alpha"),
    "com.microsoft.BiasSplitGelu": Spelling(_split_gelu, 2),
    "com.microsoft.BiasAdd": Spelling(lambda it: [it[0] + it[1] + it[2]], 3),
}
