"""Turns the caller's arrays and numbers into a node's optional inputs and attributes."""

from __future__ import annotations

import dataclasses
from typing import Any

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.operators import BLOCK_SCALES, FP8, GEMM_SCALES, SCALES
from trt_fmha_plugin.runtime._dlpack import CUDA, CUDA_MANAGED, View
from trt_fmha_plugin.runtime._frameworks import Framework
from trt_fmha_plugin.runtime._views import ALIGNMENT, is_dense

_REAL_INPUTS = ("bias", "alibi_slopes", "sinks", *SCALES, *BLOCK_SCALES, *GEMM_SCALES)
_BROADCAST_RANKS = {"key_mask": 2, "mask": 4, "bias": 4}


def cache_view(framework: Framework, name: str, array: Any) -> View:
    """The bytes of FP4 may come unsigned."""
    view = framework.view(name, array)
    return dataclasses.replace(view, dtype="int8") if view.dtype == "uint8" else view


def sort_scales(framework: Framework, **scales: Any) -> tuple[dict[str, View], dict[str, Any]]:
    """Those on the GPU become inputs, and numbers become attributes."""
    inputs, attributes = {}, {}
    for name, scale in scales.items():
        place = getattr(scale, "__dlpack_device__", None)
        if place and place()[0] in (CUDA, CUDA_MANAGED):
            view = optional_input(framework, name, scale, "", 0)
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


def optional_input(framework: Framework, name: str, array: Any, q_type: str, keys: int) -> View:
    """The array as the node takes it: contiguous, of its type, and 1 wide where it broadcasts."""
    view = framework.view(name, array)
    real = name in _REAL_INPUTS
    if real != ("float" in view.dtype):
        remedy = "floating-point values" if real else "integers or booleans"
        raise InputError(
            f"{name} is {view.dtype}: give {remedy} ('mask' is on/off, and 'bias' is additive)"
        )
    if name == "tree_mask" and view.dtype != "int32":
        raise InputError(f"tree_mask is {view.dtype}: give its bits packed into int32 words")
    dtype = "float32" if real else "int32"
    if name == "bias" and view.dtype == q_type and view.itemsize == 2:
        dtype = q_type
    if name in _BROADCAST_RANKS:
        view = _broadcast(view, _BROADCAST_RANKS[name], None if name == "bias" else keys)
    if view.dtype == dtype and is_dense(view):
        return view
    return framework.copy(name, view, dtype, as_mask=name in ("mask", "key_mask"))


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
