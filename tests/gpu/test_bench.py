"""The `bench` command, which checks every output that it times."""

import json

import pytest

from .harness import device_sm

# isort: split
import trt_fmha_plugin
from trt_fmha_plugin.demo import LAYERS, demo_model
from trt_fmha_plugin.onnx_io import save_model


@pytest.fixture
def bench(cli, tmp_path):
    def run(*arguments):
        outcome = cli("bench", "--json", tmp_path / "results.json", *arguments)
        assert outcome.status == 0, outcome.out + outcome.err
        return json.loads((tmp_path / "results.json").read_text())

    return run


def test_model(bench, tmp_path):
    save_model(demo_model(), tmp_path / "model.onnx")
    trt_fmha_plugin.rewrite(tmp_path / "model.onnx", tmp_path / "fused.onnx", strict=True)
    [result] = bench("--model", tmp_path / "fused.onnx", "--shapes", "input_ids:3x77")
    assert (result["name"], result["calls"]) == ("b3_s77x77_h4_d64_mask", LAYERS)
    assert result["us"] > 0 and 0 < result["error"] <= 1
    assert result["peers"], result["peer_failures"]


def test_types_side_by_side(bench, tmp_path):
    if device_sm() != 90:
        pytest.skip("the quantised forms need a Hopper GPU")
    row = {"name": "a", "batch": 2, "q_len": 200, "kv_len": 300, "q_heads": 4, "kv_heads": 2}
    (tmp_path / "rows.json").write_text(json.dumps([row | {"head_dim": 128}]))
    types = "bf16,int8,e4m3,e4m3-cache,e2m1-cache,blocks,on-the-fly"
    first, *others = bench("--workloads", tmp_path / "rows.json", "--dtype", types, "--no-peers")
    assert first["original_error"] == first["stored_error"]
    for result in others:
        assert result["us"], result
        assert result["speedup"] == first["us"] / result["us"]
        assert result["stored_error"] < result["original_error"] < 0.2
