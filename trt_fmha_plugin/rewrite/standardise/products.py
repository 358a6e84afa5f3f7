"""Matrix products and convolutions with something fused into them."""

from __future__ import annotations

from typing import Any

from onnx import TensorProto

from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.rewrite.standardise.activations import gelu
from trt_fmha_plugin.rewrite.standardise.operator import Operator, Spelling

_GEMM = "alpha beta transA transB"
_CONV = "auto_pad dilations group kernel_shape pads strides"
# A factor further from 1 than this may take itself, or what it scales, out of FP16's range.
_MILD = 256
# The standard operators that may follow, and the names of their parameters.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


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
    dtype = it.dtype(0, 1)
    if dtype == TensorProto.FLOAT16 and not 1 / _MILD <= abs(alpha) <= _MILD:
        return [((left.cast() @ right.cast()) * float(alpha)).cast(dtype)]
    factor = it.number(alpha, dtype)
    # The kernel scales before it rounds, so nothing here may be larger than its result.
    return [(left * factor) @ right if abs(alpha) < 1 else (left @ right) * factor]


def _standard(it: Operator, op: str, x: Value, weight: Value, attributes: str) -> Value:
    """Gemm or Conv, with the node's own bias and attributes."""
    own = {name: it.node.attrs[name] for name in attributes.split() if name in it.node.attrs}
    return x.apply(op, *filter(None, (weight, it.optional(2))), **own)


def _activated(it: Operator, x: Value, parameters: list[Any]) -> Value:
    """The node's activation, whose parameters are None where the default holds."""
    if not (op := it.attribute("activation", "")):
        return x
    it.refuse(op not in _ACTIVATIONS, f"its activation {op} is unknown")
    it.refuse(len(parameters) != len(_ACTIVATIONS[op]), f"its parameters do not fit {op}")
    if op == "Clip":
        it.refuse(None in parameters, "its Clip lacks a bound")
        return x.apply(op, *(it.number(bound, it.dtype(0, 1)) for bound in parameters))
    pairs = zip(_ACTIVATIONS[op], parameters, strict=True)
    return x.apply(op, **{name: value for name, value in pairs if value is not None})


def _fused_gemm(it: Operator) -> list[Value]:
    names = _ACTIVATIONS.get(it.attribute("activation"), ())
    parameters = [it.node.attrs.get(f"activation_{name}") for name in names]
    return [_activated(it, _standard(it, "Gemm", it[0], it[1], _GEMM), parameters)]


def _fused_convolution(it: Operator) -> list[Value]:
    total = it.plus(_standard(it, "Conv", it[0], it[1], _CONV), 3)
    return [_activated(it, total, it.attribute("activation_params", []))]


def _channels_last(it: Operator) -> list[Value]:
    """NhwcConv, whose weights have their channels last too."""
    last = it.rank(1) - 1
    x, weight = (it[place].transpose([0, last, *range(1, last)]) for place in (0, 1))
    return [_standard(it, "Conv", x, weight, _CONV).transpose([0, *range(2, last + 1), 1])]


def _product_and_gelu(it: Operator) -> list[Value]:
    return [gelu(it, it.plus(it[0] @ it[1], 2), it.dtype(0, 1), tanh=True)]


SPELLINGS = {
    "com.microsoft.FusedGemm": Spelling(
        _fused_gemm, 3, f"{_GEMM} activation activation_alpha activation_beta activation_gamma"
    ),
    "com.microsoft.FusedConv": Spelling(
        _fused_convolution, 4, f"{_CONV} activation activation_params"
    ),
    "com.microsoft.NhwcConv": Spelling(_channels_last, 3, _CONV),
    "com.microsoft.GemmFastGelu": Spelling(_product_and_gelu, 3),
    "com.microsoft.FusedMatMul": Spelling(
        _fused_product, 2, "alpha transA transB transBatchA transBatchB"
    ),
}
