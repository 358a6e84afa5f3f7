"""What every test of the rewriter asks: which nodes came out, and whether the result is kept."""

import itertools
from collections import Counter

import numpy as np
import onnx
from onnx import TensorProto

from tests.reference import skip_unless_reliable
from trt_fmha_plugin import expand, rewrite
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.element_types import ElementTypes
from trt_fmha_plugin.ops.operators import ATTENTION, AttentionSpec
from trt_fmha_plugin.runtime.model import build_layer
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.expand import expand_model
from trt_fmha_plugin.verification.rows import row_errors

# A row's relative error when both models compute in FP32, and when the original is FP16.
EXACT, HALF = 1e-4, 1e-2


def plugin_nodes(model):
    return [node for node in protos.all_nodes(model) if node.op_type == ATTENTION]


def specs(model):
    return [AttentionSpec.from_attributes(protos.attributes(node)) for node in plugin_nodes(model)]


def operators(model):
    return Counter(node.op_type for node in protos.all_nodes(model))


def session(model):
    skip_unless_reliable(model)
    return CpuSession(expand_model(model))


def run(model, feed):
    return session(model).run(feed)


def unrounded(fused):
    """The rewritten FP32 model without its rounding to 16 bits, in which a small fault can hide."""
    copy = onnx.ModelProto()
    copy.CopyFrom(fused)
    for node in protos.all_nodes(copy):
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
    types = ElementTypes(fused).of(fused.graph)
    for name in {name for node in nodes for name in node.input}:
        value = probe.graph.output.add(name=name)
        # The CPU gives these as FP32, unless they are declared.
        if types[name] in (TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN):
            value.type.tensor_type.elem_type = types[name]
    inputs = CpuSession(expand_model(probe))
    for tensors, node in itertools.product(map(inputs.run, feeds), nodes):
        arrays = [tensors[name] for name in node.input]
        build_layer(node, arrays).create_context().set_shapes([array.shape for array in arrays])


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
