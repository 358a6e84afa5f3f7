"""The custom ops `torch.ops.trt_fmha.*`, and what each exporter gets in their place."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.operators import Attribute, KvAppendSpec
from trt_fmha_plugin.ops.outputs import output_shapes, output_types
from trt_fmha_plugin.runtime._views import ALIGNMENT
from trt_fmha_plugin.torch._eager import run

Attributes = Mapping[str, Attribute]
Output = tuple[Any, list[Any]]  # a type, and a shape that may be symbolic

_SUFFIXES = {int: "i", float: "f", str: "s"}


def call(op_type: str, attributes: Attributes, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs of one node, in whichever way PyTorch is running."""
    if torch.onnx.is_in_onnx_export():
        outputs = _describe(op_type, attributes, inputs)
        if torch.jit.is_tracing():
            outputs = [(dtype, list(map(int, shape))) for dtype, shape in outputs]
            return list(_Traced.apply(op_type, attributes, outputs, *inputs))
        dtypes, shapes = zip(*outputs, strict=True)
        return list(
            torch.onnx.ops.symbolic_multi_out(
                f"{operators.DOMAIN}::{op_type}",
                inputs,
                dict(attributes),
                dtypes=dtypes,
                shapes=shapes,
                version=operators.DOMAIN_VERSION,
            )
        )
    text = json.dumps(attributes)
    if op_type == operators.ATTENTION:
        return list(torch.ops.trt_fmha.attention(list(inputs), text))
    if op_type == operators.PACK_MASK:
        return list(torch.ops.trt_fmha.pack_mask(list(inputs), text))
    if op_type == operators.BATCHED_GEMM:
        return list(torch.ops.trt_fmha.batched_gemm(list(inputs), text))
    count = len(KvAppendSpec.from_attributes(attributes).caches)
    torch.ops.trt_fmha.kv_append(list(inputs[:count]), list(inputs[count:]), text)
    return list(inputs[:count])


def _describe(op_type: str, attributes: Attributes, inputs: Sequence[Tensor]) -> list[Output]:
    types = output_types(
        op_type, attributes, lambda n: inputs[n].dtype, lambda x: getattr(torch, x)
    )
    shapes = output_shapes(op_type, attributes, lambda n: inputs[n].shape)
    return list(zip(types, map(list, shapes), strict=True))


class _Traced(torch.autograd.Function):
    """For the exporter that traces (``dynamo=False``), which needs the outputs' shapes alone."""

    @staticmethod
    def forward(
        _: Any, op_type: str, attributes: Attributes, outputs: list[Output], *inputs: Tensor
    ) -> Any:
        device = inputs[0].device
        return tuple(torch.zeros(shape, dtype=dtype, device=device) for dtype, shape in outputs)

    @staticmethod
    def symbolic(
        graph: Any, op_type: str, attributes: Attributes, outputs: list[Output], *inputs: Any
    ) -> Any:
        typed = {f"{name}_{_SUFFIXES[type(value)]}": value for name, value in attributes.items()}
        return graph.op(f"{operators.DOMAIN}::{op_type}", *inputs, outputs=len(outputs), **typed)


def _readable(tensor: Tensor) -> Tensor:
    """Contiguous, and aligned if it has 8 or 16 bits: the kernels read those 16 bytes at a time."""
    tensor = tensor.contiguous()
    is_off = tensor.element_size() < 4 and tensor.data_ptr() % ALIGNMENT
    return tensor.clone() if is_off else tensor


def _define_functional(name: str, op_type: str) -> None:
    def fake(inputs: list[Tensor], attributes: str) -> list[Tensor]:
        outputs = _describe(op_type, json.loads(attributes), inputs)
        return [inputs[0].new_empty(shape, dtype=dtype) for dtype, shape in outputs]

    def real(inputs: list[Tensor], attributes: str) -> list[Tensor]:
        outputs = fake(inputs, attributes)
        run(op_type, json.loads(attributes), list(map(_readable, inputs)), outputs)
        return outputs

    schema = "(Tensor[] inputs, str attributes) -> Tensor[]"
    op = torch.library.custom_op(f"trt_fmha::{name}", real, mutates_args=(), schema=schema)
    op.register_fake(fake)


def _append(caches: list[Tensor], others: list[Tensor], attributes: str) -> None:
    if not all(cache.is_contiguous() for cache in caches):
        raise InputError("a cache is not contiguous: give the whole tensor, and its cache_layout")
    inputs = [*caches, *map(_readable, others)]
    run(operators.KV_APPEND, json.loads(attributes), inputs, caches)


_define_functional("attention", operators.ATTENTION)
_define_functional("pack_mask", operators.PACK_MASK)
_define_functional("batched_gemm", operators.BATCHED_GEMM)
torch.library.custom_op(
    "trt_fmha::kv_append",
    _append,
    mutates_args=("caches",),
    schema="(Tensor(a!)[] caches, Tensor[] others, str attributes) -> ()",
)
