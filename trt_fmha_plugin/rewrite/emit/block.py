"""Replaces one traced block by a plugin node."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from trt_fmha_plugin.graph.builder import Builder, Length
from trt_fmha_plugin.graph.scope import Blocked, Node, arg, kind, result
from trt_fmha_plugin.graph.small_floats import FP8
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import HALVES, Unknown
from trt_fmha_plugin.graph.symbolic.indexing import extent, position, runs
from trt_fmha_plugin.graph.symbolic.poly import Poly, Var
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.operators import AttentionSpec
from trt_fmha_plugin.rewrite.emit.fusion import Fusion, Refused, add_attention, form_of
from trt_fmha_plugin.rewrite.emit.magnitudes import gain_excess, range_notes, within_range
from trt_fmha_plugin.rewrite.emit.mask_inputs import MaskInputs
from trt_fmha_plugin.rewrite.emit.materialize import Groups, Materializer
from trt_fmha_plugin.rewrite.emit.packing import Packed, Packer
from trt_fmha_plugin.rewrite.emit.precision import (
    INT8,
    Precision,
    Ranges,
    choose_for_paging,
    choose_precision,
    fall_back,
)
from trt_fmha_plugin.rewrite.masks.conditions import read_terms
from trt_fmha_plugin.rewrite.masks.flags import choose_mask
from trt_fmha_plugin.rewrite.match import reading
from trt_fmha_plugin.rewrite.match.broadcasts import free_lengths, with_own_axes
from trt_fmha_plugin.rewrite.match.core import Core, Unshaped
from trt_fmha_plugin.rewrite.match.layouts import Letters, Placement, Routes, find_routes
from trt_fmha_plugin.rewrite.match.routes import Stop

FLOAT = TensorProto.FLOAT
# The values of `rewrite`'s cache.
CACHES = PAGED, IN_PLACE, GROWING = "paged", "in-place", "growing"
_OUT_TYPES: dict[int, str] = {
    helper.np_dtype_to_tensor_dtype(np.dtype(dtype)): name
    for name, dtype in operators.OUT_TYPES.items()
}


@dataclass(frozen=True)
class Options:
    """The choices of `rewrite` that shape a node."""

    precision: str | None
    pack_qkv: bool
    right_padded: bool
    cache: str | None = None


class Emitter:
    """Fuses the blocks of one scope, which share their masks."""

    def __init__(self, builder: Builder, analysis: Analysis, options: Options) -> None:
        self._build = builder
        self._analysis = analysis
        self._options = options
        self._packer = Packer(builder, analysis)
        self._shared: dict[Hashable, dict[Hashable, str]] = {}

    def fuse(self, core: Core, ranges: Ranges | None) -> Fusion:
        """Adds the node, or raises and leaves the graph's meaning as it was."""
        wanted = self._options.precision
        if self._options.cache == PAGED and wanted is None:
            precision = choose_for_paging(core)
        else:
            precision = choose_precision(core, wanted, ranges)
        try:
            return self._fuse(core, precision)
        except Refused as refused:
            if not precision.uses_fp8:
                raise
            return self._fuse(core, fall_back(core, self._options.precision, str(refused)))

    def _fuse(self, core: Core, precision: Precision) -> Fusion:
        stretched, types = core.stretches, precision.types
        chains = with_own_axes(within_range(core, precision.chains, types), stretched)
        routes, terms = find_routes(core, chains), read_terms(core)
        axes = routes.axes
        notes = [*precision.notes, *terms.notes, *range_notes(core, routes, types)]
        if copied := ", ".join(part.upper() for part in "qkv" if stretched[part]):
            notes.append(
                f"it copies {copied} in case a dynamic axis is 1 and broadcasts: to avoid that, "
                "give equal input axes the same name"
            )
        mask = choose_mask(terms, axes, core.evaluator.memory.opaque, self._analysis.lengths)
        if self._options.right_padded:
            mask.assume_right_padding(axes)
        if mask.counts_keys:
            notes.append("the key mask is reduced to lengths, so padding must be on the right")
        sizes = _head_sizes(core)
        padding = {part: _padding(core, part, precision) for part in "qkv"}
        if any(padding.values()):
            notes.append(f"heads of size {sizes['q']}/{sizes['v']} are padded with zeros")

        sources = self._sources(
            core, routes, precision, packs=not (any(padding.values()) or copied)
        )
        # Shapes are taken from what the node reads, so that the tensors it replaces can go.
        anchors: list[Stop] = []
        edits: dict[str, str] = {}
        inputs, layouts, units = {}, {}, {}
        for parts, source in sources.items():
            placement = source.placement.unmerged() if padding[parts[0]] else source.placement
            whole = self._stretched(core, source, placement, stretched[parts[0]])
            inputs[parts] = self._operand(core, parts, *whole, anchors, precision)
            layouts[parts[0]] = str(placement.layout)
            anchors += [] if parts == "v" else [whole[1].stop]
            gone = list(source.retired)
            for part, stop in zip(parts, source.stops, strict=True):
                units[part] = stop.unit
                gone += _before(routes.stops[part], stop) + [stop.tensor] * bool(source.retired)
            self._repoint(gone, [placement.stop], edits, required=False)
        maker = self._materializer(anchors, result(core.softmax))
        shared = self._shared.setdefault(free_lengths(core), {})
        inputs |= MaskInputs(self._build, maker, shared, axes).build(core, mask, types["q"])

        output = routes.best["out"].unmerged() if padding["v"] else routes.best["out"]
        spec = AttentionSpec(
            inputs=tuple(inputs),
            num_heads=extent(axes.heads).size or 0,
            num_kv_heads=extent(axes.kv_heads).size or 0,
            head_size=sizes["q"] + padding["q"],
            v_head_size=sizes["v"] + padding["v"],
            q_layout=layouts["q"],
            k_layout=layouts.get("k", AttentionSpec.k_layout),
            v_layout=layouts.get("v", AttentionSpec.v_layout),
            out_layout=str(output.layout),
            causal=mask.window_right == 0,
            alignment=mask.alignment,
            window_left=mask.window_left,
            window_right=mask.window_right or -1,
            chunk_size=mask.chunk_size,
            softcap=core.softcap,
            **_scaling(core, precision, units | {"out": output.stop.unit}),
        )
        lengths = (extent(digits).size for digits in (axes.batch, axes.query, axes.key))
        form = form_of(spec, types["q"], types["v"])
        fusion = Fusion(form.with_widening(spec), form, tuple(dict.fromkeys(notes)), *lengths)
        name = add_attention(self._build, core.softmax, fusion, list(inputs.values()))
        edits[output.stop.tensor] = self._result(core, name, precision, output, routes, maker)
        gone = [result(node) for node in core.interior[:-1]]
        self._repoint(gone, anchors, edits, required=True, stretched=bool(copied))
        self._repoint(_before(routes.stops["out"], output.stop), anchors, edits, required=True)
        self._analysis.scope.replace(edits)
        return fusion

    def _sources(
        self, core: Core, routes: Routes, precision: Precision, *, packs: bool
    ) -> Mapping[str, Packed]:
        """The node's data inputs by name."""
        sources = {}
        for part in "qkv":
            best = routes.best[part]
            dtype = self._analysis[best.stop.tensor].dtype
            sources[part] = Packed(best, routes.axes.letters(part), dtype, [best.stop])
        q_apart = core.gains or precision.types["q"] != precision.types["k"]
        for parts in () if not packs else ("kv",) if q_apart else ("qkv", "kv"):
            # Projections with FP8 steps of their own each keep a Q node, which TensorRT fuses.
            steps = {routes.stops[part][-1].step for part in parts}
            merges = self._options.pack_qkv and (precision.types["k"] != FP8 or len(steps) == 1)
            finders = [self._packer.existing, *[self._packer.merged] * merges]
            if packed := next(filter(None, (find(routes, parts) for find in finders)), None):
                return {**{x: sources[x] for x in sources if x not in parts}, parts: packed}
        return sources

    def _stretched(
        self, core: Core, source: Packed, placement: Placement, lengths: Mapping[Var, Poly]
    ) -> tuple[Packed, Placement]:
        """An operand with some of its axes broadcast to these strict lengths."""
        if not lengths:
            return source, placement
        build, stop = self._build, placement.stop
        limit = self._analysis.scope.positions[core.out.tensor]
        maker = Materializer(build, self._analysis.strict, (), limit)
        whole = {Poly(var): maker.length(length) for var, length in lengths.items()}
        name, dtype = stop.tensor, source.dtype
        if dtype == FP8:
            name, dtype = build.dequantise(name, 1, FP8, HALVES[0]), HALVES[0]
        name = build.op("Expand", name, build.vector([whole.get(x, 1) for x in stop.index]))
        shape = [
            entry.symbol.extent if entry in whole and isinstance(entry.symbol, Var) else dim
            for entry, dim in zip(stop.index, stop.shape, strict=True)
        ]
        stop = dataclasses.replace(stop, tensor=name, shape=tuple(shape))
        return dataclasses.replace(source, dtype=dtype), dataclasses.replace(placement, stop=stop)

    def _operand(
        self,
        core: Core,
        parts: str,
        source: Packed,
        placement: Placement,
        anchors: Sequence[Stop],
        precision: Precision,
    ) -> str:
        """One data input, in the node's layout and type."""
        build, groups = self._build, _groups(placement, source.letters)
        name, present, dtype = placement.stop.tensor, source.dtype, precision.types[parts[0]]
        maker = self._materializer([placement.stop, *anchors], core.out.tensor)
        padding = _padding(core, parts[0], precision)
        if present == FP8 and (padding or not placement.direct):
            # Few operators take FP8.
            name, present = build.dequantise(name, 1, FP8, HALVES[0]), HALVES[0]
        if not placement.direct:
            stop = dataclasses.replace(placement.stop, tensor=name)
            name = maker.arrange(stop, groups, full=range(len(groups)))
        if parts == "q" and core.gains:
            name = self._scaled(core, core.gains, build.cast(name, present, FLOAT), groups, maker)
            if (excess := gain_excess(core)) != 1:
                name = build.op("Div", name, build.constant(excess, FLOAT))
            present = FLOAT
        if padding:
            name = build.op("Pad", name, build.constant([0] * (2 * len(groups) - 1) + [padding]))
        if dtype in HALVES:
            return build.cast(name, present, dtype)
        steps = [stop.step for stop in source.stops]
        if len(set(steps)) == 1:
            own = self._own_q(name, steps[0], dtype)
            return own or build.quantise(name, present, steps[0], dtype)
        # TensorRT quantises activations with one scale only.
        columns = build.constant(np.repeat(steps, source.widths), FLOAT)
        ratios = build.op("Div", build.cast(name, present, FLOAT), columns)
        return build.quantise(ratios, FLOAT, 1, dtype)

    def _own_q(self, name: str, step: float, narrow: int) -> str | None:
        """The result of the graph's own Q node for a tensor, which may also be a cache."""
        analysis = self._analysis
        for node in analysis.scope.readers.get(name, ()):
            if kind(node) == "QuantizeLinear" and reading.step(analysis, node, narrow) == step:
                return result(node)
        return None

    def _result(
        self,
        core: Core,
        name: str,
        precision: Precision,
        output: Placement,
        routes: Routes,
        maker: Materializer,
    ) -> str:
        """The node's output in the shape and type of the tensor that it replaces."""
        build, groups = self._build, _groups(output, routes.axes.letters("out"))
        dtype, wanted = precision.types["out"], self._analysis[output.stop.tensor].dtype
        padded = _padding(core, "v", precision)
        if dtype not in (*HALVES, wanted):
            name, dtype = build.dequantise(name, output.stop.step, dtype, wanted), wanted
        elif dtype == FP8 and (padded or not output.direct):
            name, dtype = build.dequantise(name, 1, FP8, HALVES[0]), HALVES[0]
        if padded:
            name = build.slice(name, -1, 0, -padded)
        if core.output_gains:
            wide = build.cast(name, dtype, FLOAT)
            name, dtype = self._scaled(core, core.output_gains, wide, groups, maker), FLOAT
        if not output.direct:
            written = Stop(name, tuple(map(extent, groups)), tuple(map(position, groups)))
            name = maker.arrange(written, [run.digits for run in runs(output.stop.index)])
        if wanted == FP8:
            return build.quantise(name, dtype, 1, FP8)
        return build.cast(name, dtype, wanted)

    def _scaled(
        self,
        core: Core,
        gains: Sequence[reading.Term],
        name: str,
        groups: Groups,
        maker: Materializer,
    ) -> str:
        for gain in gains:
            element = core.evaluator.indexer.operand(gain.node, gain.place, gain.index)
            value = Poly(core.evaluator.load(element))
            if gain.node.op == "Where":
                sides = [name, self._build.constant(0, FLOAT)]
                keeps = reading.constant(core.evaluator, gain.node, 2, gain.index) == 0
                condition = maker.values(value, TensorProto.BOOL, groups)
                name = self._build.op("Where", condition, *(sides if keeps else sides[::-1]))
            else:
                name = self._build.op(gain.node.op, name, maker.values(value, FLOAT, groups))
        return name

    def _repoint(
        self,
        gone: Sequence[str],
        anchors: Sequence[Stop],
        edits: dict[str, str],
        *,
        required: bool,
        stretched: bool = False,
    ) -> None:
        """Rebuilds the nodes that read only the shape or type of a tensor that should go.

        `stretched` anchors may be longer than that tensor, so its strict lengths come first.
        """
        analysis, build = self._analysis, self._build
        for name in gone:
            for node in reading.form_readers(analysis.scope, name):
                output = analysis[result(node)]
                if kind(node) == "CastLike":
                    edits[result(node)] = build.cast(arg(node), 0, output.dtype)
                    continue
                try:
                    edits[result(node)] = build.vector(self._shape(node, anchors, stretched))
                except Unknown:
                    if required:
                        raise Blocked(node, "it needs a length that only the scores have") from None

    def _shape(self, node: Node, anchors: Sequence[Stop], stretched: bool) -> list[Length]:
        """The entries of a Shape node's result."""
        strict, limit = self._analysis.strict, self._analysis.scope.positions[result(node)]
        usual, exact = (
            self._materializer(anchors, result(node)),
            Materializer(self._build, strict, (), limit),
        )
        dims = self._analysis[arg(node)].dims
        pairs = list(zip(dims, strict[arg(node)].dims if stretched else dims, strict=True))
        return [
            exact.length(own)
            if stretched and strict.lengths.follows_inputs(own)
            else usual.length(dim)
            for dim, own in pairs[node.attrs.get("start") : node.attrs.get("end")]
        ]

    def _materializer(self, anchors: Sequence[Stop], before: str) -> Materializer:
        limit = self._analysis.scope.positions[before]
        return Materializer(self._build, self._analysis, anchors, limit)


def _head_sizes(core: Core) -> dict[str, int]:
    depth, width = core.depth.extent.size, core.width.extent.size
    if depth is None or width is None:
        raise Unshaped(core.softmax, "the head size is not a constant: export it as a fixed axis")
    return {"q": depth, "k": depth, "v": width}


def _scaling(core: Core, precision: Precision, units: Mapping[str, float]) -> dict[str, Any]:
    """The attributes that say what the node's numbers are worth."""
    types = precision.types
    own = [part for part in "qkv" if types[part] == FP8]
    folded = {part: 1.0 if part in own else unit for part, unit in units.items()}
    return {
        "scale": core.scale * gain_excess(core) * folded["q"] * folded["k"],
        "prob_scale": precision.prob_step,
        "out_scale": folded["v"] / units["out"],
        "out_type": _OUT_TYPES[types["out"]] if types["out"] != types["q"] else "",
        **{f"{part}_scale": units[part] for part in own},
        **(operators.USUAL_BLOCKS if precision.on_the_fly else {}),
    }


def _padding(core: Core, part: str, precision: Precision) -> int:
    """The zeros that bring a head to a size which the kernels read."""
    return -_head_sizes(core)[part] % (
        16 if precision.uses_fp8 or precision.types[part] == INT8 else 8
    )


def _groups(placement: Placement, letters: Letters) -> Groups:
    return [
        tuple(v for letter in group for v in letters[letter]) for group in placement.layout.groups
    ]


def _before(stops: Sequence[Stop], last: Stop) -> list[str]:
    """The tensors between a product and the stop that the node uses."""
    return [stop.tensor for stop in stops[: stops.index(last)]]
