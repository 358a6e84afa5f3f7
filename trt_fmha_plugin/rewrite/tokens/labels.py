"""The axes along which an operator treats each index alone, written as in Einsum.

An operator that is not listed here is taken to mix all of its axes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from trt_fmha_plugin.graph.scope import kind
from trt_fmha_plugin.graph.symbolic.facts import Call, Unknown, sizes
from trt_fmha_plugin.graph.symbolic.poly import ONE
from trt_fmha_plugin.graph.symbolic.products import PRODUCTS, Contraction
from trt_fmha_plugin.graph.symbolic.shapes import pad_widths, slice_ranges

# For each axis of an input, the axis of the outputs that it follows or broadcasts along.
Labels = tuple[int | None, ...]


@dataclass(frozen=True)
class Labelling:
    """Along a `free` axis, an output element depends only on its own index in `inputs`.

    Those are given by position. Every output element may depend on the whole of any other input.
    """

    free: frozenset[int]
    inputs: Mapping[int, Labels]


_Rule = Callable[[Call, int], Labelling]
_RULES: dict[str, _Rule] = {}

_POINTWISE = """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot
    BitwiseOr BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Expm1 Floor Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Log1p
    Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor"""
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"


def labelling(call: Call, rank: int) -> Labelling:
    """That of a node whose first output has this rank. Raises Unknown if there is none."""
    if (rule := _RULES.get(kind(call.node))) is None:
        raise Unknown
    return rule(call, rank)


def _rule(names: str, prefix: str = "") -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update({prefix + name: rule for name in names.split()})
        return rule

    return register


def _aligned(
    call: Call, rank: int, mixed: Iterable[int] = (), count: int | None = None
) -> Labelling:
    """The first `count` inputs, or all, line up with the output at their last axes."""
    free = frozenset(range(rank)) - {axis % rank for axis in mixed}
    places = filter(call.has, range(len(call.inputs))[:count])
    return Labelling(free, {p: tuple(range(rank - len(call.dims(p)), rank)) for p in places})


def _named(output: Iterable[str], *operands: Iterable[str]) -> Labelling:
    axes = {label: axis for axis, label in enumerate(output)}
    inputs = {place: tuple(map(axes.get, labels)) for place, labels in enumerate(operands)}
    return Labelling(frozenset(axes.values()), inputs)


@_rule(_POINTWISE)
@_rule("BiasGelu FastGelu Gelu QuickGelu", "com.microsoft.")
def _pointwise(call: Call, rank: int) -> Labelling:
    return _aligned(call, rank)


@_rule("CastLike Expand")
def _first_input(call: Call, rank: int) -> Labelling:
    return _aligned(call, rank, count=1)


@_rule("Dropout")
def _dropout(call: Call, rank: int) -> Labelling:
    if call.has(2) and call.inputs[2].number != 0:
        raise Unknown
    return _aligned(call, rank, count=1)


@_rule("QuantizeLinear DequantizeLinear")
def _quantisation(call: Call, rank: int) -> Labelling:
    if call.node.attrs.get("block_size"):
        return _aligned(call, rank, [call.axis(1)])
    is_one_scale = all(dim == 1 for dim in call.dims(1))
    return _aligned(call, rank, [] if is_one_scale else [call.axis(1)], count=1)


@_rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _normalisation(call: Call, rank: int) -> Labelling:
    return _aligned(call, rank, range(call.axis(-1), rank))


@_rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", "com.microsoft.")
def _skip_normalisation(call: Call, rank: int) -> Labelling:
    return _aligned(call, rank, [-1])


@_rule("Softmax LogSoftmax Hardmax")
def _softmax(call: Call, rank: int) -> Labelling:
    # Before opset 13 it mixes every axis from this one on, whose default is 1.
    first = call.axis(1) if "axis" in call.node.attrs or call.opset < 13 else rank - 1
    return _aligned(call, rank, range(first, rank if call.opset < 13 else first + 1))


@_rule("LpNormalization TopK")
def _along_last_axis(call: Call, rank: int) -> Labelling:
    return _aligned(call, rank, [call.axis(-1)], count=1)


@_rule("Split")
def _split(call: Call, rank: int) -> Labelling:
    return _aligned(call, rank, [call.axis()], count=1)


@_rule("Concat")
def _concat(call: Call, rank: int) -> Labelling:
    return _aligned(call, rank, [call.axis()])


@_rule("CumSum")
def _running_sum(call: Call, rank: int) -> Labelling:
    return _aligned(call, rank, sizes(call.values(1)), count=1)


@_rule("Slice")
def _slice(call: Call, rank: int) -> Labelling:
    return _aligned(call, rank, [axis for axis, *_ in slice_ranges(call)], count=1)


@_rule("Pad")
def _pad(call: Call, rank: int) -> Labelling:
    changed = [axis for axis, before, after in pad_widths(call) if before != 0 or after != 0]
    return _aligned(call, rank, changed, count=1)


@_rule("Tile")
def _tile(call: Call, rank: int) -> Labelling:
    repeated = [axis for axis, times in enumerate(call.values(1)) if times != 1]
    return _aligned(call, rank, [] if only_broadcasts(call) else repeated, 1)


def only_broadcasts(call: Call) -> bool:
    """Whether the node is an Expand, or a Tile that does what an Expand does."""
    if kind(call.node) != "Tile":
        return kind(call.node) == "Expand"
    return all(ONE in pair for pair in zip(call.values(1), call.dims(), strict=False))


@_rule("Transpose")
def _transpose(call: Call, rank: int) -> Labelling:
    return _named(map(str, call.node.attrs.get("perm", range(rank)[::-1])), map(str, range(rank)))


@_rule(_REDUCTIONS, "Reduce")
@_rule("ArgMax ArgMin")
def _reduction(call: Call, rank: int) -> Labelling:
    before = range(len(call.dims()))
    axes = [call.axis()] if call.node.op.startswith("Arg") else call.integers(1, "axes")
    if not axes and not call.node.attrs.get("noop_with_empty_axes"):
        raise Unknown
    reduced = {axis % len(before) for axis in axes or ()}
    if rank == len(before):
        return _aligned(call, rank, reduced, count=1)
    return _named((str(axis) for axis in before if axis not in reduced), map(str, before))


@_rule(" ".join(PRODUCTS))
def _product(call: Call, rank: int) -> Labelling:
    if call.node.op == "MatMul" and len(call.dims(1)) == 1:
        return Labelling(frozenset(range(rank)), {0: (*range(rank), None)})
    operands = call.inputs if call.node.op == "Einsum" else call.inputs[:2]
    contraction = Contraction.of(call.node, [len(info.dims) for info in operands])
    named = _named(contraction.output, *contraction.operands)
    addend = {2: tuple(range(rank - len(call.dims(2)), rank))} if call.has(2) else {}
    return Labelling(named.free, {**named.inputs, **addend})


@_rule("MatMulNBits", "com.microsoft.")
def _quantised_product(call: Call, rank: int) -> Labelling:
    return _aligned(call, rank, [-1], count=1)


@_rule("Conv")
def _convolution(call: Call, rank: int) -> Labelling:
    attrs, sides = call.node.attrs, rank - 2
    pads, strides = attrs.get("pads", [0] * 2 * sides), attrs.get("strides", [1] * sides)
    spread = [
        2 + side
        for side, width in enumerate(call.dims(1)[2:])
        if width != 1 or strides[side] != 1 or pads[side] or pads[sides + side]
    ]
    return _aligned(call, rank, [1, *spread], count=1)


@_rule("Gather")
def _gather(call: Call, rank: int) -> Labelling:
    start = call.axis()
    stop = start + len(call.dims(1))
    data = (*range(start), None, *range(stop, rank))
    return Labelling(frozenset(range(rank)), {0: data, 1: tuple(range(start, stop))})


@_rule("GatherElements")
def _gather_elements(call: Call, rank: int) -> Labelling:
    data = tuple(None if axis == call.axis() else axis for axis in range(rank))
    return Labelling(frozenset(range(rank)), {0: data, 1: tuple(range(rank))})


@_rule("RotaryEmbedding")
def _rotary(call: Call, rank: int) -> Labelling:
    tokens = (0, rank - 2)
    tables: dict[int, Labels] = (
        {3: tokens} if call.has(3) else dict.fromkeys((1, 2), (*tokens, None))
    )
    return Labelling(frozenset(range(rank - 1)), {0: tuple(range(rank)), **tables})
