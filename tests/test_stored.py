"""Users keep rewritten models, so every release must load those in data/stored.

Each is the text of what `rewrite` made of its original. Add pairs; never change one.
"""

from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from tests.reference import skip_unless_reliable
from trt_fmha_plugin import verify
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.signature import Sizes, choose_shapes, model_inputs
from trt_fmha_plugin.runtime.model import PartitionedModel, build_layer
from trt_fmha_plugin.verification.feeds import FeedMaker

STORED = sorted((Path(__file__).parent / "data" / "stored").glob("*.fused.onnxtxt"))
each_stored = pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)


def read(path):
    return onnx.parser.parse_model(path.read_text())


@each_stored
def test_it_still_means_its_original(path):
    original = read(path.with_name(path.name.replace(".fused.", ".original.")))
    skip_unless_reliable(original)
    result = verify(original, read(path))
    assert result.passed, result.failure


@each_stored
def test_the_plugin_still_builds_its_nodes(path):
    model, built = read(path), []

    def build(node, inputs):
        built.append(node.name)
        outputs = build_layer(node, inputs).output_descs([array.shape for array in inputs])
        return [np.zeros(output.shape, output.dtype) for output in outputs]

    inputs = model_inputs(model)
    feed = FeedMaker(inputs, model).make(choose_shapes(inputs, Sizes(batch=2, length=9)))
    PartitionedModel(model, executor=build).run(feed)
    assert built == [node.name for node in model.graph.node if protos.is_plugin(node)] != []
