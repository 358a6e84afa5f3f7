"""Builds the tensors that say where each kept token lies, packed and padded."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnx import TensorProto

from trt_fmha_plugin.graph.builder import Builder, Length
from trt_fmha_plugin.graph.scope import arg, kind
from trt_fmha_plugin.graph.symbolic.facts import FLOATS
from trt_fmha_plugin.graph.symbolic.poly import Poly
from trt_fmha_plugin.graph.unpadded import TOKEN_INDICES
from trt_fmha_plugin.rewrite.unpad.padding import Padding
from trt_fmha_plugin.rewrite.unpad.picks import Pick

INT32, INT64, BOOL = TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL
# A true sort would need TopK, which TensorRT limits to 3,840 entries.
_LENGTH_CLASSES = 16


class Indices:
    """The kept tokens are the real ones and the picked ones, in their order.

    They all follow from the mask. Of the input `token_indices` only the length is read, so no
    value in it can lead outside a tensor or change a result. Packed rows past the kept tokens
    repeat padding, and belong to no sequence.

    With `may_sort`, shorter sequences are packed first. The kernels start with the last, so their
    blocks then end together.
    """

    def __init__(
        self,
        build: Builder,
        padding: Padding,
        picks: Sequence[Pick],
        *,
        in_graph: bool,
        may_sort: bool,
    ) -> None:
        self._build, self._tokens, self._mask = build, padding.tokens, padding.mask
        self._in_graph = in_graph
        self.batch, self.length = build.dim(padding.mask, 0), build.dim(padding.mask, 1)
        self._shape = build.vector([self.batch, self.length])
        self._numbers = self._narrow(build.range(build.op("Mul", self.batch, self.length)))

        dtype = self._tokens.analysis[padding.mask].dtype
        wide = TensorProto.FLOAT if dtype in FLOATS else INT64
        value = build.constant(padding.value, wide)
        is_padding = build.op("Equal", build.cast(self._checked_mask(), dtype, wide), value)
        self._real = build.reshape(build.cast(build.op("Not", is_padding), BOOL, INT32), [-1])
        self._picked = [self._numbers_picked_by(pick) for pick in picks]
        self._kept = self._real
        for picked in self._picked:
            ones = build.op("Expand", self._int(1), build.op("Shape", picked))
            self._kept = build.op("ScatterElements", self._kept, picked, ones)

        grid = build.op("Reshape", self._kept, self._shape)
        counts = build.reduce_sum(grid, 1)
        ends = build.op("CumSum", counts, 0)
        self._total = build.slice(ends, 0, -1, 2**31 - 1)
        # [batch + 1]: where each sequence starts among the packed tokens, in their order.
        self.offsets = build.op("Concat", self._int([0]), ends, axis=0)
        self._starts = build.unsqueeze(build.op("Sub", ends, counts), [1])
        within = build.op("CumSum", grid, 1)
        # For each token, how many kept ones there are up to it: when padded, and when packed.
        self._unsorted = self._running = build.op("Add", within, self._starts)
        if may_sort and not in_graph and self._tokens.batch != 1:
            ranks, ends = self._sorted(counts)
            self.offsets = build.op("ScatterElements", self.offsets, ranks, ends)
            self._starts = build.unsqueeze(build.op("Sub", ends, counts), [1])
            self._running = build.op("Add", within, self._starts)

    @property
    def keeps_padding(self) -> bool:
        return bool(self._picked)

    @functools.cached_property
    def sources(self) -> str:
        """[tokens]: the number of each packed token among the padded ones. It is never empty."""
        build = self._build
        if self._in_graph:
            marks = build.op("Concat", self._kept, self._int([1]), axis=0)
            found = build.reshape(build.op("NonZero", build.cast(marks, INT32, BOOL)), [-1])
            last = build.op("Sub", build.dim(self._kept, 0), 1)
            return self._narrow(self._least(found, last))
        dropped = build.op("Sub", self._numbers, build.reshape(self._unsorted, [-1]))
        places = build.op(
            "Where",
            build.cast(self._kept, INT32, BOOL),
            build.op("Sub", build.reshape(self._running, [-1]), self._int(1)),
            build.op("Add", self._total, dropped),
        )
        order = build.op("ScatterElements", self._numbers, places, self._numbers)
        count = build.dim(TOKEN_INDICES, 0)
        for picked in self._picked:
            count = build.op("Add", count, build.dim(picked, 0))
        return build.slice(order, 0, 0, self._most(count, build.constant([1])))

    @functools.cached_property
    def count(self) -> str:
        """The number of packed tokens, as a one-element vector."""
        return self._build.dim(self.sources, 0)

    @functools.cached_property
    def positions(self) -> str:
        """[tokens]: the position of each packed token in its padded sequence."""
        return self._build.op("Mod", self.sources, self._narrow(self.length))

    @functools.cached_property
    def targets(self) -> str:
        """[batch, length]: the packed token for each padded one.

        Dropped padding repeats the padding that its sequence keeps, or else a neighbour in that
        sequence: another's NaN would outlast a product with the mask.
        """
        build, one, ranks = self._build, self._int(1), self._running
        if self._picked:
            kept, real = (build.op("Reshape", x, self._shape) for x in (self._kept, self._real))
            spare = build.op("Mul", ranks, build.op("Sub", kept, real))
            last = build.reduce("ReduceMax", spare, [1], keep=True)
            is_dropped = build.op("Less", kept, self._least(last, one))
            ranks = build.op("Where", is_dropped, last, ranks)
        own = self._most(ranks, build.op("Add", self._starts, one))
        return build.op("Sub", self._least(own, self._narrow(self.count)), one)

    @functools.cached_property
    def key_mask(self) -> str:
        """[1, tokens]: 0 for a packed token that is padding."""
        return self._build.reshape(self._build.op("Gather", self._real, self.sources), [1, -1])

    def size(self, poly: Poly) -> Length:
        """A length that is a multiple of the batch's sizes. Raises Unknown for any other."""
        axes, number = self._tokens.factors(poly)
        factors: list[Length] = [(self.batch, self.length)[axis] for axis in axes]
        if number != 1 or not factors:
            factors.append(number)
        return functools.reduce(functools.partial(self._build.op, "Mul"), factors)

    def _sorted(self, counts: str) -> tuple[str, str]:
        """Each sequence's rank from 1, and the end of its tokens, by a counting sort."""
        build = self._build
        scaled = build.op("Mul", counts, self._int(_LENGTH_CLASSES))
        classes = build.op("Div", scaled, self._narrow(build.op("Add", self.length, 1)))
        column = self._int([[number] for number in range(_LENGTH_CLASSES)])
        members = build.cast(build.op("Equal", classes, column), BOOL, INT32)
        first = build.op("Mul", classes, self._narrow(self.batch))
        places = build.op("Add", first, self._narrow(build.range(self.batch)))

        def up_to(table: str) -> str:
            return build.op("Gather", build.op("CumSum", build.reshape(table, [-1]), 0), places)

        return up_to(members), up_to(build.op("Mul", members, counts))

    def _checked_mask(self) -> str:
        """The mask, through nodes that fail at run time if another input has more tokens.

        The original may broadcast a mask of one row, for which `token_indices` would be too short.
        """
        build, tokens, mask = self._build, self._tokens, self._mask
        for value in tokens.analysis.scope.proto.input:
            dims = tokens.analysis[value.name].shape or ()
            sizes: list[Length] = [
                build.dim(value.name, dims.index(dim)) if dim.size is None and dim in dims else 1
                for dim in (tokens.batch, tokens.length)
            ]
            if value.name != self._mask and sizes != [1, 1]:
                mask = build.op("Expand", mask, build.vector(sizes))
        return mask if mask == self._mask else build.op("Reshape", mask, self._shape)

    def _numbers_picked_by(self, pick: Pick) -> str:
        build, node = self._build, pick.node
        grid = build.op("Reshape", self._numbers, self._shape)
        dims = self._tokens.analysis[arg(node)].dims
        sequence, position = self._tokens.flat_strides(pick.axes, dims)
        if sequence and position and position.divide(sequence * self._tokens.batch):
            grid = build.transpose(grid, [1, 0])
        shape = [1 if axis in pick.features else self.size(dim) for axis, dim in enumerate(dims)]
        others = [tensor.name for tensor in node.inputs[1:]]
        for axis in pick.features if kind(node) == "GatherElements" else ():
            others[0] = build.slice(others[0], axis, 0, 1)
        picked = build.op(node.op, build.reshape(grid, shape), *others, **node.attrs)
        return build.reshape(picked, [-1])

    def _int(self, value: int | list[int] | list[list[int]]) -> str:
        return self._build.constant(value, INT32)

    def _narrow(self, name: str) -> str:
        return self._build.cast(name, INT64, INT32)

    # Min and Max take no integers before opset 12.
    def _least(self, a: str, b: str) -> str:
        return self._build.op("Where", self._build.op("Less", a, b), a, b)

    def _most(self, a: str, b: str) -> str:
        return self._build.op("Where", self._build.op("Less", a, b), b, a)
