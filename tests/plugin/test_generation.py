"""Paged caches, MLA and the decode family in the built library, without a GPU."""

import dataclasses
import itertools

import pytest

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.forms import FORMS
from trt_fmha_plugin.ops.operators import KV_APPEND, KvAppendSpec
from trt_fmha_plugin.runtime import support
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

from .nodes import dynamic_layer, spec_of, static_layer

GQA = {"num_heads": 32, "num_kv_heads": 8, "head_size": 128, "v_head_size": 128}
MLA = {"num_heads": 128, "num_kv_heads": 1, "head_size": 576, "v_head_size": 512}
BUILT_SMS = {variant.sm for variant in support.variants() if variant.family == "decode"}
needs_decode = pytest.mark.skipif({80, 90} != BUILT_SMS, reason="the build leaves out kernels")


def paged(sizes=GQA, batch=2, queries=1, keys=4096, page=16, **changes):
    """A node over a paged cache, and its inputs."""
    parts = ("q", "k") if sizes["head_size"] > 256 else ("q", "k", "v")
    spec = spec_of("kv_lengths", "page_table", qkv=parts, **sizes)
    pool = (7, page, spec.num_kv_heads)
    shapes = {
        "q": (batch, queries, spec.num_heads, spec.head_size),
        "k": (*pool, spec.head_size),
        "v": (*pool, spec.v_head_size),
        "kv_lengths": (batch,),
        "page_table": (batch, keys // page),
    }
    return spec, {name: (shapes | changes)[name] for name in spec.inputs}


def layer_of(spec, shapes):
    dtypes = {name: "float16" if name in "qkv" else "int32" for name in shapes}
    return static_layer(spec, {name: TensorDesc(dtypes[name], shapes[name]) for name in shapes})


def best(spec, shapes, sm=90):
    return support.plans(spec, "float16", shapes, sm)[0]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"page": 12}, "a page has 12 tokens: give it a multiple of 8"),
        ({"page_table": (3, 4)}, r"'page_table' has the shape \[3, 4\]: it must be \[2, "),
        ({"page_table": (2, 2**26)}, "a row of 'page_table' names"),
        ({"v": (6, 16, 8, 128)}, "K has 7 pages and V has 6"),
        ({"kv_lengths": (7,)}, r"'kv_lengths' has the shape \[7\]"),
    ],
)
def test_paged_shapes_are_checked(changes, reason):
    with pytest.raises(InputError, match=reason):
        layer_of(*paged(**changes))


def test_table_without_pages_is_refused():
    spec, shapes = paged(k=(0, 16, 8, 128), v=(0, 16, 8, 128))
    with pytest.raises(InputError, match="the cache has no pages"):
        layer_of(spec, shapes).create_context().set_shapes(list(shapes.values()))


@pytest.mark.parametrize(
    ("spec", "dtype", "reason"),
    [
        (spec_of(**MLA), "float16", "multiples of 8 up to 512"),
        (spec_of(qkv="qk", head_size=584), "float16", "multiples of 8 up to 576"),
        (spec_of(qkv="qk", head_size=64, v_head_size=72), "float16", "up to 64"),
        (spec_of("page_table"), "int8", "not for int8"),
        (spec_of("page_table", k_layout="shd"), "float16", "lacks the b axis that counts pages"),
        (spec_of("page_table", qkv=["qkv"]), "float16", "does not combine with qkv"),
        (spec_of("q_offsets", "tree_mask"), "float16", "do not combine with tree_mask"),
        (spec_of("q_offsets", "page_table", "bias"), "float16", "do not combine with bias"),
        (spec_of("q_offsets", "page_table", "key_mask"), "float16", "do not combine with key_mask"),
    ],
)
def test_refusals(spec, dtype, reason):
    assert reason in support.refusal(spec, dtype)


def test_workspace_does_not_grow_with_the_cache():
    sizes = [layer_of(*paged(keys=keys)).workspace_bytes for keys in (512, 1024, 1 << 24)]
    assert 0 == sizes[0] < sizes[1] == sizes[2] < 10 << 20
    assert dynamic_layer(spec_of()).workspace_bytes > 0


def test_on_turing_the_heads_of_a_key_head_share_a_block():
    spec, shapes = paged(batch=5)
    assert best(spec, shapes, 75).blocks == 5 * GQA["num_kv_heads"]
    assert (
        best(dataclasses.replace(spec, window_left=99), shapes, 75).blocks == 5 * GQA["num_heads"]
    )


@needs_decode
@pytest.mark.parametrize("sm", [80, 86, 89, 90, 100, 120])
def test_few_queries_get_the_decode_family(sm):
    for sizes, batch, queries in itertools.product((GQA, MLA), (1, 70000), (1, 4)):
        plan = best(*paged(sizes, batch, queries), sm)
        assert plan.variant.family == "decode"
        assert sm == 90 or (plan.ranks, plan.paired) == (1, False)


@needs_decode
@pytest.mark.parametrize("kv_heads", [32, 8, 1])
def test_exported_past_gets_the_decode_family(kv_heads):
    """A Concat of past and new keys, with the padding as a key mask."""
    spec = spec_of("key_mask", **GQA | {"num_kv_heads": kv_heads}, causal=True)

    def family(queries):
        keys = (2, 1500, kv_heads, 128)
        shapes = {"q": (2, queries, 32, 128), "k": keys, "v": keys, "key_mask": (2, 1500)}
        return best(spec, shapes).variant.family

    assert family(1) == "decode" != family(1500)


@needs_decode
def test_one_long_sequence_is_split_and_many_rows_go_wide():
    assert best(*paged(batch=1, keys=65536)).blocks >= 64
    assert best(*paged(batch=64)).variant.rows == 8
    assert best(*paged(batch=32, keys=32768)).blocks > 132  # so that uneven lengths even out
    assert best(*paged(MLA, batch=64)).variant.rows == 64


@needs_decode
@pytest.mark.parametrize("queries", [33, 64, 100])
def test_keys_are_split_whenever_queries_would_not_fill_the_gpu(queries):
    plan = best(*paged(batch=1, queries=queries, keys=16384))
    assert plan.variant.family == "decode"
    assert plan.teams * plan.ranks > 1
    assert best(*paged(batch=64, queries=queries, keys=16384)).variant.family != "decode"


@needs_decode
@pytest.mark.parametrize("sm", [80, 86, 90, 120])
@pytest.mark.parametrize("name", ["e4m3", "e4m3-cache", "fp16-e4m3-cache", "e2m1-cache"])
def test_a_smaller_cache_is_planned_to_take_less_time(sm, name):
    form = FORMS[name]
    spec, shapes = paged(batch=64)
    quantised, stored = form.convert(spec, shapes)
    plan = support.plans(quantised, shapes=stored, sm=sm, **form.types)[0]
    assert plan.variant.family == "decode"
    assert plan.microseconds < best(spec, shapes, sm).microseconds / 1.5


@needs_decode
def test_split_can_be_forced(monkeypatch):
    monkeypatch.setenv("TRT_FMHA_SPLIT", "3,4")
    monkeypatch.setenv("TRT_FMHA_FAMILY", "decode")
    plan = best(*paged())
    assert (plan.teams, plan.ranks, plan.blocks) == (3, 4, 3 * 4 * 8)
    for text in ("3", "0,1", "3,9", "3,4,", "pair"):
        monkeypatch.setenv("TRT_FMHA_SPLIT", text)
        with pytest.raises(InputError, match="TRT_FMHA_SPLIT is"):
            best(*paged())


APPEND = {
    "k_cache": TensorDesc("float16", (3, 40, 2, 16)),
    "k": TensorDesc("float16", (3, 5, 2, 16)),
    "kv_lengths": TensorDesc("int32", (3,)),
}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"v": APPEND["k"]}, "it must hold kv_lengths and one of"),
        ({"k": TensorDesc("bfloat16", (3, 5, 2, 16))}, "'k' is BF16: cast it to FP16"),
        ({"k": TensorDesc("float16", (4, 5, 2, 16))}, "'kv_lengths' has the shape"),
        ({"k_cache": TensorDesc("float16", (4, 40, 2, 16))}, "or give a page_table"),
        ({"k_cache": TensorDesc("float16", (3, 2, 40, 16))}, "with cache_layout 'bshd'"),
        ({"q_offsets": TensorDesc("int32", (4,))}, "has a b axis, but offsets are given"),
    ],
)
def test_kv_append_refusals(changes, reason):
    inputs = APPEND | changes
    spec = KvAppendSpec(inputs=tuple(inputs), num_kv_heads=2, head_size=16, v_head_size=16)
    with pytest.raises(InputError, match=reason):
        Layer(KV_APPEND, spec.to_attributes(), list(inputs.values()))
