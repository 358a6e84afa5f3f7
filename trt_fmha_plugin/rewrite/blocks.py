"""Takes the candidates of a model one by one, and records what became of each."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from onnx import TensorProto

from trt_fmha_plugin.errors import FmhaError
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.scope import Blocked, Node, Scope, arg, kind, result, title
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.elements import Memory
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.graph.symbolic.indexing import Refine
from trt_fmha_plugin.graph.symbolic.poly import Poly
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.progress import Progress, steps
from trt_fmha_plugin.rewrite import migrate
from trt_fmha_plugin.rewrite.describe import fused_block
from trt_fmha_plugin.rewrite.emit.block import Emitter, Options
from trt_fmha_plugin.rewrite.emit.fusion import Fusion, form_of
from trt_fmha_plugin.rewrite.emit.precision import Ranges
from trt_fmha_plugin.rewrite.match.broadcasts import confuses_axes
from trt_fmha_plugin.rewrite.match.core import Core, NotAttention, Unshaped
from trt_fmha_plugin.rewrite.match.scores import INTEGER_REASON
from trt_fmha_plugin.rewrite.match.tracing import trace, weights_values
from trt_fmha_plugin.rewrite.normalise import contrib, lower
from trt_fmha_plugin.rewrite.normalise import softmax as softmax_forms
from trt_fmha_plugin.rewrite.normalise.lower import Lowering
from trt_fmha_plugin.rewrite.report import Block

# Candidates that are first spelt out as the matcher reads them. Add a function to convert another.
LOWERINGS: dict[str, Callable[[Lowering], None]] = {
    "Attention": lower.lower_standard,
    "com.microsoft.Attention": contrib.lower_attention,
    "com.microsoft.MultiHeadAttention": contrib.lower_multi_head,
    "com.microsoft.GroupQueryAttention": contrib.lower_group_query,
    "Softmax": softmax_forms.lower_reshaped_bias,
    "Div": softmax_forms.lower_spelt,
    "Exp": softmax_forms.lower_spelt,
}
_INTEGER_SOFTMAX = "QLinearSoftmax"
_SOFTMAXES = ("Softmax", "Div", "Exp", f"com.microsoft.{_INTEGER_SOFTMAX}")
_FUSED = f"{operators.DOMAIN}.{operators.ATTENTION}"
_MIN_OPSET = 11
_MAX_SPLITS = 8
_logger = logging.getLogger(__name__)
T = TypeVar("T")


def may_be_candidate(op: str) -> bool:
    """Whether a node of this operator can be the middle of an attention block."""
    return op in ("Softmax", "Exp", _INTEGER_SOFTMAX, migrate.OPERATOR) or "Attention" in op


def _candidates(scope: Scope) -> list[Node]:
    """The nodes that the report lists."""
    return [
        node
        for node in scope.nodes
        if (may_be_candidate(node.op) and node.op != "Exp") or softmax_forms.spelt(scope, node)
    ]


def traced_blocks(scope: Scope, options: Options) -> Iterator[tuple[int, Core]]:
    """The index and the core of each block that can be traced in a main graph."""
    nodes = _candidates(scope)
    work = _ScopeWork(scope, None, options)
    work.lower(nodes)
    for index, node in enumerate(nodes):
        with contextlib.suppress(Blocked):
            yield index, work.apply(node, lambda core: core)


class Rewriter:
    """Fuses the blocks that `wanted` accepts, by index and name. `ranges` are by index."""

    def __init__(
        self, options: Options, wanted: Callable[[int, str], bool], ranges: Mapping[int, Ranges]
    ) -> None:
        self._ranges = ranges
        self.blocks: list[Block] = []
        self.changed = False
        self._options = options
        self._wanted = wanted

    def run(
        self, scope: Scope, outer: Analysis | None = None, progress: Progress | None = None
    ) -> None:
        """Handles a scope, and then its bodies."""
        if not _holds_candidates(scope):
            return
        nodes = _candidates(scope)
        work = _ScopeWork(scope, outer, self._options)
        first = len(self.blocks)
        chosen = [n for index, n in enumerate(nodes, first) if self._wanted(index, title(n))]
        work.lower(chosen)
        for index, node in enumerate(steps(progress, "Fusing blocks", nodes), first):
            self.blocks.append(self._handle(work, index, node))
        for node in scope.nodes:
            for body in scope.bodies.get(id(node), {}).values():
                self.run(body, work.analysis, progress)

    def _handle(self, work: _ScopeWork, index: int, node: Node) -> Block:
        name = title(node)
        if kind(node) == _FUSED:
            block = fused_block(index, name, _existing(work.analysis, node))
            if block.misses(self._options.precision):
                note = "its precision cannot change: rewrite the original model instead"
                block = dataclasses.replace(block, notes=(*block.notes, note))
            return block
        if not self._wanted(index, name):
            return Block(index=index, name=name, status="skipped", reason="left out on request")
        try:
            fusion = work.fuse(node, self._ranges.get(index))
        except Blocked as blocked:
            is_alone = kind(node) in _SOFTMAXES and not weights_values(work.analysis, node)
            if is_alone or isinstance(blocked, NotAttention):
                cause = "no product with values follows it" if is_alone else blocked
                reason = f"not attention: {cause}"
                return Block(
                    index=index, name=name, status="other", blocking_node=name, reason=reason
                )
            blocker = title(blocked.node if work.analysis.scope.is_original(blocked.node) else node)
            reason = str(blocked)
            if isinstance(blocked, Unshaped) and (origin := work.analysis.shapeless(result(node))):
                reason += (
                    f". The cause may be the {kind(origin)} {title(origin)!r} before it: declare "
                    "the shape of its output in the model's value_info"
                )
            return Block(
                index=index, name=name, status="unfused", blocking_node=blocker, reason=reason
            )
        self.changed = True
        return fused_block(index, name, fusion)


class _ScopeWork:
    def __init__(self, scope: Scope, outer: Analysis | None, options: Options) -> None:
        self._scope = scope
        self._outer = outer
        self._options = options
        self._builder = Builder(scope)
        # Vectors that a lowering has made to hold valid lengths.
        self._lengths: set[str] = set()
        self._lowered: dict[int, str | Blocked] = {}
        self._analyse()

    def lower(self, nodes: list[Node]) -> None:
        """Spells out those of the candidates that need it."""
        nodes = [
            node
            for node in nodes
            if kind(node) in LOWERINGS
            and (node.op != "Softmax" or softmax_forms.reshaped_bias(self.analysis, node))
        ]
        if not nodes or self._scope.document.opset < _MIN_OPSET:
            return
        for node in nodes:
            try:
                self._lowered[id(node)] = _guarded(node, self._lower)
            except Blocked as blocked:
                self._lowered[id(node)] = blocked
        self._scope.index()
        self._analyse()

    def fuse(self, node: Node, ranges: Ranges | None) -> Fusion:
        """Raises Blocked, with the graph as it was."""
        if self._scope.document.opset < _MIN_OPSET:
            raise Blocked(node, f"the model's opset is below {_MIN_OPSET}: export with a later one")
        if node.op == _INTEGER_SOFTMAX:
            raise Blocked(node, INTEGER_REASON)
        if node.op == migrate.OPERATOR:
            wanted = self._options.precision
            return _guarded(
                node, lambda n: migrate.convert(self._builder, self.analysis, n, wanted)
            )
        return self.apply(
            node, lambda core: self._emitters(core.evaluator.analysis).fuse(core, ranges)
        )

    def apply(self, node: Node, action: Callable[[Core], T]) -> T:
        """Traces a Softmax or a lowered operator, and acts on its core."""

        def attempt(softmax: Node) -> T:
            splits: dict[str, Poly] = {}
            analysis = self.analysis
            while len(splits) <= _MAX_SPLITS:
                try:
                    core = trace(analysis, self._memories(analysis), softmax, splits)
                    if not confuses_axes(core):
                        return action(core)
                    analysis, splits = analysis.strict, {}
                except Refine as refine:
                    splits[refine.var.label] = refine.inner
            raise Unknown

        if kind(node) == "Softmax" and id(node) not in self._lowered:
            return _guarded(node, attempt)
        lowered = self._lowered.get(id(node), Blocked(node, f"{kind(node)} is not converted"))
        if isinstance(lowered, Blocked):
            raise lowered
        try:
            softmax = self._scope.producer(lowered)
            if softmax is None or lowered not in self._scope.positions:
                raise Blocked(node, "nothing reads its result")
            return _guarded(softmax, attempt)
        except Blocked:
            self._scope.restore(node)
            raise

    def _analyse(self) -> None:
        self.analysis = Analysis(self._scope, self._outer)
        # One of each for the analysis, and for its strict twin.
        self._memories = functools.cache(lambda _: Memory(self._lengths))
        self._emitters = functools.cache(lambda x: Emitter(self._builder, x, self._options))

    def _lower(self, node: Node) -> str:
        lowering = Lowering(self._builder, self.analysis, node, self._options)
        LOWERINGS[kind(node)](lowering)
        self._scope.redefine(lowering.outputs)
        self._lengths |= lowering.lengths
        return lowering.softmax


def _existing(analysis: Analysis, node: Node) -> Fusion:
    spec = operators.AttentionSpec.from_attributes(node.attrs)
    types = {
        part: analysis[arg(node, place)].dtype or TensorProto.FLOAT16
        for place, role in enumerate(spec.inputs)
        if role in operators.HOLDERS
        for part in role
    }
    q = types.get("q", TensorProto.FLOAT16)
    return Fusion(
        spec, form_of(spec, q, types.get("v", types.get("k", q))), ("it was fused already",)
    )


def _guarded(node: Node, step: Callable[[Node], T]) -> T:
    """Turns every failure on one block into Blocked, so that the other blocks go on."""
    try:
        return step(node)
    except (Blocked, FmhaError, MemoryError):
        raise
    except Unknown:
        reason = "a shape or type that it needs is unknown: give the inputs fixed feature axes"
        raise Unshaped(node, reason) from None
    except Exception as error:
        _logger.debug("fusing %s failed", title(node), exc_info=True)
        raise Blocked(node, f"internal error, please report it: {error!r}") from error


def _holds_candidates(scope: Scope) -> bool:
    bodies = [body for named in scope.bodies.values() for body in named.values()]
    return bool(_candidates(scope)) or any(map(_holds_candidates, bodies))
