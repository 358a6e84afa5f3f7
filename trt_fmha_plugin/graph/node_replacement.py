"""Replaces chosen nodes, at any depth, by what a rule writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx import ModelProto, NodeProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import MIN_OPSET, Builder
from trt_fmha_plugin.graph.element_types import Types
from trt_fmha_plugin.graph.scope import Document, Scope
from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.graph.writing import keep

_DEFAULT_OPSET = 17

# Writes the nodes that stand for a node, and returns a value for each of its outputs.
Rule = Callable[[Builder, NodeProto, Types], Sequence[Value]]


def replace_nodes(model: ModelProto, wanted: Callable[[NodeProto], bool], rule: Rule) -> ModelProto:
    """A copy of the model with `rule` applied. Functions with wanted nodes are inlined."""
    model = protos.inline_functions(model, wanted)
    if not any(map(wanted, protos.all_nodes(model))):
        return model
    document = sorted_document(model)
    if (opset := document.opset) < MIN_OPSET:
        raise InputError(f"the model has opset {opset}: convert it to {MIN_OPSET} or later")
    for scope in document.scopes:
        _replace_in(scope, wanted, rule)
    document.root.write(prune=False)
    return model


def sorted_document(model: ModelProto) -> Document:
    """Sorts the model, and lets it have standard operators if it has only others."""
    if protos.standard_opset(model) is None:
        model.opset_import.add(domain="", version=_DEFAULT_OPSET)
    protos.sort_graph(model.graph)
    return Document(model)


def _replace_in(scope: Scope, wanted: Callable[[NodeProto], bool], rule: Rule) -> None:
    inferred: set[str] = set()
    for node in filter(wanted, scope.visit()):
        _replace(scope, node, rule)
        inferred.update(node.output if protos.is_plugin(node) else ())
    # Standard operators need no declared types.
    keep(scope.proto.value_info, lambda value: value.name not in inferred)


def _replace(scope: Scope, node: NodeProto, rule: Rule) -> None:
    try:
        results = rule(Builder(scope, f"{node.name or node.op_type}/expanded"), node, scope.types)
        if len(results) != len(node.output):
            raise InputError(f"it has {len(node.output)} outputs and needs {len(results)}")
    except InputError as error:
        raise InputError(f"cannot expand {protos.label(node)}: {error}") from error
    scope.replace({old: new.name for old, new in zip(node.output, results, strict=True) if old})
    scope.remove(node)
