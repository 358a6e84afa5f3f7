"""Finds the KV caches of a model, as pairs of past and present, by what the graph does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from onnx import ModelProto, NodeProto

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.dataflow import MOVES, Dataflow, data_inputs, reach
from trt_fmha_plugin.graph.paged import read_paged
from trt_fmha_plugin.ops import operators

# The operators that can add tokens to a cache, beside those that attend to it as well.
_UPDATES = ("Concat", "ScatterElements", "ScatterND", "TensorScatter", operators.KV_APPEND)
# By domain and operator, the input that holds the past of each output that is a present.
_PASTS = {
    ("", "Attention"): {1: 4, 2: 5},
    ("com.microsoft", "Attention"): {1: 4},
    ("com.microsoft", "GroupQueryAttention"): {1: 3, 2: 4},
    ("com.microsoft", "MultiHeadAttention"): {1: 6, 2: 7},
}


@dataclass(frozen=True)
class Cache:
    """An input of the model, and the output that the caller passes to it in the next step."""

    past: str
    present: str
    # The nodes that add tokens. A cache of cross attention has none.
    updates: tuple[NodeProto, ...]
    # The values on the way from the past to the present, and those two.
    values: frozenset[str]


def find_caches(flow: Dataflow) -> list[Cache]:
    """The pairs, in the order of the outputs. Caches of keys and of values are separate ones."""
    inputs = {value.name for value in flow.model.graph.input} - flow.stored
    outputs = [value.name for value in flow.model.graph.output]
    operands = [name for node in flow.nodes for name in _attended(flow, node)]
    attended = reach(operands, lambda name: _made_from(flow, name))
    sources = {name: reach([name], lambda value: _earlier(flow, value)) for name in outputs}
    caches = []
    for present in outputs:
        # New tokens may be inputs too, but an update takes the past first.
        for past in [x for x in sources[present] if x in inputs and x in attended][:1]:
            values = _between(flow, past, sources[present])
            updates = tuple(flow.producers[x] for x in sorted(values) if _is_update(flow, x))
            if updates and any(node.output[0] in attended or _pasts(node) for node in updates):
                caches.append(Cache(past, present, updates, frozenset(values)))
    pasts, presents = {cache.past for cache in caches}, {cache.present for cache in caches}
    # Attention reads its probabilities too, which some exports return.
    unpaired = {
        name: values
        for name, values in sources.items()
        if name not in presents and "Softmax" not in map(flow.op_type, values)
    }
    caches += _cross_caches(flow, inputs - pasts, unpaired)
    return sorted(caches, key=lambda cache: outputs.index(cache.present))


def static_caches(fused: ModelProto) -> dict[str, str]:
    """The present of each past that the original of a rewritten model is fed with room to spare."""
    if paged := read_paged(fused):
        return {past: paged.pools[past] for past in paged.static}
    if not any(map(protos.is_kv_append, protos.all_nodes(fused))):
        return {}
    caches = find_caches(Dataflow.of_copy(fused))
    return {
        cache.past: cache.present
        for cache in caches
        if any(map(protos.is_kv_append, cache.updates))
    }


def _pasts(node: NodeProto) -> dict[int, int]:
    """For each output that is the present of one of the node's inputs, that input."""
    if protos.is_kv_append(node):
        spec = operators.KvAppendSpec.from_attributes(protos.attributes(node))
        return {index: spec.inputs.index(name) for index, name in enumerate(spec.caches)}
    domain = "" if node.domain in protos.STANDARD_DOMAINS else node.domain
    places = _PASTS.get((domain, node.op_type), {})
    return {output: place for output, place in places.items() if place < len(node.input)}


def _is_update(flow: Dataflow, name: str) -> bool:
    return flow.op_type(name) in _UPDATES or flow.op_type(name).endswith("Attention")


def _earlier(flow: Dataflow, name: str) -> Sequence[str]:
    """The values whose elements this one still holds."""
    if (node := flow.producers.get(name)) and (places := _pasts(node)):
        index = list(node.output).index(name)
        return [node.input[places[index]]] if index in places else []
    return flow.copied_from(name)


def _between(flow: Dataflow, past: str, sources: Set[str]) -> Set[str]:
    earlier = {name: _earlier(flow, name) for name in sources}
    return reach([past], lambda name: (x for x in sources if name in earlier[x]))


def _attended(flow: Dataflow, node: NodeProto) -> list[str]:
    """The queries, keys and values that a node takes, if it can be part of attention."""
    if protos.is_attention(node):
        roles = operators.AttentionSpec.from_attributes(protos.attributes(node)).inputs
        return [x for role, x in zip(roles, node.input, strict=False) if role in operators.HOLDERS]
    if node.op_type.endswith("Attention"):
        return [*node.input[:3], *(node.input[place] for place in _pasts(node).values())]
    is_product = node.op_type in ("Einsum", "MatMul") and flow.stored.isdisjoint(node.input)
    return list(node.input) if is_product else []


def _made_from(flow: Dataflow, name: str) -> Sequence[str]:
    """As `_earlier`, and through what scales, rotates or rounds keys on their way."""
    op_type = flow.op_type(name)
    if op_type in ("Add", "Div", "Mul", "Neg", "Sub") or op_type.endswith("uantizeLinear"):
        return list(flow.producers[name].input)
    return _earlier(flow, name)


def _cross_caches(
    flow: Dataflow, inputs: set[str], sources: Mapping[str, Set[str]]
) -> Iterator[Cache]:
    """In a merged decoder, one branch attends to an input where the other computes an output.

    No value joins the two, so they are paired by the order in which the branches attend to them.
    """

    def copies(name: str) -> Set[str]:
        return reach([name], lambda value: _scaled_from(flow, value))

    for node in flow.nodes:
        if node.op_type != "If":
            continue
        presents = {x: values for x, values in sources.items() if values & set(node.output)}
        first, second = (
            [copies(x) for inner in protos.walk(body.node) for x in _attended(flow, inner)]
            for body in protos.subgraphs(node)
        )
        for reading, writing in ((first, second), (second, first)):
            read = [x for values in reading for x in sorted(values & inputs)]
            computed = [set(filter(flow.op_type, values)) for values in writing]
            written = [x for values in computed for x in presents if values & presents[x]]
            pasts, outputs = list(dict.fromkeys(read)), list(dict.fromkeys(written))
            if len(pasts) == len(outputs):
                for past, present in zip(pasts, outputs, strict=True):
                    values = _between(flow, past, presents[present]) | {present}
                    yield Cache(past, present, (), frozenset(values))


def _scaled_from(flow: Dataflow, name: str) -> list[str]:
    """The activations of which this one is a copy, or a multiple."""
    if flow.op_type(name) in MOVES:
        return flow.varying(data_inputs(flow.producers[name]))
    return flow.varying(flow.producers[name].input) if flow.op_type(name) == "Mul" else []
