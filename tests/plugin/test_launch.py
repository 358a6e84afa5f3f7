"""What the plugin hands to the kernels, seen through a stand-in for the dispatcher."""

import itertools
import math

import numpy as np
import pytest

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.ops.operators import PACK_MASK, common_attributes
from trt_fmha_plugin.runtime import support
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

from .nodes import (
    BATCH,
    HEADS,
    KEYS,
    QUERIES,
    UNUSUAL,
    dynamic_layer,
    inputs_of,
    layout_of,
    parts_of,
    shape_of,
    shapes_of,
    spec_of,
)

OUT, LSE = 1 << 40, 1 << 41


def addresses_of(spec):
    return {name: (index + 1) << 32 for index, name in enumerate(spec.inputs)}


def enqueue(spec, inputs=None, context=None, stream=0, out=OUT, **addresses):
    inputs = inputs or inputs_of(spec)
    context = context or dynamic_layer(spec, inputs).create_context()
    pointers = list((addresses_of(spec) | addresses).values())
    context.enqueue(shapes_of(inputs), pointers, [out, LSE][: 1 + spec.output_lse], stream)


def spellings(letters):
    """Every order of the letters before d, with every placing of brackets."""
    for order in itertools.permutations(letters):
        for cuts in itertools.product(("", " "), repeat=len(order)):
            groups = ("".join(map("".join, zip(order, cuts, strict=True))) + "d").split()
            if not any({"b", "s"} <= set(group) for group in groups):
                yield str(Layout(tuple(groups)))


def indices_by_numpy(spec, name, batch, tokens):
    """For each part of a tensor, the flat index of its elements as [b, h, s, d]."""
    layout, parts = layout_of(spec, name), parts_of(spec, name)
    shape = shape_of(spec, name, batch, tokens, tokens)
    whole = np.arange(math.prod(shape)).reshape(shape)
    letters = layout.letters
    if layout.concatenates:
        pieces = np.split(whole, np.cumsum([math.prod(part) for part in parts])[:-1], axis=-1)
    else:
        sizes = {"b": batch, "s": tokens, "p": len(parts), "h": parts[0][0], "d": parts[0][1]}
        whole = whole.reshape([sizes[letter] for letter in letters])
        pieces = np.moveaxis(whole, letters.index("p"), 0) if "p" in letters else [whole]
    letters = letters.replace("p", "")
    for piece, (heads, size) in zip(pieces, parts, strict=True):
        sizes = {"b": batch, "s": tokens, "h": heads, "d": size}
        order = [letters.index(letter) for letter in "bhsd" if letter in letters]
        piece = piece.reshape([sizes[letter] for letter in letters]).transpose(order)
        yield piece.reshape(batch, heads, tokens, size)


def check_strides(launches, spec, batch=3, queries=5, keys=7):
    enqueue(spec, inputs_of(spec, batch=batch, queries=queries, keys=keys))
    (launch,) = launches()
    keys = queries if "qkv" in spec.inputs else keys
    assert [launch["shape"][size] for size in ("batch", "qLen", "kvLen")] == [batch, queries, keys]
    for name, base in (addresses_of(spec) | {"out": OUT}).items():
        wanted = indices_by_numpy(spec, name, batch, keys if name[0] in "kv" else queries)
        for part, indices in zip([name] if name == "out" else name, wanted, strict=True):
            reached = np.tensordot([*launch["shape"][part], 1], np.indices(indices.shape), 1)
            start = (launch["buffers"][part] - base) // 2
            assert np.array_equal(start + reached, indices), (spec, part)


def test_strides_of_every_plain_layout(launches):
    layouts = list(spellings("bsh"))
    for q, k, v, out in zip(*(layouts[n:] + layouts[:n] for n in (0, 5, 11, 17)), strict=True):
        check_strides(launches, spec_of(q_layout=q, k_layout=k, v_layout=v, out_layout=out))


def test_strides_of_every_packed_layout(launches):
    for layout in spellings("bshp"):
        equal = {} if layout.endswith("(phd)") else {"num_kv_heads": HEADS, "v_head_size": 64}
        check_strides(launches, spec_of(qkv=("qkv",), q_layout=layout, **equal))
        check_strides(launches, spec_of(qkv=("kv", "q"), k_layout=layout, **equal))


def test_strides_with_missing_axes(launches):
    spec = spec_of(
        num_kv_heads=1, q_layout="hsd", k_layout="sd", v_layout="bsd", out_layout="s(hd)"
    )
    check_strides(launches, spec, batch=1)


def test_both_languages_accept_the_same_layouts():
    for length in range(6):
        for text in map("".join, itertools.product("bshd()", repeat=length)):
            try:
                valid = bool(Layout.parse(text))
            except InputError:
                valid = False
            spec = spec_of(num_kv_heads=1, k_layout=text)
            assert (support.refusal(spec, "float16") is None) == valid, text


def test_attributes_reach_the_kernel(launches):
    enqueue(UNUSUAL, inputs_of(UNUSUAL, "int8"), stream=77)
    (launch,) = launches()
    assert launch["stream"] == 77
    assert (
        launch["shape"].items()
        >= {
            "heads": 4,
            "kvHeads": 2,
            "headSize": 48,
            "vHeadSize": 32,
            "bottomRight": 0,
            "windowLeft": 17,
            "windowRight": 0,
            "chunkSize": 96,
            "scale": 0.375,
            "softcap": 30.5,
            "probScale": 0.0078125,
            "outScale": 1.25,
        }.items()
    )
    assert {name: value for name, value in launch["problem"].items() if value} == {
        "type": 3,
        "kvType": 3,
        "sinks": 1,
        "lse": 1,
    }
    wanted = addresses_of(UNUSUAL) | {"out": OUT, "lse": LSE}
    assert {name: value for name, value in launch["buffers"].items() if value} == wanted


def test_huge_windows_are_clamped(launches):
    enqueue(spec_of(window_left=2**31 - 1, window_right=2**30, chunk_size=2**31 - 1))
    shape = launches()[0]["shape"]
    assert shape["windowLeft"] == shape["windowRight"] == shape["chunkSize"] == 2**29


@pytest.mark.parametrize(
    ("name", "flag", "buffer"),
    [
        ("kv_lengths", "kvLengths", "kvLengths"),
        ("key_mask", "keyMask", "keyMask"),
        ("bias", "bias", "bias"),
        ("alibi_slopes", "alibi", "alibiSlopes"),
        ("q_offsets", "offsets", "qOffsets"),
    ],
)
def test_optional_inputs_reach_the_kernel(launches, name, flag, buffer):
    spec = spec_of(name)
    enqueue(spec)
    (launch,) = launches()
    assert {key for key, value in launch["problem"].items() if value} == {"type", "kvType", flag}
    assert launch["buffers"][buffer] == addresses_of(spec)[name]


@pytest.mark.parametrize("names", [("q_offsets",), ("kv_offsets", "q_offsets")])
def test_offsets_give_the_batch(launches, names):
    spec = spec_of(*names)
    enqueue(spec)
    (launch,) = launches()
    assert [launch["shape"][size] for size in ("batch", "qLen", "kvLen")] == [BATCH, QUERIES, KEYS]
    assert launch["buffers"]["kvOffsets"] == addresses_of(spec)[names[0]]


@pytest.mark.parametrize("kept", list(itertools.product((False, True), repeat=4)))
def test_broadcast_axes_have_no_stride(launches, kept):
    def narrowed(*shape):
        return tuple(size if keep else 1 for size, keep in zip(shape, kept, strict=False))

    def strides(shape):
        return list(
            np.broadcast_to(np.empty(shape, np.int8), shape).strides * np.not_equal(shape, 1)
        )

    spec = spec_of("key_mask", "mask_bits", "mask_tiles", "bias")
    inputs = inputs_of(spec) | {
        "key_mask": TensorDesc("int32", (*narrowed(BATCH), KEYS)),
        "mask_bits": TensorDesc("int32", (*narrowed(BATCH, HEADS, QUERIES), 5)),
        "mask_tiles": TensorDesc("int32", (*narrowed(BATCH, HEADS, 2), 3)),
        "bias": TensorDesc("float16", narrowed(BATCH, HEADS, QUERIES, KEYS)),
    }
    enqueue(spec, inputs)
    (launch,) = launches()
    shape = launch["shape"]
    assert shape["keyMaskBatchStride"] == strides(inputs["key_mask"].shape)[0]
    assert shape["maskBits"] == strides(inputs["mask_bits"].shape)[:3]
    assert shape["maskTiles"] == strides(inputs["mask_tiles"].shape)[:3]
    assert [*shape["bias"], shape["biasKeyStride"]] == strides(inputs["bias"].shape)
    assert shape["biasType"] == launch["problem"]["type"]
    addresses, buffers = addresses_of(spec), launch["buffers"]
    assert (buffers["maskBits"], buffers["maskTiles"]) == (
        addresses["mask_bits"],
        addresses["mask_tiles"],
    )


@pytest.mark.parametrize(
    ("lengths", "strides", "limits"),
    [((9, 500), [18000, 4500, 500], [9, 500]), ((1, 1), [4, 1, 0], [2**29, 2**29])],
)
def test_bias_beside_offsets_has_its_own_lengths(launches, lengths, strides, limits):
    spec = spec_of("q_offsets", "bias")
    enqueue(spec, inputs_of(spec) | {"bias": TensorDesc("float32", (BATCH, HEADS, *lengths))})
    shape = launches()[0]["shape"]
    assert shape["bias"] == strides
    assert [shape["biasQueries"], shape["biasKeys"]] == limits


def test_contexts_keep_their_own_shapes(launches):
    spec = spec_of()
    layer = dynamic_layer(spec)
    first, second = layer.create_context(), layer.create_context()
    del layer
    for context, keys in ((first, 512), (second, 16), (first, 512), (first, 9), (second, 16)):
        enqueue(spec, inputs_of(spec, keys=keys), context)
    assert [launch["shape"]["kvLen"] for launch in launches()] == [512, 16, 512, 9, 16]


@pytest.mark.parametrize("extent", [{"batch": 0}, {"queries": 0}])
def test_an_empty_output_launches_nothing(launches, extent):
    spec = spec_of(output_lse=True)
    enqueue(spec, inputs_of(spec, **extent), q=0, k=0, v=0, out=0)
    assert launches() == []


def test_no_keys_still_writes_the_output(launches):
    spec = spec_of(qkv=("q", "kv"), k_layout="bs(phd)")
    enqueue(spec, inputs_of(spec, keys=0), kv=0)
    (launch,) = launches()
    assert launch["shape"]["kvLen"] == launch["buffers"]["k"] == launch["buffers"]["v"] == 0


@pytest.mark.parametrize(
    ("address", "reason"),
    [
        ({"q": 8}, "'q' is at 0x8: align it to 16 bytes"),
        ({"v": 4098}, "'v' .* align it"),
        ({"out": 24}, "'output' .* align it"),
        ({"bias": 2}, "input 3 is not aligned"),
        ({"bias": 0}, "input 3 has a null address"),
        ({"out": 0}, "output 0 has a null address"),
    ],
)
def test_wrong_addresses(launches, address, reason):
    spec = spec_of("bias")
    context = dynamic_layer(spec).create_context()
    with pytest.raises(InputError, match=reason):
        enqueue(spec, context=context, **address)
    assert launches() == []
    enqueue(spec, context=context)
    assert len(launches()) == 1


def test_pack_mask(launches):
    layer = Layer(PACK_MASK, common_attributes(), [TensorDesc("int32", (-1,) * 4)])
    layer.create_context().enqueue([(2, 3, 65, 33)], [16], [32, 48], 5)
    assert launches() == [
        {"mask": 16, "bits": 32, "tiles": 48, "matrices": 6, "rows": 65, "keys": 33, "stream": 5}
    ]
