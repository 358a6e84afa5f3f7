"""FmhaBatchedGemm as a function on GPU arrays."""

from __future__ import annotations

import dataclasses
from typing import Any

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.inputs import BATCHED_GEMM
from trt_fmha_plugin.ops.node_specs import gemm_spec
from trt_fmha_plugin.ops.operators import FP8, GEMM_INPUTS, GEMM_SCALES
from trt_fmha_plugin.runtime import cuda
from trt_fmha_plugin.runtime._dlpack import View
from trt_fmha_plugin.runtime._frameworks import Framework, framework_of
from trt_fmha_plugin.runtime._inputs import optional_input, sort_scales
from trt_fmha_plugin.runtime._launch import launch
from trt_fmha_plugin.runtime._views import ALIGNMENT, is_dense


def batched_gemm(a: Any, b: Any, *, stream: int | None = None, **options: Any) -> Any:
    """Multiplies FP8 matrices: ``out[i] = a[i] @ b[i].T``. Needs a Hopper GPU.

    ``a`` is [batch, M, K] or [M, K], and ``b`` is [batch, N, K] or [N, K], unless ``a_layout`` or
    ``b_layout`` says otherwise. Views with the first two axes transposed are read in place.
    ``options`` are the other inputs and attributes of docs/gemm.md; ``out_type`` defaults to
    "bfloat16". ``a_scale``, ``b_scale`` and ``out_scale`` are numbers, or GPU arrays with one value
    or one for each batch. With ``output_block_scales`` the result is a pair of the output and its
    scales. Streams are as for ``attention``.
    """
    framework = framework_of(a, stream, "a")
    with cuda.on_device(framework.device):
        given = {name: options.pop(name, None) for name in GEMM_SCALES}
        scales = {name: scale for name, scale in given.items() if scale is not None}
        inputs, numbers = sort_scales(framework, BATCHED_GEMM, scales)
        spec, arrays = gemm_spec({"a": a, "b": b, **options, **numbers})
        layouts: dict[str, Any] = {}
        for name in "ab":
            group = {n: arrays.pop(n) for n in (name, f"{name}_block_scales") if n in arrays}
            views, layouts[f"{name}_layout"] = _operand(framework, group, spec.layout_of(name))
            inputs |= views
        inputs |= {n: optional_input(framework, BATCHED_GEMM[n], x) for n, x in arrays.items()}
        spec = dataclasses.replace(spec, inputs=tuple(inputs), **layouts)
        outputs = framework.finish(launch(framework, spec, list(inputs.values())))
    return tuple(outputs) if spec.output_block_scales else outputs[0]


def _operand(
    framework: Framework, arrays: dict[str, Any], layout: str
) -> tuple[dict[str, View], str]:
    """An operand and its block scales as the node takes them, and their layout."""
    views = {name: framework.view(name, array) for name, array in arrays.items()}
    for name, view in views.items():
        if (view.dtype != FP8) if GEMM_INPUTS[name] == FP8 else ("float" not in view.dtype):
            raise InputError(f"{name} is {view.dtype}: give {GEMM_INPUTS[name]}")
    values = next(iter(views.values()))
    if len(values.shape) == len(layout) == 3 and not is_dense(values):
        swapped = {name: _swapped(view) for name, view in views.items()}
        if is_dense(_swapped(values)):
            views, layout = swapped, layout[1::-1] + layout[2:]

    def placed(name: str, view: View) -> View:
        dtype = GEMM_INPUTS[name]
        aligned = dtype != FP8 or view.pointer % ALIGNMENT == 0
        in_place = view.dtype == dtype and aligned and is_dense(view)
        return view if in_place else framework.copy(name, view, dtype)

    return {name: placed(name, view) for name, view in views.items()}, layout


def _swapped(view: View) -> View:
    shape, strides = (sizes[1::-1] + sizes[2:] for sizes in (view.shape, view.strides))
    return dataclasses.replace(view, shape=shape, strides=strides)
