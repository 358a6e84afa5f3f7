"""The attention kernels as one function on GPU arrays, run through the plugin and the host."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.operators import AttentionSpec
from trt_fmha_plugin.runtime import cuda
from trt_fmha_plugin.runtime._dlpack import View, dense_strides
from trt_fmha_plugin.runtime._frameworks import Framework, framework_of
from trt_fmha_plugin.runtime._launch import launch
from trt_fmha_plugin.runtime._views import find_source, same_elements

_QKV_TYPES = ("float16", "bfloat16", "int8")
_REAL_INPUTS = ("bias", "alibi_slopes", "sinks")
_BROADCAST_RANKS = {"key_mask": 2, "mask": 4, "bias": 4}


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    alignment: str = "bottom_right",
    window_left: int = -1,
    window_right: int = -1,
    chunk_size: int = 0,
    softcap: float = 0.0,
    kv_lengths: Any = None,
    key_mask: Any = None,
    mask: Any = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    q_offsets: Any = None,
    kv_offsets: Any = None,
    page_table: Any = None,
    tree_mask: Any = None,
    prob_scale: float = 0.0,
    out_scale: float = 1.0,
    output_lse: bool = False,
    stream: int | None = None,
) -> Any:
    """Fused attention, for inference: no gradient is recorded.

    ``q``, ``k`` and ``v`` are FP16, BF16 or INT8 GPU arrays (DLPack) of shape [batch, length,
    heads, size], or [tokens, heads, size] with ``q_offsets``. K and V may have fewer heads, and V
    another size. Transposed views and the slices of a packed projection are read in place. Any
    other view, or an optional input of another type, is copied if it is a torch tensor, and
    refused otherwise.

    With ``page_table``, ``k`` and ``v`` are pools of shape [pages, tokens of a page, heads, size];
    transpose a heads-first pool into that order. For MLA, give ``k[..., :512]`` as ``v``.

    ``scale`` defaults to 1 / sqrt(size), except for INT8. ``mask`` is an on/off mask that
    broadcasts to [batch, heads, queries, keys], where zero hides a key. The other options are the
    inputs and attributes of FmhaAttention in docs/operators.md. When the lengths differ, ``causal``
    aligns the last query with the last key, unless ``alignment`` is "top_left".

    Returns [batch, length, heads, V's size] in the caller's kind of array, and with ``output_lse``
    also the log-sum-exp as [batch, heads, length].

    With torch the call is asynchronous on the current stream, and can be captured into a CUDA
    graph. Otherwise it runs on ``stream`` (a handle; by default CuPy's current stream or the
    default stream) and waits for the result.
    """
    framework = framework_of(q, stream)
    optional = {
        "kv_lengths": kv_lengths,
        "key_mask": key_mask,
        "mask": mask,
        "bias": bias,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "q_offsets": q_offsets,
        "kv_offsets": kv_offsets,
        "page_table": page_table,
        "tree_mask": tree_mask,
    }
    with cuda.on_device(framework.device):
        parts = [framework.view("q", q), framework.view("k", k), framework.view("v", v)]
        _check_parts(parts, ragged=q_offsets is not None, paged=page_table is not None)
        dtype = parts[0].dtype
        *batch, _, heads, size = parts[0].shape
        keys, kv_heads = parts[1].shape[-3:-1]
        if page_table is not None:
            keys *= sum(framework.view("page_table", page_table).shape[-1:])
        v_size = parts[2].shape[-1]
        if scale is None and dtype == "int8":
            raise InputError("INT8 needs 'scale': give the softmax scale x Q's step x K's step")

        inputs, layouts = _place(framework, parts)
        for name, array in optional.items():
            if array is not None:
                inputs[name] = optional_input(framework, name, array, dtype, keys)
        # Held until the launches are made, so that its memory is not handed out again.
        unpacked_mask = inputs.pop("mask", None)
        if unpacked_mask is not None:
            inputs["mask_bits"], inputs["mask_tiles"] = launch(framework, None, [unpacked_mask])
        spec = AttentionSpec(
            inputs=tuple(inputs),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_size=size,
            v_head_size=v_size,
            q_layout=layouts[0],
            k_layout=layouts[1],
            v_layout=layouts[2],
            out_layout="bshd" if batch else "shd",
            scale=max(size, 1) ** -0.5 if scale is None else float(scale),
            causal=bool(causal),
            alignment=alignment,
            window_left=_integer("window_left", window_left),
            window_right=_integer("window_right", window_right),
            chunk_size=_integer("chunk_size", chunk_size),
            softcap=float(softcap),
            output_lse=bool(output_lse),
            prob_scale=float(prob_scale),
            out_scale=float(out_scale),
        )
        results = framework.finish(launch(framework, spec, list(inputs.values())))
    return tuple(results) if output_lse else results[0]


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{name} is {value!r}: give an integer") from None


def _check_parts(parts: list[View], *, ragged: bool, paged: bool) -> None:
    q, k, v = parts
    if q.dtype not in _QKV_TYPES or k.dtype != q.dtype or v.dtype != q.dtype:
        raise InputError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}: "
            f"cast all three to one of {', '.join(_QKV_TYPES)}"
        )
    if not (
        len(q.shape) == (3 if ragged else 4)
        and len(k.shape) == len(v.shape) == (4 if paged else len(q.shape))
        and (paged or q.shape[:-3] == k.shape[:-3])
        and q.shape[-1] == k.shape[-1]
        and k.shape[:-1] == v.shape[:-1]
    ):
        batch = "" if ragged else "B, "
        keys = "pages, tokens" if paged else f"{batch}T"
        raise InputError(
            f"q, k and v have the shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}: "
            f"give [{batch}S, H, D], [{keys}, Hk, D] and [{keys}, Hk, Dv]"
        )


def _place(framework: Framework, parts: list[View]) -> tuple[dict[str, View], list[str]]:
    """The node's inputs that hold Q, K and V, and the three layout attributes."""
    sources = [find_source([part]) for part in parts]
    names = ["q", "k", "v"]
    k, v = parts[1:]
    if (
        (k.pointer, k.strides) == (v.pointer, v.strides)
        and 0 < v.shape[-1] < k.shape[-1]
        and k.itemsize == 2
    ):
        del names[2], sources[2]  # V is the start of K
    for first, name in enumerate(("qkv", "kv")):
        if len(names) == 3 and None in sources[first:] and (packed := find_source(parts[first:])):
            names[first:], sources[first:] = [name], [packed]
            break
    inputs, layouts = {}, ["bshd"] * 3
    for index, (name, source) in enumerate(zip(names, sources, strict=True)):
        part = parts[index]
        if source is None:
            inputs[name] = framework.copy(name, part, part.dtype)
            layouts[index] = "bshd"[-len(part.shape) :]
        else:
            inputs[name] = View(source.pointer, part.dtype, part.itemsize, source.shape, (), parts)
            layouts[index] = source.layout
    return inputs, layouts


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
    if name == "bias" and view.dtype == q_type:
        dtype = q_type
    if name in _BROADCAST_RANKS:
        view = _broadcast(view, _BROADCAST_RANKS[name], None if name == "bias" else keys)
    if view.dtype == dtype and same_elements(view.shape, view.strides, dense_strides(view.shape)):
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
