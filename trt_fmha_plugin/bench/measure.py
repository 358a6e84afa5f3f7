"""Measures one workload: the plugin's whole enqueue, the peers, and optionally every plan."""

from __future__ import annotations

import abc
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from trt_fmha_plugin.bench.decode_peers import DECODE_PEERS
from trt_fmha_plugin.bench.inputs import Contender, Inputs, Operands, UnsupportedError
from trt_fmha_plugin.bench.peers import PEERS
from trt_fmha_plugin.bench.reference import FP8_OVERALL
from trt_fmha_plugin.bench.report import Candidate, Result
from trt_fmha_plugin.bench.timing import Recording, microseconds
from trt_fmha_plugin.errors import CheckError, FmhaError
from trt_fmha_plugin.runtime import support
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

_ROUNDS, _CANDIDATE_ROUNDS = 15, 5
_PEER_LIMIT = 4  # a peer's check only guards against timing the wrong problem


class Measurement(abc.ABC):
    """Fills a result with what is measured on one workload's inputs."""

    def __init__(
        self, inputs: Operands, peers: Mapping[str, Callable[[], Contender]], result: Result
    ) -> None:
        self._inputs, self._peers, self._result = inputs, peers, result
        self._family: str | None = None
        self._plans: list[support.Plan] = []
        self.recordings: dict[str | None, Recording] = {}  # by peer; ours has no name

    def record(self, with_peers: bool) -> None:
        """Runs and checks the dispatcher's choice and the peers."""
        result = self._result
        try:
            self._plans = self._find_plans()
            result.kernel = self._plans[0].variant.name
            ours = Recording(self._plugin(), self._inputs)
            result.error = ours.error
            result.stored_error, result.original_error = ours.accuracy() or (None, None)
            self._check(ours)
            self.recordings[None] = ours
        except UnsupportedError as error:
            result.unsupported = str(error)
        except FmhaError as error:
            result.failure = str(error)
        for name, peer in self._peers.items() if with_peers else ():
            try:
                recording = Recording(peer(), self._inputs)
                _check_rows(recording, _PEER_LIMIT)
                self.recordings[name] = recording
            except Exception as error:  # foreign code, which raises many kinds
                result.peer_failures[name] = " ".join(str(error).split())[:200] or repr(error)

    def note_times(self, times: Iterator[float]) -> None:
        """Takes one for each recording."""
        own = {name: next(times) for name in self.recordings}
        self._result.us = own.get(None)
        self._result.peers = {name: us for name, us in own.items() if name}

    def time_candidates(self) -> Iterator[Candidate]:
        """Times each plan in turn. One whose output is wrong is flagged, and still timed."""
        for plan in self._plans:
            candidate = Candidate(plan.variant.name, plan.microseconds, failure="did not finish")
            self._result.candidates.append(candidate)
            try:
                recording = Recording(self._plugin(candidate.kernel), self._inputs)
                [candidate.us] = microseconds([recording], _CANDIDATE_ROUNDS)
                self._check(recording)
                candidate.failure = None
            except FmhaError as error:
                candidate.failure = str(error)
            yield candidate

    @abc.abstractmethod
    def _find_plans(self) -> list[support.Plan]:
        """At least one, cheapest first. Raises UnsupportedError."""

    def _check(self, recording: Recording) -> None:
        _check_rows(recording, limit=1)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        tensors = self._inputs.tensors(*self._inputs.caches[0])
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def _plugin(self, kernel: str | None = None) -> Contender:
        inputs = self._inputs
        tensors = inputs.tensors(*inputs.caches[0]).values()
        descs = [TensorDesc(str(t.dtype).removeprefix("torch."), tuple(t.shape)) for t in tensors]
        # Calls that follow one another would overlap, which the peers' cannot.
        early = os.environ.get("TRT_FMHA_PDL", "0")
        with _environment(TRT_FMHA_FAMILY=self._family, TRT_FMHA_KERNEL=kernel, TRT_FMHA_PDL=early):
            context = Layer(
                inputs.spec.op_type, inputs.spec.to_attributes(), descs
            ).create_context()
        shapes = [desc.shape for desc in descs]
        outputs = inputs.outputs()

        def call(k: Tensor, v: Tensor) -> Tensor:
            pointers = [tensor.data_ptr() for tensor in inputs.tensors(k, v).values()]
            stream = torch.cuda.current_stream().cuda_stream
            context.enqueue(shapes, pointers, [out.data_ptr() for out in outputs], stream)
            return outputs[0]

        return Contender(call)


class AttentionMeasurement(Measurement):
    """FmhaAttention, optionally of one kernel family."""

    def __init__(self, inputs: Inputs, family: str | None, result: Result) -> None:
        known = PEERS | DECODE_PEERS if inputs.workload.cold else PEERS
        peers = {name: functools.partial(peer, inputs) for name, peer in known.items()}
        super().__init__(inputs, peers, result)
        self._attention, self._family = inputs, family

    def _check(self, recording: Recording) -> None:
        super()._check(recording)
        overall, _ = recording.accuracy() or (0, 0)
        if self._attention.form.is_scaled and overall > FP8_OVERALL:
            raise CheckError(f"relative error {overall:.2e}, over {FP8_OVERALL:.0e}")

    def _find_plans(self) -> list[support.Plan]:
        inputs = self._attention
        tensors, types = inputs.tensors(*inputs.caches[0]), inputs.form.types
        if "bias" in tensors:
            types["bias_dtype"] = str(tensors["bias"].dtype).removeprefix("torch.")
        if reason := support.refusal(inputs.spec, **types):
            raise UnsupportedError(reason)
        with _environment(TRT_FMHA_FAMILY=self._family):
            plans = support.plans(inputs.spec, shapes=self._shapes(), sm=None, **types)
        if not plans:
            raise UnsupportedError(f"no {self._family or 'embedded'} kernel runs it on this GPU")
        return plans


def time_together(measurements: Sequence[Measurement]) -> None:
    """Times all their recordings in interleaved rounds, so that any two compare."""
    recordings = [recording for own in measurements for recording in own.recordings.values()]
    times = iter(microseconds(recordings, _ROUNDS))
    for measurement in measurements:
        measurement.note_times(times)


def _check_rows(recording: Recording, limit: float) -> None:
    if recording.error > limit:
        raise CheckError(f"wrong output, {recording.error:.3g}x the error limit")


@contextlib.contextmanager
def _environment(**values: str | None) -> Iterator[None]:
    """Sets the variables that have a value, for a while."""
    changes = {name: value for name, value in values.items() if value}
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)
