"""Turns the caller's arrays and numbers into a node's optional inputs and attributes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.inputs import FP8, Input, Kind
from trt_fmha_plugin.runtime._dlpack import CUDA, CUDA_MANAGED, View
from trt_fmha_plugin.runtime._frameworks import Framework
from trt_fmha_plugin.runtime._views import ALIGNMENT, is_dense


def cache_view(framework: Framework, name: str, array: Any) -> View:
    """The bytes of FP4 may come unsigned."""
    view = framework.view(name, array)
    return dataclasses.replace(view, dtype="int8") if view.dtype == "uint8" else view


def sort_scales(
    framework: Framework, table: Mapping[str, Input], given: Mapping[str, Any]
) -> tuple[dict[str, View], dict[str, Any]]:
    """Of the scales among `given`, those on the GPU become inputs, and numbers attributes."""
    inputs, attributes = {}, {}
    for name, scale in given.items():
        if name not in table or table[name].kind is not Kind.SCALE:
            continue
        place = getattr(scale, "__dlpack_device__", None)
        if place and place()[0] in (CUDA, CUDA_MANAGED):
            view = optional_input(framework, table[name], scale)
            inputs[name] = view if view.shape else dataclasses.replace(view, shape=(1,))
            continue
        try:
            attributes[name] = float(scale)
        except (RuntimeError, TypeError, ValueError):
            raise InputError(
                f"{name} is a {type(scale).__name__}: give a number, or a GPU array of one element"
            ) from None
    return inputs, attributes


def fp4_scales(framework: Framework, name: str, array: Any, layout: str) -> tuple[View, bool]:
    """The block scales with the axes of their cache's layout, and whether they lie in it."""
    view = framework.view(name, array)
    if set(layout) - set("bshd"):
        raise InputError(f"{name} is given, but K and V are one tensor: FP4 needs one for each")
    if view.dtype != FP8 or len(view.shape) != len(layout):
        raise InputError(
            f"{name} is {view.dtype} with the shape {list(view.shape)}: give {FP8} in the shape "
            "of the cache, with one scale for each 8 of its bytes"
        )
    order = ["bshd"[-len(layout) :].index(letter) for letter in layout]
    shape, strides = (tuple(sizes[axis] for axis in order) for sizes in (view.shape, view.strides))
    view = dataclasses.replace(view, shape=shape, strides=strides)
    return view, is_dense(view) and not view.pointer % ALIGNMENT


def optional_input(
    framework: Framework, row: Input, array: Any, q_type: str = "", keys: int = 0
) -> View:
    """The array as the node takes it: contiguous, of its type, and 1 wide where it broadcasts."""
    name, is_mask = row.name, row.kind is Kind.FLAGS
    view = framework.view(name, array)
    real = "float" in row.dtype
    if real != ("float" in view.dtype):
        remedy = "floating-point values" if real else "integers or booleans"
        raise InputError(
            f"{name} is {view.dtype}: give {remedy} ('mask' is on/off, and 'bias' is additive)"
        )
    if row.kind is Kind.BITS and view.dtype != row.dtype:
        raise InputError(f"{name} is {view.dtype}: give its bits packed into {row.dtype} words")
    dtype = row.dtype_for(view.dtype, q_type)
    if is_mask or row.kind is Kind.BIAS:
        view = _broadcast(view, len(row.shape), keys if is_mask else None)
    if view.dtype == dtype and is_dense(view):
        return view
    return framework.copy(name, view, dtype, as_mask=is_mask)


def _broadcast(view: View, rank: int, keys: int | None) -> View:
    """Adds leading axes, and shrinks the expanded ones to 1. A mask's last axis has all keys."""
    missing = rank - len(view.shape)
    shape, strides = [1] * missing + list(view.shape), [0] * missing + list(view.strides)
    if keys is not None and shape[-1] not in (1, keys):
        raise InputError(f"a mask has the shape {list(view.shape)}: its last axis must be {keys}")
    shape = [
        min(size, 1) if stride == 0 else size for size, stride in zip(shape, strides, strict=True)
    ]
    if keys is not None and shape[-1] == 1:
        shape[-1], strides[-1] = keys, 0
    return dataclasses.replace(view, shape=tuple(shape), strides=tuple(strides))
