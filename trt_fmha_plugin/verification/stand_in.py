"""Times a model and its fused form on the torch back end, which stands in for TensorRT."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from onnx import ModelProto

from trt_fmha_plugin.bench.baseline import PLUGIN, PeerBinder
from trt_fmha_plugin.errors import UnavailableError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.caches import static_caches
from trt_fmha_plugin.graph.onnx_io import LoadedModel
from trt_fmha_plugin.graph.signature import model_inputs
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.forms import HALVES
from trt_fmha_plugin.progress import Progress, begin
from trt_fmha_plugin.rewrite import Report, rewrite
from trt_fmha_plugin.rewrite.emit.block import GROWING, IN_PLACE
from trt_fmha_plugin.runtime.conversion import convert_precision
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.runtime.torch_backend import timing
from trt_fmha_plugin.runtime.torch_backend.model import Execution, TorchModel
from trt_fmha_plugin.runtime.torch_backend.recording import Binder
from trt_fmha_plugin.verification import NOISE_FACTOR
from trt_fmha_plugin.verification.feeds import adapt_feed
from trt_fmha_plugin.verification.trial import (
    ONNX_RUNTIME,
    Measurement,
    Pairing,
    Trial,
    judge,
    worst_rows,
)

ROUNDS = 20
_ROUND_MICROSECONDS = 5000
# Errors within this many steps of the nodes' 16-bit type need no check on the CPU.
_PLAIN_STEPS, _FLOOR_STEPS = 20, 4


@dataclass(frozen=True)
class Contest:
    """Both models, compiled for one set of inputs. `step` is that of their 16-bit type."""

    executions: Sequence[Execution]
    peers: Sequence[str]
    notes: Sequence[str]
    step: float

    def measure(self, errors: Sequence[Mapping[str, float]]) -> list[Measurement]:
        """Times the original and the fused model in turns, and then their attention alone."""
        whole = _milliseconds([own.launch for own in self.executions])
        attention = _milliseconds([own.only(operators.ATTENTION) for own in self.executions])
        return list(map(Measurement, whole, errors, attention))

    @property
    def plain_error(self) -> float:
        """The most that rounding alone usually moves a row of a model's output."""
        return _PLAIN_STEPS * self.step


def prepare(
    original: LoadedModel,
    fused: LoadedModel,
    feeds: Sequence[Arrays],
    *,
    precision: str | None = None,
    progress: Progress | None = None,
    device: str = "cuda",
    baseline: LoadedModel | None = None,
    **conversion: Any,
) -> Contest:
    """The original is rewritten too, so that a peer's fused kernel can run its attention.

    `baseline` is an FP16 rewriting of it to time instead.
    """
    begin(progress, "Finding the original's attention")
    timed, notes, half = (
        (baseline.model, [], torch.float16)
        if baseline
        else _baseline(original, fused.model, precision)
    )

    def compiled(model: ModelProto, folder: Path, feed: Arrays, bind: Binder | None) -> Execution:
        model = convert_precision(model, folder, precision, **conversion) if precision else model
        own_feed = adapt_feed(feed, model_inputs(model))
        return TorchModel(model, folder, device, bind).prepare(own_feed, fused=True)

    peers = PeerBinder()
    begin(progress, "Compiling the fused model")
    after = compiled(*fused, feeds[1], None)
    begin(progress, "Compiling the original")
    before = compiled(timed, original.folder, feeds[0], peers)
    if PLUGIN in peers.chosen:
        notes.append("no other library runs some of the original's attention, so the plugin did")
    notes += dict.fromkeys(own.note for own in (before, after) if own.note)
    return Contest((before, after), tuple(peers.chosen), notes, torch.finfo(half).eps)


def compare_in_torch(
    original: LoadedModel,
    fused: LoadedModel,
    feed: Arrays,
    *,
    precision: str | None = None,
    progress: Progress | None = None,
    device: str = "cuda",
    baseline: LoadedModel | None = None,
    **conversion: Any,
) -> Trial:
    """Times both, and judges their results against the original's own nodes."""
    pairing = Pairing(original, fused, feed)
    other = Pairing(original, baseline, feed) if baseline else None
    feeds = other.fused_feed if other else feed, pairing.fused_feed
    conversion.update(precision=precision, progress=progress, device=device)
    contest = prepare(original, fused, feeds, baseline=baseline, **conversion)
    results = [execution.run() for execution in contest.executions]
    begin(progress, "Checking and timing")
    reference, expected = _reference(original, feed, device) or ("the original's run", results[0])
    results[0] = other.comparable(results[0], expected) if other else results[0]
    results[1] = pairing.comparable(results[1], expected)
    errors = [worst_rows(own, expected, {}) for own in results]
    limits = {
        name: NOISE_FACTOR * error + _FLOOR_STEPS * contest.step
        for name, error in errors[0].items()
    }
    if expected is results[0]:
        limits = dict.fromkeys(limits, contest.plain_error)
    elif not all(
        errors[1][name] <= min(limit, contest.plain_error) for name, limit in limits.items()
    ):
        # The cause may be 8 bits, or queries that see no key. Only the slower check can tell.
        errors, limits = judge(pairing.verified(), expected, results)
    before, after = contest.measure(errors)
    shapes = {name: array.shape for name, array in feed.items()}
    return Trial(shapes, before, after, limits, "torch", reference, contest.peers, contest.notes)


def _baseline(
    original: LoadedModel, fused: ModelProto, precision: str | None
) -> tuple[ModelProto, list[str], torch.dtype]:
    """The original with 16-bit attention nodes and the fused model's packing, notes and type."""
    nodes = filter(protos.is_attention, protos.all_nodes(fused))
    inputs = {name for node in nodes for name in protos.attributes(node)["inputs"].split(b",")}
    packs = not inputs.isdisjoint((b"qkv", b"kv"))
    cache = IN_PLACE if static_caches(fused) else GROWING

    def rewritten(dtype: str | None) -> Report:
        return rewrite(copy.deepcopy(original), precision=dtype, pack_qkv=packs, cache=cache)

    report = rewritten("bf16" if precision == "bf16" else None)
    if any(block.fused and (block.form or block.dtype not in HALVES) for block in report.blocks):
        report = rewritten("fp16")
    notes = []
    if left := sum(block.status == "unfused" for block in report.blocks):
        notes.append(f"{left} of the original's blocks cannot be fused, and ran node by node")
    if any(node.op_type.endswith("DequantizeLinear") for node in protos.all_nodes(fused)):
        notes.append("products between Q/DQ nodes ran in floating point, and not in 8 bits")
    is_bf16 = any(block.dtype == "bfloat16" for block in report.blocks)
    return report.model, notes, torch.bfloat16 if is_bf16 else torch.float16


def _reference(original: LoadedModel, feed: Arrays, device: str) -> tuple[str, Arrays] | None:
    """The original's results node by node, unless its scores do not fit the GPU's memory."""
    try:
        return "the original's own nodes", TorchModel(*original, device).run_once(feed)
    except UnavailableError:
        return ONNX_RUNTIME, CpuSession(*original).run(feed)
    except MemoryError:
        return None


def _milliseconds(launches: Sequence[Callable[[], None]]) -> list[float]:
    def repeated(launch: Callable[[], None], count: int) -> None:
        for _ in range(count):
            launch()

    longest = max(*timing.microseconds(launches, 1), 1)
    count = min(math.ceil(_ROUND_MICROSECONDS / longest), 20)
    times = timing.microseconds([functools.partial(repeated, x, count) for x in launches], ROUNDS)
    return [time / count / 1000 for time in times]
