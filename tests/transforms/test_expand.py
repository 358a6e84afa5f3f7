import dataclasses

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper

from tests import problems
from tests.problems import BF16, make_problem, model_of, run, value
from tests.reference import skip_unless_reliable
from trt_fmha_plugin import InputError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.attributes import LATEST_SCHEMA
from trt_fmha_plugin.transforms.expand import expand_model


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_expands_to_answer(problem, model):
    skip_unless_reliable(model)
    expanded = expand_model(model)
    problems.check_model(expanded)
    assert not any(map(protos.is_plugin, protos.all_nodes(expanded)))
    results, (out, lse) = run(expanded, problem.feed()), problem.answer()
    # One rounding of the output to its type, after FP32 arithmetic.
    rounding = 2.0**-8 if problem.q.dtype == BF16 else 2.0**-11
    np.testing.assert_allclose(results[0], out, rtol=rounding, atol=2e-5, strict=False)
    assert results[0].shape == out.shape
    if problem.spec.output_lse:
        np.testing.assert_allclose(results[1], lse, rtol=1e-5, atol=1e-5)
    return results[0]


@pytest.mark.parametrize("seed", range(150))
def test_random_nodes_match_float64(seed):
    problem, opset = problems.random_problem(seed)
    assert_expands_to_answer(problem, problem.model(opset, dynamic=seed % 2))


def test_layouts_without_heads_or_batch(rng):
    layouts = {"q_layout": "sd", "k_layout": "bsd", "v_layout": "sd", "out_layout": "sd"}
    problem = make_problem(rng, batch=1, num_heads=1, num_kv_heads=1, **layouts)
    assert_expands_to_answer(problem, problem.model())


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_slack_beyond_lengths_does_not_leak(rng, poison):
    problem = make_problem(rng, keys=128, extras={"kv_lengths": np.array([1, 107], np.int32)})
    for tensor in (problem.k, problem.v):
        tensor[0, :, 1:] = tensor[1, :, 107:] = poison
    assert np.isfinite(assert_expands_to_answer(problem, problem.model())).all()


def test_nan_stays_in_its_own_packed_sequence(rng):
    layouts = {f"{name}_layout": "shd" for name in ("q", "k", "v", "out")}
    extras = {"q_offsets": np.array([0, 3, 6], np.int32)}
    problem = make_problem(rng, batch=1, queries=8, keys=8, extras=extras, **layouts)
    problem.v[:, :, 3:] = problem.k[:, :, 6:] = problem.q[:, :, 6:] = np.nan
    out = assert_expands_to_answer(problem, problem.model())
    assert np.isfinite(out[:3]).all()
    assert np.isnan(out[3:6]).all()
    assert not out[6:].any()


@pytest.mark.parametrize(
    ("shape", "blind"),
    [
        ((3, 4, 5, 6), []),
        ((3, 1, 20, 1), []),
        ((1, 4, 1, 30), []),
        ((3, 4, 4, 6), [2]),
        ((1, 1, 5, 5), [0]),
        ((1, 4, 0, 0), [0, 2]),
    ],
)
def test_packed_sequences_read_the_bias_from_its_corner(rng, shape, blind):
    layouts = {f"{name}_layout": "shd" for name in ("q", "k", "v", "out")}
    offsets = [1, 4, 4, 9]
    extras = {
        "q_offsets": np.array(offsets, np.int32),
        "kv_offsets": np.array([0, 6, 8, 12], np.int32),
        "key_mask": np.array([np.arange(13) % 5], np.int32),
        "bias": rng.standard_normal(shape, np.float32),
    }
    problem = make_problem(rng, batch=1, queries=10, keys=13, extras=extras, **layouts)
    out = assert_expands_to_answer(problem, problem.model())
    assert [n for n in (0, 2) if not out[offsets[n] : offsets[n + 1]].any()] == blind


def test_lowest_finite_bias_gives_the_mean_of_v(rng):
    bias = np.full((1, 1, 1, 7), np.finfo(np.float32).min)
    problem = make_problem(rng, num_kv_heads=4, out_layout="bhsd", extras={"bias": bias})
    (out,) = run(expand_model(problem.model()), problem.feed())
    np.testing.assert_allclose(out[:, :, 0], problem.v.astype(float).mean(2), atol=1e-3)


def test_scores_beyond_fp16_stay_finite(rng):
    problem = make_problem(rng, head_size=64, scale=1.0)
    problem.q[:] = problem.k[:] = 40
    assert_expands_to_answer(problem, problem.model())


@pytest.mark.parametrize("sizes", [{"keys": 0}, {"queries": 0}, {"batch": 0}])
def test_empty_tensors(rng, sizes):
    problem = make_problem(rng, causal=True, **sizes)
    assert_expands_to_answer(problem, problem.model())


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("prob_scale", [0.0, 1 / 127, 1 / 400])
def test_int8(rng, opset, prob_scale):
    problem = make_problem(rng, np.int8, scale=3e-4, prob_scale=prob_scale, out_scale=3.0)
    (out,) = run(expand_model(problem.model(opset)), problem.feed())
    assert out.min() == -128 or out.max() == 127 or prob_scale < 1 / 127
    # Without a step, each of the 7 probabilities is off by up to 1/510 of the largest.
    slack = 0 if prob_scale else 7 / 510 * np.abs(problem.v).max() * 3 / 4
    np.testing.assert_allclose(out, problem.answer()[0], atol=0.501 + slack, rtol=0)


@pytest.mark.parametrize("opset", [11, 13, 18, 24])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 1, 70, 1), (2, 1, 1, 64), (2, 3, 130, 161)])
def test_pack_mask(rng, opset, shape):
    mask = rng.integers(-1, 2, shape, np.int32)
    mask[..., :64, 128:] = 7
    mask[..., 64:, :64] = 0
    outputs = [value(name, np.int32, [None] * 4) for name in ("mask_bits", "mask_tiles")]
    model = model_of([problems.pack_node("mask")], [value("mask", np.int32, shape)], outputs, opset)
    skip_unless_reliable(model)
    bits, tiles = run(expand_model(model), {"mask": mask})

    padded = np.pad(
        mask != 0, [(0, 0)] * 3 + [(0, -shape[3] % 32)], "edge" if shape[3] == 1 else "constant"
    )
    np.testing.assert_array_equal(bits, np.packbits(padded, -1, "little").view(np.int32))
    assert tiles.shape == (*shape[:2], -(-shape[2] // 64), -(-shape[3] // 64))
    for b, h, i, j in np.ndindex(tiles.shape):
        tile = mask[b, h, 64 * i : 64 * i + 64, 64 * j : 64 * j + 64]
        assert tiles[b, h, i, j] == int(tile.any()) + int(tile.all())


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("wrap", problems.WRAPPERS)
def test_nodes_in_bodies_and_functions(rng, wrap, opset):
    problem = make_problem(rng, BF16, causal=True)
    assert_expands_to_answer(problem, wrap(problem.model(opset)))


def test_function_attribute_references_are_resolved(rng):
    problem = make_problem(rng, scale=0.7)
    model = problems.in_function(problem.model())
    node = next(filter(protos.is_plugin, model.functions[0].node))
    scale = next(attribute for attribute in node.attribute if attribute.name == "scale")
    scale.CopyFrom(AttributeProto(name="scale", ref_attr_name="s", type=AttributeProto.FLOAT))
    model.functions[0].attribute.append("s")
    model.graph.node[0].attribute.append(helper.make_attribute("s", 0.7))
    assert_expands_to_answer(problem, model)


def test_type_is_followed_through_other_operators(rng):
    spec = make_problem(rng, num_kv_heads=4).spec
    nodes = [
        helper.make_node("Gelu", ["x"], ["a"], domain="com.microsoft"),
        problems.attention_node(spec, ["a"] * 3, ["b"]),
        helper.make_node("Neg", ["b"], ["c"]),
        problems.attention_node(spec, ["c"] * 3, ["d"]),
        helper.make_node("Cast", ["d"], ["y"], to=TensorProto.FLOAT),
    ]
    model = model_of(nodes, [value("x", np.float16)], [value("y", np.float32)], 11)
    expanded = expand_model(model).graph.node
    casts = [node.attribute[0].i for node in expanded if node.op_type == "Cast"]
    assert casts.count(TensorProto.FLOAT16) == 2
    names = [node.name for node in expanded if node.name]
    assert len(set(names)) == len(names)


def test_source_is_unchanged_and_domain_is_dropped(rng):
    model = make_problem(rng).model()
    before = model.SerializeToString()
    expanded = expand_model(model)
    assert model.SerializeToString() == before
    assert operators.DOMAIN not in [opset.domain for opset in expanded.opset_import]
    assert expand_model(expanded) == expanded


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_kv_heads": 3}, "must divide"),
        ({"inputs": ("q", "v", "bias")}, "q,k,v or q,kv or qkv"),
        ({"inputs": ("q", "k", "x")}, "different names"),
        ({"inputs": ("q", "kv")}, "one input for each"),
        ({"q_layout": "bsd"}, "needs an h"),
        ({"out_layout": "xyz"}, "not a layout"),
        ({"alignment": "middle"}, "top_left"),
        ({"output_lse": True}, "outputs"),
    ],
)
def test_bad_nodes_are_refused_by_name(rng, change, message):
    problem = make_problem(rng)
    model = problem.model()
    spec = dataclasses.replace(problem.spec, **change)
    model.graph.node[0].CopyFrom(problems.attention_node(spec, ["q", "k", "v"], ["narrow"], "mine"))
    with pytest.raises(InputError, match=f"'mine'.*{message}"):
        expand_model(model)


def test_newer_schema_is_refused(rng):
    model = make_problem(rng).model()
    next(a for a in model.graph.node[0].attribute if a.name == "schema").i = LATEST_SCHEMA + 1
    with pytest.raises(InputError, match="upgrade"):
        expand_model(model)
