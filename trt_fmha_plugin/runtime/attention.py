"""The attention kernels as one function on GPU arrays, run through the plugin and the host."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from typing import Any

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.forms import ALL_FORMS
from trt_fmha_plugin.ops.inputs import ATTENTION, PACK_MASK, Kind
from trt_fmha_plugin.ops.node_specs import attention_spec
from trt_fmha_plugin.ops.operators import BLOCK_SCALES, FP8, USUAL_BLOCKS, AttentionSpec
from trt_fmha_plugin.runtime import _decisions, cuda
from trt_fmha_plugin.runtime._dlpack import View
from trt_fmha_plugin.runtime._frameworks import Framework, framework_of
from trt_fmha_plugin.runtime._inputs import cache_view, fp4_scales, optional_input, sort_scales
from trt_fmha_plugin.runtime._launch import launch, launch_at
from trt_fmha_plugin.runtime._views import find_source, same_elements
from trt_fmha_plugin.runtime.host import TensorDesc

_PLAIN = (int, float, str)
_TYPES = [tuple(form.types.values()) for form in ALL_FORMS]
_INPUTS = ATTENTION | PACK_MASK
_OPTIONAL = {name for name, row in _INPUTS.items() if row.dtype and row.kind is not Kind.SCALE}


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
    q_scale: Any = 1.0,
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
    out_scale: Any = 1.0,
    out_type: str = "",
    quantize: bool = False,
    q_block: int = 0,
    k_block: int = 0,
    v_block: int = 0,
    q_block_scales: Any = None,
    k_block_scales: Any = None,
    v_block_scales: Any = None,
    output_lse: bool = False,
    stream: int | None = None,
) -> Any:
    """Fused attention, for inference: no gradient is recorded.

    ``q``, ``k`` and ``v`` are GPU arrays (DLPack) of shape [batch, length, heads, size], or
    [tokens, heads, size] with ``q_offsets``. K and V may have fewer heads, and V another size.
    Transposed views and the slices of a packed projection are read in place. Any other view, one
    that is not aligned to 16 bytes, or an optional input of another type, is copied if it is a
    torch tensor, and refused otherwise.

    All three are FP16, BF16 or INT8, or have the types of a form in docs/quantised.md. Beside a
    16-bit ``q``, a ``k`` and ``v`` of int8 or uint8 are an FP4 cache, with half the size. Each of
    the four scales is a number, or a GPU array of one element. ``quantize`` asks for block scales
    on the fly. The blocks default to 1 query, 128 keys and 1 column of V.

    With ``page_table``, ``k`` and ``v`` are pools of shape [pages, tokens of a page, heads, size];
    transpose a heads-first pool into that order. For MLA, give ``k[..., :512]`` as ``v``.

    ``scale`` defaults to 1 / sqrt(size), unless V is INT8. ``mask`` is an on/off mask that
    broadcasts to [batch, heads, queries, keys], where zero hides a key. The other options are the
    inputs and attributes of FmhaAttention in docs/operators.md. When the lengths differ, ``causal``
    aligns the last query with the last key, unless ``alignment`` is "top_left".

    Returns [batch, length, heads, V's size] in the caller's kind of array, and with ``output_lse``
    also the log-sum-exp as [batch, heads, length]. With ``out_type="e2m1"`` the first has half the
    size, and its block scales come last.

    With torch the call is asynchronous on the current stream, and can be captured into a CUDA
    graph. Otherwise it runs on ``stream`` (a handle; by default CuPy's current stream or the
    default stream) and waits for the result.
    """
    arguments = _given(locals())
    return attend(arguments, arguments.pop("stream", None))


def attend(arguments: dict[str, Any], stream: int | None = None) -> Any:
    """``attention`` with just the arguments that are given, of which ``out_layout`` may be one."""
    framework = framework_of(arguments["q"], stream)
    with cuda.on_device(framework.device):
        signature = _decisions.signature_of(arguments)
        if known := _decisions.recall(signature, arguments):
            results = framework.finish(launch_at(framework, *known))
        else:
            spec, inputs = _decide(framework, arguments)
            results = framework.finish(launch(framework, spec, inputs))
            _decisions.remember(signature, arguments, spec, inputs)
    return tuple(results) if len(results) > 1 else results[0]


_DEFAULTS: dict[str, Any] = dict.fromkeys("qkv", object()) | (attention.__kwdefaults__ or {})
_values_of = operator.itemgetter(*_DEFAULTS)


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those that are not at their defaults, which are the node's too. Flags may be any value."""
    differs = map(operator.is_not, _values_of(arguments), _DEFAULTS.values())
    return {
        name: bool(arguments[name]) if _DEFAULTS[name] is False else arguments[name]
        for name in itertools.compress(_DEFAULTS, differs)
        if name not in USUAL_BLOCKS or arguments[name]
    }


def _decide(framework: Framework, arguments: dict[str, Any]) -> tuple[AttentionSpec, list[View]]:
    """The node and its inputs. It makes the copies and packs the mask that they need."""
    parts = [framework.view("q", arguments["q"])]
    read = functools.partial(cache_view, framework) if parts[0].itemsize == 2 else framework.view
    parts += [read("k", arguments["k"]), read("v", arguments["v"])]
    _check_types(parts)
    dtype = parts[0].dtype
    fp4 = parts[2].dtype == "int8" != dtype
    _check_shapes(parts, 1 + fp4, ragged="q_offsets" in arguments, paged="page_table" in arguments)
    keys = parts[1].shape[-3]
    if "page_table" in arguments:
        keys *= sum(framework.view("page_table", arguments["page_table"]).shape[-1:])

    scale_inputs, scales = sort_scales(framework, ATTENTION, arguments)
    arrays = {name: array for name, array in arguments.items() if name in _OPTIONAL}
    attributes = {name: value for name, value in arguments.items() if name not in _INPUTS}
    spec = _spec(parts, (*scale_inputs, *arrays), attributes | scales)

    # The node reads the tensors that these views lie in, which have layouts of their own.
    latent = dtype != "int8" and not spec.q_block and _starts(parts[2], parts[1])
    if fp4:
        of_cache = {name: arrays.pop(name, None) for name in BLOCK_SCALES[1:]}
        inputs, layouts = _place_fp4(framework, parts, of_cache, latent=latent)
    else:
        inputs, layouts = _place(framework, parts, latent=latent, packable=True)
    inputs |= scale_inputs
    for name, array in arrays.items():
        inputs[name] = optional_input(framework, _INPUTS[name], array, dtype, keys)
    if (mask := inputs.pop("mask", None)) is not None:
        bits, tiles = launch(framework, None, [mask])
        # The mask is held until the launches are made, so that its memory is not handed out again.
        inputs["mask_bits"] = dataclasses.replace(bits, owner=(bits.owner, mask))
        inputs["mask_tiles"] = tiles
    return _placed(spec, tuple(inputs), *layouts), list(inputs.values())


def _spec(parts: list[View], others: tuple[str, ...], attributes: dict[str, Any]) -> AttentionSpec:
    """The node, as if Q, K and V were whole tensors. It is the same at every batch and length."""
    sizes = tuple((part.dtype, (-1,) * (len(part.shape) - 2) + part.shape[-2:]) for part in parts)
    # Any other value, such as a tensor of one element, may change and yet have the same hash.
    is_plain = all(isinstance(value, _PLAIN) for value in attributes.values())
    return (_infer if is_plain else _infer.__wrapped__)(sizes, others, **attributes)


@functools.lru_cache(maxsize=256)
def _infer(
    parts: tuple[tuple[str, tuple[int, ...]], ...], others: tuple[str, ...], **attributes: Any
) -> AttentionSpec:
    tensors = {name: TensorDesc(*part) for name, part in zip("qkv", parts, strict=True)}
    arguments = tensors | dict.fromkeys(others, TensorDesc("", ())) | attributes
    return attention_spec(arguments, "bshd", lambda tensor: tensor.dtype)[0]


@functools.lru_cache(maxsize=256)
def _placed(spec: AttentionSpec, inputs: tuple[str, ...], q: str, k: str, v: str) -> AttentionSpec:
    return dataclasses.replace(spec, inputs=inputs, q_layout=q, k_layout=k, v_layout=v)


def _check_types(parts: list[View]) -> None:
    q, k, v = parts
    if (q.dtype, k.dtype, v.dtype) not in _TYPES:
        alike = dict.fromkeys(types[0] for types in _TYPES)
        raise InputError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}: cast all three to one of "
            f"{', '.join(alike)}, or give a form of docs/quantised.md"
        )


def _check_shapes(parts: list[View], k_values: int, *, ragged: bool, paged: bool) -> None:
    """An element of K holds `k_values` values."""
    q, k, v = parts
    if not (
        len(q.shape) == (3 if ragged else 4)
        and len(k.shape) == len(v.shape) == (4 if paged else len(q.shape))
        and (paged or q.shape[:-3] == k.shape[:-3])
        and q.shape[-1] == k.shape[-1] * k_values
        and k.shape[:-1] == v.shape[:-1]
    ):
        batch = "" if ragged else "B, "
        keys = "pages, tokens" if paged else f"{batch}T"
        half = " / 2" if k_values == 2 else ""
        raise InputError(
            f"q, k and v have the shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}: "
            f"give [{batch}S, H, D], [{keys}, Hk, D{half}] and [{keys}, Hk, Dv{half}]"
            + (", since bytes beside a 16-bit q are an FP4 cache" if half else "")
        )


def _starts(part: View, whole: View) -> bool:
    """Whether `part` is the first columns of `whole`."""
    if part.pointer != whole.pointer or len(part.shape) != len(whole.shape):
        return False
    same_rows = same_elements(part.shape, part.strides, whole.strides)
    return same_rows and (0,) < part.shape[-1:] < whole.shape[-1:]


def _place(
    framework: Framework, parts: list[View], *, latent: bool, packable: bool
) -> tuple[dict[str, View], list[str]]:
    """The node's inputs that hold Q, K and V, and the three layout attributes."""
    sources = [find_source([part]) for part in parts]
    names = ["q", "k", "v"]
    if latent:
        del names[2], sources[2]
    for first, name in enumerate(("qkv", "kv") if packable and not latent else ()):
        alike = len({part.dtype for part in parts[first:]}) == 1
        if alike and None in sources[first:] and (packed := find_source(parts[first:])):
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


def _place_fp4(
    framework: Framework, parts: list[View], block_scales: dict[str, Any], *, latent: bool
) -> tuple[dict[str, View], list[str]]:
    """As `_place`, with the block scales. V is inside K only if its scales are inside K's."""
    given = {name: array for name, array in block_scales.items() if array is not None}
    if latent and len(given) == 2:
        of_k, of_v = (framework.view(name, array) for name, array in given.items())
        if latent := _starts(of_v, of_k):
            del given["v_block_scales"]
    inputs, layouts = _place(framework, parts, latent=latent, packable=False)
    for name, layout in zip(block_scales, layouts[1:], strict=True):
        if name in given:
            view, in_place = fp4_scales(framework, name, given[name], layout)
            inputs[name] = view if in_place else framework.copy(name, view, FP8)
    return inputs, layouts
