"""Asks the compiled library what it supports and which kernel it would choose."""

from __future__ import annotations

import ctypes
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.operators import AttentionSpec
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
    head_size: int
    v_head_size: int
    rows: int
    keys: int
    warps: int
    stages: int
    scored: bool
    options: int
    registers: int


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


def refusal(spec: AttentionSpec, dtype: str, *, bias_dtype: str = "float32") -> str | None:
    """Why an engine build would refuse this node when Q has ``dtype``, or None. Needs no GPU."""
    try:
        _ask("trtFmhaCheck", *_node(spec, dtype), _type(bias_dtype))
    except InputError as error:
        return str(error)
    return None


def plans(
    spec: AttentionSpec,
    dtype: str,
    shapes: Mapping[str, tuple[int, ...]],
    sm: int | None = None,
    *,
    bias_dtype: str = "float32",
) -> list[Plan]:
    """The plans that can run this node, cheapest first. Raises InputError if it is invalid.

    ``shapes`` maps each name in ``spec.inputs`` to its shape. The GPU is a typical one of ``sm``
    (such as 90), or by default the current one.
    """
    if missing := [name for name in spec.inputs if name not in shapes]:
        raise InputError(f"no shape is given for {', '.join(missing)}: give one for every input")
    if sm is None:
        cuda.ensure_context()
    elif not 0 < sm < 2**31:
        raise InputError(f"sm is {sm}: give a compute capability as one number, such as 90")
    dims = _abi.dims_array([shapes[name] for name in spec.inputs])
    rows = _ask(
        "trtFmhaPlans", *_node(spec, dtype), dims, ctypes.c_int32(sm or 0), _type(bias_dtype)
    )
    return [Plan(**{**row, "variant": Variant(**row["variant"])}) for row in rows]


@functools.cache
def _library() -> ctypes.CDLL:
    return load_library(PLUGIN_LIBRARY)


def _node(spec: AttentionSpec, dtype: str) -> tuple[Any, ctypes.c_int32]:
    return ctypes.byref(_abi.to_fields(spec.to_attributes())), _type(dtype)


def _type(dtype: str) -> ctypes.c_int32:
    return ctypes.c_int32(_abi.data_type(dtype))


def _ask(function: str, *arguments: Any) -> Any:
    answer = ctypes.c_char_p()
    refused = getattr(_library(), function)(ctypes.byref(answer), *arguments)
    text = _abi.to_text(answer.value or b"")
    if refused:
        raise InputError(text)
    return json.loads(text)
