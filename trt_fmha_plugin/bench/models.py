"""The whole models that `bench --models` times: real exports, with random weights."""

from __future__ import annotations

import copy
import dataclasses
import lzma
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from trt_fmha_plugin.bench.workloads import text_shares
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph.external_data import byte_size, is_external
from trt_fmha_plugin.graph.onnx_io import LoadedModel
from trt_fmha_plugin.graph.signature import model_inputs

if TYPE_CHECKING:
    from trt_fmha_plugin.verification.trial import Trial

# models/export_bench_graphs.py writes the graphs. Their parameters are ranges of two files.
GRAPHS = Path(__file__).with_name("graphs")
GAINS, SUFFIX, WEIGHTS = "gains.data", ".onnx.xz", "weights.data"
_WEIGHT_SPREAD = 0.02
_PERIOD = 1_000_003  # of the random numbers; a prime, so that no two rows of a matrix are equal
_VOCABULARY = 30_000
_PAGE_UNIT = 8


@dataclass(frozen=True)
class ModelWorkload:
    """`real` is the share of the tokens that are no padding, and `past` the cache's length."""

    name: str
    graph: str
    batch: int
    length: int = 1
    past: int = 0
    real: float = 1.0
    even: bool = False  # lengths spread evenly up to the full one; otherwise log-normally
    unpad: bool = False
    paged: bool = False
    static: bool = False  # the baseline has a static cache, which it writes in place

    @property
    def group(self) -> str:
        if self.past:
            return "static" if self.static else "paged" if self.paged else "decode"
        return "unpad" if self.unpad else "encoder"

    def lengths(self) -> NDArray[np.int64]:
        """The real tokens of each sequence, in a shuffled order."""
        if self.even or self.real == 1:
            shares = np.linspace(2 * self.real - 1, 1, self.batch)
        else:
            shares = text_shares(self.batch, self.real)
        counts = np.maximum(np.round(shares * self.length), 1).astype(np.int64)
        return np.random.default_rng(0).permutation(counts)


_FUSED = (
    ModelWorkload("bert_base_b1_s128", "bert_base", 1, 128),
    ModelWorkload("bert_base_b32_s384", "bert_base", 32, 384),
    ModelWorkload("bert_base_b32_s384_padded", "bert_base", 32, 384, real=0.625, even=True),
    ModelWorkload("bert_base_b64_s512_padded", "bert_base", 64, 512, real=0.37),
    ModelWorkload("minilm_b128_s256_padded", "minilm", 128, 256, real=0.35),
    ModelWorkload("vit_base_b32_s197", "vit_base", 32),
    ModelWorkload("whisper_large_b4_s1500", "whisper_large", 4),
    ModelWorkload("video_b1_s32760", "video", 1, 32760),
    ModelWorkload("smollm2_135m_b1_kv1024", "smollm2_135m", 1, past=1024),
    ModelWorkload("smollm2_135m_b16_kv2048", "smollm2_135m", 16, past=2048),
    ModelWorkload("llama_1b_b1_kv2048", "llama_1b", 1, past=2048),
    ModelWorkload("llama_1b_b16_kv4096", "llama_1b", 16, past=4096),
)
MODELS = (
    *_FUSED,
    *(
        dataclasses.replace(w, name=f"{w.name}_unpad", unpad=True)
        for w in _FUSED
        if w.graph in ("bert_base", "minilm") and w.batch > 1
    ),
    *(dataclasses.replace(w, name=f"{w.name}_paged", paged=True) for w in _FUSED if w.past),
    *(
        dataclasses.replace(w, name=f"{w.name}_static", paged=True, static=True)
        for w in _FUSED
        if w.past
    ),
)


def load_graph(name: str, folder: Path) -> LoadedModel:
    """A built-in model, whose random weights are written into `folder`."""
    model = ModelProto.FromString(lzma.decompress((GRAPHS / f"{name}{SUFFIX}").read_bytes()))
    sizes = dict.fromkeys((WEIGHTS, GAINS), 0)
    for tensor in filter(is_external, model.graph.initializer):
        place = {entry.key: entry.value for entry in tensor.external_data}
        end = int(place["offset"]) + byte_size(tensor)
        sizes[place["location"]] = max(sizes[place["location"]], end)
    for location, size in sizes.items():
        _normal((size // 2,), _WEIGHT_SPREAD, mean=location == GAINS).tofile(folder / location)
    return LoadedModel(model, folder)


def make_feed(workload: ModelWorkload, model: ModelProto) -> Arrays:
    """Random tokens with padding on the right, and normal values for all else."""
    w, rng = workload, np.random.default_rng(0)
    sizes = {"batch": w.batch, "sequence": w.length, "past": w.past}
    sizes["total"] = w.past + w.length
    feed: Arrays = {}
    for entry in model_inputs(model):
        shape = tuple(sizes[axis] if isinstance(axis, str) else axis for axis in entry.axes or ())
        if entry.name == "attention_mask":
            visible = np.arange(sizes["total"]) < w.past + w.lengths()[:, None]
            feed[entry.name] = visible.astype(entry.dtype)
        elif entry.dtype.kind == "i":
            choices = _VOCABULARY if entry.name == "input_ids" else 2
            feed[entry.name] = rng.integers(choices, size=shape).astype(entry.dtype)
        else:
            feed[entry.name] = _normal(shape, 1)
    return feed


def measure(workload: ModelWorkload, folder: Path, device: str = "cuda") -> Trial:
    """Rewrites the model and compares it as `compare` does."""
    from trt_fmha_plugin.rewrite import rewrite
    from trt_fmha_plugin.verification.stand_in import compare_in_torch

    original = load_graph(workload.graph, folder)
    cache = "paged" if workload.paged else None
    report = rewrite(copy.deepcopy(original), strict=True, unpad=workload.unpad, cache=cache)
    fused = LoadedModel(report.model, folder)
    feed, baseline = make_feed(workload, original.model), None
    if workload.static:
        # One page for each sequence is such a cache. So the baseline has our fused RoPE as well.
        room = math.ceil((workload.past + workload.length) / _PAGE_UNIT) * _PAGE_UNIT
        report = rewrite(copy.deepcopy(original), strict=True, cache=cache, page_size=room)
        baseline = LoadedModel(report.model, folder)
    return compare_in_torch(original, fused, feed, device=device, baseline=baseline)


def _normal(shape: tuple[int, ...], spread: float, mean: float = 0) -> NDArray[np.float16]:
    values = np.random.default_rng(0).normal(mean, spread, _PERIOD).astype(np.float16)
    return np.resize(values, shape)
