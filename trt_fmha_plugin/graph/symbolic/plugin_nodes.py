"""The shape rule for this package's own operators."""

from __future__ import annotations

import contextlib

from trt_fmha_plugin.graph.element_types import plugin_outputs
from trt_fmha_plugin.graph.symbolic.facts import Call, Info, Unknown
from trt_fmha_plugin.graph.symbolic.poly import ZERO, Floor, Poly
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.ops.outputs import output_shapes

KINDS = [f"{operators.DOMAIN}.{op}" for op in (*operators.SPECS, operators.PACK_MASK)]


def outputs(call: Call) -> list[Info]:
    """Every output of the node. Where an input's shape is unknown, they still have their types."""

    def divide(length: Poly, divisor: int) -> Poly:
        if length.size is not None:
            return Poly(length.size // divisor)
        if (exact := length.divide(Poly(divisor))) is not None:
            return exact
        if length.never_negative():
            return Poly(Floor(length, divisor))
        return call.lengths.symbol("ratio", length, divisor)

    op, attributes = call.node.op, call.node.attrs
    if op == operators.KV_APPEND:
        with contextlib.suppress(Unknown, ValueError):
            _fix_heads(call, operators.KvAppendSpec.from_attributes(attributes))
    types = plugin_outputs(op, attributes, [info.dtype for info in call.inputs])
    try:
        shapes = output_shapes(op, attributes, call.dims, divide)
    except Unknown:
        return list(map(Info, types))
    return [
        Info(dtype, tuple(ZERO + length for length in shape))
        for dtype, shape in zip(types, shapes, strict=True)
    ]


def _fix_heads(call: Call, spec: operators.KvAppendSpec) -> None:
    """A cache may leave open the axes that the attributes give."""
    groups = Layout.parse(spec.cache_layout).groups
    for name, size in (("k_cache", spec.head_size), ("v_cache", spec.v_head_size)):
        if name in spec.inputs and not spec.kv_type:
            fixed = {"h": spec.num_kv_heads, "d": size}
            for group, dim in zip(groups, call.dims(spec.inputs.index(name)), strict=True):
                if group in fixed:
                    call.lengths.require(dim, Poly(fixed[group]))
