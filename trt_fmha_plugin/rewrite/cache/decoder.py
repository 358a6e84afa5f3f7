"""Finds the tokens, the mask, the positions and the counts among the inputs of a fused decoder."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from trt_fmha_plugin.graph.dataflow import reach
from trt_fmha_plugin.graph.inputs import traced_inputs
from trt_fmha_plugin.graph.scope import Blocked, Node, Scope, arg, kind, result
from trt_fmha_plugin.graph.signature import Use
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.cases import Cases, compare, just
from trt_fmha_plugin.graph.symbolic.elements import Evaluator, Memory
from trt_fmha_plugin.graph.symbolic.facts import FLOATS, WIDE_INTEGERS, Unknown
from trt_fmha_plugin.graph.symbolic.indexing import Element, Indexer
from trt_fmha_plugin.graph.symbolic.poly import ONE, ZERO, Index, Load, Poly, Var, variables_of
from trt_fmha_plugin.rewrite.cache.layers import MASKS, Cache, Layer, find_layer
from trt_fmha_plugin.rewrite.tokens.axes import Tokens
from trt_fmha_plugin.rewrite.tokens.nodes import ATTENTION, reads_only_form

_FIXED = "its new tokens or its past have no length of their own: export both as dynamic axes"
# Other positions, such as those of image patches, do not count the tokens, and stay inputs.
_POSITIONS = re.compile(
    r"^((decoder|inputs?|kwargs|cache|text|token)[\W_]?)*position(s|_?ids?|_?indices)?([\W_]\d+)?$",
    re.IGNORECASE,
)


class NoDecoder(Exception):
    """The model as a whole cannot be paged."""


@dataclass(frozen=True)
class Decoder:
    """`tokens` are the new ones. `keys` are the `past` ones, and then those."""

    tokens: Tokens
    keys: Tokens
    past: Poly
    layers: Sequence[Layer]
    mask: str | None
    positions: str | None
    # The inputs that say how far a static cache is filled, with the value of each.
    counts: Mapping[str, Poly] = dataclasses.field(default_factory=dict)

    @property
    def caches(self) -> list[Cache]:
        return _caches(self.layers)

    def elements(self, name: str, index: Index | None = None) -> Cases:
        """What a tensor holds for a sequence without padding. May raise Unknown."""
        index = self.any_element(name) if index is None else index
        indexer = Indexer(self.tokens.analysis, variables_of(index))
        return Evaluator(indexer, self._memory)(Element(name, index))

    def any_element(self, name: str) -> Index:
        axes = enumerate(self.tokens.analysis[name].dims)
        return tuple(ZERO if dim == 1 else Poly(Var(f"axis{axis}", dim)) for axis, dim in axes)

    @functools.cached_property
    def numbers(self) -> dict[str, Poly]:
        """The tensors that hold one number for each sequence: `counts`, and sums of the mask."""
        sums = _sums(self.tokens.analysis, self.mask) if self.mask else ()
        return dict.fromkeys(sums, self.keys.length) | dict(self.counts)

    @functools.cached_property
    def _memory(self) -> Memory:
        memory = Memory(set())
        for name, value in self.numbers.items():
            memory.given[name] = functools.partial(lambda own, _: just(own), value)
        if self.mask and self.tokens.analysis[self.mask].dims[1] == self.keys.length:
            memory.given[self.mask] = lambda _: just(ONE)
        elif self.mask:
            memory.given[self.mask] = lambda index: compare(self.keys.length - index[-1], ">")
        if self.positions:
            memory.given[self.positions] = lambda index: just(self.past + index[-1])
        return memory


def find_decoder(analysis: Analysis) -> Decoder:
    """Raises NoDecoder or Blocked unless every attention node has caches of its own."""
    layers = [find_layer(analysis, x) for x in analysis.scope.nodes if kind(x) == ATTENTION]
    if not layers:
        raise NoDecoder(
            "no attention in the main graph is fused: export one decoder with past keys and "
            "values, without an If around it"
        )
    caches, lengths = _caches(layers), analysis.lengths
    if len({cache.past for cache in caches}) < len(caches):
        raise NoDecoder("two attention nodes share one cache, which is not supported")
    growing = [cache.room for cache in caches if not cache.write]
    past = next(iter(growing), None) or lengths.input_axis("past", "")
    for room in growing:
        lengths.require(room, past)
    batch, length = _new_tokens(analysis, layers[0])
    if batch is None or length.size is not None or past.size is not None:
        raise NoDecoder(_FIXED)
    positions = _positions(analysis, layers)
    mask = _mask(analysis, layers, {positions or "", *(cache.past for cache in caches)})
    if mask and analysis[mask].dims[1] != length:
        sequences, keys = analysis[mask].dims
        lengths.require(sequences, batch)
        rooms = [lengths.resolve(cache.room) for cache in caches if cache.write]
        if not (rooms and (keys in rooms or keys.size)):
            lengths.require(keys, past + length)
    else:
        mask = None
    analysis.assume_equal_axes()
    batch, length, past = map(lengths.resolve, (batch, length, past))
    if length.symbol is None or past.symbol is None or length == past:
        raise NoDecoder(_FIXED)
    # The first axis of the mask was taken for the batch, so it must not count the queries.
    rows = [
        (analysis[layer.roles[role]].shape or ())[2:3]
        for layer in layers
        for role in MASKS
        if role in layer.roles
    ]
    if batch.size is None and (batch,) in [(length,), *rows]:
        raise NoDecoder(
            "its batch is not known to differ from its new tokens: export both as axes of their "
            "own, with a mask of [batch, keys]"
        )
    tokens, all_keys = Tokens(analysis, batch, length), Tokens(analysis, batch, past + length)
    return _with_counts(Decoder(tokens, all_keys, past, layers, mask, positions))


def may_broadcast(tokens: Tokens) -> Node | None:
    """The first node whose result was taken to have a row for each token, but may have one."""
    analysis = tokens.analysis
    lengths = analysis.lengths.without_guesses()
    lengths.nonempty.update(tokens.length.symbols)
    proved = Analysis(analysis.scope, lengths=lengths)
    met = {ONE, *(lengths.resolve(x) for parts in lengths.broadcasts.values() for x in parts)}
    for node in analysis.scope.nodes:
        shapes = (own[result(node)].shape or () for own in (analysis, proved))
        for dim, own in zip(*shapes, strict=False):
            if dim in (tokens.batch, tokens.length) and own != lengths.resolve(dim) and own in met:
                return node
    return None


def _caches(layers: Sequence[Layer]) -> list[Cache]:
    return [cache for layer in layers for cache in layer.caches.values()]


def _new_tokens(analysis: Analysis, layer: Layer) -> tuple[Poly | None, Poly]:
    """The number of sequences, and the new tokens of each."""
    cache = layer.caches["k"]
    dims = dict(zip(cache.new_layout.groups, analysis[cache.new].dims, strict=True))
    group = next((group for group in dims if "b" in group), "")
    if not group or "s" not in dims:
        raise NoDecoder(_FIXED)
    return dims[group].divide(Poly(layer.spec.num_kv_heads if "h" in group else 1)), dims["s"]


def _positions(analysis: Analysis, layers: Sequence[Layer]) -> str | None:
    """Positions and token ids can both index tables, so only the name tells them apart."""
    batch, _ = _new_tokens(analysis, layers[0])
    is_static = any(cache.write for cache in _caches(layers))
    named = [
        value.name
        for value in analysis.scope.proto.input
        if _POSITIONS.search(value.name) and analysis[value.name].dtype in WIDE_INTEGERS
        if not (is_static and analysis[value.name].shape in ((), (ONE,), (batch,)))
    ]
    shapes = [analysis[name].shape or () for name in named]
    # M-RoPE has three rows, also for one sequence.
    has_rows = any(len(x) == 2 and x[0].size is not None and x[0] not in (1, batch) for x in shapes)
    if len(named) > 1 or has_rows or any(len(shape) not in (1, 2) for shape in shapes):
        raise NoDecoder(f"{', '.join(named)} is not one position for each token")
    return next(iter(named), None)


def _mask(analysis: Analysis, layers: Sequence[Layer], others: set[str]) -> str | None:
    """The one input of two axes whose values decide which keys the attention nodes see."""
    names = [name for _, name, _ in _slots(layers)]
    for layer in layers:
        names += [layer.roles[role] for role in MASKS if role in layer.roles]
        for mask in on_off_masks(analysis.scope, layer) if layer.caches["k"].write else ():
            with contextlib.suppress(Unknown):
                analysis.lengths.require(analysis[mask].dims[-1], layer.caches["k"].room)
    sources = sources_of(analysis.scope, names) - others
    found = [
        value.name
        for value in analysis.scope.proto.input
        if value.name in sources and len(shape := analysis[value.name].shape or ()) == 2
        if shape[1] != 1
        # Only its name tells a mask of floats from a bias, which must not be dropped.
        if analysis[value.name].dtype not in FLOATS or "mask" in value.name.lower()
    ]
    return found[0] if len(found) == 1 and _shows_with_ones(analysis, found[0]) else None


def _shows_with_ones(analysis: Analysis, name: str) -> bool:
    """Whether ones can stand for it, which excludes segments, inverted masks and additive ones."""
    inputs = traced_inputs(analysis.scope.document.model)
    use = next(entry.use for entry in inputs if entry.name == name) or Use()
    return use.role in ("mask", "summed") and (use.shown, use.hidden) == (1, 0)


def on_off_masks(scope: Scope, layer: Layer) -> list[str]:
    """The node's key mask, and the mask that it takes as bits."""
    packing = scope.producer(layer.roles.get("mask_bits", ""))
    bits = arg(packing) if packing else layer.roles.get("mask_bits")
    return list(filter(None, (layer.roles.get("key_mask"), bits)))


def _slots(layers: Sequence[Layer]) -> Iterator[tuple[Node, str, bool]]:
    """The tensors that must hold each sequence's past tokens, or if True, its new ones as well."""
    for layer in layers:
        yield from ((layer.node, *cache.write) for cache in layer.caches.values() if cache.write)
        if "kv_lengths" in layer.roles:
            yield layer.node, layer.roles["kv_lengths"], True


def _with_counts(decoder: Decoder) -> Decoder:
    """Gives the inputs the values that put the new tokens right behind the past, and show both."""
    for node, name, is_end in _slots(decoder.layers):
        wanted = decoder.keys.length if is_end else decoder.past
        try:
            if solved := dict(_solve(decoder, decoder.elements(name), wanted)):
                decoder = dataclasses.replace(decoder, counts={**decoder.counts, **solved})
            if decoder.elements(name) != just(wanted):
                raise Unknown
        except Unknown:
            raise Blocked(
                node,
                "it is not known to write its new tokens right behind the past ones, and to see "
                "both: take its lengths and write indices from inputs, or from the attention mask",
            ) from None
    # Shapes can depend on a tensor of one element.
    analysis = decoder.tokens.analysis
    for name, value in decoder.numbers.items():
        if (own := analysis[name].value) is not None and own.size == 1:
            analysis.lengths.require(own.item(), value)
    if decoder.numbers:
        analysis.settle()
    return dataclasses.replace(decoder)  # A copy forgets the formulas that settling has outdated.


def _solve(decoder: Decoder, cases: Cases, wanted: Poly) -> Iterator[tuple[str, Poly]]:
    """An input in the cases, with the value for which one of them is `wanted`."""
    analysis = decoder.tokens.analysis
    inputs = {value.name for value in analysis.scope.proto.input} - analysis.scope.stored.keys()
    for _, value in cases:
        for load in value.symbols:
            if isinstance(load, Load) and load.tensor in inputs and load.integral:
                slope, rest = value.split(load)
                beyond = wanted - rest - decoder.past
                is_count = set(analysis[load.tensor].dims) <= {ONE, decoder.tokens.batch}
                if slope == 1 and is_count and per_token(decoder, beyond):
                    yield load.tensor, wanted - rest


def per_token(decoder: Decoder, value: Poly) -> tuple[int, int] | None:
    """`a` and `b`, if the value is `a * new tokens + b`."""
    symbol = decoder.tokens.length.symbol
    assert symbol
    slope, rest = value.split(symbol)
    return None if slope.size is None or rest.size is None else (slope.size, rest.size)


def _sums(analysis: Analysis, mask: str) -> Iterator[str]:
    """The tensors that count the ones of each sequence."""
    for node in analysis.scope.readers.get(mask, ()):
        if kind(node) in ("Cast", "Identity") and analysis[result(node)].dtype in WIDE_INTEGERS:
            yield from _sums(analysis, result(node))
        elif kind(node) == "ReduceSum" and arg(node) == mask:
            with contextlib.suppress(Unknown):
                if analysis.call(node).integers(1, "axes") in ([1], [-1]):
                    yield result(node)


def sources_of(scope: Scope, names: Iterable[str]) -> set[str]:
    """These tensors, and all whose values they depend on."""

    def read(name: str) -> list[str]:
        node = scope.producer(name)
        inputs = enumerate(node.inputs) if node else ()
        return [x.name for place, x in inputs if node and not reads_only_form(node, place)]

    return set(reach(names, read))
