"""Remembers the node that attention() chose for torch tensors that it could read in place.

Choosing takes longer than a small kernel runs. A decision holds no address, stream or context, so
a repeated call is launched exactly as a first one is.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from trt_fmha_plugin.ops.operators import HOLDERS, AttentionSpec
from trt_fmha_plugin.runtime._dlpack import View
from trt_fmha_plugin.runtime._launch import Node, node_of
from trt_fmha_plugin.runtime._views import ALIGNMENT

_LIMIT = 1024
_PLAIN = (bool, int, float, str)

Arguments = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class _Decision:
    node: Node
    # For each input of the node, the argument that it starts at.
    inputs: list[str]
    # For each argument that the node reads through another: both names, and the bytes between them.
    offsets: list[tuple[str, str, int]]


_decisions: dict[Hashable, _Decision] = {}


def signature_of(arguments: Arguments) -> Hashable:
    """All that a decision depends on, but for its offsets. None if a value could hide a change."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    parts: list[tuple[Any, ...]] = []
    for name, x in arguments.items():
        if type(x) in _PLAIN:
            parts.append((name, type(x), x))
        elif isinstance(x, tensor):
            parts.append((name, x.dtype, x.device, x.shape, x.stride(), x.data_ptr() % ALIGNMENT))
        else:
            return None
    return tuple(parts)


def recall(signature: Hashable, arguments: Arguments) -> tuple[Node, list[int]] | None:
    """The node and its inputs' addresses, if an earlier call decided them."""
    if (decision := _decisions.get(signature)) is None:
        return None
    for name, first, offset in decision.offsets:
        if arguments[name].data_ptr() - arguments[first].data_ptr() != offset:
            return None
    return decision.node, [arguments[name].data_ptr() for name in decision.inputs]


def remember(
    signature: Hashable, arguments: Arguments, spec: AttentionSpec, views: list[View]
) -> None:
    """Keeps the decision, unless a tensor was copied, packed into bits or read as a number."""
    if signature is None:
        return
    pointers = {name: x.data_ptr() for name, x in arguments.items() if type(x) not in _PLAIN}
    inputs, offsets = [], []
    for name, view in zip(spec.inputs, views, strict=True):
        # A holder is named after its parts, and a node without V finds it in K.
        holds_v = name == "k" and "v" not in spec.inputs
        first, *others = list("kv" if holds_v else name) if name in HOLDERS else [name]
        if not view.pointer or pointers.pop(first, None) != view.pointer:
            return
        inputs.append(first)
        offsets += [(other, first, pointers.pop(other) - view.pointer) for other in others]
    if not pointers:
        if len(_decisions) >= _LIMIT:
            _decisions.clear()
        _decisions[signature] = _Decision(node_of(spec, views), inputs, offsets)
