"""Moves the norms of Q and K out of GroupQueryAttention, whose kernel for the CPU lacks them."""

from __future__ import annotations

import itertools

from onnx import ModelProto, NodeProto

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.element_types import Types
from trt_fmha_plugin.graph.node_replacement import replace_nodes
from trt_fmha_plugin.graph.value import Value

# The input that holds the weight of Q's norm. That of K's follows it.
_WEIGHTS = 14


def separate_head_norms(model: ModelProto) -> ModelProto:
    """The model itself if no node has such norms, and otherwise a copy."""
    has_any = any(map(_has_norms, protos.all_nodes(model)))
    return replace_nodes(model, _has_norms, _separate) if has_any else model


def _has_norms(node: NodeProto) -> bool:
    return node.op_type == "GroupQueryAttention" and any(node.input[_WEIGHTS : _WEIGHTS + 2])


def _separate(builder: Builder, node: NodeProto, _: Types) -> list[Value]:
    attrs, parts = protos.attributes(node), list(node.input[:3])
    counts = attrs["num_heads"], attrs["kv_num_heads"], attrs["kv_num_heads"]
    if not parts[1]:
        whole = builder.reshape(parts[0], [0, 0, sum(counts), -1])
        ranges = itertools.pairwise([0, *itertools.accumulate(counts)])
        parts = [builder.reshape(builder.slice(whole, 2, *own), [0, 0, -1]) for own in ranges]
    for place, weight in enumerate(node.input[_WEIGHTS : _WEIGHTS + 2]):
        epsilon = attrs.get(f"{'qk'[place]}_norm_epsilon", attrs.get("qk_norm_epsilon", 1e-6))
        if weight:
            heads = builder.reshape(parts[place], [0, 0, counts[place], -1])
            heads = builder.op("SimplifiedLayerNormalization", heads, weight, epsilon=epsilon)
            parts[place] = builder.reshape(heads, [0, 0, -1])
    others = [*node.input[3:_WEIGHTS], "", "", *node.input[_WEIGHTS + 2 :]]
    return builder.copy(node, [*parts, *others])
