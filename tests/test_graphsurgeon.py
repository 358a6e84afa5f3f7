"""Graphs made with trt_fmha_plugin.graphsurgeon: the plugin takes them, and their expansion
computes what docs/operators.md says of caches, trees and MLA."""

import itertools

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from trt_fmha_plugin import InputError
from trt_fmha_plugin import graphsurgeon as fmha
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.ops.operators import FP8
from trt_fmha_plugin.runtime.backends import open_runner
from trt_fmha_plugin.runtime.model import build_layer

HEADS, KV_HEADS, SIZE, PAGE, WIDTH = 4, 2, 16, 8, 3
LENGTHS = (20, 3, 9)
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float16)


def ints(values):
    return np.array(values, np.int32)


def evaluate(function, arrays, opset=17, **options):
    """The outputs of one node, whose shapes the plugin must agree on."""
    inputs = {n: gs.Variable(n, a.dtype, a.shape) for n, a in arrays.items() if a is not None}
    graph = gs.Graph(inputs=list(inputs.values()), opset=opset)
    outputs = function(graph, **dict.fromkeys(arrays) | inputs, **options)
    graph.outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    model = gs.export_onnx(graph, ir_version=8)
    results = list(open_runner(model, None, "cpu").run({n: arrays[n] for n in inputs}).values())
    node = model.graph.node[-1]
    if set(node.input) <= set(arrays):
        given = [arrays[name] for name in node.input]
        descs = build_layer(node, given).output_descs([array.shape for array in given])
        assert [(d.dtype, d.shape) for d in descs] == [(r.dtype.name, r.shape) for r in results]
    return results


def attend(q, k, v, visible):
    """One sequence as [tokens, heads, size]."""
    k, v = (np.repeat(x.astype(float), HEADS // KV_HEADS, 1) for x in (k, v))
    weights = np.exp(np.einsum("shd,thd->hst", q, k) / SIZE**0.5) * visible
    return np.einsum("hst,thd->shd", weights / weights.sum(-1, keepdims=True), v)


def paged_cache():
    """Pools with NaN in every unused slot, their table, and each sequence's own K and V."""
    table = ints(RANDOM.permutation(11)[: 3 * WIDTH].reshape(3, WIDTH))
    pools = np.full((2, 11, PAGE, KV_HEADS, SIZE), np.nan, np.float16)
    sequences = [normal(2, length, KV_HEADS, SIZE) for length in LENGTHS]
    for row, sequence in zip(table, sequences, strict=True):
        keys = np.arange(sequence.shape[1])
        pools[:, row[keys // PAGE], keys % PAGE] = sequence
        row[keys[-1] // PAGE + 1 :] = 10**9
    return pools, table, sequences


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("form", ["tokens_first", "heads_first", "packed", "latent"])
@pytest.mark.parametrize("ragged", [False, True])
def test_paged_attention(form, ragged, opset):
    pools, table, sequences = paged_cache()
    counts = (5, 0, 1) if ragged else (2, 2, 2)
    q = normal(sum(counts) + ragged, HEADS, SIZE)
    cache, options = {
        "tokens_first": ({"k": pools[0], "v": pools[1]}, {}),
        "heads_first": (
            dict(zip("kv", pools.swapaxes(2, 3), strict=True)),
            {"k_layout": "bhsd", "v_layout": "bhsd"},
        ),
        "packed": ({"k": None, "kv": pools.swapaxes(0, 1)}, {"k_layout": "bpshd"}),
        "latent": ({"k": pools[0]}, {"v_head_size": 8}),
    }[form]
    offsets = ints([0, *itertools.accumulate(counts)])
    queries = {"q": q, "q_offsets": offsets} if ragged else {"q": q.reshape(3, 2, HEADS, SIZE)}
    arrays = queries | cache | {"page_table": table, "kv_lengths": ints(LENGTHS)}
    [out] = evaluate(fmha.attention, arrays, opset, causal=True, **options)
    out = out.reshape(len(q), HEADS, -1)
    for first, count, (k, v) in zip(offsets, counts, sequences, strict=False):
        rows, v = slice(first, first + count), k[..., :8] if form == "latent" else v
        wanted = attend(q[rows], k, v, np.tri(count, len(k), len(k) - count))
        np.testing.assert_allclose(out[rows], wanted, atol=2e-3)
    assert not out[offsets[-1] :].any()


def test_tree_mask():
    queries, lengths = 35, (40, 35)
    tree = (RANDOM.random((2, queries, queries)) < 0.5) | np.eye(queries, dtype=bool)
    bits = np.packbits(np.pad(tree, [(0, 0), (0, 0), (0, 29)]), -1, "little").view(np.int32)
    q, k = normal(2, queries, HEADS, SIZE), normal(2, 44, KV_HEADS, SIZE)
    arrays = {"q": q, "k": k, "v": -k, "kv_lengths": ints(lengths), "tree_mask": bits}
    [out] = evaluate(fmha.attention, arrays)
    for n, length in enumerate(lengths):
        visible = np.pad(tree[n], [(0, 0), (length - queries, 0)], constant_values=True)
        wanted = attend(q[n], k[n, :length], -k[n, :length], visible)
        np.testing.assert_allclose(out[n], wanted, atol=2e-3)


def test_mask_is_packed():
    q, k, mask = normal(1, 5, HEADS, SIZE), normal(1, 5, KV_HEADS, SIZE), ints(np.tri(5))
    arrays = {"q": q, "k": k, "v": k, "mask": mask[None, None]}
    out, lse = evaluate(fmha.attention, arrays, output_lse=True)
    np.testing.assert_allclose(out[0], attend(q[0], k[0], k[0], mask), atol=2e-3)
    assert lse.shape == (1, HEADS, 5)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("cache_layout", ["bshd", "bpshd", "bs(phd)"])
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("ragged", [False, True])
def test_kv_append(cache_layout, paged, ragged, opset):
    """Some tokens fall before the start, past the end, on a bad page or outside every sequence."""
    counts, lengths = (6, 0, 11) if ragged else (6, 6, 6), (26, 3, 9)
    table = ints([[4, 0, 2], [1, 9, 9], [3, -1, 9]])
    before = normal(2, *((5, PAGE) if paged else (3, WIDTH * PAGE)), KV_HEADS, SIZE)
    fresh = normal(2, sum(counts) + 2 * ragged, KV_HEADS, SIZE)
    offsets = ints(list(itertools.accumulate(counts, initial=int(ragged))))
    wanted = before.copy()
    for row, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        for token, key in enumerate(range(length - count, length), offsets[row]):
            if (
                0 <= key < WIDTH * PAGE
                and (outer := table[row, key // PAGE] if paged else row) >= 0
            ):
                wanted[:, outer, key % before.shape[2]] = fresh[:, token]

    def laid_out(caches):
        if cache_layout == "bshd":
            return {"k_cache": caches[0], "v_cache": caches[1]}
        if cache_layout == "bpshd":
            return {"kv_cache": caches.swapaxes(0, 1)}
        return {"kv_cache": caches.transpose(1, 2, 0, 3, 4).reshape(*caches.shape[1:3], -1)}

    k, v = fresh if ragged else fresh.reshape(2, 3, 6, KV_HEADS, SIZE)
    arrays = {"k_cache": None, "v_cache": None, **laid_out(before), "k": k, "v": v}
    arrays |= {"kv_lengths": ints(lengths), "page_table": table if paged else None}
    arrays |= {"q_offsets": offsets if ragged else None}
    results = evaluate(fmha.kv_append, arrays, opset, cache_layout=cache_layout)
    for result, cache in zip(results, laid_out(wanted).values(), strict=True):
        np.testing.assert_array_equal(result, cache)


def test_nodes_have_distinct_names_and_one_domain():
    x = gs.Variable("x", np.float16, ("batch", "tokens", 2, 8))
    graph = gs.Graph(inputs=[x], opset=17)
    y = fmha.attention(graph, x, x, x)
    y.shape = x.shape
    graph.outputs = [fmha.attention(graph, y, x, x)]
    graph.outputs[0].shape = x.shape
    model = gs.export_onnx(graph)
    onnx.checker.check_model(model)
    assert [entry.domain for entry in model.opset_import] == ["", "trt.plugins"]
    assert protos.attributes(model.graph.node[0])["scale"] == pytest.approx(8**-0.5)


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "message"),
    [
        (np.float32, (1, 2, 2, 8), {}, "cast it to FP16"),
        (np.float16, None, {}, "num_heads cannot be read"),
        (np.float16, (1, 2, "heads", 8), {}, "num_heads cannot be read"),
        (np.float16, (1, 2, 2, 8), {"casual": True}, "no input or attribute 'casual'"),
        (np.float16, (1, 2, 2, 8), {"v": None}, "v_head_size if V is the start of K"),
    ],
)
def test_refusal_leaves_the_graph_alone(dtype, shape, options, message):
    x = gs.Variable("x", dtype, shape)
    graph = gs.Graph(inputs=[x])
    with pytest.raises(InputError, match=message):
        fmha.attention(graph, **{"q": x, "k": x, "v": x, **options})
    assert not graph.nodes


@pytest.mark.parametrize("covered", [1, 6, 8])
def test_a_mask_must_cover_the_keys_even_within_one_word(covered):
    q, k = normal(1, 5, HEADS, SIZE), normal(1, 7, HEADS, SIZE)
    arrays = {"q": q, "k": k, "v": k, "mask": np.ones((1, 1, 5, covered), np.int32)}
    with pytest.raises(InputError, match=f"covers {covered} keys, and K has 7"):
        evaluate(fmha.attention, arrays)


def test_fp8_cache_with_a_scale_of_each_kind():
    fresh, q = normal(2, 1, 5, KV_HEADS, SIZE), normal(1, 2, HEADS, SIZE)
    empty = np.zeros((1, 5, KV_HEADS, SIZE), FP8)
    shared = {"kv_lengths": ints([5]), "v_scale": np.array([4], np.float32)}
    arrays = {"k_cache": empty, "v_cache": empty, "k": fresh[0], "v": fresh[1], **shared}
    k, v = evaluate(fmha.kv_append, arrays, 19, k_scale=0.5)
    assert np.array_equal(k, (fresh[0] * 2).astype(FP8))
    [out] = evaluate(fmha.attention, {"q": q, "k": k, "v": v, **shared}, 19, k_scale=0.5)
    wanted = attend(q[0], k[0].astype(float) / 2, v[0].astype(float) * 4, 1)
    np.testing.assert_allclose(out[0], wanted, atol=2e-3)


def test_quantize_and_an_fp4_output():
    arrays = dict(zip("qkv", normal(3, 1, 5, HEADS, 32), strict=True))
    options = {"quantize": True, "out_type": "e2m1", "output_lse": True}
    outputs = evaluate(fmha.attention, arrays, 19, **options)
    assert [(x.dtype.name, x.shape[-1]) for x in outputs] == [
        ("int8", 16),
        ("float32", 5),
        (FP8, 2),
    ]
