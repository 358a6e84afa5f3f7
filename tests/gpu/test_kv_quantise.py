"""FmhaKvAppend into FP8 and FP4 caches, bit for bit."""

import ml_dtypes
import numpy as np
import pytest

from trt_fmha_plugin.ops.operators import KV_APPEND, KvAppendSpec

from .device import torch
from .harness import Call

FP8 = torch.float8_e4m3fn
HEADS, PAGE, UNWRITTEN = 3, 8, 0x55


def _fp8(x):
    return np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn)


def _codes(fp8):
    return np.where(np.isnan(fp8), 0x7F, fp8.view(np.uint8)).astype(np.uint8)


@np.errstate(all="ignore")
def _stored(tokens, scale, fp4):
    """The formulas of docs/quantised.md: the cache's bytes, and for FP4 its block scales' too."""
    x = tokens.float().numpy() / np.float32(scale)
    if not fp4:
        return [torch.from_numpy(_codes(_fp8(x)))]
    blocks = x.reshape(*x.shape[:-1], -1, 16)
    scales = _fp8(np.abs(blocks).max(-1) * np.float32(1 / 6))
    wide = scales.astype(np.float32)[..., None]
    values = np.clip(np.where(wide > 0, blocks / wide, 0), -6, 6).reshape(x.shape)
    nibbles = values.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    pairs = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    return [torch.from_numpy(pairs), torch.from_numpy(_codes(scales))]


def _caches(part, outer, size, fp4):
    sizes = {"cache": size // 2, "block_scales": size // 16} if fp4 else {"cache": size}
    return {
        f"{part}_{name}": torch.full((*outer, last), UNWRITTEN, dtype=torch.uint8).view(
            torch.int8 if fp4 and name == "cache" else FP8
        )
        for name, last in sizes.items()
    }


def _append(inputs, **attributes):
    """The outputs' bytes, by the names of their inputs."""
    spec = KvAppendSpec(
        inputs=tuple(inputs),
        num_kv_heads=inputs["k"].shape[-2],
        head_size=inputs["k"].shape[-1],
        v_head_size=inputs["v"].shape[-1] if "v" in inputs else 0,
        kv_type="e2m1" if "k_block_scales" in inputs else "",
        **attributes,
    )
    call = Call(KV_APPEND, spec.to_attributes(), inputs)
    call.launch()
    return {n: out.view(torch.uint8) for n, out in zip(spec.caches, call.finish(), strict=True)}


@pytest.mark.parametrize("sm", ["", "75"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fp4", [False, True])
@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_every_16_bit_value(monkeypatch, sm, dtype, fp4, scale):
    """Among its neighbours, beside a 6, and among strangers. SM 75 converts in software."""
    monkeypatch.setenv("TRT_FMHA_SM", sm)
    torch.manual_seed(0)
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    beside_six = torch.cat([every.view(-1, 8), torch.full((2**13, 8), 6, dtype=dtype)], 1)
    k = torch.cat([every, beside_six.flatten(), every[torch.randperm(2**16)]]).view(1, -1, 1, 64)
    caches = _caches("k", k.shape[:3], 64, fp4)
    lengths = torch.tensor([k.shape[1]], dtype=torch.int32)
    results = _append({**caches, "k": k, "kv_lengths": lengths}, k_scale=scale)
    for name, wanted in zip(caches, _stored(k, scale, fp4), strict=True):
        torch.testing.assert_close(results[name], wanted, rtol=0, atol=0)


@pytest.mark.sanitizer
@pytest.mark.parametrize("fp4", [False, True])
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("sizes", [{"k": 128, "v": 64}, {"k": 576}], ids=["kv", "latent"])
def test_pages_offsets_and_both_kinds_of_scale(fp4, layout, sizes):
    """The second sequence is left-padded, and the third has a page outside the pool."""
    torch.manual_seed(0)
    offsets, lengths, table = [0, 11, 16, 26], [13, 3, 12], [[4, 1], [0, -7], [2**31 - 1, 3]]
    places = [
        (token, table[n][key // PAGE], key % PAGE)
        for n, length in enumerate(lengths)
        for token in range(offsets[n], offsets[n + 1])
        if (key := length - offsets[n + 1] + token) >= 0 and table[n][key // PAGE] < 5
    ]
    tokens, pages, slots = map(list, zip(*places, strict=True))
    indices = {"q_offsets": offsets, "kv_lengths": lengths, "page_table": table}
    inputs = {name: torch.tensor(values, dtype=torch.int32) for name, values in indices.items()}
    attributes, wanted = {}, {}
    for (part, size), factor in zip(sizes.items(), (0.07, 1.9), strict=False):
        inputs[part] = torch.randn(offsets[-1], HEADS, size).bfloat16()
        inputs[f"{part}_scale"], attributes[f"{part}_scale"] = torch.tensor([factor]), factor / 3
        caches = _caches(part, (5, PAGE, HEADS), size, fp4)
        stored = _stored(inputs[part], np.float32(factor) * np.float32(factor / 3), fp4)
        for (name, cache), values in zip(caches.items(), stored, strict=True):
            wanted[name] = cache.view(torch.uint8).clone()
            wanted[name][pages, slots] = values[tokens]
            if layout == "bhsd":
                cache, wanted[name] = cache.transpose(1, 2), wanted[name].transpose(1, 2)
            inputs[name] = cache
    results = _append(inputs, new_layout="shd", cache_layout=layout, **attributes)
    torch.testing.assert_close(results, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, FP8], ids=str)
def test_a_packed_fp8_cache(dtype):
    """FP8 tokens are copied."""
    torch.manual_seed(0)
    k, v = (torch.randn(2, 5, HEADS, 48).to(dtype) for _ in "kv")
    inputs = _caches("kv", (2, 2, 9, HEADS), 48, fp4=False)
    wanted = inputs["kv_cache"].view(torch.uint8).clone()
    wanted[:, :, 2:7] = _stored(torch.stack([k, v], 1), 1, fp4=False)[0]
    inputs |= {"k": k, "v": v, "kv_lengths": torch.tensor([7, 7], dtype=torch.int32)}
    assert torch.equal(_append(inputs, cache_layout="bpshd")["kv_cache"], wanted)
