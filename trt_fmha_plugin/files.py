"""Private. Files that appear whole or not at all, and ``.npz`` files of named tensors."""

from __future__ import annotations

import contextlib
import functools
import json
import operator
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

_DESCRIPTORS = Path("/proc/self/fd")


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


class Draft:
    """A file that is being written, and that nobody sees until it is published."""

    def __init__(self, file: BinaryIO, hidden: Path, *, is_named: bool) -> None:
        self.file = file
        self._hidden = hidden
        self._is_named = is_named

    @property
    def path(self) -> Path:
        """Where this process can read what has been flushed."""
        return self._hidden if self._is_named else _DESCRIPTORS / str(self.file.fileno())

    def publish(self, path: Path, *, replace: bool) -> None:
        """Gives it a name in its folder. A link of that name is replaced, not its target."""
        self.file.flush()
        if not self._is_named:
            # Python follows the link only if it is given a folder's descriptor, here unused.
            os.link(self.path, self._hidden, src_dir_fd=self.file.fileno())
        # A network file system may report a full disk only now.
        self.file.close()
        if not replace:
            path.touch(exist_ok=False)
        self._hidden.replace(path)


@contextlib.contextmanager
def draft(path: Path, *predecessors: Path) -> Iterator[Draft]:
    """Yields a new file in the folder of `path`, of which nothing stays unless it is published.

    It takes the place of those `predecessors` that exist, and allows only what they all allow.
    """
    hidden = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        nameless = _open_nameless(path.parent)
        with nameless or hidden.open("xb") as file:
            _inherit(file.fileno(), [old.stat() for old in predecessors if old.is_file()])
            yield Draft(file, hidden, is_named=nameless is None)
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror or error}; "
            "check the free space and permissions, or choose another folder"
        ) from error
    finally:
        with contextlib.suppress(OSError):
            hidden.unlink()


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A file that vanishes with the process, however that ends. NFS, for one, has none."""
    if _DESCRIPTORS.is_dir():
        with contextlib.suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _inherit(descriptor: int, predecessors: list[os.stat_result]) -> None:
    if not predecessors:
        return
    # Only root may give a file away, and some file systems have neither owners nor modes.
    for owner in ((-1, predecessors[0].st_gid), (predecessors[0].st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, *owner)
    with contextlib.suppress(OSError):
        modes = (old.st_mode for old in predecessors)
        os.fchmod(descriptor, functools.reduce(operator.and_, modes, 0o777))


@contextlib.contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Yields a new file, which replaces `path` with its mode if the block ends without an error."""
    path = check_output(path)
    with draft(path, path) as new:
        yield new.file
        new.publish(path, replace=True)


def save_json(data: Any, path: StrPath) -> None:
    """Writes a JSON file."""
    with atomic_write(path) as file:
        file.write(f"{json.dumps(data, indent=1)}\n".encode())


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
