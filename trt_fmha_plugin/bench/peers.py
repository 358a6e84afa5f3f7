"""Other attention libraries, each called in its fastest way that computes the same result."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trt_fmha_plugin.bench.inputs import Contender, UnsupportedError
from trt_fmha_plugin.bench.workloads import Workload
from trt_fmha_plugin.ops.operators import AttentionSpec

# Powers of two that lift probabilities and outputs clear of FP8's smallest numbers.
_FP8_PROBABILITY_GAIN = 256.0
_FP8_OUTPUT_GAIN = 64.0


class Problem(Protocol):
    """Attention on tensors of [batch, length, heads, size]. Each call of a peer reads `q` anew."""

    workload: Workload
    spec: AttentionSpec
    q: Tensor
    caches: list[tuple[Tensor, Tensor]]
    lengths: Tensor | None
    extras: dict[str, Tensor]
    withheld: str | None


def refuse(inputs: Problem, *features: str) -> None:
    """Raises UnsupportedError if the workload has one of these features, or one that all lack."""
    if inputs.withheld:
        raise UnsupportedError(f"not called with {inputs.withheld}")
    w = inputs.workload
    if w.dtype not in ("bf16", "fp16", "e4m3"):
        raise UnsupportedError(f"no such form as {w.dtype}")
    present = {
        "FP8": w.dtype == "e4m3",
        "bias": w.bias,
        "soft cap": w.softcap > 0,
        "key lengths": inputs.lengths is not None,
        "separate V size": w.value_size != w.head_dim,
        "MLA": w.latent,
        "window": w.window > 0,
        "window ahead": w.window > 0 and not w.causal and w.q_len > 1,
        # Peers get lengths instead of the mask, which would move the diagonal.
        "key mask beside a diagonal": w.key_mask and (w.causal or w.window > 0),
    }
    for feature in ("key mask beside a diagonal", *features):
        if present[feature]:
            raise UnsupportedError(f"no {feature}")


def import_peer(name: str, package: str) -> Any:
    """Raises UnsupportedError if the package is missing."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnsupportedError(f"needs `pip install {package}` ({error})") from error


def _cudnn(inputs: Problem) -> Contender:
    """Through PyTorch where that can state the problem without a mask tensor."""
    w = inputs.workload
    beyond_sdpa = w.causal and (w.q_len != w.kv_len or w.bias)
    if inputs.lengths is not None or w.dtype == "e4m3" or w.window or beyond_sdpa:
        return cudnn_frontend(inputs)
    refuse(inputs, "soft cap", "MLA")

    def call(k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(
                inputs.q.transpose(1, 2),
                k.transpose(1, 2),
                v.transpose(1, 2),
                attn_mask=inputs.extras.get("bias"),
                is_causal=w.causal,
                scale=inputs.spec.scale,
                enable_gqa=w.q_heads != w.kv_heads,
            )
        return out.transpose(1, 2)

    return Contender(call)


@functools.cache
def _cudnn_library() -> tuple[Any, int]:
    cudnn = import_peer("cudnn", "nvidia-cudnn-frontend")
    return cudnn, cudnn.create_handle()


def cudnn_frontend(inputs: Problem) -> Contender:
    """cuDNN through its own interface, which has lengths, windows and FP8."""
    refuse(inputs, "soft cap", "MLA")
    cudnn, handle = _cudnn_library()
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    w, spec, fp8 = inputs.workload, inputs.spec, inputs.workload.dtype == "e4m3"
    types = cudnn.data_type
    graph = cudnn.pygraph(
        io_data_type={"bf16": types.BFLOAT16, "fp16": types.HALF, "e4m3": types.FP8_E4M3}[w.dtype],
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        handle=handle,
    )
    bound: dict[Any, Tensor] = {}

    def given(tensor: Tensor) -> Any:
        node = graph.tensor(list(tensor.shape), list(tensor.stride()), data_type=tensor.dtype)
        bound[node] = tensor
        return node

    def produced(node: Any, tensor: Tensor) -> None:
        node.set_output(True).set_dim(list(tensor.shape)).set_stride(list(tensor.stride()))
        node.set_data_type(tensor.dtype)
        bound[node] = tensor

    def scalar(value: float) -> Tensor:
        return torch.full((1, 1, 1, 1), value, dtype=torch.float32, device="cuda")

    nodes = [given(tensor.transpose(1, 2)) for tensor in (inputs.q, *inputs.caches[0])]
    options: dict[str, Any] = {"attn_scale": spec.scale, "generate_stats": False}
    if w.bias:
        options["bias"] = given(inputs.extras["bias"])
    if inputs.lengths is not None:
        lengths = inputs.lengths.view(-1, 1, 1, 1)
        options["use_padding_mask"] = True
        options["seq_len_q"] = given(torch.full_like(lengths, w.q_len))
        options["seq_len_kv"] = given(lengths)
    if w.causal or w.window:
        prefix = "" if fp8 else "diagonal_band_"
        options[f"{prefix}right_bound"] = 0 if w.causal else w.window
        if w.window:
            options[f"{prefix}left_bound"] = w.window + 1  # counts the query's own key
        if w.q_len != w.kv_len or inputs.lengths is not None:
            options["diagonal_alignment"] = cudnn.diagonal_alignment.BOTTOM_RIGHT

    if fp8:
        scales = (1, 1, 1, 1 / _FP8_PROBABILITY_GAIN, _FP8_PROBABILITY_GAIN, _FP8_OUTPUT_GAIN)
        result, _, *maxima = graph.sdpa_fp8(*nodes, *(given(scalar(s)) for s in scales), **options)
        for maximum in maxima:
            produced(maximum, scalar(0))
    else:
        result, _ = graph.sdpa(*nodes, **options)
    out = inputs.q.new_empty(w.batch, w.q_len, w.q_heads, w.value_size)
    produced(result, out.transpose(1, 2))
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    graph.build_plans()
    workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device="cuda")

    def call(k: Tensor, v: Tensor) -> Tensor:
        given = dict(zip([*nodes, result], (inputs.q, k, v, torch.empty_like(out)), strict=True))
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        graph.execute(bound | given, workspace, handle=handle)
        return given[result]

    return Contender(call, _FP8_OUTPUT_GAIN if fp8 else 1.0)


def _flash_attention_3(inputs: Problem) -> Contender:
    refuse(inputs, "bias")
    fa3 = import_peer("fa3_fwd_interface", "fa3-fwd")
    w, spec = inputs.workload, inputs.spec

    def call(k: Tensor, v: Tensor) -> Tensor:
        q, qv = inputs.q, None
        if w.latent:
            q, qv, k = q[..., w.value_size :], q[..., : w.value_size], k[..., w.value_size :]
        out: Tensor = fa3.flash_attn_with_kvcache(
            q,
            k,
            v,
            qv=qv,
            cache_seqlens=inputs.lengths,
            softmax_scale=spec.scale,
            causal=w.causal,
            window_size=(spec.window_left, spec.window_right),
            softcap=w.softcap,
            num_splits=0 if w.cold else 1,  # its own defaults for decoding and for contexts
        )
        return out

    return Contender(call)


def _flash_attention_2(inputs: Problem) -> Contender:
    """The operator behind PyTorch's flash back end, which also has windows and bottom-right."""
    refuse(inputs, "FP8", "bias", "soft cap", "key lengths", "separate V size")
    w, spec = inputs.workload, inputs.spec

    def call(k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = torch.ops.aten._flash_attention_forward(
            inputs.q,
            k,
            v,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=w.q_len,
            max_k=w.kv_len,
            dropout_p=0.0,
            is_causal=w.causal,
            return_debug_mask=False,
            scale=spec.scale,
            window_size_left=w.window or None,
            window_size_right=(0 if w.causal else w.window) if w.window else None,
        )[0]
        return out

    return Contender(call)


PEERS: dict[str, Callable[[Problem], Contender]] = {
    "cuDNN": _cudnn,
    "FA3": _flash_attention_3,
    "FA2": _flash_attention_2,
}
