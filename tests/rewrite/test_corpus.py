"""The real exports of the corpus."""

import functools

import onnx
import pytest

from tests import corpus
from trt_fmha_plugin import rewrite
from trt_fmha_plugin.graph.scope import Document
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.verification.rows import row_errors

from .checks import HALF, assert_same, operators, plugin_nodes, run

MASKS = {
    "bare": {"causal (top left)"},
    "bert_ts17_eager_hf4_ortdefault": {"lengths"},
    "bloom": {"causal, key mask, bias"},
    "gemma2": {"causal, window -7, key mask, soft cap 5", "causal, key mask, soft cap 5"},
    "gpt2": {"causal, key mask"},
    "llama": {"causal, key mask"},
    "mistral": {"causal, window -7, key mask"},
    "not": set(),
    "t5enc": {"key mask, bias"},
    "vit": {"none"},
    "whisperdec": {"causal", "none"},
    "whisperenc": {"none"},
}
every_model = pytest.mark.parametrize("name", corpus.names())


@functools.cache
def rewritten(name):
    return rewrite(corpus.path(name))


@every_model
def test_fuses_as_the_manifest_says_and_matches(name):
    original, fused = corpus.model(name), rewritten(name).model
    assert len(plugin_nodes(fused)) == corpus.manifest()[name]["attention_blocks"]
    assert_same(original, fused, corpus.feeds(name))
    for feed in corpus.feeds(name):
        rounded = run(fused, feed)
        for output, expected in run(original, feed).items():
            assert row_errors(rounded[output], expected).max() < HALF


@every_model
def test_masks_take_their_cheapest_form(name):
    expected = MASKS.get(name, MASKS.get(name.split("_")[0], {"key mask"}))
    assert {block.mask for block in rewritten(name).blocks if block.fused} == expected


@pytest.mark.parametrize("name", [n for n in corpus.names() if not n.startswith(("t5", "not"))])
def test_no_length_by_length_tensor_is_left(name):
    scope = Document(rewritten(name).model, None).root
    analysis = Analysis(scope)
    for tensor in scope.positions:
        dims = analysis[tensor].shape or ()
        dynamic = [dim for dim in dims if dim.size is None]
        assert len(dynamic) == len(set(dynamic)) <= 2, f"{tensor} is {dims}"


@every_model
def test_interface_is_kept_and_a_second_rewrite_changes_nothing(name):
    original, fused = corpus.model(name), rewritten(name).model
    onnx.checker.check_model(fused)
    for field in ("input", "output", "name"):
        assert getattr(fused.graph, field) == getattr(original.graph, field)
    for field in ("metadata_props", "producer_name", "doc_string"):
        assert getattr(fused, field) == getattr(original, field)
    assert rewrite(fused).model == fused


@pytest.mark.parametrize("name", [n for n in corpus.names() if "bert" in n])
def test_encoders_lose_their_transposes_and_pack_their_projections(name):
    fused = rewritten(name).model
    assert not {"Transpose", "Softmax"} & set(operators(fused))
    assert all(len(node.input) == 2 for node in plugin_nodes(fused))


def test_grouped_heads_are_not_repeated():
    blocks = rewritten("llama_past_ts17_sdpa_hf4").blocks
    assert all(block.num_kv_heads < block.num_heads for block in blocks)


@every_model
def test_no_operator_that_tensorrt_lacks_is_left(name):
    assert {node.domain for node in rewritten(name).model.graph.node} <= {"", "trt.plugins"}
    assert not rewritten(name).warnings


def test_operators_that_tensorrt_lacks_are_named():
    (warning,) = rewrite(corpus.path("bert_ts17_eager_hf4_ortattn"), skip=[0]).warnings
    assert "TensorRT lacks com.microsoft.Attention" in warning


@pytest.mark.parametrize("name", ["bert_ts14_sdpa_hf4", "t5enc_ts17_eager_hf4"])
def test_a_mask_of_one_sequence_serves_a_batch_when_no_axis_has_a_name(name):
    original, feed = corpus.model(name), corpus.feed(name)
    for value in original.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.Clear()
    fused = rewrite(original, strict=True).model
    assert_same(original, fused, [feed, feed | {"attention_mask": feed["attention_mask"][:1]}])
