"""Finds which input axes go together, which are fixed after all, and what each counts."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph.inputs import attention, limits
from trt_fmha_plugin.graph.scope import Node, kind, result
from trt_fmha_plugin.graph.signature import Axis, Input, Use, is_side_name, kind_by_name
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import Call, Unknown
from trt_fmha_plugin.graph.symbolic.poly import ONE, Poly, Shape, Symbol
from trt_fmha_plugin.graph.symbolic.values import ARITHMETIC

_BROADCASTING = (*ARITHMETIC, "Div", "And", "Or", "Where", "Min", "Max", "Expand")
# Of two kinds that the graph shows for one axis, the later one counts.
_RANKING = ("batch", "length", "side", "room", "past")


@dataclasses.dataclass(frozen=True)
class _Place:
    """A dynamic axis of an input."""

    entry: Input
    index: int
    name: str

    @property
    def is_of_mask(self) -> bool:
        use = self.entry.use or Use()
        return use.role in ("mask", "additive", "summed") and not (use.rows or use.is_plane)

    @property
    def is_keys_of_mask(self) -> bool:
        return self.is_of_mask and self.index == len(self.entry.axes or ()) - 1 > 0


class InputAxes:
    """Adds to the equalities that `root` has proved those that a usual run meets."""

    def __init__(
        self, root: Analysis, inputs: Sequence[Input], nodes: Sequence[tuple[Analysis, Node]]
    ) -> None:
        self._root, self._inputs, self._nodes = root, inputs, nodes
        self._places = [
            _Place(entry, index, axis)
            for entry in inputs
            for index, axis in enumerate(entry.axes or ())
            if isinstance(axis, str)
        ]
        self._claims: list[tuple[Poly, str]] = []
        for analysis, node in nodes if self._places else ():
            with contextlib.suppress(Unknown, LookupError, ValueError, InputError):
                self._visit(analysis, analysis.call(node))
        for entry in inputs:
            self._visit_use(entry)
        limits.undo_strides(nodes, {s for p in self._places for s in self._length(p).symbols})
        # A body's equalities hold only while it runs, but the widths of its weights always do.
        for body in {analysis for analysis, _ in nodes} - {root}:
            for length in map(self._length, self._places):
                if ((fixed := body.lengths.resolve(length)).size or 0) > 1:
                    root.lengths.require(length, fixed)
        self._tie_namesakes()

    def traced(self) -> list[Input]:
        """The inputs with `traced` axes, and with the lengths of their uses in the same terms."""
        claims = self._claimed()
        kinds = {place: self._kind(place, claims) for place in self._places}
        names: dict[Symbol, Poly] = {}
        for place in sorted(self._places, key=lambda place: not place.name):
            if (symbol := self._length(place).symbol) and symbol not in names:
                is_taken = place.name and Poly(Symbol(place.name)) in names.values()
                own = f"{place.entry.name}[{place.index}]" if is_taken else place.name
                names[symbol] = Poly(Symbol(own or kinds[place]))

        def named(length: Poly | None) -> Poly | None:
            length = length and self._root.lengths.resolve(length)
            return (
                length.substitute(names) if length and set(length.symbols) <= set(names) else None
            )

        frames = {named(Poly(s)): own for s, own in limits.frames(self._nodes).items()}
        left = dict.fromkeys(filter(None, map(named, limits.table_limits(self._nodes))))

        def rewritten(entry: Input) -> Input:
            use = entry.use or Use()
            rows = tuple(filter(None, map(named, use.rows)))
            use = dataclasses.replace(
                use, rows=rows, extent=named(use.extent), count=named(use.count)
            )
            traced = {
                place.index: Axis(size, kinds[place], *frames.get(size, ()))
                for place in self._places
                if place.entry is entry and (size := named(self._length(place)))
            }
            symbols = {symbol for axis in traced.values() for symbol in axis.size.symbols}
            own = tuple(limit for limit in left if symbols.intersection(limit.symbols))
            return dataclasses.replace(entry, use=use, traced=traced, limits=own)

        return list(map(rewritten, self._inputs))

    def _length(self, place: _Place) -> Poly:
        return self._root[place.entry.name].dims[place.index]

    def _visit(self, analysis: Analysis, call: Call) -> None:
        op, roles = kind(call.node), attention.roles(call.node)
        if op in _BROADCASTING:
            shapes = [info.shape or () for info in call.inputs[: 1 if op == "Expand" else None]]
            _meet(call, analysis[result(call.node)].dims, shapes)
        elif op == "Softmax" and len(dims := call.dims()) >= 3 and dims[-1].size is None:
            self._claim_scores(dims[0], dims[-2], dims[-1])
        elif op == "Conv":
            dims = call.dims()
            call.lengths.require(dims[1], call.dims(1)[1] * call.node.attrs.get("group", 1))
            if len(dims) > 3 and all(dim.size is None for dim in dims[-2:]):
                self._claims += [(Poly(s), "side") for dim in dims[-2:] for s in dim.symbols]
        elif "q" in roles or "qkv" in roles:
            found = attention.extents(call)
            for left, right in found.equal:
                call.lengths.require(left, right)
            self._claim_scores(found.batch, found.queries, found.keys - found.past)
            for role, target in (
                *(
                    (role, (found.batch, ONE, found.queries, found.keys))
                    for role in ("mask", "bias")
                ),
                ("key_mask", (found.batch, found.keys)),
            ):
                shape = call.dims(roles[role]) if role in roles else ()
                if len(shape) > 1 and (role != "key_mask" or len(shape) == 2):
                    _meet(call, target, [shape])

    def _claim_scores(self, batch: Poly, queries: Poly, keys: Poly) -> None:
        self._claims += [(queries, "length"), (keys, "length")]
        if len(batch.symbols) == 1:
            self._claims.append((Poly(batch.symbols[0]), "batch"))
        if len(sides := keys.symbols) == 2 and keys == Poly(sides[0]) * Poly(sides[1]):
            self._claims += [(Poly(side), "side") for side in sides]

    def _visit_use(self, entry: Input) -> None:
        use = entry.use or Use()
        if use.extent and use.role in ("cache", "starts", "slots"):
            self._claims.append((use.extent, "room" if use.count else "past"))
        if use.count:
            self._claims.append((use.count, "length"))
        if use.is_plane and use.role == "mask":
            self._claims += [(dim, "side") for dim in self._root[entry.name].dims[-2:]]

    def _claimed(self) -> dict[Poly, str]:
        claims = sorted(self._claims, key=lambda claim: _RANKING.index(claim[1]))
        return {self._root.lengths.resolve(length): what for length, what in claims}

    def _tie_namesakes(self) -> None:
        """Axes of one name are equal, unless they count different tokens of a decoder."""
        claims = self._claimed()
        claimed = {place: claims.get(self._length(place)) for place in self._places}
        has_past = "past" in claimed.values()
        first: dict[tuple[str, bool, bool], _Place] = {}
        for place in self._places:
            if place.name and len(self._length(place).terms) == 1:
                key = (place.name, claimed[place] == "past", has_past and place.is_keys_of_mask)
                other = first.setdefault(key, place)
                self._root.lengths.require(self._length(place), self._length(other))

    def _kind(self, place: _Place, claims: Mapping[Poly, str]) -> str:
        claimed, named = claims.get(self._length(place), ""), kind_by_name(place.entry, place.index)
        is_plain = named == "formula" or (named == "side" and is_side_name(place.name))
        if is_plain and claimed in ("", "length"):
            return named
        # The keys of a mask that the graph ties to nothing are past and new tokens.
        if place.is_keys_of_mask and claimed in ("", "length"):
            return "mask"
        return claimed or ("length" if named == "side" and place.is_of_mask else named)


def _meet(call: Call, target: Shape, shapes: Sequence[Shape]) -> None:
    """Takes lengths that broadcast against each other to be equal, where neither is just 1."""
    for shape in shapes:
        for length, other in zip(shape[::-1], target[::-1], strict=False):
            pair = call.lengths.resolve(length), call.lengths.resolve(other)
            if ONE not in pair and not call.lengths.require(*pair):
                limits.require_square(call.lengths, *pair)
