"""Layer, RMS and group normalisation. Statistics are never narrower than FP32."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TensorProto

from trt_fmha_plugin.graph.symbolic.facts import HALVES
from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.rewrite.standardise.operator import Operator, Spelling

FLOAT, INT32 = TensorProto.FLOAT, TensorProto.INT32
# The first opset with LayerNormalization. ONNX Runtime has its own for the earlier ones.
LAYER_NORM_OPSET = 17
# The defaults of `epsilon`: in the operators made for BERT, and in the others.
_BERT_EPSILON, _EPSILON = 1e-12, 1e-5


def _standardised(
    it: Operator, x: Value, dtype: int, axes: Sequence[int], epsilon: float, *, centred: bool
) -> tuple[Value, Value, Value, int]:
    """The normalised values, their mean and deviation, and the type of all three.

    The nodes are those that PyTorch exports, which TensorRT recognises.
    """
    wide = FLOAT if dtype in HALVES else dtype

    def mean_of(value: Value) -> Value:
        return it.build.value(it.build.reduce("ReduceMean", value.name, axes, keep=True))

    x = it.cast(x, dtype, wide)
    mean = mean_of(x)
    x = x - mean if centred else x
    variance = mean_of(x.apply("Pow", it.number(2, wide)))
    deviation = (variance + it.number(it.attribute("epsilon", epsilon), wide)).apply("Sqrt")
    return x / deviation, mean, deviation, wide


def _normalised(
    it: Operator,
    x: Value,
    types: tuple[int, int],
    weights: tuple[Value, Value | None],
    epsilon: float,
    *,
    axes: Sequence[int] = (-1,),
    centred: bool = True,
) -> list[Value]:
    """The result, the mean and the inverse deviation. `types` are those of x and of the weights."""
    y, mean, deviation, wide = _standardised(it, x, types[0], axes, epsilon, centred=centred)
    gain, shift = weights
    if centred and it.build.opset >= LAYER_NORM_OPSET:
        epsilon = float(it.attribute("epsilon", epsilon))
        y = x.apply("LayerNormalization", *filter(None, weights), axis=axes[0], epsilon=epsilon)
    else:
        y = it.cast(y, wide, types[1]) * gain
        y = y + shift if shift else y
    return [y, mean, deviation.apply("Reciprocal")]


def _plain(it: Operator) -> list[Value]:
    """LayerNormalization and SimplifiedLayerNormalization, whose result has its weights' type."""
    centred, axis = it.node.op == "LayerNormalization", it.attribute("axis", -1)
    axes = range(axis if axis < 0 else axis - it.rank(0), 0)
    it.refuse(not axes, f"its input has no axis {axis}")
    types, weights = (it.dtype(0), it.dtype(1)), (it[1], it.optional(2))
    y, *statistics = _normalised(it, it[0], types, weights, _EPSILON, axes=axes, centred=centred)
    wide, stash = FLOAT if types[0] in HALVES else types[0], it.attribute("stash_type", FLOAT)
    return [y, *(it.cast(value, wide, stash) for value in statistics[not centred :])]


def _skip(it: Operator) -> list[Value | None]:
    """Both kinds add a residual and a bias first, and have that sum as their last output."""
    centred, dtype = it.node.op == "SkipLayerNormalization", it.dtype(0, 1, 2)
    total = it.plus(it[0], 4 if centred else 3) + it[1]
    weights = it[2], it.optional(3) if centred else None
    y, *both = _normalised(it, total, (dtype, dtype), weights, _BERT_EPSILON, centred=centred)
    mean, inverse = (value if dtype in (*HALVES, FLOAT) else value.cast() for value in both)
    return [y, mean if centred else None, inverse, total]


def _embedding(it: Operator) -> list[Value]:
    """BERT's embeddings, the number of ones in each row of the mask, and the embeddings' sum."""
    ids, dtype = it[0], it.dtype(2, 3, 5)
    total = it[2].take(ids) + it[3].take(it.optional(8) or ids.size(1).indices())
    if it.has(1) or it.has(4):
        total += it[4].take(it[1])
    y, *_ = _normalised(it, total, (dtype, dtype), (it[5], it[6]), _BERT_EPSILON)
    ones = it[7].equals(it.number(1, INT32)).cast(INT32) if it.has(7) else ids - ids
    return [y, ones.sum(1, keep=False), total]


def _group(it: Operator) -> list[Value]:
    """GroupNorm, and SkipGroupNorm, which first adds a residual and a bias."""
    build, total, dtype, groups = it.build, it[0], it.dtype(0), it.attribute("groups")
    is_last, activation = it.attribute("channels_last", 1), it.attribute("activation")
    it.refuse(activation not in (0, 1), f"activation={activation} is unknown")
    channels = it.size(1, 0)
    it.refuse(groups < 1 or channels % groups, "its groups do not divide its channels")
    if it.node.op == "SkipGroupNorm":
        it.refuse(not is_last, "its residual is defined only with channels_last=1")
        total = it.plus(total, 4) + (it[3].unsqueeze(1, 2) if it.rank(3) == 2 else it[3])
    x = total.transpose([0, 3, 1, 2]) if is_last else total
    # As PyTorch exports it. InstanceNormalization in FP32 is a layer of TensorRT's own.
    grouped = build.value(build.reshape(it.cast(x, dtype, FLOAT).name, [0, groups, -1]))
    neutral = (build.constant([number] * groups, FLOAT) for number in (1, 0))
    epsilon = float(it.attribute("epsilon", _EPSILON))
    y = grouped.apply("InstanceNormalization", *neutral, epsilon=epsilon)
    y = y.reshape([x.size(0), channels, x.size(2), x.size(3)])
    gain, shift = (it.cast(it[n], it.dtype(n), FLOAT).unsqueeze(1, 2) for n in (1, 2))
    y = y * gain + shift
    y = it.cast(y * y.apply("Sigmoid") if activation else y, FLOAT, dtype)
    return [y.transpose([0, 2, 3, 1]) if is_last else y, total]


_GROUPS = "epsilon groups activation channels_last"
SPELLINGS = {
    "LayerNormalization": Spelling(_plain, 3, "axis epsilon stash_type"),
    "SimplifiedLayerNormalization": Spelling(_plain, 2, "axis epsilon stash_type"),
    "com.microsoft.SkipLayerNormalization": Spelling(_skip, 5, "epsilon"),
    "com.microsoft.SkipSimplifiedLayerNormalization": Spelling(_skip, 4, "epsilon"),
    "com.microsoft.EmbedLayerNormalization": Spelling(_embedding, 9, "epsilon mask_index_type"),
    "com.microsoft.GroupNorm": Spelling(_group, 3, _GROUPS),
    "com.microsoft.SkipGroupNorm": Spelling(_group, 5, _GROUPS),
}
