"""Times contenders by replaying CUDA graphs of their calls, on the current stream."""

from __future__ import annotations

import itertools
import random
import statistics
from collections.abc import Sequence

import torch

from trt_fmha_plugin.bench.inputs import Contender, Operands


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
    """Each recording's median time for one call.

    Every round replays all graphs in a new order, so that drifting clocks, and the throttling that
    one leaves to the next, hit all alike. The host never waits between replays, so its latency is
    not timed.
    """
    for recording in recordings:
        recording.graph.replay()
    spans: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in recordings]
    draw, count = random.Random(0), len(recordings)
    for index in [index for _ in range(rounds) for index in draw.sample(range(count), count)]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        recordings[index].graph.replay()
        end.record()
        spans[index].append((start, end))
    torch.cuda.synchronize()
    return [
        1000 * statistics.median(start.elapsed_time(end) for start, end in own) / recording.calls
        for recording, own in zip(recordings, spans, strict=True)
    ]
