"""The decode family: every kernel, and every way to deal out the keys."""

import pytest

from cubins.config import constant
from trt_fmha_plugin import attention
from trt_fmha_plugin.runtime import support

from .device import torch
from .harness import device_sm, route_name
from .problems import Problem, arrange, cases, expect, mixed

# isort: split
from trt_fmha_plugin.bench.reference import LIMITS

LATENT = constant("decode", "kLatent")
UNEVEN = (1040, 0, 1, 517, 64, 1023)
STEP = Problem(
    batch=6, queries=1, keys=1040, heads=8, kv_heads=2, size=128, kv_lengths=UNEVEN, page_size=16
)
MLA = STEP.but(heads=16, kv_heads=1, size=576, v_size=512, latent=True)


@pytest.fixture(params=["via_decode-f16", "via_decode-bf16"])
def decoder(request, open_route):
    return open_route(request.param)


def _kernels(without=None):
    """Those of this GPU, and on Hopper the PTX that other GPUs run."""
    for variant in support.variants():
        native = not variant.ptx and variant.sm // 10 == device_sm() // 10
        if variant.family == "decode" and variant.kv_dtype != without and (native or variant.ptx):
            name = route_name("via_sm80" if variant.ptx else "via_decode", variant)
            if not (variant.ptx and device_sm() // 10 == 8):
                yield pytest.param(name, variant, id=f"{name}-{variant.name}")


def _fitted(variant):
    if variant.options & LATENT:
        return MLA.but(heads=variant.rows)
    return STEP.but(size=variant.head_size, heads=2 * variant.rows)


@pytest.mark.parametrize(("name", "variant"), list(_kernels()))
def test_variant(open_route, name, variant):
    route, base = open_route(name, variant.name), _fitted(variant)
    few = base.but(heads=3 * base.kv_heads, queries=3, causal=True, output_lse=True)
    smaller = {"size": max(base.size - 64, 56), "v_size": max((base.v_size or base.size) - 64, 8)}
    route.check(base.but(batch=1, keys=variant.keys, kv_lengths=None, page_size=0))
    route.check(base)
    route.check(few.but(layouts="bhsd", page_size=8, window_left=300, sinks=True, **smaller))
    route.check(few.but(page_size=0, key_mask="holes", mask="tiles", mask_axes="bhs", tree="b"))
    if variant.scored:
        route.check(few.but(bias="bhst", softcap=8.0, alibi=True, chunk_size=200))
    if route.form.is_scaled:
        for out_type in ("float16", "e4m3", "e2m1"):
            route.check(few.but(out_type=out_type, device_scales="q k v out"))


@pytest.mark.parametrize(("name", "variant"), list(_kernels()))
def test_keys_that_the_mask_hides_are_skipped(open_route, name, variant):
    """One block's warps go through several rounds of the mask, and each row has another pattern."""
    problem = _fitted(variant).but(batch=4, keys=4608, kv_lengths=(4608, 4599, 4608, 3000))
    problem = problem.but(key_mask="holes", heads=4, kv_heads=1)
    tensors, keys = open_route(name).tensors(problem), torch.arange(4608)
    shown = [(keys < 50) | (keys == 2100), keys > 4500, keys // 100 % 7 == 3, keys > 3000]
    tensors["key_mask"] = torch.stack(shown).to(tensors["key_mask"])
    for split in ("1,1", "5,1"):
        open_route(name, variant.name, split).check(problem, tensors)


@pytest.mark.parametrize("split", ["1,1", "4,1", "31,1", "1,2", "6,4", "5,8", "2,3", "7,pair"])
@pytest.mark.parametrize(("name", "variant"), list(_kernels(without="float16")))
def test_split(open_route, name, variant, split):
    route, base = open_route(name, variant.name, split), _fitted(variant)
    pairs = variant.rows == 64 and variant.dtype == variant.kv_dtype
    if (variant.sm != 90 and not split.endswith(",1")) or ("pair" in split and not pairs):
        pytest.skip("the kernel has no such split")
    base = base.but(output_lse=True, sinks=True)
    route.check(base.but(queries=2, causal=True)).repeat(times=2)
    route.check(base.but(queries=2, batch=1, keys=2000, kv_lengths=None, page_size=0))
    if "pair" not in split:
        sizes = {name: getattr(base, name) for name in ("kv_heads", "size", "v_size", "latent")}
        heads = 5 * base.kv_heads
        route.check(mixed((1, 3, 0, 20, 1, 1), UNEVEN, 16, heads=heads, causal=True, **sizes))


@pytest.mark.parametrize("gain", [1e-30, 1.0, 1e30])
def test_ranks_exchange_values_of_any_size(open_route, gain):
    """They travel as FP16 with a shared scale, and a large column must spare the others."""
    if device_sm() != 90:
        pytest.skip("ranks need a Hopper GPU")
    route = open_route("via_decode-bf16", "fmha_decode_bf16_d256_64x64_w12s3o1_scored", "1,8")
    problem = STEP.but(size=256, heads=64)
    tensors = route.tensors(problem)
    tensors["v"] *= gain
    plain = route.check(problem, tensors).out.double()[..., 1:]
    tensors["v"][..., 0] = 30 * gain
    beside = route.check(problem, tensors).out.double()[..., 1:]
    assert ((beside - plain).norm(dim=-1) <= LIMITS[torch.bfloat16] * plain.norm(dim=-1)).all()


@pytest.mark.parametrize("group", [1, 2, 3, 5, 7, 8, 12, 71])
@pytest.mark.parametrize("queries", [1, 4])
def test_any_head_ratio(decoder, group, queries):
    decoder.check(STEP.but(heads=2 * group, queries=queries, causal=True, alibi=True))


@pytest.mark.parametrize("size", [8, 40, 64, 80, 96, 192, 256])
def test_head_size(decoder, size):
    decoder.check(STEP.but(size=size))
    decoder.check(STEP.but(size=size, v_size=min(size, 128), queries=20, causal=True))


@cases(
    small=STEP.but(queries=5, tree="b"),
    shared=STEP.but(queries=7, tree="", page_size=0),
    several_words=STEP.but(queries=70, tree="b", heads=2),
    beside_causal=STEP.but(queries=33, tree="b", causal=True, window_left=100),
    no_older_keys=Problem(queries=40, tree="b"),
    latent=MLA.but(queries=6, tree="b"),
)
def test_tree_mask(decoder, problem):
    decoder.check(problem)


@cases(
    h16=MLA,
    h40=MLA.but(heads=40, page_size=8),
    h128=MLA.but(heads=128, keys=1088, page_size=64),
    one_long=MLA.but(heads=128, batch=1, keys=4096, kv_lengths=(4001,), output_lse=True),
    speculative=MLA.but(heads=64, queries=3, causal=True),
    contiguous=MLA.but(page_size=0, layouts="bshd bsd bsd"),
    prefill=MLA.but(batch=2, queries=70, causal=True, kv_lengths=(70, 900)),
    scores=MLA.but(softcap=10.0, alibi=True, sinks=True, window_left=200, output_lse=True),
    narrower=MLA.but(size=320, v_size=256),
    odd=MLA.but(size=296, v_size=264),
    small=MLA.but(size=192, v_size=128),
    no_keys=MLA.but(keys=0),
)
def test_mla(decoder, problem):
    decoder.check(problem)


@pytest.mark.parametrize("batch", [33, 100])
def test_many_uneven_sequences(decoder, batch):
    lengths = tuple(1040 // (1 + n * 7 % 23) ** 2 for n in range(batch))
    decoder.check(STEP.but(batch=batch, kv_lengths=lengths, size=64))


def test_batch_beyond_a_grid_axis(open_route):
    """All sequences read one page. They are dealt out by length, and some of them are merged."""
    route, batch = open_route("via_decode-f16"), 65536
    problem = Problem(batch=1, queries=1, keys=528, heads=1, size=8)
    one, n = route.tensors(problem), torch.arange(batch)
    lengths = torch.where(n % 3 == 0, 528, n % 5).int()
    with route.environment():
        out = attention(
            one["q"].expand(batch, -1, -1, -1).cuda(),
            one["k"].cuda(),
            one["v"].cuda(),
            page_table=torch.zeros(batch, 1, dtype=torch.int32).cuda(),
            kv_lengths=lengths.cuda(),
        ).cpu()
    spec, _ = arrange(problem, one)
    for length in lengths.unique().view(-1, 1):
        expected = expect(problem, spec, one | {"kv_lengths": length})
        for row in out[lengths == length].unique(dim=0):
            assert expected.errors(row[None]).max() <= 1


@cases(gqa=STEP, mla=MLA.but(heads=128), many_rows=STEP.but(queries=16, causal=True))
def test_one_graph_serves_every_length(decoder, problem):
    problem = problem.but(batch=2, keys=4097, kv_lengths=(129, 129), page_size=0)
    lengths = [(1, 1), (4097, 4097), (129, 129), (0, 4000)]
    others = [problem.but(seed=seed, kv_lengths=own) for seed, own in enumerate(lengths)]
    decoder.check(problem).check_replays(others)
