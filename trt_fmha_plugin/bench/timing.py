"""Times contenders by replaying CUDA graphs of their calls, on the current stream."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from trt_fmha_plugin.bench.inputs import Contender, Operands
from trt_fmha_plugin.runtime.torch_backend import timing


class Recording:
    """A graph of one contender's calls, and the error of what a replay computes."""

    def __init__(self, contender: Contender, inputs: Operands) -> None:
        self._contender = contender  # keeps alive the memory that the graph uses
        self._inputs = inputs
        self.calls = inputs.workload.calls(len(inputs.caches))
        caches = list(itertools.islice(itertools.cycle(inputs.caches), self.calls))
        contender.call(*caches[0])  # loads or compiles the kernel
        self.graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph() would also collect garbage and empty the cache, which takes far longer.
        self.graph.capture_begin(capture_error_mode="relaxed")
        try:
            # Each result is dropped at once, so that all calls write to one buffer, as ours do.
            for cache in caches[:-1]:
                contender.call(*cache)
            self._out = contender.call(*caches[-1])
        finally:
            self.graph.capture_end()
        self._out.fill_(float("nan") if self._out.is_floating_point() else -128)
        self.graph.replay()
        self.error = inputs.error(self._out, contender.gain)

    def accuracy(self) -> tuple[float, float | None] | None:
        """See `Inputs.accuracy`."""
        return self._inputs.accuracy(self._out)


def microseconds(recordings: Sequence[Recording], rounds: int) -> list[float]:
    """Each recording's median time for one call."""
    times = timing.microseconds([recording.graph.replay for recording in recordings], rounds)
    return [time / recording.calls for time, recording in zip(times, recordings, strict=True)]
