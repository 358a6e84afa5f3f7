"""Follows the probabilities from a Softmax to their product with V."""

from __future__ import annotations

import contextlib
import math

from trt_fmha_plugin.graph.scope import Blocked, Node, Scope, arg, kind, result
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.graph.symbolic.indexing import PERMUTATIONS, Element
from trt_fmha_plugin.graph.symbolic.poly import ZERO, Index, Poly, Var, variables_of
from trt_fmha_plugin.graph.symbolic.products import PRODUCTS, Contraction
from trt_fmha_plugin.rewrite.match import reading
from trt_fmha_plugin.rewrite.match.core import MAX_STEPS, Core, Unshaped
from trt_fmha_plugin.rewrite.match.reading import Gate, Term
from trt_fmha_plugin.rewrite.match.renormalising import renormalisation
from trt_fmha_plugin.rewrite.match.scores import element_at

_TESTS = ("IsNaN", "IsInf", "Greater", "Less")


def follow_probabilities(core: Core, element: Element) -> None:
    """Fills in V and the output. `element` is the Softmax's output."""
    scope, last = core.evaluator.analysis.scope, core.softmax
    tests: list[Node] = []
    for _ in range(MAX_STEPS):
        readers = reading.readers(scope, element.tensor)
        if element.tensor in scope.outputs:
            raise Blocked(last, "the probabilities are an output of the graph: export without them")
        readers = [node for node in readers if not _note_tests(core, node, tests)]
        if nodes := renormalisation(core, element, readers):
            core.interior += nodes
            element = Element(result(last := nodes[-1]), element.index)
            continue
        if len(readers) != 1:
            extra = [node for node in readers if kind(node) not in PRODUCTS]
            raise Blocked((extra or readers or [last])[-1], "it also reads the probabilities")
        (node,) = readers
        try:
            if kind(node) in PRODUCTS:
                return _read_second_product(core, node, element)
            element = _probability_step(core, node, element, tests)
        except Unknown:
            raise Unshaped(
                node, f"the probabilities cannot be followed through this {node.op}"
            ) from None
        core.interior.append(last := node)
    raise Blocked(last, f"no product with V lies within {MAX_STEPS} nodes of the Softmax")


def _note_tests(core: Core, node: Node, tests: list[Node]) -> bool:
    """Whether a node only tests the probabilities, as guards against NaN and infinity do."""
    analysis, found = core.evaluator.analysis, [node]
    if reading.is_float_cast(analysis, node):
        found = reading.readers(analysis.scope, result(node))
    if not found or any(kind(test) not in _TESTS for test in found):
        return False
    tests += found
    core.interior += [] if kind(node) in _TESTS else [node]
    return True


def _probability_step(core: Core, node: Node, element: Element, tests: list[Node]) -> Element:
    op, index = kind(node), element.index
    analysis, indexer = core.evaluator.analysis, core.evaluator.indexer
    place = [tensor.name for tensor in node.inputs].index(element.tensor)
    if op in PERMUTATIONS and place == 0:
        return _after_permutation(core, node, element)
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
        unchanged = reading.only_rounds(analysis, node)
    elif op == "Div" and place == 0:
        unchanged = core.key not in variables_of(indexer.operand(node, 1, index).index)
        core.output_gains.append(Term(node, 1, index, 1.0))
    elif op == "Mul":
        unchanged = True
        if core.key in variables_of(indexer.operand(node, 1 - place, index).index):
            core.zeroed.append(Gate(node, index, True, 0.0, 1 - place))
        elif analysis[arg(node, 1 - place)].number != 1:
            core.output_gains.append(Term(node, 1 - place, index, 1.0))
    elif op == "Where" and place:
        zeroes = reading.constant(core.evaluator, node, 3 - place, index) == 0
        used = _conjuncts(analysis.scope, arg(node)) if place == 2 else []
        own = [test for test in tests if any(test is other for other in used)]
        # No probability is infinite, and one is NaN only where the node gives 0.
        unchanged = any(test.op == "IsInf" or (test.op == "IsNaN" and zeroes) for test in own)
        if unchanged and core.output_gains:
            raise Blocked(node, "it replaces what a factor on the probabilities made not finite")
        if unchanged:
            core.interior += used
        elif zeroes and (guard := _empty_row_test(core, node, place, index)):
            core.interior += guard
            unchanged = True
        elif zeroes and _is_per_query(core, node, index):
            core.output_gains.append(Term(node, 0, index, 1.0))
            unchanged = True
        elif zeroes:
            core.zeroed.append(Gate(node, index, place == 1, 0.0))
            unchanged = True
    if not unchanged or output.dims != before:
        raise Blocked(node, f"this {node.op} changes the probabilities")
    return Element(result(node), index)


def _after_permutation(core: Core, node: Node, element: Element) -> Element:
    """Where one node splits the keys into a grid, the row of such nodes is crossed at once."""
    indexer, row = core.evaluator.indexer, [node]
    with contextlib.suppress(Unknown):
        return indexer.forward(node, element.index)
    while True:
        readers = reading.readers(indexer.analysis.scope, result(row[-1]))
        if len(readers) != 1 or kind(readers[0]) not in PERMUTATIONS:
            break
        row += readers
    core.interior += row[1:]
    return indexer.across(row, element, forward=True)


def _empty_row_test(core: Core, where: Node, place: int, index: Index) -> list[Node]:
    """The nodes of `all(scores == -inf)`, if only those rows are zeroed, as the plugin does too."""
    analysis, nodes = core.evaluator.analysis, list[Node]()
    if arg(where, place) != result(core.softmax):
        return []
    # What `name` holds throughout a row that is zeroed.
    name, truth, reduced = arg(where), place == 2, False
    while (node := analysis.scope.producer(name)) is not None:
        nodes.append(node)
        op, name = kind(node), arg(node)
        if op == "Equal" and name == arg(core.softmax):
            lowest = reading.constant(core.evaluator, node, 1, index) == -math.inf
            return nodes if lowest and truth and reduced else []
        if op == ("ReduceMin" if truth else "ReduceMax") and node.attrs.get("keepdims", 1):
            axes = analysis.call(node).integers(1, "axes") or []
            reduced |= any(index[axis] == Poly(core.key) for axis in axes)
        elif op == "Not":
            truth = not truth
        elif op not in ("Cast", "Identity"):
            break
    return []


def _is_per_query(core: Core, where: Node, index: Index) -> bool:
    return core.key not in variables_of(core.evaluator.indexer.operand(where, 0, index).index)


def _conjuncts(scope: Scope, name: str, depth: int = 4) -> list[Node]:
    """The nodes of a condition that is an And of tests."""
    node = scope.producer(name)
    if node is None:
        return []
    parts = node.inputs if depth and kind(node) in ("And", "Cast") else ()
    return [node, *(n for t in parts for n in _conjuncts(scope, t.name, depth - 1))]


def _is_as_long(product: Node, values: Poly, keys: Poly) -> bool:
    """Only Einsum can broadcast the axis that it sums over; the others fail instead."""
    return values == keys or (product.op != "Einsum" and values.size is keys.size is None)


def _read_second_product(core: Core, node: Node, element: Element) -> None:
    analysis = core.evaluator.analysis
    contraction = Contraction.of(node, [len(analysis[t.name].dims) for t in node.inputs])
    place = int(arg(node) != element.tensor)
    at = dict(zip(contraction.operands[place], element.index, strict=True))
    summed = [
        entry for label, entry in at.items() if label not in contraction.output and entry != 0
    ]
    if summed != [Poly(core.key)]:
        raise Blocked(node, "it does not sum over the axis that the Softmax normalises")
    keys = analysis[element.tensor].dims[element.index.index(Poly(core.key))]
    if core.sink and keys != core.key.extent:
        raise Blocked(node, "the column that is appended to the scores has a row of V of its own")
    if node.attrs.get("alpha", 1.0) != 1:
        raise Blocked(node, "it also scales the result: export with the factor in a Mul of its own")
    pairs = zip(contraction.operands[1 - place], analysis[arg(node, 1 - place)].dims, strict=True)
    own = []
    for label, dim in pairs:
        if dim != 1 and at.get(label, ZERO) == 0:
            own.append((label, dim))
        elif at.get(label, ZERO) == Poly(core.key) and not _is_as_long(node, dim, core.key.extent):
            raise Blocked(node, "V and K are not known to have the same length")
    if not own:
        raise Blocked(node, "V's head size is 1, which no kernel has: leave this block unfused")
    if len(own) != 1 or own[0][0] not in contraction.output:
        raise Blocked(node, "V does not have exactly one axis of its own")
    core.width = Var("width", own[0][1])
    at[own[0][0]] = Poly(core.width)
    core.v = element_at(analysis, node, 1 - place, contraction, at)
    core.out = Element(result(node), tuple(at.get(label, ZERO) for label in contraction.output))
    core.interior.append(node)
