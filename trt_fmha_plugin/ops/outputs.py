"""The types and shapes of any node's outputs, for tensors of any framework and symbolic sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.ops.operators import AttentionSpec, BatchedGemmSpec, KvAppendSpec

_Type = TypeVar("_Type")
Shape = tuple[Any, ...]  # of sizes that can be added to and multiplied with integers
Divide = Callable[[Any, int], Any]  # rounds down


def output_types(
    op_type: str,
    attributes: Mapping[str, Any],
    type_of: Callable[[int], _Type],
    named: Callable[[str], _Type],
) -> list[_Type]:
    """`type_of` gives the type of the input at a position, and `named` that of a numpy name."""
    spec = operators.read_spec(op_type, attributes)
    if isinstance(spec, KvAppendSpec):
        types = [type_of(spec.inputs.index(name)) for name in spec.caches]
        if "qkv" in spec.inputs:
            given = type_of(spec.inputs.index("qkv"))
            types.append(named("float16") if given == named("float32") else given)
        return types
    if isinstance(spec, BatchedGemmSpec):
        return list(map(named, spec.output_types().values()))
    if isinstance(spec, AttentionSpec):
        names = spec.output_types("").values()
        return [named(name) if name else type_of(_position(spec, "q", "qkv")) for name in names]
    return [named("int32")] * 2


def output_shapes(
    op_type: str,
    attributes: Mapping[str, Any],
    shape_of: Callable[[int], Sequence[Any]],
    divide: Divide = operator.floordiv,
) -> list[Shape]:
    """`shape_of` is asked for only those inputs, by position, that the outputs depend on."""
    spec = operators.read_spec(op_type, attributes)
    if isinstance(spec, KvAppendSpec):
        shapes = [tuple(shape_of(spec.inputs.index(name))) for name in spec.caches]
        if "qkv" in spec.inputs:
            qkv = shape_of(spec.inputs.index("qkv"))
            tokens = _batch_and_queries(spec, "new_layout", qkv, divide)
            shapes.append((*tokens["q_offsets" in spec.inputs :], *spec.parts[0]))
        return shapes
    if isinstance(spec, BatchedGemmSpec):
        sizes = spec.sizes_of(*(shape_of(_position(spec, name)) for name in "ab"))
        return [spec.shape_of(name, sizes, divide) for name in spec.output_types()]
    if isinstance(spec, AttentionSpec):
        q = shape_of(_position(spec, "q", "qkv"))
        return list(spec.output_shapes(*_batch_and_queries(spec, "q_layout", q, divide)).values())
    *outer, rows, keys = shape_of(0)
    tile, word = operators.MASK_TILE, operators.MASK_WORD_BITS
    return [
        (*outer, rows, divide(keys + word - 1, word)),
        (*outer, divide(rows + tile - 1, tile), divide(keys + tile - 1, tile)),
    ]


def _position(spec: AttentionSpec | BatchedGemmSpec, *names: str) -> int:
    for name in names:
        if name in spec.inputs:
            return spec.inputs.index(name)
    raise InputError(f"{spec.op_type} has the inputs {','.join(spec.inputs)}: give {names[0]}")


def _batch_and_queries(
    spec: AttentionSpec | KvAppendSpec, attribute: str, q: Sequence[Any], divide: Divide
) -> tuple[Any, Any]:
    layout = getattr(spec, attribute)
    groups = Layout.parse(layout).groups
    if len(q) != len(groups):
        raise InputError(f"Q has {len(q)} axes, but its layout is {layout!r}: give {attribute}")
    fixed = {"p": 3, "h": spec.num_heads, "d": spec.head_size}
    sizes = {"b": 1}
    for group, size in zip(groups, q, strict=True):
        for letter in set(group) & set("bs"):
            sizes[letter] = divide(size, math.prod(fixed[x] for x in group if x != letter))
    return sizes["b"], sizes["s"]
