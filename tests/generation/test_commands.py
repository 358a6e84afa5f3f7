"""`generate`, `run` and `compare` on a paged model."""

import json

import numpy as np
import pytest
import tokenizers

from trt_fmha_plugin.generation.text import Tokenizer
from trt_fmha_plugin.graph.onnx_io import save_model

from .models import LLAMA, PROMPTS, VOCABULARY, greedy, original, paged

NEW = 6


def words(tokens):
    return "".join(f" w{token}" for token in tokens)


@pytest.fixture
def folder(tmp_path):
    vocabulary = {f"w{token}": token for token in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(4)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    save_model(paged(LLAMA), tmp_path / "paged.onnx")
    return tmp_path


@pytest.fixture
def generate(cli, folder):
    options = ("--tokenizer", folder, "--max-new-tokens", NEW, "--backend", "cpu")
    return lambda *arguments: cli("generate", folder / "paged.onnx", *options, *arguments)


def test_each_prompt_is_followed_by_its_text(generate):
    outcome = generate(*map(words, PROMPTS), "--max-sequences", 3)
    pairs = zip(PROMPTS, greedy(LLAMA, NEW), strict=True)
    assert outcome.out == "".join(f"> {words(a)}\n{words(b)}\n" for a, b in pairs), outcome.err
    assert "30 tokens in" in outcome.err and "no end-of-text token" in outcome.err


@pytest.mark.parametrize("place", ["generation_config.json", "tokenizer_config.json", "option"])
def test_a_text_ends_before_its_end_token(generate, folder, place):
    expected = greedy(LLAMA, NEW)[0]
    end, options = expected[3], ()
    if place == "option":
        options = ("--stop-token", f"w{end}")
    else:
        settings = {"eos_token_id": [end], "eos_token": {"content": f"w{end}"}}
        (folder / place).write_text(json.dumps(settings))
    assert (
        generate(words(PROMPTS[0]), *options).out == words(expected[: expected.index(end)]) + "\n"
    )
    assert generate(words(PROMPTS[0]), "--ignore-eos").out == words(expected) + "\n"


def test_a_character_is_streamed_whole(tmp_path):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    own = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    own.save(str(tmp_path / "bytes.json"))
    tokenizer = Tokenizer(tmp_path / "bytes.json")
    decode = tokenizer.stream(tokenizer.encode("é"))
    assert list(map(decode, tokenizer.encode("a€b"))) == ["a", "", "", "€", "b"]


def test_a_broken_character_does_not_end_the_stream(tmp_path):
    vocabulary = {"a": 0, "<0xC3>": 1, "<0xA9>": 2}
    own = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    own.decoder = tokenizers.decoders.ByteFallback()
    own.save(str(tmp_path / "tokenizer.json"))
    assert "".join(map(Tokenizer(tmp_path).stream([0]), [1, 2, 1, 0, 0])) == "é\ufffdaa"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("w1", "--pages", 1, "--max-new-tokens", 9), "ask for more pages"),
        (("",), "no token"),
        (("w1\udcff",), "UTF-8"),
        (("w1", "--stop-token", "w1 w2"), "not one token"),
    ],
)
def test_bad_input(generate, arguments, message):
    outcome = generate(*arguments)
    assert outcome.status == 2 and message in outcome.err and not outcome.out


def test_a_later_interface_of_tokenizers_is_named(generate, monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "1.0.1")
    assert "pip install 'tokenizers<1'" in generate("w1").err


def test_a_bad_tokenizer(generate, folder):
    (folder / "tokenizer.json").write_text("{}")
    assert "is no tokenizer" in generate("w1").err
    (folder / "tokenizer.json").unlink()
    assert "found no tokenizer.json" in generate("w1").err


def test_run_makes_a_valid_step(cli, folder):
    outcome = cli("run", folder / "paged.onnx", "-o", folder / "out.npz")
    assert outcome.status == 0, outcome.err
    with np.load(folder / "out.npz") as results:
        assert results["logits"].shape == (2, VOCABULARY)
        assert results["present.1.key"].any(axis=(2, 3)).sum(1).tolist() == [5, 3]
    assert "give --inputs" in cli("run", folder / "paged.onnx", "--shapes", "input_ids:4").err


def test_compare_wants_the_original_first(cli, folder):
    save_model(original(LLAMA), folder / "model.onnx")
    outcome = cli("compare", folder / "paged.onnx", folder / "model.onnx")
    assert outcome.status == 2 and "as it was exported first" in outcome.err
