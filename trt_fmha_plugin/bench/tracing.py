"""Finds the attention calls of a fused model, by running its other nodes once on the CPU."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from trt_fmha_plugin.bench.workloads import Workload
from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.inputs import traced_inputs
from trt_fmha_plugin.graph.onnx_io import load_model
from trt_fmha_plugin.graph.signature import (
    Shapes,
    choose_shapes,
    parse_shapes,
    read_feed,
)
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.forms import FORMS, Form
from trt_fmha_plugin.ops.operators import BLOCK_SCALES, HOLDERS, SCALES, AttentionSpec, KvAppendSpec
from trt_fmha_plugin.runtime.engine_profile import SUGGESTED_SIZES
from trt_fmha_plugin.runtime.host import TensorDesc
from trt_fmha_plugin.runtime.model import PartitionedModel, build_layer
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.expand import expand_model
from trt_fmha_plugin.verification.feeds import FeedMaker

_DRAWN = (*HOLDERS, *BLOCK_SCALES)
_MOST_DECODED_QUERIES = 16
_EXPANSION_OPSET, _EXPANSION_IR_VERSION = 18, 8


@dataclass
class Call:
    """Attention as the model calls it. It stands for all calls that take equally long."""

    workload: Workload  # the sizes and the type; `spec` and `extras` have the rest
    spec: AttentionSpec
    shapes: Shapes  # of the inputs that hold Q, K and V, and of their block scales
    extras: Arrays  # the other inputs
    count: int = 1


def trace(path: Path, shapes: str | None, inputs: Path | None) -> tuple[list[Call], Shapes]:
    """The distinct calls of one run, and its input shapes.

    The run has the arrays of `inputs`, or else unpadded ones of `shapes`.
    """
    model = load_model(path)
    signature = traced_inputs(model)
    if not any(map(protos.is_attention, protos.all_nodes(model))):
        raise InputError(f"{path} has no {operators.ATTENTION} node: give the result of rewrite")
    if inputs:
        feed = read_feed(signature, inputs)
    else:
        given = parse_shapes(shapes, signature) if shapes else {}
        feed = FeedMaker(signature, model).make(choose_shapes(signature, SUGGESTED_SIZES[1], given))
    tracer = _Tracer()
    PartitionedModel(model, path.parent, tracer.execute).run(feed)
    if not tracer.calls:
        raise InputError(f"these inputs give {path} no attention to compute: give other ones")
    return list(tracer.calls.values()), {name: array.shape for name, array in feed.items()}


def extents(spec: AttentionSpec, holder: str, shape: Sequence[int]) -> dict[str, int]:
    """The size of each layout letter for an input that holds Q, K or V, "out" or FP4 scales."""
    parts = spec.stored_parts_of(holder)
    sizes = {"p": len(parts), "b": 1, "h": parts[0][0], "s": 1, "d": parts[0][1]}
    for group, size in zip(spec.layout_of(holder).groups, shape, strict=True):
        for letter in {"b", "s"}.intersection(group):
            sizes[letter] = size // math.prod(sizes[other] for other in group)
    return sizes


class _Tracer:
    """Stands in for the plugin. Masks are computed, and attention gives zeros."""

    def __init__(self) -> None:
        self.calls: dict[object, Call] = {}

    def execute(self, node: NodeProto, inputs: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
        outputs = build_layer(node, inputs).output_descs([array.shape for array in inputs])
        if node.op_type == operators.PACK_MASK:
            return _pack_mask(node, inputs[0])
        if node.op_type == operators.KV_APPEND:
            append = KvAppendSpec.from_attributes(protos.attributes(node))
            return [inputs[append.inputs.index(name)] for name in append.caches]
        if math.prod(outputs[0].shape):
            spec = AttentionSpec.from_attributes(protos.attributes(node))
            self._note(spec, dict(zip(spec.inputs, inputs, strict=True)))
        return [np.zeros(output.shape, output.dtype) for output in outputs]

    def _note(self, spec: AttentionSpec, arrays: Arrays) -> None:
        workload = workload_of(
            spec, {n: TensorDesc(x.dtype.name, x.shape) for n, x in arrays.items()}
        )
        if not workload.kv_len:
            return
        # Only the masks, which are integers, have values that change the time.
        key = (
            workload,
            dataclasses.replace(
                spec,
                scale=np.sign(spec.scale),
                prob_scale=np.sign(spec.prob_scale),
                **dict.fromkeys(SCALES, 1),  # type: ignore[arg-type]
            ),
            *((x.shape, x.dtype, x.dtype == np.int32 and x.tobytes()) for x in arrays.values()),
        )
        if key in self.calls:
            self.calls[key].count += 1
            return
        taken = {call.workload.name for call in self.calls.values()}
        names = (workload.name + (f"_{n}" if n > 1 else "") for n in range(1, len(taken) + 2))
        self.calls[key] = Call(
            dataclasses.replace(workload, name=next(name for name in names if name not in taken)),
            spec,
            {name: array.shape for name, array in arrays.items() if name in _DRAWN},
            {name: array for name, array in arrays.items() if name not in _DRAWN},
        )


def workload_of(spec: AttentionSpec, arrays: Mapping[str, TensorDesc]) -> Workload:
    """The sizes and the type of a node with these inputs, under a name that tells its features."""
    q, k = (next(name for name in HOLDERS if name in arrays and part in name) for part in "qk")
    v = "v" if "v" in arrays else k
    form = Form.of(spec, arrays[q].dtype, arrays[v].dtype)
    queries, keys = (extents(spec, name, arrays[name].shape) for name in (q, k))
    batch, q_len, kv_len = queries["b"], queries["s"], keys["s"]
    if "page_table" in arrays:
        batch, width = arrays["page_table"].shape
        kv_len *= width
    features = {
        "causal": spec.causal,
        "window": max(spec.window_left, spec.window_right) >= 0,
        "chunks": spec.chunk_size > 0,
        "softcap": spec.softcap > 0,
        "lengths": "kv_lengths" in arrays,
        "mask": not {"key_mask", "mask_bits", "tree_mask"}.isdisjoint(arrays),
        "bias": "bias" in arrays,
        "alibi": "alibi_slopes" in arrays,
        "sinks": "sinks" in arrays,
        "ragged": "q_offsets" in arrays,
        "paged": "page_table" in arrays,
    }
    name = f"b{batch}_s{q_len}x{kv_len}_h{spec.num_heads}_d{spec.head_size}"
    group = "decode" if q_len <= _MOST_DECODED_QUERIES and q_len < kv_len else "context"
    return Workload(
        name="_".join([name, *filter(features.get, features)]),
        group="mla" if k == "k" and "v" not in arrays else group,
        batch=batch,
        q_len=q_len,
        kv_len=kv_len,
        q_heads=spec.num_heads,
        kv_heads=spec.num_kv_heads,
        head_dim=spec.head_size,
        v_dim=spec.v_head_size,
        dtype=next(name for name, known in FORMS.items() if known == form),
        softcap=spec.softcap,
    )


def _pack_mask(node: NodeProto, mask: NDArray[Any]) -> list[NDArray[Any]]:
    element_type = helper.np_dtype_to_tensor_dtype(mask.dtype)
    graph = helper.make_graph(
        [node],
        "mask",
        [helper.make_tensor_value_info(node.input[0], element_type, mask.shape)],
        [helper.make_empty_tensor_value_info(name) for name in node.output],
    )
    opsets = [
        helper.make_opsetid("", _EXPANSION_OPSET),
        helper.make_opsetid(operators.DOMAIN, operators.DOMAIN_VERSION),
    ]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_EXPANSION_IR_VERSION)
    return list(CpuSession(expand_model(model)).run({node.input[0]: mask}).values())
