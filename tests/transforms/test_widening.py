"""FP8 carried as FP32 gives what ONNX Runtime's own FP8 operators give."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from tests import problems
from tests.problems import FP8
from tests.rewrite.building import HALF, Graph
from trt_fmha_plugin.graph.node_replacement import replace_nodes
from trt_fmha_plugin.graph.small_floats import round_to_fp4, round_to_fp8
from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.runtime.model_cpu import CpuSession


@pytest.mark.parametrize(
    ("rounding", "dtype"), [(round_to_fp8, FP8), (round_to_fp4, ml_dtypes.float4_e2m1fn)]
)
def test_rounding_of_every_fp16_number_and_its_neighbours(rounding, dtype):
    halves = np.arange(2**16, dtype=np.uint16).view("e")
    halves = halves[~np.isnan(halves)].astype("f")
    x = np.concatenate([halves, np.nextafter(halves, 9e9), np.nextafter(halves, -9e9)])
    g = Graph(11)
    model = g.model(g.Identity(g.input("x", ["n"])))
    model = replace_nodes(model, bool, lambda builder, *_: [rounding(Value(builder, "x"))])
    largest = float(ml_dtypes.finfo(dtype).max)
    expected = x.clip(-largest, largest).astype(dtype).astype("f")
    np.testing.assert_array_equal(problems.run(model, {"x": x})[0].view("i"), expected.view("i"))


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((), {}), ((4,), {}), ((6,), {"axis": -1}), ((2, 4, 2), {"axis": 2, "block_size": 4})],
)
def test_q_and_dq_nodes(shape, attributes):
    g = Graph(21)
    form = (g.rng.uniform(0.002, 1, shape), np.zeros(shape, FP8))
    stored = g.QuantizeLinear(g.input("x", [2, 4, 6]), *form, **attributes)
    model, feed = g.model(g.DequantizeLinear(stored, *form, **attributes)), g.feed()
    (result,) = CpuSession(model).run(feed).values()
    np.testing.assert_array_equal(result, problems.run(model, feed)[0])


@pytest.mark.parametrize("opset", [17, 21])
def test_tensorrts_nodes_and_fp8_inputs_and_outputs(opset):
    g = Graph(opset, HALF)
    fresh = g.TRT_FP8QuantizeLinear(g.input("x", [3]), 0.25, domain="trt")
    both = g.Concat(g.input("past", [2], TensorProto.FLOAT8E4M3FN), fresh, axis=0)
    model = g.model(
        g.TRT_FP8DequantizeLinear(both, 0.25, domain="trt"), (both, TensorProto.FLOAT8E4M3FN)
    )
    model.graph.value_info.append(problems.value(fresh, np.uint8))
    feed = {"x": np.array([0.3, 1000, -1], "e"), "past": np.array([2, 3], FP8)}
    wide, narrow = CpuSession(model).run(feed).values()
    np.testing.assert_array_equal(narrow, np.array([2, 3, 1.25, 448, -4], FP8), strict=True)
    np.testing.assert_array_equal(wide, narrow.astype("e") / 4, strict=True)
