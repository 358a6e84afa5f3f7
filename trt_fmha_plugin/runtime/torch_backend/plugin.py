"""Launches plugin nodes on torch tensors, through the host and the real plugin."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch
from onnx import NodeProto
from torch import Tensor

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.runtime.host import Context, Layer, TensorDesc
from trt_fmha_plugin.runtime.torch_backend.recording import Launch
from trt_fmha_plugin.runtime.torch_backend.tensors import type_name

_ALIGNMENT = 16


class PluginBinder:
    """Equal nodes share a context, so all that one binder launches must be on one stream."""

    def __init__(self) -> None:
        self._contexts: dict[Hashable, Context] = {}

    def __call__(self, node: NodeProto, inputs: Sequence[Tensor], spare: Sequence[bool]) -> Launch:
        attributes = protos.attributes(node)
        descs = tuple(TensorDesc(type_name(x), tuple(x.shape)) for x in inputs)
        key = (node.op_type, repr(attributes), descs)
        if key not in self._contexts:
            layer = Layer(node.op_type, attributes, descs)
            self._contexts[key] = layer.create_context(own_workspace=False)
        context, shapes = self._contexts[key], [desc.shape for desc in descs]
        results = context.layer.output_descs(shapes)
        workspace_bytes = context.layer.workspace_bytes_for(shapes)
        # A cache that nothing else reads is written in place, as an engine would bind it.
        in_place: dict[int, int] = {}
        if node.op_type == operators.KV_APPEND:
            spec = operators.KvAppendSpec.from_attributes(attributes)
            places = enumerate(map(spec.inputs.index, spec.caches))
            in_place = {output: position for output, position in places if spare[position]}

        def launch(*tensors: Tensor) -> list[Tensor]:
            dense = list(map(_readable, tensors))
            outputs = [
                dense[in_place[index]]
                if index in in_place
                else dense[0].new_empty(desc.shape, dtype=getattr(torch, desc.dtype))
                for index, desc in enumerate(results)
            ]
            workspace = dense[0].new_empty(workspace_bytes, dtype=torch.uint8)
            context.enqueue(
                shapes,
                [tensor.data_ptr() for tensor in dense],
                [tensor.data_ptr() for tensor in outputs],
                torch.cuda.current_stream().cuda_stream,
                workspace.data_ptr() or None,
            )
            return outputs

        return launch


def _readable(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
