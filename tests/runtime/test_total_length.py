"""An input that counts the tokens and sets a shape gets a range of values in the profile."""

import onnx
import pytest

from tests.rewrite.static_decoders import GroupQuery
from trt_fmha_plugin import expand, rewrite
from trt_fmha_plugin.runtime.engine import plan_build

from .test_engine import rtx  # noqa: F401 (a fixture)

TOTAL, LARGEST = "total_sequence_length", "input_ids:2x8,past.0.k:2x2x40x16"


@pytest.mark.parametrize("cache", ["growing", "in-place"])
def test_only_a_count_that_sets_a_shape_is_in_the_command(cache, tmp_path):
    rewrite(GroupQuery(from_mask=False).whole(), tmp_path / "m.onnx", cache=cache)
    plan = plan_build(tmp_path / "m.onnx", tmp_path / "m.engine", max_shapes=LARGEST)
    assert (f"{TOTAL}:48" in plan.trtexec) == (TOTAL in plan.profile.max) == (cache == "growing")


def warnings_of(source, output):
    return plan_build(source, output, max_shapes=LARGEST).run()


@pytest.mark.parametrize("name", [TOTAL, "count"])
def test_tensorrt_takes_the_range_and_warns_of_other_inputs(name, rtx, tmp_path):  # noqa: F811
    model = expand(rewrite(GroupQuery(from_mask=False).whole(), cache="growing").model)
    next(value for value in model.graph.input if value.name == TOTAL).name = name
    for node in model.graph.node:
        node.input[:] = [name if x == TOTAL else x for x in node.input]
    onnx.save(model, tmp_path / "m.onnx")
    warnings = rtx(warnings_of, tmp_path / "m.onnx", tmp_path / "m.engine")
    assert any(name in warning for warning in warnings) == (name != TOTAL)
