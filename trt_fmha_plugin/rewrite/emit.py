"""Replaces one traced block by a plugin node."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from onnx import TensorProto

from trt_fmha_plugin import operators
from trt_fmha_plugin.operators import AttentionSpec
from trt_fmha_plugin.rewrite import reading
from trt_fmha_plugin.rewrite.builder import Builder
from trt_fmha_plugin.rewrite.flags import Mask, choose_mask
from trt_fmha_plugin.rewrite.layouts import Axes, Letters, Placement, Routes, Stop, find_routes
from trt_fmha_plugin.rewrite.masks import Terms, read_terms
from trt_fmha_plugin.rewrite.match import Core
from trt_fmha_plugin.rewrite.materialize import Groups, Materializer
from trt_fmha_plugin.rewrite.packing import Packed, Packer
from trt_fmha_plugin.rewrite.scope import Blocked, arg, kind, result
from trt_fmha_plugin.rewrite.symbolic.analysis import Analysis
from trt_fmha_plugin.rewrite.symbolic.cases import Formula, formula_variables
from trt_fmha_plugin.rewrite.symbolic.facts import HALVES, Unknown
from trt_fmha_plugin.rewrite.symbolic.indexing import Element, extent, position, runs
from trt_fmha_plugin.rewrite.symbolic.poly import Load, Poly
from trt_fmha_plugin.runtime import support

FLOAT, INT32, BOOL = TensorProto.FLOAT, TensorProto.INT32, TensorProto.BOOL
DTYPE_NAMES = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}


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


class Emitter:
    """Fuses the blocks of one scope, which share their masks."""

    def __init__(self, builder: Builder, analysis: Analysis, options: Options) -> None:
        self._build = builder
        self._analysis = analysis
        self._options = options
        self._packer = Packer(builder, analysis)
        self._shared: dict[Hashable, str] = {}

    def fuse(self, core: Core) -> Fusion:
        """Adds the node, or raises and leaves the graph's meaning as it was."""
        routes, terms = find_routes(core), read_terms(core)
        axes = routes.axes
        mask = choose_mask(terms, axes, core.evaluator.memory.opaque, self._analysis.lengths)
        dtype = self._dtype(core, routes)
        # Shapes are taken from what the node reads, so that the tensors it replaces can go.
        edits: dict[str, str] = {}
        inputs, layouts, scale, anchors = self._operands(core, routes, dtype, edits)
        late = self._materializer(anchors, result(core.softmax))
        notes = terms.notes
        inputs |= self._mask_inputs(core, axes, mask, late, notes)
        if mask.biases or terms.floors:
            key = ("bias", axes, dtype, *mask.biases, *terms.floors)
            inputs["bias"] = self._share(key, lambda: self._bias(mask, terms, axes, dtype, late))
        output = routes.best["out"]
        spec = _spec(core, axes, mask, tuple(inputs), scale)
        spec = dataclasses.replace(spec, out_layout=str(output.layout), **layouts)  # type: ignore[arg-type]
        if refusal := support.refusal(spec, DTYPE_NAMES[dtype]):
            raise Blocked(core.softmax, refusal)
        (name,) = self._build.node(
            operators.ATTENTION, list(inputs.values()), 1, operators.DOMAIN, **spec.to_attributes()
        )
        if not output.direct:
            groups = _groups(output, axes.letters("out"))
            written = Stop(name, tuple(map(extent, groups)), tuple(map(position, groups)))
            name = late.arrange(written, [run.digits for run in runs(output.stop.index)])
        wanted = self._analysis[output.stop.tensor].dtype
        edits[output.stop.tensor] = self._build.cast(name, dtype, wanted)
        gone = [result(node) for node in core.interior[:-1]] + _before(
            routes.stops["out"], output.stop
        )
        self._repoint(gone, anchors, edits, required=True)
        self._analysis.scope.replace(edits)
        lengths = (extent(digits).size for digits in (axes.batch, axes.query, axes.key))
        return Fusion(spec, DTYPE_NAMES[dtype], tuple(dict.fromkeys(notes)), *lengths)

    def _dtype(self, core: Core, routes: Routes) -> int:
        names = [stop.tensor for part in ("v", "q", "k", "out") for stop in routes.stops[part]]
        types = [self._analysis[name].dtype for name in names]
        if not all(types):
            raise Blocked(
                core.softmax, "its element type is unknown: run ONNX shape inference first"
            )
        if any(found not in (*HALVES, FLOAT) for found in types):
            raise Blocked(core.softmax, "it computes in a type other than FP32, FP16 or BF16")
        dtype = self._options.precision or next((t for t in types if t in HALVES), HALVES[0])
        if dtype == TensorProto.BFLOAT16 and self._analysis.scope.document.opset < 13:
            raise Blocked(core.softmax, "BF16 needs opset 13: export with a later opset")
        return dtype

    def _operands(
        self, core: Core, routes: Routes, dtype: int, edits: dict[str, str]
    ) -> tuple[dict[str, str], dict[str, str], float, list[Stop]]:
        """The node's data inputs, their layouts, the scale folded from them, and their stops."""
        sources = {
            part: Packed(
                best, routes.axes.letters(part), self._analysis[best.stop.tensor].dtype, [best.stop]
            )
            for part, best in routes.best.items()
            if part != "out"
        }
        finders = [self._packer.existing, *[self._packer.merged] * self._options.pack_qkv]
        for parts in ("kv",) if core.gains else ("qkv", "kv"):
            if packed := next(filter(None, (find(routes, parts) for find in finders)), None):
                sources = {**{x: sources[x] for x in sources if x not in parts}, parts: packed}
                break
        inputs, layouts, scale, anchors = {}, {}, core.scale, list[Stop]()
        for parts, source in sources.items():
            placement, groups = source.placement, _groups(source.placement, source.letters)
            name, present = placement.stop.tensor, source.dtype
            maker = self._materializer([placement.stop, *anchors], core.out.tensor)
            if not placement.direct:
                name = maker.arrange(placement.stop, groups, full=range(len(groups)))
            for gain in core.gains if parts == "q" else ():
                element = core.evaluator.indexer.operand(gain.node, gain.place, gain.index)
                factor = maker.values(Poly(core.evaluator.load(element)), FLOAT, groups)
                name = self._build.op(gain.node.op, self._build.cast(name, present, FLOAT), factor)
                present = FLOAT
            inputs[parts] = self._build.cast(name, present, dtype)
            layouts[f"{parts[0]}_layout"] = str(placement.layout)
            scale *= math.prod(stop.scale for stop in source.stops)
            anchors += [] if parts == "v" else [placement.stop]
            gone = list(source.retired)
            for part, stop in zip(parts, source.stops, strict=True):
                gone += _before(routes.stops[part], stop) + [stop.tensor] * bool(source.retired)
            self._repoint(gone, [placement.stop], edits, required=False)
        return inputs, layouts, scale, anchors

    def _mask_inputs(
        self, core: Core, axes: Axes, mask: Mask, maker: Materializer, notes: list[str]
    ) -> dict[str, str]:
        build, inputs = self._build, {}

        def on_off(formulas: list[Formula], groups: Groups, full: Sequence[int]) -> str:
            def make() -> str:
                used = {var for formula in formulas for var in formula_variables(formula)}
                present = [group if used.intersection(group) else () for group in groups]
                wanted = [groups[n] if n in full else group for n, group in enumerate(present)]
                name = build.cast(maker.truth(formulas, groups), BOOL, INT32)
                return maker.widen(name, present, wanted)

            return self._share((*formulas, *groups, *full), make)

        def vector(poly: Poly, dtype: int, digits: Groups) -> str:
            return self._share(
                (poly, dtype, *digits), lambda: maker.values(poly, dtype, digits, full=[0])
            )

        # With lengths, the bottom-right corner moves to each sequence's own end.
        movable = extent(axes.query) == extent(axes.key) or mask.alignment == "top_left"
        as_lengths = self._options.right_padded and (movable or not mask.is_positional)
        if mask.lengths is not None:
            inputs["kv_lengths"] = vector(mask.lengths, INT32, [axes.batch])
        if mask.per_key and as_lengths and mask.lengths is None:
            keys = on_off(mask.per_key, [axes.batch, axes.key], [0, 1])
            inputs["kv_lengths"], mask.alignment = build.reduce_sum(keys, 1), "top_left"
            notes.append("the key mask is reduced to lengths, so padding must be on the right")
        elif mask.per_key:
            inputs["key_mask"] = on_off(mask.per_key, [axes.batch, axes.key], [1])
        if mask.general:
            whole = on_off(mask.general, _score_groups(axes), [3])
            inputs["mask_bits"], inputs["mask_tiles"] = build.node(
                operators.PACK_MASK, [whole], 2, operators.DOMAIN, **operators.common_attributes()
            )
        if mask.slopes is not None:
            inputs["alibi_slopes"] = vector(mask.slopes, FLOAT, [axes.heads])
        if core.sink is not None:
            inputs["sinks"] = vector(_sinks(core, core.sink, axes), FLOAT, [axes.heads])
        return inputs

    def _bias(self, mask: Mask, terms: Terms, axes: Axes, dtype: int, maker: Materializer) -> str:
        build, groups, summands = self._build, _score_groups(axes), []
        if len(mask.biases) == 1 and not terms.floors and mask.biases[0].factor == 1:
            load = mask.biases[0].value.symbol
            if isinstance(load, Load) and self._analysis[load.tensor].dtype == dtype:
                return maker.values(Poly(load), dtype, groups)
        for bias in mask.biases:
            name = maker.values(bias.value, FLOAT, groups)
            scaled = bias.factor != 1 and build.op("Mul", name, build.constant(bias.factor, FLOAT))
            summands.append(scaled or name)
        total = build.constant(0, FLOAT)
        if summands:
            total = functools.reduce(functools.partial(build.op, "Add"), summands)
        if not terms.floors:
            return total
        lowest = build.constant(reading.lowest(FLOAT), FLOAT)
        return build.op("Where", maker.truth(terms.floors, groups), total, lowest)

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

    def _share(self, key: Hashable, make: Callable[[], str]) -> str:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


def _spec(
    core: Core, axes: Axes, mask: Mask, inputs: tuple[str, ...], scale: float
) -> AttentionSpec:
    head_size, v_head_size = core.depth.extent.size, core.width.extent.size
    if head_size is None or v_head_size is None:
        raise Blocked(core.softmax, "the head size is not a constant: export it as a fixed axis")
    return AttentionSpec(
        inputs=inputs,
        num_heads=extent(axes.heads).size or 0,
        num_kv_heads=extent(axes.kv_heads).size or 0,
        head_size=head_size,
        v_head_size=v_head_size,
        scale=scale,
        causal=mask.window_right == 0,
        alignment=mask.alignment,
        window_left=mask.window_left,
        window_right=mask.window_right or -1,
        chunk_size=mask.chunk_size,
        softcap=core.softcap,
    )


def _sinks(core: Core, sink: reading.Term, axes: Axes) -> Poly:
    element: Element = core.evaluator.indexer.operand(sink.node, sink.place, sink.index)
    (_, value), *others = core.evaluator(element)
    if others or not value.variables <= set(axes.heads):
        raise Blocked(
            sink.node, "the column that it appends to the scores is not one number a head"
        )
    return value


def _groups(placement: Placement, letters: Letters) -> Groups:
    return [
        tuple(v for letter in group for v in letters[letter]) for group in placement.layout.groups
    ]


def _score_groups(axes: Axes) -> Groups:
    return [axes.batch, axes.heads, axes.query, axes.key]


def _before(stops: Sequence[Stop], last: Stop) -> list[str]:
    """The tensors between a product and the stop that the node uses."""
    return [stop.tensor for stop in stops[: stops.index(last)]]
