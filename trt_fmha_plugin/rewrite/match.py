"""Finds the two products around a Softmax, and what happens to the scores between them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from trt_fmha_plugin.rewrite import reading
from trt_fmha_plugin.rewrite.reading import Gate, Term
from trt_fmha_plugin.rewrite.scope import Blocked, Node, arg, kind, result
from trt_fmha_plugin.rewrite.symbolic.analysis import Analysis
from trt_fmha_plugin.rewrite.symbolic.elements import Evaluator, Memory
from trt_fmha_plugin.rewrite.symbolic.facts import Unknown
from trt_fmha_plugin.rewrite.symbolic.indexing import PERMUTATIONS, Element, Indexer
from trt_fmha_plugin.rewrite.symbolic.poly import ZERO, Index, Poly, Var, variables_of
from trt_fmha_plugin.rewrite.symbolic.products import PRODUCTS, Contraction

_MAX_STEPS = 32
_CASTS = ("Cast", "CastLike")
# The inputs through which scores can pass.
_SCORE_INPUTS = {
    **dict.fromkeys((*PERMUTATIONS, *_CASTS, "Sub", "Div", "Tanh", "Clip", "Concat"), (0,)),
    **dict.fromkeys(("Add", "Mul", "Max"), (0, 1)),
    "Where": (1, 2),
}


@dataclass
class Core:
    """Attention between the elements `q`, `k` and `v`, which yields the element `out`."""

    softmax: Node
    key: Var
    # The variables of the Softmax's other axes, in order.
    others: list[Var]
    # How many of them lie before the axis that usually counts heads.
    leading: int
    evaluator: Evaluator
    interior: list[Node] = field(default_factory=list)
    scale: float = 1.0
    softcap: float = 0.0
    # What is added to the scores or replaces them, nearest to the Softmax first.
    terms: list[Term | Gate] = field(default_factory=list)
    # Conditions that zero scores, and that zero probabilities.
    blanked: list[Gate] = field(default_factory=list)
    zeroed: list[Gate] = field(default_factory=list)
    # Tensors that scale the scores alike for every key.
    gains: list[Term] = field(default_factory=list)
    # The same for the probabilities.
    output_gains: list[Term] = field(default_factory=list)
    # The Q and DQ nodes on the probabilities.
    rounding: list[Node] = field(default_factory=list)
    sink: Term | None = None
    query: tuple[Var, ...] = field(init=False)
    depth: Var = field(init=False)
    width: Var = field(init=False)
    q: Element = field(init=False)
    k: Element = field(init=False)
    v: Element = field(init=False)
    out: Element = field(init=False)


def trace(analysis: Analysis, memory: Memory, softmax: Node, splits: Mapping[str, Poly]) -> Core:
    """Raises Blocked, or Refine to ask for one more entry in `splits`."""
    shape = analysis[arg(softmax)].shape
    if not shape:
        raise Blocked(softmax, "the rank of its input is unknown: run ONNX shape inference first")
    modern = analysis.scope.document.opset >= 13
    axis = softmax.attrs.get("axis", -1 if modern else 1) % len(shape)
    if not modern and any(dim != 1 for dim in shape[axis + 1 :]):
        raise Blocked(softmax, "it normalises over several axes at once")
    keys = shape[axis] - _has_sink(analysis, softmax)
    if keys == 1:
        raise Blocked(softmax, "there is only one key")
    key, others, leading, index = Var("key", keys), list[Var](), 0, []
    for place, dim in enumerate(shape):
        index.append(Poly(key) if place == axis else _spell(f"axis{place}", dim, splits, others))
        leading = len(others) if place < len(shape) - 3 else leading
    whole = {key}
    core = Core(softmax, key, others, leading, Evaluator(Indexer(analysis, whole), memory))
    core.interior.append(softmax)
    _follow_scores(core, Element(arg(softmax), tuple(index)))
    whole.update([*core.query, core.depth])
    _follow_probabilities(core, Element(result(softmax), tuple(index)))
    whole.add(core.width)
    _check_private(core)
    return core


def weights_values(analysis: Analysis, softmax: Node) -> bool:
    """Whether a product with computed values soon follows, as it does not in a classifier."""
    passes = (*_SCORE_INPUTS, "Dropout", "Slice", "Split", *reading.QUANTISERS)
    names = {result(softmax)}
    for _ in range(8):
        readers = [node for name in names for node in reading.readers(analysis.scope, name)]
        for node in readers:
            is_product = kind(node) in (*PRODUCTS, "Gemm")
            if is_product and not any(analysis[arg(node, place)].weight for place in (0, 1)):
                return True
        names = {result(node) for node in readers if kind(node) in passes}
    return False


def _spell(label: str, length: Poly, splits: Mapping[str, Poly], made: list[Var]) -> Poly:
    if length == 1:
        return ZERO
    if label not in splits:
        made.append(Var(label, length))
        return Poly(made[-1])
    inner = splits[label]
    outer = _spell(f"{label}a", length.divide(inner) or length, splits, made)
    return outer * inner + _spell(f"{label}b", inner, splits, made)


def _has_sink(analysis: Analysis, softmax: Node) -> bool:
    """Whether one extra column is appended to the scores."""
    node: Node | None = softmax
    while node is not None and kind(node) in ("Softmax", "Sub", "Identity", *_CASTS):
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
    if kind(node) in PRODUCTS:
        if analysis[arg(node, 1)].weight and analysis[arg(node)].weight:
            return 0
        shape = analysis[arg(node)].shape
        computed = not any(analysis[tensor.name].weight for tensor in node.inputs)
        return 1 + computed * ((shape[-1].size or 1) if shape else 1)
    places = _SCORE_INPUTS.get(kind(node), ())
    steps -= len(places) > 1
    return max((_depth_of_product(analysis, arg(node, p), steps) for p in places), default=0)


def _follow_scores(core: Core, element: Element) -> None:
    analysis, last = core.evaluator.analysis, core.softmax
    for _ in range(_MAX_STEPS):
        node = analysis.scope.producer(element.tensor)
        if node is None or analysis.scope.owner(element.tensor) is not analysis.scope:
            raise Blocked(last, "its scores are not computed in this graph")
        core.interior.append(node)
        try:
            if kind(node) in PRODUCTS:
                return _read_first_product(core, node, element.index)
            element, last = _score_step(core, node, element), node
        except Unknown:
            raise Blocked(
                node, f"the axes of the scores cannot be followed through this {node.op}"
            ) from None
    raise Blocked(last, f"no product of Q and K lies within {_MAX_STEPS} nodes of the Softmax")


def _score_step(core: Core, node: Node, element: Element) -> Element:
    """Records what a node does to the scores, and returns its input that carries them."""
    op, index, evaluator = kind(node), element.index, core.evaluator
    analysis, indexer = evaluator.analysis, evaluator.indexer
    if op in reading.QUANTISERS:
        raise Blocked(node, "the plugin cannot round scores: quantise only the products' inputs")
    if op not in _SCORE_INPUTS:
        raise Blocked(node, f"{node.op} is applied to the scores, which the plugin cannot do")
    if op in PERMUTATIONS:
        return indexer.back(node, element)
    if reading.is_float_cast(analysis, node):
        return Element(arg(node), index)
    appends = op == "Concat" and index[node.attrs["axis"]] == Poly(core.key)
    if appends and not (core.sink or core.terms) and _has_sink(analysis, core.softmax):
        core.sink = Term(node, 1, index, 1.0)
        return Element(arg(node), index)
    places = _SCORE_INPUTS[op]
    place = max(places, key=lambda p: _depth_of_product(analysis, arg(node, p)))
    other = 3 - place if op == "Where" else 1 - place
    if op == "Concat" or not indexer.is_exact(node, place):
        raise Unknown
    scores = indexer.operand(node, place, index)
    if op in ("Mul", "Div"):
        _read_factor(core, node, other, index)
    elif op == "Sub" and (peak := _row_maximum(core, node, index)):
        core.interior.append(peak)
    elif core.softcap or core.gains:
        raise Blocked(node, f"this {op} comes before the scores are capped or scaled by a tensor")
    elif op in ("Add", "Sub"):
        core.terms.append(Term(node, other, index, -core.scale if op == "Sub" else core.scale))
    elif op == "Where":
        gate = reading.gate(evaluator, node, other, index, core.scale)
        if gate is None:
            raise Blocked(node, f"it replaces scores by something above {reading.HIDING:g}")
        core.terms.append(gate)
    elif op == "Tanh":
        core.softcap = core.scale
    elif not _clamps_at_lowest(analysis, node, other):
        raise Blocked(node, f"this {op} limits or rounds the scores")
    return scores


def _read_factor(core: Core, node: Node, place: int, index: Index) -> None:
    factor = reading.factor(core.evaluator.analysis, node, place)
    if factor is not None:
        core.scale *= factor
        return
    gain = core.evaluator.indexer.operand(node, place, index)
    number = core.evaluator.analysis[gain.tensor].number
    if core.key not in variables_of(gain.index) and (number is None or -math.inf < number < 0):
        core.gains.append(Term(node, place, index, 1.0))
    elif node.op == "Mul" and number is None:
        core.blanked.append(Gate(node, index, True, 0.0, place))
    else:
        raise Blocked(node, "it scales the scores by zero, by infinity, or differently by key")


def _row_maximum(core: Core, subtract: Node, index: Index) -> Node | None:
    """The ReduceMax in `x - max(x)`, which changes no probability."""
    peak = core.evaluator.analysis.scope.producer(arg(subtract, 1))
    if peak is None or kind(peak) != "ReduceMax" or arg(peak) != arg(subtract):
        return None
    per_row = core.key not in variables_of(core.evaluator.indexer.operand(subtract, 1, index).index)
    return peak if per_row and not (core.softcap or core.sink) else None


def _clamps_at_lowest(analysis: Analysis, node: Node, place: int) -> bool:
    """Whether the node only lifts -inf to the lowest finite number."""
    if kind(node) not in ("Max", "Clip") or arg(node, 2) or not arg(node, place):
        return False
    bound = analysis[arg(node, place)]
    return bound.number is not None and bound.number <= reading.lowest(bound.dtype)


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
    if len(summed[0]) != 1 or summed[0] != summed[1]:
        raise Blocked(node, "it does not sum over exactly one shared axis")
    ((label, depth),) = summed[0].items()
    core.depth = Var("depth", depth)
    at[label] = Poly(core.depth)
    core.q, core.k = (_at(analysis, node, place, contraction, at) for place in (0, 1))
    place = 0
    if core.key in variables_of(core.q.index):
        core.q, core.k, place = core.k, core.q, 1
    if core.key in variables_of(core.q.index) or core.key not in variables_of(core.k.index):
        raise Blocked(core.softmax, "it does not run over the keys of the product before it")
    # Learned queries have heads, as the keys do. A weight matrix has none.
    shares_heads = len(variables_of(core.q.index) & variables_of(core.k.index)) > 1
    if analysis[core.k.tensor].weight or (analysis[core.q.tensor].weight and not shares_heads):
        raise Blocked(node, "the Softmax follows a projection by weights, not a product of Q and K")
    own = [x for x in contraction.operands[place] if x not in contraction.operands[1 - place]]
    rows = [var for var in core.others if var in variables_of(at.get(x, ZERO) for x in own)]
    core.query = tuple(([var for var in rows if var.extent.size is None] or rows)[-1:])
    core.scale *= node.attrs.get("alpha", 1.0)


def _at(
    analysis: Analysis, node: Node, place: int, contraction: Contraction, at: Mapping[str, Poly]
) -> Element:
    pairs = zip(contraction.operands[place], analysis[arg(node, place)].dims, strict=True)
    return Element(arg(node, place), tuple(ZERO if dim == 1 else at[x] for x, dim in pairs))


def _follow_probabilities(core: Core, element: Element) -> None:
    scope, last = core.evaluator.analysis.scope, core.softmax
    for _ in range(_MAX_STEPS):
        readers = reading.readers(scope, element.tensor)
        if element.tensor in scope.outputs:
            raise Blocked(last, "the probabilities are an output of the graph: export without them")
        tests = [node for node in readers if kind(node) == "IsNaN"]
        readers = [node for node in readers if kind(node) != "IsNaN"]
        if len(readers) != 1:
            extra = [node for node in readers if kind(node) not in PRODUCTS]
            raise Blocked((extra or readers or [last])[-1], "it also reads the probabilities")
        (node,) = readers
        try:
            if kind(node) in PRODUCTS:
                return _read_second_product(core, node, element)
            element = _probability_step(core, node, element, tests)
        except Unknown:
            raise Blocked(
                node, f"the probabilities cannot be followed through this {node.op}"
            ) from None
        core.interior.append(last := node)
    raise Blocked(last, f"no product with V lies within {_MAX_STEPS} nodes of the Softmax")


def _probability_step(core: Core, node: Node, element: Element, tests: list[Node]) -> Element:
    op, index = kind(node), element.index
    analysis, indexer = core.evaluator.analysis, core.evaluator.indexer
    place = [tensor.name for tensor in node.inputs].index(element.tensor)
    if op in PERMUTATIONS and place == 0:
        return indexer.forward(node, index)
    output, before = analysis[result(node)], analysis[element.tensor].dims
    if op == "Slice" and core.sink and output.offsets and set(output.offsets) == {ZERO}:
        kept = (
            core.key.extent if e == Poly(core.key) else d
            for e, d in zip(index, before, strict=True)
        )
        if output.dims == tuple(kept):
            return Element(result(node), index)
    unchanged = reading.is_float_cast(analysis, node)
    if op == "Dropout":
        unchanged = indexer.drops_nothing(node, result(node))
    elif op in reading.QUANTISERS and place == 0:
        core.rounding.append(node)
        forms = {reading.quantisation(analysis, other) for other in core.rounding}
        unchanged = len(forms) == 1 and None not in forms
    elif op == "Mul":
        unchanged = True
        if core.key in variables_of(indexer.operand(node, 1 - place, index).index):
            core.zeroed.append(Gate(node, index, True, 0.0, 1 - place))
        elif analysis[arg(node, 1 - place)].number != 1:
            core.output_gains.append(Term(node, 1 - place, index, 1.0))
    elif op == "Where" and place and reading.constant(core.evaluator, node, 3 - place, index) == 0:
        guards = [test for test in tests if result(test) == arg(node) and place == 2]
        core.interior += guards
        core.zeroed += [] if guards else [Gate(node, index, place == 1, 0.0)]
        unchanged = True
    if not unchanged or output.dims != before:
        raise Blocked(node, f"this {node.op} changes the probabilities")
    return Element(result(node), index)


def _read_second_product(core: Core, node: Node, element: Element) -> None:
    analysis = core.evaluator.analysis
    contraction = Contraction.of(node, [len(analysis[t.name].dims) for t in node.inputs])
    place = int(arg(node) != element.tensor)
    at = dict(zip(contraction.operands[place], element.index, strict=True))
    summed = [
        entry for label, entry in at.items() if label not in contraction.output and entry != 0
    ]
    if summed != [Poly(core.key)] or node.attrs.get("alpha", 1.0) != 1:
        raise Blocked(node, "it does not sum over the axis that the Softmax normalises")
    pairs = zip(contraction.operands[1 - place], analysis[arg(node, 1 - place)].dims, strict=True)
    own = []
    for label, dim in pairs:
        if dim != 1 and at.get(label, ZERO) == 0:
            own.append((label, dim))
        elif at.get(label) == Poly(core.key) and dim != core.key.extent:
            raise Blocked(node, "V and K are not known to have the same length")
    if len(own) != 1 or own[0][0] not in contraction.output:
        raise Blocked(node, "V does not have exactly one axis of its own")
    core.width = Var("width", own[0][1])
    at[own[0][0]] = Poly(core.width)
    core.v = _at(analysis, node, 1 - place, contraction, at)
    core.out = Element(result(node), tuple(at.get(label, ZERO) for label in contraction.output))
    core.interior.append(node)


def _check_private(core: Core) -> None:
    """Nothing outside may need the scores or the probabilities."""
    scope = core.evaluator.analysis.scope
    inside = {id(node) for node in core.interior}
    for node in core.interior[:-1]:
        for name in (tensor.name for tensor in node.outputs if tensor.name):
            if name in scope.outputs:
                raise Blocked(node, "the scores are an output of the graph: export without them")
            for reader in reading.readers(scope, name):
                if id(reader) not in inside:
                    raise Blocked(reader, "it also reads the scores or the probabilities")
    private = {result(node) for node in core.interior}
    terms = [
        t for t in (*core.terms, *core.gains, *core.output_gains, core.sink) if isinstance(t, Term)
    ]
    for node, name in [(core.interior[-1], core.v.tensor), *((t.node, t.tensor) for t in terms)]:
        if name in private:
            raise Blocked(node, "it combines the scores with themselves")
