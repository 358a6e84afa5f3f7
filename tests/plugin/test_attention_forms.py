"""Nodes that attention() and kv_append() make of quantised arrays. The plugin checks them."""

import contextlib
import importlib

import pytest

from trt_fmha_plugin import InputError, attention, kv_append
from trt_fmha_plugin.runtime import _frameworks, cuda
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

torch = pytest.importorskip("torch")
FP8 = torch.float8_e4m3fn
B, S, T, H, D = 2, 5, 200, 4, 128


@pytest.fixture
def nodes(monkeypatch):
    """The spec and the inputs of each launch, on CPU tensors that pass for a GPU's."""
    made = []

    class OnCpu(_frameworks.Torch):
        def __init__(self, q, *_):
            self._torch, self._torch_device, self.device, self.stream = torch, q.device, 0, 0

    def launch(framework, spec, inputs, outputs=None):
        made.append((spec, dict(zip(spec.inputs, inputs, strict=True))))
        layer = Layer(
            spec.op_type, spec.to_attributes(), [TensorDesc(x.dtype, x.shape) for x in inputs]
        )
        descs = layer.output_descs([x.shape for x in inputs])
        assert outputs is None or descs == [TensorDesc(x.dtype, x.shape) for x in outputs]
        return [framework.empty(desc.shape, desc.dtype) for desc in descs]

    monkeypatch.setattr(_frameworks, "Torch", OnCpu)
    monkeypatch.setattr(cuda, "on_device", contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "__dlpack_device__", lambda _: (2, 0))
    for module in ("attention", "kv_cache"):
        monkeypatch.setattr(
            importlib.import_module(f"trt_fmha_plugin.runtime.{module}"), "launch", launch
        )
    return made


def tokens(dtype, length=T, size=D):
    return torch.randint(1, 9, (B, length, H, size)).to(dtype)


def heads_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def test_a_number_is_an_attribute_and_an_array_an_input(nodes):
    q, k, v = torch.stack([tokens(FP8)] * 3, 2).unbind(2)
    out = attention(q, k, v, q_scale=0.5, v_scale=torch.tensor(3.0, dtype=torch.float64))
    [(spec, inputs)] = nodes
    assert (out.dtype, spec.inputs, spec.q_scale, spec.v_scale) == (FP8, ("qkv", "v_scale"), 0.5, 1)
    assert inputs["v_scale"].owner.dtype == torch.float32 and inputs["v_scale"].owner == 3


def test_fp4_scales_follow_the_layout_of_their_cache(nodes):
    k, v = (heads_first(tokens(torch.uint8, size=size)) for size in (D // 2, 32))
    k_scales, v_scales = heads_first(tokens(FP8, size=D // 16)), tokens(FP8, size=4)
    options = {"k_block_scales": k_scales, "v_block_scales": v_scales, "output_lse": True}
    results = attention(tokens(torch.bfloat16, S), k, v, out_type="e2m1", **options)
    [(spec, inputs)] = nodes
    assert (spec.kv_type, spec.v_head_size, spec.v_layout) == ("e2m1", 64, "bhsd")
    assert inputs["k_block_scales"].pointer == k_scales.data_ptr()
    assert torch.equal(inputs["v_block_scales"].owner.float(), v_scales.float().transpose(1, 2))
    assert [x.shape[-1] for x in results] == [32, S, 4]


@pytest.mark.parametrize("own_scales", [False, True])
def test_v_is_inside_an_fp4_cache_only_if_its_scales_are_too(nodes, own_scales):
    k, scales = tokens(torch.int8, size=D // 2), tokens(FP8, size=D // 16)
    v_scales = scales[..., :4].clone() if own_scales else scales[..., :4]
    q = tokens(torch.float16, S)
    attention(q, k, k[..., :32], k_block_scales=scales, v_block_scales=v_scales)
    [(_, inputs)] = nodes
    assert ("v" in inputs) == ("v_block_scales" in inputs) == own_scales


def test_blocks_have_their_usual_sizes(nodes):
    parts = [tokens(torch.float16)] * 3
    attention(*parts, quantize=True)
    attention(*parts, k_block=64)
    counts = {"q_block_scales": T, "k_block_scales": 2, "v_block_scales": D}
    scales = {name: torch.ones(B, H, count) for name, count in counts.items()}
    attention(tokens(torch.int8), tokens(torch.int8), tokens(FP8), out_type="float16", **scales)
    blocks = [(spec.q_block, spec.k_block, spec.v_block, spec.scale) for spec, _ in nodes]
    assert blocks == [(1, keys, 1, D**-0.5) for keys in (128, 64, 128)]


def test_kv_append_writes_fp4_and_its_scales_in_place(nodes):
    caches = [heads_first(tokens(torch.uint8, size=D // 2)) for _ in "kv"]
    scales = {f"{n}_block_scales": heads_first(tokens(FP8, size=D // 16)) for n in "kv"}
    rest = (tokens(torch.float16, S), tokens(torch.float16, S), torch.tensor([9, 5]))
    kv_append(*caches, *rest, k_scale=2, v_scale=torch.ones(1), **scales)
    [(spec, inputs)] = nodes
    assert (spec.kv_type, spec.cache_layout, spec.k_scale) == ("e2m1", "bhsd", 2)
    written = [x.data_ptr() for x in (*caches, *scales.values())]
    assert [inputs[name].pointer for name in spec.caches] == written
    with pytest.raises(InputError, match="v_block_scales cannot be written in place"):
        kv_append(*caches, *rest, **scales | {"v_block_scales": tokens(FP8, size=D // 16)})


def test_refusals(nodes):
    q, fp4 = tokens(torch.float16, S), tokens(torch.int8, size=D // 2)
    for arrays, options, reason in (
        ((q, tokens(FP8), tokens(torch.float16)), {}, "give a form of"),
        ((q, tokens(torch.int8), tokens(torch.int8)), {}, "are an FP4 cache"),
        ((q, fp4, fp4), {}, "needs k_block_scales"),
        ((q, fp4, fp4), {"k_block_scales": tokens(torch.float32, size=8)}, "give float8_e4m3fn"),
        ((q, q, q), {"k_scale": 2.0}, "k_scale"),
        ((q, q, q), {"k_scale": [1.0]}, "give a number"),
        ((q, q, q), {"quantize": True, "k_block": 3}, "power of two"),
        ((q, q, q), {"quantize": True, "v_scale": torch.ones(2)}, "one element"),
    ):
        with pytest.raises(InputError, match=reason):
            attention(*arrays, **options)
