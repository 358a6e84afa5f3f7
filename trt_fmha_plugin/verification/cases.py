"""The inputs that `verify` tries when it is given none."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph.inputs import traced_inputs
from trt_fmha_plugin.graph.signature import (
    Input,
    Shapes,
    Sizes,
    Use,
    choose_shapes,
    format_shapes,
    model_inputs,
)
from trt_fmha_plugin.progress import Progress, begin, steps
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.verification.coverage import Coverage
from trt_fmha_plugin.verification.feeds import FeedMaker
from trt_fmha_plugin.verification.rows import row_errors

# An axis, by the name of its input and its index.
Place = tuple[str, int]

# Lengths that fill no tile, within one tile and across several, and one step of generation.
_PLANS = (
    (Sizes(batch=2, length=9, past=0, stagger=4), "none"),
    (Sizes(batch=3, length=70, past=5, stagger=-33), "right"),
    (Sizes(batch=3, length=37, past=11, stagger=8), "left"),
    (Sizes(batch=2, length=1, past=67, stagger=6), "right"),
    (Sizes(batch=1, length=261, past=3, side=64, stagger=-130), "none"),
)
# More keys than one word of a packed mask holds.
_BEFORE_BROADCAST = Sizes(batch=2, length=35, past=3, stagger=4)
_MAX_BROADCASTS = 16
_NAMED_INPUTS = 3
# Two runs of one model on equal numbers differ by less, even in BF16.
_ALIKE = 0.05
# Each has up to 4 times the tokens of the last, and so 16 times the scores.
_LARGER = tuple(Sizes(2, 261 * 4**n, past=5, side=64 * 2**n, stagger=8) for n in (1, 2, 3))
_MAX_SCORES = _MAX_INPUT_VALUES = 2**27
_PADDINGS = {"none": "no padding", "right": "right padding", "left": "left padding and holes"}


@dataclass(frozen=True)
class Case:
    """Inputs, and what the original model makes of them."""

    name: str
    feed: Arrays
    expected: Mapping[str, Any]
    # Whether an error from the fused model is only noted.
    may_be_refused: bool = False
    # The same for another result: the model declares axes equal that are not, in this feed.
    may_differ: bool = False
    # Whether one input has a single entry where the others have several.
    broadcasts: bool = False


def make_cases(
    model: ModelProto,
    session: CpuSession,
    given: Shapes,
    right_padded: bool,
    coverage: Coverage | None = None,
    progress: Progress | None = None,
    static: Collection[str] = (),
) -> list[Case]:
    """Cases that the model can run, with the shapes in `given` and guesses for the others.

    Larger ones are added while `coverage` finds the fused blocks too little exercised. The caches
    in `static` get room for the new tokens.
    """
    begin(progress, "Analysing the inputs")
    maker = _CaseMaker(model, session, given, right_padded, static)
    plans = enumerate(steps(progress, "Running the original", _PLANS))
    made = [maker.planned(sizes, padding, seed) for seed, (sizes, padding) in plans]
    cases = {case.name: case for case in made if case}
    if not cases:
        name, failure = next(iter(maker.failures.items()))
        raise InputError(
            f"the original model refuses the inputs made for it ({name}): give shapes, or inputs "
            f"in an .npz file. {failure}"
        )
    if coverage:
        begin(progress, "Measuring what the inputs test")
        # The second case is the first with padding, and mostly enough.
        for case in filter(None, (*made[1:], made[0])):
            coverage.observe(case.feed)
        cases.update((case.name, case) for case in maker.larger(coverage, progress))
    if not given:
        cases.update((case.name, case) for case in maker.broadcast(progress))
    return list(cases.values())


class _CaseMaker:
    def __init__(
        self,
        model: ModelProto,
        session: CpuSession,
        given: Shapes,
        right_padded: bool,
        static: Collection[str],
    ) -> None:
        self._session, self._given, self._right_padded = session, given, right_padded
        self._inputs, self._by_name = traced_inputs(model, static), model_inputs(model)
        self._feeds = FeedMaker(self._inputs)
        self._cases: dict[str, Case] = {}
        self.failures: dict[str, InputError] = {}

    def planned(self, sizes: Sizes, padding: str, seed: int) -> Case | None:
        """The first case near these sizes that the model accepts."""
        is_audio = any(
            (entry.use or Use()).role == "signal"
            or re.search("input_values|audio|wav|speech", entry.name.lower())
            for entry in self._inputs
        )
        return self._first(_attempts(sizes, is_audio), padding, seed)

    def larger(self, coverage: Coverage, progress: Progress | None) -> Iterator[Case]:
        """Those of ever larger cases that show more than the ones before."""
        for sizes in steps(progress, "Enlarging the inputs", _LARGER):
            if not coverage.wants_larger or 16 * coverage.most_scores > _MAX_SCORES:
                return
            shapes = choose_shapes(self._inputs, sizes, self._given).values()
            if sum(map(math.prod, shapes)) > _MAX_INPUT_VALUES:
                return
            before, attempts = coverage.strength, (sizes, dataclasses.replace(sizes, stagger=0))
            if case := self._first(attempts, "right", len(_PLANS)):
                coverage.observe(case.feed)
            if case and coverage.strength > before:
                yield from filter(None, (case, self._first(attempts, "left", len(_PLANS))))
            elif not coverage.is_blind:
                return

    def broadcast(self, progress: Progress | None) -> Iterator[Case]:
        """Cases with some axes at 1 and the others as usual, where the model accepts that."""
        singles, groups = _shared_axes(self._inputs)[:_MAX_BROADCASTS], _lengths(self._inputs)
        usual = self.planned(_BEFORE_BROADCAST, "left", 0) if singles or groups else None
        if usual is None:
            return
        trials = [*({place} for place in singles), *groups]
        for seed, places in enumerate(steps(progress, "Trying broadcast axes", trials)):
            shapes = {
                name: tuple(1 if (name, n) in places else size for n, size in enumerate(x.shape))
                for name, x in usual.feed.items()
            }
            changed = [name for name, x in usual.feed.items() if x.shape != shapes[name]]
            label = format_shapes({name: shapes[name] for name in changed[:_NAMED_INPUTS]})
            case = self._case(label, shapes, "left", seed) if changed else None
            if case and seed >= len(singles):
                yield case
            elif case and self._broadcasts(case, usual):
                name, index = singles[seed]
                entry = next(entry for entry in self._inputs if entry.name == name)
                is_tied = _has_namesake(self._inputs, entry, index)
                yield dataclasses.replace(
                    case,
                    may_be_refused=is_tied or not _is_mask(entry),
                    may_differ=is_tied and not _is_mask(entry),
                    broadcasts=True,
                )

    def _broadcasts(self, case: Case, usual: Case) -> bool:
        """Whether the model takes one entry for all. Some run on, but compute something else."""
        feed = {
            name: np.broadcast_to(x, usual.feed[name].shape).copy() for name, x in case.feed.items()
        }
        try:
            results = self._session.run(feed)
        except InputError:
            return False
        return all(
            x.shape == case.expected[name].shape
            and row_errors(x, case.expected[name]).max(initial=0) < _ALIKE
            for name, x in results.items()
        )

    def _first(self, attempts: Iterable[Sizes], padding: str, seed: int) -> Case | None:
        # Names are the last resort, where the graph was misread.
        for inputs, sizes in itertools.product((self._inputs, self._by_name), attempts):
            shapes = choose_shapes(inputs, sizes, self._given)
            if case := self._case(_describe(shapes), shapes, padding, seed):
                return case
        return None

    def _case(self, name: str, shapes: Shapes, padding: str, seed: int) -> Case | None:
        padding = "right" if self._right_padded and padding == "left" else padding
        name += f", {_PADDINGS[padding]}" if self._feeds.pads else ""
        if name not in self._cases and name not in self.failures:
            feed = self._feeds.make(shapes, padding, seed)
            try:
                self._cases[name] = Case(name, feed, self._session.run(feed))
            except InputError as error:
                self.failures[name] = error
        return self._cases.get(name)


def _attempts(sizes: Sizes, is_audio: bool) -> Iterator[Sizes]:
    """Models tie axes of different names, limit their lengths and need certain image sizes."""
    yield sizes
    sizes = dataclasses.replace(sizes, stagger=0)
    yield sizes
    if is_audio:  # A speech model's first frame takes 400 samples, and each further one 320.
        yield dataclasses.replace(sizes, length=400 + 64 * sizes.length)
    yield dataclasses.replace(sizes, side=64)
    yield dataclasses.replace(sizes, side=224)
    # Some work on whole chunks of tokens.
    yield dataclasses.replace(sizes, length=-(-sizes.length // 64) * 64)
    while sizes.length + sizes.past > 8:
        sizes = dataclasses.replace(sizes, length=-(-sizes.length // 2), past=sizes.past // 2)
        yield sizes


def _is_mask(entry: Input) -> bool:
    return entry.use is not None and entry.use.role in ("mask", "additive")


def _has_namesake(inputs: Sequence[Input], entry: Input, index: int) -> bool:
    name = (entry.axes or ())[index]
    return name not in ("", "?") and sum((other.axes or ()).count(name) for other in inputs) > 1


def _shared_axes(inputs: Sequence[Input]) -> list[Place]:
    """The axes that are usually as long as others. Those of masks and biases come first."""
    counts = Counter(axis.size for entry in inputs for axis in entry.dynamic_axes.values())
    return [
        (entry.name, index)
        for entry in sorted(inputs, key=_is_mask, reverse=True)
        if (entry.use or Use()).role != "cache" and not entry.is_cache
        for index, axis in entry.dynamic_axes.items()
        if axis.kind != "side"
        and (_is_mask(entry) or (counts[axis.size] > 1 and not _has_namesake(inputs, entry, index)))
    ]


def _lengths(inputs: Sequence[Input]) -> list[set[Place]]:
    """The axes of each length, if there are several, so that many queries can meet one key."""
    axes = {(e.name, index): axis for e in inputs for index, axis in e.dynamic_axes.items()}
    sizes = dict.fromkeys(axis.size for axis in axes.values() if axis.kind == "length")
    groups = [{place for place, axis in axes.items() if axis.size == size} for size in sizes]
    return groups[:_MAX_BROADCASTS] if len(groups) > 1 else []


def _describe(shapes: Shapes) -> str:
    return " ".join(dict.fromkeys("x".join(map(str, shape)) for shape in shapes.values() if shape))
