"""Finds the input that marks padding, and what other tensors hold at padded positions."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from onnx import TensorProto

from trt_fmha_plugin.graph.scope import Blocked, Node, arg, kind, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.cases import Cases, Literal, compare, only, symbols_of
from trt_fmha_plugin.graph.symbolic.elements import Evaluator, Memory
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.graph.symbolic.indexing import PERMUTATIONS, Element, Indexer, extent
from trt_fmha_plugin.graph.symbolic.poly import ONE, ZERO, Index, Load, Poly, Symbol, variables_of
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.operators import MASK_ROLES, AttentionSpec
from trt_fmha_plugin.rewrite.tokens.axes import Digit, TokenAxes, Tokens
from trt_fmha_plugin.rewrite.tokens.nodes import axes_of, key_holder, roles_of
from trt_fmha_plugin.rewrite.unpad.cuts import check_extents
from trt_fmha_plugin.rewrite.unpad.mask_names import rank_of_name, sources_of

# As in the masks of attention, a fill of this or less hides a score.
_FILL = -1e4
_COPIES = (*PERMUTATIONS, "Cast", "Expand")
_PACK_MASK = f"{operators.DOMAIN}.{operators.PACK_MASK}"
_SUMMED = (
    "it reduces the mask to lengths, which hide the padding only if that is on the right: "
    "give --right-padded"
)


def depends_on_positions(node: Node) -> bool:
    """Whether an attention node treats a key by where it lies from the query, its bias apart."""
    return AttentionSpec.from_attributes(node.attrs).causal or depends_on_distances(node)


def depends_on_distances(node: Node) -> bool:
    """Whether it matters how far a key lies from the query, and not just on which side."""
    spec = AttentionSpec.from_attributes(node.attrs)
    is_local = max(spec.window_left, spec.window_right) >= 0 or spec.chunk_size > 0
    return is_local or not {"alibi_slopes", "tree_mask"}.isdisjoint(spec.inputs)


@dataclass(frozen=True)
class Padding:
    """A token is padding where the graph's input `mask`, of [batch, length], equals `value`."""

    tokens: Tokens
    mask: str
    value: int

    @classmethod
    def of(cls, analysis: Analysis, node: Node) -> Padding | None:
        """The padding that an attention node hides, if an input of the graph shows it.

        Raises Blocked if the node has only a part of that input's tokens, or hides several values.
        """
        _equate_lengths(analysis, node)
        if not (entries := list(_mask_entries(analysis, node))):
            _equate_namesakes(analysis, node)
            entries = list(_mask_entries(analysis, node))
        for load, _ in sorted(entries, key=lambda entry: rank_of_name(entry[0].tensor)):
            # Exporters cut the mask to the tokens' shape. The unpadded model needs them equal.
            met = [extent(tuple(entry.variables)) for entry in load.index]
            check_extents(analysis, node, load.tensor, met)
            for dim, own in zip(analysis[load.tensor].dims, met, strict=True):
                analysis.lengths.require(dim, own)
            tokens = Tokens(analysis, *analysis[load.tensor].dims)
            roots = {root for other, root in entries if other.tensor == load.tensor}
            # A test such as `ids < 100` hides more than its root.
            values = sorted({0, 1, *roots, *(root + 1 for root in roots if root > 1)})
            hidden = [value for value in values if cls(tokens, load.tensor, value).hides(node)]
            if len(hidden) > 1:
                reason = f"either of {hidden[0]} and {hidden[1]} in {load.tensor!r} may be padding"
                raise Blocked(node, f"{reason}: give the model an input attention_mask")
            if hidden:
                return cls(tokens, load.tensor, hidden[0])
        return None

    def hides(self, node: Node) -> bool:
        """Whether no query of an attention node sees a padded key."""
        masks = dict(_key_masks(self.tokens.analysis, node))
        if bias := self.hiding_bias(node):
            return "kv_lengths" not in roles_of(node) and self._is_filled_for_keys(bias)
        if "kv_lengths" in masks and not self._counts_once(masks["kv_lengths"]):
            del masks["kv_lengths"]
        return any(self._is_zero_for_keys(masks[role]) for role in masks.keys() - {"bias"})

    def hiding_bias(self, node: Node) -> str | None:
        """The bias of an attention node that has nothing else to hide padding with."""
        masks = dict(_key_masks(self.tokens.analysis, node))
        return masks["bias"] if list(masks) == ["bias"] else None

    def key_masks(self, node: Node) -> list[str]:
        """The tensors that may hide keys from an attention node, if it has as many as the mask.

        An unfused block has its masks in the input of its Softmax, which may have a sink too.
        """
        if kind(node) == "Softmax":
            if (scores := self.tokens.analysis[arg(node)].shape) is None:
                return [arg(node)]
            has_tokens = len(scores) > 2 and scores[-1] - self.tokens.length in (0, 1)
            return [arg(node)] if has_tokens else []
        roles = roles_of(node)
        has_tokens = axes_of(self.tokens, node, key_holder(node)) is not None
        return [roles[role] for role in MASK_ROLES if role in roles and has_tokens]

    def shows_padding_to_itself(self, node: Node) -> bool:
        """Whether a padded query may have nothing but fills, and so see the padded keys."""
        if not ((bias := self.hiding_bias(node)) and self.hides(node)):
            return False
        cases = _of_keys(self.tokens, bias)
        known = dict.fromkeys(self._loads(cases), Poly(self.value))
        known[self._own_entry] = Poly(self._real_value)
        return depends_on_positions(node) or any(map(_is_fill, _possible(cases, known)))

    def hides_only_padding(self, node: Node) -> bool:
        """Whether the node's masks, apart from its bias, leave every real key visible."""
        masks = dict(_key_masks(self.tokens.analysis, node))
        roles = roles_of(node).keys() & {"key_mask", "kv_lengths", "mask_bits"}
        return all(role in masks and self._is_the_mask(masks[role]) for role in roles)

    def check_any_side(self, node: Node) -> None:
        """Raises Blocked if the model itself gives an attention node the mask's sums as lengths.

        ONNX Runtime's optimiser does that for BERT. A sum that reaches the node without a Cast
        comes from an earlier `rewrite`, which was promised padding on the right.
        """
        lengths = roles_of(node).get("kv_lengths", "")
        total = _row_sum(self.tokens.analysis, lengths)
        if total is not None and result(total) != lengths and self.hides(node):
            raise Blocked(total, _SUMMED)

    def values(self, name: str, axes: TokenAxes, opaque: set[str]) -> list[Poly]:
        """What a tensor may hold at a padded position. Those in `opaque` stay as Loads."""
        return self._given(_formula(self.tokens, name, axes, opaque), self.value)

    def is_zero(self, name: str, axes: TokenAxes, opaque: set[str]) -> bool:
        """Whether a tensor is 0 at every padded position, if its inputs are finite there."""
        if name in opaque:
            return False
        with contextlib.suppress(Unknown):
            if all(value == 0 for value in self.values(name, axes, opaque)):
                return True
            if (node := self.tokens.analysis.scope.producer(name)) is None:
                return False
            if kind(node) == "Softmax":
                return self.is_filled(arg(node), axes, opaque) and self.spans_positions(node, axes)
            count = 2 if kind(node) == "Mul" else kind(node) in (*_COPIES, "Div")
            operands = list(enumerate(self.tokens.backward(node, axes)))[:count]
            return any(
                self.tokens.is_whole(own) and self.is_zero(arg(node, place), own, opaque)
                for place, own in operands
            )
        return False

    def is_filled(self, name: str, axes: TokenAxes, opaque: set[str]) -> bool:
        """Whether a tensor is so low at every padded position that no maximum lies there."""
        with contextlib.suppress(Unknown):
            cases = _formula(self.tokens, name, axes, opaque - {name})
            padded, real = (self._given(cases, x) for x in (self.value, self._real_value))
            return -min(_least(-value) for value in padded) - min(map(_least, real)) <= _FILL
        return False

    def has_fill(self, name: str, axes: TokenAxes, opaque: set[str]) -> bool:
        """Whether a constant as large as a fill, of either sign, may be part of any element."""
        with contextlib.suppress(Unknown):
            cases = _formula(self.tokens, name, axes, opaque - {name})
            return any(abs(x) >= -_FILL for _, value in cases for x in value.terms.values())
        return False

    def spans_positions(self, node: Node, axes: TokenAxes) -> bool:
        """Whether a Softmax or a reduction runs along each sequence's positions, and no more."""
        call = self.tokens.analysis.call(node)
        rank = len(call.dims())
        if kind(node) == "Softmax":
            along = list(range(call.axis(1), rank)) if call.opset < 13 else [call.axis(-1)]
        else:
            along = call.integers(1, "axes") or []
        return (
            axes.position is not None
            and [axis % rank for axis in along] == [axes.position.axis]
            and call.dims()[axes.position.axis] == self.tokens.length
        )

    @property
    def _real_value(self) -> int:
        return self.value - 1 if self.value else 1

    @property
    def _own_entry(self) -> Load:
        return Load(self.mask, _entry(self.tokens), integral=True)

    def _is_zero_for_keys(self, name: str) -> bool:
        with contextlib.suppress(Unknown):
            return all(value == 0 for value in self._given(_of_keys(self.tokens, name), self.value))
        return False

    def _counts_once(self, name: str) -> bool:
        """Whether no key adds more than 1 to a sum, which could then reach into the padding."""
        with contextlib.suppress(Unknown):
            known: dict[Symbol, Poly] = {self._own_entry: Poly(self._real_value)}
            values = (value.substitute(known) for _, value in _of_keys(self.tokens, name))
            return all(value in (ZERO, ONE) for value in values)
        return False

    def _is_the_mask(self, name: str) -> bool:
        """Whether a tensor of keys is 0 for padding, and 1 for every real token."""
        if not self._is_zero_for_keys(name):
            return False
        cases = _of_keys(self.tokens, name)
        tests = {frozenset((x, ~x)) for cube, _ in cases for x in cube}
        # A test such as `mask == 1` or `mask > 0` will do for a mask, which holds only 0 and 1.
        # Ids or segments may have other values that it hides too. So may a mask whose zeros show
        # keys, as it may be additive.
        is_binary = self.tokens.analysis[self.mask].dtype == TensorProto.BOOL or (
            "mask" in self.mask.lower() and self.value == 0
        )
        is_simple = all(
            is_binary or (test.relation in ("==", "!=") and self._is_root(test.poly))
            for test in map(min, tests)
        )
        return len(tests) <= 1 and is_simple and self._given(cases, self._real_value) == [ONE]

    def _is_root(self, poly: Poly) -> bool:
        """Whether the padding's value makes it 0."""
        return poly.substitute({self._own_entry: Poly(self.value)}) == 0

    def _is_filled_for_keys(self, bias: str) -> bool:
        """Whether a bias has a fill at padded keys, and none between real tokens.

        A row of nothing but fills would see the padded keys as well as the others.
        """
        with contextlib.suppress(Unknown):
            cases = _of_keys(self.tokens, bias)
            real = _possible(cases, dict.fromkeys(self._loads(cases), Poly(self._real_value)))
            return all(map(_is_fill, self._given(cases, self.value))) and not any(
                map(_is_fill, real)
            )
        return False

    def _given(self, cases: Cases, number: int) -> list[Poly]:
        """The values of the cases that can hold where the token's entry in the mask is `number`."""
        return _possible(cases, {self._own_entry: Poly(number)})

    def _loads(self, cases: Cases) -> list[Symbol]:
        return [x for x in symbols_of(cases) if isinstance(x, Load) and x.tensor == self.mask]


def _is_fill(value: Poly) -> bool:
    return value.terms.get((), 0) <= _FILL


def _least(value: Poly) -> float:
    """Its constant term, with each fill that another tensor may switch on."""
    return sum(factor for term, factor in value.terms.items() if not term or factor <= _FILL)


def _possible(cases: Cases, known: Mapping[Symbol, Poly]) -> list[Poly]:
    """The values of the cases that can hold if some symbols are known."""

    def is_false(literal: Literal) -> bool:
        poly = literal.poly.substitute(known)
        if poly.number is None:
            return False
        holds = only(compare(poly, literal.relation.replace("!=", "=="))) == 1
        return holds == (literal.relation == "!=")

    return [value.substitute(known) for cube, value in cases if not any(map(is_false, cube))]


def _mask_entries(analysis: Analysis, node: Node) -> Iterator[tuple[Load, int]]:
    """Each entry of an input on which a key's visibility depends, and what it is compared with."""
    inputs = {value.name for value in analysis.scope.proto.input} - analysis.scope.defaults
    for _, name in _key_masks(analysis, node):
        with contextlib.suppress(Unknown):
            dims = analysis[name].dims
            tokens = Tokens(analysis, dims[0], dims[-1])
            cases = _of_keys(tokens, name)
            literals = sorted({literal for cube, _ in cases for literal in cube})
            tested = [(literal.poly.symbols[0], literal.poly) for literal in literals]
            # A mask of floats is not tested: it is multiplied by the fill.
            for load, poly in (*tested, *((x, Poly(x)) for x in sorted(symbols_of(cases)))):
                if isinstance(load, Load) and load.tensor in inputs and _is_of_token(tokens, load):
                    slope, rest = poly.split(load)
                    yield load, (-rest * slope).size or 0


def _is_of_token(tokens: Tokens, load: Load) -> bool:
    """Apart from a shift, which `mask[:, -length:]` has until the lengths are known to be equal."""
    pairs = zip(load.index, _entry(tokens), strict=False)
    return len(load.index) == 2 and not any((given - own).variables for given, own in pairs)


def _entry(tokens: Tokens) -> Index:
    """A token's index in the mask."""
    return ZERO if tokens.batch == 1 else Poly(tokens.sequence), Poly(tokens.position)


def _equate_lengths(analysis: Analysis, node: Node) -> None:
    """Tells the analysis that an attention node's masks and bias meet its sequences and keys."""
    spec, roles = AttentionSpec.from_attributes(node.attrs), roles_of(node)
    holder = key_holder(node)
    [(heads, size), *others] = spec.stored_parts_of(holder)
    fixed = {"p": 1 + len(others), "h": heads, "d": size}
    names = [name for _, name in _key_masks(analysis, node)]
    with contextlib.suppress(Unknown):
        for group, dim in zip(
            spec.layout_of(holder).groups, analysis[roles[holder]].dims, strict=True
        ):
            for letter in set(group) & set("bs"):
                own = dim.divide(Poly(math.prod(fixed[x] for x in group if x != letter)))
                for name in names if own else ():
                    analysis.lengths.broadcast(own or dim, analysis[name].dims[-(letter == "s")])


def _equate_namesakes(analysis: Analysis, node: Node) -> None:
    """Makes a mask as long as the keys if its axis has their name. A Gather does not show that."""
    scope, lengths = analysis.scope, analysis.lengths
    for _, name in _key_masks(analysis, node):
        for tensor in sources_of(analysis, [name]):
            shape, keys = analysis[tensor].shape or (), analysis[name].shape
            if scope.producer(tensor) is None and len(shape) == 2 and keys:
                named = shape[1].substitute(lengths.namesakes(shape[1], keys[-1].symbols))
                if named == keys[-1]:
                    lengths.require(shape[1], named)


def _key_masks(analysis: Analysis, node: Node) -> Iterator[tuple[str, str]]:
    """The role and the name of each tensor that may hide keys."""
    for role, name in roles_of(node).items():
        source = analysis.scope.producer(name)
        if role in ("key_mask", "bias"):
            yield role, name
        elif source is None:
            continue
        elif role == "mask_bits" and kind(source) == _PACK_MASK:
            yield role, arg(source)
        elif role == "kv_lengths" and (total := _row_sum(analysis, name)):
            # The sum that `rewrite` makes is of a tensor that it has fitted to the keys.
            is_fitted = result(total) == name
            if is_fitted or _reads_whole(analysis, arg(total)):
                yield role, arg(total)


def _reads_whole(analysis: Analysis, name: str) -> bool:
    """Whether a tensor has the shape of each mask that it is made from.

    A sum never meets the keys, so the graph runs just as well if it is of a part of the mask.
    """
    with contextlib.suppress(Unknown):
        dims = analysis[name].dims
        symbols = symbols_of(_of_keys(Tokens(analysis, dims[0], dims[-1]), name))
        masks = [x.tensor for x in symbols if isinstance(x, Load)]
        return all(analysis.strict[mask].dims == analysis.strict[name].dims for mask in masks)
    return False


def _row_sum(analysis: Analysis, lengths: str) -> Node | None:
    """The ReduceSum that makes lengths of a mask, which must then hide only trailing keys."""
    node = analysis.scope.producer(lengths)
    if node is None or analysis[lengths].dtype not in (TensorProto.INT32, TensorProto.INT64):
        return None
    if kind(node) in ("Cast", "Expand", "Identity"):
        return _row_sum(analysis, arg(node))
    is_sum = kind(node) == "ReduceSum" and analysis.call(node).integers(1, "axes") == [1]
    return node if is_sum else None


def _of_keys(tokens: Tokens, mask: str) -> Cases:
    """The formula of a tensor of [batch, ..., keys], at a token's key."""
    dims = tokens.analysis[mask].dims
    if len(dims) < 2 or (dims[0], dims[-1]) != (tokens.batch, tokens.length):
        raise Unknown
    axes = TokenAxes(None if tokens.batch == 1 else Digit(0, ONE), Digit(len(dims) - 1, ONE))
    return _formula(tokens, mask, axes, set())


def _formula(tokens: Tokens, name: str, axes: TokenAxes, opaque: set[str]) -> Cases:
    index = tokens.index(axes, tokens.analysis[name].dims)
    indexer = Indexer(tokens.analysis, variables_of(index))
    return Evaluator(indexer, Memory(opaque))(Element(name, index))
