"""Launches one plugin node on a framework's arrays, through contexts that are kept for reuse."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.operators import Spec
from trt_fmha_plugin.runtime._dlpack import View
from trt_fmha_plugin.runtime._frameworks import Framework
from trt_fmha_plugin.runtime.host import Context, Layer, TensorDesc

_Shape = tuple[int, ...]

_CHOICE_VARIABLES = (
    b"TRT_FMHA_FAMILY TRT_FMHA_KERNEL TRT_FMHA_SM TRT_FMHA_SPLIT TRT_FMHA_PDL".split()
)
# os.environ's own dictionary. Its `get` takes a tenth of an eager call to miss these five.
_ENVIRONMENT: dict[bytes, bytes] = vars(os.environb)["_data"]

# A CUDA graph keeps using the device memory of the contexts that it recorded.
_captured_contexts: list[Context] = []


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """A spec, or none for FmhaPackMask, with its inputs' types and shapes. It is quick to hash."""

    spec: Spec | None
    inputs: tuple[tuple[str, _Shape], ...]


_shared_node = functools.lru_cache(maxsize=256)(Node)


def node_of(spec: Spec | None, inputs: Sequence[View]) -> Node:
    """Equal calls mostly give the same object."""
    return _shared_node(spec, tuple([(view.dtype, view.shape) for view in inputs]))


def launch(
    framework: Framework,
    spec: Spec | None,
    inputs: Sequence[View],
    outputs: list[View] | None = None,
) -> list[View]:
    """Launches the node, or FmhaPackMask without a spec, by default into new arrays."""
    return launch_at(framework, node_of(spec, inputs), [view.pointer for view in inputs], outputs)


def launch_at(
    framework: Framework, node: Node, pointers: list[int], outputs: list[View] | None = None
) -> list[View]:
    """The same, with the inputs at these addresses."""
    capturing = framework.is_capturing()
    context, shapes, results, size = _prepared(
        node,
        not framework.pools_memory,
        framework.device,
        framework.stream,
        threading.get_ident(),
        *map(_ENVIRONMENT.get, _CHOICE_VARIABLES),
    )
    if capturing:
        # A graph replays on any stream, beside other graphs and beside this stream's later calls.
        context = context.layer.create_context(own_workspace=False)
        _captured_contexts.append(context)
    if outputs is None:
        outputs = [framework.empty(desc.shape, desc.dtype) for desc in results]
    workspace = framework.empty((size,), "uint8") if size else None
    context.enqueue(
        shapes,
        pointers,
        [view.pointer for view in outputs],
        framework.stream,
        workspace.pointer if workspace else None,
    )
    return outputs


@functools.lru_cache(maxsize=256)
def _prepared(
    node: Node, own_workspace: bool, *user: Any
) -> tuple[Context, tuple[_Shape, ...], Sequence[TensorDesc], int]:
    """The context, the inputs' shapes, the outputs, and the bytes of workspace that it lacks."""
    shapes = tuple(shape for _, shape in node.inputs)
    ranks = tuple((dtype, len(shape)) for dtype, shape in node.inputs)
    context = _context(node.spec, ranks, own_workspace, *user)
    context.set_shapes(shapes)
    size = 0 if own_workspace else context.layer.workspace_bytes_for(shapes)
    return context, shapes, context.layer.output_descs(shapes), size


@functools.lru_cache(maxsize=256)
def _context(
    spec: Spec | None, inputs: tuple[tuple[str, int], ...], own_workspace: bool, *_user: Any
) -> Context:
    """A context serves any shapes, but only one device, stream, thread and choice of kernel.

    Its launches draw their tiles from one counter on the device, so they must never overlap.
    """
    descs = [TensorDesc(dtype, (-1,) * rank) for dtype, rank in inputs]
    if spec is None:
        return Layer(operators.PACK_MASK, operators.common_attributes(), descs).create_context()
    return Layer(spec.op_type, spec.to_attributes(), descs).create_context(
        own_workspace=own_workspace
    )
