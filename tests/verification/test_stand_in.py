"""`compare` on the torch back end, with CPU tensors and a clock that counts calls."""

import copy

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from tests import corpus  # noqa: E402
from trt_fmha_plugin import CheckError, rewrite  # noqa: E402
from trt_fmha_plugin.bench import baseline, models  # noqa: E402
from trt_fmha_plugin.graph import protos  # noqa: E402
from trt_fmha_plugin.graph.onnx_io import LoadedModel  # noqa: E402
from trt_fmha_plugin.runtime.torch_backend import timing  # noqa: E402
from trt_fmha_plugin.verification import stand_in  # noqa: E402


@pytest.fixture(autouse=True)
def without_gpu(monkeypatch):
    def microseconds(contenders, rounds):
        return [contender() or 5000.0 for contender in contenders]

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


@pytest.mark.parametrize("workload", models.MODELS, ids=lambda workload: workload.name)
def test_a_built_in_model_has_its_share_of_real_tokens(workload):
    lengths = workload.lengths()
    assert lengths.mean() / workload.length == pytest.approx(workload.real, abs=0.005)
    assert lengths.max() == workload.length
    assert (models.GRAPHS / f"{workload.graph}{models.SUFFIX}").is_file()


def test_a_built_in_model_gets_weights_and_runs(tmp_path):
    workload = models.ModelWorkload("small", "minilm", 3, 20, real=0.5, unpad=True)
    trial = models.measure(workload, tmp_path, "cpu")
    trial.check()
    assert trial.shapes["input_ids"] == (3, 20)
    assert np.isfinite(trial.fused.error) and trial.fused.error > 0
