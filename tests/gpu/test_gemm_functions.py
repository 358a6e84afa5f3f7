"""FmhaBatchedGemm through the Python functions, in models, and in the MLA example."""

import importlib
from pathlib import Path

import pytest

from trt_fmha_plugin import batched_gemm

from .harness import capture, device_sm

# isort: split
import trt_fmha_plugin.torch as fmha
from tests.gemm_problems import Gemm, as_model, as_tensors, random_gemm
from trt_fmha_plugin.bench.gemm_reference import multiply
from trt_fmha_plugin.ops.operators import GEMM_SCALES

pytestmark = pytest.mark.skipif(device_sm() != 90, reason="FmhaBatchedGemm needs a Hopper GPU")


def on_gpu(problem):
    spec, tensors = problem.build()
    return spec, {name: tensor.cuda() for name, tensor in tensors.items()}


@pytest.mark.parametrize("function", [batched_gemm, fmha.batched_gemm], ids=["dlpack", "torch"])
def test_functions(function):
    for seed in range(12):
        spec, tensors = on_gpu(random_gemm(seed).but(scale=1.0))
        options = {n: x for n, x in vars(spec).items() if n not in ("inputs", *GEMM_SCALES)}
        outputs = function(**options, **tensors)
        outputs = outputs if spec.output_block_scales else [outputs]
        assert multiply(spec, tensors).errors(*outputs).max() <= 1, seed


def test_views_and_graph_capture():
    spec, tensors = on_gpu(Gemm(layouts="mbk,bnk,bmn", block_scales="ab", scale=0.5))
    views = {n: t.transpose(0, 1) if n[0] == "a" else t for n, t in tensors.items()}
    views["b"] = views["b"].mT.contiguous().mT  # which has to be copied
    batched_gemm(**views)
    graph, out = capture(lambda: batched_gemm(**views, out_scale=0.5**3))
    graph.replay()
    assert multiply(spec, tensors).errors(out).max() <= 1


@pytest.mark.parametrize("out_type", ["float16", "e4m3"])
def test_a_model_verifies_on_the_host(out_type):
    for name in ("onnxruntime", "onnx_graphsurgeon"):
        pytest.importorskip(name)
    from trt_fmha_plugin import expand, verify
    from trt_fmha_plugin.runtime.backends import open_runner

    problem = Gemm(block_scales="ab", out_type=out_type, output_block_scales=out_type == "e4m3")
    problem = problem.ragged("m", (30, 140), after=2)
    model, feed = as_model(problem)
    outputs = as_tensors(open_runner(model, None, "host").run(feed).values())
    assert multiply(*problem.build()).errors(*outputs).max() <= 1
    verify(expand(model), model, inputs=feed, backend="host").check()


@pytest.mark.parametrize("heads", [16, 128])
def test_mla_example(heads, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "models")
    example = importlib.import_module("mla_decode")
    layer, inputs = example.random_step(heads, [1000, 3, 250, 64], "cuda")
    assert example.worst_error(layer, inputs, *layer(**inputs)) < example.LIMIT
