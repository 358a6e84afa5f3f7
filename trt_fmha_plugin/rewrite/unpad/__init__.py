"""Private. The pass that makes a model do no work on padding (see docs/unpadding.md).

`padding` finds the mask, `reach` proves that padded positions change no real result, and `packing`
rebuilds the nodes on the packed tokens that `indices` lists.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from pathlib import Path

from onnx import ModelProto, TensorProto

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.scope import Blocked, Document, Node, kind, title
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import Unknown, sizes
from trt_fmha_plugin.graph.unpadded import (
    TOKEN_INDICES,
    OutputTokens,
    Unpadded,
    mark_unpadded,
    read_unpadded,
)
from trt_fmha_plugin.ops.operators import MASK_ROLES
from trt_fmha_plugin.rewrite.report import Unpadding
from trt_fmha_plugin.rewrite.tokens.axes import Tokens
from trt_fmha_plugin.rewrite.tokens.nodes import ATTENTION, roles_of
from trt_fmha_plugin.rewrite.unpad import reach
from trt_fmha_plugin.rewrite.unpad.cuts import check_slices
from trt_fmha_plugin.rewrite.unpad.indices import Indices
from trt_fmha_plugin.rewrite.unpad.mask_names import check_name, rank_of_name
from trt_fmha_plugin.rewrite.unpad.packing import Memory, Packer
from trt_fmha_plugin.rewrite.unpad.padding import Padding
from trt_fmha_plugin.rewrite.unpad.picked_padding import check_picked_padding

_NO_MASK = (
    "no fused self-attention in the main graph hides padding by an input of [batch, length]: "
    "export the model with its attention mask, not extended or moved, and without past keys"
)


def unpad(
    model: ModelProto, folder: Path | None, *, right_padded: bool, in_graph: bool
) -> Unpadding:
    """Edits a fused model in place, or changes nothing and says why."""
    if known := read_unpadded(model):
        return Unpadding(done=True, mask=known.mask, padding_value=known.padding_value)
    if TOKEN_INDICES in protos.all_names(model) and not in_graph:
        return Unpadding(reason=f"the model has a tensor named {TOKEN_INDICES}: rename it")
    try:
        if (proof := _prove(model, folder, right_padded)) is None:
            return Unpadding(reason=_NO_MASK)
    except Blocked as blocked:
        return Unpadding(blocking_node=title(blocked.node), reason=str(blocked))
    padding, found, outputs = proof
    tokens, scope = padding.tokens, padding.tokens.analysis.scope
    weights = {id(node): _weight_size(padding, node) for node in scope.nodes}
    build = Builder(scope)
    # Beside offsets, a bias is still read by the sequence's place in the batch.
    has_bias = any("bias" in roles_of(node) for node in scope.nodes if kind(node) == ATTENTION)
    may_sort = not (right_padded and has_bias)
    indices = Indices(build, padding, found.picks, in_graph=in_graph, may_sort=may_sort)
    packer = Packer(build, padding, found, indices, right_padded)
    packed = {id(node): _elements(tokens.analysis, weight) for node, weight in packer.products}
    if not in_graph:
        scope.add_input(TOKEN_INDICES, TensorProto.INT32, ["tokens"])
    scope.write()
    mark_unpadded(model, Unpadded(padding.mask, padding.value, outputs))
    return Unpadding(
        done=True,
        mask=padding.mask,
        padding_value=padding.value,
        share=_share(scope.nodes, packed, weights),
        padded_blocks=tuple(packer.padded_blocks),
    )


def can_unpad(model: ModelProto, folder: Path | None) -> bool:
    """Whether `unpad` would change a fused model."""
    with contextlib.suppress(Blocked):
        return not read_unpadded(model) and _prove(model, folder, False) is not None
    return False


def _prove(
    model: ModelProto, folder: Path | None, right_padded: bool
) -> tuple[Padding, reach.Reach, dict[str, OutputTokens]] | None:
    """The padding, what it reaches, and where the outputs have it. None if there is none."""
    roles = (protos.attributes(n)["inputs"] for n in model.graph.node if protos.is_attention(n))
    if not any(role.encode() in names for names in roles for role in MASK_ROLES):
        return None
    analysis = Analysis(Document(model, folder).root)
    nodes = [node for node in analysis.scope.nodes if kind(node) == ATTENTION]
    blocks = [node for node in analysis.scope.nodes if kind(node) in (ATTENTION, "Softmax")]
    masks: dict[str, int] = {}
    for node in nodes:
        own = Padding.of(analysis, node)
        if own is None:
            continue
        if masks.setdefault(own.mask, own.value) != own.value:
            reason = f"it hides other values of {own.mask!r} than an earlier block does"
            raise Blocked(node, f"{reason}: give it a mask of its own")
    for mask, value in sorted(masks.items(), key=lambda entry: rank_of_name(entry[0])):
        padding = Padding(Tokens(analysis, *analysis[mask].dims), mask, value)
        check_slices(analysis, mask)
        check_name(analysis, mask, [(node, padding.key_masks(node)) for node in blocks])
        for node in () if right_padded else nodes:
            padding.check_any_side(node)
        if padding.tokens.length != 1 and (found := reach.trace(padding)).loose:
            found.picks = [pick for pick in found.picks if not (right_padded and pick.is_first)]
            if found.picks:
                check_picked_padding(padding, found)
            return padding, found, _outputs(padding, found)
    for node in analysis.scope.nodes if masks else ():
        if node.op.startswith("DynamicQuantize"):
            raise Blocked(node, "padding changes its scale: use a float export, or one with Q/DQ")
    return None


def _outputs(padding: Padding, found: reach.Reach) -> dict[str, OutputTokens]:
    scope, outputs = padding.tokens.analysis.scope, {}
    for name in filter(found.loose.__contains__, scope.outputs):
        try:
            [axes] = found.loose[name]
            memory = Memory.of(padding.tokens, name, axes)
        except (Unknown, ValueError):
            reason = f"the output {name!r} has a second dynamic or token axis: leave it out"
            raise Blocked(scope.nodes[scope.positions[name]], reason) from None
        outputs[name] = OutputTokens(memory.between, memory.inner, memory.is_length_first)
    return outputs


def _elements(analysis: Analysis, weight: str) -> int:
    with contextlib.suppress(Unknown):
        return math.prod(sizes(analysis[weight].dims))
    return 0


def _weight_size(padding: Padding, node: Node) -> int:
    analysis, weight = padding.tokens.analysis, reach.weight_of(padding.tokens, node)
    # With fixed shapes, DeBERTa's relative keys for each head and sequence are constant too.
    if not weight or (node.op == "MatMul" and len(analysis[weight].shape or ()) > 2):
        return 0
    return _elements(analysis, weight)


def _share(nodes: Iterable[Node], packed: dict[int, int], padded: dict[int, int]) -> float:
    """Of the weights that products read, the part that meets packed tokens."""
    live = list(map(id, nodes))
    inside, outside = (sum(sizes.get(node, 0) for node in live) for sizes in (packed, padded))
    return inside / max(inside + outside, 1)
