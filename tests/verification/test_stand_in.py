"""`compare` on the torch back end, with CPU tensors and a clock that counts calls."""

import copy
import json

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from tests import corpus  # noqa: E402
from tests.rewrite.static_decoders import GroupQuery, Scattered  # noqa: E402
from tests.rewrite.test_cache import Decoder  # noqa: E402
from tests.rewrite.test_fp8_cache import IDS  # noqa: E402
from trt_fmha_plugin import CheckError, rewrite  # noqa: E402
from trt_fmha_plugin.bench import baseline, models  # noqa: E402
from trt_fmha_plugin.graph import protos  # noqa: E402
from trt_fmha_plugin.graph.onnx_io import LoadedModel  # noqa: E402
from trt_fmha_plugin.runtime.torch_backend import timing  # noqa: E402
from trt_fmha_plugin.torch._eager import compute  # noqa: E402
from trt_fmha_plugin.verification import stand_in  # noqa: E402
from trt_fmha_plugin.verification.trial import choose_feed  # noqa: E402


@pytest.fixture(autouse=True)
def without_gpu(monkeypatch):
    def microseconds(contenders, rounds):
        return [contender() or 5000.0 for contender in contenders]

    def expanded(node, *_):
        text = json.dumps(protos.attributes(node), default=bytes.decode)
        return lambda *tensors: compute(node.op_type, text, tensors)

    monkeypatch.setattr(baseline, "PluginBinder", lambda: expanded)
    monkeypatch.setattr(timing, "capture", lambda launches: launches() or launches)
    monkeypatch.setattr(timing, "microseconds", microseconds)
    monkeypatch.setattr(baseline, "CANDIDATES", {"SDPA": baseline.CANDIDATES["SDPA"]})
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graph)


def compare(name, feed, change=None, **options):
    original = LoadedModel(corpus.model(name), corpus.folder())
    fused = rewrite(copy.deepcopy(original)).model
    if change:
        change(next(filter(protos.is_attention, fused.graph.node)))
    both = (original, LoadedModel(fused, original.folder))
    return stand_in.compare_in_torch(*both, feed, device="cpu", **options)


@pytest.mark.parametrize(
    "name", ["bare_gqa_dy23", "nnmha_ts17", "t5enc_ts17_eager_hf4", "mistral_dy18_sdpa"]
)
def test_a_peer_runs_the_originals_attention_and_both_match(name):
    trial = compare(name, corpus.feed(name, 1))
    trial.check()
    assert (trial.backend, trial.peers) == ("torch", ("SDPA",))
    assert 0 < trial.original.error < 0.02 and 0 < trial.fused.error < 0.02
    assert trial.to_json()["passed"]


def test_a_wrong_model_fails():
    def change(node):
        next(a for a in node.attribute if a.name == "scale").f *= 2

    with pytest.raises(CheckError):
        compare("bert_dy18_sdpa", corpus.feed("bert_dy18_sdpa"), change).check()


def test_queries_that_see_no_key_are_left_out():
    name = "gpt2_ts14_eager_hf4"
    feed = corpus.feed(name)
    feed["attention_mask"][0, :2] = 0
    trial = compare(name, feed, precision="fp16")
    trial.check()
    assert trial.fused.error < 0.02


def compare_caches(source, feed=None, change=None, **options):
    fused = rewrite(source, strict=True, **options).model
    if change:
        change(next(node for node in fused.graph.node if node.op_type == "FmhaKvAppend"))
    feed = feed or choose_feed(source, fused, None, None)
    both = (LoadedModel(model, corpus.folder()) for model in (source, fused))
    return stand_in.compare_in_torch(*both, feed, device="cpu")


def step_of(graph, mask):
    """Three new tokens behind nine others."""
    feed = graph.feed(B=2, S=3, P=9, T=12)
    return feed | {"input_ids": np.arange(6).reshape(2, 3), "mask": np.array(mask)}


@pytest.mark.parametrize("options", [{}, {"cache_type": "fp8", "calibration": {"input_ids": IDS}}])
def test_a_paged_model_does_the_originals_step(options):
    graph = Decoder()
    source, feed = graph.whole(), step_of(graph, [[1] * 12, [0, 0, 1, 0, *[1] * 8]])
    trial = compare_caches(source, feed, cache="paged", page_size=8, **options)
    trial.check()
    assert 0 < trial.fused.error < (0.2 if options else 0.02)


def test_a_wrong_paged_model_fails():
    def change(node):
        node.input[0] = node.input[1]

    with pytest.raises(CheckError):
        compare_caches(Decoder().whole(), change=change, cache="paged").check()


@pytest.mark.parametrize("cache", ["paged", None])
@pytest.mark.parametrize("with_lengths", [True, False])
def test_a_static_cache_is_compared(cache, with_lengths):
    graph = Scattered(with_lengths=with_lengths)
    source = graph.whole()
    feed = graph.feed(B=2, S=2, R=20) | {
        "input_ids": IDS[:, :2],
        "write_indices": np.array([3, 17]),
    }
    trial = compare_caches(source, feed, cache=cache)
    trial.check()
    assert 0 < trial.fused.error < 0.02


@pytest.mark.parametrize("cache", ["paged", "in-place", "growing"])
def test_group_query_attention_is_compared(cache):
    trial = compare_caches(GroupQuery().whole(), cache=cache)
    trial.check()
    assert 0 < trial.fused.error < 0.02


@pytest.mark.parametrize("workload", models.MODELS, ids=lambda workload: workload.name)
def test_a_built_in_model_has_its_share_of_real_tokens(workload):
    lengths = workload.lengths()
    assert lengths.mean() / workload.length == pytest.approx(workload.real, abs=0.005)
    assert lengths.max() == workload.length
    assert (models.GRAPHS / f"{workload.graph}{models.SUFFIX}").is_file()


def test_a_peer_reads_one_page_for_each_sequence_as_a_static_cache():
    source = Decoder().whole()
    original, fused, static = (
        LoadedModel(rewrite(source, cache="paged", page_size=size).model if size else source, None)
        for size in (0, 8, 24)
    )
    feed = choose_feed(source, fused.model, None, "input_ids:3x1,past.0.k:3x2x20x16")
    trial = stand_in.compare_in_torch(original, fused, feed, device="cpu", baseline=static)
    trial.check()
    assert trial.peers == ("SDPA",) and 0 < trial.original.error < 0.02


def test_a_built_in_model_gets_weights_and_runs(tmp_path):
    workload = models.ModelWorkload("small", "minilm", 3, 20, real=0.5, unpad=True)
    trial = models.measure(workload, tmp_path, "cpu")
    trial.check()
    assert trial.shapes["input_ids"] == (3, 20)
    assert np.isfinite(trial.fused.error) and trial.fused.error > 0
