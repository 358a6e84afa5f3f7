"""The corpus in data/open.tar.xz: tiny real exports, two sets of inputs each, and a manifest."""

import atexit
import functools
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import onnx

DATA = Path(__file__).parent / "data"
FEEDS = (0, 1)


@functools.cache
def folder(name="open"):
    """An archive's files, unpacked once for each process."""
    target = Path(tempfile.mkdtemp(prefix="trt-fmha-corpus-"))
    atexit.register(shutil.rmtree, target, ignore_errors=True)
    with tarfile.open(DATA / f"{name}.tar.xz") as archive:
        for member in archive:
            if member.isfile():
                (target / Path(member.name).name).write_bytes(archive.extractfile(member).read())
    return target


@functools.cache
def manifest():
    """Each model's entry by name: attention_blocks, dtype, opset, features and more."""
    return {entry["name"]: entry for entry in json.loads((folder() / "manifest.json").read_text())}


def names():
    return sorted(manifest())


def path(name):
    return folder() / f"{name}.onnx"


def model(name):
    return onnx.load(path(name))


def feed_path(name, index=0):
    return folder() / f"{name}.feed{index}.npz"


def feed(name, index=0):
    with np.load(feed_path(name, index)) as arrays:
        return dict(arrays)


def feeds(name):
    return [feed(name, index) for index in FEEDS]
