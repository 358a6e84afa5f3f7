"""Finds the two products around a Softmax, and what happens to the scores between them."""

from __future__ import annotations

from collections.abc import Mapping

from trt_fmha_plugin.graph.scope import Blocked, Node, Scope, arg, kind, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.elements import KEY, Evaluator, Memory
from trt_fmha_plugin.graph.symbolic.indexing import PERMUTATIONS, Element, Indexer
from trt_fmha_plugin.graph.symbolic.poly import ZERO, Poly, Var
from trt_fmha_plugin.graph.symbolic.products import INTEGER_PRODUCTS, PRODUCTS
from trt_fmha_plugin.rewrite.match import reading
from trt_fmha_plugin.rewrite.match.broadcasts import stretches
from trt_fmha_plugin.rewrite.match.core import MAX_STEPS, Core, Unshaped
from trt_fmha_plugin.rewrite.match.probabilities import follow_probabilities
from trt_fmha_plugin.rewrite.match.reading import Term
from trt_fmha_plugin.rewrite.match.scores import SCORE_INPUTS, follow_scores, has_sink
from trt_fmha_plugin.rewrite.normalise.softmax import spelt


def trace(analysis: Analysis, memory: Memory, softmax: Node, splits: Mapping[str, Poly]) -> Core:
    """Raises Blocked, or Refine to ask for one more entry in `splits`."""
    shape = analysis[arg(softmax)].shape
    if not shape:
        raise Unshaped(softmax, "the rank of its input is unknown: run ONNX shape inference first")
    modern = analysis.scope.document.opset >= 13
    axis = softmax.attrs.get("axis", -1 if modern else 1) % len(shape)
    if not modern and any(dim != 1 for dim in shape[axis + 1 :]):
        raise Blocked(softmax, "it normalises over several axes at once")
    keys = shape[axis] - has_sink(analysis, softmax)
    if keys == 1:
        raise Blocked(softmax, "there is only one key")
    key, others, leading, index = Var(KEY, keys), list[Var](), 0, []
    for place, dim in enumerate(shape):
        index.append(Poly(key) if place == axis else _spell(f"axis{place}", dim, splits, others))
        leading = len(others) if place < len(shape) - 3 else leading
    whole = {key}
    core = Core(softmax, key, others, leading, Evaluator(Indexer(analysis, whole), memory))
    core.interior.append(softmax)
    follow_scores(core, Element(arg(softmax), tuple(index)))
    whole.update([*core.query, core.depth])
    follow_probabilities(core, Element(result(softmax), tuple(index)))
    whole.add(core.width)
    _check_private(core)
    core.stretches = stretches(core)
    core.evaluator.stretched.update(core.stretches["q"], core.stretches["k"])
    return core


def weights_values(analysis: Analysis, softmax: Node) -> bool:
    """Whether a product with computed values soon follows, as it does not in a classifier."""
    passes = (*SCORE_INPUTS, "Dropout", "Slice", "Split", "DynamicQuantizeLinear")
    names, steps = {result(softmax)}, 8
    if (found := spelt(analysis.scope, softmax)) and found.values:
        return not analysis[found.values].weight
    if len(analysis[arg(softmax)].shape or ()) > 3:
        # Talking heads mix the probabilities by weights, and local attention shifts them.
        passes, steps = (*passes, *PRODUCTS, "Conv", "Pad"), 16
    for _ in range(steps):
        readers = [node for name in names for node in reading.readers(analysis.scope, name)]
        for node in readers:
            places = (0, 1) if kind(node) in PRODUCTS else INTEGER_PRODUCTS.get(kind(node), ())
            if places and not any(analysis[arg(node, place)].weight for place in places):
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


def _feeds_softmax(scope: Scope, node: Node) -> bool:
    """Whether a node serves only another Softmax, as when two sequences attend to each other."""
    for _ in range(MAX_STEPS):
        readers = reading.readers(scope, result(node))
        if kind(node) not in PERMUTATIONS or len(readers) != 1 or result(node) in scope.outputs:
            break
        (node,) = readers
    return kind(node) == "Softmax"


def _check_private(core: Core) -> None:
    """Nothing outside may need the scores or the probabilities."""
    scope = core.evaluator.analysis.scope
    inside = {id(node) for node in core.interior}
    for node in core.interior[:-1]:
        for name in (tensor.name for tensor in node.outputs if tensor.name):
            if name in scope.outputs:
                raise Blocked(node, "the scores are an output of the graph: export without them")
            for reader in reading.readers(scope, name):
                if id(reader) not in inside and not _feeds_softmax(scope, reader):
                    raise Blocked(reader, "it also reads the scores or the probabilities")
    private = {result(node) for node in core.interior}
    terms = [
        t for t in (*core.terms, *core.gains, *core.output_gains, core.sink) if isinstance(t, Term)
    ]
    for node, name in [(core.interior[-1], core.v.tensor), *((t.node, t.tensor) for t in terms)]:
        if name in private:
            raise Blocked(node, "it combines the scores with themselves")
