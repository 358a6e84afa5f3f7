"""The forms of docs/quantised.md: what is built, what is refused, and what the kernels are told."""

import dataclasses
import itertools
import math

import pytest

from tests.fake_gpu import driver, take_calls
from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.operators import (
    ATTENTION,
    BLOCK_SCALES,
    FP8,
    KV_APPEND,
    OUT_TYPES,
    SCALES,
    KvAppendSpec,
)
from trt_fmha_plugin.runtime import support
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

from .nodes import (
    BATCH,
    HEADS,
    KEYS,
    OPTIONAL_INPUTS,
    QUERIES,
    dynamic_layer,
    inputs_of,
    shapes_of,
    spec_of,
    static_layer,
)

# The kernels' codes of types.
F16, BF16, INT8, E4M3, E2M1 = range(1, 6)
BLOCKS = {"q_block": 4, "k_block": 64, "v_block": 16}
# The types of Q, K and V, further inputs, and attributes.
FORMS = {
    "fp8": ((FP8, FP8, FP8), (), {}),
    "fp8_cache": (("bfloat16", FP8, FP8), (), {}),
    "fp4_cache": (("float16", "int8", "int8"), BLOCK_SCALES[1:], {"kv_type": "e2m1"}),
    "blocks": (("int8", "int8", FP8), BLOCK_SCALES, {**BLOCKS, "out_type": "bfloat16"}),
    "on_the_fly": (("float16",) * 3, (), BLOCKS),
    "plain": (("float16",) * 3, (), {}),
    "int8": (("int8",) * 3, (), {}),
}


def node(form, *optional, **attributes):
    """With heads of 128 and 64."""
    types, names, own = FORMS[form]
    spec = spec_of(*names, *optional, **{"head_size": 128, "v_head_size": 64, **own, **attributes})
    per_byte = 2 if form == "fp4_cache" else 1
    tensors = {
        "q": TensorDesc(types[0], (BATCH, QUERIES, HEADS, spec.head_size)),
        "k": TensorDesc(types[1], (BATCH, KEYS, 2, spec.head_size // per_byte)),
        "v": TensorDesc(types[2], (BATCH, KEYS, 2, spec.v_head_size // per_byte)),
        "q_block_scales": TensorDesc("float32", (BATCH, HEADS, 18)),
        "k_block_scales": TensorDesc("float32", (BATCH, 2, 3)),
        "v_block_scales": TensorDesc("float32", (BATCH, 2, 4)),
        **{name: TensorDesc("float32", (1,) * rank) for rank, name in enumerate(SCALES)},
        **OPTIONAL_INPUTS,
    }
    if form == "fp4_cache":
        tensors["k_block_scales"] = TensorDesc(FP8, (BATCH, KEYS, 2, spec.head_size // 16))
        tensors["v_block_scales"] = TensorDesc(FP8, (BATCH, KEYS, 2, 4))
    return spec, {name: tensors[name] for name in spec.inputs}


def addresses(count, first=1):
    return [(first + n) << 32 for n in range(count)]


def enqueue(layer, inputs):
    outputs = addresses(layer.output_count, 100)
    context = layer.create_context(own_workspace=False)
    context.enqueue(shapes_of(inputs), addresses(len(inputs)), outputs)
    return dict(zip(inputs, addresses(len(inputs)), strict=True)), outputs


@pytest.mark.parametrize("build", [static_layer, dynamic_layer])
@pytest.mark.parametrize("form", list(FORMS)[:5])
@pytest.mark.parametrize(
    ("out_type", "dtype"), [("", None), ("float16", "float16"), ("e4m3", FP8), ("e2m1", "int8")]
)
def test_outputs(build, form, out_type, dtype):
    chosen = {"out_type": out_type} if out_type else {}
    spec, inputs = node(form, *SCALES, out_layout="bs(hd)", output_lse=True, **chosen)
    fp4 = out_type == "e2m1"
    dtype = dtype or spec.out_type or inputs["q"].dtype
    assert build(spec, inputs).output_descs(shapes_of(inputs)) == [
        TensorDesc(dtype, (BATCH, QUERIES, HEADS * (32 if fp4 else 64))),
        TensorDesc("float32", (BATCH, HEADS, QUERIES)),
        *[TensorDesc(FP8, (BATCH, QUERIES, HEADS * 4))] * fp4,
    ]


@pytest.mark.parametrize("form", ["plain", "fp4_cache", "blocks", "on_the_fly"])
def test_only_the_documented_types_are_accepted(form):
    spec, _ = node(form)
    halves = ("float16", "bfloat16")
    wanted = {
        "plain": {(t, t, t) for t in (*halves, "int8", FP8)} | {(t, FP8, FP8) for t in halves},
        "fp4_cache": {(t, "int8", "int8") for t in halves},
        "blocks": {("int8", "int8", FP8)},
        "on_the_fly": {(t, t, t) for t in halves},
    }
    assert wanted[form] == {
        (q, k, v)
        for q, k, v in itertools.product(("float32", *halves, "int8", "uint8", FP8), repeat=3)
        if support.refusal(spec, q, k_dtype=k, v_dtype=v) is None
    }


@pytest.mark.parametrize(
    ("form", "attributes", "reason"),
    [
        (
            "fp8",
            {"schema": 1, "q_scale": 2.0},
            "'q_scale' is not at its default, .* set schema to 2",
        ),
        ("fp8", {"schema": 2, "k_scale": 0.0}, "'k_scale' is 0: give a positive"),
        ("fp8", {"schema": 2, "v_scale": 1e30, "out_scale": 1e30}, "product with out_scale"),
        ("fp8", {"schema": 2, "q_scale": 1e30, "k_scale": 1e30}, "scale is inf"),
        ("fp8", {"schema": 2, "out_type": "int8"}, "give float16, bfloat16, e4m3 or e2m1"),
        ("fp8", {"schema": 2, "kv_type": "e4m3"}, "give e2m1, or leave it empty"),
        ("fp8", {"schema": 2, "out_type": "e2m1", "v_head_size": 48}, "multiple of 32 for FP4"),
        ("fp8", {"prob_scale": 0.5}, "prob_scale is for INT8 only"),
        ("fp8", {"inputs": "q,k,v,k_block_scales"}, "block scales need kv_type, or q_block"),
        ("plain", {"schema": 2, "k_scale": 2.0}, "attribute 'k_scale' is for FP8"),
        ("plain", {"schema": 2, "out_type": "bfloat16"}, "'out_type' is for FP8"),
        ("int8", {"schema": 2, "v_scale": 2.0}, "fold it into the attributes"),
        ("fp4_cache", {"head_size": 96}, "multiple of 64 for an FP4 cache"),
        ("fp4_cache", {"inputs": "q,kv,k_block_scales"}, "cannot be packed"),
        ("fp4_cache", {"inputs": "q,k,v,k_block_scales"}, "needs k_block_scales and v_block"),
        ("fp4_cache", {"inputs": "q,k,k_block_scales,v_block_scales"}, "and no other"),
        ("fp4_cache", BLOCKS, "no block sizes beside kv_type"),
        ("blocks", {"out_type": ""}, "give the output's type"),
        ("blocks", {"prob_scale": 0.5}, "prob_scale is for INT8 only"),
        ("blocks", {"inputs": "q,k,v,q_block_scales"}, "give all three block scales"),
        ("blocks", {"inputs": ",".join(("qkv", *BLOCK_SCALES))}, "need 'q,k,v'"),
        ("blocks", {"k_block": 32}, r"'k_block_scales' has the shape .* must be \[3, 2, 5\]"),
        ("on_the_fly", {"k_block": 96}, "'k_block' is 96: give a power of two"),
        ("on_the_fly", {"q_block": -(2**31)}, "give a power of two"),
        ("on_the_fly", {"v_block": 0}, "all of q_block, k_block and v_block, or none"),
        ("on_the_fly", {"k_block": 256}, "at most 128 to quantise on the fly"),
    ],
)
def test_wrong_attributes(form, attributes, reason):
    with pytest.raises(InputError, match=reason):
        static_layer(*node(form), **attributes)


@pytest.mark.parametrize(
    ("form", "name", "tensor", "reason"),
    [
        ("fp8", "q_scale", TensorDesc("float16", ()), "'q_scale' is FP16: cast it to FP32$"),
        ("fp8", "v_scale", TensorDesc("float32", (2,)), "give one element"),
        ("fp8", "bias", TensorDesc("float16", (1,) * 4), "cast it to FP32, as 'q' is FP8"),
        ("int8", "out_scale", TensorDesc("float32", ()), "input 'out_scale' is for FP8"),
        ("fp8_cache", "v", TensorDesc("bfloat16", (3, 130, 2, 64)), "FP8, as .* 'k' is FP8"),
        ("fp4_cache", "k", TensorDesc("uint8", (3, 130, 2, 64)), "INT8 for an FP4 cache"),
        ("fp4_cache", "k", TensorDesc("int8", (3, 130, 2, 128)), "axis 3 must be 64"),
        ("fp4_cache", "v_block_scales", TensorDesc("int8", (3, 130, 2, 4)), "cast it to FP8"),
        ("fp4_cache", "v_block_scales", TensorDesc(FP8, (3, 129, 2, 4)), r"\[3, 130, 2, 4\]"),
    ],
)
def test_wrong_inputs(form, name, tensor, reason):
    spec, inputs = node(form)
    inputs[name] = tensor
    with pytest.raises(InputError, match=reason):
        static_layer(dataclasses.replace(spec, inputs=tuple(inputs)), inputs)


@pytest.mark.parametrize("names", ["q,k,v,q_offsets", "q,k,v,page_table", "q,k,v,tree_mask", "q,k"])
def test_what_block_scales_do_not_take(names):
    spec = spec_of(*names.split(","), qkv=(), **BLOCKS)
    assert "are not for block scales" in support.refusal(spec, "float16")


@pytest.mark.parametrize("form", ["fp8", "fp8_cache", "on_the_fly"])
@pytest.mark.parametrize("size", [72, 100, 272])
def test_head_sizes_are_refused_when_the_engine_is_built(form, size):
    """One hit an assertion at run time (NVIDIA/TensorRT-LLM issue 855)."""
    with pytest.raises(InputError, match=f"is {size}, .* multiples of 16 up to 256"):
        dynamic_layer(*node(form, head_size=size))


@pytest.mark.parametrize(
    ("form", "types"),
    [
        ("fp8", (E4M3, E4M3, E4M3)),
        ("fp8_cache", (BF16, E4M3, BF16)),
        ("fp4_cache", (F16, E2M1, F16)),
        ("blocks", (INT8, E4M3, BF16)),
        ("on_the_fly", (F16, F16, F16)),
    ],
)
@pytest.mark.parametrize("given", [(), ("k_scale",), ("v_scale", "out_scale"), SCALES])
def test_types_and_scales_reach_the_kernels(launches, form, types, given):
    spec, inputs = node(form, *given, q_scale=3.0, k_scale=5.0, v_scale=7.0, out_scale=11.0)
    at, _ = enqueue(dynamic_layer(spec, inputs), inputs)
    (launch,) = launches()
    problem, shape, scales = (launch[part] for part in ("problem", "shape", "scales"))
    assert (problem["type"], problem["kvType"], shape["outType"]) == types
    assert problem["quantize"] == (form == "on_the_fly")
    assert (shape["scale"], shape["outScale"]) == (0.125 * 15, 77)
    assert list(scales.values()) == [*(at.get(name, 0) for name in (*SCALES, *BLOCK_SCALES)), 0]
    shifts = [launch["blocks"][f"{part}Shift"] for part in "qkv"]
    assert shifts == ([2, 6, 4] if spec.q_block else [0, 0, 0])


def test_fp4_strides_count_bytes_and_v_inside_k_has_its_scales(launches):
    spec, inputs = node("fp4_cache", k_layout="bhsd", out_type="e2m1", output_lse=True)
    inputs = {
        "q": inputs["q"],
        "k": TensorDesc("int8", (BATCH, 2, KEYS, 64)),
        "k_block_scales": TensorDesc(FP8, (BATCH, 2, KEYS, 8)),
    }
    layer = dynamic_layer(dataclasses.replace(spec, inputs=tuple(inputs)), inputs)
    at, outputs = enqueue(layer, inputs)
    (launch,) = launches()
    shape, blocks, scales = (launch[part] for part in ("shape", "blocks", "scales"))
    assert shape["k"] == shape["v"] == [2 * KEYS * 64, KEYS * 64, 64]
    assert blocks["k"] == blocks["v"] == [2 * KEYS * 8, KEYS * 8, 8]
    assert shape["out"] == [QUERIES * HEADS * 32, 32, HEADS * 32]
    assert blocks["out"] == [QUERIES * HEADS * 4, 4, HEADS * 4]
    assert scales["kBlocks"] == scales["vBlocks"] == at["k_block_scales"]
    assert [launch["buffers"]["out"], launch["buffers"]["lse"], scales["outBlocks"]] == outputs


def test_v_lies_one_byte_a_value_behind_k_in_a_packed_fp8_cache(launches):
    spec = spec_of(qkv=("q", "kv"), k_layout="bs(phd)")
    inputs = inputs_of(spec) | {"kv": inputs_of(spec, FP8)["kv"]}
    at, _ = enqueue(dynamic_layer(spec, inputs), inputs)
    assert launches()[0]["buffers"]["v"] == at["kv"] + 2 * 64


def test_a_long_fp8_paged_cache_needs_little_workspace():
    """A missing kernel led to a fallback that asked for 626 GB (TensorRT-LLM issue 17911)."""
    spec = spec_of("page_table", "kv_lengths", head_size=256, v_head_size=256, causal=True)
    pool = (2**13, 16, 2, 256)
    shapes = {"q": (1, 2**17, HEADS, 256), "k": pool, "v": pool}
    shapes |= {"page_table": (1, 2**13), "kv_lengths": (1,)}
    inputs = [TensorDesc(FP8 if len(shape) == 4 else "int32", shape) for shape in shapes.values()]
    layer = Layer(ATTENTION, spec.to_attributes(), inputs, max_shapes=list(shapes.values()))
    assert layer.workspace_bytes < 2**26


@pytest.mark.parametrize("q_block", [1, 2])
def test_the_workspace_on_the_fly_is_about_a_byte_a_value(q_block):
    spec, inputs = node("on_the_fly", q_layout="(bh)sd", q_block=q_block)

    def shapes(batch, length):
        return [(batch * HEADS, length, 128), (batch, length, 2, 128), (batch, length, 2, 64)]

    tensors = [TensorDesc("float16", shape) for shape in shapes(1, 1)]
    layer = Layer(ATTENTION, spec.to_attributes(), tensors, max_shapes=shapes(5, 2**17))
    stored = sum(map(math.prod, shapes(5, 2**17)[q_block == 1 :]))
    assert 1 < (layer.workspace_bytes - 35 * 2**20) / stored < 1.1
    unbounded = dynamic_layer(spec, dict(zip(inputs, tensors, strict=True)))
    assert unbounded.workspace_bytes > 2**59
    assert unbounded.workspace_bytes_for(shapes(5, 2**17)) == layer.workspace_bytes


needs_kernels = pytest.mark.skipif(
    not {("gen", "int8", FP8, 90), ("decode", "float16", FP8, 80)}
    <= {(v.family, v.dtype, v.kv_dtype, v.sm) for v in support.variants()},
    reason="the build leaves out kernels",
)


@needs_kernels
@pytest.mark.parametrize("form", list(FORMS)[:5])
def test_whatever_is_built_has_a_kernel(form):
    """Only block scales need Hopper."""
    (q, k, v), *_ = FORMS[form]
    options = [(), ("bias",), ("mask_bits", "mask_tiles"), ("tree_mask",), SCALES]
    for names, out_type, size in itertools.product(options, OUT_TYPES, (64, 192, 256)):
        spec, inputs = node(form, *names, out_type=out_type, head_size=size, output_lse=True)
        if spec.q_block and "tree_mask" in names:
            continue
        shapes = dict(zip(inputs, shapes_of(inputs), strict=True))
        for sm in (86, 90, 120):
            plans = support.plans(spec, q, shapes, sm, k_dtype=k, v_dtype=v)
            assert bool(plans) == (sm == 90 or not spec.q_block), (spec, sm)


def calls_on_the_fly(workspace):
    spec, inputs = node("on_the_fly", q_block=1, k_block=128, v_block=1, v_head_size=128)
    context = dynamic_layer(spec, inputs).create_context(own_workspace=False)
    driver().fakeCapture(0x1000)
    try:
        for _ in range(2):
            take_calls()
            driver().fakeTakeTensorMaps()
            context.enqueue(shapes_of(inputs), addresses(3), addresses(1, 9), 0x1000, workspace)
    finally:
        driver().fakeCapture(None)
    return take_calls(), driver().fakeTakeTensorMaps()


@needs_kernels
def test_on_the_fly_is_two_launches_that_overlap(on_fake_gpu):
    (first, second), tensor_maps = on_fake_gpu(calls_on_the_fly, 1 << 40)
    assert first["kernel"].startswith("fmha_quantise_f16_d128")
    assert second["kernel"].startswith("fmha_gen_int8_e4m3")
    assert (first["attributes"], second["attributes"], tensor_maps) == (1, 1, 0)
    with pytest.raises(InputError, match="the workspace is null"):
        on_fake_gpu(calls_on_the_fly, None)


def append_node(cache, tokens="bfloat16", size=64, **changes):
    """Of K alone. `changes` are attributes, further inputs, or None to leave an input out."""
    fp4 = cache == "int8"
    inputs = {
        "k_cache": TensorDesc(cache, (3, 40, 2, size // 2 if fp4 else size)),
        "k": TensorDesc(tokens, (3, 5, 2, size)),
        "kv_lengths": TensorDesc("int32", (3,)),
        "k_block_scales": TensorDesc(FP8, (3, 40, 2, size // 16)) if fp4 else None,
    }
    attributes = {name: c for name, c in changes.items() if isinstance(c, str | float)}
    inputs |= {name: c for name, c in changes.items() if name not in attributes}
    inputs = {name: tensor for name, tensor in inputs.items() if tensor}
    attributes.setdefault("kv_type", "e2m1" if fp4 else "")
    spec = KvAppendSpec(
        inputs=tuple(inputs), num_kv_heads=2, head_size=size, v_head_size=size, **attributes
    )
    return Layer(KV_APPEND, spec.to_attributes(), list(inputs.values())), inputs


@pytest.mark.parametrize(
    ("cache", "changes", "reason"),
    [
        (FP8, {"size": 24}, "'head_size' is 24: give a multiple of 16"),
        (FP8, {"tokens": FP8, "k_scale": 2.0}, "k_scale is for tokens that are quantised"),
        (FP8, {"k_scale": -1.0}, "give a positive factor"),
        (FP8, {"k_scale": TensorDesc("float32", (1, 2))}, "give one element"),
        (FP8, {"v_scale": 2.0}, "v_scale is given, but v is not"),
        (FP8, {"k_block_scales": TensorDesc(FP8, (3, 40, 2, 4))}, "and none without"),
        ("bfloat16", {"k_scale": TensorDesc("float32", ())}, "BF16 like the cache"),
        ("float16", {"tokens": FP8}, "'k' is FP8: cast it to FP16"),
        ("int8", {"tokens": FP8}, "'k' is FP8: cast it to FP16 or BF16 for an FP4 cache"),
        ("int8", {"size": 32}, "give a multiple of 64"),
        ("int8", {"k_block_scales": None}, "give block scales for each cache"),
        ("int8", {"k_block_scales": TensorDesc(FP8, (3, 8, 2, 4))}, r"must be \[3, 40, 2, 4\]"),
    ],
)
def test_kv_append_refusals(cache, changes, reason):
    with pytest.raises(InputError, match=reason):
        append_node(cache, **changes)


def test_kv_append_writes_an_fp4_cache_and_its_scales(launches):
    layer, inputs = append_node("int8", k_scale=0.5)
    assert layer.output_descs(shapes_of(inputs)) == [inputs["k_cache"], inputs["k_block_scales"]]
    at, outputs = enqueue(layer, inputs)
    assert launches()[0]["k"] == {
        "tokens": at["k"],
        "cache": outputs[0],
        "blockScales": outputs[1],
        "scale": 0.5,
        "from": [5 * 256, 128, 256],
        "to": [40 * 64, 32, 64],
        "toScales": [40 * 8, 4, 8],
    }
