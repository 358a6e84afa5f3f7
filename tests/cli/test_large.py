"""`rewrite` on models with external data, through the command line."""

import resource
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from trt_fmha_plugin import verify
from trt_fmha_plugin.cli.demo import demo_model
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.external_data import Extent
from trt_fmha_plugin.graph.onnx_io import load_model


@pytest.mark.parametrize("in_constant", [False, True])
def test_weights_past_2_gb_go_along_unread(cli, tmp_path, in_constant):
    """Saving failed at protobuf's limit after the editing was done (NVIDIA/TensorRT issue 2325)."""
    model, source, target = demo_model(), tmp_path / "in", tmp_path / "out"
    (table,) = (tensor for tensor in model.graph.initializer if tensor.name == "embeddings")
    source.mkdir()
    target.mkdir()
    with (source / "weights").open("wb") as file:  # Sparse, so that the test is quick.
        file.write(table.raw_data)
        table.dims[0] = 2_200_000
        file.seek(4 * np.prod(table.dims) - 3)
        file.write(b"end")
    table.ClearField("raw_data")
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="weights")
    if in_constant:
        model.graph.node.insert(0, helper.make_node("Constant", [], [table.name], value=table))
        model.graph.initializer.remove(table)
    (source / "model.onnx").write_bytes(model.SerializeToString())

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    outcome = cli("rewrite", source / "model.onnx", "-o", target / "fused.onnx", "--strict")
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < max(before + 200_000, 2**20)  # kB

    assert "2 of 2" in outcome.out
    shutil.rmtree(source)
    tensors = protos.all_tensors(load_model(target / "fused.onnx"))
    extent = Extent.of(next(t for t in tensors if t.name == "embeddings"), target)
    data = np.memmap(extent.path, mode="r", offset=extent.offset, shape=extent.length)
    (small,) = (t.raw_data for t in demo_model().graph.initializer if t.name == "embeddings")
    assert extent.length > 2**31
    assert (bytes(data[: len(small)]), bytes(data[-3:])) == (small, b"end")


def test_rewriting_again_and_in_place_grows_and_harms_nothing(cli, tmp_path):
    """Saving appended to an existing data file (onnx/onnx issue 6655)."""
    source, output, weights = (tmp_path / name for name in ("a.onnx", "b.onnx", "a.onnx.data"))
    onnx.save(demo_model(), source, save_as_external_data=True, location=weights.name)
    before = weights.read_bytes()

    def sizes_after(*pairs):
        for given, written in pairs:
            assert cli("rewrite", given, "-o", written, "--strict").status == 0
        return {path.name: path.stat().st_size for path in tmp_path.iterdir()}

    assert sizes_after((source, output)) == sizes_after((source, output))
    assert sizes_after((source, source)) == sizes_after((source, source), (output, output))
    assert weights.read_bytes() == before
    for path in (source, output):
        assert verify(demo_model(), path, shapes="*:2x9", backend="cpu")
