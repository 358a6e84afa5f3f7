"""attn_implementation="trt_fmha" against transformers' own attention."""

import importlib
from unittest import mock

import onnx
import pytest

from trt_fmha_plugin import InputError, UnavailableError
from trt_fmha_plugin.runtime.backends import open_runner

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", "5")
tiny = importlib.import_module("tests.torch.tiny_transformers")
fake = importlib.import_module("tests.torch.fake_kernels")
masks = importlib.import_module("trt_fmha_plugin.torch._transformers_masks")
forward = transformers.AttentionInterface()["trt_fmha"]


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("name", tiny.DECODERS | tiny.ENCODERS | tiny.OWN_ATTENTION)
def test_forward(name, padding):
    tiny.check_forward(name, padding)


@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
@pytest.mark.parametrize("name", tiny.DECODERS)
def test_steps_on_a_cache(name, cache):
    tiny.check_steps(name, cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache):
    ids, mask = tiny.tokens(2, 7, "left")
    options = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": cache}
    ours, eager, _ = (
        m.generate(ids, attention_mask=mask, **options) for m in tiny.models("gemma2")
    )
    assert torch.equal(ours, eager)


def test_packed_sequences_do_not_see_each_other():
    ids, _ = tiny.tokens(1, 9, None)
    inputs = {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]), "use_cache": False}
    tiny.assert_as_exact_as_eager(*(model(ids, **inputs)[0] for model in tiny.models("llama")))


def launches_without_a_dense_mask(name):
    dense = mock.patch.object(masks._LazyMask, "dense", side_effect=AssertionError)
    with fake.computing_launches() as launches, dense:
        tiny.check_forward(name, "right")
    return [len(inputs) for inputs in launches]


@pytest.mark.parametrize(("name", "inputs"), [("gemma2", 4), ("gpt_oss", 5), ("modernbert", 4)])
def test_a_layer_is_one_launch_and_no_dense_mask_is_built(on_fake_gpu, name, inputs):
    assert on_fake_gpu(launches_without_a_dense_mask, name) == [inputs] * 2


class ChangesItsMask(torch.nn.Module):
    def forward(self, x):
        mask = masks.create_mask(batch_size=1, q_length=6, kv_length=6, dtype=x.dtype)
        mask[..., 1] = -torch.inf
        return forward(self, x, x, x, mask)[0]


@pytest.mark.parametrize("how", ["eager", "export", "export for inference", "compile"])
def test_a_mask_that_the_model_changed_is_read(how):
    x, model = torch.randn(1, 2, 6, 16).half(), ChangesItsMask()
    if "export" in how:
        with torch.inference_mode("inference" in how):
            model = torch.export.export(model, (x,)).module()
    elif how == "compile":
        model = torch.compile(model, backend="aot_eager")
    visible = torch.ones(6, 6).tril().bool() & (torch.arange(6) != 1)
    wanted = torch.nn.functional.scaled_dot_product_attention(x, x, x, visible)
    torch.testing.assert_close(model(x), wanted.transpose(1, 2), rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("where", ["before", "inside"])
@pytest.mark.filterwarnings("ignore")
def test_a_compiled_layer_reads_the_changes_to_an_eager_mask(where):
    def layer(x, mask):
        if where == "inside":
            mask[..., 1] = -torch.inf
        return forward(None, x, x, x, mask)[0]

    x = torch.randn(1, 2, 6, 16).half()
    mask = masks.create_mask(batch_size=1, q_length=6, kv_length=6, dtype=x.dtype)
    if where == "before":
        mask[..., 1] = -torch.inf
    visible = torch.ones(6, 6).tril().bool() & (torch.arange(6) != 1)
    wanted = torch.nn.functional.scaled_dot_product_attention(x, x, x, visible)
    out = torch.compile(layer, backend="aot_eager")(x, mask)
    torch.testing.assert_close(out, wanted.transpose(1, 2), rtol=1e-3, atol=2e-3)


def test_transformers_4_is_refused():
    with (
        mock.patch("transformers.__version__", "4.57.1"),
        pytest.raises(UnavailableError, match="5 or later"),
    ):
        tiny.register_with_transformers()


def test_refusals():
    ours, _, _ = tiny.models("bert")
    ids, _ = tiny.tokens(1, 5, None)
    with pytest.raises(InputError, match="output_attentions"):
        ours(ids, output_attentions=True)
    with pytest.raises(InputError, match="has no gradient"):
        ours(ids)[0].sum().backward()
    with pytest.raises(InputError, match=r"model\.eval"):
        ours.train()(ids)
    with pytest.raises(InputError, match="float16"):
        ours.eval().float()(ids)
    x = torch.randn(1, 2, 6, 16).half()
    causal = masks.create_mask(batch_size=1, q_length=6, kv_length=6, dtype=x.dtype)
    for name in ("head_mask", "sinks", "indices", "block_indices", "cu_seq_lens_q"):
        for mask in (None, causal):
            with pytest.raises(InputError, match=name):
                forward(ours, x, x, x, mask, **{name: x})


class Outputs(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(ids, attention_mask=mask, use_cache=False)[0]


def test_compiles_as_one_graph():
    model, *others = map(Outputs, tiny.models("gemma2"))
    ids, mask = tiny.tokens(2, 9, "left")
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        tiny.assert_as_exact_as_eager(*(m(ids, mask)[mask.bool()] for m in (compiled, *others)))


@pytest.mark.parametrize(
    ("name", "attributes"),
    [("gemma2", {"causal": 1, "window_left": 3, "softcap": 1.0}), ("bert", {"causal": 0})],
)
@pytest.mark.filterwarnings("ignore")
def test_exports_to_plugin_nodes(name, attributes, tmp_path):
    pytest.importorskip("onnxscript")
    ours, *others = (Outputs(model).eval() for model in tiny.models(name))
    path, axes = tmp_path / "model.onnx", [{0: "batch", 1: "tokens"}] * 2
    torch.onnx.export(ours, tiny.tokens(2, 7, "right"), path, dynamic_shapes=axes, dynamo=True)
    model = onnx.load(path)
    nodes = [node for node in model.graph.node if node.domain == "trt.plugins"]
    assert [node.op_type for node in nodes] == ["FmhaAttention"] * 2
    first = {a.name: onnx.helper.get_attribute_value(a) for a in nodes[0].attribute}
    assert (attributes | {"inputs": b"q,k,v,key_mask"}).items() <= first.items()

    ids, mask = tiny.tokens(3, 20, "right")
    feed = {"ids": ids.numpy(), "mask": mask.numpy()}
    (out,) = open_runner(model, tmp_path, "cpu").run(feed).values()
    results = [torch.from_numpy(out), *(other(ids, mask) for other in others)]
    tiny.assert_as_exact_as_eager(*(result[mask.bool()] for result in results))
