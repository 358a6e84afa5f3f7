"""Spells ONNX's RotaryEmbedding in plain nodes, in which the pass then finds the rotation."""

from __future__ import annotations

import contextlib

from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.scope import Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import Unknown, sizes
from trt_fmha_plugin.rewrite.normalise.rotation import rotate

OPERATOR = "RotaryEmbedding"


def spell_rotations(analysis: Analysis) -> None:
    """Edits the scope, and writes it."""
    scope, build = analysis.scope, Builder(analysis.scope)
    for node in scope.nodes:
        if kind(node) == OPERATOR:
            with contextlib.suppress(Unknown):
                scope.replace({result(node): _spelt(build, analysis, node)})
    scope.write()


def _spelt(build: Builder, analysis: Analysis, node: Node) -> str:
    x, count = arg(node), node.attrs.get("num_heads", 0)
    is_flat = len(analysis[x].dims) == 3
    width, half = sizes([analysis[x].dims[-1], analysis[arg(node, 1)].dims[-1]])
    size = width // count if is_flat and count else width
    if (node.attrs.get("rotary_embedding_dim") or size) != 2 * half:
        raise Unknown
    tables = [arg(node, 1), arg(node, 2)]
    if positions := arg(node, 3):
        tables = [build.op("Gather", table, positions) for table in tables]
    cos, sin = (build.unsqueeze(table, [2 if is_flat else 1]) for table in tables)
    heads = build.reshape(x, [0, 0, width // size, size]) if is_flat else x
    interleaved = bool(node.attrs.get("interleaved"))
    name = rotate(build, heads, cos, sin, half=half, size=size, interleaved=interleaved)
    return build.reshape(name, [0, 0, width]) if is_flat else name
