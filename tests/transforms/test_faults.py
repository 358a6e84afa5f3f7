"""The entries of the fault archive that are about precision."""

import onnx
import pytest

from tests import faults
from tests.transforms.halves import BF16, FP16, FP32, error, evaluate, product_types, types_of
from trt_fmha_plugin import CheckError, expand, rewrite


@pytest.fixture
def build(cli, tmp_path):
    """Rewrites an entry and converts it. Returns the model, and what `build` said."""

    def run(name, *options):
        fused, flags = tmp_path / "fused.onnx", faults.manifest()[name]["flags"]
        assert cli("rewrite", faults.path(name), "-o", fused, "--strict", *flags).status == 0
        outcome = cli("build", fused, "-o", tmp_path / "x.engine", "--dry-run", *options)
        assert outcome.status == 0, outcome.err
        return onnx.load(tmp_path / "x.engine.onnx"), outcome.out

    return run


def error_of(name, half):
    feed = faults.feed(name)
    return error(evaluate(expand(half), feed), evaluate(onnx.load(faults.path(name)), feed))


def test_l2_norm_of_a_zero_token(build):
    half, _ = build("l2_norm_of_a_zero_token", "--precision", "fp16")
    assert product_types(half) == {FP16}
    assert error_of("l2_norm_of_a_zero_token", half) < 0.005


def test_feed_forward_past_65504_with_calibration(build):
    name = "feed_forward_past_65504"
    inputs = faults.path(name).with_suffix(".npz")
    half, said = build(name, "--precision", "fp16", "--calibration", inputs)
    assert types_of(half, "MatMul")[:2] == [FP16, FP16]
    assert "weight products stay FP32" in said
    assert error_of(name, half) < 0.005


def test_feed_forward_past_65504_in_bf16(build):
    half, _ = build("feed_forward_past_65504", "--precision", "bf16")
    assert product_types(half) == {BF16}
    assert error_of("feed_forward_past_65504", half) < 0.03


def test_weights_outside_if(build):
    half, _ = build("weights_outside_if", "--precision", "fp16")
    assert {tensor.data_type for tensor in half.graph.initializer if len(tensor.dims) > 1} == {FP16}
    assert product_types(half) == {FP16}
    # The input in each branch, and the output.
    assert types_of(half, "Cast") == [FP16, FP16, FP32]


def test_fp32_cache(build):
    def interface(model):
        return [x.type.tensor_type.elem_type for x in (*model.graph.input, *model.graph.output)]

    half, said = build("fp32_cache", "--precision", "fp16")
    assert set(interface(half)) == {FP32}
    assert "--half-cache" in said
    half, said = build("fp32_cache", "--precision", "fp16", "--half-cache")
    assert interface(half) == [FP32, FP16, FP16] * 2
    assert "Note" not in said
    assert [x for x in types_of(half, "Cast") if x in (FP16, FP32)] == [FP16, FP32]


def test_fp8_without_scales_fails_strict_and_names_the_remedy(cli, tmp_path):
    name, fused = "fp8_without_scales", tmp_path / "fused.onnx"
    command = ("rewrite", faults.path(name), "-o", fused, *faults.manifest()[name]["flags"])
    outcome = cli(*command, "--strict")
    assert (outcome.status, fused.exists()) == (1, False)
    assert "--calibration" in outcome.err
    outcome = cli(*command)
    assert outcome.status == 0
    assert "--calibration" in outcome.out


def test_a_block_that_was_fused_in_another_precision_fails_strict():
    fused = rewrite(faults.path("fp32_cache")).model
    rewrite(fused, precision="fp16", strict=True)
    with pytest.raises(CheckError, match="rewrite the original"):
        rewrite(fused, precision="bf16", strict=True)
