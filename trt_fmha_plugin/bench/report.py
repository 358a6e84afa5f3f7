"""What was measured, as a table, as JSON and as a chart."""

from __future__ import annotations

import dataclasses
import importlib
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trt_fmha_plugin.errors import InputError, UnavailableError
from trt_fmha_plugin.files import atomic_write, save_json

PEER_NAMES = ("cuDNN", "FA3", "FA2")
DECODE_PEER_NAMES = ("FlashInfer", "XQA", "FlashMLA")
GEMM_PEER = "PyTorch"
_CELL_WIDTH = 9
_NO_CREDITS = dict.fromkeys(("Creator", "Date", "Format", "Type"))


@dataclass
class Candidate:
    """One plan for a workload, timed beside the cost model's estimate."""

    kernel: str
    estimate_us: float
    us: float | None = None
    failure: str | None = None


@dataclass
class Result:
    """One workload. A contender that was not timed, or whose output was wrong, has no time."""

    name: str
    group: str
    us: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    kernel: str | None = None
    error: float | None = None  # of our worst sampled row, as a multiple of its limit
    stored_error: float | None = None  # relative L2 over those rows, against the stored inputs
    original_error: float | None = None  # likewise, against the 16-bit inputs before quantising
    speedup: float | None = None  # our time in the run's first type over this one
    unsupported: str | None = None
    failure: str | None = None
    peer_failures: dict[str, str] = field(default_factory=dict)
    candidates: list[Candidate] = field(default_factory=list)
    calls: int = 1  # in one run of a model

    @property
    def ratio(self) -> float | None:
        """The best peer's time over ours."""
        return min(self.peers.values()) / self.us if self.peers and self.us else None


class Table:
    """Lines of fixed width, so that each can be printed as soon as it is known."""

    def __init__(
        self,
        names: Iterable[str],
        speedups: bool = False,
        errors: bool = False,
        peers: Sequence[str] = PEER_NAMES,
    ) -> None:
        self._peers = peers
        self._titles = ["speedup"] * speedups + ["stored", "16-bit"] * errors
        self._cell = max([_CELL_WIDTH, *(len(peer) + 1 for peer in peers)])
        self._width = max(len(name) for name in ("workload (us)", *names))

    def header(self) -> str:
        """The column titles."""
        return self._line("workload (us)", ["ours", *self._peers, "ratio", *self._titles], "kernel")

    def row(self, result: Result) -> str:
        """Times, and the best peer's over ours."""
        times = [_number(us) for us in (result.us, *map(result.peers.get, self._peers))]
        note = result.kernel or ""
        if result.failure:
            note += f" FAILED: {result.failure}"
        if result.unsupported:
            note = f"unsupported: {result.unsupported}"
        errors = {"stored": result.stored_error, "16-bit": result.original_error}
        more = {title: "-" if x is None else f"{x:.2e}" for title, x in errors.items()}
        more["speedup"] = _number(result.speedup, 2)
        cells = [*times, _number(result.ratio, 2), *(more[title] for title in self._titles)]
        return self._line(result.name, cells, note)

    def _line(self, name: str, cells: Sequence[str], note: str) -> str:
        middle = "".join(cell.rjust(self._cell) for cell in cells)
        return f"{name:<{self._width}}{middle}  {note}".rstrip()


def candidate_line(candidate: Candidate) -> str:
    """A plan's time and its estimate."""
    failure = f" FAILED: {candidate.failure}" if candidate.failure else ""
    estimate = _number(candidate.estimate_us)
    return f"  {_number(candidate.us):>7} est {estimate:>7} {candidate.kernel}{failure}"


def summary(results: Sequence[Result]) -> list[str]:
    """Each group's geometric means, then why peers are missing."""
    lines = []
    for group in dict.fromkeys(result.group for result in results):
        rows = [result for result in results if result.group == group]
        times = [result.us for result in rows if result.us]
        if not times:
            continue
        line = f"{group}: {statistics.geometric_mean(times):.1f} us"
        line += f" ({len(times)} of {len(rows)} rows)"
        if ratios := [result.ratio for result in rows if result.ratio]:
            line += f", {statistics.geometric_mean(ratios):.3f}x the best peer"
            line += f" ({len(ratios)} rows, lowest {min(ratios):.2f}x)"
        if speedups := [result.speedup for result in rows if result.speedup]:
            line += f", speedup {statistics.geometric_mean(speedups):.2f}x"
        for peer in PEER_NAMES + DECODE_PEER_NAMES:
            if ratios := [r.peers[peer] / r.us for r in rows if r.us and peer in r.peers]:
                line += f", {peer} {statistics.geometric_mean(ratios):.2f}x"
        lines.append(line)
    missing: dict[tuple[str, str], list[str]] = {}
    for result in results:
        for failure in result.peer_failures.items():
            missing.setdefault(failure, []).append(result.name)
    for (peer, reason), names in missing.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        lines.append(f"{peer} did not run {names[0]}{more}: {reason}")
    return lines


def model_total(results: Sequence[Result]) -> str:
    """The attention time of one run of a model, ours and with the best peer for each call."""
    counts = " + ".join(str(result.calls) for result in results)
    if not all(result.us for result in results):
        return f"{counts} calls: no total, as a row has no time"
    ours = sum(result.calls * (result.us or 0) for result in results)
    line = f"{counts} calls: {ours:.1f} us in all"
    if all(result.peers for result in results):
        peers = sum(result.calls * min(result.peers.values()) for result in results)
        line += f", the best peers {peers:.1f} us ({peers / ours:.2f}x)"
    return line


def write_json(results: Sequence[Result], path: Path) -> None:
    """Replaces the file atomically, so that an interrupted run leaves its finished rows."""
    save_json([dataclasses.asdict(result) for result in results], path)


def write_chart(results: Sequence[Result], path: Path, device: str) -> None:
    """A bar from 1 to each row's ratio; the suffix picks the format."""
    try:
        matplotlib = importlib.import_module("matplotlib")
        figures = importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise UnavailableError("--plot needs matplotlib: pip install matplotlib") from error
    rows = [(result, ratio) for result in results if (ratio := result.ratio)]
    if not rows:
        raise InputError("nothing to plot: no workload was timed beside a peer")
    figure = figures.Figure(figsize=(8, 1.2 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for group in dict.fromkeys(result.group for result, _ in rows):
        bars = {n: ratio for n, (result, ratio) in enumerate(rows) if result.group == group}
        drawn = axes.barh(list(bars), [ratio - 1 for ratio in bars.values()], left=1, label=group)
        axes.bar_label(drawn, [f"{ratio:.2f}" for ratio in bars.values()], padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), [result.name for result, _ in rows], parse_math=False)
    axes.set_ylim(len(rows), -1)
    axes.use_sticky_edges = False
    axes.margins(x=0.08)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"best peer's time / ours, {device}")
    axes.legend()
    # An SVG file keeps its text as text, and the same results give the same bytes.
    style = {"svg.fonttype": "none", "svg.hashsalt": "trt-fmha"}
    metadata = _NO_CREDITS if path.suffix == ".svg" else None
    with matplotlib.rc_context(style), atomic_write(path) as file:
        try:
            figure.savefig(file, format=path.suffix[1:] or None, metadata=metadata)
        except ValueError as error:
            raise InputError(f"cannot write {path}: {error}") from error


def _number(value: float | None, decimals: int = 1) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"
