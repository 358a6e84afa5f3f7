"""FmhaKvAppend."""

import itertools

import pytest

from trt_fmha_plugin import attention, kv_append
from trt_fmha_plugin.ops.operators import KV_APPEND, KvAppendSpec

from .device import torch
from .harness import Call, garbage_kept

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
HEADS, PAGE = 3, 8


def _normal(*shape):
    return torch.randn(shape).bfloat16()


def _ints(values):
    return torch.tensor(values, dtype=torch.int32)


def _appended(cache, sequences, lengths, table):
    """The operator's description, on [outer, tokens, heads, size]."""
    cache = cache.clone()
    capacity = cache.shape[1] * (1 if table is None else table.shape[1])
    for row, (tokens, length) in enumerate(zip(sequences, lengths, strict=True)):
        for key, token in enumerate(tokens, length - len(tokens)):
            if 0 <= key < capacity:
                outer = row if table is None else int(table[row, key // PAGE])
                if 0 <= outer < len(cache):
                    cache[outer, key % cache.shape[1]] = token
    return cache


@pytest.mark.parametrize("form", ["separate", "heads_first", "packed", "latent"])
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("ragged", [False, True])
def test_in_place(form, paged, ragged):
    torch.manual_seed(0)
    counts, lengths = (11, 0, 1, 20) if ragged else (11,) * 4, (11, 30, 5, 35)
    table = torch.randperm(19)[:16].view(4, 4).int() if paged else None
    outer = (19, PAGE) if paged else (4, 32)
    sizes = {"packed": (40, 40), "latent": (576,)}.get(form, (64, 24))
    before = [_normal(*outer, HEADS, size) for size in sizes]
    fresh = [_normal(sum(counts), HEADS, size) for size in sizes]
    caches = [cache.cuda() for cache in before]
    if form == "heads_first":
        caches = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in caches]
    elif form == "packed":
        caches = list(torch.stack(caches, 1).unbind(1))
    given = [(t if ragged else t.unflatten(0, (4, -1))).cuda() for t in fresh]
    kv_append(
        *[*caches, None][:2],
        *[*given, None][:2],
        _ints(lengths).cuda(),
        page_table=table.cuda() if paged else None,
        q_offsets=_ints([0, *itertools.accumulate(counts)]).cuda() if ragged else None,
    )
    for cache, old, tokens in zip(caches, before, fresh, strict=True):
        assert torch.equal(cache.cpu(), _appended(old, tokens.split(counts), lengths, table))


@pytest.mark.sanitizer
def test_other_output_is_a_copy_and_garbage_is_dropped():
    torch.manual_seed(0)
    lengths = (12, INT_MAX, INT_MIN, 16, 3)
    inputs = {
        "k_cache": _normal(4, PAGE, HEADS, 16),
        "k": _normal(5, 10, HEADS, 16),
        "kv_lengths": _ints(lengths),
        "page_table": _ints([[3, -1], [0, 0], [0, 0], [INT_MAX, 1], [4, 0]]),
    }
    spec = KvAppendSpec(inputs=tuple(inputs), num_kv_heads=HEADS, head_size=16, v_head_size=0)
    call = Call(KV_APPEND, spec.to_attributes(), inputs)
    call.launch()
    wanted = _appended(inputs["k_cache"], inputs["k"], lengths, inputs["page_table"])
    assert torch.equal(call.finish()[0], wanted)
    assert torch.equal(call.inputs["k_cache"].read()[0], inputs["k_cache"])


@pytest.mark.parametrize("family", ["decode", "gen", "bert"])
def test_dependent_launches_wait_for_their_input(open_route, monkeypatch, family):
    """Each step reads what the two launches before it wrote."""
    route = open_route(f"via_{family}-bf16")
    torch.manual_seed(0)
    first, lengths = _normal(4, 1, 8, 128).cuda(), (torch.arange(600, 640).repeat(4, 1).T).int()
    start, lengths = [_normal(4, 640, 8, 128).cuda() for _ in "kv"], lengths.contiguous().cuda()

    def generate(early):
        monkeypatch.setenv("TRT_FMHA_PDL", early)
        x, caches = first, [cache.clone() for cache in start]
        graph = torch.cuda.CUDAGraph()
        with route.environment(), garbage_kept(), torch.cuda.graph(graph):
            for length in lengths:
                kv_append(*caches, x, x, length)
                x = attention(x, *caches, kv_lengths=length, scale=1.0)
        graph.replay()
        return x.cpu()

    assert torch.equal(generate("1"), generate("0"))
