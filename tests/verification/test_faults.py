"""The entries of the fault archive that `verify` once missed, or could make no inputs for."""

import functools

import onnx
import pytest
from onnx import TensorProto, helper

import trt_fmha_plugin
from tests import faults
from tests.reference import skip_unless_reliable
from trt_fmha_plugin import CheckError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.runtime.engine import plan_build

verify = functools.partial(trt_fmha_plugin.verify, backend="cpu")


def names(check):
    return [name for name, entry in faults.manifest().items() if entry["check"] == check]


def rewritten(name, output=None):
    entry = faults.manifest()[name]
    skip_unless_reliable(onnx.load(faults.path(name)))
    assert set(entry["flags"]) <= {"--right-padded"}
    report = trt_fmha_plugin.rewrite(faults.path(name), output, right_padded=bool(entry["flags"]))
    assert entry["blocks"] in (None, sum(map(protos.is_attention, report.model.graph.node)))
    return report.model


@pytest.mark.parametrize("name", names("verify"))
def test_passes_on_inputs_that_it_makes(name):
    result = verify(faults.path(name), rewritten(name))
    assert result.passed, result.failure
    assert not result.untested
    assert any("right padding" in entry.case for entry in result.comparisons)


@pytest.mark.parametrize("name", names("verify fails"))
def test_a_broken_promise_fails(name):
    model = rewritten(name)
    for promised in (False, True):
        with pytest.raises(CheckError, match="the fusion is at fault"):
            verify(faults.path(name), model, right_padded=promised).check()
    honest = verify(faults.path(name), trt_fmha_plugin.rewrite(faults.path(name)).model)
    assert honest.passed and not honest.untested


@pytest.mark.parametrize("name", names("half or caught"))
def test_an_overflow_is_named(name, tmp_path):
    rewritten(name, tmp_path / "fused.onnx")
    half = plan_build(tmp_path / "fused.onnx", tmp_path / "half.engine", precision="fp16").source
    for inputs in (None, faults.feed(name)):
        failure = verify(faults.path(name), half, inputs=inputs).failure
        assert "not finite is 'MatMul_24.0'" in failure
        assert "conversion to 16 bits is at fault" in failure
        assert "build --precision bf16" in failure and "--calibration" in failure


def test_a_mask_of_one_key_that_is_packed_unexpanded_broadcasts_or_is_refused():
    original = onnx.load(faults.path("mask_of_one_key"))
    spec = operators.AttentionSpec(
        inputs=("q", "k", "v", "mask_bits", "mask_tiles"),
        **dict.fromkeys(("num_heads", "num_kv_heads"), 2),
        **dict.fromkeys(("head_size", "v_head_size"), 16),
        **dict.fromkeys(("q_layout", "k_layout", "v_layout", "out_layout"), "bhsd"),
        scale=0.25,
    )
    plugin = functools.partial(helper.make_node, domain=operators.DOMAIN)
    attention = plugin(spec.op_type, ["q16", "k16", "v16", "b", "t"], ["y"])
    attention.attribute.extend(helper.make_attribute(*x) for x in spec.to_attributes().items())
    fused = trt_fmha_plugin.rewrite(original).model
    del fused.graph.node[:], fused.graph.value_info[:]
    fused.graph.node.extend(
        [
            *(helper.make_node("Cast", [x], [f"{x}16"], to=TensorProto.FLOAT16) for x in "qkv"),
            helper.make_node("Cast", ["mask"], ["flags"], to=TensorProto.INT32),
            plugin(operators.PACK_MASK, ["flags"], ["b", "t"], **operators.common_attributes()),
            attention,
            helper.make_node("Cast", ["y"], [fused.graph.output[0].name], to=TensorProto.FLOAT),
        ]
    )
    for keys, passes in ((7, True), (32, True), (33, False)):
        shapes = {"q": (2, 2, keys, 16), "mask": (2, 1, keys, 1)}
        shapes |= dict.fromkeys("kv", shapes["q"])
        (entry, *_) = verify(original, fused, shapes=shapes).comparisons
        assert (entry.passed, not entry.mismatch) == (passes, passes)
    (failed,) = [entry for entry in verify(original, fused).comparisons if not entry.passed]
    assert failed.case.startswith("mask:") and failed.mismatch


def test_the_suggested_profile_keeps_the_head_size_of_a_cache(tmp_path):
    name = "cache_axis_named_dim"
    rewritten(name, tmp_path / "fused.onnx")
    for path in (faults.path(name), tmp_path / "fused.onnx"):
        profile = plan_build(path, tmp_path / "model.engine").profile
        for shapes in (profile.min, profile.opt, profile.max):
            batch, new = shapes["input_ids"]
            past = shapes["attention_mask"][1] - new
            assert shapes["past_key_values.0.key"] == (batch, 3, past, 64)
            assert shapes["past_key_values.0.value"] == (batch, 3, past, 64)


def test_the_suggested_profile_fits_a_static_cache(tmp_path):
    name = "static_cache_by_tensor_scatter"
    rewritten(name, tmp_path / "fused.onnx")
    for path in (faults.path(name), tmp_path / "fused.onnx"):
        assert plan_build(path, tmp_path / "model.engine").profile.max["x"] == (16, 16, 32)
