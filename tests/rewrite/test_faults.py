"""The archived models that a rewrite once changed, or left unfused."""

import numpy as np
import onnx
import pytest

from tests import faults
from trt_fmha_plugin import rewrite
from trt_fmha_plugin.verification.rows import row_errors

from .checks import HALF, assert_same, plugin_nodes, run

NAMES = [name for name, entry in faults.manifest().items() if entry["check"] == "same"]


@pytest.mark.parametrize("name", NAMES)
def test_the_result_is_kept(name):
    entry, original, feed = faults.manifest()[name], onnx.load(faults.path(name)), faults.feed(name)
    assert not entry["flags"]
    report = rewrite(original)
    assert entry["blocks"] in (None, len(plugin_nodes(report.model))), report.blocks
    assert_same(original, report.model, [feed])
    rounded = run(report.model, feed)
    for output, expected in run(original, feed).items():
        assert np.max(row_errors(rounded[output], expected)) < HALF


def test_a_head_of_512_fuses():
    (block,) = rewrite(faults.path("one_head_of_512")).blocks
    assert block.fused
