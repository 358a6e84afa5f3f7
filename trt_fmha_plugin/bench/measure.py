"""Measures one workload: the plugin's whole enqueue, the peers, and optionally every plan."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from trt_fmha_plugin.bench.inputs import Contender, Inputs, UnsupportedError
from trt_fmha_plugin.bench.peers import PEERS
from trt_fmha_plugin.bench.report import Candidate, Result
from trt_fmha_plugin.bench.timing import Recording, microseconds
from trt_fmha_plugin.errors import CheckError, FmhaError
from trt_fmha_plugin.operators import ATTENTION
from trt_fmha_plugin.runtime import support
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

_ROUNDS, _CANDIDATE_ROUNDS = 15, 5
_PEER_LIMIT = 4  # a peer's check only guards against timing the wrong problem


class Measurement:
    """Fills a result with what is measured on one workload's inputs."""

    def __init__(self, inputs: Inputs, family: str | None, result: Result) -> None:
        self._inputs, self._family, self._result = inputs, family, result
        self._plans: list[support.Plan] = []

    def compare(self, with_peers: bool) -> None:
        """Times the dispatcher's choice and the peers, in interleaved rounds."""
        result, ours, peers = self._result, [], {}
        try:
            self._plans = self._find_plans()
            result.kernel = self._plans[0].variant.name
            ours.append(_record(self._plugin(), self._inputs, limit=1))
            result.error = ours[0].error
        except UnsupportedError as error:
            result.unsupported = str(error)
        except FmhaError as error:
            result.failure = str(error)
        for name, peer in PEERS.items() if with_peers else ():
            try:
                peers[name] = _record(peer(self._inputs), self._inputs, _PEER_LIMIT)
            except Exception as error:  # foreign code, which raises many kinds
                result.peer_failures[name] = " ".join(str(error).split())[:200] or repr(error)
        times = microseconds([*ours, *peers.values()], _ROUNDS)
        result.us = times.pop(0) if ours else None
        result.peers = dict(zip(peers, times, strict=True))

    def time_candidates(self) -> Iterator[Candidate]:
        """Times each plan in turn. One whose output is wrong is flagged, and still timed."""
        for plan in self._plans:
            candidate = Candidate(plan.variant.name, plan.microseconds, failure="did not finish")
            self._result.candidates.append(candidate)
            try:
                recording = Recording(self._plugin(candidate.kernel), self._inputs)
                [candidate.us] = microseconds([recording], _CANDIDATE_ROUNDS)
                _check(recording, limit=1)
                candidate.failure = None
            except FmhaError as error:
                candidate.failure = str(error)
            yield candidate

    def _find_plans(self) -> list[support.Plan]:
        inputs = self._inputs
        if inputs.workload.dtype == "e4m3":
            raise UnsupportedError("this release has no FP8 kernel")
        if reason := support.refusal(inputs.spec, inputs.dtype):
            raise UnsupportedError(reason)
        shapes = {name: tuple(t.shape) for name, t in inputs.tensors(*inputs.caches[0]).items()}
        with _environment(TRT_FMHA_FAMILY=self._family):
            plans = support.plans(inputs.spec, inputs.dtype, shapes)
        if not plans:
            raise UnsupportedError(f"no {self._family or 'embedded'} kernel runs it on this GPU")
        return plans

    def _plugin(self, kernel: str | None = None) -> Contender:
        inputs = self._inputs
        tensors = inputs.tensors(*inputs.caches[0]).values()
        descs = [TensorDesc(str(t.dtype).removeprefix("torch."), tuple(t.shape)) for t in tensors]
        with _environment(TRT_FMHA_FAMILY=self._family, TRT_FMHA_KERNEL=kernel):
            context = Layer(ATTENTION, inputs.spec.to_attributes(), descs).create_context()
        shapes = [desc.shape for desc in descs]
        outputs = inputs.outputs()

        def call(k: Tensor, v: Tensor) -> Tensor:
            pointers = [tensor.data_ptr() for tensor in inputs.tensors(k, v).values()]
            stream = torch.cuda.current_stream().cuda_stream
            context.enqueue(shapes, pointers, [out.data_ptr() for out in outputs], stream)
            return outputs[0]

        return Contender(call)


def _record(contender: Contender, inputs: Inputs, limit: float) -> Recording:
    recording = Recording(contender, inputs)
    _check(recording, limit)
    return recording


def _check(recording: Recording, limit: float) -> None:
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
