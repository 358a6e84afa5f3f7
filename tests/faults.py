"""The models in data/faults.tar.xz: each once gave a wrong result, or was not handled."""

import functools
import json

import numpy as np

from tests import corpus


@functools.cache
def manifest():
    """Each model's entry by name: its check, the flags of `rewrite` and the blocks that fuse."""
    entries = json.loads((corpus.folder("faults") / "manifest.json").read_text())
    return {entry["name"]: entry for entry in entries}


def path(name):
    return corpus.folder("faults") / f"{name}.onnx"


def feed(name):
    with np.load(path(name).with_suffix(".npz")) as arrays:
        return dict(arrays)
