"""The editor: each graph or control-flow body, and the edits waiting for it.

Edits add nodes and give existing names new producers. They reach the model at `write`, so a block
that fails halfway leaves only nodes that nothing reads. The next pass opens a new `Document`.
Nodes are read through onnx-graphsurgeon, but stay in the model, since its exporter drops fields.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter
from onnx_graphsurgeon.importers.onnx_importer import OnnxImporter
from onnx_graphsurgeon.logger import G_LOGGER

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.element_types import ElementTypes, Types
from trt_fmha_plugin.graph.external_data import byte_size, is_external
from trt_fmha_plugin.graph.onnx_io import read_tensor
from trt_fmha_plugin.graph.writing import depth_first, keep, store_nodes

# Each axis is a number, a name or None. A shape of None leaves the rank open too.
Shape = Sequence[int | str | None] | None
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


class Node(gs.Node):
    """How graphsurgeon sees a node. Its tensors are only names, and `Scope` has its bodies."""

    def __init__(self, proto: NodeProto) -> None:
        # Graphsurgeon takes every string for UTF-8, but plugins keep raw bytes in them.
        readable = [
            helper.make_attribute(a.name, a.s.decode(errors="replace")) if a.s else a
            for a in proto.attribute
            if not a.HasField("g")
        ]
        with G_LOGGER.suppress():
            attrs = OnnxImporter.import_attributes(readable, {}, {}, None, None)
        tensors = (list(map(gs.Variable, names)) for names in (proto.input, proto.output))
        self.proto = proto
        super().__init__(proto.op_type, proto.name, attrs, *tensors, proto.domain or None)

    @property
    def name(self) -> str:
        """The one field that can be changed here."""
        return str(self.proto.name)

    @name.setter
    def name(self, name: str) -> None:
        if name != self.proto.name:
            self.proto.name = name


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


class Document:
    """What the scopes of one model share. `folder` holds its external data."""

    def __init__(self, model: ModelProto, folder: Path | None = None) -> None:
        self.model = model
        self.folder = folder
        self.opset = protos.standard_opset(model) or onnx.defs.onnx_opset_version()
        # The main graph and every body in it, each before its own bodies.
        self.scopes: list[Scope] = []
        self.taken: set[str] = set()
        self._serial = itertools.count()
        self.root = Scope(self, None, model.graph, None)

    @functools.cached_property
    def external_bytes(self) -> int:
        """The size of the weights that lie in files of their own."""
        return sum(map(byte_size, filter(is_external, protos.all_tensors(self.model))))

    @functools.cached_property
    def element_types(self) -> ElementTypes:
        return ElementTypes(self.model)

    def fresh_name(self, hint: str, prefix: str = "fmha") -> str:
        """A name that no node or tensor of the model has."""
        while (name := f"{prefix}/{hint}_{next(self._serial)}") in self.taken:
            pass
        return name


class Scope:
    """Finds producers, readers and constants by name, looking outward where a body does.

    `graph` is not read. It stays for programs that were written against release 0.1.0.
    """

    def __init__(
        self, document: Document, graph: object, proto: GraphProto, parent: Scope | None
    ) -> None:
        document.scopes.append(self)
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
        # By the id of a Node, and the name of its attribute.
        self.bodies: dict[int, dict[str, Scope]] = {}
        self.added: list[NodeProto] = []
        self._given = protos.given_names(proto)
        self._originals = {id(node): node for node in proto.node}
        # The nodes that have a place. The others run where they are first read.
        self._placed = list(self._originals.values())
        self._removed: set[int] = set()
        self._views: dict[int, Node] = {}
        self._producers: dict[str, NodeProto] = {}
        self._replaced: dict[str, NodeProto] = {}
        self._new_tensors: dict[str, TensorProto] = {}
        self._old_inputs: set[str] = set()
        for node in self._placed:
            self._open(node)
        self._producers.pop("", None)
        document.taken.update(self._given, self._producers, (node.name for node in self._placed))

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The live nodes in running order."""
        return list(map(self._view, self._running_order(self._all_reads())))

    @functools.cached_property
    def readers(self) -> dict[str, list[Node]]:
        """By name, the live nodes that read it, or whose bodies do."""
        readers = defaultdict(list)
        for node in self.nodes:
            for name in self._reads(node.proto):
                readers[name].append(node)
        return readers

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        """By name, the place of its producer in `nodes`."""
        return {x.name: place for place, node in enumerate(self.nodes) for x in node.outputs}

    @functools.cached_property
    def types(self) -> Types:
        """The element type of each value that the graph had. Its nodes must be sorted."""
        return self.document.element_types.of(self.proto, self.parent.types if self.parent else {})

    def index(self) -> None:
        """Makes `nodes`, `readers` and `positions` show the edits so far. `write` does so too."""
        for name in ("nodes", "readers", "positions"):
            vars(self).pop(name, None)

    def owner(self, name: str) -> Scope:
        """The innermost scope that defines a name."""
        mine = name in self._producers or name in self._given or name in self.stored
        return self if mine or self.parent is None else self.parent.owner(name)

    def producer(self, name: str) -> Node | None:
        """The node that writes a name, unless the name has been given a replacement."""
        owner = self.owner(name)
        node = None if name in owner._replaced else owner._producers.get(name)
        return None if node is None else owner._view(node)

    def original(self, name: str) -> str:
        """The tensor that a name copies through Identity nodes, as exporters share weights."""
        while (node := self.producer(name)) is not None and kind(node) == "Identity":
            name = arg(node)
        return name

    def is_used(self, name: str) -> bool:
        """Whether a node reads the tensor, or the graph gives it out."""
        return bool(name and (self.readers.get(name) or name in self.outputs))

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
        """Whether the graph had the node."""
        return id(node.proto) in self._originals

    def proto_of(self, node: Node) -> NodeProto:
        """The node as protobuf."""
        return node.proto

    def bodies_of(self, node: NodeProto) -> list[Scope]:
        """The bodies of a node that `visit` gave."""
        return list(self.bodies.get(id(self._views.get(id(node))), {}).values())

    def visit(self) -> Iterator[NodeProto]:
        """Every node that the graph had, to change in place. Those added meanwhile run with it."""
        placed: list[NodeProto] = []
        for node in self._originals.values():
            start = len(self.added)
            yield node
            placed += (node, *self.added[start:])
        self._placed = placed

    def add(self, node: NodeProto) -> NodeProto:
        """Adds a node, which is from now on the producer of its outputs."""
        self.added.append(node)
        self._producers.update((name, node) for name in node.output if name)
        return node

    def add_node(
        self, op: str, inputs: Sequence[str], outputs: int = 1, domain: str = "", /, **attrs: Any
    ) -> Node:
        """Adds a node with fresh output names."""
        names = [self.document.fresh_name(op) for _ in range(outputs)]
        return self._view(self.add(make_node(op, inputs, names, domain, attrs)))

    def add_constant(self, array: NDArray[Any]) -> str:
        """Adds a stored tensor."""
        name = self.document.fresh_name("constant")
        self.stored[name] = self._new_tensors[name] = onnx.numpy_helper.from_array(array, name)
        return name

    def name_result(self, node: NodeProto, position: int, name: str) -> str:
        """Gives an output of a node a new name; at the position after the last, adds one."""
        node.output[position : position + 1] = [name]
        self._producers[name] = node
        return name

    def remove(self, node: NodeProto) -> None:
        """Lets a node go once nothing reads it, even without `prune`."""
        self._removed.add(id(node))

    def redefine(self, names: Mapping[str, str]) -> None:
        """Makes each old name a copy of a new one from the next `index` on."""
        self._producers.update(self._copies(names))

    def restore(self, node: Node) -> None:
        """Undoes `redefine` for the outputs of a node."""
        self._producers.update((name, node.proto) for name in node.proto.output if name)

    def replace(self, names: Mapping[str, str]) -> None:
        """Makes each name, old or not, a copy of a new one when the graph is written."""
        self._replaced.update(self._copies(names))

    def add_input(self, name: str, dtype: int, shape: Shape) -> str:
        """Gives the graph a last input. Raises InputError if the model uses that name."""
        if name in self.document.taken and name not in self._old_inputs:
            raise InputError(f"the model already has something named {name!r}: rename that")
        self.proto.input.append(helper.make_tensor_value_info(name, dtype, shape))
        self.declared[name] = self.proto.input[-1]
        self._old_inputs.discard(name)
        self._given.add(name)
        self.document.taken.add(name)
        return name

    def remove_input(self, name: str) -> None:
        """By `write`, it must have a replacement or a default, or no live reader."""
        keep(self.proto.input, lambda value: value.name != name)
        self._old_inputs.add(name)

    def add_output(self, name: str, dtype: int, shape: Shape) -> None:
        """Makes a tensor the graph's last output. `replace` can give it a name of its own."""
        self.proto.output.append(helper.make_tensor_value_info(name, dtype, shape))
        self.outputs.append(name)

    def remove_output(self, name: str) -> None:
        """What only this output needed is dead."""
        keep(self.proto.output, lambda value: value.name != name)
        self.outputs = [other for other in self.outputs if other != name]

    def write(self, *, prune: bool = True) -> None:
        """Stores the edits of this scope and its bodies, and drops whatever is dead.

        Without `prune`, the dead nodes and weights that the graph came with stay. The clean-ups
        of graphsurgeon and onnx-ir do not serve: each exports a new model, with copied weights.
        """
        for bodies in self.bodies.values():
            for body in bodies.values():
                body.write(prune=prune)
        if not (prune or self.added or self._removed or self._old_inputs):
            return
        self._producers.update(self._replaced)
        self.index()
        reads = self._all_reads()
        kept = [] if prune else [x for k, x in self._originals.items() if k not in self._removed]
        order = self._running_order(reads, kept)
        fixed = {*self.outputs, *(value.name for value in self.proto.input)}
        fixed.update(*(reads[id(node)] for node in order if id(node) in self._originals))
        used = fixed.union(*(reads[id(node)] for node in order if id(node) not in self._originals))
        if lost := used & self._old_inputs - self._producers.keys() - self.stored.keys():
            raise RuntimeError(f"the edits removed the input {min(lost)!r}, which is still read")
        if prune:
            made = {name for node in order for name in node.output}
            keep(self.proto.initializer, lambda tensor: tensor.name in used)
            keep(self.proto.value_info, lambda value: value.name in used or value.name in made)
        store_nodes(self.proto, order, self._originals, fixed)
        if tensors := [tensor for name, tensor in self._new_tensors.items() if name in used]:
            self.proto.initializer.extend(tensors)
            # Before version 4, every initializer had to be an input as well.
            self.document.model.ir_version = max(self.document.model.ir_version, 4)

    def _open(self, node: NodeProto) -> None:
        for name in node.output[:]:
            self._producers[name] = node
        if node.op_type == "Constant" and (tensor := _constant_of(node)) is not None:
            self.stored[node.output[0]] = tensor
            return
        for number, graph in enumerate(protos.subgraphs(node)):
            body = Scope(self.document, None, graph, self)
            body.holder = self._view(node)
            key = next((a.name for a in node.attribute if a.g is graph), str(number))
            self.bodies.setdefault(id(body.holder), {})[key] = body

    def _view(self, node: NodeProto) -> Node:
        if id(node) not in self._views:
            self._views[id(node)] = Node(node)
        return self._views[id(node)]

    def _copies(self, names: Mapping[str, str]) -> Iterator[tuple[str, NodeProto]]:
        for old, new in names.items():
            self.added.append(
                helper.make_node("Identity", [new], [old], self.document.fresh_name("copy"))
            )
            yield old, self.added[-1]

    def _reads(self, node: NodeProto) -> list[str]:
        if self.bodies and self.bodies_of(node):
            return sorted(protos.reads(node))
        return list(dict.fromkeys(filter(None, node.input[:])))

    def _all_reads(self) -> dict[int, list[str]]:
        return {id(node): self._reads(node) for node in (*self._originals.values(), *self.added)}

    def _running_order(
        self, reads: Mapping[int, list[str]], kept: Iterable[NodeProto] = ()
    ) -> list[NodeProto]:
        """The nodes that `kept` and the outputs need, each after its inputs."""
        producers = self._producers
        sources = {key: [producers[x] for x in reads[key] if x in producers] for key in reads}
        last = [producers[name] for name in self.outputs if name in producers]
        live = depth_first([*kept, *last], sources)
        placed = (node for node in self._placed if id(node) in live)
        return list(depth_first([*placed, *last], sources).values())


def make_node(
    op: str, inputs: Sequence[str], outputs: Sequence[str], domain: str, attrs: dict[str, Any]
) -> NodeProto:
    """A node named after its first output. It takes graphsurgeon's attributes too."""
    node = helper.make_node(op, inputs, outputs, outputs[0], domain=domain or None)
    node.attribute.extend(OnnxExporter.export_attributes(attrs))
    return node


def _constant_of(node: NodeProto) -> TensorProto | None:
    if node.domain not in protos.STANDARD_DOMAINS or not node.attribute:
        return None
    attribute = node.attribute[0]
    if attribute.HasField("t"):
        tensor: TensorProto = attribute.t
        return tensor
    if dtype := _LISTED_CONSTANTS.get(attribute.name.removesuffix("s")):
        value = helper.get_attribute_value(attribute)
        return onnx.numpy_helper.from_array(np.array(value, dtype))
    return None
