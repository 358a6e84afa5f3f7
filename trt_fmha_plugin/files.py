"""Files that appear whole or not at all, and ``.npz`` files of named tensors."""

from __future__ import annotations

import contextlib
import os
import secrets
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from trt_fmha_plugin.errors import InputError

StrPath = str | os.PathLike[str]
Arrays = dict[str, NDArray[Any]]


def _path(given: StrPath) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"a {type(given).__name__} is given for a file: give its path")
    if "\0" in str(given):
        raise InputError(f"{given!r} is not a path: remove the NUL")
    return Path(given)


def check_output(path: StrPath, *sources: StrPath) -> Path:
    """Raises InputError unless `path` can become a file and is none of `sources`."""
    path = _path(path)
    try:
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: its folder does not exist; create it first")
        if not os.access(path.parent, os.W_OK):
            raise InputError(f"cannot write {path}: its folder is read-only; choose another")
        if path.exists():
            if not path.is_file():
                raise InputError(f"cannot write {path}: it is not a plain file; name a file")
            if any(Path(source).exists() and path.samefile(source) for source in sources):
                raise InputError(f"cannot write {path}: it is also an input; choose another name")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another name") from error
    return path


@contextlib.contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Yields a new file, which replaces `path` only if the block ends without an error."""
    path = check_output(path)
    temporary = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with temporary.open("xb") as file:
            yield file
        temporary.replace(path)
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror or error}; "
            "check the free space and permissions, or choose another folder"
        ) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def check_input(path: StrPath) -> Path:
    """Raises InputError unless `path` is a readable plain file with something in it."""
    path = _path(path)
    try:
        if not path.exists():
            raise InputError(f"{path} does not exist: check the path")
        if not path.is_file():
            raise InputError(f"{path} is not a plain file: name a file")
        with path.open("rb") as file:
            if not file.read(1):
                raise InputError(f"{path} is empty: write or copy it again")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    return path


def load_arrays(path: StrPath) -> Arrays:
    """Reads the named arrays of an ``.npz`` file. Pickled objects are refused."""
    path = check_input(path)
    remedy = "write it with numpy.savez(path, input_name=array, ...)"
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an .npz file, or is truncated: {remedy}")
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files}
    except Exception as error:  # zipfile, its codecs and numpy's parser share no narrower base.
        raise InputError(f"{path} is not a usable .npz file ({error}): {remedy}") from error
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f"{path}: {name!r} is not an array: {remedy}")
    return arrays


def save_arrays(arrays: Mapping[str, NDArray[Any]], path: StrPath) -> None:
    """Writes an ``.npz`` file. Types that the format lacks, such as BF16, are widened to FP32."""
    # numpy.savez takes the names as keywords, so a tensor called "file" would break it.
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(np.float32) if array.dtype.kind == "V" else array)
