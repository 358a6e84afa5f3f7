"""Captures launches into CUDA graphs, and times them on the current stream."""

from __future__ import annotations

import functools
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class _Replay:
    graph: torch.cuda.CUDAGraph
    launches: Callable[[], Any]  # keeps alive the memory that the graph uses

    def __call__(self) -> None:
        self.graph.replay()


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """The default stream cannot be captured, and cuBLAS keeps a workspace for each other one."""
    return torch.cuda.Stream(device)


def capture(launches: Callable[[], Any]) -> Callable[[], None]:
    """A function that replays the launches. They run once first, to load or compile kernels."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        launches()
        # torch.cuda.graph() would also collect garbage and empty the cache, which takes far longer.
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            launches()
        finally:
            graph.capture_end()
    stream.synchronize()
    return _Replay(graph, launches)


def microseconds(contenders: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """Each contender's median time.

    Every round runs them all in a new order, so that drifting clocks, and the throttling that one
    leaves to the next, hit all alike. The host never waits between them, so its latency is not
    timed.
    """
    for contender in contenders:
        contender()
    spans: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in contenders]
    draw, count = random.Random(0), len(contenders)
    for index in [index for _ in range(rounds) for index in draw.sample(range(count), count)]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        contenders[index]()
        end.record()
        spans[index].append((start, end))
    torch.cuda.synchronize()
    return [1000 * statistics.median(a.elapsed_time(b) for a, b in own) for own in spans]
