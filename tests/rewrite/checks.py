"""What every test of the rewriter asks: which nodes came out, and whether the result is kept."""

import itertools
from collections import Counter

import numpy as np
import onnx
from onnx import TensorProto

from tests.reference import skip_unless_reliable
from trt_fmha_plugin import expand, graphs, rewrite
from trt_fmha_plugin.operators import ATTENTION, AttentionSpec
from trt_fmha_plugin.runtime import support
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.verification.rows import row_errors

# A row's relative error when both models compute in FP32, and when the original is FP16.
EXACT, HALF = 1e-4, 1e-2


def plugin_nodes(model):
    return [node for node in graphs.all_nodes(model) if node.op_type == ATTENTION]


def specs(model):
    return [AttentionSpec.from_attributes(graphs.attributes(node)) for node in plugin_nodes(model)]


def operators(model):
    return Counter(node.op_type for node in graphs.all_nodes(model))


def run(model, feed):
    skip_unless_reliable(model)
    return CpuSession(expand(model)).run(feed)


def unrounded(fused):
    """The rewritten FP32 model without its rounding to 16 bits, in which a small fault can hide."""
    copy = onnx.ModelProto()
    copy.CopyFrom(fused)
    for node in graphs.all_nodes(copy):
        if node.op_type == "Cast" and node.name.startswith("fmha/"):
            (to,) = node.attribute
            if to.i in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
                to.i = TensorProto.FLOAT
    return copy


def is_half(model):
    values = (*model.graph.input, *model.graph.output)
    return any(value.type.tensor_type.elem_type == TensorProto.FLOAT16 for value in values)


def assert_accepted(fused, feeds):
    """The plugin itself takes the tensors that reach the nodes of the main graph."""
    nodes = [node for node in fused.graph.node if node.op_type == ATTENTION]
    if not nodes:
        return
    probe = onnx.ModelProto()
    probe.CopyFrom(fused)
    del probe.graph.output[:]
    for name in {name for node in nodes for name in node.input}:
        probe.graph.output.add(name=name)
    session = CpuSession(expand(probe))
    for tensors, node in itertools.product(map(session.run, feeds), nodes):
        spec = AttentionSpec.from_attributes(graphs.attributes(node))
        given = {role: tensors[name] for role, name in zip(spec.inputs, node.input, strict=True)}
        dtype = given[spec.inputs[0]].dtype.name
        for role in given.keys() - {"q", "k", "v", "kv", "qkv"}:
            floats = {"float32", dtype} - {"int8"} if role == "bias" else {"float32"}
            is_float = role in ("bias", "alibi_slopes", "sinks")
            assert given[role].dtype.name in (floats if is_float else {"int32"})
        support.plans(spec, dtype, {role: array.shape for role, array in given.items()}, 90)


def assert_same(original, fused, feeds):
    skip_unless_reliable(original)
    tolerance = HALF if is_half(original) else EXACT
    theirs = CpuSession(original)
    ours = CpuSession(expand(fused if is_half(original) else unrounded(fused)))
    assert feeds
    assert_accepted(fused, feeds)
    for feed in feeds:
        actual = ours.run(feed)
        for name, expected in theirs.run(feed).items():
            assert (actual[name].shape, actual[name].dtype) == (expected.shape, expected.dtype)
            error = np.max(row_errors(actual[name], expected), initial=0)
            assert error <= tolerance, f"{name} differs by {error:.2g}"


def fused_alike(model, feeds, blocks=1, **options):
    """Rewrites, expects so many plugin nodes and the same results, and returns the report."""
    report = rewrite(model, **options)
    assert len(plugin_nodes(report.model)) == blocks, [block.reason for block in report.blocks]
    assert not any("internal error" in (block.reason or "") for block in report.blocks)
    assert_same(model, report.model, feeds)
    return report


def left_alone(model, reason, **options):
    """Expects one block that is refused for this reason, and the same model."""
    report = rewrite(model, **options)
    (block,) = report.blocks
    assert block.status == "unfused"
    assert reason in block.reason
    assert report.model == model
    return block
