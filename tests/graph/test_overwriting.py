"""Writing a model where files are already, and under unusual names."""

import os
import shutil
import stat

import numpy as np
import onnx
import pytest

from tests.graph.test_onnx_io import assert_sound, contents, resave, source  # noqa: F401
from trt_fmha_plugin import files
from trt_fmha_plugin.cli.demo import demo_model
from trt_fmha_plugin.graph import onnx_io
from trt_fmha_plugin.graph.onnx_io import load_model, model_files, save_model

# ruff: noqa: F811


@pytest.fixture(params=["nameless drafts", "named drafts"], autouse=True)
def _file_system(request, monkeypatch):
    if request.param == "named drafts":
        monkeypatch.setattr(files, "_open_nameless", lambda folder: None)


def resave_in_another_order(path, output):
    """The same weights at other offsets."""
    model = load_model(path)
    model.graph.initializer.add().CopyFrom(model.graph.initializer[0])
    model.graph.initializer[1].name = "spare"
    return save_model(model, output, source_dir=path.parent)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
def test_a_model_kept_under_another_name_keeps_its_data(source, tmp_path, keep):
    output, old = tmp_path / "a.onnx", tmp_path / "old.onnx"
    resave(source, output)
    keep(output, old)
    data = (tmp_path / "a.onnx.data").read_bytes()
    for _ in range(2):
        assert resave_in_another_order(source, output) == tmp_path / "a.onnx.1.data"
    assert (tmp_path / "a.onnx.data").read_bytes() == data
    assert len(list(tmp_path.iterdir())) == 5
    assert_sound(old)
    assert_sound(output)


@pytest.mark.parametrize("kind", ["link", "broken link", "hard link", "folder"])
def test_whatever_has_the_name_of_the_data_is_left_alone(source, tmp_path, kind):
    resave(source, source.with_name("same.onnx"))
    before, name = contents(source.parent), tmp_path / "a.onnx.data"
    target = source.with_name("none" if kind == "broken link" else "same.onnx.data")
    if kind == "folder":
        name.mkdir()
    else:
        (os.link if kind == "hard link" else os.symlink)(target, name)
    inode = name.lstat().st_ino
    resave(source, tmp_path / "a.onnx")
    assert (name.lstat().st_ino, contents(source.parent)) == (inode, before)
    assert_sound(tmp_path / "a.onnx")
    onnx.load(tmp_path / "a.onnx")


@pytest.mark.parametrize("name", ["model.onnx", "other.onnx"])
def test_writing_among_the_links_of_a_download_cache(source, tmp_path, name):
    blobs = tmp_path / "blobs"
    blobs.mkdir()
    for index, path in enumerate(list(source.parent.iterdir())):
        path.symlink_to(path.rename(blobs / str(index)))
    before = contents(blobs)
    for _ in range(2):
        resave(source, source.with_name(name))
        assert_sound(source.with_name(name))
    assert contents(blobs) == before


@pytest.mark.parametrize("wanted", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode(source, tmp_path, wanted):
    output, arrays = tmp_path / "a.onnx", tmp_path / "a.npz"
    for path in (output, arrays):
        path.touch()
        path.chmod(wanted)
    resave(source, output)
    files.save_arrays({"x": np.zeros(1)}, arrays)
    assert [mode(path) for path in (output, tmp_path / "a.onnx.data", arrays)] == [wanted] * 3


def test_new_data_is_as_private_as_the_old(source, tmp_path):
    resave(source, tmp_path / "a.onnx")
    (tmp_path / "plain").touch()
    assert mode(tmp_path / "a.onnx") == mode(tmp_path / "a.onnx.data") == mode(tmp_path / "plain")
    (tmp_path / "a.onnx.data").chmod(0o600)
    assert mode(resave_in_another_order(source, tmp_path / "a.onnx")) == 0o600


def test_names_that_are_not_utf_8(source, tmp_path):
    folder = tmp_path / os.fsdecode(b"mod\xe8les")
    folder.mkdir()
    first, second = (folder / os.fsdecode(name) for name in (b"caf\xe9.onnx", b"caf\xe8.onnx"))
    resave(source, first)
    resave_in_another_order(source, second)
    for path in (first, second):
        assert_sound(path)
    assert model_files(load_model(second), second)[1:] == [folder / "caf.onnx.1.data"]


def test_commands_take_such_names_and_say_where_the_weights_went(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_io, "_MAX_INLINE_BYTES", 0)
    model, fused, report = (tmp_path / os.fsdecode(b"\xe9%d" % n) for n in range(3))
    save_model(demo_model(), model)
    assert "Its weights" not in cli("rewrite", model, "-o", fused, "--report", report).out
    outcome = cli("rewrite", model, "-o", fused, "--no-pack-qkv")
    assert (outcome.status, outcome.err) == (0, "")
    assert f"Its weights are in {tmp_path}/1.1.data" in outcome.out
    assert cli("run", fused, "--backend", "cpu", "-o", report).status == 0
