"""FmhaKvAppend as a function on GPU arrays."""

from __future__ import annotations

from typing import Any

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.inputs import KV_APPEND
from trt_fmha_plugin.ops.node_specs import kv_append_spec
from trt_fmha_plugin.runtime import cuda
from trt_fmha_plugin.runtime._dlpack import View
from trt_fmha_plugin.runtime._frameworks import Framework, framework_of
from trt_fmha_plugin.runtime._inputs import cache_view, fp4_scales, optional_input, sort_scales
from trt_fmha_plugin.runtime._launch import launch
from trt_fmha_plugin.runtime._views import ALIGNMENT, Source, find_source


def kv_append(
    k_cache: Any,
    v_cache: Any,
    k: Any,
    v: Any,
    kv_lengths: Any,
    *,
    page_table: Any = None,
    q_offsets: Any = None,
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
    k_block_scales: Any = None,
    v_block_scales: Any = None,
    stream: int | None = None,
) -> None:
    """Writes new tokens into the caches, in place, as the last ones of each sequence.

    The caches are the ``k`` and ``v`` of ``attention``: [batch, capacity, heads, size], or with
    ``page_table`` [pages, tokens of a page, heads, size]. They may be transposed views, or the two
    halves of one tensor. ``k`` and ``v`` are [batch, new tokens, heads, size], or [tokens, heads,
    size] with ``q_offsets``. ``kv_lengths`` counts the new tokens too, so ``attention`` takes the
    same array. For MLA, ``v_cache`` and ``v`` are None. Streams are as for ``attention``.

    16-bit tokens are quantised for a cache of FP8, or of FP4 (int8 or uint8), with the scales that
    ``attention`` takes. The block scales of FP4 are written in place too.
    """
    if (v_cache is None) != (v is None):
        raise InputError("only one of v_cache and v is given: give both, or for MLA neither")
    framework = framework_of(k_cache, stream)
    with cuda.on_device(framework.device):
        caches = _views(framework, 4, k_cache=k_cache, v_cache=v_cache)
        fresh = _views(framework, 4 if q_offsets is None else 3, k=k, v=v)
        outputs, cache_layout = _in_place(caches)
        for name, array in (("k_block_scales", k_block_scales), ("v_block_scales", v_block_scales)):
            if array is not None:
                outputs[name], in_place = fp4_scales(framework, name, array, cache_layout)
                if not in_place:
                    raise InputError(
                        f"{name} cannot be written in place: give a whole tensor, with its "
                        "cache's order of axes"
                    )
        scale_inputs, scales = sort_scales(
            framework, KV_APPEND, {"k_scale": k_scale, "v_scale": v_scale}
        )
        inputs = {**outputs, **_contiguous(framework, fresh), **scale_inputs}
        indices = {"kv_lengths": kv_lengths, "page_table": page_table, "q_offsets": q_offsets}
        for name, array in indices.items():
            if array is not None:
                inputs[name] = optional_input(framework, KV_APPEND[name], array)
        arguments = {**inputs, **scales, "cache_layout": cache_layout}
        spec, inputs = kv_append_spec(arguments, "bshd", lambda view: view.dtype)
        launch(framework, spec, list(inputs.values()), [inputs[name] for name in spec.caches])
        framework.finish([])


def _views(framework: Framework, rank: int, **arrays: Any) -> dict[str, View]:
    views = {name: cache_view(framework, name, a) for name, a in arrays.items() if a is not None}
    for name, view in views.items():
        if len(view.shape) != rank:
            raise InputError(f"{name} has the shape {list(view.shape)}: give it {rank} axes")
    return views


def _contiguous(framework: Framework, views: dict[str, View]) -> dict[str, View]:
    def serves(view: View) -> bool:
        source = find_source([view])
        return source is not None and source.layout in ("bshd", "shd")

    return {n: v if serves(v) else framework.copy(n, v, v.dtype) for n, v in views.items()}


def _in_place(caches: dict[str, View]) -> tuple[dict[str, View], str]:
    """The node's cache inputs, and their layout."""
    parts = list(caches.values())
    for name, view in caches.items():
        if view.pointer % ALIGNMENT:
            raise InputError(
                f"{name} is at {view.pointer:#x}, and is written in place: align it to "
                f"{ALIGNMENT} bytes"
            )

    def whole(source: Source, part: View) -> View:
        return View(source.pointer, part.dtype, part.itemsize, source.shape, (), parts)

    sources = [source for part in parts if (source := find_source([part]))]
    if len(sources) == len(parts) and sources[0].layout == sources[-1].layout:
        return dict(zip(caches, map(whole, sources, parts), strict=True)), sources[0].layout
    if parts[0].dtype == parts[-1].dtype != "int8" and (packed := find_source(parts)):
        return {"kv_cache": whole(packed, parts[0])}, packed.layout
    raise InputError(
        f"the caches have the strides {[list(part.strides) for part in parts]}, which cannot be "
        "written in place: give whole tensors, both with the same order of axes"
    )
