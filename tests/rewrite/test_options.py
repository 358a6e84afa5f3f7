"""The arguments of `rewrite`, and its report."""

import json

import pytest

from trt_fmha_plugin import InputError, rewrite
from trt_fmha_plugin.cli.demo import demo_model
from trt_fmha_plugin.verification.rows import row_errors

from .building import HEADS, SIZE, Graph
from .checks import left_alone, run


def classifier(opset=17):
    g = Graph(opset)
    x = g.layer(g.input("x", ["B", "S", HEADS * SIZE]))
    return g.model(g.linear(g.Softmax(x, axis=2))), g.feeds()


def test_the_source_is_not_changed():
    model, _ = classifier()
    before = model.SerializeToString()
    assert rewrite(model).model != model
    assert model.SerializeToString() == before


def test_a_softmax_that_weights_no_values_is_listed_and_passes_strict():
    first, second = json.loads(rewrite(classifier()[0], strict=True).to_json())["blocks"]
    assert (first["fused"], first["num_heads"], first["head_size"]) == (True, HEADS, SIZE)
    assert (second["status"], second["fused"]) == ("other", False)


def test_bf16():
    model, (feed, *_) = classifier()
    report = rewrite(model, precision="bf16")
    assert report.blocks[0].dtype == "bfloat16"
    (actual,), (expected,) = run(report.model, feed).values(), run(model, feed).values()
    assert 0 < row_errors(actual, expected).max() < 2**-7


def test_bf16_needs_an_opset_that_has_it():
    g = Graph(12)
    left_alone(g.model(g.layer(g.input("x", ["B", "S", 32]))), "opset 13", precision="bf16")


@pytest.mark.parametrize("choice", [{"only": [7]}, {"skip": ["nothing*"]}])
def test_a_choice_that_matches_no_block(choice):
    with pytest.raises(InputError, match="no block matches"):
        rewrite(classifier()[0], **choice)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"only": None}, "give numbers or names"),
        ({"skip": [1.5]}, "give numbers or names"),
        ({"precision": "int8", "calibration": 5}, "give its path"),
    ],
)
def test_arguments_of_a_wrong_type_are_named(options, cause):
    with pytest.raises(InputError, match=cause):
        rewrite(demo_model(), **options)


def test_another_plugins_raw_bytes_are_kept():
    g = Graph()
    q, k, v = g.qkv()
    out = g.Custom(g.weigh(g.scores(q, k), v), domain="trt.plugins", blob=b"\xff\0\xfe")
    graph = rewrite(g.model(out), strict=True).model.graph
    assert [a.s for node in graph.node for a in node.attribute if a.name == "blob"] == [
        b"\xff\0\xfe"
    ]
