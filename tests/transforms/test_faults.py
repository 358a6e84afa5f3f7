"""The entries of the fault archive that are about precision."""

import pytest

from tests import faults
from trt_fmha_plugin import CheckError, rewrite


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
