"""Deep models, and weights beyond protobuf's limit. `pytest -s` prints the measurements."""

import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests import corpus
from trt_fmha_plugin import rewrite
from trt_fmha_plugin.graph.onnx_io import load_model, read_tensor

from .building import BOOL, HALF, INF, Graph
from .checks import assert_same, plugin_nodes

MARK = np.arange(1, 65, dtype=np.float16)
# The peak that a child reports by getrusage includes its parent's at the fork.
MEASURE = """
import re, sys, trt_fmha_plugin
trt_fmha_plugin.rewrite(sys.argv[1], sys.argv[2], strict=True)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def stacked(layers):
    """Copies of a TorchScript export of two layers, each reading the one before."""
    source = corpus.model("llama_ts17_eager_fp16")
    graph, nodes = source.graph, list(source.graph.node)
    embedded = next(n for n in nodes if n.op_type == "Gather" and "embed_tokens" in n.input[0])
    inner = [node for node in nodes if "/layers." in node.name]
    last = next(node for node in reversed(inner) if node.op_type == "Add").output[0]
    previous = last
    for copy in range(1, layers // 2):
        names = {name: f"{name}/{copy}" for node in inner for name in node.output}
        names[embedded.output[0]] = previous
        for node in inner:
            added = graph.node.add()
            added.CopyFrom(node)
            added.name += f"/{copy}"
            for field in (added.input, added.output):
                field[:] = [names.get(name, name) for name in field]
        previous = names[last]
    graph.output.append(helper.make_tensor_value_info(previous, HALF, None))
    return source


def test_time_is_linear_in_the_layers():
    seconds = {}
    for layers in (2, 12, 120):
        model, start = stacked(layers), time.process_time()
        assert len(plugin_nodes(rewrite(model).model)) == layers
        seconds[layers] = time.process_time() - start
        print(f"{layers} layers, {len(model.graph.node)} nodes: {seconds[layers]:.1f} s")
    assert seconds[120] < 20 * seconds[12]


def write_decoder(path, layers, width, inner, as_nodes=False):
    """FP16 weights in a sparse file, each starting with MARK. Returns their size."""
    g, size = Graph(dtype=HALF), 0

    def times_weight(x, *shape):
        nonlocal size
        tensor = TensorProto(name=f"weight_{size}", data_type=HALF, dims=shape)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": "weights", "offset": size}.items():
            tensor.external_data.add(key=key, value=str(value))
        file.seek(size)
        file.write(MARK.tobytes())
        size += 2 * shape[0] * shape[1]
        g.stored += [] if as_nodes else [tensor]
        return g.MatMul(x, g.Constant(value=tensor) if as_nodes else tensor.name)

    with path.with_name("weights").open("wb") as file:
        x, seen = g.input("x", ["B", "S", width]), g.per_key(g.mask(dtype=BOOL))
        for _ in range(layers):
            q, k, v = (g.split(times_weight(x, width, width), width // 128, 128) for _ in "qkv")
            x = times_weight(g.merge(g.weigh(g.Where(seen, g.scores(q, k), -INF), v)), width, width)
            x = times_weight(g.Mul(*(times_weight(x, width, inner) for _ in "ab")), inner, width)
        file.truncate(size)
    onnx.save(g.model(x), path)
    return size


@pytest.mark.parametrize(
    ("layers", "inner", "as_nodes"), [(35, 11008, False), (1, 90000, False), (1, 90000, True)]
)
def test_weights_beyond_2_gb_are_not_loaded(layers, inner, as_nodes, tmp_path):
    source, output = tmp_path / "model.onnx", tmp_path / "elsewhere" / "fused.onnx"
    output.parent.mkdir()
    size, start = write_decoder(source, layers, 4096, inner, as_nodes), time.monotonic()
    peak = 1024 * int(subprocess.check_output([sys.executable, "-c", MEASURE, source, output]))
    seconds = time.monotonic() - start
    print(f"{size / 2e9:.1f}B parameters: {seconds:.1f} s, {peak / 1e9:.2f} GB")
    assert size > 2.1e9
    assert seconds < 60
    assert peak < 2e9

    source.with_name("weights").unlink()
    fused = load_model(output)
    assert len(plugin_nodes(fused)) == layers
    stored = [*fused.graph.initializer, *(a.t for n in fused.graph.node for a in n.attribute)]
    square = [tensor for tensor in stored if tensor.dims == [4096, 4096]]
    assert (read_tensor(square[-1], output.parent)[0, :64] == MARK).all()


def test_saving_again_and_onto_the_source(tmp_path):
    name, source, output = "bert_dy18_sdpa", tmp_path / "model.onnx", tmp_path / "fused.onnx"
    onnx.save(corpus.model(name), source, save_as_external_data=True, location="weights")
    weights = (tmp_path / "weights").read_bytes()
    for target in (output, source):
        sizes = []
        for _ in range(2):
            rewrite(source, target, strict=True)
            sizes.append({path.name: path.stat().st_size for path in tmp_path.iterdir()})
        assert sizes[0] == sizes[1]
        assert (tmp_path / "weights").read_bytes() == weights
        assert_same(corpus.model(name), onnx.load(target), corpus.feeds(name))
