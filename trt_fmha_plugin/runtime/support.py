"""Asks the compiled library what it supports and which kernel it would choose."""

from __future__ import annotations

import ctypes
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.operators import AttentionSpec, BatchedGemmSpec, Spec
from trt_fmha_plugin.runtime import _abi, cuda
from trt_fmha_plugin.runtime.library import PLUGIN_LIBRARY, load_library


@dataclass(frozen=True)
class Variant:
    """One embedded kernel image. The traits are those of kernels/common/tile.h."""

    name: str
    family: str
    sm: int
    ptx: bool
    dtype: str
    kv_dtype: str
    head_size: int
    v_head_size: int
    rows: int
    keys: int
    warps: int
    stages: int
    scored: bool
    options: int
    registers: int
    # The oldest driver that loads it, as cuDriverGetVersion numbers it and by name. Libraries that
    # do not say were compiled by CUDA 13.0.
    least_cuda: int = 13000
    least_driver: str = "driver 580 (CUDA 13.0)"


@dataclass(frozen=True)
class Plan:
    """One way to launch a problem. ``microseconds`` is the cost model's estimate."""

    variant: Variant
    blocks: int
    threads: int
    shared_bytes: int
    microseconds: float
    # How the decode family deals out the keys; see docs/generation.md. Other families have 0 teams.
    teams: int
    ranks: int
    paired: bool


def variants() -> list[Variant]:
    """Every kernel image in the library."""
    return [Variant(**row) for row in _ask("trtFmhaVariants")]


def refusal(
    spec: AttentionSpec,
    dtype: str,
    *,
    k_dtype: str | None = None,
    v_dtype: str | None = None,
    bias_dtype: str = "float32",
) -> str | None:
    """Why an engine build would refuse this node, or None. Needs no GPU.

    The types are those of the tensors. By default K has Q's, which is ``dtype``, and V has K's.
    """
    try:
        _ask("trtFmhaCheckTypes", _fields(spec), _types(dtype, k_dtype, v_dtype, bias_dtype))
    except InputError as error:
        return str(error)
    return None


def plans(
    spec: AttentionSpec,
    dtype: str,
    shapes: Mapping[str, tuple[int, ...]],
    sm: int | None = None,
    *,
    k_dtype: str | None = None,
    v_dtype: str | None = None,
    bias_dtype: str = "float32",
) -> list[Plan]:
    """The plans that can run this node, cheapest first. Raises InputError if it is invalid.

    ``shapes`` maps each name in ``spec.inputs`` to its shape. The GPU is a typical one of ``sm``
    (such as 90), or by default the current one. The types are as for ``refusal``.
    """
    types = _types(dtype, k_dtype, v_dtype, bias_dtype)
    return _plans("trtFmhaPlansOfTypes", spec, shapes, sm, types)


def gemm_plans(
    spec: BatchedGemmSpec, shapes: Mapping[str, tuple[int, ...]], sm: int | None = None
) -> list[Plan]:
    """The same for FmhaBatchedGemm."""
    return _plans("trtFmhaGemmPlans", spec, shapes, sm)


def _plans(
    function: str,
    spec: AttentionSpec | BatchedGemmSpec,
    shapes: Mapping[str, tuple[int, ...]],
    sm: int | None,
    *types: Any,
) -> list[Plan]:
    if missing := [name for name in spec.inputs if name not in shapes]:
        raise InputError(f"no shape is given for {', '.join(missing)}: give one for every input")
    if sm is None:
        cuda.ensure_context()
    elif not 0 < sm < 2**31:
        raise InputError(f"sm is {sm}: give a compute capability as one number, such as 90")
    dims = _abi.dims_array([shapes[name] for name in spec.inputs])
    rows = _ask(function, _fields(spec), *types, dims, ctypes.c_int32(sm or 0))
    return [Plan(**{**row, "variant": Variant(**row["variant"])}) for row in rows]


@functools.cache
def _library() -> ctypes.CDLL:
    return load_library(PLUGIN_LIBRARY)


def _fields(spec: Spec) -> Any:
    return ctypes.byref(_abi.to_fields(spec.to_attributes()))


def _types(q: str, k: str | None, v: str | None, bias: str) -> Any:
    return (ctypes.c_int32 * 4)(*map(_abi.data_type, (q, k or q, v or k or q, bias)))


def _ask(function: str, *arguments: Any) -> Any:
    answer = ctypes.c_char_p()
    refused = getattr(_library(), function)(ctypes.byref(answer), *arguments)
    text = _abi.to_text(answer.value or b"")
    if refused:
        raise InputError(text)
    return json.loads(text)
