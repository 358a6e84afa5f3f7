"""One graph or control-flow body, as onnx-graphsurgeon nodes, and the edits waiting for it.

Edits only add nodes and give existing names new producers. Nothing reaches the protobuf until
`write`, so a block that fails halfway leaves nodes that nothing reads, and untouched nodes keep
the fields that graphsurgeon's exporter would drop.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter
from onnx_graphsurgeon.logger import G_LOGGER

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.external_data import byte_size, is_external
from trt_fmha_plugin.graph.onnx_io import read_tensor

Node: TypeAlias = gs.Node
# TensorRT Model Optimizer's spellings of Q and DQ nodes. TensorRT's parser ignores the domain.
_QUANTISERS = {
    f"{prefix}{op}": op
    for prefix in ("trt.", "TRT_FP8", "trt.TRT_FP8")
    for op in ("QuantizeLinear", "DequantizeLinear")
}
_LISTED_CONSTANTS = {"value_int": np.int64, "value_float": np.float32}


class Blocked(Exception):
    """A block cannot be fused because of `node`."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


def arg(node: Node, position: int = 0) -> str:
    """The name of an input; empty if it is absent."""
    return str(node.inputs[position].name) if position < len(node.inputs) else ""


def result(node: Node, position: int = 0) -> str:
    """The name of an output; empty if it is absent."""
    return str(node.outputs[position].name) if position < len(node.outputs) else ""


def kind(node: Node) -> str:
    """The operator, with its domain in front unless that is the standard one."""
    standard = (node.domain or "") in protos.STANDARD_DOMAINS
    name = str(node.op) if standard else f"{node.domain}.{node.op}"
    return _QUANTISERS.get(name, name)


def title(node: Node) -> str:
    """How the report refers to a node."""
    return str(node.name) or result(node)


@contextlib.contextmanager
def _without_binary_strings(model: ModelProto) -> Iterator[None]:
    """Graphsurgeon takes every string attribute for UTF-8, but plugins keep raw bytes in them."""
    binary = [
        (attribute, attribute.s)
        for node in protos.all_nodes(model)
        for attribute in node.attribute
        if attribute.s.decode(errors="ignore").encode() != attribute.s
    ]
    for attribute, data in binary:
        attribute.s = data.decode(errors="replace").encode()
    try:
        yield
    finally:
        for attribute, data in binary:
            attribute.s = data


class Document:
    """What the scopes of one model share."""

    def __init__(self, model: ModelProto, folder: Path | None) -> None:
        self.model = model
        self.folder = folder
        self.opset = protos.standard_opset(model) or onnx.defs.onnx_opset_version()
        self._taken = protos.given_names(model.graph)
        for node in protos.walk(model.graph.node):
            self._taken.update([node.name], node.output)
            self._taken.update(*map(protos.given_names, protos.subgraphs(node)))
        self._serial = itertools.count()
        with G_LOGGER.suppress(), _without_binary_strings(model):
            self.root = Scope(self, gs.import_onnx(model), model.graph, None)

    @functools.cached_property
    def external_bytes(self) -> int:
        """The size of the weights that lie in files of their own."""
        return sum(map(byte_size, filter(is_external, protos.all_tensors(self.model))))

    def fresh_name(self, hint: str) -> str:
        """A name that no node or tensor of the model has."""
        names = (f"fmha/{hint}_{serial}" for serial in self._serial)
        return next(name for name in names if name not in self._taken)


class Scope:
    """Finds producers, readers and constants by name, looking outward where a body does."""

    def __init__(
        self, document: Document, graph: gs.Graph, proto: GraphProto, parent: Scope | None
    ) -> None:
        self.document = document
        self.proto = proto
        self.parent = parent
        # The node whose body this is.
        self.holder: Node | None = None
        self.outputs = [value.name for value in proto.output]
        self.declared = {v.name: v for v in (*proto.value_info, *proto.output, *proto.input)}
        self.stored = {tensor.name: tensor for tensor in proto.initializer}
        # From IR 4 on, an initializer that is also an input is only a default.
        overridable = document.model.ir_version >= 4
        self.defaults = {v.name for v in proto.input if overridable and v.name in self.stored}
        self.bodies: dict[int, dict[str, Scope]] = {}
        self._given = protos.given_names(proto)
        self._protos: dict[int, NodeProto] = {}
        self._producers: dict[str, Node] = {}
        self._replaced: dict[str, Node] = {}
        self._new_tensors: dict[str, TensorProto] = {}
        self._originals: list[Node] = list(graph.nodes)
        for node, node_proto in zip(self._originals, proto.node, strict=True):
            self._protos[id(node)] = node_proto
            self._producers.update((name, node) for name in node_proto.output if name)
            if kind(node) == "Constant" and (tensor := _constant_of(node_proto)) is not None:
                self.stored[result(node)] = tensor
            for attribute in node_proto.attribute:
                if attribute.HasField("g"):
                    body = Scope(document, node.attrs[attribute.name], attribute.g, self)
                    body.holder = node
                    self.bodies.setdefault(id(node), {})[attribute.name] = body
        self.index()

    def index(self) -> None:
        """Lists the live nodes in running order, with their readers."""
        live = self._live()
        rank = {id(node): position for position, node in enumerate(self._originals)}
        # Depth-first order from the model's own order places new nodes where they are first read.
        originals = sorted((n for n in live if id(n) in rank), key=lambda node: rank[id(node)])
        self.nodes = self._live(originals)
        self.readers: dict[str, list[Node]] = defaultdict(list)
        self.positions: dict[str, int] = {}
        for position, node in enumerate(self.nodes):
            for name in self._reads(node):
                self.readers[name].append(node)
            self.positions.update((tensor.name, position) for tensor in node.outputs)

    def owner(self, name: str) -> Scope:
        """The innermost scope that defines a name."""
        mine = name in self._producers or name in self._given or name in self.stored
        return self if mine or self.parent is None else self.parent.owner(name)

    def producer(self, name: str) -> Node | None:
        """The node that writes a name, unless the name has been given a replacement."""
        owner = self.owner(name)
        return None if name in owner._replaced else owner._producers.get(name)

    def constant(self, name: str) -> TensorProto | None:
        """The stored tensor of this name, if its values are fixed and can be read."""
        owner = self.owner(name)
        tensor = owner.stored.get(name)
        if tensor is None or name in owner.defaults:
            return None
        return None if is_external(tensor) and self.document.folder is None else tensor

    def read(self, tensor: TensorProto) -> NDArray[Any]:
        """The values of a stored tensor."""
        return read_tensor(tensor, self.document.folder)

    def is_original(self, node: Node) -> bool:
        """Whether the source model has the node."""
        return id(node) in self._protos

    def proto_of(self, node: Node) -> NodeProto:
        """The node as protobuf."""
        original = self._protos.get(id(node))
        return OnnxExporter.export_node(node) if original is None else original

    def add_node(
        self, op: str, inputs: Sequence[str], outputs: int = 1, domain: str = "", /, **attrs: Any
    ) -> Node:
        """Adds a node with fresh output names."""
        names = [self.document.fresh_name(op) for _ in range(outputs)]
        node = _make_node(op, names[0], inputs, names, domain, attrs)
        self._producers.update(dict.fromkeys(names, node))
        return node

    def add_constant(self, array: NDArray[Any]) -> str:
        """Adds a stored tensor."""
        name = self.document.fresh_name("constant")
        self.stored[name] = self._new_tensors[name] = onnx.numpy_helper.from_array(array, name)
        return name

    def redefine(self, names: Mapping[str, str]) -> None:
        """Makes each old name a copy of a new one from the next `index` on."""
        self._producers.update(self._copies(names))

    def restore(self, node: Node) -> None:
        """Undoes `redefine` for the outputs of a node."""
        self._producers.update((tensor.name, node) for tensor in node.outputs if tensor.name)

    def replace(self, names: Mapping[str, str]) -> None:
        """Makes each old name a copy of a new one when the graph is written."""
        self._replaced.update(self._copies(names))

    def write(self) -> None:
        """Stores the edits of this scope and its bodies, and drops whatever is dead."""
        for bodies in self.bodies.values():
            for body in bodies.values():
                body.write()
        self._producers.update(self._replaced)
        self.index()
        order = [self._protos.get(id(node)) for node in self.nodes]
        renamed = self._copies_to_elide()
        for position, node in enumerate(self.nodes):
            if order[position] is None and renamed.get(arg(node)) != result(node):
                order[position] = added = self.proto.node.add()
                added.CopyFrom(OnnxExporter.export_node(node))
                for names in (added.input, added.output):
                    names[:] = [renamed.get(name, name) for name in names]
        rank = {id(node): position for position, node in enumerate(order) if node is not None}
        self.proto.node.sort(key=lambda node: rank.get(id(node), len(order)))
        del self.proto.node[len(rank) :]

        used = {*self.readers, *self.outputs, *(value.name for value in self.proto.input)}
        _keep(self.proto.initializer, lambda tensor: tensor.name in used)
        self.proto.initializer.extend(t for name, t in self._new_tensors.items() if name in used)
        _keep(self.proto.value_info, lambda v: v.name in used or v.name in self.positions)

    def _copies(self, names: Mapping[str, str]) -> Iterator[tuple[str, Node]]:
        for old, new in names.items():
            yield (
                old,
                _make_node("Identity", self.document.fresh_name("copy"), [new], [old], "", {}),
            )

    def _copies_to_elide(self) -> dict[str, str]:
        """New tensors that can take the name of their copy."""
        in_bodies = {name for n in self.nodes if id(n) in self.bodies for name in self._reads(n)}
        renamed: dict[str, str] = {}
        for node in self.nodes:
            if node.op == "Identity" and id(node) not in self._protos:
                source = self._producers.get(arg(node))
                new = source is not None and id(source) not in self._protos
                if new and source.op != "Identity" and arg(node) not in in_bodies:  # type: ignore[union-attr]
                    renamed.setdefault(arg(node), result(node))
        return renamed

    def _reads(self, node: Node) -> list[str]:
        if id(node) in self.bodies:
            return sorted(protos.reads(self._protos[id(node)]))
        return list(dict.fromkeys(tensor.name for tensor in node.inputs if tensor.name))

    def _live(self, first: Iterable[Node] = ()) -> list[Node]:
        """The nodes that `first` and the outputs need, each after its inputs."""
        producers = self._producers
        roots = [*first, *(producers[name] for name in self.outputs if name in producers)]
        stack = [(node, False) for node in reversed(roots)]
        finished: dict[int, bool] = {}
        order = []
        while stack:
            node, ready = stack.pop()
            if ready:
                finished[id(node)] = True
                order.append(node)
            elif id(node) not in finished:
                finished[id(node)] = False
                stack.append((node, True))
                stack += [(producers[n], False) for n in self._reads(node)[::-1] if n in producers]
            elif not finished[id(node)]:
                raise RuntimeError(f"the edits made a cycle through {title(node)!r}")
        return order


def _make_node(
    op: str,
    name: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    domain: str,
    attrs: dict[str, Any],
) -> Node:
    reads, writes = ([gs.Variable(name) for name in names] for names in (inputs, outputs))
    return gs.Node(op, name, attrs, reads, writes, domain or None)


def _constant_of(node: NodeProto) -> TensorProto | None:
    attribute = node.attribute[0]
    if attribute.HasField("t"):
        tensor: TensorProto = attribute.t
        return tensor
    if dtype := _LISTED_CONSTANTS.get(attribute.name.removesuffix("s")):
        value = onnx.helper.get_attribute_value(attribute)
        return onnx.numpy_helper.from_array(np.array(value, dtype))
    return None


def _keep(entries: Any, wanted: Callable[[Any], bool]) -> None:
    """Filters a repeated protobuf field in place, without copying what stays."""
    entries.sort(key=lambda entry: not wanted(entry))
    del entries[sum(map(wanted, entries)) :]
