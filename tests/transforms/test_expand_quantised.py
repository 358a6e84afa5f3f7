"""The expansion of each quantised form, against NumPy in float64."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

from tests import problems
from tests.problems import BF16, FP8, lay_out, make_problem, model_of, value
from trt_fmha_plugin import InputError, expand, verify
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.operators import KvAppendSpec
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.expand import expand_model

FP4 = np.dtype(ml_dtypes.float4_e2m1fn)
FORMS = ["fp8", "fp8 cache", "fp4 cache", "blocks", "on the fly"]
# The type of the output, and its largest relative and absolute rounding error.
OUTPUTS = {
    "float16": (np.float16, 2.0**-11, 2e-5),
    "bfloat16": (BF16, 2.0**-8, 2e-5),
    "e4m3": (FP8, 2.0**-4, 2.0**-10),
}


def to_fp8(x):
    return np.clip(x, -448, 448).astype(FP8)


def divided(x, scales):
    return np.divide(x, scales, out=np.zeros_like(x), where=scales != 0)


def to_fp4(x):
    """The bytes and the block scales of FP32 values."""
    blocks = x.reshape(*x.shape[:-1], -1, 16)
    scales = to_fp8(np.abs(blocks).max(-1) * np.float32(1 / 6))
    codes = divided(blocks, scales[..., None].astype("f")).clip(-6, 6).astype(FP4).view(np.uint8)
    codes = codes.reshape(x.shape)
    return (codes[..., ::2] | codes[..., 1::2] << 4).view(np.int8), scales


def from_fp4(packed, scales):
    codes = np.stack([packed.view(np.uint8) & 15, packed.view(np.uint8) >> 4], -1)
    values = codes.view(FP4).astype(float).reshape(*packed.shape[:-1], -1)
    return values * scales.astype(float).repeat(16, -1)


def in_blocks(x, block, axis):
    """INT8 in blocks of tokens (axis 2), or FP8 in blocks of columns (3), and the scales."""
    peaks = np.abs(x).max(5 - axis)
    starts = np.arange(0, x.shape[axis], block)
    scales = np.maximum.reduceat(peaks, starts, axis=2) / np.float32(127 if axis == 2 else 448)
    spread = np.expand_dims(scales.repeat(block, 2)[..., : x.shape[axis]], 5 - axis)
    ratios = divided(x, spread)
    stored = ratios.round().astype(np.int8) if axis == 2 else to_fp8(ratios)
    return stored, scales, stored.astype(float) * spread


def node_model(spec, feed, outputs, opset=21):
    """`feed` is in the order of the node's inputs, and `outputs` are types."""
    names = [f"out{n}" for n in range(len(outputs))]
    node = problems.attention_node(spec, list(feed), names)
    return model_of(
        [node],
        [value(name, x.dtype, [None] * x.ndim) for name, x in feed.items()],
        [value(name, dtype) for name, dtype in zip(names, outputs, strict=True)],
        opset,
    )


def run_node(spec, feed, outputs, opset=21):
    model = expand_model(node_model(spec, feed, outputs, opset))
    return list(CpuSession(model).run(feed).values())


def quantised(form, rng, problem):
    """The node's spec and inputs, and the problem that they stand for."""
    spec, extras = problem.spec, problem.extras
    real = {part: getattr(problem, part).astype("f") for part in "qkv"}
    stored, inputs, attributes = {part: getattr(problem, part) for part in "qkv"}, {}, {}
    for part in {"fp8": "qkv", "fp8 cache": "kv"}.get(form, ""):
        stored[part] = to_fp8(real[part])
        real[part] = stored[part].astype(float)
    if form == "fp4 cache":
        attributes["kv_type"] = "e2m1"
        for part in "kv":
            stored[part], scales = to_fp4(real[part])
            real[part] = from_fp4(stored[part], scales)
            inputs[f"{part}_block_scales"] = lay_out([scales], getattr(spec, f"{part}_layout"))
    lengths = extras.get("kv_lengths", np.array([real["k"].shape[2]]))
    slack = np.arange(real["k"].shape[2])[:, None] >= lengths[:, None, None, None]
    if form == "on the fly":
        real["k"], real["v"] = (np.where(slack, 0, real[part]) for part in "kv")
        if not (spec.softcap or spec.output_lse or "sinks" in extras):
            mean = divided(real["k"].sum(2, keepdims=True), (~slack).sum(2, "f", keepdims=True))
            real["k"] = np.where(slack, 0, real["k"] - mean)
    if form in ("blocks", "on the fly"):
        for part in "qkv":
            block = attributes[f"{part}_block"] = int(rng.choice([1, 4, 16, 128]))
            narrow, scales, real[part] = in_blocks(real[part], block, 3 if part == "v" else 2)
            if form == "blocks":
                stored[part], inputs[f"{part}_block_scales"] = narrow, scales
    for part in "kv":
        if stored[part].dtype != np.int8:
            stored[part] = np.where(slack, np.nan, stored[part].astype("f")).astype(
                stored[part].dtype
            )
    for part in "qkv":
        attributes[f"{part}_scale"] = factor = float(rng.choice([1, 0.5, 2]))
        if rng.random() < 0.5:
            inputs[f"{part}_scale"] = np.full(rng.choice([0, 1]) * [1], 0.25, "f")
            factor /= 4
        real[part] = real[part].astype(float) * factor
    layouts = {name: str(spec.layout_of(name)) for name in operators.HOLDERS if name in spec.inputs}
    feed = {name: lay_out([stored[x] for x in name], text) for name, text in layouts.items()}
    feed |= extras | inputs
    in_fp8 = form in ("fp8", "blocks", "on the fly")
    meant = dataclasses.replace(problem, **real, fp8_weights=in_fp8)
    return dataclasses.replace(spec, inputs=tuple(feed), **attributes), feed, meant


def random_case(form, seed):
    rng = np.random.default_rng([seed, FORMS.index(form)])

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    packings = {"fp8": ["qkv", "q,kv"], "fp8 cache": ["q,kv"], "on the fly": ["qkv", "q,kv"]}
    holders, keys = pick("q,k,v", *packings.get(form, [])), pick(6, 35)
    layouts = {f"{x}_layout": pick("bshd", "bhsd", "bs(hd)") for x in ("q", "k", "v", "out")}
    if holders != "q,k,v":
        layouts["q_layout" if holders == "qkv" else "k_layout"] = "bs(phd)"
    optional = {
        "kv_lengths": rng.integers(0, keys + 1, 2, np.int32),
        "key_mask": rng.integers(0, 3, (2, keys), np.int32),
        "bias": rng.standard_normal((1, 4, 1, keys), np.float32),
        "sinks": 4 * rng.standard_normal(4, np.float32),
    }
    problem = make_problem(
        rng,
        pick(np.float16, BF16),
        queries=keys if holders == "qkv" else 5,
        keys=keys,
        holders=holders,
        extras={name: array for name, array in optional.items() if rng.random() < 0.35},
        head_size=64,
        v_head_size=pick(64, 128) if form == "fp4 cache" else pick(32, 64),
        scale=0.125,
        causal=pick(False, True),
        softcap=pick(0.0, 0.0, 1.5),
        output_lse=pick(False, False, True),
        **layouts,
    )
    problem.k += problem.k[:, :, :1]
    return quantised(form, rng, problem)


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("form", FORMS)
def test_attention(form, seed):
    spec, feed, meant = random_case(form, seed)
    out_type = list(OUTPUTS)[seed % 3]
    dtype, relative, absolute = OUTPUTS[out_type]
    spec = dataclasses.replace(
        spec, inputs=(*feed, "out_scale"), out_type=out_type, out_scale=100.0
    )
    feed["out_scale"] = np.array([3], "f")
    types = [dtype, *[np.float32] * spec.output_lse]
    results = run_node(spec, feed, types, opset=(13, 19, 23)[seed // 3])
    out, lse = meant.answer()
    expected = np.clip(out * 300, -448, 448) if dtype == FP8 else out * 300
    assert (results[0].dtype, results[0].shape) == (dtype, out.shape)
    # The FP32 arithmetic before the rounding is good to 1e-5 of V's size.
    np.testing.assert_allclose(
        results[0].astype(float), expected, rtol=relative, atol=absolute + 300e-5
    )
    if spec.output_lse:
        np.testing.assert_allclose(results[1], lse, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_fp4_output_comes_with_its_scales_last(form):
    spec, feed, meant = random_case(form, 20)
    spec = dataclasses.replace(spec, out_type="e2m1", out_scale=4.7)
    if form != "on the fly":
        spec = dataclasses.replace(spec, output_lse=True)
    types = [np.int8, *[np.float32] * spec.output_lse, FP8]
    packed, *_, scales = run_node(spec, feed, types)
    expected = to_fp4(meant.answer()[0].astype("f") * 4.7)
    np.testing.assert_array_equal(scales.astype(float), expected[1].astype(float))
    np.testing.assert_array_equal(from_fp4(packed, scales), from_fp4(*expected))


@pytest.mark.parametrize("form", FORMS)
def test_verify_measures_the_noise_of_each_form(form):
    spec, feed, _ = random_case(form, 1)
    spec = dataclasses.replace(spec, out_type="float16")
    types = [np.float16, *[np.float32] * spec.output_lse]
    model, faulty = (
        node_model(dataclasses.replace(spec, out_scale=x), feed, types) for x in (1.0, 1.3)
    )
    assert verify(model, model, inputs=feed, backend="cpu").comparisons[0].tolerance > 0.03
    assert not verify(model, faulty, inputs=feed, backend="cpu").passed


@pytest.mark.parametrize("form", ["fp8", "fp8 cache", "fp4 cache"])
def test_pages_with_v_inside_k(form):
    rng = np.random.default_rng(0)
    extras = {"kv_lengths": np.array([24, 11], np.int32)}
    sizes = {"head_size": 128, "v_head_size": 64, "num_kv_heads": 1}
    problem = make_problem(rng, keys=24, holders="q,k", extras=extras, scale=0.1, **sizes)
    problem.v = problem.k[..., :64]
    spec, feed, meant = quantised(form, rng, problem)
    feed.pop("v_block_scales", None)
    table = rng.permutation(6).astype(np.int32)
    for name in feed.keys() & {"k", "k_block_scales"}:
        feed[name] = feed[name].reshape(6, 8, 1, -1)[table.argsort()]
    feed["page_table"] = table.reshape(2, 3)
    spec = dataclasses.replace(spec, inputs=tuple(feed), out_type="float16")
    (out,) = run_node(spec, feed, [np.float16])
    np.testing.assert_allclose(out, meant.answer()[0], rtol=2.0**-11, atol=2e-5)


@pytest.mark.parametrize("sizes", [{"keys": 0}, {"queries": 0}, {"batch": 0}, {}])
def test_on_the_fly_with_nothing_or_only_zeros(sizes):
    problem = make_problem(np.random.default_rng(0), **sizes, **operators.USUAL_BLOCKS)
    feed = {name: 0 * x for name, x in problem.feed().items()}
    (out,) = run_node(problem.spec, feed, [np.float16])
    np.testing.assert_array_equal(out, np.zeros_like(feed["q"]), strict=True)


@pytest.mark.parametrize("opset", [11, 18, 21])
def test_on_the_fly_needs_no_fp8_tensor(opset):
    problem = make_problem(np.random.default_rng(0), **operators.USUAL_BLOCKS)
    expanded = expand(problem.model(opset))
    problems.check_model(expanded)
    (out,) = problems.run(expanded, problem.feed())
    assert 1e-3 < np.abs(out - problem.answer()[0]).max() < 0.15


@pytest.mark.parametrize("opset", [17, 21])
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("form", ["fp8", "packed fp8", "copy", "fp4", "fp4 without v"])
def test_kv_append(form, paged, opset):
    rng, parts = np.random.default_rng(0), "k" if "without" in form else "kv"
    # Whole decades, so that blocks saturate, are subnormal, and are zero.
    decades = 10.0 ** rng.integers(-5, 4, (2, 3, 2, 4)).repeat(16, -1)
    fresh = {x: (rng.standard_normal((2, 3, 2, 64)) * decades).astype("e") for x in parts}
    attributes, scales = {"k_scale": 0.3, "v_scale": 1.7}, {"k_scale": np.array([1.1], "f")}
    divisors = {"k": np.float32(0.3) * np.float32(1.1), "v": np.float32(1.7)}
    written = {f"{x}_cache": to_fp8(fresh[x].astype("f") / divisors[x]) for x in parts}
    if form == "copy":
        fresh, attributes, scales = {x: written[f"{x}_cache"] for x in parts}, {}, {}
    elif form == "packed fp8":
        written = {"kv_cache": np.concatenate(list(written.values()), 2).reshape(2, 3, -1)}
        attributes["cache_layout"] = "bs(phd)"
    elif "fp4" in form:
        attributes["kv_type"] = "e2m1"
        for x in parts:
            pair = to_fp4(fresh[x].astype("f") / divisors[x])
            written[f"{x}_cache"], written[f"{x}_block_scales"] = pair
    caches = {
        name: rng.integers(0, 256, (2, 8, *x.shape[2:]), np.uint8).view(x.dtype)
        for name, x in written.items()
    }
    feed = caches | fresh | scales | {"kv_lengths": np.array([7, 2], np.int32)}
    if paged:
        feed["page_table"] = np.array([[1], [0]], np.int32)
    spec = KvAppendSpec(
        inputs=tuple(feed), num_kv_heads=2, head_size=64, v_head_size=64, **attributes
    )
    results = run_node(spec, feed, [x.dtype for x in caches.values()], opset)
    for (name, cache), result in zip(caches.items(), results, strict=True):
        expected = cache.copy()
        expected[int(paged), 4:7], expected[1 - paged, :2] = written[name][0], written[name][1, 1:]
        np.testing.assert_array_equal(result.astype("f"), expected.astype("f"), err_msg=name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"out_type": "e5m2"}, "give one of float16"),
        ({"kv_type": "int4"}, "give e2m1"),
        ({"kv_type": "e2m1"}, "lacks the input k_block_scales"),
        ({"kv_type": "e2m1", "head_size": 8}, "multiples of 16"),
        ({"q_block": 1}, "give q_block, k_block and v_block"),
    ],
)
def test_bad_nodes_are_refused_by_name(change, message):
    problem = make_problem(np.random.default_rng(0), **change)
    with pytest.raises(InputError, match=f"'attention'.*{message}"):
        expand_model(problem.model())
