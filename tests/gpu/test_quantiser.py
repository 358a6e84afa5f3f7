"""What block scales on the fly leave in the workspace, bit for bit."""

import math

import pytest

from trt_fmha_plugin.ops.operators import ATTENTION, AttentionSpec

from .device import POISON, Buffer, torch
from .harness import Call, device_sm, garbage_kept

pytestmark = pytest.mark.skipif(device_sm() != 90, reason="block scales need a Hopper GPU")

ALIGNMENT = 256


def _tensors(batch, heads, kv_heads, queries, keys, size, v_size, dtype=torch.bfloat16):
    """As [B, H, S, D]. K's sums are exact in any order. Each has a stretch of zeros."""
    torch.manual_seed(0)
    q = torch.randn(batch, heads, queries, size) * torch.rand(batch, heads, queries, 1)
    k = torch.randn(batch, kv_heads, keys, size) + 3 * torch.randn(batch, kv_heads, 1, size)
    v = torch.randn(batch, kv_heads, keys, v_size) * torch.randn(batch, kv_heads, 1, v_size).exp()
    q[0, 0, :128], k[0, 0], v[0, 0, :, :8] = 0, 0, 0
    return {"q": q.to(dtype), "k": ((k * 16).round() / 16).to(dtype), "v": v.to(dtype)}


def _scaled(x, axis, block, limit):
    """x over its block scales, and those."""
    count, other = x.shape[axis], 5 - axis
    magnitudes = torch.cat([x.abs(), x.sum(other, keepdim=True) * 0], other).amax(other)
    padded = torch.nn.functional.pad(magnitudes, (0, -count % block))
    largest = padded.view(*x.shape[:2], math.ceil(count / block), block).amax(-1)
    scales = largest / torch.full_like(largest, limit)
    each = scales.repeat_interleave(block, -1)[..., :count].unsqueeze(other)
    return torch.where(each > 0, x / each, 0), scales


def _transposed(v):
    """Each whole run of 128 keys lies column by column, in the orders that the product needs."""
    whole = v.shape[2] // 128 * 128
    runs = (
        v[:, :, :whole]
        .unflatten(2, (whole // 128, 8, 2, 4, 2))
        .unflatten(-1, (v.shape[3] // 16, 8, 2))
    )
    turned = runs.permute(0, 1, 2, 7, 9, 8, 3, 5, 4, 6).reshape(v[:, :, :whole].shape)
    return torch.cat([turned, v[:, :, whole:]], 2)


def _expected(tensors, spec, lengths):
    """The formulas of docs/quantised.md, in the order of the workspace."""
    q, k, v = (tensors[name].float() for name in "qkv")
    counted = (torch.arange(k.shape[2]) < lengths[:, None])[:, None, :, None]
    k, v = torch.where(counted, k, 0), torch.where(counted, v, 0)
    if not (spec.softcap or spec.output_lse or "sinks" in spec.inputs):
        mean = k.sum(2, keepdim=True) / counted.sum(2, keepdim=True).clamp(min=1)
        k = torch.where(counted, k - mean, 0)
    q, q_scales = _scaled(q, 2, spec.q_block, 127)
    k, k_scales = _scaled(k, 2, spec.k_block, 127)
    v, v_scales = _scaled(v, 3, spec.v_block, 448)
    queries = {"q": q.round().to(torch.int8), "q_block_scales": q_scales}
    return {
        **(queries if spec.q_block > 1 else {}),  # otherwise the attention kernel quantises them
        "k": k.round().to(torch.int8),
        "k_block_scales": k_scales,
        "v": _transposed(v).to(torch.float8_e4m3fn),
        "v_block_scales": v_scales,
    }


class Quantiser(Call):
    """A node with a workspace that the test can read."""

    def __init__(self, tensors, blocks=(1, 128, 1), layout="bshd", extra=None, **attributes):
        self.tensors, self.extra = tensors, extra or {}
        order = ["bhsd".index(letter) for letter in layout]
        inputs = {name: tensor.permute(order) for name, tensor in tensors.items()} | self.extra
        self.spec = AttentionSpec(
            inputs=tuple(inputs),
            num_heads=tensors["q"].shape[1],
            num_kv_heads=tensors["k"].shape[1],
            head_size=tensors["k"].shape[3],
            v_head_size=tensors["v"].shape[3],
            scale=0.1,
            **{f"{name}_layout": layout for name in "qkv"},
            **{f"{name}_block": size for name, size in zip("qkv", blocks, strict=True)},
            **attributes,
        )
        super().__init__(ATTENTION, self.spec.to_attributes(), inputs)
        self.blank = torch.full((self.layer.workspace_bytes,), POISON, dtype=torch.uint8)
        self.workspace = Buffer(self.blank)

    def launch(self):
        self.context.enqueue(
            self.shapes,
            [buffer.pointer for buffer in self.inputs.values()],
            [buffer.pointer for buffer in self.outputs],
            torch.cuda.current_stream().cuda_stream,
            self.workspace.pointer,
        )

    def written(self):
        self.finish()
        memory, overruns = self.workspace.read()
        assert not overruns
        self.workspace.write(self.blank)
        return memory

    def results(self):
        """By name, what the workspace holds and what it should."""
        batch, _, keys, _ = self.tensors["k"].shape
        lengths = self.extra.get("kv_lengths", torch.full((batch,), keys))
        memory, start = self.written(), 0
        for name, wanted in _expected(self.tensors, self.spec, lengths).items():
            got = memory[start : start + wanted.nbytes].view(wanted.dtype).view(wanted.shape)
            start += math.ceil(wanted.nbytes / ALIGNMENT) * ALIGNMENT
            yield name, got.float(), wanted.float()

    def check_twice(self):
        """The second launch finds the counters as the first left them."""
        for _ in range(2):
            self.launch()
            for name, got, wanted in self.results():
                torch.testing.assert_close({name: got}, {name: wanted}, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("sizes", "blocks", "layout"),
    [
        ((1, 12, 12, 1500, 1500, 128, 128), (1, 128, 1), "bshd"),
        ((2, 6, 2, 300, 777, 64, 64), (128, 64, 64), "bhsd"),
        ((3, 4, 1, 129, 1, 48, 16), (32, 1, 4), "sbhd"),
        ((2, 2, 2, 1, 3000, 256, 256), (64, 16, 256), "bshd"),
        ((1, 3, 3, 257, 200, 192, 128), (4, 128, 2**20), "bshd"),
        ((2, 2, 1, 70, 130, 80, 112), (2, 8, 32), "bhsd"),
        ((2, 2, 2, 70, 0, 128, 128), (1, 128, 1), "bshd"),
        ((150, 8, 8, 9, 260, 16, 16), (8, 128, 1), "bshd"),
    ],
    ids=str,
)
def test_shapes_blocks_and_layouts(sizes, blocks, layout, dtype):
    Quantiser(_tensors(*sizes, dtype), blocks, layout).check_twice()


@pytest.mark.sanitizer
@pytest.mark.parametrize("size", [32, 128, 144])
def test_slack_counts_for_nothing(size):
    lengths = torch.tensor([300, 0, 129, 5, 2**31 - 1, -(2**31)], dtype=torch.int32)
    tensors = _tensors(6, 4, 2, 40, 400, size, size)
    for n, length in enumerate(lengths.clamp(min=0)):
        tensors["k"][n, :, length:] = tensors["v"][n, :, length:] = math.nan
    Quantiser(tensors, extra={"kv_lengths": lengths}).check_twice()


@pytest.mark.parametrize(
    "option", [{"softcap": 30.0}, {"output_lse": True}, {"extra": {"sinks": torch.ones(4)}}]
)
def test_k_keeps_its_mean_where_that_would_show(option):
    Quantiser(_tensors(2, 4, 2, 200, 300, 128, 128), **option).check_twice()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_what_is_not_finite_reaches_its_scales(dtype, value):
    tensors = _tensors(1, 2, 2, 200, 300, 128, 128, dtype)
    for tensor in tensors.values():
        tensor[0, 1, 150, 77] = value
    node = Quantiser(tensors, (2, 128, 1))
    node.launch()
    for name, got, wanted in node.results():
        if name.endswith("scales"):
            assert not got.isfinite().all()
            assert torch.equal(got.isfinite(), wanted.isfinite())


def test_a_graph_repeats_its_bits():
    """With sums that depend on their order."""
    tensors = _tensors(1, 16, 16, 128, 4000, 128, 128)
    tensors["k"] *= torch.randn(tensors["k"].shape).mul(3).exp()
    node, graph = Quantiser(tensors), torch.cuda.CUDAGraph()
    with garbage_kept(), torch.cuda.graph(graph):
        node.launch()
    node.launch()
    first = node.written()
    for _ in range(3):
        graph.replay()
        assert torch.equal(node.written(), first)
