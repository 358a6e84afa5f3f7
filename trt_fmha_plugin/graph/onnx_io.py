"""Reading and writing ONNX files of any size, with a clear error for each kind of bad file."""

from __future__ import annotations

import filecmp
import itertools
import os
import shutil
import stat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError, EncodeError
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import StrPath, atomic_write, check_input, check_output, draft
from trt_fmha_plugin.graph import external_data, protos
from trt_fmha_plugin.graph.external_data import Extent, byte_size, is_external
from trt_fmha_plugin.graph.model_checks import check_model


class LoadedModel(NamedTuple):
    """The result of `load_model`, which its receiver may change, and the folder of its file."""

    model: ModelProto
    folder: Path


ModelSource = StrPath | ModelProto | LoadedModel

PROTOBUF_LIMIT = 2**31 - 1
# Leaves room under protobuf's limit for the nodes.
_MAX_INLINE_BYTES = PROTOBUF_LIMIT - (128 << 20)
# Shape inference reads small tensors, and cannot follow them into another file.
_MIN_EXTERNAL_BYTES = 1024


def load_model(path: StrPath) -> ModelProto:
    """Reads and checks a model, with its nodes in running order. External data stays on disk."""
    path = check_input(path)
    model = _parse(path)
    try:
        _sort(model)
        files = model_files(model, path)[1:]
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    # Download caches link the model and its data into one other folder.
    folders = (path.parent.resolve(), path.resolve().parent)
    for file in files:
        if not any(file.resolve().is_relative_to(folder) for folder in folders):
            raise InputError(
                f"{path}: its external data {file} is a link that leaves the model's folder: "
                "put the file itself beside the model"
            )
    # This one number is read where no folder is at hand.
    for node in protos.all_nodes(model):
        if (
            node.op_type == "ConstantOfShape"
            and node.attribute
            and is_external(fill := node.attribute[0].t)
        ):
            fill.CopyFrom(onnx.numpy_helper.from_array(read_tensor(fill, path.parent)))
    return model


def model_files(model: ModelProto, path: Path) -> list[Path]:
    """The model's own file, and then its external data files."""
    external = filter(is_external, protos.all_tensors(model))
    return [path, *dict.fromkeys(Extent.of(tensor, path.parent).path for tensor in external)]


def open_model(source: ModelSource) -> tuple[ModelProto, Path | None]:
    """The model at a path, or the one given, and the folder of its external data if known."""
    if isinstance(source, LoadedModel):
        return source
    if isinstance(source, str | os.PathLike):
        return load_model(source), Path(source).parent
    if not isinstance(source, ModelProto):
        raise InputError(
            f"the model is a {type(source).__name__}: give an ONNX file's path, or a ModelProto"
        )
    if not source.graph.output:
        raise InputError("the model has no output: give a complete ModelProto")
    check_model(source)
    return source, None


def read_tensor(tensor: TensorProto, base_dir: StrPath | None) -> NDArray[Any]:
    """A tensor's values. External data is read from `base_dir`; the tensor is left unchanged."""
    if is_external(tensor):
        extent = Extent.of(tensor, None if base_dir is None else Path(base_dir))
        data = np.fromfile(extent.path, np.uint8, count=extent.length, offset=extent.offset)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if extent.length == dtype.itemsize * np.prod(tensor.dims):
            return data.view(dtype).reshape(tuple(tensor.dims))
        tensor = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"tensor {tensor.name!r} is damaged ({error}): export the model again"
        ) from error


def save_model(
    model: ModelProto, path: StrPath, *, source_dir: StrPath | None = None
) -> Path | None:
    """Writes the model whole or not at all, and changes neither it nor any data file.

    External tensors are copied from `source_dir` into a data file, whose path is returned, and so
    are inline ones if they pass protobuf's limit. That file is ``<path>.data``, or
    ``<path>.1.data`` and so on if the name is taken: a renamed or copied model may still use it.
    A model written over one that uses the same data files keeps using them.
    """
    folder = None if source_dir is None else Path(source_dir)
    tensors = list(protos.all_tensors(model))
    extents = [Extent.of(tensor, folder) for tensor in tensors if is_external(tensor)]
    sources = {file.resolve() for file in {extent.path for extent in extents}}
    path = check_output(path, *sources)
    in_place = bool(sources) and _shares_data(path, folder, sources)
    spill = sum(byte_size(t) for t in tensors if not is_external(t)) > _MAX_INLINE_BYTES

    def moves(tensor: TensorProto) -> bool:
        if is_external(tensor):
            return not in_place
        is_large = byte_size(tensor) >= _MIN_EXTERNAL_BYTES
        return spill and is_large and tensor.data_type != TensorProto.STRING

    if not any(map(moves, tensors)):
        with atomic_write(path) as file:
            file.write(serialize(model))
        return None

    usual = external_data.data_path(path)
    _check_space(usual, [] if in_place else extents)
    copy = ModelProto()
    copy.CopyFrom(model)
    moved = list(filter(moves, protos.all_tensors(copy)))
    with atomic_write(path) as file, draft(usual, path, usual) as data:
        for tensor in moved:
            external_data.append(tensor, folder, data.file, "")
        data.file.flush()
        data_path = _place_for(data.path, path)
        for tensor in moved:
            external_data.relocate(tensor, data_path.name)
        file.write(serialize(copy))
        file.flush()
        if not data_path.exists():
            data.publish(data_path, replace=False)
    return data_path


def serialize(model: ModelProto) -> bytes:
    """The model's bytes, or InputError if they pass protobuf's limit."""
    message = "the model passes protobuf's limit of 2 GB: save it with external data first"
    try:
        data: bytes = model.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise InputError(message) from error
    if len(data) > PROTOBUF_LIMIT:
        raise InputError(message)
    return data


def _parse(path: Path) -> ModelProto:
    if path.stat().st_size > PROTOBUF_LIMIT:
        raise InputError(f"{path} passes ONNX's limit of 2 GB: export it with external data")
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not a model: run 'git lfs pull'")
    message = (
        f"{path} is not an ONNX model, or is truncated, or nests graphs more than 30 deep: "
        "export or copy it again"
    )
    try:
        model: ModelProto = ModelProto.FromString(data)
    except DecodeError as error:
        raise InputError(message) from error
    if not (model.graph.output and model.opset_import):
        raise InputError(message)
    try:
        check_model(model)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return model


def _sort(model: ModelProto) -> None:
    try:
        for graph in (model.graph, *model.functions):
            protos.sort_graph(graph)
    except InputError as error:
        raise InputError(f"{error}: export the model again") from error


def _shares_data(path: Path, folder: Path | None, sources: set[Path]) -> bool:
    """Whether the place being written depends on one of the source's data files, and may go on."""
    if folder is None or not folder.samefile(path.parent):
        return False
    # In a download cache the data is a link, which only a model that is a link too may follow.
    if not all(file.is_relative_to(folder.resolve()) for file in sources):
        return False
    if external_data.data_path(path).resolve() in sources:
        return True
    try:
        present = model_files(_parse(check_input(path)), path)
        return any(file.resolve() in sources for file in present)
    except InputError:
        return False


def _place_for(data: Path, model: Path) -> Path:
    """The first name for the model's data that is free, or that has these very bytes already."""

    def serves(name: Path) -> bool:
        if not os.path.lexists(name):
            return True
        # ONNX's own loader refuses links of either kind.
        is_plain = stat.S_ISREG(name.lstat().st_mode) and name.lstat().st_nlink == 1
        return is_plain and os.access(name, os.R_OK) and filecmp.cmp(data, name, shallow=False)

    # Its answers are kept by name, size and time, which two drafts may share.
    filecmp.clear_cache()
    return next(filter(serves, (external_data.data_path(model, n) for n in itertools.count())))


def _check_space(data_path: Path, extents: list[Extent]) -> None:
    """Fails at once where a copy of many gigabytes would fail at its end."""
    allocated = sum(path.stat().st_blocks * 512 for path in {extent.path for extent in extents})
    needed = min(allocated, sum(extent.length for extent in extents))
    free = shutil.disk_usage(data_path.parent).free
    if needed > free:
        raise InputError(
            f"cannot write {data_path}: no space for its {needed:,} bytes, with {free:,} free; "
            "free some, or choose another folder"
        )
