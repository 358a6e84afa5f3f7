"""`bench --model` gives the plugin and the peers the same problem, and can tell a wrong result.

The expanded node stands in for the kernels.
"""

import dataclasses

import numpy as np
import pytest

from tests import problems
from trt_fmha_plugin.bench import tracing
from trt_fmha_plugin.graph.onnx_io import save_model
from trt_fmha_plugin.ops.forms import FORMS
from trt_fmha_plugin.ops.operators import FP8, AttentionSpec
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.expand import expand_model

torch = pytest.importorskip("torch")

from trt_fmha_plugin.bench.model_inputs import ModelInputs  # noqa: E402
from trt_fmha_plugin.bench.reference import attend  # noqa: E402


def node_model(spec, arrays):
    types = spec.output_types(arrays[spec.inputs[0]].dtype.name)
    outputs = [problems.value(name, np.dtype(dtype)) for name, dtype in types.items()]
    node = problems.attention_node(spec, spec.inputs, [output.name for output in outputs])
    inputs = [problems.value(name, x.dtype, x.shape) for name, x in arrays.items()]
    return problems.model_of([node], inputs, outputs)


@pytest.fixture
def traced(tmp_path):
    def trace(model, feed):
        save_model(model, tmp_path / "node.onnx")
        np.savez(
            tmp_path / "in.npz",
            **{n: x.astype("f") if x.dtype.kind == "V" else x for n, x in feed.items()},
        )
        [call], _ = tracing.trace(tmp_path / "node.onnx", None, tmp_path / "in.npz")
        return ModelInputs(call, "cpu")

    return trace


def plugin_result(inputs, **changes):
    """Written where the plugin would write it: from each output's address on."""
    arrays = {
        name: x.double().numpy().astype(str(x.dtype).removeprefix("torch."))
        for name, x in inputs.tensors(*inputs.caches[-1]).items()
    }
    model = node_model(dataclasses.replace(inputs.spec, **changes), arrays)
    results, outputs = CpuSession(expand_model(model)).run(arrays), inputs.outputs()
    assert [x.numel() for x in outputs] == [x.size for x in results.values()]
    for output, result in zip(outputs, results.values(), strict=True):
        output.as_strided([output.numel()], [1]).copy_(torch.tensor(result.astype("f")).flatten())
    return outputs[0]


def peer_result(inputs):
    """From nothing but what the peers read."""
    w, (k, v) = inputs.workload, inputs.caches[-1]
    spec = AttentionSpec(
        num_heads=w.q_heads,
        num_kv_heads=w.kv_heads,
        head_size=w.head_dim,
        v_head_size=w.value_size,
        scale=w.head_dim**-0.5,
        causal=w.causal,
        window_left=w.window or -1,
        window_right=w.window or -1,
        softcap=w.softcap,
    )
    assert w.bias == ("bias" in inputs.extras)
    lengths = {} if inputs.lengths is None else {"kv_lengths": inputs.lengths}
    return attend(spec, {"q": inputs.q, "k": k, "v": v, **lengths, **inputs.extras}).out


def check(inputs):
    assert inputs.error(plugin_result(inputs), gain=1) <= 1
    if not inputs.withheld:
        assert inputs.error(peer_result(inputs), gain=1) <= 4  # the limit of a peer


@pytest.mark.parametrize("seed", range(80))
def test_random_node(traced, seed):
    problem, opset = problems.random_problem(seed)
    if "bias" in problem.extras:
        problem.extras["bias"] = problem.extras["bias"].astype(np.float32)
    check(traced(problem.model(opset), problem.feed()))


def paged(form, ragged, tree):
    rng = np.random.default_rng(0)
    pool, options = np.zeros((11, 8, 2, 16), np.float16), {"v_head_size": 16}
    arrays = {"q": np.zeros((7, 4, 16) if ragged else (3, 2, 4, 16), np.float16)}
    if form == "separate":
        arrays |= {"k": pool, "v": pool.swapaxes(1, 2)}
        options["v_layout"] = "bhsd"
    elif form == "packed":
        arrays["kv"] = np.stack([pool, pool], 1)
        options["k_layout"] = "bpshd"
    else:
        arrays["k"] = pool
        options["v_head_size"] = 8
    arrays["page_table"] = rng.permutation(11)[:9].reshape(3, 3).astype(np.int32)
    arrays["page_table"][1, 1:] = 10**9
    arrays["kv_lengths"] = np.array([20, 3, 9], np.int32)
    if ragged:
        arrays["q_offsets"] = np.array([0, 5, 5, 6], np.int32)
        options |= {"q_layout": "shd", "out_layout": "shd"}
    if tree:
        arrays["tree_mask"] = np.array([[[1], [2]]], np.int32)
    sizes = {"num_heads": 4, "num_kv_heads": 2, "head_size": 16}
    spec = AttentionSpec(inputs=tuple(arrays), scale=1, causal=not tree, **sizes, **options)
    return node_model(spec, arrays), arrays


@pytest.mark.parametrize("form", ["separate", "packed", "latent"])
@pytest.mark.parametrize(("ragged", "tree"), [(False, False), (True, False), (False, True)])
def test_paged_node(traced, form, ragged, tree):
    inputs = traced(*paged(form, ragged, tree))
    assert len({k.data_ptr() for k, _ in inputs.caches}) > 1
    check(inputs)
    assert inputs.error(plugin_result(inputs, window_left=1), gain=1) > 10


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("e4m3", {"out_type": "e4m3", "out_layout": "bhsd"}),
        ("e4m3-cache", {"pages": True, "k_scale": 1e-3}),
        ("fp16-e2m1-cache", {"out_type": "e2m1", "out_layout": "sb(hd)", "output_lse": True}),
        ("e2m1-cache", {"pages": True, "v_head_size": 64}),
        ("blocks", {"q_block": 2, "k_block": 4, "v_block": 8}),
        ("on-the-fly", {}),
    ],
)
def test_quantised_node(traced, dtype, options):
    form, options = FORMS[dtype], {"v_head_size": 128, **options}
    shapes = {"q": (3, 5, 4, 128), "k": (3, 8, 2, 128), "kv_lengths": (3,), "v_scale": (1,)}
    shapes |= {"v": shapes["k"]} if options["v_head_size"] == 128 else {}
    shapes |= {"page_table": (3, 2)} if options.pop("pages", False) else {}
    sizes = {"num_heads": 4, "num_kv_heads": 2, "head_size": 128}
    spec, shapes = form.convert(AttentionSpec(scale=1, **sizes, **options), shapes)
    types = dict(zip("qkv", form.types.values(), strict=True))
    types |= {"kv_lengths": "int32", "page_table": "int32", "v_scale": "f"}
    scales = "f" if form.has_blocks else FP8
    arrays = {name: np.ones(shape, types.get(name, scales)) for name, shape in shapes.items()}
    arrays["kv_lengths"][:] = 8, 3, 6
    inputs = traced(node_model(spec, arrays), arrays)
    assert inputs.workload.dtype == dtype
    assert inputs.error(plugin_result(inputs), gain=1) <= 1
    assert inputs.error(plugin_result(inputs, window_left=1), gain=1) > 5


def test_int8_node(traced):
    problem = problems.make_problem(np.random.default_rng(0), np.int8, out_scale=0.37)
    inputs = traced(problem.model(), problem.feed())
    assert inputs.error(plugin_result(inputs), gain=1) <= 1


@pytest.mark.parametrize(
    ("mask", "options", "lengths", "flags"),
    [
        ([[1, 1, 1], [1, 1, 1]], {"causal": True}, None, (True, 0, False)),
        ([[1, 1, 1], [1, 1, 0]], {}, [3, 2], (False, 0, False)),
        ([[1, 1, 1], [0, 1, 1]], {}, None, (False, 0, True)),
        ([[1, 1, 1], [1, 1, 0]], {"causal": True}, None, (True, 0, True)),
        ([[1, 1, 1]], {"causal": True, "alignment": "top_left"}, None, (True, 0, False)),
        ([[1, 1, 1]], {"window_left": 1, "window_right": 1}, None, (False, 1, False)),
        ([[1, 1, 1]], {"window_left": 1}, None, (False, 0, True)),
    ],
)
def test_peers_get_their_fastest_form(traced, mask, options, lengths, flags):
    extras = {"key_mask": np.array(mask, np.int32)}
    rng = np.random.default_rng(0)
    problem = problems.make_problem(rng, queries=3, keys=3, extras=extras, **options)
    inputs = traced(problem.model(), problem.feed())
    assert (inputs.workload.causal, inputs.workload.window, inputs.workload.bias) == flags
    assert (None if inputs.lengths is None else inputs.lengths.tolist()) == lengths
    check(inputs)
