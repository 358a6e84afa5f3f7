"""Times every candidate kernel on the benchmark's rows, and then on random shapes.

    python -m scripts.cost_model.record [--shapes 770] [--seconds 90] [--seed 0] [--out FILE]

It needs an H100 with 50 GB free. Results are not checked: the GPU tests do that.
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
import random
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from trt_fmha_plugin.bench.workloads import GemmWorkload, Row
from trt_fmha_plugin.runtime import cuda
from trt_fmha_plugin.runtime.host import Context, Layer, TensorDesc

from . import shapes, timings
from .model import Model, timed_variants
from .timings import Candidate, Timing

_ROUNDS = 5
_GRAPH_MICROSECONDS, _MOST_CALLS = 300, 40  # long enough to hide the host and the graph's start
# A kernel's other splits are timed up to this multiple of the cheapest estimate.
_SPLIT_LIMIT = 1.6
_POOL_BYTES, _BLOCK_VALUES, _ALIGNMENT = 6 << 30, 1 << 20, 1024
_CACHES = ("k", "v", "b")  # what a cold shape reads from memory, with the block scales


class Pool:
    """Device memory full of values of one kind. Each tensor is cut from it after the last one."""

    def __init__(self, block: npt.NDArray[Any]) -> None:
        self._memory, self._next = cuda.DeviceArray([_POOL_BYTES], "uint8"), 0
        start, filled = self._memory.pointer, block.nbytes
        cuda.call("cuMemcpyHtoD", start, block.ctypes.data, filled)
        while size := min(filled, _POOL_BYTES - filled):
            cuda.call("cuMemcpyDtoDAsync", start + filled, start, size, 0)
            filled += size
        cuda.synchronize()

    def take(self, desc: TensorDesc) -> int:
        size = math.prod(desc.shape) * np.dtype(desc.dtype).itemsize
        start = self._next if self._next + size <= _POOL_BYTES else 0
        self._next = start + math.ceil(size / _ALIGNMENT) * _ALIGNMENT
        return self._memory.pointer + start


class Recorder:
    """Times a shape's candidates by replaying a CUDA graph of each."""

    def __init__(self, model: Model, stream: int) -> None:
        self._model, self._stream = model, stream
        self._pools: dict[tuple[str, bool], Pool] = {}
        self._outputs = Pool(np.zeros(_BLOCK_VALUES, np.uint8))
        self._events: list[Any] = []
        self._loaded: set[str] = set()
        self._draw = random.Random(0)

    def record(self, row: Row) -> Timing:
        node = shapes.node_of(row)
        sizes = list(node.shapes.values())
        layer = Layer(node.spec.op_type, node.spec.to_attributes(), list(node.inputs.values()))
        workspace = self._outputs.take(TensorDesc("uint8", (layer.workspace_bytes_for(sizes),)))
        outputs = [self._outputs.take(desc) for desc in layer.output_descs(sizes)]
        indices = {
            name: cuda.DeviceArray.from_numpy(_indices(row, name, desc.shape))
            for name, desc in node.inputs.items()
            if desc.dtype == "int32"
        }
        warm = {
            name: indices[name].pointer if name in indices else self._take(name, desc)
            for name, desc in node.inputs.items()
        }
        cold = [n for n in warm if row.cold and n.removesuffix("_block_scales") in _CACHES]

        def launch(context: Context) -> None:
            inputs = warm | {name: self._take(name, node.inputs[name]) for name in cold}
            context.enqueue(sizes, list(inputs.values()), outputs, self._stream, workspace)

        contexts, graphs, calls = [], {}, {}
        for candidate, estimate in self._candidates(node).items():
            os.environ.update(TRT_FMHA_KERNEL=candidate.kernel, TRT_FMHA_SPLIT=candidate.split)
            contexts.append(layer.create_context(own_workspace=False))
            if candidate.kernel not in self._loaded:
                self._loaded.add(candidate.kernel)
                launch(contexts[-1])
            calls[candidate] = min(math.ceil(_GRAPH_MICROSECONDS / estimate), _MOST_CALLS)
            mode = cuda.driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            cuda.call("cuStreamBeginCapture", self._stream, mode)
            for _ in range(calls[candidate]):
                launch(contexts[-1])
            graph = cuda.call("cuStreamEndCapture", self._stream)
            graphs[candidate] = cuda.call("cuGraphInstantiate", graph, 0)
            cuda.call("cuGraphDestroy", graph)
        times = self._replay(graphs)
        for graph in graphs.values():
            cuda.call("cuGraphExecDestroy", graph)
        return Timing(row, {own: times[own] / calls[own] for own in graphs})

    def _candidates(self, node: shapes.Node) -> dict[Candidate, float]:
        """With their estimates: each kernel at its cheapest split, and its other likely ones."""
        problem = self._model.add(node)
        ranked = sorted(zip(self._model.estimates(problem), problem.candidates, strict=True))
        chosen, kernels = {}, set()
        for estimate, candidate in ranked:
            if candidate.kernel not in kernels or estimate <= _SPLIT_LIMIT * ranked[0][0]:
                chosen[candidate] = float(estimate)
                kernels.add(candidate.kernel)
        return chosen

    def _replay(self, graphs: dict[Candidate, Any]) -> dict[Candidate, float]:
        """The median microseconds of each. Every round has a new order, as in `trt-fmha bench`."""
        order = [
            own for _ in range(_ROUNDS) for own in self._draw.sample(list(graphs), len(graphs))
        ]
        while len(self._events) <= len(order):
            self._events.append(cuda.call("cuEventCreate", 0))
        cuda.call("cuEventRecord", self._events[0], self._stream)
        for candidate, end in zip(order, self._events[1:], strict=False):
            cuda.call("cuGraphLaunch", graphs[candidate], self._stream)
            cuda.call("cuEventRecord", end, self._stream)
        cuda.synchronize()
        spans: dict[Candidate, list[float]] = {candidate: [] for candidate in graphs}
        for candidate, events in zip(order, itertools.pairwise(self._events), strict=False):
            spans[candidate].append(1000 * cuda.call("cuEventElapsedTime", *events))
        return {candidate: statistics.median(own) for candidate, own in spans.items()}

    def _take(self, name: str, desc: TensorDesc) -> int:
        """Normal values, because zeros would spare the GPU its power limit; or scales of 1."""
        kind = desc.dtype, "scale" in name
        if kind not in self._pools:
            values = np.random.default_rng(0).standard_normal(_BLOCK_VALUES)
            if desc.dtype == "int8":
                values = (values * shapes.INT8_DEVIATION).clip(-127, 127)
            block = np.ones_like(values) if "scale" in name else values
            self._pools[kind] = Pool(block.astype(desc.dtype))
        return self._pools[kind].take(desc)


def _indices(row: Row, name: str, shape: tuple[int, ...]) -> npt.NDArray[np.int32]:
    """The values of an INT32 input."""
    if isinstance(row, GemmWorkload):
        return np.arange(row.batch + 1, dtype=np.int32) * np.int32(row.m)
    if name == "q_offsets":
        return row.offsets()
    if name == "page_table":
        return np.random.default_rng(0).permutation(math.prod(shape)).astype(np.int32)
    lengths = np.array(row.lengths() or [row.kv_len] * row.batch)
    values = np.arange(row.kv_len) < lengths[:, None] if name == "key_mask" else lengths
    return values.astype(np.int32)


def main() -> None:
    """The command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shapes", type=int, default=770, help="how many random ones")
    parser.add_argument("--seconds", type=float, default=90, help="start no shape after this")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=timings.RECORDED)
    arguments = parser.parse_args()
    os.environ["TRT_FMHA_PDL"] = "0"  # or each call would overlap the next
    model = Model()
    drawn = itertools.islice(shapes.random_rows(arguments.seed), max(arguments.shapes, 0))
    deadline = time.monotonic() + arguments.seconds
    cuda.ensure_context()
    gpu = cuda.call("cuDeviceGetName", 256, cuda.call("cuCtxGetDevice")).partition(b"\0")[0]
    with cuda.new_stream() as stream:
        recorder = Recorder(model, stream)
        with arguments.out.open("w", encoding="utf-8") as file:
            writer = timings.Writer(file, gpu.decode(), (v.name for v in timed_variants()))
            for row in itertools.chain(shapes.benchmark_rows(), drawn):
                if time.monotonic() > deadline:
                    break
                writer.write(recorder.record(row))
    print(f"{len(timings.read(arguments.out))} shapes are in {arguments.out}")


if __name__ == "__main__":
    main()
