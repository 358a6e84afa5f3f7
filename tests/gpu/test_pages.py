"""Paged caches, on every family."""

import math

import pytest

from trt_fmha_plugin import attention

from .device import torch
from .problems import Problem, cases, mixed

CHUNK = Problem(
    batch=4, queries=70, keys=768, heads=4, kv_heads=2, causal=True, kv_lengths=(768, 70, 0, 333)
)
PAGED = CHUNK.but(page_size=16)
NEW, TOTAL = (1, 150, 0, 1, 33, 1), (700, 150, 9, 1, 300, 64)


@pytest.mark.parametrize("page_size", [8, 16, 24, 64, 128, 256])
@pytest.mark.parametrize("layouts", ["bshd", "bhsd", "bshd bphsd"])
def test_page_size_and_layout(route, page_size, layouts):
    route.check(CHUNK.but(page_size=page_size, layouts=layouts, size=128))


@cases(
    narrow=PAGED.but(size=40),
    wide=PAGED.but(size=256, v_size=192),
    one_token=PAGED.but(queries=1),
    no_lengths=PAGED.but(kv_lengths=None, causal=False),
    no_pages=PAGED.but(keys=0),
    window=PAGED.but(window_left=45, sinks=True, output_lse=True),
    masks=PAGED.but(key_mask="tiles", mask="tiles", causal=False),
    scores=PAGED.but(bias="bst", softcap=9.0, alibi=True),
    v_in_k=PAGED.but(size=128, v_size=64, latent=True),
    mixed=mixed(NEW, TOTAL, 16, causal=True, heads=4, kv_heads=2, size=128),
    mixed_heads_first=mixed(NEW, TOTAL, 32, "bphsd", before=3, after=70, output_lse=True),
)
def test_paged(route, problem):
    route.check(problem)


@pytest.mark.parametrize("slack", [math.nan, math.inf])
@pytest.mark.parametrize("queries", [1, 16])
def test_unused_slots_change_no_bit(route, slack, queries):
    problem = Problem(queries=queries, keys=128, heads=8, kv_heads=2, kv_lengths=(1, 107))
    problem = problem.but(page_size=16)
    tensors = route.tensors(problem)

    def output(fill):
        cache = {name: tensors[name].masked_fill(tensors[name].isnan(), fill) for name in "kv"}
        return route.check(problem, tensors | cache).out

    assert torch.equal(output(slack), output(0))


@pytest.mark.sanitizer
@cases(few=PAGED.but(queries=1), many=PAGED, mixed=mixed(NEW[:4], TOTAL[:4], 16, causal=True))
def test_garbage_stays_inside_the_tensors(route, problem):
    route.check(problem).survive_garbage()


@pytest.mark.parametrize("queries", [1, 16])
def test_pages_past_32_bits(route, queries):
    """Page 131,072 starts at element 2^31, and page 262,144 at 2^32."""
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("the pool needs 8 GiB, beside the other workers'")
    problem = Problem(batch=1, queries=queries, keys=48, heads=32, kv_heads=8, size=128)
    tensors = {name: tensor.cuda() for name, tensor in route.tensors(problem).items()}
    pool = torch.empty(262146, 16, 8, 128, dtype=tensors["q"].dtype, device="cuda")

    def output(pages):
        table = torch.tensor([pages], dtype=torch.int32, device="cuda")
        k, v = pool[:-1], pool[1:]
        k[table[0]], v[table[0]] = (tensors[name].view(3, 16, 8, 128) for name in "kv")
        with route.environment():
            return attention(tensors["q"], k, v, page_table=table)

    low, high = output([2, 4, 6]), output([0, 131072, 262144])
    pool = None
    torch.cuda.empty_cache()
    assert low.isfinite().all()
    assert torch.equal(low, high)
