"""trt_fmha_plugin.torch on the GPU."""

import importlib

import pytest

from .device import torch, wait
from .harness import capture, needs_hopper

# isort: split
from trt_fmha_plugin.bench import quantised
from trt_fmha_plugin.bench.reference import attend
from trt_fmha_plugin.ops.operators import AttentionSpec


@pytest.fixture
def fmha():
    """It loads torch's compiler, which would cost every worker seconds during collection."""
    return importlib.import_module("trt_fmha_plugin.torch")


@pytest.fixture
def step(fmha):
    def forward(k_cache, v_cache, q, k, v, lengths, mask):
        caches = fmha.kv_append(k_cache, v_cache, k, v, lengths)
        return fmha.attention(q, *caches, kv_lengths=lengths, mask=mask)

    return forward


def arguments(batch, queries):
    torch.manual_seed(batch)
    shapes = [(300, 2)] * 2 + [(queries, 4)] + [(queries, 2)] * 2
    tensors = [torch.randn(batch, *shape, 64, device="cuda").bfloat16() for shape in shapes]
    mask = torch.rand(batch, 1, queries, 300, device="cuda") < 0.7
    return (*tensors, torch.arange(batch, device="cuda").int() + 200, mask.int())


def test_eager_matches_pytorch(step):
    k_cache, v_cache, q, k, _, lengths, mask = given = arguments(2, 3)
    out = step(*given)
    wait()
    assert torch.equal(k_cache[1, 198:201], k[1])
    visible = mask.bool() & (torch.arange(300, device="cuda") < lengths.view(-1, 1, 1, 1))
    parts = (x.double().transpose(1, 2) for x in (q, k_cache, v_cache))
    wanted = torch.nn.functional.scaled_dot_product_attention(*parts, visible, enable_gqa=True)
    assert (out - wanted.transpose(1, 2)).norm() < 4.6e-3 * wanted.norm()


@needs_hopper
def test_fp4_cache(fmha):
    *_, q, k, v, lengths, _ = arguments(2, 3)
    caches, scales = quantised.to_fp4(torch.randn(2, 2, 300, 2, 64, device="cuda"))
    options = {"k_block_scales": scales[0], "v_block_scales": scales[1]}
    options["v_scale"] = torch.tensor(2.0, device="cuda")
    fmha.kv_append(*caches, k, v, lengths, **options)
    out = fmha.attention(q, *caches, kv_lengths=lengths, **options)
    wait()
    written = quantised.from_fp4(caches[1], scales[1])[1, 198:201]
    assert torch.equal(written, quantised.from_fp4(*quantised.to_fp4(v[1] / 2)))
    sizes = {"num_heads": 4, "num_kv_heads": 2, "head_size": 64, "v_head_size": 64}
    tensors = {"q": q, "k": caches[0], "v": caches[1], "kv_lengths": lengths, **options}
    expected = attend(AttentionSpec(**sizes, scale=0.125, kv_type="e2m1"), tensors)
    assert expected.errors(out).max() <= 1


@pytest.mark.filterwarnings("ignore")
def test_compiled_gives_the_same_bits(step):
    """The step has nothing but our operators, so that Inductor need not compile a kernel."""
    compiled = torch.compile(step, fullgraph=True, dynamic=True, options={"compile_threads": 1})
    for sizes in ((2, 3), (3, 70)):
        given, eager = arguments(*sizes), arguments(*sizes)
        assert torch.equal(compiled(*given), step(*eager))
        assert torch.equal(given[0], eager[0]) and torch.equal(given[1], eager[1])

    given = arguments(*sizes)
    graph, out = capture(lambda: compiled(*given))
    graph.replay()
    assert torch.equal(out, step(*eager))
