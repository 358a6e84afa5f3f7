"""What the plugin accepts and derives while an engine is built, through the host with no GPU."""

import ctypes
import itertools

import pytest

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.operators import (
    ATTENTION,
    ATTENTION_INPUTS,
    BLOCK_SCALES,
    FP8,
    HOLDERS,
    PACK_MASK,
    SCALES,
    common_attributes,
)
from trt_fmha_plugin.runtime import _abi, support
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

from .nodes import (
    BATCH,
    HEADS,
    KEYS,
    OPTIONAL_INPUTS,
    QUERIES,
    dynamic_layer,
    inputs_of,
    shape_of,
    shapes_of,
    spec_of,
    static_layer,
)


@pytest.mark.parametrize("build", [static_layer, dynamic_layer])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
@pytest.mark.parametrize("q_layout", ["bshd", "(bh)sd", "s(bhd)", "b(hs)d"])
@pytest.mark.parametrize("out_layout", ["bhsd", "bs(hd)", "s(bh)d"])
def test_outputs(build, dtype, q_layout, out_layout):
    spec = spec_of(q_layout=q_layout, out_layout=out_layout, output_lse=True)
    inputs = inputs_of(spec, dtype)
    assert build(spec, inputs).output_descs(shapes_of(inputs)) == [
        TensorDesc(dtype, shape_of(spec, "out")),
        TensorDesc("float32", (BATCH, HEADS, QUERIES)),
    ]


def test_outputs_with_offsets():
    spec = spec_of("q_offsets", output_lse=True)
    outputs = dynamic_layer(spec).output_descs(shapes_of(inputs_of(spec)))
    assert [output.shape for output in outputs] == [(QUERIES, HEADS, 32), (1, HEADS, QUERIES)]


@pytest.mark.parametrize(
    ("mask", "bits", "tiles"),
    [
        ((2, 3, 65, 33), (2, 3, 65, 2), (2, 3, 2, 1)),
        ((1, 1, 1, 128), (1, 1, 1, 4), (1, 1, 1, 2)),
        ((1, 1, 0, 0), (1, 1, 0, 0), (1, 1, 0, 0)),
    ],
)
def test_pack_mask_outputs(mask, bits, tiles):
    for declared in (mask, (-1,) * 4):
        layer = Layer(PACK_MASK, common_attributes(), [TensorDesc("int32", declared)])
        assert layer.output_descs([mask]) == [TensorDesc("int32", bits), TensorDesc("int32", tiles)]
        layer.create_context().set_shapes([mask])


@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (TensorDesc("bool", (1, 1, 4, 4)), "is BOOL: cast it to INT32"),
        (TensorDesc("int32", (4, 4)), r"shape \[4, 4\]"),
    ],
)
def test_pack_mask_refusals(mask, reason):
    with pytest.raises(InputError, match=reason):
        Layer(PACK_MASK, common_attributes(), [mask])


def test_every_combination_of_optional_inputs():
    elsewhere = {*HOLDERS, "page_table", *SCALES, *BLOCK_SCALES}
    assert {*elsewhere, *OPTIONAL_INPUTS} == set(ATTENTION_INPUTS)
    for count in range(len(OPTIONAL_INPUTS) + 1):
        for names in itertools.combinations(OPTIONAL_INPUTS, count):
            padded = {"kv_lengths", "mask_bits", "tree_mask"}.intersection(names)
            valid = ("mask_bits" in names) == ("mask_tiles" in names) and (
                not padded if "q_offsets" in names else "kv_offsets" not in names
            )
            spec = spec_of(*names)
            assert (support.refusal(spec, "float16") is None) == valid, names
            if valid:
                static_layer(spec).create_context().set_shapes(shapes_of(inputs_of(spec)))
            else:
                with pytest.raises(InputError, match="attribute 'inputs'"):
                    static_layer(spec)


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"schema": 4}, "schema 4.*upgrade"),
        ({"casual": 1}, "'casual' is unknown"),
        ({"plugin_version": "2"}, "no plugin FmhaAttention version 2"),
        ({"plugin_namespace": "other"}, "namespace 'other'"),
        ({"num_heads": 0}, "'num_heads' is 0"),
        ({"num_heads": 4.0}, "'num_heads' .* give an integer"),
        ({"num_heads": 2**40 + 4}, "fits in 32 bits"),
        ({"num_kv_heads": 3}, "divisor of num_heads"),
        ({"scale": "1"}, "'scale' .* give a float"),
        ({"scale": float("nan")}, "finite"),
        ({"scale": 1e39}, "finite"),
        ({"causal": 2}, "0 or 1"),
        ({"output_lse": -1}, "0 or 1"),
        ({"alignment": "left"}, "bottom_right or top_left"),
        ({"alignment": 1}, "give a string"),
        ({"alignment": "top_left\0x"}, "not one string"),
        ({"window_left": -2}, "'window_left' is -2"),
        ({"window_right": -2}, "'window_right' is -2"),
        ({"chunk_size": -1}, "'chunk_size' is -1"),
        ({"softcap": -1.0}, "'softcap' is -1"),
        ({"out_scale": 0.0}, "'out_scale' is 0"),
        ({"out_scale": 2.0}, "for INT8, FP8"),
        ({"prob_scale": 0.5}, "for INT8 only"),
        ({"inputs": ""}, "'' is none of q, k, v"),
        ({"inputs": "q,k,v,"}, "'' is none of"),
        ({"inputs": "q,k,k"}, "only once"),
        ({"inputs": "q,k,kv"}, "exactly one of"),
        ({"inputs": "qkv,k,v"}, "exactly one of"),
        ({"inputs": "q,k,v,sinks"}, "has 3 inputs .* call for 4"),
        ({"q_layout": "bsphd"}, "q_layout 'bsphd' has a p axis"),
        ({"inputs": "q,kv,sinks"}, "k_layout 'bshd' lacks the p axis"),
        ({"inputs": "q,kv,sinks", "k_layout": "bphsd"}, "parts of equal head count and size"),
        ({"inputs": "q,k,v,q_offsets"}, "has a b axis, but offsets"),
        ({"out_layout": "bsd"}, "lacks an h axis"),
        ({"out_layout": "shd"}, "lacks a b axis, but the batch is 3"),
    ],
)
def test_wrong_attributes(attributes, reason):
    with pytest.raises(InputError, match=reason):
        static_layer(spec_of(), **attributes)


def test_an_integer_scale_is_a_number():
    assert static_layer(spec_of(), scale=2).serialized_fields()["scale"] == 2.0


def test_unused_layouts_are_ignored():
    spec = spec_of(qkv=("qkv",), q_layout="bs(phd)", k_layout="", v_layout="?")
    assert static_layer(spec).output_count == 1


@pytest.mark.parametrize(
    ("dtype", "changed", "reason"),
    [
        ("float32", {}, "'q' is FP32: cast it to FP16, BF16, INT8 or FP8"),
        ("float16", {"v": "bfloat16"}, "'v' is BF16: cast it to FP16"),
        ("float16", {"kv_lengths": "int64"}, "'kv_lengths' is INT64: cast it to INT32"),
        ("float16", {"key_mask": "bool"}, "'key_mask' is BOOL: cast it to INT32"),
        ("float16", {"sinks": "float16"}, "'sinks' is FP16: cast it to FP32"),
        ("float16", {"bias": "bfloat16"}, "'bias' is BF16"),
        ("int8", {"bias": "float16"}, "'bias' is FP16"),
        ("int8", {"bias": "int8"}, "'bias' is INT8"),
    ],
)
def test_wrong_types(dtype, changed, reason):
    spec = spec_of("kv_lengths", "key_mask", "sinks", "bias")
    inputs = inputs_of(spec, dtype)
    inputs |= {name: TensorDesc(other, inputs[name].shape) for name, other in changed.items()}
    with pytest.raises(InputError, match=reason):
        static_layer(spec, inputs)


def test_a_bias_before_q_is_judged_without_later_entries():
    spec = spec_of(qkv=("bias", "q", "k", "v"))
    bias = {"bias": TensorDesc("bfloat16", (1, 1, 1, KEYS))}
    assert static_layer(spec, inputs_of(spec, "bfloat16") | bias).output_count == 1
    with pytest.raises(InputError, match="'q' is FP16: cast it to BF16, as 'bias' is BF16"):
        static_layer(spec, inputs_of(spec, "float16") | bias)


@pytest.mark.parametrize(
    ("dtype", "size"), [("float16", 12), ("float16", 520), ("int8", 272), ("int8", 24)]
)
def test_the_query_and_the_build_refuse_alike(dtype, size):
    spec = spec_of(head_size=size)
    reason = support.refusal(spec, dtype)
    assert str(size) in reason
    with pytest.raises(InputError) as refused:
        static_layer(spec, inputs_of(spec, dtype))
    assert reason in str(refused.value)


HALVES = {("float16",) * 2, ("bfloat16",) * 2}
CACHES = {("float16", FP8), ("bfloat16", FP8)}


@pytest.mark.parametrize(
    ("declared", "attributes", "accepted"),
    [
        (("float32",) * 2, {}, HALVES),
        (("float16",) * 2, {}, HALVES),
        (("int8",) * 2, {}, {("int8",) * 2}),
        ((FP8,) * 2, {}, {(FP8,) * 2}),
        (("float16",) * 2, {"prob_scale": 0.01}, set()),
        # A weakly typed network declares the outputs of Q nodes as FP32.
        (("float32",) * 2, {"prob_scale": 0.01}, {("int8",) * 2}),
        (("float32",) * 2, {"k_scale": 0.5}, {(FP8,) * 2, *CACHES}),
        (("float16", "float32"), {"k_scale": 0.5}, CACHES),
    ],
)
def test_a_weakly_typed_builder_gets_8_bits_only_where_they_are_meant(
    probe_library, declared, attributes, accepted
):
    """Each pair of types is that of Q and the output, and that of K and V."""
    may_convert = ctypes.CDLL(str(probe_library)).mayConvert
    may_convert.restype = ctypes.c_bool
    fields = ctypes.byref(_abi.to_fields(spec_of(**attributes).to_attributes()))

    def types(q, kv):
        return (ctypes.c_int32 * 4)(*map(_abi.data_type, (q, kv, kv, q)))

    offers = itertools.product(("float32", "float16", "bfloat16", "int8", FP8), repeat=2)
    assert {x for x in offers if may_convert(fields, types(*declared), types(*x))} == accepted


@pytest.mark.parametrize(
    ("announced", "actual", "successes"),
    [
        ((1, -1, 4, 64), (1, 9, 4, 64), 2),
        ((1, -1, 4, 64), (1, -1, 4, 64), 1),
        ((1, -1, 4, 32), (1, 9, 4, 64), 0),
    ],
)
def test_an_axis_that_depends_on_data_may_be_unknown_until_enqueue(
    probe_library, launches, announced, actual, successes
):
    fields = _abi.to_fields(spec_of(num_kv_heads=4, v_head_size=64).to_attributes())
    arguments = map(ctypes.byref, (fields, _abi.dims(announced), _abi.dims(actual)))
    assert ctypes.CDLL(str(probe_library)).announceAndEnqueue(*arguments) == successes
    assert [launch["shape"]["qLen"] for launch in launches()] == [9] * (successes == 2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
@pytest.mark.parametrize("bias_dtype", ["float32", "float16", "bfloat16"])
def test_the_queries_judge_the_type_of_the_bias(dtype, bias_dtype):
    spec = spec_of("bias")
    shapes = {name: tensor.shape for name, tensor in inputs_of(spec).items()}
    reason = support.refusal(spec, dtype, bias_dtype=bias_dtype)
    if bias_dtype in ("float32", dtype):
        assert reason is None
        assert support.plans(spec, dtype, shapes, 90, bias_dtype=bias_dtype)
    else:
        assert "'bias'" in reason
        with pytest.raises(InputError, match="'bias'"):
            support.plans(spec, dtype, shapes, 90, bias_dtype=bias_dtype)


def test_the_workspace_does_not_grow_with_the_square_of_the_length():
    """An unfused fallback asked for 626 GB (NVIDIA/TensorRT-LLM issue 17911)."""
    spec, length = spec_of(head_size=256, v_head_size=256), 2**17
    inputs = [TensorDesc("float16", (1, length, heads, 256)) for heads in (4, 2, 2)]
    assert Layer(ATTENTION, spec.to_attributes(), inputs).workspace_bytes < length**2 / 64


def test_an_unknown_operator():
    with pytest.raises(InputError, match=f"no plugin Attention .* it has {ATTENTION}"):
        Layer("Attention", common_attributes(), [])
