"""The guides' commands run, with a tiny export of the same kind in place of each download."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import tokenizers

from tests import corpus
from tests.generation.models import LLAMA, VOCABULARY, original
from tests.rewrite.building import HEADS, SIZE, Graph
from trt_fmha_plugin.graph.onnx_io import save_model
from trt_fmha_plugin.graph.signature import model_inputs

from .test_readme import blocks

ENCODER = "bert_dy18_sdpa"


def export_encoder():
    save_model(corpus.model(ENCODER), "minilm/model.onnx")
    np.savez("batch.npz", **corpus.feed(ENCODER))


def export_decoder():
    save_model(original(LLAMA), "smollm2/model.onnx")
    words = {f"w{token}": token for token in range(VOCABULARY)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save("smollm2/tokenizer.json")


def export_vision_model():
    g, width = Graph(), HEADS * SIZE
    pixels = g.input("pixel_values", ["batch", 3, "height", "width"])
    patches = g.Conv(pixels, g.rng.normal(0, 0.05, (width, 3, 14, 14)), strides=[14, 14])
    tokens = g.Transpose(g.Reshape(patches, [0, width, -1]), perm=[0, 2, 1])
    save_model(g.model(g.layer(tokens)), "dinov2/model.onnx")


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    def run(guide, folder, export):
        monkeypatch.chdir(tmp_path)
        Path(folder).mkdir()
        export()
        lines = "".join(blocks(f"docs/guides/{guide}.md", "sh")).splitlines()
        assert len(lines) >= 4
        for _, command, *words in map(shlex.split, lines):
            outcome = cli(command, *words, *["--dry-run"] * (command == "build"))
            lacks_a_part = re.search("pip install tensorrt|needs an NVIDIA GPU", outcome.err)
            assert outcome.status == 0 or (command == "compare" and lacks_a_part), outcome.err

    return run


def test_the_embedding_service(follow):
    follow("embeddings", "minilm", export_encoder)
    [config] = blocks("docs/guides/embeddings.md", "protobuf")
    declared = re.findall(r'"(\w+)", data_type: TYPE_(INT\d+), dims: \[(.*)\]', config)
    inputs = {(x.name, x.dtype.name, len(x.axes)) for x in model_inputs(onnx.load("fused.onnx"))}
    assert inputs <= {(name, kind.lower(), dims.count("-1")) for name, kind, dims in declared}


def test_the_llm(follow):
    follow("llm", "smollm2", export_decoder)


def test_the_vision_model(follow):
    follow("vision", "dinov2", export_vision_model)
