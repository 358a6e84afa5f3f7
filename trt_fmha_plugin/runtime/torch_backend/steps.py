"""Runs the steps of a paged model as a few CUDA graphs, which share its pools."""

from __future__ import annotations

from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.runtime.paged import PagedInterface, StepSizes
from trt_fmha_plugin.runtime.torch_backend.model import Execution, TorchModel
from trt_fmha_plugin.runtime.torch_backend.tensors import memory_errors, to_numpy


class CapturedSteps:
    """Each step is padded to the next of a few sizes, whose graph is captured on first use."""

    def __init__(
        self, model: TorchModel, paged: PagedInterface, pages: int, notes: list[str]
    ) -> None:
        self._model, self._paged, self._pages, self._notes = model, paged, pages, notes
        with memory_errors():
            self.pools = model.tensors(paged.empty_pools(pages))
        self.executions: dict[StepSizes, Execution] = {}

    def __call__(self, feed: Arrays) -> Arrays:
        """The outputs other than the pools."""
        exact = self._paged.sizes_of(feed, self._pages)
        sizes = _rounded(exact)
        tensors = self._model.tensors(self._paged.padded(feed, sizes))
        execution = self.executions.get(sizes)
        if execution is None or execution.note:
            # This runs the step more than once, and each time writes the same to the same places.
            execution = self.executions[sizes] = self._model.prepare(tensors | self.pools)
            if execution.note and execution.note not in self._notes:
                self._notes.append(execution.note)
        else:
            execution.load(tensors)
        results = execution.results()
        for past, present in self._paged.pools.items():
            # The plugin writes in place. Its expansion, on the CPU, makes a new pool.
            if (pool := results.pop(present)).data_ptr() != self.pools[past].data_ptr():
                self.pools[past].copy_(pool)
        return {name: to_numpy(tensor[: exact.outputs]) for name, tensor in results.items()}


def _rounded(sizes: StepSizes) -> StepSizes:
    """Decoding keeps one token for each sequence, as that decides which kernel runs."""
    sequences = _next_power(sizes.sequences, 2)
    is_decoding = sizes.tokens == sizes.sequences
    tokens = sequences if is_decoding else _next_power(max(sizes.tokens, 32), 2)
    outputs = max(sequences, _next_power(sizes.outputs, 2))
    return StepSizes(tokens, sequences, _next_power(sizes.width, 4), outputs, sizes.pages)


def _next_power(size: int, base: int) -> int:
    power = 1
    while power < size:
        power *= base
    return power
