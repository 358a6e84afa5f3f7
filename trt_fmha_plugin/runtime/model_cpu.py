"""Runs standard ONNX in ONNX Runtime on the CPU, with BF16, FP8 and external data."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto, TensorProto, helper

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.external_data import Extent, is_external, relocate
from trt_fmha_plugin.graph.onnx_io import serialize
from trt_fmha_plugin.graph.small_floats import FP8
from trt_fmha_plugin.transforms.head_norms import separate_head_norms
from trt_fmha_plugin.transforms.rounding import round_halves
from trt_fmha_plugin.transforms.widening import widen_bfloat16, widen_fp8

# ONNX Runtime holds tensors of these types as FP32.
_WIDENED = {code: helper.tensor_dtype_to_np_dtype(code) for code in (TensorProto.BFLOAT16, FP8)}
VERSION = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
_FATAL_ONLY = 4


def misreads_attention(model: ModelProto) -> bool:
    """Whether the model has the standard Attention operator, and this release may get it wrong.

    1.23, 1.24 and 1.26 are wrong in some causal and soft-capped cases that 1.30 gets right.
    """
    return VERSION < (1, 30) and any(
        node.op_type == "Attention" and node.domain in protos.STANDARD_DOMAINS
        for node in protos.all_nodes(model)
    )


class CpuSession:
    """A model as it is written: ONNX Runtime's own fusions, which change masks, are off.

    Each 16-bit result is rounded and may overflow, as on a GPU. Without `rounding`, only casts do.
    """

    def __init__(
        self, model: ModelProto, folder: Path | None = None, *, rounding: bool = True
    ) -> None:
        self._outputs = {v.name: v.type.tensor_type.elem_type for v in model.graph.output}
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        # A partitioned model has many sessions, whose idle threads and arenas would add up.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False
        # Buffers are reused by the names of axes, which fails where a mask's axis is 1 instead.
        options.enable_mem_reuse = False
        # In the default order, all the values that probes read stay in memory until the end.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        copy = ModelProto()
        copy.CopyFrom(separate_head_norms(model))
        copy = widen_fp8(round_halves(copy) if rounding else copy, folder)
        widen_bfloat16(copy, folder)
        if root := _resolve_external_data(copy, folder):
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, os.fsencode(root))
        data = serialize(copy)
        try:
            self._session = onnxruntime.InferenceSession(
                data, options, providers=["CPUExecutionProvider"], enable_fallback=0
            )
        except Exception as error:  # Its exceptions share no narrower base.
            raise InputError(f"ONNX Runtime cannot load the model: {_text(error)}") from error

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name."""
        wide = {name: x.astype(np.float32) if _is_narrow(x) else x for name, x in feed.items()}
        try:
            results = self._session.run(list(self._outputs), wide)
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot run these inputs: {_text(error)}") from error
        return {
            name: in_own_type(result, element_type)
            for (name, element_type), result in zip(self._outputs.items(), results, strict=True)
        }


def in_own_type(result: Any, element_type: int) -> Any:
    """A result in the type that the model gives it."""
    return result.astype(_WIDENED[element_type]) if element_type in _WIDENED else result


def _is_narrow(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype in _WIDENED.values()


def _text(error: Exception) -> str:
    return " ".join(str(error).split())


def _resolve_external_data(model: ModelProto, folder: Path | None) -> str | None:
    """Points external tensors past links, which ONNX Runtime refuses, and returns their root."""
    tensors = list(filter(is_external, protos.all_tensors(model)))
    paths = [Extent.of(tensor, folder).path.resolve() for tensor in tensors]
    if not paths:
        return None
    root = os.path.commonpath([path.parent for path in paths])
    for tensor, path in zip(tensors, paths, strict=True):
        relocate(tensor, str(path.relative_to(root)))
    return root
