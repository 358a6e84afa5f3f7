"""What `compare` feeds a model and its fused form, and how it judges their results."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from trt_fmha_plugin.errors import CheckError, InputError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.caches import static_caches
from trt_fmha_plugin.graph.inputs import traced_inputs
from trt_fmha_plugin.graph.onnx_io import LoadedModel
from trt_fmha_plugin.graph.paged import read_paged
from trt_fmha_plugin.graph.signature import (
    Feed,
    Shapes,
    ShapesLike,
    Sizes,
    choose_shapes,
    read_feed,
)
from trt_fmha_plugin.rewrite.normalise import group_query
from trt_fmha_plugin.runtime.engine_profile import SUGGESTED_SIZES, make_profile
from trt_fmha_plugin.verification import (
    MAX_TOLERANCE,
    NOISE_FACTOR,
    Comparison,
    check_interfaces,
    rows,
    verify,
)
from trt_fmha_plugin.verification.feeds import FeedMaker
from trt_fmha_plugin.verification.paged.single_step import SingleStep
from trt_fmha_plugin.verification.unspecified import Unspecified

ONNX_RUNTIME = "ONNX Runtime"


@dataclass(frozen=True)
class Measurement:
    """One model: its time, each output's worst row against the reference, and attention's time."""

    milliseconds: float
    errors: Mapping[str, float]
    attention_milliseconds: float | None = None

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0.0)

    @property
    def attention_share(self) -> float | None:
        if self.attention_milliseconds is None:
            return None
        return self.attention_milliseconds / self.milliseconds


@dataclass(frozen=True)
class Trial:
    """`limits` has the error that each output of the fused model may have.

    `reference` is what computed the expected results, and `peers` ran the original's attention.
    """

    shapes: Shapes
    original: Measurement
    fused: Measurement
    limits: Mapping[str, float]
    backend: str = "tensorrt"
    reference: str = ONNX_RUNTIME
    peers: Sequence[str] = ()
    notes: Sequence[str] = ()

    @property
    def speedup(self) -> float:
        return self.original.milliseconds / self.fused.milliseconds

    @property
    def subject(self) -> str:
        """What was timed."""
        return "engine" if self.backend == "tensorrt" else "model"

    def check(self) -> None:
        """Raises CheckError if the fused model is wrong. It may be slower."""
        for name, limit in self.limits.items():
            if not self.fused.errors[name] <= limit:
                raise CheckError(
                    f"output {name!r} of the fused {self.subject} is off by "
                    f"{self.fused.errors[name]:.2g} of its size, and {limit:.2g} is allowed: "
                    "'trt-fmha verify' says more"
                )

    def to_json(self) -> dict[str, Any]:
        """Times are in microseconds. An error that is not finite is None."""
        figures: dict[str, Any] = {"backend": self.backend}
        for name, own in (("original", self.original), ("fused", self.fused)):
            figures[f"{name}_us"] = 1000 * own.milliseconds
            figures[f"{name}_attention_share"] = own.attention_share
            figures[f"{name}_error"] = own.error if np.isfinite(own.error) else None
        return figures | {
            "speedup": self.speedup,
            "passed": all(self.fused.errors[name] <= limit for name, limit in self.limits.items()),
            "reference": self.reference,
            "peers": list(self.peers),
            "shapes": {name: list(shape) for name, shape in self.shapes.items()},
            "notes": list(self.notes),
        }


def choose_feed(
    model: ModelProto, fused: ModelProto, inputs: Feed | None, shapes: ShapesLike | None
) -> Arrays:
    """The given inputs, or else unpadded ones of `shapes`, or of those that `build` tunes for."""
    if read_paged(model):
        raise InputError("the first model is paged: give the model as it was exported first")
    signature = traced_inputs(model, static_caches(fused))
    if inputs is not None and shapes:
        raise InputError("--inputs have shapes of their own: give --inputs or --shapes, not both")
    if inputs is not None:
        return read_feed(signature, inputs)
    if not shapes and any(map(group_query.has_cache, protos.all_nodes(model))):
        # ONNX Runtime lets a batch add only one token to each past.
        chosen = choose_shapes(signature, dataclasses.replace(SUGGESTED_SIZES[1], length=1))
    else:
        chosen = choose_shapes(
            signature, Sizes(1, 1), make_profile(signature, opt_shapes=shapes).opt
        )
    return FeedMaker(signature, model).make(chosen)


class Pairing:
    """How a fused model does what its original does with one feed."""

    def __init__(self, original: LoadedModel, fused: LoadedModel, feed: Arrays) -> None:
        self._models, self._feed = (original, fused), feed
        self._step = None
        if read_paged(fused.model):
            self._step = SingleStep(original.model, fused.model, feed)
        else:
            check_interfaces(original.model, fused.model)
        self.fused_feed = self._step.feed() if self._step else feed

    def comparable(self, results: Arrays, expected: Mapping[str, Any]) -> Arrays:
        """The fused model's results, with the expected values wherever it is free to differ."""
        if self._step:
            return self._step.comparable(results, expected)
        return Unspecified(self._models[1].model).aligned(self._feed, results, expected)

    def verified(self) -> list[Comparison]:
        """The comparisons of `verify` on the CPU. Raises CheckError if one fails."""
        result = verify(*self._models, inputs=None if self._step else self._feed, backend="cpu")
        result.check()
        if not self._step:
            return list(result.comparisons)
        # Their rows are those of other sequences. Of several limits, `judge` takes the last.
        rowless = (dataclasses.replace(entry, left_out=np.False_) for entry in result.comparisons)
        return sorted(rowless, key=lambda entry: entry.tolerance)


def worst_rows(
    results: Mapping[str, Any], expected: Mapping[str, Any], left_out: Mapping[str, Any]
) -> dict[str, float]:
    """The largest row error of each output. `left_out` may mark rows that mean nothing."""
    return {
        name: _worst_row(results[name], array, left_out.get(name, False))
        for name, array in expected.items()
    }


def _worst_row(actual: NDArray[Any], expected: NDArray[Any], left_out: Any) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    actual, expected = np.atleast_2d(actual, expected)
    counts = np.broadcast_to(np.logical_not(left_out), expected.shape[:-1])
    if actual.dtype == expected.dtype:
        # Most of a cache of gigabytes is a copy, and its bits are quick to compare.
        bits = f"u{expected.itemsize}"
        counts = counts & (actual.view(bits) != expected.view(bits)).any(-1)
    return float(rows.row_errors(actual[counts], expected[counts]).max(initial=0))


def judge(
    checks: Sequence[Comparison], expected: Mapping[str, Any], results: Sequence[Mapping[str, Any]]
) -> tuple[list[dict[str, float]], dict[str, float]]:
    """The errors of the original's and the fused model's results, and the limits of the second.

    `checks` are those of the fused model on the CPU.
    """
    left_out = {entry.output: entry.left_out for entry in checks}
    errors = [worst_rows(own, expected, left_out) for own in results]
    # The other layers round in both models, which the original's error shows.
    return errors, {
        entry.output: min(MAX_TOLERANCE, entry.tolerance + NOISE_FACTOR * errors[0][entry.output])
        for entry in checks
    }
