"""Follows the scores back from a Softmax to the product of Q and K."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from trt_fmha_plugin.graph.scope import Blocked, Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.graph.symbolic.indexing import PERMUTATIONS, Element
from trt_fmha_plugin.graph.symbolic.poly import ZERO, Index, Poly, Var, variables_of
from trt_fmha_plugin.graph.symbolic.products import INTEGER_PRODUCTS, PRODUCTS, Contraction
from trt_fmha_plugin.rewrite.match import reading
from trt_fmha_plugin.rewrite.match.core import MAX_STEPS, Core, NotAttention, Unshaped
from trt_fmha_plugin.rewrite.match.reading import Gate, Term

_CASTS = ("Cast", "CastLike")
INTEGER_REASON = (
    "it is an integer operator: rewrite the model as it was before quantisation, or quantise it "
    "with Q/DQ nodes"
)
# The inputs through which scores can pass.
SCORE_INPUTS = {
    **dict.fromkeys((*PERMUTATIONS, *_CASTS, *reading.QUANTISERS), (0,)),
    **dict.fromkeys(("Neg", "Tanh", "Clip", "Concat"), (0,)),
    **dict.fromkeys(("Add", "Sum", "Sub", "Mul", "Div", "Max"), (0, 1)),
    "Where": (1, 2),
}


def has_sink(analysis: Analysis, softmax: Node) -> bool:
    """Whether one extra column is appended to the scores."""
    node: Node | None = softmax
    while node is not None and kind(node) in ("Softmax", "Sub", "Identity", *_CASTS):
        if node.op == "Sub" and _depth_of_product(analysis, arg(node, 1)):
            return False
        node = analysis.scope.producer(arg(node))
    if node is None or kind(node) != "Concat" or len(node.inputs) != 2:
        return False
    shape = analysis[arg(node, 1)].shape
    return shape is not None and shape[node.attrs["axis"]] == 1


def _depth_of_product(analysis: Analysis, name: str, steps: int = 8) -> int:
    """The longest contraction of two computed tensors that may flow into a tensor as scores."""
    node = analysis.scope.producer(name)
    if node is None or steps == 0:
        return 0
    if kind(node) in (*PRODUCTS, *INTEGER_PRODUCTS):
        if analysis[arg(node, 1)].weight and analysis[arg(node)].weight:
            return 0
        shape = analysis[arg(node)].shape
        computed = not any(analysis[tensor.name].weight for tensor in node.inputs)
        return 1 + computed * ((shape[-1].size or 1) if shape else 1)
    places = SCORE_INPUTS.get(kind(node), ())
    steps -= len(places) > 1
    return max((_depth_of_product(analysis, arg(node, p), steps) for p in places), default=0)


def follow_scores(core: Core, element: Element) -> None:
    """Fills in Q, K and all that is done to their product. `element` is the Softmax's input."""
    analysis, last = core.evaluator.analysis, core.softmax
    for _ in range(MAX_STEPS):
        node = analysis.scope.producer(element.tensor)
        if node is None or analysis.scope.owner(element.tensor) is not analysis.scope:
            raise Blocked(last, "its scores are not computed in this graph")
        core.interior.append(node)
        try:
            if kind(node) in PRODUCTS:
                return _read_first_product(core, node, element.index)
            element, last = _score_step(core, node, element), node
        except Unknown:
            raise Unshaped(
                node, f"the axes of the scores cannot be followed through this {node.op}"
            ) from None
    raise Blocked(last, f"no product of Q and K lies within {MAX_STEPS} nodes of the Softmax")


def _score_step(core: Core, node: Node, element: Element) -> Element:
    """Records what a node does to the scores, and returns its input that carries them."""
    op, index, evaluator = kind(node), element.index, core.evaluator
    analysis, indexer = evaluator.analysis, evaluator.indexer
    if product := _integer_product(analysis, node):
        raise Blocked(product, INTEGER_REASON)
    if op in reading.QUANTISERS:
        if not reading.only_rounds(analysis, node):
            raise Blocked(node, "no QuantizeLinear with the same scale and zero point precedes it")
        core.score_rounding.append(node)
        return Element(arg(node), index)
    if op not in SCORE_INPUTS or (op in ("Sum", "Max") and len(node.inputs) != 2):
        raise Blocked(node, f"{node.op} is applied to the scores, which the plugin cannot do")
    if op in PERMUTATIONS:
        return _before_permutation(core, node, element)
    if reading.is_float_cast(analysis, node):
        return Element(arg(node), index)
    if op == "Neg":
        core.scale = -core.scale
        return Element(arg(node), index)
    appends = op == "Concat" and index[node.attrs["axis"]] == Poly(core.key)
    if appends and not (core.sink or core.terms) and has_sink(analysis, core.softmax):
        core.sink = Term(node, 1, index, 1.0)
        return Element(arg(node), index)
    depths = {p: _depth_of_product(analysis, arg(node, p)) for p in SCORE_INPUTS[op]}
    place = 0 if op == "Div" and depths[0] else max(depths, key=depths.__getitem__)
    if op == "Div" and place:
        raise Blocked(node, "it divides by the scores, which the plugin cannot do")
    other = 3 - place if op == "Where" else 1 - place
    if op != "Concat":
        _pin_lengths(analysis, node, place)
    if op == "Concat" or not indexer.is_exact(node, place):
        raise Unknown
    scores, signs = indexer.operand(node, place, index), (1, -1 if op == "Sub" else 1)
    if op in ("Mul", "Div"):
        _read_factor(core, node, other, index)
    elif op == "Sub" and (peak := _row_maximum(core, node, place, index)):
        core.interior += peak
        core.scale *= signs[place]
    elif core.softcap or core.gains:
        raise Blocked(node, f"this {op} comes before the scores are capped or scaled by a tensor")
    elif op in ("Add", "Sum", "Sub"):
        core.terms.append(Term(node, other, index, core.scale * signs[other]))
        core.scale *= signs[place]
    elif op == "Where":
        gate = reading.gate(evaluator, node, other, index, core.scale)
        if gate is None:
            raise Blocked(node, "it replaces scores by something above -10000")
        core.terms.append(gate)
    elif op == "Tanh":
        core.softcap = abs(core.scale)
    elif _lifts_only_fills(analysis, node, other, core.scale):
        core.clamp = node
    else:
        raise Blocked(node, f"this {op} limits or rounds the scores")
    return scores


def _before_permutation(core: Core, node: Node, element: Element) -> Element:
    """Where one node splits the keys into a grid, the row of such nodes is crossed at once."""
    indexer, row = core.evaluator.indexer, [node]
    with contextlib.suppress(Unknown):
        return indexer.back(node, element)
    scope = indexer.analysis.scope
    while (earlier := scope.producer(arg(row[-1]))) is not None and kind(earlier) in PERMUTATIONS:
        row.append(earlier)
    core.interior += row[1:]
    return indexer.across(row, element, forward=False)


def _integer_product(analysis: Analysis, node: Node | None) -> Node | None:
    """The product of integers that a node is, or turns into floating point."""
    if node is not None and kind(node) in ("Cast", "DequantizeLinear"):
        node = analysis.scope.producer(arg(node))
    return node if node is not None and kind(node) in INTEGER_PRODUCTS else None


def _pin_lengths(analysis: Analysis, node: Node, place: int) -> None:
    """A dynamic axis of the scores that meets a fixed one of a mask is as long as that."""
    before, after = analysis[arg(node, place)].dims, analysis[result(node)].dims
    for mine, fixed in zip(before[::-1], after[::-1], strict=False):
        if mine.size is None and fixed.size is not None:
            analysis.lengths.require(mine, fixed)


def _read_factor(core: Core, node: Node, place: int, index: Index) -> None:
    factor = reading.factor(core.evaluator.analysis, node, place, signed=True)
    if factor is not None:
        core.scale *= factor
        return
    gain = core.evaluator.indexer.operand(node, place, index)
    number = core.evaluator.analysis[gain.tensor].number
    if core.key not in variables_of(gain.index) and number is None:
        core.gains.append(Term(node, place, index, 1.0))
    elif node.op == "Mul" and number is None:
        core.blanked.append(Gate(node, index, True, 0.0, place))
    else:
        raise Blocked(node, "it scales the scores by zero, by infinity, or differently by key")


def _row_maximum(core: Core, subtract: Node, place: int, index: Index) -> list[Node]:
    """The nodes that give the maximum in `x - max(x)`, which changes no probability."""
    scope, indexer, nodes = core.evaluator.analysis.scope, core.evaluator.indexer, []
    element = indexer.operand(subtract, 1 - place, index)
    with contextlib.suppress(Unknown):
        while (node := scope.producer(element.tensor)) is not None:
            nodes.append(node)
            if kind(node) == "ReduceMax" and arg(node) == arg(subtract, place):
                per_row = core.key not in variables_of(element.index)
                return nodes if per_row and not (core.softcap or core.sink) else []
            element = indexer.back(node, element)
    return []


def _lifts_only_fills(analysis: Analysis, node: Node, place: int, scale: float) -> bool:
    """Whether the node is a lower limit that no visible score reaches."""
    if kind(node) not in ("Max", "Clip") or arg(node, 2) or not arg(node, place):
        return False
    bound = analysis[arg(node, place)]
    return bound.number is not None and scale > 0 and bound.number * scale <= reading.HIDING


def _read_first_product(core: Core, node: Node, index: Index) -> None:
    analysis = core.evaluator.analysis
    shapes = [analysis[tensor.name].dims for tensor in node.inputs]
    contraction = Contraction.of(node, [len(shape) for shape in shapes])
    at = dict(zip(contraction.output, index, strict=True))
    summed = [
        {
            label: dim
            for label, dim in zip(labels, shape, strict=True)
            if label not in at and dim != 1
        }
        for labels, shape in zip(contraction.operands, shapes, strict=True)
    ]
    if not any(summed):
        raise Blocked(node, "the head size is 1, which no kernel has: leave this block unfused")
    if len(summed[0]) != 1 or summed[0] != summed[1]:
        raise Unshaped(node, "it does not sum over exactly one shared axis")
    ((label, depth),) = summed[0].items()
    core.depth = Var("depth", depth)
    at[label] = Poly(core.depth)
    core.q, core.k = (element_at(analysis, node, place, contraction, at) for place in (0, 1))
    place = 0
    if core.key in variables_of(core.q.index):
        core.q, core.k, place = core.k, core.q, 1
    if core.key in variables_of(core.q.index) or core.key not in variables_of(core.k.index):
        raise Blocked(core.softmax, "it does not run over the keys of the product before it")
    # Learned queries or keys have heads. A weight matrix has none.
    shares_heads = len(variables_of(core.q.index) & variables_of(core.k.index)) > 1
    if not shares_heads and any(analysis[x.tensor].weight for x in (core.q, core.k)):
        raise NotAttention(node, "it follows a projection by weights, not a product of Q and K")
    own = [x for x in contraction.operands[place] if x not in contraction.operands[1 - place]]
    rows = [var for var in core.others if var in variables_of(at.get(x, ZERO) for x in own)]
    core.query = tuple(([var for var in rows if var.extent.size is None] or rows)[-1:])
    core.scale *= node.attrs.get("alpha", 1.0)


def element_at(
    analysis: Analysis, node: Node, place: int, contraction: Contraction, at: Mapping[str, Poly]
) -> Element:
    """The element of a product's input, given the index of each label."""
    pairs = zip(contraction.operands[place], analysis[arg(node, place)].dims, strict=True)
    return Element(arg(node, place), tuple(ZERO if dim == 1 else at[x] for x, dim in pairs))
