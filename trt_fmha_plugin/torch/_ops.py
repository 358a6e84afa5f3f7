"""The custom ops `torch.ops.trt_fmha.*`, and what each exporter gets in their place."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.operators import Attribute, KvAppendSpec
from trt_fmha_plugin.ops.outputs import output_shapes, output_types
from trt_fmha_plugin.torch._eager import append, compute

Attributes = Mapping[str, Attribute]
Output = tuple[Any, list[Any]]  # a type, and a shape that may be symbolic

_ORDINARY = frozenset((Tensor, torch.nn.Parameter))
_SUFFIXES = {int: "i", float: "f", str: "s"}


def is_traced(tensors: Sequence[Tensor]) -> bool:
    """Whether something records or redirects what is done with these, so shapes may be symbols."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or is_in_torch_dispatch_mode()
        or not _ORDINARY.issuperset(map(type, tensors))
    )


def _has_tangents(tensors: Sequence[Tensor]) -> bool:
    """Whether forward-mode differentiation follows any of them."""
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def _no_gradient(op_type: str) -> InputError:
    return InputError(
        f"{op_type} is for inference, and has no gradient: train with PyTorch's own operators"
    )


def needs_dispatcher(tensors: Sequence[Tensor]) -> bool:
    """A custom op costs several times as much as the launch, so it serves only where it must."""
    return (
        is_traced(tensors)
        or not tensors[0].is_cuda
        or torch.overrides.has_torch_function(tensors)
        or torch._C._are_functorch_transforms_active()
        or _has_tangents(tensors)
        or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
    )


def call(op_type: str, text: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs of one node, in whichever way PyTorch is running. `text` is its JSON."""
    if op_type in (operators.ATTENTION, operators.PACK_MASK) and not needs_dispatcher(inputs):
        return compute(op_type, text, inputs)
    if _has_tangents(inputs):
        raise _no_gradient(op_type)
    attributes = json.loads(text)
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


def _define_functional(name: str, op_type: str) -> None:
    def fake(inputs: list[Tensor], attributes: str) -> list[Tensor]:
        outputs = _describe(op_type, json.loads(attributes), inputs)
        return [inputs[0].new_empty(shape, dtype=dtype) for dtype, shape in outputs]

    def real(inputs: list[Tensor], attributes: str) -> list[Tensor]:
        _describe(op_type, json.loads(attributes), inputs)  # Refuses what an export would.
        return compute(op_type, attributes, inputs)

    def backward(*_: Any) -> None:
        raise _no_gradient(op_type)

    schema = "(Tensor[] inputs, str attributes) -> Tensor[]"
    op = torch.library.custom_op(f"trt_fmha::{name}", real, mutates_args=(), schema=schema)
    op.register_fake(fake)
    op.register_autograd(backward)


_define_functional("attention", operators.ATTENTION)
_define_functional("pack_mask", operators.PACK_MASK)
_define_functional("batched_gemm", operators.BATCHED_GEMM)
torch.library.custom_op(
    "trt_fmha::kv_append",
    append,
    mutates_args=("caches",),
    schema="(Tensor(a!)[] caches, Tensor[] others, str attributes) -> ()",
)
