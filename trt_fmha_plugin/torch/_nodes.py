"""One function for each operator."""

from __future__ import annotations

import functools
import json
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.inputs import (
    ATTENTION,
    BATCHED_GEMM,
    HALVES,
    KV_APPEND,
    PACK_MASK,
    Input,
    Kind,
)
from trt_fmha_plugin.ops.node_specs import (
    Tensors,
    attention_spec,
    gemm_spec,
    input_types,
    kv_append_spec,
)
from trt_fmha_plugin.torch._eager import type_of
from trt_fmha_plugin.torch._ops import call, is_traced

_Signature = tuple[tuple[str, Any, Any], ...]  # each argument's name, type, and value or shape
_Node = tuple[str, dict[str, torch.dtype]]  # its attributes as JSON, and the type of each input

_INPUTS = ATTENTION | PACK_MASK
_PLAIN = (bool, int, float, str, type(None))
_PACKING = json.dumps(operators.common_attributes())


def attention(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor | None = None,
    *,
    layout: str = "bshd",
    **options: Any,
) -> Any:
    """FmhaAttention. Returns its output, and with ``output_lse`` also the log-sum-exp.

    ``options`` are the other inputs and attributes of docs/operators.md, and ``mask``, the input of
    FmhaPackMask. ``layout`` serves every tensor that is not given one. Head counts and sizes are
    read from the shapes where the layout gives them an axis, and ``scale`` defaults to
    1 / sqrt(size). For MLA, leave out ``v`` and give ``v_head_size``.

    The forms of docs/quantised.md are selected as in ``trt_fmha_plugin.attention``. FP4 is int8, a
    scale is a number or a tensor, and the block scales of an FP4 output are returned last.
    """
    arguments = {"q": q, "k": k, "v": v, "layout": layout, **options}
    signature = _signature(arguments)
    text, types = _attention_node(arguments) if signature is None else _known_node(signature)
    inputs = [_converted(_INPUTS[name], arguments[name], dtype) for name, dtype in types.items()]
    if "mask" in types:
        inputs[-1:] = pack_mask(inputs[-1])
    outputs = call(operators.ATTENTION, text, inputs)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _signature(arguments: dict[str, Any]) -> _Signature | None:
    """All that the node depends on, unless a size may be a symbol or a value may hide a change."""
    tensors = {name: x for name, x in arguments.items() if type(x) not in _PLAIN}
    if is_traced(list(tensors.values())) or not tensors.keys() <= _INPUTS.keys():
        return None
    return tuple(
        (name, type(x), x) if type(x) in _PLAIN else (name, x.dtype, x.shape)
        for name, x in arguments.items()
    )


@functools.lru_cache(maxsize=1024)
def _known_node(signature: _Signature) -> _Node:
    """It sees the signature alone, as tensors without data."""
    return _attention_node(
        {
            name: value if kind in _PLAIN else torch.empty(value, dtype=kind, device="meta")
            for name, kind, value in signature
        }
    )


def _attention_node(arguments: dict[str, Any]) -> _Node:
    given = dict(arguments)
    layout = given.pop("layout")
    _check_tensors(_INPUTS, given)
    spec, tensors = attention_spec(given, layout, type_of)
    dtype = input_types(tensors, type_of)["dtype"]
    _check_type("Q", dtype, "int8")
    types = {name: _type_for(_INPUTS[name], x, dtype) for name, x in tensors.items()}
    return json.dumps(spec.to_attributes()), types


def pack_mask(mask: Tensor) -> tuple[Tensor, Tensor]:
    """FmhaPackMask. Returns ``mask_bits`` and ``mask_tiles``, which layers may share."""
    _check_tensors(PACK_MASK, {"mask": mask})
    if mask.ndim != 4:
        raise InputError(f"mask has {mask.ndim} axes: give [batch, heads, queries, keys]")
    inputs = _inputs(PACK_MASK, {"mask": mask})
    bits, tiles = call(operators.PACK_MASK, _PACKING, inputs)
    return bits, tiles


def kv_append(
    k_cache: Tensor | None,
    v_cache: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    kv_lengths: Tensor,
    *,
    layout: str = "bshd",
    **options: Any,
) -> tuple[Tensor, ...]:
    """FmhaKvAppend. Writes into the caches, which must be contiguous, and returns them.

    Go on with what it returns: in an exported model those are the node's outputs. For MLA,
    ``v_cache`` and ``v`` are None. ``layout`` and ``options`` are as for ``attention``. The
    block scales of an FP4 cache are written too, and returned after the caches.
    """
    arguments = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "kv_lengths": kv_lengths}
    _check_tensors(KV_APPEND, arguments | options)
    spec, tensors = kv_append_spec(arguments | options, layout, type_of)
    _check_type("K", type_of(k))
    return tuple(call(spec.op_type, json.dumps(spec.to_attributes()), _inputs(KV_APPEND, tensors)))


def batched_gemm(a: Tensor, b: Tensor, **options: Any) -> Any:
    """FmhaBatchedGemm. Returns its output, and with ``output_block_scales`` also those.

    ``options`` are the other inputs and attributes of docs/gemm.md. A scale is a number or a
    tensor. The layouts follow the operands' ranks, and ``out_type`` defaults to "bfloat16".
    """
    arguments = {"a": a, "b": b, **options}
    _check_tensors(BATCHED_GEMM, arguments)
    spec, tensors = gemm_spec(arguments)
    for name, operand in (("a", a), ("b", b)):
        if type_of(operand) != operators.FP8:
            raise InputError(f"{name} is {type_of(operand)}: quantise it to {operators.FP8}")
    outputs = call(spec.op_type, json.dumps(spec.to_attributes()), _inputs(BATCHED_GEMM, tensors))
    return tuple(outputs) if spec.output_block_scales else outputs[0]


def _check_tensors(table: Mapping[str, Input], arguments: dict[str, Any]) -> None:
    for name, row in table.items():
        value = arguments.get(name)
        if row.kind is Kind.SCALE and isinstance(value, numbers.Number | str):
            continue
        if not isinstance(value, Tensor | None):
            raise InputError(f"{name} is a {type(value).__name__}: give a torch tensor")
        if row.kind in (Kind.K, Kind.V) and value is not None and value.dtype == torch.uint8:
            raise InputError(f"{name} is uint8, but FP4 travels as int8: use .view(torch.int8)")


def _check_type(name: str, dtype: str, *others: str) -> None:
    if dtype not in (*HALVES, operators.FP8, *others):
        raise InputError(f"{name} is {dtype}: cast it to float16 or bfloat16")


def _type_for(row: Input, tensor: Tensor, q_type: str = "") -> torch.dtype:
    """The type in which the node takes it."""
    if row.kind in (Kind.FLAGS, Kind.INDEX):
        if tensor.is_floating_point():
            raise InputError(f"{row.name} is {tensor.dtype}: give integers or booleans")
        return torch.int32
    if row.kind in (Kind.REAL, Kind.SCALE, Kind.BIAS):
        if not tensor.is_floating_point():
            raise InputError(f"{row.name} is {tensor.dtype}: give floating-point values")
        return getattr(torch, row.dtype_for(type_of(tensor), q_type))
    return tensor.dtype


def _converted(row: Input, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    return (tensor.bool() if row.kind is Kind.FLAGS else tensor).to(dtype)


def _inputs(table: Mapping[str, Input], tensors: Tensors) -> list[Tensor]:
    return [_converted(table[n], x, _type_for(table[n], x)) for n, x in tensors.items()]


# They only read shapes and call custom ops, but in Python that torch.compile cannot follow.
torch.compiler.allow_in_graph([attention, batched_gemm, kv_append, pack_mask])
