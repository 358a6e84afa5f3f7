"""use_in_diffusers against diffusers' own attention."""

import copy
import importlib

import onnx
import pytest

from trt_fmha_plugin import InputError
from trt_fmha_plugin.runtime.backends import open_runner

torch = pytest.importorskip("torch")
diffusers = pytest.importorskip("diffusers")
tiny = importlib.import_module("tests.torch.tiny_diffusers")
fake = importlib.import_module("tests.torch.fake_kernels")
use_in_diffusers = importlib.import_module("trt_fmha_plugin.torch").use_in_diffusers


@torch.no_grad()
def count_launches(make):
    """With the hooks, with them added twice, and without them."""
    model, inputs, check = tiny.prepare(make)
    counts = []
    for enabled in (True, False, None):
        with fake.computing_launches() as launches:
            check(model(**inputs)[0])
        counts.append(len(launches))
        use_in_diffusers(model, bool(enabled))
    return counts


@pytest.mark.parametrize("make", tiny.MODELS)
def test_each_attention_is_one_launch_until_it_is_undone(on_fake_gpu, make):
    assert on_fake_gpu(count_launches, make) == [2, 2, 0]


@torch.no_grad()
def test_compiles_as_one_graph():
    model, inputs, check = tiny.prepare(tiny.flux)
    ours = []

    def backend(graph, _):
        ours.append(graph.code.count("trt_fmha_plugin_torch__sdpa_scaled_dot_product_attention("))
        return graph

    check(torch.compile(model, fullgraph=True, backend=backend)(**inputs)[0])
    assert ours == [2]


@pytest.mark.parametrize("make", tiny.MODELS)
@pytest.mark.filterwarnings("ignore")
def test_exports_to_plugin_nodes(make, tmp_path):
    pytest.importorskip("onnxscript")
    model, inputs, check = tiny.prepare(make)
    path = tmp_path / "model.onnx"
    torch.onnx.export(model, (), path, kwargs=inputs | {"return_dict": False}, dynamo=True)
    exported = onnx.load(path)
    kinds = [node.op_type for node in exported.graph.node]
    assert kinds.count("FmhaAttention") == 2 and "Softmax" not in kinds
    feed = {value.name: inputs[value.name].numpy() for value in exported.graph.input}
    (out,) = open_runner(exported, tmp_path, "cpu").run(feed).values()
    check(torch.from_numpy(out))


def test_a_refusal_leaves_pytorchs_function_as_it_was():
    model, inputs, _ = tiny.prepare(tiny.unet)
    with pytest.raises(InputError, match="float16"):
        model.float()(**tiny.cast(inputs, "cpu", torch.float32))
    x = torch.ones(1, 1, 2, 8)
    assert torch.equal(torch.nn.functional.scaled_dot_product_attention(x, x, x), x)


def test_anything_without_attention_is_refused():
    for model in (diffusers.DDPMScheduler(), torch.nn.Linear(2, 2)):
        with pytest.raises(InputError, match="unet or transformer"):
            use_in_diffusers(model)


@torch.no_grad()
def test_a_copy_never_uses_the_originals_weights():
    model, inputs, check = tiny.prepare(tiny.flux)
    with pytest.raises(InputError, match="enabled=False"):
        copy.deepcopy(model)
    use_in_diffusers(model, enabled=False)
    other = copy.deepcopy(model)
    use_in_diffusers(other)
    for weight in model.parameters():
        weight.zero_()
    check(other(**inputs)[0])
