"""One function for each operator, which appends its node to an onnx-graphsurgeon graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.node_specs import attention_spec, gemm_spec, input_types, kv_append_spec
from trt_fmha_plugin.runtime import support
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

__all__ = ["attention", "batched_gemm", "kv_append", "pack_mask"]


def attention(
    graph: gs.Graph,
    q: gs.Tensor | None,
    k: gs.Tensor | None,
    v: gs.Tensor | None = None,
    *,
    layout: str = "bshd",
    **options: Any,
) -> Any:
    """Appends FmhaAttention. Returns its output, and with ``output_lse`` also the log-sum-exp.

    ``options`` are the other inputs and attributes of docs/operators.md, and ``mask``, the input of
    FmhaPackMask. ``layout`` serves every tensor that is not given one. Head counts and sizes are
    read from the shapes where the layout gives them an axis, and ``scale`` defaults to
    1 / sqrt(size). For MLA, leave out ``v`` and give ``v_head_size``.

    The forms of docs/quantised.md are selected as in ``trt_fmha_plugin.attention``. A scale is a
    number or a tensor, and the block scales of an FP4 output are returned last.
    """
    dtype = getattr(options.get("qkv") if q is None else q, "dtype", None)

    def type_of(tensor: Any) -> str:
        own = getattr(tensor, "dtype", None)
        return _name_of(dtype if own is None else own)

    spec, tensors = attention_spec({"q": q, "k": k, "v": v, **options}, layout, type_of)
    if reason := support.refusal(spec, **input_types(tensors, type_of)):
        raise InputError(reason)
    mask = tensors.pop("mask", None)
    inputs = [*tensors.values(), *(() if mask is None else pack_mask(graph, mask))]
    dtypes = [_own_type(name) if name else dtype for name in spec.output_types("").values()]
    outputs = _append(graph, spec.op_type, spec.to_attributes(), inputs, dtypes)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def pack_mask(graph: gs.Graph, mask: gs.Tensor) -> tuple[gs.Variable, gs.Variable]:
    """Appends FmhaPackMask. Returns ``mask_bits`` and ``mask_tiles``, which layers may share."""
    attributes = operators.common_attributes()
    bits, tiles = _append(graph, operators.PACK_MASK, attributes, [mask], [np.int32] * 2)
    return bits, tiles


def kv_append(
    graph: gs.Graph,
    k_cache: gs.Tensor | None,
    v_cache: gs.Tensor | None,
    k: gs.Tensor,
    v: gs.Tensor | None,
    kv_lengths: gs.Tensor,
    *,
    layout: str = "bshd",
    **options: Any,
) -> tuple[gs.Variable, ...]:
    """Appends FmhaKvAppend. Returns each cache with the new tokens in it, then any block scales.

    For MLA, ``v_cache`` and ``v`` are None. ``layout`` and ``options`` are as for ``attention``.
    """
    arguments = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "kv_lengths": kv_lengths}
    spec, tensors = kv_append_spec(arguments | options, layout, lambda x: _name_of(x.dtype))
    caches = [tensors[name] for name in spec.caches]
    dtypes = [cache.dtype for cache in caches]
    outputs = _append(graph, spec.op_type, spec.to_attributes(), list(tensors.values()), dtypes)
    for output, cache in zip(outputs, caches, strict=True):
        output.shape = cache.shape
    return tuple(outputs)


def batched_gemm(graph: gs.Graph, a: gs.Tensor, b: gs.Tensor, **options: Any) -> Any:
    """Appends FmhaBatchedGemm. Returns its output, and with ``output_block_scales`` also those.

    ``options`` are the other inputs and attributes of docs/gemm.md. A scale may be a number or a
    tensor. The layouts follow the operands' ranks, and ``out_type`` defaults to "bfloat16".
    """
    spec, tensors = gemm_spec({"a": a, "b": b, **options})
    descs = []
    for name, tensor in tensors.items():
        if not isinstance(tensor, gs.Tensor):
            raise InputError(f"{name} is a {type(tensor).__name__}: give a graphsurgeon tensor")
        has_layout = name in ("a", "b") or name.endswith("_block_scales")
        shape = tensor.shape
        if shape is None:
            shape = [None] * (len(spec.layout_of(name)) if has_layout else 1)
        dtype = operators.GEMM_INPUTS[name] if tensor.dtype is None else _name_of(tensor.dtype)
        descs.append(TensorDesc(dtype, tuple(n if isinstance(n, int) else -1 for n in shape)))
    # Refuses what any engine build would. A new thread has no GPU, so this machine's is not judged.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(Layer, spec.op_type, spec.to_attributes(), descs).result()
    dtypes = [_own_type(name) for name in spec.output_types().values()]
    outputs = _append(graph, spec.op_type, spec.to_attributes(), list(tensors.values()), dtypes)
    return tuple(outputs) if spec.output_block_scales else outputs[0]


def _name_of(dtype: Any) -> str:
    """Graphsurgeon keeps a numpy type, or ONNX's number for one. An unknown one passes as FP16."""
    if isinstance(dtype, int):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(dtype)
    return "float16" if dtype is None else np.dtype(dtype).name


def _own_type(name: str) -> Any:
    """The inverse of `_name_of`: a number for each type that numpy lacks."""
    dtype = np.dtype(name)
    return onnx.helper.np_dtype_to_tensor_dtype(dtype) if dtype.kind == "V" else dtype.type


def _append(
    graph: gs.Graph,
    op_type: str,
    attributes: Mapping[str, operators.Attribute],
    inputs: Sequence[Any],
    dtypes: Sequence[Any],
) -> list[gs.Variable]:
    if graph.import_domains is None:
        graph.import_domains = [onnx.helper.make_opsetid("", graph.opset)]
    if all(entry.domain != operators.DOMAIN for entry in graph.import_domains):
        domain = onnx.helper.make_opsetid(operators.DOMAIN, operators.DOMAIN_VERSION)
        graph.import_domains = [*graph.import_domains, domain]
    outputs: list[gs.Variable] = graph.layer(
        op=op_type,
        domain=operators.DOMAIN,
        attrs=dict(attributes),
        inputs=list(inputs),
        outputs=[f"{op_type}_output"] * len(dtypes),
    )
    for output, dtype in zip(outputs, dtypes, strict=True):
        output.dtype = dtype
    return list(outputs)
