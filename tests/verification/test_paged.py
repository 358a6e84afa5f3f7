"""`verify` passes a paged model, and catches one that is wrong."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests import corpus
from tests.generation.models import GPT2, LLAMA, NAMES, copy_of, original, paged
from tests.rewrite.test_cache import Decoder, counted_in_the_mask
from trt_fmha_plugin import InputError, rewrite, verify


def check(source, model, **options):
    return verify(source, model, backend="cpu", **options)


@pytest.mark.parametrize("name", NAMES)
def test_a_paged_export_passes(name):
    result = check(original(name), paged(name))
    assert result.passed, result.failure
    assert len(result.comparisons) >= 6 and all(entry.rows for entry in result.comparisons)


def test_the_tolerance_is_that_of_a_model_without_pages():
    def largest(model):
        result = check(original(GPT2), model, shapes="input_ids:1x40")
        return max(entry.tolerance for entry in result.comparisons if entry.output == "logits")

    assert 0.5 < largest(paged(GPT2)) / largest(rewrite(original(GPT2)).model) < 2


@pytest.mark.parametrize(("quiet", "tolerance"), [(2e-3, 8e-3), (1e-4, 8e-4)])
def test_a_quiet_step_shares_the_noise_of_the_others_within_its_own_limit(
    quiet, tolerance, monkeypatch
):
    def noise(model, folder, cases, *_):
        sizes = [4e-3] * (len(cases) - 1) + [quiet]
        pairs = zip(cases, sizes, strict=True)
        return [{n: np.full(len(x), size) for n, x in c.expected.items()} for c, size in pairs]

    monkeypatch.setattr("trt_fmha_plugin.verification.probes.rounding_noise", noise)
    last = verify(original(LLAMA), paged(LLAMA), backend="cpu").comparisons[-1]
    assert last.tolerance == pytest.approx(tolerance + 1e-4)


def test_an_export_that_derives_few_positions_from_its_mask():
    source = Decoder().whole(counted_in_the_mask)
    result = check(source, rewrite(source, cache="paged", page_size=8, strict=True).model)
    assert result.passed, result.failure


def test_given_inputs_shapes_and_tolerance():
    feed = corpus.feed(LLAMA, 1)
    result = check(original(LLAMA), paged(LLAMA), inputs=feed)
    real = feed["attention_mask"][:, -feed["input_ids"].shape[1] :].sum()
    assert result.passed and sum(entry.rows for entry in result.comparisons) == real
    result = check(original(LLAMA), paged(LLAMA), shapes="input_ids:1x12", tolerance=1e-7)
    assert not result.passed and " 11+1" in "".join(entry.case for entry in result.comparisons)


def with_window(model, left):
    model = copy_of(model)
    node = next(node for node in model.graph.node if node.op_type == "FmhaAttention")
    kept = [entry for entry in node.attribute if entry.name != "window_left"]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute("window_left", left)])
    return model


@pytest.mark.parametrize(("left", "is_right"), [(199, True), (198, False), (-1, False)])
def test_a_wrong_window_is_caught(left, is_right):
    source = with_window(rewrite(original(LLAMA)).model, 199)
    assert check(source, with_window(paged(LLAMA), left)).passed == is_right


def test_a_sequence_is_made_long_enough_for_the_window():
    assert not check(original(LLAMA), with_window(paged(LLAMA), 300)).passed
    result = check(original(LLAMA), with_window(paged(LLAMA), 300), shapes="input_ids:1x20")
    assert result.passed and "was not reached" in result.untested[0]


@pytest.mark.parametrize("name", NAMES)
def test_positions_that_forget_the_cache_are_caught(name):
    """They are right in a first prefill."""
    model = copy_of(paged(name))
    for node in model.graph.node:
        if not node.op_type.startswith("Fmha"):
            node.input[:] = ["counts" if x == "kv_lengths" else x for x in node.input]
    for key, value in {"zero": 0, "one": 1, "last": -1, "end": 2**31}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.array([value]), key))
    model.graph.node.insert(0, helper.make_node("Sub", ["ends", "starts"], ["counts"]))
    model.graph.node.insert(0, helper.make_node("Slice", ["q_offsets", "one", "end"], ["ends"]))
    model.graph.node.insert(0, helper.make_node("Slice", ["q_offsets", "zero", "last"], ["starts"]))
    result = check(original(name), model, shapes="input_ids:1x40")
    assert result.comparisons[0].passed and "step 2" in result.failure


def test_models_that_do_not_belong_together():
    with pytest.raises(InputError, match="the first model is paged"):
        check(paged(GPT2), original(GPT2))
    with pytest.raises(InputError, match="only the paged model has"):
        check(corpus.model("bert_dy18_sdpa"), paged(GPT2))
    with pytest.raises(InputError, match="only one of the models has the output"):
        check(corpus.model(GPT2), paged(GPT2))
