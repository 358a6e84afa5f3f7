"""Replaces one traced block by a plugin node."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from trt_fmha_plugin import operators
from trt_fmha_plugin.operators import AttentionSpec
from trt_fmha_plugin.rewrite import reading
from trt_fmha_plugin.rewrite.builder import Builder
from trt_fmha_plugin.rewrite.core import Core, Unshaped
from trt_fmha_plugin.rewrite.flags import choose_mask
from trt_fmha_plugin.rewrite.layouts import Letters, Placement, Routes, find_routes
from trt_fmha_plugin.rewrite.mask_inputs import MaskInputs
from trt_fmha_plugin.rewrite.masks import read_terms
from trt_fmha_plugin.rewrite.materialize import Groups, Materializer
from trt_fmha_plugin.rewrite.packing import Packed, Packer
from trt_fmha_plugin.rewrite.precision import DTYPE_NAMES, INT8, Ranges, choose_precision
from trt_fmha_plugin.rewrite.routes import Stop
from trt_fmha_plugin.rewrite.scope import Blocked, Node, arg, kind, result
from trt_fmha_plugin.rewrite.symbolic.analysis import Analysis
from trt_fmha_plugin.rewrite.symbolic.facts import Unknown
from trt_fmha_plugin.rewrite.symbolic.indexing import extent, position, runs
from trt_fmha_plugin.rewrite.symbolic.poly import Poly
from trt_fmha_plugin.runtime import support

FLOAT = TensorProto.FLOAT


@dataclass(frozen=True)
class Options:
    """The choices of `rewrite` that shape a node."""

    precision: int | None
    pack_qkv: bool
    right_padded: bool


@dataclass(frozen=True)
class Fusion:
    """A node that has been added, for the report. A dynamic length is None."""

    spec: AttentionSpec
    dtype: str
    notes: tuple[str, ...] = ()
    batch: int | None = None
    queries: int | None = None
    keys: int | None = None


def add_attention(
    builder: Builder, blamed: Node, spec: AttentionSpec, dtype: int, inputs: Sequence[str]
) -> str:
    """Adds the node and returns its output. Raises Blocked if an engine build would refuse it."""
    if refusal := support.refusal(spec, DTYPE_NAMES[dtype]):
        raise Blocked(blamed, refusal)
    return builder.node(operators.ATTENTION, inputs, 1, operators.DOMAIN, **spec.to_attributes())[0]


class Emitter:
    """Fuses the blocks of one scope, which share their masks."""

    def __init__(self, builder: Builder, analysis: Analysis, options: Options) -> None:
        self._build = builder
        self._analysis = analysis
        self._options = options
        self._packer = Packer(builder, analysis)
        self._shared: dict[Hashable, str] = {}

    def fuse(self, core: Core, ranges: Ranges | None) -> Fusion:
        """Adds the node, or raises and leaves the graph's meaning as it was."""
        precision = choose_precision(core, self._options.precision, ranges)
        routes, terms, dtype = (
            find_routes(core, precision.chains),
            read_terms(core),
            precision.dtype,
        )
        axes, notes = routes.axes, [*precision.notes, *terms.notes]
        mask = choose_mask(terms, axes, core.evaluator.memory.opaque, self._analysis.lengths)
        if self._options.right_padded:
            mask.assume_right_padding(axes)
        if mask.counts_keys:
            notes.append("the key mask is reduced to lengths, so padding must be on the right")
        sizes = _head_sizes(core)
        padding = {part: _padding(core, part, dtype) for part in "qkv"}
        if any(padding.values()):
            notes.append(f"heads of size {sizes['q']}/{sizes['v']} are padded with zeros")

        sources = self._sources(core, routes, packs=not any(padding.values()))
        # Shapes are taken from what the node reads, so that the tensors it replaces can go.
        anchors: list[Stop] = []
        edits: dict[str, str] = {}
        inputs, layouts, units = {}, {}, {}
        for parts, source in sources.items():
            placement = source.placement.unmerged() if padding[parts[0]] else source.placement
            inputs[parts] = self._operand(core, parts, source, placement, anchors, dtype)
            layouts[parts[0]] = str(placement.layout)
            anchors += [] if parts == "v" else [placement.stop]
            gone = list(source.retired)
            for part, stop in zip(parts, source.stops, strict=True):
                units[part] = stop.unit
                gone += _before(routes.stops[part], stop) + [stop.tensor] * bool(source.retired)
            self._repoint(gone, [placement.stop], edits, required=False)
        maker = self._materializer(anchors, result(core.softmax))
        inputs |= MaskInputs(self._build, maker, self._shared, axes).build(core, mask, dtype)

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
            scale=core.scale * units["q"] * units["k"],
            causal=mask.window_right == 0,
            alignment=mask.alignment,
            window_left=mask.window_left,
            window_right=mask.window_right or -1,
            chunk_size=mask.chunk_size,
            softcap=core.softcap,
            prob_scale=precision.prob_step,
            out_scale=units["v"] / output.stop.unit,
        )
        name = add_attention(self._build, core.softmax, spec, dtype, list(inputs.values()))
        edits[output.stop.tensor] = self._result(core, name, dtype, output, routes, maker)
        gone = [result(node) for node in core.interior[:-1]]
        self._repoint(gone, anchors, edits, required=True)
        self._repoint(_before(routes.stops["out"], output.stop), anchors, edits, required=True)
        self._analysis.scope.replace(edits)
        lengths = (extent(digits).size for digits in (axes.batch, axes.query, axes.key))
        return Fusion(spec, DTYPE_NAMES[dtype], tuple(dict.fromkeys(notes)), *lengths)

    def _sources(self, core: Core, routes: Routes, *, packs: bool) -> Mapping[str, Packed]:
        """The node's data inputs by name."""
        sources = {}
        for part in "qkv":
            best = routes.best[part]
            dtype = self._analysis[best.stop.tensor].dtype
            sources[part] = Packed(best, routes.axes.letters(part), dtype, [best.stop])
        finders = [self._packer.existing, *[self._packer.merged] * self._options.pack_qkv]
        for parts in () if not packs else ("kv",) if core.gains else ("qkv", "kv"):
            if packed := next(filter(None, (find(routes, parts) for find in finders)), None):
                return {**{x: sources[x] for x in sources if x not in parts}, parts: packed}
        return sources

    def _operand(
        self,
        core: Core,
        parts: str,
        source: Packed,
        placement: Placement,
        anchors: Sequence[Stop],
        dtype: int,
    ) -> str:
        """One data input, in the node's layout and type."""
        build, groups = self._build, _groups(placement, source.letters)
        name, present = placement.stop.tensor, source.dtype
        maker = self._materializer([placement.stop, *anchors], core.out.tensor)
        if not placement.direct:
            name = maker.arrange(placement.stop, groups, full=range(len(groups)))
        if parts == "q" and core.gains:
            name = self._scaled(core, core.gains, build.cast(name, present, FLOAT), groups, maker)
            present = FLOAT
        if padding := _padding(core, parts[0], dtype):
            name = build.op("Pad", name, build.constant([0] * (2 * len(groups) - 1) + [padding]))
        if dtype != INT8:
            return build.cast(name, present, dtype)
        steps = [stop.step for stop in source.stops]
        if len(set(steps)) == 1:
            return build.quantise(name, present, steps[0])
        # TensorRT quantises activations with one scale only.
        columns = build.constant(np.repeat(steps, source.widths), FLOAT)
        return build.quantise(build.op("Div", build.cast(name, present, FLOAT), columns), FLOAT, 1)

    def _result(
        self,
        core: Core,
        name: str,
        dtype: int,
        output: Placement,
        routes: Routes,
        maker: Materializer,
    ) -> str:
        """The node's output in the shape and type of the tensor that it replaces."""
        build, groups = self._build, _groups(output, routes.axes.letters("out"))
        wanted = self._analysis[output.stop.tensor].dtype
        padded = _padding(core, "v", dtype)
        if dtype == INT8 and wanted != INT8:
            name, dtype = build.dequantise(name, output.stop.step), FLOAT
        if padded:
            name = build.slice(name, -1, 0, -padded)
        if core.output_gains:
            wide = build.cast(name, dtype, FLOAT)
            name, dtype = self._scaled(core, core.output_gains, wide, groups, maker), FLOAT
        if not output.direct:
            written = Stop(name, tuple(map(extent, groups)), tuple(map(position, groups)))
            name = maker.arrange(written, [run.digits for run in runs(output.stop.index)])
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
        self, gone: Sequence[str], anchors: Sequence[Stop], edits: dict[str, str], *, required: bool
    ) -> None:
        """Rebuilds the nodes that read only the shape or type of a tensor that should go."""
        analysis, build = self._analysis, self._build
        for name in gone:
            for node in reading.form_readers(analysis.scope, name):
                output = analysis[result(node)]
                if kind(node) == "CastLike":
                    edits[result(node)] = build.cast(arg(node), 0, output.dtype)
                    continue
                maker = self._materializer(anchors, result(node))
                dims = analysis[arg(node)].dims[node.attrs.get("start") : node.attrs.get("end")]
                try:
                    edits[result(node)] = build.vector([maker.length(dim) for dim in dims])
                except Unknown:
                    if required:
                        raise Blocked(node, "it needs a length that only the scores have") from None

    def _materializer(self, anchors: Sequence[Stop], before: str) -> Materializer:
        limit = self._analysis.scope.positions[before]
        return Materializer(self._build, self._analysis, anchors, limit)


def _head_sizes(core: Core) -> dict[str, int]:
    depth, width = core.depth.extent.size, core.width.extent.size
    if depth is None or width is None:
        raise Unshaped(core.softmax, "the head size is not a constant: export it as a fixed axis")
    return {"q": depth, "k": depth, "v": width}


def _padding(core: Core, part: str, dtype: int) -> int:
    """The zeros that bring a head to a size which the kernels read."""
    return -_head_sizes(core)[part] % (16 if dtype == INT8 else 8)


def _groups(placement: Placement, letters: Letters) -> Groups:
    return [
        tuple(v for letter in group for v in letters[letter]) for group in placement.layout.groups
    ]


def _before(stops: Sequence[Stop], last: Stop) -> list[str]:
    """The tensors between a product and the stop that the node uses."""
    return [stop.tensor for stop in stops[: stops.index(last)]]
