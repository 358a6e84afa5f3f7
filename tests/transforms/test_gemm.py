"""FmhaBatchedGemm in models, on the CPU: its expansion, graphsurgeon, PyTorch and `verify`."""

import importlib
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from trt_fmha_plugin import InputError, expand, graphsurgeon, rewrite, verify
from trt_fmha_plugin.ops.operators import FP8
from trt_fmha_plugin.runtime.backends import open_runner

torch = pytest.importorskip("torch")
fmha = importlib.import_module("trt_fmha_plugin.torch")
problems = importlib.import_module("tests.gemm_problems")
multiply = importlib.import_module("trt_fmha_plugin.bench.gemm_reference").multiply

BLOCKS = problems.Gemm(block_scales="ab", out_type="e4m3", output_block_scales=True)


def run(model, feed):
    return problems.as_tensors(open_runner(model, None, "cpu").run(feed).values())


@pytest.mark.parametrize("seed", range(40))
def test_expansion_matches_float64(seed):
    problem = problems.random_gemm(seed, largest=150)
    outputs = run(*problems.as_model(problem, opset=(13, 17, 19, 21)[seed % 4]))
    expected = multiply(*problem.build())
    assert outputs[0].shape == expected.out.shape
    assert expected.errors(*outputs).max() <= 1, problem


def test_the_reference_follows_the_definition():
    spec, t = BLOCKS.but(scale=0.5, batch_scales=("b_scale",)).ragged("m", (3, 4), 1, 1).build()
    out = multiply(spec, t).out
    a = t["a"][5].double() * t["a_block_scales"][5][torch.arange(BLOCKS.k) // 128]
    b = t["b"][1, 130].double() * t["b_block_scales"][1, 1][torch.arange(BLOCKS.k) // 128]
    assert float(out[5, 130]) == pytest.approx(float(a @ b * t["b_scale"][1] * 0.5**3))
    assert not out[[0, 8]].any()


def test_the_limit_notices_one_lost_product():
    spec, tensors = problems.Gemm(k=4096).build()
    expected = multiply(spec, tensors)
    assert expected.errors(expected.out.bfloat16()).max() <= 1
    tensors["a"].view(torch.uint8)[..., -1] = 0
    assert (expected.errors(multiply(spec, tensors).out.bfloat16()) > 1).float().mean() > 0.3


def test_block_scales_fill_the_range():
    out, scales = run(*problems.as_model(BLOCKS.ragged("m", (3, 4), after=1)))
    assert (out[:7, :128].float().abs().amax(1) == 448).all()
    assert not out[7].float().any() and (scales[7] == torch.finfo(torch.float32).tiny).all()


@pytest.mark.parametrize("offsets", [[-5, 2**31 - 1, 3], [9, 2, 1], [0, 0, 0]])
def test_expansion_survives_garbage_offsets(offsets):
    model, feed = problems.as_model(problems.Gemm().ragged("m", (3, 4)))
    [out] = run(model, feed | {"m_offsets": np.array(offsets, np.int32)})
    assert out.shape == (7, 144) and out.isfinite().all()


def test_expansion_is_standard_onnx_and_verifies():
    model, feed = problems.as_model(BLOCKS.ragged("m", (3, 4)))
    expanded = expand(model)
    assert {node.domain for node in expanded.graph.node} == {""}
    onnx.shape_inference.infer_shapes(expanded, check_type=True, strict_mode=True)
    verify(expanded, model, inputs=feed, backend="cpu").check()
    [scale] = (entry for entry in model.graph.node[0].attribute if entry.name == "a_scale")
    scale.f = 1.1
    assert not verify(expanded, model, inputs=feed, backend="cpu").passed


def test_a_damaged_node_is_refused():
    model, _ = problems.as_model(problems.Gemm())
    [layout] = (entry for entry in model.graph.node[0].attribute if entry.name == "out_layout")
    layout.s = b"mn"
    with pytest.raises(InputError, match="'out_layout' is 'mn': give 'bmn'"):
        expand(model)


def test_rewrite_follows_shapes_through_the_node():
    a, b = gs.Variable("a", np.dtype(FP8), ["s", 32]), gs.Variable("b", np.dtype(FP8), [2, 16, 32])
    graph = gs.Graph(inputs=[a, b], opset=19)
    x = graphsurgeon.batched_gemm(graph, a, b, out_type="float16")

    def op(op_type, *inputs, **attrs):
        return graph.layer(op=op_type, inputs=list(inputs), outputs=[op_type], attrs=attrs)[0]

    weights = op("Softmax", op("MatMul", x, op("Transpose", x, perm=[0, 2, 1])))
    graph.outputs = [op("MatMul", weights, x).to_variable(np.float16, [2, "s", 16])]
    fused = rewrite(gs.export_onnx(graph, ir_version=9), strict=True).model
    assert {"FmhaBatchedGemm", "FmhaAttention"} <= {node.op_type for node in fused.graph.node}


def test_graphsurgeon_refuses_what_an_engine_would():
    a = gs.Variable("a", np.dtype(FP8), ["batch", "m", 32])
    for b, reason in (
        (gs.Variable("b", np.float16), "quantise it to FP8"),
        (gs.Variable("b", np.dtype(FP8), [8, 48]), "its k axis"),
        (np.zeros((8, 32)), "give a graphsurgeon tensor"),
    ):
        with pytest.raises(InputError, match=reason):
            graphsurgeon.batched_gemm(gs.Graph(), a, b)


class Product(torch.nn.Module):
    def forward(self, a, b, a_scales, b_scales, offsets):
        scales = {"a_block_scales": a_scales, "b_block_scales": b_scales}
        return fmha.batched_gemm(a, b, m_offsets=offsets, output_block_scales=True, **scales)


def test_torch_runs_eagerly_and_compiled():
    spec, tensors = BLOCKS.ragged("m", (3, 4), after=1).build()
    compiled = torch.compile(Product(), fullgraph=True, dynamic=True, backend="aot_eager")
    for module in (Product(), compiled):
        assert multiply(spec, tensors).errors(*module(*tensors.values())).max() <= 1


def test_torch_refusals():
    a, b = problems.Gemm().build()[1].values()
    for arguments, reason in (
        ({"a": a.half()}, "a is float16: quantise it"),
        ({"a": a[None]}, "a has 4 axes, but its layout is 'bmk'"),
        ({"b": b[..., :16]}, "its k axis"),
        ({"m_offsets": [0, 1]}, "m_offsets is a list"),
        ({"out_type": "int8"}, "'out_type' is 'int8': give 'float16'"),
    ):
        with pytest.raises(InputError, match=reason):
            fmha.batched_gemm(**{"a": a, "b": b, **arguments})


@pytest.mark.filterwarnings("ignore")
def test_mla_example(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    pytest.importorskip("onnxscript")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "models")
    example = importlib.import_module("mla_decode")
    layer, inputs = example.random_step(4, [70, 3, 130], "cpu")
    [out] = layer(**inputs)
    assert example.worst_error(layer, inputs, out) < example.LIMIT
    assert torch.equal(example.run_exported(layer, inputs, tmp_path / "mla.onnx", "cpu"), out)
    nodes = [node.op_type for node in onnx.load(tmp_path / "mla.onnx").graph.node]
    assert nodes == ["FmhaBatchedGemm", "FmhaAttention", "FmhaBatchedGemm"]
