"""Nodes of TensorRT's BERT plugin, against its documented meaning in NumPy."""

import numpy as np
import pytest
from onnx import TensorProto

from trt_fmha_plugin import rewrite

from .building import FLOAT, HALF, INT32, Graph
from .checks import assert_accepted, left_alone, operators, run

HEADS, SIZE = 3, 32
HIDDEN = HEADS * SIZE
STEP, OUT_STEP = 0.03, 0.02


def old_node(g, *inputs, version=1, **fields):
    fields = {"hidden_size": HIDDEN, "num_heads": HEADS, "plugin_version": str(version)} | fields
    return g.CustomQKVToContextPluginDynamic(*inputs, **fields)


def reference(tokens, seen=slice(None), prob_step=None):
    """One sequence as [S, 3E], ordered by head and then by part."""
    q, k, v = tokens.astype(float).reshape(-1, HEADS, 3, SIZE).transpose(2, 1, 0, 3)
    weights = np.exp(q @ k[:, seen].transpose(0, 2, 1) / SIZE**0.5)
    weights /= weights.sum(-1, keepdims=True)
    if prob_step:
        weights = np.round(weights / prob_step) * prob_step
    return (weights @ v[:, seen]).transpose(1, 0, 2).reshape(-1, HIDDEN)


def converted(model):
    fused = rewrite(model, strict=True).model
    assert "CustomQKVToContextPluginDynamic" not in operators(fused)
    return fused


def output_of(model, feed):
    assert_accepted(model, [feed])
    (output,) = run(model, feed).values()
    return output


@pytest.mark.parametrize(("version", "dtype"), [(1, FLOAT), (4, HALF), (2, HALF), (5, FLOAT)])
@pytest.mark.parametrize("mask", [None, ["B"], ["B", 1]])
def test_fixed_length(version, dtype, mask):
    g = Graph(dtype=dtype)
    inputs = [g.input("qkv", ["S", "B", 3 * HIDDEN, 1, 1])]
    inputs += [g.input("mask", mask, INT32)] if mask else []
    fields = {"type_id": int(dtype == HALF), "has_mask": len(inputs) - 1}
    fused = converted(g.model(old_node(g, *inputs, version=version, **fields)))
    for tokens in (1, 63, 128, 129, 200, 385):
        feed, lengths = g.feed(S=tokens, B=2), [tokens, tokens // 2 + 1 if mask else tokens]
        if mask:
            feed["mask"].flat = lengths
        output = output_of(fused, feed)
        assert (output.shape, output.dtype) == ((tokens, 2, HIDDEN, 1, 1), feed["qkv"].dtype)
        for row, length in enumerate(lengths):
            expected = reference(feed["qkv"][:, row], slice(length))
            np.testing.assert_allclose(output[:, row, :, 0, 0], expected, atol=6e-3)


@pytest.mark.parametrize(("type_id", "tokens", "keeps_holes"), [(0, 64, 0), (1, 64, 1), (1, 65, 0)])
def test_the_mask_comes_from_the_embedding_plugins_input(type_id, tokens, keeps_holes):
    g = Graph()
    ids = g.input("ids", ["S", "B"], INT32)
    _, mask = g.CustomEmbLayerNormPluginDynamic(
        ids, ids, g.input("mask", ["S", "B"], INT32), outputs=2
    )
    qkv = g.input("qkv", ["S", "B", 3 * HIDDEN, 1, 1])
    fused = converted(g.model(old_node(g, qkv, mask, type_id=type_id, has_mask=1)))
    seen = (np.arange(tokens) < 40) & (np.arange(tokens) != 20)
    feed = g.feed(S=tokens, B=1) | {"mask": seen[:, None].astype(np.int32)}
    expected = reference(feed["qkv"][:, 0], seen if keeps_holes else slice(20))
    np.testing.assert_allclose(output_of(fused, feed)[:, 0, :, 0, 0], expected, atol=5e-3)


def ragged_inputs(g):
    offsets = g.input("offsets", [4], INT32, lambda _: [0, 5, 6, 23])
    return offsets, g.input("longest", [17], INT32)


def by_sequence(tokens, **options):
    return np.concatenate([reference(part, **options) for part in np.split(tokens, [5, 6])])


@pytest.mark.parametrize("version", [2, 5])
def test_variable_length(version):
    g = Graph(dtype=HALF)
    inputs = g.input("qkv", ["T", 3 * HIDDEN, 1, 1]), g.input("unused", [3, 1]), *ragged_inputs(g)
    fused = converted(
        g.model(old_node(g, *inputs, version=version, type_id=1, has_mask=1, var_seqlen=1))
    )
    feed = g.feed(T=23)
    np.testing.assert_allclose(
        output_of(fused, feed)[..., 0, 0], by_sequence(feed["qkv"]), atol=5e-3
    )


@pytest.mark.parametrize(("version", "explicit"), [(2, False), (3, False), (6, True)])
def test_int8(version, explicit):
    g, zero = Graph(), np.int8(0)
    shape = ["T", 3 * HIDDEN, 1, 1] if version == 2 else [1, 3 * HIDDEN, "T", 1]
    inputs = [g.QuantizeLinear(g.input("qkv", shape), STEP, zero), *ragged_inputs(g)]
    fields = {"dq_probs": 0.01}
    if version == 2:
        inputs.insert(1, g.input("unused", [3, 1]))
        fields |= {"type_id": 2, "has_mask": 1, "var_seqlen": 1}
    if explicit:
        fields |= {"use_explicit_int8": 1, "input_qkv_scale": STEP, "output_ctx_scale": OUT_STEP}
    output = old_node(g, *inputs, version=version, **fields)
    output = (output, TensorProto.INT8) if explicit else g.DequantizeLinear(output, OUT_STEP, zero)
    feed = g.feed(T=23)
    actual = output_of(converted(g.model(output)), feed).squeeze() * (OUT_STEP if explicit else 1)
    tokens = np.clip(np.round(feed["qkv"].squeeze() / STEP), -128, 127) * STEP
    if version != 2:
        actual, tokens = actual.T, tokens.T.reshape(-1, 3, HEADS, SIZE).transpose(0, 2, 1, 3)
    expected = np.clip(by_sequence(tokens, prob_step=0.01), -128 * OUT_STEP, 127 * OUT_STEP)
    np.testing.assert_allclose(actual, expected, atol=0.501 * OUT_STEP)


@pytest.mark.parametrize(
    ("tokens", "mask", "fields", "reason"),
    [
        (128, ["B", 512], {"type_id": 1}, "packed format"),
        (128, ["B", 1], {"type_id": 1}, "packed format"),
        ("S", ["B", "S"], {}, "packed format"),
        (128, None, {"has_mask": 1}, "input_mask"),
        (200, ["B"], {"has_mask": 0}, "1 input"),
        (200, None, {"type_id": 2}, "QuantizeLinear"),
        (200, None, {"version": 7}, "plugin_version"),
        (200, None, {"num_heads": 5}, "num_heads"),
        (200, None, {"hidden_size": 48}, "its input is not"),
        (200, None, {"causal": 1}, "causal"),
    ],
)
def test_what_cannot_be_converted_exactly(tokens, mask, fields, reason):
    g = Graph()
    inputs = [g.input("qkv", [tokens, "B", 3 * HIDDEN, 1, 1])]
    inputs += [g.input("mask", mask, INT32)] if mask else []
    fields = {"type_id": 0, "has_mask": len(inputs) - 1} | fields
    left_alone(g.model(old_node(g, *inputs, **fields)), reason)
