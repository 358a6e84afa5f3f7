"""Calls of scaled_dot_product_attention, which the CPU, the fake driver and the GPU all make."""

import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from trt_fmha_plugin.torch import scaled_dot_product_attention

Q, K = (2, 4, 5, 16), (2, 4, 9, 16)
# The shapes of the query, key and value, and the options. A mask is given as its kind and shape.
CASES = {
    "plain": (Q, K, K, {}),
    "scale": (Q, K, (2, 4, 9, 24), {"scale": 0.7}),
    "causal, fewer queries": (Q, K, K, {"is_causal": True}),
    "causal, more queries": (K, Q, Q, {"is_causal": True}),
    "causal, one query": ((2, 4, 1, 16), K, K, {"is_causal": True}),
    "lower right": (Q, K, K, {"attn_mask": causal_lower_right(5, 9)}),
    "upper left": (Q, K, K, {"attn_mask": causal_upper_left(5, 9)}),
    "groups": (Q, (2, 2, 9, 16), (2, 2, 9, 16), {"enable_gqa": True}),
    "groups of two sizes": (Q, (2, 2, 9, 16), (2, 1, 9, 16), {"enable_gqa": True}),
    "groups, three axes": (Q[1:], (2, 9, 16), (2, 9, 16), {"enable_gqa": True}),
    "one key head": (Q, (2, 1, 9, 16), (2, 1, 9, 16), {}),
    "one query head": ((2, 1, 5, 16), K, K, {}),
    "one query for the batch": ((1, 4, 5, 16), K, K, {}),
    "keys of lower rank": (Q, K[1:], K[2:], {}),
    "two axes": (Q[2:], K[2:], K[2:], {"attn_mask": ("bool", 5, 9)}),
    "three axes": (Q[1:], K[1:], K[1:], {"attn_mask": ("bool", 4, 5, 9)}),
    "five axes": ((3, *Q), (3, *K), (1, *K), {"attn_mask": ("bool", 2, 1, 5, 9)}),
    "five axes, one mask": ((3, *Q), (3, *K), (3, *K), {"attn_mask": ("added", 5, 9)}),
    "mask": (Q, K, K, {"attn_mask": ("bool", 2, 4, 5, 9)}),
    "mask of heads": (Q, K, K, {"attn_mask": ("bool", 4, 5, 9)}),
    "mask of keys": (Q, K, K, {"attn_mask": ("bool", 2, 1, 1, 9)}),
    "mask of queries": (Q, K, K, {"attn_mask": ("bool", 2, 1, 5, 1)}),
    "bias": (Q, K, K, {"attn_mask": ("added", 1, 4, 5, 9)}),
    "bias of keys": (Q, K, K, {"attn_mask": ("added", 2, 1, 1, 9)}),
    "no queries": ((2, 4, 0, 16), K, K, {}),
    "no keys": (Q, (2, 4, 0, 16), (2, 4, 0, 16), {}),
}
# PyTorch's own bounds for these types, with an absolute part for the rounding of probabilities.
BOUNDS = {torch.float16: (1e-3, 2e-3), torch.bfloat16: (1.6e-2, 1.6e-2)}


def check(name, dtype=torch.float16, device="cpu", tokens_first=False):
    """Compares with PyTorch's function in float64."""
    *shapes, options = CASES[name]
    torch.manual_seed(0)
    parts = [torch.randn(shape).to(device, dtype) for shape in shapes]
    if tokens_first:
        parts = [
            x.transpose(1, 2).contiguous().transpose(1, 2) if x.ndim == 4 else x for x in parts
        ]
    ours, theirs = dict(options), dict(options)
    if isinstance(options.get("attn_mask"), tuple):
        kind, *shape = options["attn_mask"]
        mask = exact = torch.rand(shape) < 0.6
        if kind == "added":
            mask = torch.randn(shape).to(dtype).masked_fill(~mask, -torch.inf)
            exact = mask.double()
        ours["attn_mask"], theirs["attn_mask"] = mask.to(device), exact
    got = scaled_dot_product_attention(*parts, **ours)
    wide = (x.cpu().double() for x in parts)
    wanted = torch.nn.functional.scaled_dot_product_attention(*wide, **theirs)
    assert got.dtype == dtype
    rtol, atol = BOUNDS[dtype]
    torch.testing.assert_close(got.cpu().double(), wanted, rtol=rtol, atol=atol)
