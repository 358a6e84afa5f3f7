"""Operators that hold a whole block, against ONNX Runtime's own kernels for them."""

import numpy as np
import pytest

from .building import BOOL, INT32, INT64, SIZE, Graph
from .checks import fused_alike, left_alone

MICROSOFT = {"domain": "com.microsoft"}
WIDTH = 4 * SIZE


@pytest.mark.parametrize(("opset", "flat"), [(23, False), (24, True)])
@pytest.mark.parametrize("past", [False, True])
@pytest.mark.parametrize("mask", [None, "bool", "float"])
@pytest.mark.parametrize("options", [{}, {"is_causal": 1, "scale": 0.1, "softcap": 2.0}])
def test_standard(opset, flat, past, mask, options):
    g, keys = Graph(opset), "S" if past else "T"
    inputs = [
        g.input(x, ["B", n, heads * SIZE] if flat else ["B", heads, n, SIZE])
        for x, n, heads in zip("qkv", "S" + 2 * keys, (4, 2, 2), strict=True)
    ]
    shape = ["B", 1, "S", "P+S" if past else "T"]
    inputs.append(
        g.mask("m", shape, BOOL) if mask == "bool" else g.input("m", shape) if mask else ""
    )
    if past:
        inputs += [g.input(f"past_{x}", ["B", 2, "P", SIZE]) for x in "kv"]
    counts = {"q_num_heads": 4, "kv_num_heads": 2} if flat else {}
    outputs = g.Attention(*inputs, outputs=3 if past else 1, **counts, **options)
    (block,) = fused_alike(g.model(*(outputs if past else [outputs])), g.feeds()).blocks
    assert (block.num_heads, block.num_kv_heads) == (4, 2)


def test_standard_with_the_scores_as_an_output():
    g = Graph(23)
    outputs = g.Attention(*g.qkv(), outputs=4)
    left_alone(g.model(outputs[0], outputs[3]), "scores as an output")


def microsoft_mask(g, form, keys):
    if form == "lengths":
        return g.input("mask", ["B"], INT32, lambda shape: np.arange(shape[0]) % 2 + 1)
    shapes = {"keys": ["B", keys], "square": ["B", "S", keys]}
    return g.mask("mask", shapes[form], INT32) if form else ""


@pytest.mark.parametrize("mask", [None, "lengths", "keys", "square"])
@pytest.mark.parametrize("extra", [None, "past", "bias"])
@pytest.mark.parametrize("causal", [0, 1])
def test_microsoft_attention(mask, extra, causal):
    g = Graph()
    output, present = g.Attention(
        g.input("x", ["B", "S", 24]),
        g.rng.standard_normal((24, 3 * WIDTH)) / 5,
        g.rng.standard_normal(3 * WIDTH),
        microsoft_mask(g, mask, "P+S" if extra == "past" else "S"),
        g.input("past", [2, "B", 4, "P", SIZE]) if extra == "past" else "",
        g.input("bias", ["B", 4, "S", "S"]) if extra == "bias" else "",
        outputs=2,
        num_heads=4,
        unidirectional=causal,
        **MICROSOFT,
    )
    fused_alike(g.model(output, present), [g.feed(B=2, S=7, P=4), g.feed(B=3, S=2, P=9)])


@pytest.mark.parametrize("mask", [None, "lengths", "keys", "square"])
@pytest.mark.parametrize("keys", ["S", "T", "past", "split"])
@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head(mask, keys, causal):
    g, tokens = Graph(), "S" if keys in ("S", "past") else "T"
    shape = ["B", 4, tokens, SIZE] if keys == "split" else ["B", tokens, WIDTH]
    inputs = [g.input("q", ["B", "S", WIDTH]), g.input("k", shape), g.input("v", shape)]
    inputs += [g.rng.standard_normal(3 * WIDTH)]
    inputs += [microsoft_mask(g, mask, "P+S" if keys == "past" else tokens), ""]
    if keys == "past":
        inputs += [g.input(f"past_{x}", ["B", 4, "P", SIZE]) for x in "kv"]
    outputs = g.MultiHeadAttention(
        *inputs, outputs=3 if keys == "past" else 1, num_heads=4, unidirectional=causal, **MICROSOFT
    )
    model = g.model(*(outputs if keys == "past" else [outputs]))
    if causal and tokens == "T":
        left_alone(model, "another length")
        return
    fused_alike(model, [g.feed(B=2, S=7, T=9, P=4), g.feed(B=3, S=2, T=5, P=9)])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"local_window_size": 3, "softcap": 2.0, "scale": 0.4},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
        {"smooth_softmax": 1},
    ],
)
def test_group_query(packed, options):
    g = Graph()
    widths = {"qkv": 8} if packed else {"q": 4, "k": 2, "v": 2}
    inputs = [g.input(x, ["B", "S", heads * SIZE]) for x, heads in widths.items()] + [
        ""
    ] * 2 * packed
    inputs += [g.input(f"past_{x}", ["B", 2, "P", SIZE]) for x in "kv"]
    inputs += [g.input("last", ["B"], INT32), g.input("total", [], INT32)]
    if "do_rotary" in options:
        inputs += [g.rng.standard_normal((32, SIZE // 2)) for _ in ("cos", "sin")]
    outputs = g.GroupQueryAttention(
        *inputs, outputs=3, num_heads=4, kv_num_heads=2, **options, **MICROSOFT
    )
    # A prompt, one step for uneven sequences, and a further chunk of a prompt.
    feeds = [
        g.feed(B=len(last), S=new, P=past)
        | {"last": np.array(last, np.int32), "total": np.array(past + new, np.int32)}
        for new, past, last in ((6, 0, [5, 5]), (1, 8, [8, 3]), (4, 5, [8]))
    ]
    (block,) = fused_alike(g.model(*outputs), feeds).blocks
    assert block.mask.startswith("causal")
    assert "packed" not in block.mask


def test_a_feature_that_is_not_converted_is_named():
    g = Graph()
    weights = np.ones((24, 3 * WIDTH)), np.ones(3 * WIDTH)
    output = g.Attention(
        g.input("x", ["B", "S", 24]), *weights, num_heads=4, do_rotary=1, **MICROSOFT
    )
    left_alone(g.model(output), "do_rotary")


@pytest.mark.parametrize("causal", [0, 1])
def test_standard_with_valid_lengths(causal):
    g = Graph(24)
    lengths = g.input("lengths", ["B"], INT64, lambda shape: 11 - 3 * np.arange(shape[0]))
    output = g.Attention(*g.qkv("S", "T"), "", "", "", lengths, is_causal=causal)
    (block,) = fused_alike(g.model(output), [g.feed(B=2, S=3, T=12)]).blocks
    assert block.mask == "causal, " * causal + "lengths"


@pytest.mark.parametrize("options", [{}, {"local_window_size": 3}, {"do_rotary": 1}])
def test_group_query_with_prompts_that_are_padded_on_the_right(options):
    g = Graph()
    inputs = [g.input("qkv", ["B", "S", 8 * SIZE]), "", ""]
    inputs += [g.input(f"past_{x}", ["B", 2, "P", SIZE]) for x in "kv"]
    inputs += [g.input("last", ["B"], INT32), g.input("total", [], INT32)]
    inputs += [g.rng.standard_normal((32, SIZE // 2)) for _ in range(2 * ("do_rotary" in options))]
    outputs = g.GroupQueryAttention(
        *inputs, outputs=3, num_heads=4, kv_num_heads=2, **options, **MICROSOFT
    )
    lengths = {"last": np.array([8, 1, 5], np.int32), "total": np.array(9, np.int32)}
    fused_alike(g.model(*outputs), [g.feed(B=3, S=9, P=0) | lengths])


@pytest.mark.parametrize("entries", [8, "N"])
def test_a_mask_index_with_offsets_has_no_starts(entries):
    g = Graph()
    x = g.input("x", [2, "S", WIDTH])
    mask = g.input("mask", [entries], INT32, lambda _: [3, 4, 0, 5, 10, 0, 5, 10])
    weights, bias = g.rng.standard_normal((WIDTH, 3 * WIDTH)) / 8, g.rng.standard_normal(3 * WIDTH)
    model = g.model(g.Attention(x, weights, bias, mask, num_heads=4, **MICROSOFT))
    fused_alike(model, [g.feed(S=5, N=8)])


def test_a_switch_that_is_neither_off_nor_on():
    g = Graph(23)
    left_alone(g.model(g.Attention(*g.qkv(), is_causal=2)), "is_causal=2")
    g = Graph()
    operands = (g.input(x, ["B", "S", WIDTH]) for x in "qkv")
    out = g.MultiHeadAttention(*operands, num_heads=4, unidirectional=2, **MICROSOFT)
    left_alone(g.model(out), "unidirectional=2")


def test_a_projection_that_its_bias_widens():
    g = Graph(23)
    x = g.input("x", ["B", "S", WIDTH])
    q = g.Add(g.MatMul(x, g.rng.standard_normal((WIDTH, 1)) / 8), g.rng.standard_normal(WIDTH))
    k, v = (g.linear(x, WIDTH, WIDTH) for _ in "kv")
    fused_alike(g.model(g.Attention(q, k, v, q_num_heads=4, kv_num_heads=4)), g.feeds())
