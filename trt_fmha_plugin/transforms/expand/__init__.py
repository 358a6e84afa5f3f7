"""Private. Turns plugin nodes back into standard ONNX, from their attributes and inputs alone."""

from __future__ import annotations

from onnx import ModelProto, NodeProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import StrPath
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.element_types import Types
from trt_fmha_plugin.graph.node_replacement import replace_nodes
from trt_fmha_plugin.graph.onnx_io import ModelSource, open_model, save_model
from trt_fmha_plugin.graph.small_floats import FP8_OPSET
from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.transforms.expand.attention import expand_attention
from trt_fmha_plugin.transforms.expand.gemm import expand_gemm
from trt_fmha_plugin.transforms.expand.packed_mask import expand_pack_mask
from trt_fmha_plugin.transforms.expand.pages import expand_kv_append
from trt_fmha_plugin.transforms.widening import widen_fp8

_RULES = {
    operators.ATTENTION: expand_attention,
    operators.PACK_MASK: expand_pack_mask,
    operators.KV_APPEND: expand_kv_append,
    operators.BATCHED_GEMM: expand_gemm,
}


def expand(source: ModelSource, output: StrPath | None = None) -> ModelProto:
    """Returns `source` with standard operators for its plugin nodes, and writes it to `output`."""
    model, folder = open_model(source)
    expanded = expand_model(model)
    if (protos.standard_opset(expanded) or FP8_OPSET) < FP8_OPSET:
        expanded = widen_fp8(expanded, folder)
    if output is not None:
        save_model(expanded, output, source_dir=folder)
    return expanded


def expand_model(model: ModelProto) -> ModelProto:
    """A copy of the model with standard operators of its own opset for every plugin node.

    They compute in FP32 and round once, at the end. Functions with plugin nodes are inlined.
    Below opset 19, FP8 tensors pass through TensorRT's Q and DQ nodes.
    """
    model = replace_nodes(model, protos.is_plugin, _expand_node)
    if all(node.domain != operators.DOMAIN for node in protos.all_nodes(model)):
        for index in reversed(range(len(model.opset_import))):
            if model.opset_import[index].domain == operators.DOMAIN:
                del model.opset_import[index]
    return model


def _expand_node(builder: Builder, node: NodeProto, types: Types) -> list[Value]:
    if node.op_type not in _RULES:
        raise InputError("this release does not know it: upgrade trt-fmha-plugin")
    operators.check_schema(node.op_type, protos.attributes(node))
    return _RULES[node.op_type](builder, node, types)
