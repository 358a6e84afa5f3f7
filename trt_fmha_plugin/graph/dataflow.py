"""The values of a whole model, bodies included: their types, their sources and their readers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, KeysView, Sequence

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.element_types import FLOATS, UNKNOWN, ElementTypes, Types

PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
_FIRST, _EVERY, _SCATTERED = slice(1), slice(None), slice(0, 3, 2)
# The operators that only copy elements, and the inputs from which they take them.
MOVES = {
    **dict.fromkeys(("Cast", "Dropout", "Expand", "Flatten", "Identity", "Reshape"), _FIRST),
    **dict.fromkeys(("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"), _FIRST),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Trilu"), _FIRST),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), _SCATTERED),
    "Concat": _EVERY,
    "TensorScatter": slice(2),
    "Where": slice(1, 3),
}


def data_inputs(node: NodeProto) -> list[str]:
    """A node's inputs, without the shapes, indices and conditions of a move."""
    return [name for name in node.input[MOVES.get(node.op_type, _EVERY)] if name]


def body_results(node: NodeProto, index: int) -> list[str]:
    """What each body of an If, Loop or Scan gives for one of the node's outputs."""
    return [body.output[index - len(node.output)].name for body in protos.subgraphs(node)]


def reach(starts: Iterable[str], step: Callable[[str], Iterable[str]]) -> KeysView[str]:
    """The starts and the values that any number of steps lead to, depth first."""
    found: dict[str, None] = {}
    pending = list(starts)[::-1]
    while pending:
        if (name := pending.pop()) not in found:
            found[name] = None
            pending += list(step(name))[::-1]
    return found.keys()


class Dataflow:
    """Describes a model whose nodes are sorted. Values of two bodies that share a name are renamed.

    It holds the model's own messages, and is out of date once the model changes.
    """

    def __init__(self, model: ModelProto) -> None:
        protos.rename_shadowing(model, siblings=True)
        self.model = model
        # In running order, each node after those of its bodies.
        self.nodes: list[NodeProto] = []
        self.types: dict[str, int] = defaultdict(lambda: UNKNOWN)
        self.producers: dict[str, NodeProto] = {}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        self.initializers: dict[str, TensorProto] = {}
        # The inputs and outputs of the main graph and of the bodies.
        self.borders: set[str] = set()
        # The values that hold only stored numbers, or what is computed from those alone.
        self.stored: set[str] = set()
        # Those of them that come from a matrix.
        self.matrices: set[str] = set()
        self._element_types = ElementTypes(model)
        self._visit(model.graph, {})

    @classmethod
    def of_copy(cls, model: ModelProto) -> Dataflow:
        """For any model, which stays as it is: a sorted copy has its functions inlined."""
        model = protos.inline_functions(model, lambda _: True)
        protos.sort_graph(model.graph)
        return cls(model)

    def floats(self, names: Iterable[str]) -> list[str]:
        """Those that are floating-point tensors of 16 bits or more."""
        return [name for name in names if self.types[name] in FLOATS]

    def varying(self, names: Iterable[str]) -> list[str]:
        """Those floating-point tensors that are not stored."""
        return [name for name in self.floats(names) if name not in self.stored]

    def weight_product_types(self) -> list[int]:
        """The result's type for each product with a weight matrix."""
        return [
            self.types[node.output[0]]
            for node in self.nodes
            if node.op_type in PRODUCTS and self.matrices.intersection(node.input)
        ]

    def op_type(self, name: str) -> str:
        """That of the node that writes a value, or nothing."""
        return self.producers[name].op_type if name in self.producers else ""

    def copied_from(self, name: str) -> Sequence[str]:
        """The values whose elements a move or an If copies into this one."""
        if self.op_type(name) == "If":
            return body_results(self.producers[name], list(self.producers[name].output).index(name))
        return data_inputs(self.producers[name]) if self.op_type(name) in MOVES else ()

    def _visit(self, graph: GraphProto, outer: Types) -> None:
        types = self._element_types.of(graph, outer)
        self.types.update({name: types.get(name, UNKNOWN) for name in protos.defined_names(graph)})
        self.initializers.update({tensor.name: tensor for tensor in graph.initializer})
        self.stored.update(tensor.name for tensor in graph.initializer)
        self.matrices.update(tensor.name for tensor in graph.initializer if _is_matrix(tensor))
        self.borders.update(value.name for value in (*graph.input, *graph.output))
        for node in graph.node:
            for body in protos.subgraphs(node):
                self._visit(body, types)
            self.nodes.append(node)
            self.producers.update(dict.fromkeys(filter(None, node.output), node))
            for name in filter(None, node.input):
                self.readers[name].append(node)
            if self.stored.issuperset(_sources(node)):
                self.stored.update(filter(None, node.output))
                is_matrix = any(_is_matrix(attribute.t) for attribute in node.attribute)
                if is_matrix or not self.matrices.isdisjoint(node.input):
                    self.matrices.update(filter(None, node.output))


def _is_matrix(tensor: TensorProto) -> bool:
    return sum(size > 1 for size in tensor.dims) > 1


def _sources(node: NodeProto) -> Iterator[str]:
    """A lookup in a table gives activations, but a reshaped weight is still a weight."""
    if node.op_type in ("Expand", "Reshape", "Slice", "Split", "Tile"):
        yield node.input[0]
    elif node.op_type != "ConstantOfShape":
        yield from protos.reads(node)
