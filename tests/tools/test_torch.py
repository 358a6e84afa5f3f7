"""trt_fmha_plugin.torch on the CPU: eagerly, traced, and through both exporters."""

import importlib
from pathlib import Path

import onnx
import pytest

from trt_fmha_plugin import InputError
from trt_fmha_plugin.backends import open_runner

torch = pytest.importorskip("torch")
fmha = importlib.import_module("trt_fmha_plugin.torch")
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


def test_refusals():
    k_cache, v_cache, q, k, v, lengths, _ = arguments(2, 3)
    with pytest.raises(InputError, match="cast it to float16"):
        fmha.attention(q.float(), k, v, layout="bhsd")
    with pytest.raises(InputError, match="'kv_lengths' has the shape"):
        fmha.attention(q, k, v, layout="bhsd", kv_lengths=lengths[:1])
    with pytest.raises(InputError, match="kv_lengths is a list"):
        fmha.attention(q, k, v, layout="bhsd", kv_lengths=[3, 3])
    for name, value in (("window_left", 2.5), ("causal", "no"), ("scale", "1"), ("layout", None)):
        with pytest.raises(InputError, match=f"{name} is {value!r}: give"):
            fmha.attention(q, k, v, **{name: value})
    with pytest.raises(InputError, match="not contiguous"):
        fmha.kv_append(k_cache[:, :, :35], v_cache[:, :, :35], k, v, lengths, layout="bhsd")


def test_generation_example(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("onnxscript")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "models")
    example = importlib.import_module("generate_paged")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=99,
        hidden_size=48,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=3,
        num_key_value_heads=1,
        initializer_range=0.2,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    for step in (None, example.exported_step(model, tmp_path / "step.onnx", "cpu")):
        _, error = example.generate(model, [[1], list(range(14))], 6, step)
        assert error < example.LIMIT
