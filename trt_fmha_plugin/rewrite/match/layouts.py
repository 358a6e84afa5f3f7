"""Finds the earliest tensors that the node can read in place, and the latest it can write."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trt_fmha_plugin.graph.scope import result
from trt_fmha_plugin.graph.symbolic.indexing import runs
from trt_fmha_plugin.graph.symbolic.poly import Var, variables_of
from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.rewrite.match.core import Core
from trt_fmha_plugin.rewrite.match.routes import Chains, Stop

Digits = tuple[Var, ...]
# The variables behind each letter of a layout. A letter of size 1 has none.
Letters = Mapping[str, Digits]


@dataclass(frozen=True)
class Axes:
    """The role of each variable of a block. `heads` starts with `kv_heads`."""

    batch: Digits
    heads: Digits
    kv_heads: Digits
    query: Digits
    key: Digits
    depth: Digits
    width: Digits

    def letters(self, operand: str) -> Letters:
        """For "q", "k", "v" or "out"."""
        is_query = operand in ("q", "out")
        return {
            "b": self.batch,
            "s": self.query if is_query else self.key,
            "h": self.heads if is_query else self.kv_heads,
            "d": self.depth if operand in ("q", "k") else self.width,
        }


@dataclass(frozen=True)
class Placement:
    """A stop and a layout. Unless it is `direct`, nodes must bring it into that layout."""

    stop: Stop
    layout: Layout
    direct: bool
    # How many nodes of the original graph it saves.
    saved: int = 0

    def unmerged(self) -> Placement:
        """With an axis for each letter."""
        groups = tuple(self.layout.letters)
        direct = self.direct and groups == self.layout.groups
        return Placement(self.stop, Layout(groups), direct)


@dataclass(frozen=True)
class Routes:
    """The stops of "q", "k", "v" and "out", and the best of each."""

    axes: Axes
    stops: Chains
    best: Mapping[str, Placement]


def find_routes(core: Core, stops: Chains) -> Routes:
    """Tries each way to divide the leading axes into batch and heads."""
    free = [var for var in core.others if var not in core.query]
    # Scores of three axes have batch and heads in one. With four, the batch may be fixed at 1.
    is_merged = len(core.evaluator.analysis[result(core.softmax)].dims) < 4
    usual = core.leading or int(is_merged and len(free) > 1)
    choices = [free[cut:] for cut in (usual, *range(len(free) + 1))]
    choices.append([var for var in free if var.extent.size is not None])
    in_kv = variables_of(stops["k"][-1].index + stops["v"][-1].index)
    found = []
    for heads in choices:
        if all(var.extent.size is not None for var in heads):
            shared = max((n + 1 for n, var in enumerate(heads) if var in in_kv), default=0)
            batch = tuple(var for var in free if var not in heads)
            roles = (core.query, (core.key,), (core.depth,), (core.width,))
            axes = Axes(batch, tuple(heads), tuple(heads[:shared]), *roles)
            best = {name: _best(chain, axes.letters(name)) for name, chain in stops.items()}
            found.append(Routes(axes, stops, best))
    return max(found, key=lambda routes: sum(place.saved for place in routes.best.values()))


def place(stop: Stop, letters: Letters) -> Placement | None:
    """The layout in which a stop's memory already is, if there is one."""
    axes = runs(stop.index)
    if any(run.offset != 0 or run.length != dim for run, dim in zip(axes, stop.shape, strict=True)):
        return None
    order = _spell([var for run in axes for var in run.digits], letters)
    if not order or order[-1] != "d" or set(order) != {x for x in letters if letters[x]}:
        return None
    groups = [_spell(run.digits, letters) for run in axes]
    absent = [letter for letter in "sbh" if not letters[letter]]
    spare = sorted(absent[: groups.count("")], key="bhs".index)
    named = [spare.pop(0) if group == "" and spare else group or "" for group in groups]
    spelt = "".join(named)
    mixed = any("b" in group and "s" in group for group in named)
    if all(named) and "s" in spelt and spelt[-1] == "d" and not mixed:
        return Placement(stop, Layout(tuple(named)), True)
    return Placement(stop, Layout((*(x for x in "bs" if x in absent), *order)), False)


def _spell(digits: Sequence[Var], letters: Letters) -> str | None:
    """The letters that a row of variables makes up, each whole."""
    text, rest = "", tuple(digits)
    while rest:
        letter = next((x for x, own in letters.items() if own and rest[: len(own)] == own), None)
        if letter is None:
            return None
        text, rest = text + letter, rest[len(letters[letter]) :]
    return text


def _best(stops: Sequence[Stop], letters: Letters) -> Placement:
    best = None
    for saved, stop in enumerate(stops):
        if not stop.step or (found := place(stop, letters)) is None:
            continue
        # Trading the graph's own Reshape for a new one gains nothing.
        order = [[x for x in p.layout.letters if letters[x]] for p in (best or found, found)]
        same = best is not None and order[0] == order[1] and best.stop.scale == stop.scale
        if best is not None and best.direct and same and not found.direct:
            best = dataclasses.replace(best, saved=saved + 1)
        else:
            best = dataclasses.replace(found, saved=saved + 1)
    allowed = {var for own in letters.values() for var in own}
    usable = [stop for stop in stops if stop.step and variables_of(stop.index) <= allowed]
    return best or Placement(usable[-1], Layout(tuple("bshd")), False)
