"""The `bench` command, which checks every output that it times."""

import json

import pytest

from .harness import needs_hopper

# isort: split
import trt_fmha_plugin
from trt_fmha_plugin.cli.demo import LAYERS, demo_model


@pytest.fixture
def bench(cli, tmp_path):
    def run(*arguments):
        outcome = cli("bench", "--json", tmp_path / "results.json", *arguments)
        assert outcome.status == 0, outcome.out + outcome.err
        return json.loads((tmp_path / "results.json").read_text())

    return run


@pytest.mark.parametrize("precision", ["fp16", pytest.param("block8", marks=needs_hopper)])
def test_model(bench, tmp_path, precision):
    fused = tmp_path / "fused.onnx"
    trt_fmha_plugin.rewrite(demo_model(), fused, precision=precision, strict=True)
    [result] = bench("--model", fused, "--shapes", "input_ids:3x77")
    assert (result["name"], result["calls"]) == ("b3_s77x77_h4_d64_mask", LAYERS)
    assert result["us"] > 0 and 0 < result["error"] <= 1
    assert ("e4m3" in result["kernel"]) == (precision == "block8")
    assert result["peers"] or precision == "block8", result["peer_failures"]


@needs_hopper
def test_types_side_by_side(bench, tmp_path):
    row = {"name": "a", "batch": 2, "q_len": 200, "kv_len": 300, "q_heads": 4, "kv_heads": 2}
    (tmp_path / "rows.json").write_text(json.dumps([row | {"head_dim": 128}]))
    types = "bf16,int8,e4m3,e4m3-cache,e2m1-cache,blocks,on-the-fly"
    first, *others = bench("--workloads", tmp_path / "rows.json", "--dtype", types, "--no-peers")
    assert first["original_error"] == first["stored_error"]
    for result in others:
        assert result["us"], result
        assert result["speedup"] == first["us"] / result["us"]
        assert result["stored_error"] < result["original_error"] < 0.2


def test_packed_rows(bench):
    results = bench("--group", "packed", "--no-peers")
    assert len(results) == 4
    assert all(result["us"] > 0 and 0 < result["error"] <= 1 for result in results)


def test_sweep(bench):
    results = bench("--sweep", 4, "--no-peers")
    assert len(results) == 4
    assert all(result["us"] > 0 and result["error"] <= 1 for result in results)
