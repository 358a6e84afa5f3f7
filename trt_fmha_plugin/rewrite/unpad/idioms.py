"""Groups of nodes that seem to mix tokens, but take nothing from padded positions."""

from __future__ import annotations

from onnx import TensorProto

from trt_fmha_plugin.graph.scope import Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import count
from trt_fmha_plugin.graph.symbolic.values import RESHAPES


def checks_overflow(analysis: Analysis, node: Node) -> bool:
    """Whether a node asks if any element is infinite or NaN, as T5 does in FP16.

    Padded positions are taken to be finite, as they are where the mask multiplies them.
    """
    if kind(node) not in ("ReduceSum", "ReduceMax") or count(analysis[result(node)].dims) != 1:
        return False
    source = analysis.scope.producer(arg(node))
    while source is not None and kind(source) in ("Cast", "Reshape"):
        source = analysis.scope.producer(arg(source))
    if source is None or kind(source) not in ("IsInf", "IsNaN"):
        return False
    # A sum also counts the padded positions that repeat a real token.
    return kind(node) == "ReduceMax" or (
        result(node) not in analysis.scope.outputs
        and all(_tests_for_zero(analysis, x) for x in analysis.scope.readers[result(node)])
    )


def assigned_where(analysis: Analysis, node: Node) -> str | None:
    """The condition of `x[condition] = values`, which dynamo writes as a ScatterND."""
    if kind(node) != "ScatterND" or node.attrs.get("reduction", "none") != "none":
        return None
    turn = analysis.scope.producer(arg(node, 1))
    if turn is None or kind(turn) != "Transpose" or list(turn.attrs.get("perm", [1, 0])) != [1, 0]:
        return None
    search = analysis.scope.producer(arg(turn))
    if search is None or kind(search) != "NonZero":
        return None
    dims = analysis[arg(search)].dims
    return arg(search) if dims == analysis[arg(node)].dims[: len(dims)] else None


def reshaped_by_branches(analysis: Analysis, node: Node) -> str | None:
    """The tensor that both branches of an If only reshape, as TorchScript's `squeeze` does."""
    sources = set()
    for body in analysis.scope.bodies[id(node)].values():
        name = body.outputs[0]
        while body.owner(name) is body and (step := body.producer(name)) and kind(step) in RESHAPES:
            if any(body.constant(x.name) is None for x in step.inputs[1:]):
                return None
            name = arg(step)
        sources.add(None if body.owner(name) is body else name)
    is_simple = kind(node) == "If" and len(node.outputs) == len(sources) == 1
    return sources.pop() if is_simple and analysis[result(node)].shape is not None else None


def _tests_for_zero(analysis: Analysis, node: Node) -> bool:
    if kind(node) == "Cast":
        return bool(node.attrs["to"] == TensorProto.BOOL)
    return kind(node) in ("Greater", "Equal") and analysis[arg(node, 1)].number == 0
