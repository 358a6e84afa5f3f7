"""trt_fmha_plugin.torch on the CPU: eagerly, traced, and through both exporters."""

import importlib

import numpy as np
import onnx
import pytest

from trt_fmha_plugin import InputError
from trt_fmha_plugin.ops.forms import FORMS
from trt_fmha_plugin.ops.operators import AttentionSpec
from trt_fmha_plugin.runtime.backends import open_runner

torch = pytest.importorskip("torch")
fmha = importlib.import_module("trt_fmha_plugin.torch")
quantised = importlib.import_module("trt_fmha_plugin.bench.quantised")
reference = importlib.import_module("trt_fmha_plugin.bench.reference")
NAMES = ["k_cache", "v_cache", "q", "k", "v", "lengths", "mask"]


class Step(torch.nn.Module):
    def forward(self, k_cache, v_cache, q, k, v, lengths, mask):
        caches = fmha.kv_append(k_cache, v_cache, k, v, lengths, layout="bhsd")
        options = {"kv_lengths": lengths, "mask": mask, "out_layout": "bs(hd)", "output_lse": True}
        return *fmha.attention(q, *caches, layout="bhsd", **options), *caches


def arguments(batch, queries):
    torch.manual_seed(batch)
    shapes = [(2, 40)] * 2 + [(4, queries)] + [(2, queries)] * 2
    tensors = [torch.randn(batch, *shape, 16).half() for shape in shapes]
    return (*tensors, torch.arange(batch) + 30, torch.rand(batch, 1, queries, 40) < 0.7)


def test_eager_matches_pytorch():
    k_cache, v_cache, q, k, v, lengths, mask = given = arguments(2, 3)
    out, _, k_after, v_after = Step()(*given)
    assert k_after is k_cache and v_after is v_cache
    assert torch.equal(k_cache[1, :, 28:31], k[1]) and torch.equal(v_cache[0, :, 27:30], v[0])
    visible = mask & (torch.arange(40) < lengths.view(-1, 1, 1, 1))
    wanted = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k_cache.float(), v_cache.float(), visible, enable_gqa=True
    )
    torch.testing.assert_close(out, wanted.transpose(1, 2).flatten(2).half())


def test_torch_export_keeps_the_custom_ops():
    program = torch.export.export(Step(), arguments(2, 3))
    assert "trt_fmha.kv_append" in program.graph_module.code
    torch.testing.assert_close(program.module()(*arguments(2, 3)), Step()(*arguments(2, 3)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(dynamic):
    compiled = torch.compile(Step(), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for sizes in ((2, 3), (3, 5)):
        given, eager = arguments(*sizes), arguments(*sizes)
        torch.testing.assert_close(compiled(*given), Step()(*eager), rtol=0, atol=0)
        assert torch.equal(given[0], eager[0]) and torch.equal(given[1], eager[1])


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_export_writes_the_nodes(dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    axes = (
        [{0: "batch"}] * 2 + [{0: "batch", 2: "new"}] * 3 + [{0: "batch"}, {0: "batch", 2: "new"}]
    )
    dynamic = (
        {"dynamic_shapes": axes}
        if dynamo
        else {"dynamic_axes": dict(zip(NAMES, axes, strict=True))}
    )
    path = tmp_path / "step.onnx"
    torch.onnx.export(
        Step().eval(), arguments(2, 3), path, input_names=NAMES, dynamo=dynamo, **dynamic
    )
    model = onnx.load(path)
    ours = sorted(node.op_type for node in model.graph.node if node.domain == "trt.plugins")
    assert ours == ["FmhaAttention", "FmhaKvAppend", "FmhaPackMask"]
    feed = {name: tensor.numpy() for name, tensor in zip(NAMES, arguments(3, 5), strict=True)}
    results = open_runner(model, tmp_path, "cpu").run(feed).values()
    torch.testing.assert_close(list(map(torch.from_numpy, results)), list(Step()(*arguments(3, 5))))


@pytest.mark.parametrize("out_type", ["float16", "e4m3", "e2m1"])
@pytest.mark.parametrize("name", ["e4m3", "e4m3-cache", "fp16-e2m1-cache", "blocks", "on-the-fly"])
def test_quantised_forms_follow_from_the_types(name, out_type):
    """The expansion and the reference are two independent readings of docs/quantised.md."""
    torch.manual_seed(0)
    form, options = FORMS[name], {"out_type": out_type, "q_scale": 0.5, "out_scale": 3.0}
    sizes = {"num_heads": 4, "num_kv_heads": 2, "head_size": 128, "v_head_size": 64}
    spec = form.select(AttentionSpec(**sizes, scale=128**-0.5, **options))
    shapes = {"q": (5, 4, 128), "k": (150, 2, 128), "v": (150, 2, 64)}
    tensors = {name: torch.randn(2, *shape) for name, shape in shapes.items()}
    tensors = quantised.quantise(form, spec, tensors)
    tensors |= {"k_scale": torch.tensor(1.5), "kv_lengths": torch.tensor([150, 40])}
    out = fmha.attention(**tensors, **options, quantize=form.on_the_fly)
    outputs = out if out_type == "e2m1" else [out]
    assert [x.shape for x in outputs] == list(spec.output_shapes(2, 5).values())
    assert reference.attend(spec, tensors).errors(*outputs).max() <= 1


class Fp4Step(torch.nn.Module):
    def forward(self, k_cache, v_cache, k_scales, v_scales, q, k, v, lengths, v_scale):
        options = {"k_scale": 0.5, "v_scale": v_scale}
        blocks = {"k_block_scales": k_scales, "v_block_scales": v_scales}
        *caches, k_scales, v_scales = fmha.kv_append(
            k_cache, v_cache, k, v, lengths, **options, **blocks
        )
        blocks = {"k_block_scales": k_scales, "v_block_scales": v_scales}
        return fmha.attention(q, *caches, kv_lengths=lengths, out_type="e2m1", **options, **blocks)


def fp4_arguments(batch):
    torch.manual_seed(batch)
    (k_cache, v_cache), (k_scales, v_scales) = quantised.to_fp4(torch.randn(2, batch, 9, 2, 64))
    caches = [x.clone() for x in (k_cache, v_cache, k_scales, v_scales)]
    fresh = [torch.randn(batch, 3, 2, 64).half() for _ in "qkv"]
    return (*caches, *fresh, torch.arange(batch) + 5, torch.tensor([2.0]))


def test_fp4_cache_is_written_in_place():
    _, v_cache, _, v_scales, _, _, v, _, _ = given = fp4_arguments(2)
    Fp4Step()(*given)
    stored = quantised.from_fp4(v_cache, v_scales)[1, 3:6]
    assert torch.equal(stored, quantised.from_fp4(*quantised.to_fp4(v[1] / 2)))


def test_quantised_step_compiles():
    compiled = torch.compile(Fp4Step(), fullgraph=True, dynamic=True, backend="aot_eager")
    got, wanted = (step(*fp4_arguments(2)) for step in (compiled, Fp4Step()))
    assert torch.equal(quantised.from_fp4(*got), quantised.from_fp4(*wanted))


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_quantised_step_exports(dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    path, given = tmp_path / "step.onnx", fp4_arguments(2)
    torch.onnx.export(Fp4Step().eval(), fp4_arguments(2), path, dynamo=dynamo, opset_version=19)
    model = onnx.load(path)
    feed = {
        value.name: x.view(torch.uint8).numpy().view(str(x.dtype).removeprefix("torch."))
        for value, x in zip(model.graph.input, given, strict=True)
    }
    results = open_runner(model, tmp_path, "cpu").run(feed).values()
    for got, wanted in zip(results, Fp4Step()(*given), strict=True):
        assert np.array_equal(got.view("u1"), wanted.view(torch.uint8))


def test_refusals():
    k_cache, v_cache, q, k, v, lengths, _ = arguments(2, 3)
    with pytest.raises(InputError, match="cast it to float16"):
        fmha.attention(q.float(), k, v, layout="bhsd")
    with pytest.raises(InputError, match="'kv_lengths' has the shape"):
        fmha.attention(q, k, v, layout="bhsd", kv_lengths=lengths[:1])
    with pytest.raises(InputError, match="travels as int8"):
        fmha.attention(q, k.view(torch.uint8), v.view(torch.uint8))
    with pytest.raises(InputError, match="kv_lengths is a list"):
        fmha.attention(q, k, v, layout="bhsd", kv_lengths=[3, 3])
    for name, value in (("window_left", 2.5), ("causal", "no"), ("scale", "1"), ("layout", None)):
        with pytest.raises(InputError, match=f"{name} is {value!r}: give"):
            fmha.attention(q, k, v, **{name: value})
    with pytest.raises(InputError, match="not contiguous"):
        fmha.kv_append(k_cache[:, :, :35], v_cache[:, :, :35], k, v, lengths, layout="bhsd")
