import errno
import os
import random
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests import corpus
from tests.problems import BF16, constant, in_function, in_if, model_of, value
from trt_fmha_plugin import InputError
from trt_fmha_plugin.cli.demo import demo_model
from trt_fmha_plugin.files import load_arrays, save_arrays
from trt_fmha_plugin.graph import external_data, onnx_io, protos
from trt_fmha_plugin.graph.onnx_io import load_model, read_tensor, save_model
from trt_fmha_plugin.runtime.model_cpu import CpuSession

SIZE = 1 << 16
WEIGHTS = np.random.default_rng(0).standard_normal((4, SIZE)).astype(np.float32)


def weighted_model():
    """Adds weights from an initializer, and from Constants in the graph, a body and a function."""

    def add(model, index):
        model.graph.node[-1].output[0] = f"sum{index}"
        model.graph.node.append(constant(f"w{index}", WEIGHTS[index]))
        model.graph.node.append(helper.make_node("Add", [f"sum{index}", f"w{index}"], ["out"]))
        return model

    start = helper.make_node("Identity", ["x"], ["out"])
    model = model_of([start], [value("x", "f", [SIZE])], [value("out", "f", [SIZE])])
    model = add(in_function(add(in_if(add(model, 1)), 2)), 3)
    model.graph.node[0].input[0] = "first"
    model.graph.node.insert(0, helper.make_node("Add", ["x", "w0"], ["first"]))
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS[0], "w0"))
    return model


@pytest.fixture
def source(tmp_path):
    """A model with 1 MB of external data, in a folder with a space and an accent."""
    path = tmp_path / "mes modèles" / "model.onnx"
    path.parent.mkdir()
    model = weighted_model()
    with path.with_name("model.onnx.data").open("wb") as file:
        for tensor in protos.all_tensors(model):
            if tensor.dims == [SIZE]:
                external_data.append(tensor, None, file, "model.onnx.data")
    path.write_bytes(model.SerializeToString())
    return path


def assert_sound(path):
    result = CpuSession(load_model(path), path.parent).run({"x": np.zeros(SIZE, np.float32)})
    np.testing.assert_allclose(result["out"], WEIGHTS.sum(0), atol=1e-5)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def resave(path, output):
    save_model(load_model(path), output, source_dir=path.parent)


def edit_data(path, **entries):
    model = load_model(path)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def test_external_data_is_read_only_on_request(source):
    model = load_model(source)
    assert model.ByteSize() < 4096
    np.testing.assert_array_equal(
        read_tensor(model.graph.initializer[0], source.parent), WEIGHTS[0]
    )
    assert model == load_model(source)
    with pytest.raises(InputError, match="pass the model's path"):
        read_tensor(model.graph.initializer[0], None)


@pytest.mark.parametrize("dtype", [BF16, helper.tensor_dtype_to_np_dtype(TensorProto.INT4), bool])
def test_narrow_external_types(tmp_path, dtype):
    array = np.array([1, 0, 3]).astype(dtype)
    tensor = numpy_helper.from_array(array)
    with (tmp_path / "data").open("wb") as file:
        external_data.append(tensor, None, file, "data")
    assert read_tensor(tensor, tmp_path).tolist() == array.tolist()


def test_copy_stands_alone_and_leaves_the_model_unchanged(source, tmp_path):
    model = load_model(source)
    save_model(model, tmp_path / "out.onnx", source_dir=source.parent)
    assert model == load_model(source)
    shutil.rmtree(source.parent)
    assert_sound(tmp_path / "out.onnx")
    assert len(onnx.load(tmp_path / "out.onnx").graph.initializer[0].raw_data) == 4 * SIZE


def test_copy_without_kernel_support(source, tmp_path, monkeypatch):
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    resave(source, tmp_path / "out.onnx")
    assert_sound(tmp_path / "out.onnx")


def test_saving_again_and_in_place_changes_no_byte(source):
    """onnx.save appends to an existing data file (onnx/onnx issue 6655)."""
    before, output = contents(source.parent), source.with_name("out.onnx")
    resave(source, output)
    once = contents(source.parent)
    assert once.keys() - before.keys() == {"out.onnx", "out.onnx.data"}
    for pair in ((source, output), (output, output), (source, source)):
        resave(*pair)
        assert contents(source.parent) == once | before
    assert_sound(output)


def test_data_of_a_renamed_source_survives_taking_its_old_name(source):
    backup = source.rename(source.with_name("backup.onnx"))
    model = load_model(backup)
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(WEIGHTS[0], "w0"))
    save_model(model, source, source_dir=source.parent)
    assert_sound(backup)
    assert_sound(source)


def test_output_may_not_be_the_data_file(source):
    with pytest.raises(InputError, match="also an input"):
        resave(source, source.with_name("model.onnx.data"))
    assert_sound(source)


def test_inline_weights_move_out_at_the_limit(tmp_path, monkeypatch):
    model, path = weighted_model(), tmp_path / "out.onnx"
    model.graph.initializer[0].CopyFrom(
        helper.make_tensor("w0", TensorProto.FLOAT, [SIZE], WEIGHTS[0])
    )
    save_model(model, path)
    assert list(contents(tmp_path)) == ["out.onnx"]
    monkeypatch.setattr(onnx_io, "_MAX_INLINE_BYTES", WEIGHTS.nbytes - 1)
    save_model(model, path)
    assert path.stat().st_size < 4096
    assert_sound(path)


@pytest.mark.parametrize("in_constant", [False, True])
def test_more_than_4_gb_is_streamed(tmp_path, in_constant):
    """Saving fails at protobuf's 2 GB if the weights are loaded (NVIDIA/TensorRT issue 2325)."""
    size = 2**32 + 4096
    tensor = TensorProto(name="w", data_type=TensorProto.UINT8, dims=[size], data_location=1)
    tensor.external_data.add(key="location", value="weights")
    with (tmp_path / "weights").open("wb") as file:  # Sparse, so that the test is quick.
        file.write(b"start")
        file.seek(size - 3)
        file.write(b"end")
    nodes = [helper.make_node("Constant", [], ["w"], value=tensor)] * in_constant
    nodes.append(helper.make_node("Identity", ["w"], ["out"]))
    model = model_of(nodes, [], [value("out", "B")], initializers=[tensor] * (not in_constant))
    (tmp_path / "big.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "other").mkdir()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    resave(tmp_path / "big.onnx", tmp_path / "other" / "out.onnx")
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000  # kB
    load_model(tmp_path / "other" / "out.onnx")
    data = np.memmap(tmp_path / "other" / "out.onnx.data", mode="r")
    assert (len(data), bytes(data[:5]), bytes(data[-3:])) == (size, b"start", b"end")


def test_failed_write_keeps_the_old_output(source, tmp_path):
    """The operating system refuses to grow a file past a limit, as on a full disk."""
    folder = tmp_path / "out"
    folder.mkdir()
    resave(source, folder / "out.onnx")
    before = contents(folder)
    result = subprocess.run(
        [
            sys.executable,
            "-B",
            "-m",
            "trt_fmha_plugin",
            "expand",
            source,
            "-o",
            folder / "out.onnx",
        ],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)),
        cwd=Path(onnx_io.__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert os.strerror(errno.EFBIG) in result.stderr
    assert contents(folder) == before


def test_lack_of_space_is_found_before_copying(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(InputError, match="no space"):
        resave(source, tmp_path / "out.onnx")
    assert list(tmp_path.iterdir()) == [source.parent]


def test_output_must_be_a_plain_file_in_a_folder(source, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in (("pipe", "plain file"), (".", "plain file"), ("no/x", "does not exist")):
        with pytest.raises(InputError, match=message):
            resave(source, tmp_path / name)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"plain text\n" * 9, "not an ONNX model"),
        (b"\x08\x07", "not an ONNX model"),
        (b"version https://git-lfs", "git lfs pull"),
    ],
)
def test_other_files_are_refused(tmp_path, data, message):
    (tmp_path / "x.onnx").write_bytes(data)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "x.onnx")


def test_damaged_files_load_or_raise_input_error(tmp_path):
    data, path, rng = corpus.path("bare_causal_ts14").read_bytes(), tmp_path / "x", random.Random(0)
    for end in range(1, len(data) - 8, 37):
        path.write_bytes(data[:end])
        with pytest.raises(InputError, match="truncated"):
            load_model(path)
    refused = 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            load_model(path)
        except InputError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.bin"}, "is missing"),
        ({"location": "../outside.bin"}, "leaves the model's folder"),
        ({"location": "link.bin"}, "leaves the model's folder"),
        ({"offset": "-8"}, "wrong offset"),
        ({"offset": "x"}, "wrong offset"),
        ({"length": "12"}, "wrong offset or length"),
        ({"offset": str(10**12)}, "truncated"),
    ],
)
def test_bad_external_data(source, tmp_path, entries, message):
    shutil.copy(source.with_name("model.onnx.data"), tmp_path / "outside.bin")
    source.with_name("link.bin").symlink_to(tmp_path / "outside.bin")
    edit_data(source, **entries)
    with pytest.raises(InputError, match=message):
        load_model(source)


def test_absolute_data_path_is_refused(source):
    edit_data(source, location=str(source.with_name("model.onnx.data")))
    with pytest.raises(InputError, match="leaves the model's folder"):
        load_model(source)


def test_links_of_a_download_cache_are_followed(source, tmp_path):
    (tmp_path / "blobs").mkdir()
    for index, path in enumerate(list(source.parent.iterdir())):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(index)))
    assert_sound(source)


def load_nodes(tmp_path, *nodes, functions=()):
    nodes = [helper.make_node(op, [x], [y], domain=domain) for domain, op, x, y in nodes]
    model = model_of(nodes, [value("x", "f")], [value("out", "f")], functions=functions)
    (tmp_path / "x.onnx").write_bytes(model.SerializeToString())
    return load_model(tmp_path / "x.onnx")


def test_graph_structure(tmp_path):
    model = load_nodes(tmp_path, ("", "Abs", "a", "out"), ("", "Neg", "x", "a"))
    assert [node.op_type for node in model.graph.node] == ["Neg", "Abs"]
    for nodes, message in (
        ([("", "Abs", "a", "out"), ("", "Neg", "out", "a")], "cycle"),
        ([("", "Abs", "a", "out")], "nothing produces"),
        ([("", "Abs", "x", "a")], "nothing produces the output"),
        ([("", "Abs", "x", "out"), ("", "Neg", "x", "out")], "two nodes write"),
    ):
        with pytest.raises(InputError, match=message):
            load_nodes(tmp_path, *nodes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: setattr(graph.input[0].type.tensor_type, "elem_type", 99), "unknown type"),
        (lambda graph: setattr(graph.initializer[0], "data_type", 99), "unknown type 99"),
        (lambda graph: graph.initializer[0].dims.append(-4), "negative size"),
        (lambda graph: graph.node[1].ClearField("input"), "Cast node 'shown' has no input"),
        (lambda graph: graph.node.add(op_type="Softmax", input=["x0"]), "has no output"),
    ],
)
def test_damage_is_named_in_a_file_and_in_memory(tmp_path, damage, message):
    model = demo_model()
    damage(model.graph)
    (tmp_path / "x.onnx").write_bytes(model.SerializeToString())
    for source in (model, tmp_path / "x.onnx"):
        with pytest.raises(InputError, match=message):
            onnx_io.open_model(source)


def test_an_axis_name_must_be_text(tmp_path):
    (tmp_path / "x").write_bytes(demo_model().SerializeToString().replace(b"batch", b"b\xfftch"))
    with pytest.raises(InputError, match="not UTF-8"):
        load_model(tmp_path / "x")


def test_arguments_of_the_wrong_kind(tmp_path, monkeypatch):
    model = demo_model()
    for source in (None, model.graph, model.SerializeToString(), onnx.ModelProto()):
        with pytest.raises(InputError, match="ModelProto"):
            onnx_io.open_model(source)
    for output in (5, "a\0b", tmp_path / ("x" * 300)):
        with pytest.raises(InputError):
            save_model(model, output)
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(InputError, match="read-only"):
        save_model(model, tmp_path / "x.onnx")


def test_recursive_function_is_refused(tmp_path):
    call = helper.make_node("F", ["x"], ["out"], domain="local")
    function = helper.make_function("local", "F", ["x"], ["out"], [call], [])
    with pytest.raises(InputError, match="cycle"):
        load_nodes(tmp_path, ("local", "F", "x", "out"), functions=[function])


def test_deep_nesting_is_refused(tmp_path):
    model = model_of([], [], [value("out", "f")])
    graph = model.graph
    for _ in range(200):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
        graph.name = "body"
    (tmp_path / "x.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="deep"):
        load_model(tmp_path / "x.onnx")


def test_npz_files(tmp_path):
    path = tmp_path / "x.npz"
    save_arrays({"file": np.arange(3), "a/b:0": np.ones(2, BF16)}, path)
    assert {k: v.tolist() for k, v in load_arrays(path).items()} == {
        "file": [0, 1, 2],
        "a/b:0": [1, 1],
    }
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="truncated"):
        load_arrays(path)
    np.savez(path, x=[1])
    encrypted = bytearray(path.read_bytes())
    encrypted[encrypted.find(b"PK\1\2") + 8] |= 1
    path.write_bytes(encrypted)
    with pytest.raises(InputError, match="encrypted"):
        load_arrays(path)
    np.savez(path, x=np.array([{}], object))
    with pytest.raises(InputError, match="not a usable"):
        load_arrays(path)
