"""The operators for PyTorch. They run eagerly, and ``torch.onnx.export`` writes them as nodes.

On a GPU they launch the plugin's kernels. On the CPU they run their expansion in ONNX Runtime,
which gives the same results slowly. They are for inference, and have no gradient.
"""

from trt_fmha_plugin.torch._libraries import register_with_transformers, use_in_diffusers
from trt_fmha_plugin.torch._nodes import attention, batched_gemm, kv_append, pack_mask
from trt_fmha_plugin.torch._sdpa import scaled_dot_product_attention

__all__ = [
    "attention",
    "batched_gemm",
    "kv_append",
    "pack_mask",
    "register_with_transformers",
    "scaled_dot_product_attention",
    "use_in_diffusers",
]
