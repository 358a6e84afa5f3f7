"""The suggested profile follows the graph: the model runs at each of its three points."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

from tests import corpus, faults, problems
from trt_fmha_plugin import rewrite
from trt_fmha_plugin.graph.inputs import traced_inputs
from trt_fmha_plugin.runtime.engine_profile import make_profile

CONSTANTS = "int64[1] zero = {0}, int64[1] one = {1}, int64 first = {0}, int64 step = {1}"


def model_of(inputs, body, **weights):
    header = '<ir_version: 10, opset_import: ["" : 18]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => (y) <{CONSTANTS}> {{ {body} }}")
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for name, shape in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.ones(shape, np.float32), name))
    return model


def suggested(model, **given):
    """Each input's shapes at the three points, without the batch."""
    profile = make_profile(traced_inputs(model), **given)
    points = (profile.min, profile.opt, profile.max)
    for point in points:
        problems.run(model, {name: np.ones(shape, np.float32) for name, shape in point.items()})
    return {name: [point[name][1:] for point in points] for name in profile.opt}


@pytest.mark.parametrize(
    ("shorten", "frames"),
    [
        ("Conv<pads = [1, 1], strides = [2]>(a, w)", 3000),
        ("Conv<strides = [2]>(a, w)", 3002),
        ('Conv<auto_pad = "SAME_UPPER", strides = [4]>(a, w)', 6000),
        ("AveragePool<kernel_shape = [2], strides = [2]>(a)", 3000),
        ("MaxPool<kernel_shape = [3], strides = [2], ceil_mode = 1>(a)", 3000),
    ],
)
def test_a_table_of_positions_fixes_the_frames_before_it(shorten, frames):
    body = f"a = Conv<pads = [1, 1]>(x, stem) b = {shorten} y = Add(b, table)"
    model = model_of("float[n, c, t] x", body, stem=(2, 5, 3), w=(2, 2, 3), table=(2, 1500))
    assert suggested(model) == {"x": [(5, frames)] * 3}


def test_a_table_of_patches_fixes_a_square_image():
    body = """a = Conv<strides = [16, 16]>(x, w)
        shape = Constant<value_ints = [0, 2, -1]>()
        b = Reshape(a, shape)
        token = ReduceMean(b, last)
        c = Concat<axis = 2>(token, b)
        y = Add(c, table)"""
    body = "last = Constant<value_ints = [2]>()" + body
    model = model_of("float[n, c, h, v] x", body, w=(2, 3, 16, 16), table=(2, 577))
    assert suggested(model) == {"x": [(3, 384, 384)] * 3}


@pytest.mark.parametrize(
    ("name", "channels", "side"),
    [("sample", 4, 64), ("x", 16, 64), ("latents", 3, 64), ("sample", 3, 224), ("x", 1, 224)],
)
@pytest.mark.parametrize("is_declared", [True, False])
def test_latents_are_not_images(name, channels, side, is_declared):
    inputs = f"float[n, {channels if is_declared else 'c'}, h, v] {name}"
    model = model_of(inputs, f"y = Conv({name}, w)", w=(1, channels, 1, 1))
    assert suggested(model) == {name: [(channels, side, side)] * 3}


def test_an_image_that_is_added_to_latents_follows_them():
    body = """a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(hint, stem)
        b = Conv<pads = [1, 1, 1, 1], strides = [4, 4]>(a, w)
        y = Add(b, sample)"""
    inputs = "float[n, 3, height, width] hint, float[n, 4, height, width] sample"
    model = model_of(inputs, body, stem=(1, 3, 3, 3), w=(4, 1, 3, 3))
    assert suggested(model) == {"hint": [(3, 512, 512)] * 3, "sample": [(4, 64, 64)] * 3}
    assert suggested(model, opt_shapes="sample:1x4x8x12")["hint"] == [(3, 64, 96)] * 3


def test_a_waveform_is_long_enough_for_its_frames():
    body = "a = Unsqueeze(x, one) b = Conv<strides = [5]>(a, stem) y = Conv<strides = [2]>(b, w)"
    model = model_of("float[n, t] x", body, stem=(1, 1, 10), w=(1, 1, 3))
    assert suggested(model) == {"x": [(20,), (20 + 127 * 10,), (20 + 511 * 10,)]}


@pytest.mark.parametrize(
    ("lookup", "most"),
    [
        ("rows = Slice(table, zero, count)", 77),
        (
            "i = Neg(count) j = Constant<value_ints = [77]>() rows = Slice(table, i, j)",
            77,
        ),
        ("i = Range(first, n, step) rows = Gather(table, i)", 77),
        ("i = Range(first, n, step) j = Add(i, step) rows = Gather(table, j)", 76),
    ],
)
def test_a_length_stays_within_its_table_and_leaves_others_alone(lookup, most):
    body = f"""count = Shape<start = 1, end = 2>(x) n = Squeeze(count) {lookup}
        a = Add(x, rows) b = ReduceSum(memory, one) y = Add(a, b)"""
    model = model_of("float[b, s, 2] x, float[b, t, 2] memory", body, table=(77, 2))
    assert suggested(model) == {
        "x": [(1, 2), (most, 2), (most, 2)],
        "memory": [(1, 2), (128, 2), (512, 2)],
    }


def test_past_and_new_tokens_share_a_table():
    body = """old = Shape<start = 2, end = 3>(past) new = Shape<start = 2, end = 3>(x)
        end = Add(old, new) rows = Slice(table, old, end) a = Add(x, rows)
        y = Concat<axis = 2>(past, a)"""
    model = model_of("float[b, 1, s, 2] x, float[b, 1, p, 2] past", body, table=(448, 2))
    for given, lengths in (({}, (224, 224)), ({"max_shapes": "x:2x1x8x2"}, (8, 440))):
        shapes = suggested(model, **given)
        assert (shapes["x"][2][1], shapes["past"][2][1]) == lengths


@pytest.mark.parametrize("is_fused", [False, True])
def test_real_exports_keep_their_head_size_and_their_positions(is_fused):
    def largest(path):
        model = rewrite(path).model if is_fused else onnx.load(path)
        return make_profile(traced_inputs(model)).max

    assert largest(faults.path("cache_axis_named_dim"))["past_key_values.0.key"][3] == 64
    assert largest(corpus.path("whisperdec_ts17_eager_hf4")) == {
        "input_ids": (16, 96),
        "encoder_hidden_states": (16, 512, 64),
    }
