"""Batches that both prefill and decode, which two kernels share."""

import pytest

from .problems import cases, mixed

NEW, TOTAL = (1, 2300, 0, 1, 8, 9, 33, 32, 1), (2400, 2300, 9, 1, 700, 300, 900, 32, 1500)
BATCH = mixed(NEW, TOTAL, 16, causal=True, heads=8, kv_heads=2, size=128)


@pytest.fixture(params=[None, 80], ids=["native", "sm80"])
def dispatcher(request, open_route):
    route = open_route("via_decode-bf16")
    route.family, route.sm = "", request.param
    return route


@cases(
    prompt_among_steps=BATCH,
    features=BATCH.but(size=64, window_left=500, sinks=True, output_lse=True, softcap=9.0),
    spare_tokens=mixed(NEW, TOTAL, 64, "bphsd", before=3, after=70, heads=8, kv_heads=8),
    mostly_steps=mixed((1,) * 60 + (1200,), (600,) * 60 + (1300,), 16, heads=8, kv_heads=2),
    only_prompts=mixed((700, 600), (700, 900), 16, causal=True, heads=8),
    only_steps=mixed((1, 1, 2), (700, 900, 2), 16, after=1200, causal=True, heads=8),
)
def test_two_kernels_share_a_batch(dispatcher, problem, monkeypatch, capfd):
    monkeypatch.setenv("TRT_FMHA_LOG", "debug")
    run = dispatcher.check(problem)
    context, decoding = capfd.readouterr().err.splitlines()
    assert "fmha_decode" in decoding and "fmha_decode" not in context
    run.repeat(2)


def test_one_graph_serves_any_mix(dispatcher):
    others = [
        mixed(new, TOTAL[::-1], 16, after=sum(NEW) - sum(new), causal=True)
        for new in ((1,) * 9, (1400, 30, 1, 200, 1, 1, 0, 7, 600))
    ]
    shapes = {"heads": 8, "kv_heads": 2, "size": 128}
    dispatcher.prepare(BATCH).check_replays([other.but(**shapes) for other in others])


@pytest.mark.sanitizer
def test_garbage_stays_inside_the_tensors(dispatcher):
    problem = mixed((1, 600, 1), (700, 600, 90), 16, causal=True, heads=16, kv_heads=2)
    dispatcher.check(problem).survive_garbage()
