"""The loop gives each request the original's tokens, however the requests are batched."""

import numpy as np
import pytest
from onnx import numpy_helper

from tests import corpus
from trt_fmha_plugin import Generator, InputError, rewrite
from trt_fmha_plugin.generation.sampling import Sampler
from trt_fmha_plugin.graph.paged import read_paged

from .models import GPT2, LLAMA, NAMES, PROMPTS, copy_of, greedy, original, paged, tokens_of

NEW = 6


def on_cpu(name=LLAMA, **options):
    return Generator(paged(name), backend="cpu", **options)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "options", [{}, {"chunk_size": 7}, {"chunk_size": 2}, {"max_sequences": 2}, {"pages": 6}]
)
def test_greedy_tokens_are_the_originals(name, options):
    generator = on_cpu(name, **options)
    requests = generator.generate(PROMPTS, NEW)
    assert tokens_of(requests) == greedy(name, NEW)
    assert {request.finish_reason for request in requests} == {"length"}
    assert generator.generated == NEW * len(PROMPTS) and generator.tokens_per_second > 0


@pytest.mark.parametrize("name", NAMES)
def test_padded_steps_on_the_torch_back_end(name):
    pytest.importorskip("torch")
    generator = Generator(paged(name), backend="torch", pages=16, chunk_size=35)
    assert tokens_of(generator.generate(PROMPTS, NEW)) == greedy(name, NEW)
    assert len(generator._steps.run.executions) < NEW


def test_requests_join_and_leave():
    generator = on_cpu(pages=9)
    first, dropped = generator.submit(PROMPTS[0], NEW), generator.submit(PROMPTS[2], 20)
    assert [token.request for token in generator.step()] == [first, dropped]
    late, never = generator.submit(PROMPTS[1], NEW), generator.submit(PROMPTS[3], NEW)
    waiting = generator.submit(PROMPTS[4], NEW)
    generator.cancel(never)
    assert [token.request for token in generator.step()] == [first, dropped, late]
    generator.cancel(dropped)
    streamed = [token.id for token in generator.stream() if token.request is waiting]

    expected = greedy(LLAMA, NEW)
    assert [first.tokens, late.tokens, streamed] == [expected[0], expected[1], expected[4]]
    assert (dropped.tokens, dropped.finish_reason) == (expected[2][:2], "cancelled")
    assert never.tokens == [] and generator.step() == []
    # This one needs every page.
    assert len(generator.generate([[1] * 72], 1)[0].tokens) == 1


def test_a_stop_token_ends_a_request():
    expected = greedy(LLAMA, NEW)[0]
    [request] = on_cpu().generate(PROMPTS[:1], NEW, stop_tokens=[expected[2]])
    assert request.tokens == expected[: expected.index(expected[2]) + 1]
    assert request.finish_reason == "stop"


def test_a_text_ends_at_the_last_position():
    generator, longest = on_cpu(GPT2), read_paged(paged(GPT2)).max_length
    [request] = generator.generate([[3] * (longest - 2)], 10)
    assert (len(request.tokens), request.finish_reason) == (3, "length")
    with pytest.raises(InputError, match=f"the model {longest} positions"):
        generator.submit([3] * (longest + 1))


def test_a_seed_repeats_a_request_in_any_batch():
    generator = on_cpu()
    together = tokens_of(generator.generate(PROMPTS, NEW, temperature=20, seed=1))
    assert tokens_of(generator.generate(PROMPTS[2:3], NEW, temperature=20, seed=1)) == together[2:3]
    assert tokens_of(generator.generate(PROMPTS, NEW, temperature=20, seed=2)) != together


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0.6, 0, 0.3]),
        (0.5, 1, np.array([1, 36, 0, 9]) / 46),
        (1, 0.7, [0, 2 / 3, 0, 1 / 3]),
        (1, 1e-9, [0, 1, 0, 0]),
        (1e-320, 1, [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_the_probabilities(temperature, top_p, expected):
    sample = Sampler(temperature, top_p, seed=0)
    logits = np.array([np.log(0.1), np.log(0.6), -np.inf, np.log(0.3)], np.float32) + 500
    shares = np.bincount([sample(logits) for _ in range(3000)], minlength=4) / 3000
    np.testing.assert_allclose(shares, expected, atol=0.03)
    assert ((shares == 0) == (np.array(expected) == 0)).all()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1] * 30, {"max_new_tokens": 4}, "need 5 pages of 8 tokens, and there are 4"),
        ([], {}, "no token"),
        ([40], {}, "outside the model's vocabulary"),
        ([-1], {}, "outside the model's vocabulary"),
        ([1.5], {}, "list of token ids"),
        ("text", {}, "needs a tokenizer"),
        ([1], {"max_new_tokens": 0}, "an integer from 1"),
        ([1], {"temperature": float("nan")}, "the temperature"),
        ([1], {"temperature": 1, "top_p": 0}, "top-p"),
        ([1], {"top_p": 0.9}, "give a temperature too"),
        ([1], {"seed": -1}, "the seed"),
    ],
)
def test_a_request_that_cannot_run_is_refused(prompt, options, message):
    generator = on_cpu(pages=4)
    with pytest.raises(InputError, match=message):
        generator.generate([[1], prompt], **{"max_new_tokens": 2} | options)
    assert generator.step() == []


def test_a_model_that_cannot_generate_is_refused():
    with pytest.raises(InputError, match="rewrite --cache paged"):
        Generator(original(LLAMA))
    with pytest.raises(InputError, match="language-model head"):
        Generator(rewrite(corpus.model(LLAMA), cache="paged").model)
    with pytest.raises(InputError, match="trt-fmha build"):
        Generator(paged(LLAMA), backend="tensorrt")


def test_logits_that_are_nan_give_no_token():
    model = copy_of(paged(LLAMA))
    [head] = [tensor for tensor in model.graph.initializer if tensor.name == "head"]
    head.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(head) * np.nan, "head"))
    with pytest.raises(InputError, match="NaN"):
        Generator(model, backend="cpu").generate(PROMPTS, 1)
