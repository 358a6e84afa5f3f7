"""How the editor orders nodes and puts them into a graph, without copying those that stay."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from onnx import GraphProto, NodeProto

from trt_fmha_plugin.graph import protos


def depth_first(
    roots: Sequence[NodeProto], sources: Mapping[int, list[NodeProto]]
) -> dict[int, NodeProto]:
    """The roots and all that they need, each after its sources. Both mappings are by id."""
    stack = list(reversed(roots))
    waiting: set[int] = set()
    order: dict[int, NodeProto] = {}
    while stack:
        key = id(node := stack.pop())
        missing = [source for source in sources[key] if id(source) not in order]
        if not missing:
            order[key] = node
        elif key in waiting:
            raise RuntimeError(f"the edits made a cycle through {protos.label(node)}")
        else:
            waiting.add(key)
            stack += (node, *reversed(missing))
    return order


def store_nodes(
    graph: GraphProto, order: Sequence[NodeProto], originals: Container[int], fixed: Container[str]
) -> None:
    """Leaves just these nodes in the graph. `originals` are the ids of those that it has.

    A new tensor takes the name of its new Identity, which goes, unless its own name is `fixed`.
    """
    added = [node for node in order if id(node) not in originals]
    made = {name for node in added if node.op_type != "Identity" for name in node.output}
    renamed = {
        node.input[0]: node.output[0]
        for node in reversed(added)
        if node.op_type == "Identity" and node.input[0] in made and node.input[0] not in fixed
    }
    stored = []
    for node in order:
        if id(node) in originals:
            stored.append(node)
        elif node.op_type != "Identity" or renamed.get(node.input[0]) != node.output[0]:
            graph.node.append(node)
            stored.append(graph.node[-1])
            for names in (stored[-1].input, stored[-1].output):
                if not renamed.keys().isdisjoint(names):
                    names[:] = [renamed.get(name, name) for name in names]
    rank = {id(node): position for position, node in enumerate(stored)}
    graph.node.sort(key=lambda node: rank.get(id(node), len(rank)))
    del graph.node[len(rank) :]


def keep(entries: Any, wanted: Callable[[Any], bool]) -> None:
    """Filters a repeated protobuf field in place."""
    entries.sort(key=lambda entry: not wanted(entry))
    del entries[sum(map(wanted, entries)) :]
