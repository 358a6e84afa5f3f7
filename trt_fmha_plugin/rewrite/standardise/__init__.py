"""Private. The pass that spells ONNX Runtime's own operators in standard ONNX, for TensorRT.

A node is replaced only if its rule knows all of its inputs, attributes and used outputs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path

from onnx import ModelProto, NodeProto

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import MIN_OPSET, Builder
from trt_fmha_plugin.graph.node_replacement import sorted_document
from trt_fmha_plugin.graph.scope import Blocked, Document, Node, Scope, arg, kind, result, title
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.graph.writing import keep
from trt_fmha_plugin.rewrite.standardise import activations, norms, positions, products
from trt_fmha_plugin.rewrite.standardise.operator import Operator

DOMAIN = "com.microsoft"
SPELLINGS = norms.SPELLINGS | activations.SPELLINGS | positions.SPELLINGS | products.SPELLINGS
_UNKNOWN = "a shape or type that it needs is unknown: declare it in the model's value_info"


@dataclass
class Standardised:
    """The model, how many nodes of each operator were spelt, and why others were not."""

    model: ModelProto
    spelt: Counter[str] = field(default_factory=Counter)
    # By operator and reason, the names of the nodes.
    left: dict[tuple[str, str], list[str]] = field(default_factory=dict)


def standardise(
    model: ModelProto, folder: Path | None, spared: Container[str] = ()
) -> Standardised:
    """Spells all operators but the `spared`. Edits in place, unless it must inline functions."""
    local, opset = protos.local_functions(model), protos.standard_opset(model)
    names = {name for name in SPELLINGS if name not in spared}
    if (opset or norms.LAYER_NORM_OPSET) >= norms.LAYER_NORM_OPSET:
        names.discard("LayerNormalization")

    def is_wanted(node: NodeProto) -> bool:
        prefix = "" if node.domain in protos.STANDARD_DOMAINS else f"{node.domain}."
        return prefix + node.op_type in names and protos.callee(node) not in local

    found = Standardised(model)
    if not any(map(is_wanted, protos.all_nodes(model))):
        return found
    if model.functions:
        found.model = model = protos.inline_functions(model, is_wanted)
    names -= {f"{domain}.{name}" for domain, name, *_ in local}
    # Standard nodes have shapes where the spelt ones had none, which lets later nodes be spelt.
    while any(map(is_wanted, protos.all_nodes(model))):
        document, before = sorted_document(model), found.spelt.total()
        document.folder = folder
        found.left.clear()
        _spell_scope(Analysis(document.root), names, found)
        if found.spelt.total() == before:
            break
        _write(document)
    if found.spelt and all(node.domain != DOMAIN for node in protos.all_nodes(model)):
        keep(model.opset_import, lambda entry: entry.domain != DOMAIN)
    return found


def _write(document: Document) -> None:
    """From IR 4 on, which new constants need, a weight that is also an input is no constant."""
    for scope in document.scopes if document.model.ir_version < 4 else ():
        for tensor in scope.proto.initializer:
            scope.remove_input(tensor.name)
    document.root.write()


def _spell_scope(analysis: Analysis, names: Container[str], found: Standardised) -> None:
    scope: Scope = analysis.scope
    # One builder lets the layers share what they have in common, such as rows of a table.
    build = Builder(scope, "standard")
    for node in scope.nodes:
        for body in scope.bodies.get(id(node), {}).values():
            _spell_scope(Analysis(body, analysis), names, found)
        if kind(node) in names:
            try:
                scope.replace(_spell(Operator(build, analysis, node), node))
                found.spelt[node.op] += 1
            except (Blocked, Unknown) as error:
                found.left.setdefault((kind(node), str(error) or _UNKNOWN), []).append(title(node))


def _spell(it: Operator, node: Node) -> dict[str, str]:
    """A new tensor for each output that is read."""
    spelling = SPELLINGS[kind(node)]
    it.refuse(it.build.opset < MIN_OPSET, f"the model's opset is below {MIN_OPSET}")
    for name in sorted(set(node.attrs) - set(spelling.attributes.split())):
        it.refuse(name, f"its attribute {name} is unknown")
    for place in range(spelling.inputs, len(node.inputs)):
        it.refuse(arg(node, place), f"its input {place} is unknown")
    values, names = dict(enumerate(spelling.rule(it))), {}
    for place in filter(it.is_used, range(len(node.outputs))):
        if (value := values.get(place)) is None:
            raise Blocked(node, f"its output {place} is not defined")
        names[result(node, place)] = value.name
    return names
