"""Runs standard ONNX in ONNX Runtime on the CPU, with BF16 and with external data."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import FunctionProto, GraphProto, ModelProto, TensorProto, helper, numpy_helper

from trt_fmha_plugin import graphs
from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.external_data import Extent, is_external
from trt_fmha_plugin.onnx_io import read_tensor, serialize

BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
VERSION = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
_FATAL_ONLY = 4


def misreads_attention(model: ModelProto) -> bool:
    """Whether the model has the standard Attention operator, and this release may get it wrong.

    1.23, 1.24 and 1.26 are wrong in some causal and soft-capped cases that 1.30 gets right.
    """
    return VERSION < (1, 30) and any(
        node.op_type == "Attention" and node.domain in graphs.STANDARD_DOMAINS
        for node in graphs.all_nodes(model)
    )


class CpuSession:
    """A model as it is written: ONNX Runtime's own fusions, which change masks, are off."""

    def __init__(self, model: ModelProto, folder: Path | None = None) -> None:
        self._outputs = {v.name: v.type.tensor_type.elem_type for v in model.graph.output}
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        # A partitioned model has many sessions, whose idle threads and arenas would add up.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False
        copy = ModelProto()
        copy.CopyFrom(model)
        _widen_bfloat16(copy, folder)
        if root := _resolve_external_data(copy, folder):
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, root)
        data = serialize(copy)
        try:
            self._session = onnxruntime.InferenceSession(
                data, options, providers=["CPUExecutionProvider"], enable_fallback=0
            )
        except Exception as error:  # Its exceptions share no narrower base.
            raise InputError(f"ONNX Runtime cannot load the model: {_text(error)}") from error

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name."""
        wide = {
            name: value.astype(np.float32) if getattr(value, "dtype", None) == BFLOAT16 else value
            for name, value in feed.items()
        }
        try:
            results = self._session.run(list(self._outputs), wide)
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot run these inputs: {_text(error)}") from error
        return {
            name: result.astype(BFLOAT16) if element_type == TensorProto.BFLOAT16 else result
            for (name, element_type), result in zip(self._outputs.items(), results, strict=True)
        }


def _text(error: Exception) -> str:
    return " ".join(str(error).split())


def _resolve_external_data(model: ModelProto, folder: Path | None) -> str | None:
    """Points external tensors past links, which ONNX Runtime refuses, and returns their root."""
    tensors = list(filter(is_external, graphs.all_tensors(model)))
    paths = [Extent.of(tensor, folder).path.resolve() for tensor in tensors]
    if not paths:
        return None
    root = os.path.commonpath([path.parent for path in paths])
    for tensor, path in zip(tensors, paths, strict=True):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = str(path.relative_to(root))
    return root


def _widen_bfloat16(model: ModelProto, folder: Path | None) -> None:
    """Carries BF16 values as FP32, as the CPU has hardly any BF16 operators. Casts do round."""
    names = graphs.fresh_names("bfloat16", graphs.all_names(model))

    def widen(graph: GraphProto | FunctionProto) -> None:
        nodes = []
        values = list(graph.value_info)
        if isinstance(graph, GraphProto):
            values += [*graph.input, *graph.output]
            inputs = {value.name for value in graph.input}
            for tensor in graph.initializer:
                if tensor.data_type == TensorProto.BFLOAT16 and tensor.name in inputs:
                    _widen_tensor(tensor, folder)
                elif tensor.data_type == TensorProto.BFLOAT16:
                    name, tensor.name = tensor.name, next(names)
                    nodes.append(
                        helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT)
                    )
        for value in values:
            if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for node in graph.node:
            nodes.append(node)
            for body in graphs.subgraphs(node):
                widen(body)
            for attribute in node.attribute:
                if attribute.t.data_type == TensorProto.BFLOAT16:
                    _widen_tensor(attribute.t, folder)
                elif attribute.name == "to" and attribute.i == TensorProto.BFLOAT16:
                    name, node.output[0] = node.output[0], next(names)
                    nodes.append(
                        helper.make_node("Cast", node.output, [name], to=TensorProto.FLOAT)
                    )
        if len(nodes) > len(graph.node):
            del graph.node[:]
            graph.node.extend(nodes)

    for graph in (model.graph, *model.functions):
        widen(graph)


def _widen_tensor(tensor: TensorProto, folder: Path | None) -> None:
    wide = read_tensor(tensor, folder).astype(np.float32)
    tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
