"""Altered copies of a model, whose outputs show what rounding and empty rows can do to it."""

from __future__ import annotations

import itertools

from onnx import ModelProto, NodeProto, TensorProto

from trt_fmha_plugin import graphs, operators
from trt_fmha_plugin.element_types import UNKNOWN, Types
from trt_fmha_plugin.operators import AttentionSpec
from trt_fmha_plugin.rewrite.expand import expand_model
from trt_fmha_plugin.rewrite.expand.builder import Builder, Value
from trt_fmha_plugin.rewrite.expand.replace import replace_nodes

# The gap between 1 and the next number.
EPSILON: dict[int, float] = {TensorProto.FLOAT16: 2.0**-10, TensorProto.BFLOAT16: 2.0**-7}
# Exporters hide a key with -10,000 or less; no real score is so low.
_HIDDEN_BELOW = -5000.0
_DATA_INPUTS = ("q", "k", "v", "kv", "qkv")


def is_attention(node: NodeProto) -> bool:
    return graphs.is_plugin(node) and node.op_type == operators.ATTENTION


def with_rounding_noise(fused: ModelProto) -> ModelProto:
    """Moves Q, K, V and the output of each plugin node at random, by about a step of their type.

    The noise is seeded, and new at each run of a session.
    """
    seeds = itertools.count(1)

    def shake(value: Value, element_type: int) -> Value:
        wide = value.cast()
        noise = value.builder.op("RandomUniformLike", wide, low=-1.0, seed=float(next(seeds)))
        if element_type == TensorProto.INT8:
            return (wide + noise).apply("Round").clamp(-128.0, 127.0).cast(element_type)
        return (wide + wide * noise * EPSILON.get(element_type, 0.0)).cast(element_type)

    def rule(builder: Builder, node: NodeProto, types: Types) -> list[Value]:
        roles = AttentionSpec.from_attributes(graphs.attributes(node)).inputs
        element_type = types.get(node.output[0], UNKNOWN)
        inputs = [
            shake(Value(builder, name), element_type)
            if role in _DATA_INPUTS
            else Value(builder, name)
            for role, name in zip(roles, node.input, strict=True)
        ]
        output, *others = builder.copy(node, inputs)
        return [shake(output, element_type), *others]

    return expand_model(replace_nodes(fused, is_attention, rule))


def with_hidden_rows_changed(original: ModelProto) -> ModelProto:
    """Negates each row of a Softmax whose keys are all hidden."""

    def rule(builder: Builder, node: NodeProto, types: Types) -> list[Value]:
        scores = Value(builder, node.input[0])
        (weights,) = builder.copy(node, [scores])
        is_hidden = scores.cast().max(graphs.attributes(node).get("axis", -1)) < _HIDDEN_BELOW
        return [is_hidden.where(weights.apply("Neg"), weights)]

    return expand_model(replace_nodes(original, lambda node: node.op_type == "Softmax", rule))


def with_empty_rows_changed(fused: ModelProto) -> ModelProto:
    """Puts ones in place of the zeros that a plugin node gives a query that sees no key."""

    def rule(builder: Builder, node: NodeProto, types: Types) -> list[Value]:
        size = AttentionSpec.from_attributes(graphs.attributes(node)).v_head_size
        output, *others = builder.copy(node, [Value(builder, name) for name in node.input])
        rows = output.cast().reshape([-1, size])
        rows = rows.apply("Abs").max(1).equals(0.0).where(1.0, rows)
        changed = builder.op("Reshape", rows, output.apply("Shape"))
        return [changed.cast(types.get(node.output[0], UNKNOWN)), *others]

    return expand_model(replace_nodes(fused, is_attention, rule))
