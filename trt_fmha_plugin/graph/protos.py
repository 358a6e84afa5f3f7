"""Walks over ONNX graphs that reach into If, Loop and Scan bodies and local functions."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import onnx
import onnx.inliner
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops import operators

STANDARD_DOMAINS = ("", "ai.onnx")
_GRAPHS = AttributeProto.GRAPHS
# A domain, a name and an overload.
FunctionId = tuple[str, str, str]


def label(node: NodeProto) -> str:
    """How a message refers to a node."""
    return f"{node.op_type} node {node.name or next(iter(node.output), '')!r}"


def attributes(node: NodeProto) -> dict[str, Any]:
    """A node's attributes as Python values."""
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


def standard_opset(model: ModelProto) -> int | None:
    """The version of the standard operators that the model imports."""
    return next((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), None)


@functools.cache
def schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """The definition of a standard operator at that opset, if there is one."""
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def is_plugin(node: NodeProto) -> bool:
    """Whether the node is one of this package's operators."""
    return bool(node.domain == operators.DOMAIN and node.op_type.startswith("Fmha"))


def is_attention(node: NodeProto) -> bool:
    """Whether the node is an FmhaAttention."""
    return is_plugin(node) and node.op_type == operators.ATTENTION


def is_kv_append(node: NodeProto) -> bool:
    """Whether the node is an FmhaKvAppend."""
    return is_plugin(node) and node.op_type == operators.KV_APPEND


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The bodies of one node."""
    for attribute in node.attribute or ():
        if attribute.HasField("g"):
            yield attribute.g
        elif attribute.type == _GRAPHS:
            yield from attribute.graphs


def walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those of their bodies at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from walk(graph.node)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Every node of the model, its bodies and its functions."""
    yield from walk(model.graph.node)
    for function in model.functions:
        yield from walk(function.node)


def all_graphs(model: ModelProto) -> list[GraphProto]:
    """The main graph, and every body in it or in a function."""
    return [model.graph, *(body for node in all_nodes(model) for body in subgraphs(node))]


def all_names(model: ModelProto) -> set[str]:
    """Every name of a node or a value."""
    names = {name for node in all_nodes(model) for name in (node.name, *node.output)}
    return names.union(*map(given_names, all_graphs(model)))


def fresh_names(prefix: str, taken: set[str]) -> Iterator[str]:
    """Numbered names that are not in `taken`, to which each is added."""
    for number in itertools.count():
        if (name := f"{prefix}_{number}") not in taken:
            taken.add(name)
            yield name


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every stored tensor: initializers and attributes, dense and sparse, at any depth."""
    stored = [a for function in model.functions for a in function.attribute_proto]
    for node in all_nodes(model):
        stored += node.attribute
    sparse = []
    for graph in all_graphs(model):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for attribute in stored:
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
        yield from attribute.tensors
        sparse += attribute.sparse_tensors
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def given_names(graph: GraphProto | FunctionProto) -> set[str]:
    """The values that a graph has before any node runs."""
    if isinstance(graph, FunctionProto):
        return set(graph.input)
    return (
        {value.name for value in graph.input}
        | {tensor.name for tensor in graph.initializer}
        | {tensor.values.name for tensor in graph.sparse_initializer}
    )


def reads(node: NodeProto) -> set[str]:
    """A node's inputs, and the outer values that its bodies use."""
    names = set(node.input)
    for graph in subgraphs(node):
        used = {value.name for value in graph.output}.union(*map(reads, graph.node))
        names |= used - defined_names(graph)
    return names - {""}


def sort_graph(graph: GraphProto | FunctionProto, outer: Container[str] = ()) -> None:
    """Puts nodes in running order, in place. Raises InputError for a cycle or a missing value.

    onnx-ir's sort names no node of a cycle, allows a missing value, and exports copied weights.
    """
    nodes = list(graph.node)
    given = given_names(graph)
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise InputError(f"two nodes write {name!r}")
    for output in graph.output:
        name = output if isinstance(output, str) else output.name
        if name not in producers and name not in given and name not in outer:
            raise InputError(f"nothing produces the output {name!r}")

    consumers: list[list[int]] = [[] for _ in nodes]
    waiting = [0] * len(nodes)
    for index, node in enumerate(nodes):
        names = reads(node)
        for name in names:
            if name in producers:
                consumers[producers[name]].append(index)
                waiting[index] += 1
            elif name not in given and name not in outer:
                raise InputError(f"{label(node)} reads {name!r}, which nothing produces")
        for body in subgraphs(node):
            sort_graph(body, names)

    ready = [index for index, count in enumerate(waiting) if count == 0]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for consumer in consumers[order[-1]]:
            waiting[consumer] -= 1
            if waiting[consumer] == 0:
                heapq.heappush(ready, consumer)
    if len(order) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting, strict=True) if count)
        raise InputError(f"the graph has a cycle, which {label(stuck)} waits on")
    if order != sorted(order):
        rank = {id(nodes[index]): place for place, index in enumerate(order)}
        graph.node.sort(key=lambda node: rank[id(node)])


def defined_names(graph: GraphProto | FunctionProto) -> set[str]:
    """The values that belong to a graph itself, and hide any outer ones of the same name."""
    return (given_names(graph) | {name for node in graph.node for name in node.output}) - {""}


def rename_shadowing(model: ModelProto, *, siblings: bool = False) -> None:
    """Renames, in place, each value of a body that hides an outer one.

    Afterwards a name means the same value in a graph and in all its bodies. With `siblings`, two
    bodies share no name either.
    """
    if len(all_graphs(model)) == 1:
        return
    taken, seen = all_names(model), set[str]()

    def visit(graph: GraphProto | FunctionProto, outer: Mapping[str, str]) -> None:
        names = dict(outer)
        for name in sorted(defined_names(graph)):
            is_used = name in (seen if siblings else outer)
            names[name] = next(fresh_names(name, taken)) if is_used else name
            seen.add(name)
        if isinstance(graph, GraphProto):
            stored = (*graph.initializer, *(tensor.values for tensor in graph.sparse_initializer))
            for value in (*graph.input, *graph.output, *graph.value_info, *stored):
                value.name = names.get(value.name, value.name)
        for node in graph.node:
            for listed in (node.input, node.output) if outer else ():
                listed[:] = [names.get(name, name) for name in listed]
            for body in subgraphs(node):
                visit(body, names)

    for graph in (model.graph, *model.functions):
        seen.clear()
        visit(graph, {})


def local_functions(model: ModelProto) -> dict[FunctionId, FunctionProto]:
    """The model's functions, by the `callee` of the nodes that call them."""
    return {(f.domain, f.name, f.overload): f for f in model.functions}


def callee(node: NodeProto) -> FunctionId:
    """The function that a node calls, if the model has one of that identity."""
    return node.domain, node.op_type, node.overload


def inline_functions(model: ModelProto, wanted: Callable[[NodeProto], bool]) -> ModelProto:
    """A copy in which no local function holds or reaches a wanted node, and no name hides another.

    Only at a call site are a node's types and attribute references known. ONNX's inliner does the
    work; onnx-ir's would keep the defaults, but refuses a graph that is passed as an attribute.
    """
    copy = ModelProto()
    copy.CopyFrom(model)
    rename_shadowing(copy)
    functions = local_functions(copy)
    chosen: dict[FunctionId, FunctionProto] = {}
    while found := {
        key: function
        for key, function in functions.items()
        if key not in chosen and any(wanted(n) or callee(n) in chosen for n in walk(function.node))
    }:
        chosen |= found
    if not chosen:
        return copy
    # The inliner passes over a function whose opsets differ from the model's. ONNX requires the
    # operators in it to mean the same at both versions.
    versions = {opset.domain: opset.version for opset in copy.opset_import}
    for function in copy.functions:
        for opset in function.opset_import:
            if opset.domain not in versions:
                copy.opset_import.append(opset)
            opset.version = versions.setdefault(opset.domain, opset.version)
    names = fresh_names("call", {function.name for function in copy.functions})
    bound = list(_bind_calls(copy.graph.node, chosen, names))
    del copy.functions[:]
    copy.functions.extend([*(f for key, f in functions.items() if key not in chosen), *bound])
    try:
        inlined = onnx.inliner.inline_selected_functions(copy, [(f.domain, f.name) for f in bound])
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"cannot inline the model's local functions: {error}") from error
    rename_shadowing(inlined)
    return inlined


def _bind_calls(
    nodes: Iterable[NodeProto], functions: Mapping[FunctionId, FunctionProto], names: Iterator[str]
) -> Iterator[FunctionProto]:
    """Gives each call a function of its own that holds its defaults, which ONNX's inliner drops."""
    for call in walk(nodes):
        if callee(call) not in functions:
            continue
        function = FunctionProto()
        function.CopyFrom(functions[callee(call)])
        passed = {attribute.name for attribute in call.attribute}
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        for node in walk(function.node):
            for place, attribute in reversed(list(enumerate(node.attribute))):
                name, source = attribute.name, attribute.ref_attr_name
                if not source or source in passed:
                    continue
                if source in defaults:
                    attribute.CopyFrom(defaults[source])
                    attribute.name = name
                else:
                    del node.attribute[place]
        call.op_type = function.name = next(names)
        call.overload = function.overload = ""
        yield from _bind_calls(function.node, functions, names)
        yield function
