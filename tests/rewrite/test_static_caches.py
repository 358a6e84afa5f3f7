"""A cache that an export writes in place can be paged, and otherwise stays in place."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper

from trt_fmha_plugin import InputError, rewrite, verify
from trt_fmha_plugin.graph.inputs import traced_inputs
from trt_fmha_plugin.graph.paged import read_paged
from trt_fmha_plugin.graph.signature import model_inputs
from trt_fmha_plugin.runtime.engine_profile import make_profile

from .building import HALF, SIZE
from .checks import operators, run, specs
from .static_decoders import POSITIONS, GroupQuery, Scattered

DECODERS = {
    "lengths from a mask": lambda: GroupQuery(),
    "lengths as inputs": lambda: GroupQuery(from_mask=False),
    "FP16 with a window": lambda: GroupQuery(
        dtype=HALF, attributes={"local_window_size": 5, "rotary_interleaved": 1, "softcap": 3.0}
    ),
    "scattered, with lengths": lambda: Scattered(),
    "scattered, with a mask": lambda: Scattered(with_lengths=False),
    "scattered into a fixed room": lambda: Scattered(with_lengths=False, room=40),
}


def assert_verified(source, fused, **options):
    result = verify(source, fused, backend="cpu", **options)
    assert result.passed, result.failure
    return result


@pytest.mark.parametrize("name", DECODERS)
def test_it_is_paged(name):
    source = DECODERS[name]().whole()
    fused = rewrite(source, cache="paged", page_size=8, strict=True).model
    others = {entry.name for entry in model_inputs(fused)} - read_paged(fused).pools.keys()
    assert others == {"input_ids", "q_offsets", "kv_lengths", "page_table", "output_indices"}
    assert {spec.window_left for spec in specs(fused)} == {4 if "window" in name else -1}
    assert_verified(source, fused, shapes="input_ids:1x30")


@pytest.mark.parametrize(("graph", "limit"), [(GroupQuery(), POSITIONS), (Scattered(room=40), 40)])
def test_the_tables_and_the_room_limit_the_length(graph, limit):
    assert read_paged(rewrite(graph.whole(), cache="paged").model).max_length == limit


@pytest.mark.parametrize(
    "graph",
    [
        GroupQuery(short=0),
        GroupQuery(attributes={"causal": 0}),
        Scattered(late=1),
        Scattered(with_lengths=False, late=1),
        Scattered(with_lengths=False, late=-1),
        Scattered(mode="circular"),
    ],
)
def test_a_near_miss_is_refused_and_still_fused(graph):
    source = graph.whole()
    report = rewrite(source, cache="paged")
    assert not report.paging.done and report.paging.blocking_node
    assert report.model == rewrite(source).model


@pytest.mark.parametrize("name", DECODERS)
def test_it_stays_in_place(name):
    source = DECODERS[name]().whole()
    is_scattered = "scattered" in name
    fused = rewrite(source, cache=None if is_scattered else "in-place", strict=True).model
    counts = operators(fused)
    assert (counts["TensorScatter"], counts["FmhaKvAppend"]) == ((4, 0) if is_scattered else (0, 2))
    assert "GatherElements" not in counts
    assert len(assert_verified(source, fused).comparisons) >= 15


@pytest.mark.parametrize("from_mask", [True, False])
def test_a_growing_cache_keeps_its_sinks(from_mask):
    source = GroupQuery(from_mask, attributes={"smooth_softmax": 1}).whole()
    fused = rewrite(source, cache="growing", strict=True).model
    assert all("sinks" in spec.inputs for spec in specs(fused))
    assert_verified(source, fused)


@pytest.mark.parametrize(
    "odd",
    [{"local_window_size": 0}, {"do_rotary": 2}, {"rotary_interleaved": -1}, {"smooth_softmax": 2}],
)
def test_an_attribute_without_a_clear_meaning_is_refused(odd):
    report = rewrite(GroupQuery(attributes=odd).whole(), cache="in-place")
    assert operators(report.model)["GroupQueryAttention"] == 2
    assert "is not converted" in report.blocks[0].reason


@pytest.mark.parametrize("cache", ["paged", "in-place", "growing"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_norms_of_q_and_k_within_the_operator_are_verified(cache, is_packed):
    graph = GroupQuery(attributes={"qk_norm_epsilon": 0.5})
    source = graph.whole()
    for node in [node for node in source.graph.node if node.op_type == "GroupQueryAttention"]:
        node.input.extend([""] * 5 + [graph.constant(graph.rng.random(SIZE) + 0.5) for _ in "qk"])
        source.graph.initializer.extend(graph.stored[-2:])
        if is_packed:
            joined = helper.make_node("Concat", node.input[:3], [f"{node.name}/qkv"], axis=2)
            source.graph.node.insert(list(source.graph.node).index(node), joined)
            node.input[:3] = [joined.output[0], "", ""]
    fused = rewrite(source, cache=cache, strict=True).model
    assert_verified(source, fused, shapes="input_ids:1x30")
    node.input[14], node.input[15] = node.input[15], node.input[14]
    assert not verify(source, fused, backend="cpu", shapes="input_ids:1x30").passed


def test_a_wrong_write_in_place_is_caught():
    source = GroupQuery().whole()
    fused = rewrite(source, cache="in-place").model
    node = [node for node in fused.graph.node if node.op_type == "FmhaKvAppend"][-1]
    node.input[3] = node.input[2]
    assert not verify(source, fused, backend="cpu").passed


def test_a_cache_without_room_is_refused_at_run_time():
    graph = GroupQuery()
    fused = rewrite(graph.whole(), cache="in-place").model
    feed = graph.feed(B=1, S=1, P=4, T=5) | {"input_ids": np.array([[3]])}
    with pytest.raises(InputError, match="the_cache_needs_room"):
        run(fused, feed)


def test_a_profile_has_room_for_the_new_tokens():
    profile = make_profile(traced_inputs(rewrite(GroupQuery().whole(), cache="in-place").model))
    for shapes in (profile.min, profile.opt, profile.max):
        assert shapes["past.0.k"][2] == shapes["attention_mask"][1] >= shapes["input_ids"][1]


@pytest.mark.parametrize("shares", [True, False])
def test_the_configuration_of_onnxruntime_genai_decides(shares, tmp_path):
    source = GroupQuery().whole()
    source.producer_name = "onnxruntime-genai"
    onnx.save(source, path := tmp_path / "model.onnx")
    config = {"search": {"past_present_share_buffer": shares}}
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    report = rewrite(path)
    assert ("FmhaKvAppend" in operators(report.model)) == shares
    assert any("--cache in-place" in hint for hint in report.hints) != shares
    assert "FmhaKvAppend" not in operators(rewrite(path, cache="growing").model)
    (tmp_path / "genai_config.json").write_text("{")
    with pytest.raises(InputError, match="--cache in-place"):
        rewrite(path)


def test_a_model_that_is_not_paged_is_still_spelt_in_standard_operators():
    source = GroupQuery(attributes={"causal": 0}).whole()
    head = [node for node in source.graph.node if node.op_type == "MatMul"][-1]
    head.op_type, head.domain = "FusedMatMul", "com.microsoft"
    report = rewrite(source, cache="paged")
    assert not report.paging.done and not report.warnings
    assert report.standardised == {"FusedMatMul": 1}
    assert report.model == rewrite(source).model
