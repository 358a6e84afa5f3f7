"""scaled_dot_product_attention against PyTorch's, on the CPU and on the fake driver."""

import importlib

import onnx
import pytest

from trt_fmha_plugin import InputError
from trt_fmha_plugin.runtime.backends import open_runner

torch = pytest.importorskip("torch")
sdpa = importlib.import_module("trt_fmha_plugin.torch").scaled_dot_product_attention
cases = importlib.import_module("tests.torch.sdpa_cases")
fake = importlib.import_module("tests.torch.fake_kernels")
theirs = torch.nn.functional.scaled_dot_product_attention
CLOSE = {"rtol": 1e-3, "atol": 2e-3}


def parts(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape).half() for shape in shapes or (cases.Q, cases.K, cases.K)]


@pytest.mark.parametrize("name", cases.CASES)
def test_matches_pytorch(name):
    cases.check(name)
    cases.check(name, torch.bfloat16, tokens_first=True)


def check_on_the_route_of_the_gpu(name):
    with fake.computing_launches() as launches:
        for tokens_first in (False, False, True, True):
            cases.check(name, tokens_first=tokens_first)
    return len(launches)


@pytest.mark.parametrize("name", cases.CASES)
def test_matches_pytorch_on_the_route_of_the_gpu(on_fake_gpu, name):
    assert on_fake_gpu(check_on_the_route_of_the_gpu, name) >= 4


def launch_on_one_projection():
    (packed,) = parts((2, 7, 3, 4, 16))
    q, k, v = packed.permute(2, 0, 3, 1, 4)
    with fake.computing_launches() as launches:
        out = sdpa(q, k, v)
    torch.testing.assert_close(out, theirs(q, k, v), **CLOSE)
    return launches, packed.data_ptr(), out.transpose(1, 2).is_contiguous()


def test_slices_of_one_projection_are_read_in_place(on_fake_gpu):
    launches, address, is_tokens_first = on_fake_gpu(launch_on_one_projection)
    assert launches == [[address]] and is_tokens_first


def test_takes_the_arguments_in_pytorchs_order():
    q, k, v = parts()
    out = sdpa(q, k, v, None, 0.0, True)
    assert out.is_contiguous()
    torch.testing.assert_close(out, theirs(q, k, v, None, 0.0, True), **CLOSE)


def test_a_mask_and_is_causal_both_apply():
    q, k, v = parts()
    mask = torch.rand(5, 9) < 0.7
    wanted = theirs(q, k, v, mask.tril())
    torch.testing.assert_close(sdpa(q, k, v, mask, is_causal=True), wanted, **CLOSE)


def test_follows_autocast():
    given = [x.float() for x in (*parts(), torch.randn(5, 9))]
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(sdpa(*given), theirs(*given), **CLOSE)


def test_refusals():
    q, k, v = parts()
    two_heads = {"key": k[:, :2], "value": v[:, :2]}
    wide = dict(zip(("query", "key", "value"), parts(*[(1, 1, 4, 520)] * 3), strict=True))
    for message, changes in (
        ("dropout is 0.1", {"dropout_p": 0.1}),
        ("float32, float16 and float16", {"query": q.float()}),
        ("bfloat16", {"value": v.bfloat16()}),
        ("mask is int64", {"attn_mask": torch.ones(5, 9).long()}),
        ("attn_mask has the shape", {"attn_mask": torch.ones(2, 9).bool()}),
        ("attn_mask has the shape", {"attn_mask": torch.ones(3, 2, 4, 5, 9).bool()}),
        ("CausalBias of 5 x 8", {"attn_mask": cases.causal_lower_right(5, 8)}),
        ("enable_gqa", two_heads),
        ("enable_gqa", {"key": k[:, :3], "value": v[:, :3], "enable_gqa": True}),
        (r"\[..., S, Ev\]", {"value": v[:, :, :8]}),
        ("key is a list", {"key": []}),
        ("nested", {"query": torch.nested.nested_tensor(list(q), layout=torch.jagged)}),
        ("520", wide),
    ):
        with pytest.raises(InputError, match=message):
            sdpa(**{"query": q, "key": k, "value": v} | changes)


def refuses_gradients():
    q, k, v = parts()
    bias = torch.zeros(5, 9, requires_grad=True)
    for given in ((q.clone().requires_grad_(), k, v), (q, k, v, bias)):
        with pytest.raises(InputError, match="has no gradient"):
            sdpa(*given).sum().backward()
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(InputError, match="has no gradient"):
        sdpa(forward_ad.make_dual(q, q.clone()), k, v)


def refuses_gradients_on_the_route_of_the_gpu():
    with fake.cpu_tensors_on_the_gpu():
        refuses_gradients()


def test_gradients_are_refused(on_fake_gpu):
    refuses_gradients()
    on_fake_gpu(refuses_gradients_on_the_route_of_the_gpu)


class Block(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, mask):
        q, k = (x.view(*x.shape[:2], x.shape[2] // 16, 16).transpose(1, 2) for x in (q, k))
        out = self.function(q, k, k, mask[:, None], enable_gqa=True)
        return out + self.function(q, k, k, is_causal=True, enable_gqa=True)


def block_inputs(batch, queries, keys):
    q, k = parts((batch, queries, 64), (batch, keys, 32))
    return q, k, torch.rand(batch, queries, keys) < 0.7


def test_compiles_as_one_graph():
    compiled = torch.compile(Block(sdpa), fullgraph=True, dynamic=True, backend="aot_eager")
    for given in (block_inputs(2, 3, 5), block_inputs(3, 7, 6)):
        assert torch.equal(compiled(*given), Block(sdpa)(*given))


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_an_export_serves_other_sizes(dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    axes = {"q": {0: "b", 1: "s"}, "k": {0: "b", 1: "t"}, "mask": {0: "b", 1: "s", 2: "t"}}
    path, dynamic = tmp_path / "block.onnx", {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    # A trace must not learn from the sizes of its example, even where they are 1.
    example = block_inputs(2, 3, 5) if dynamo else block_inputs(1, 1, 5)
    torch.onnx.export(
        Block(sdpa).eval(), example, path, input_names=list(axes), dynamo=dynamo, **dynamic
    )
    model = onnx.load(path)
    assert [node.op_type for node in model.graph.node].count("FmhaAttention") == 2
    for given in (block_inputs(3, 7, 40), block_inputs(1, 1, 2)):
        feed = {name: x.numpy() for name, x in zip(axes, given, strict=True)}
        (out,) = open_runner(model, tmp_path, "cpu").run(feed).values()
        torch.testing.assert_close(
            torch.from_numpy(out), Block(theirs)(*given), rtol=2e-3, atol=4e-3
        )


def test_an_export_refuses_what_no_engine_would_build():
    class Wide(torch.nn.Module):
        def forward(self, x):
            return sdpa(x, x, x)

    with pytest.raises(InputError, match="520"):
        torch.export.export(Wide(), tuple(parts((1, 1, 4, 520))))
