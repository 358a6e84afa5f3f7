"""The file of timings: JSON lines, of which the first names the GPU and lists the kernels."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from trt_fmha_plugin.bench.workloads import GEMM, GemmWorkload, Row, Workload
from trt_fmha_plugin.runtime import support

RECORDED = Path(__file__).with_name("h100.jsonl")
SM = 90  # of the GPU that the constants describe
NEAR = 1.1  # a good choice takes at most this multiple of the fastest candidate's time
BENCHMARK = "benchmark"


class Candidate(NamedTuple):
    """The values of TRT_FMHA_KERNEL and TRT_FMHA_SPLIT that force one plan."""

    kernel: str
    split: str

    @classmethod
    def of(cls, plan: support.Plan) -> Candidate:
        split = f"{plan.teams},{'pair' if plan.paired else plan.ranks}" if plan.teams else ""
        return cls(plan.variant.name, split)

    @property
    def family(self) -> str:
        return self.kernel.split("_")[1]


@dataclass(frozen=True)
class Timing:
    """The times of one shape's candidates."""

    row: Row
    microseconds: dict[Candidate, float]

    @property
    def group(self) -> str:
        """Only the benchmark's rows have names."""
        return BENCHMARK if self.row.name else self.row.group

    def slowdown(self, choice: Candidate) -> float:
        """Beside the fastest candidate. One that was not timed counts as infinitely slow."""
        return self.microseconds.get(choice, float("inf")) / min(self.microseconds.values())


class Writer:
    """Writes each shape at once, so that a run which is cut short leaves a whole file."""

    def __init__(self, file: TextIO, gpu: str, kernels: Iterable[str]) -> None:
        self._file = file
        self._numbers = {name: number for number, name in enumerate(dict.fromkeys(kernels))}
        self._line({"gpu": gpu, "kernels": list(self._numbers)})

    def write(self, timing: Timing) -> None:
        """The times go by the kernel's place in the list, and then by split if it has any."""
        row = timing.row
        values = {field: getattr(row, field.name) for field in dataclasses.fields(row)}
        shape = {f.name: value for f, value in values.items() if value != f.default}
        times = {
            f"{self._numbers[kernel]} {split}".strip(): float(f"{us:.3g}")
            for (kernel, split), us in timing.microseconds.items()
        }
        self._line({"shape": shape | {"group": row.group}, "us": times})

    def _line(self, value: object) -> None:
        print(json.dumps(value, separators=(",", ":")), file=self._file, flush=True)


def read(path: Path = RECORDED) -> list[Timing]:
    """What a Writer wrote."""
    head, *lines = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    timings = []
    for line in lines:
        kind = GemmWorkload if line["shape"]["group"] == GEMM else Workload
        times = {}
        for key, us in line["us"].items():
            number, _, split = key.partition(" ")
            times[Candidate(head["kernels"][int(number)], split)] = us
        timings.append(Timing(kind(**line["shape"]), times))
    return timings
