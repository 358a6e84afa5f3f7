"""Makes inputs that a model accepts and that exercise its masks, from their names and uses."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto

from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.signature import Input, Shapes

_KEEPS_VALUES = {
    "Cast",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Unsqueeze",
}
# For each input of EmbedLayerNormalization that holds indices, the input with their table.
_EMBEDDING_TABLES = {0: 2, 1: 4}
_SMALL_VOCABULARY = 32
_ADDITIVE_FILL = -1e4


class FeedMaker:
    """Makes feeds for `inputs`. `model`, if given, shows vocabulary sizes and additive masks."""

    def __init__(self, inputs: Sequence[Input], model: ModelProto | None = None) -> None:
        self._inputs = inputs
        self._consumers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        self._rows: dict[str, int] = {}
        if model is None:
            return
        for graph in protos.all_graphs(model):
            self._rows.update({t.name: t.dims[0] for t in graph.initializer if t.dims})
        for node in protos.all_nodes(model):
            for index, name in enumerate(node.input):
                self._consumers[name].append((node, index))
            if node.op_type == "Constant" and node.attribute and node.attribute[0].t.dims:
                self._rows[node.output[0]] = node.attribute[0].t.dims[0]
            elif node.op_type in ("Identity", "Cast") and node.input[0] in self._rows:
                self._rows[node.output[0]] = self._rows[node.input[0]]

    def make(self, shapes: Shapes, padding: str = "none", seed: int = 0) -> Arrays:
        """`padding` is "none", "right", or "left", which also puts holes into the masks."""
        rng = np.random.default_rng(seed)
        masks = [shapes[e.name][-1] for e in self._inputs if e.name == "attention_mask" and e.axes]
        caches = [shapes[entry.name][-2] for entry in self._inputs if entry.is_cache]
        past = caches[0] if caches else 0
        length = next(
            (_length(entry, shapes) for entry in self._inputs if _length(entry, shapes)), 1
        )
        total = masks[0] if masks else past + length
        return {
            entry.name: np.asarray(
                self._values(entry, shapes[entry.name], rng, padding, past, total), order="C"
            ).astype(entry.dtype)
            for entry in self._inputs
        }

    def _values(
        self,
        entry: Input,
        shape: tuple[int, ...],
        rng: np.random.Generator,
        padding: str,
        past: int,
        total: int,
    ) -> NDArray[Any]:
        name, kind = entry.name.lower(), entry.dtype.kind
        if "mask" in name and shape:
            visible = _visible(shape, padding, rng)
            uses = (node.op_type for node, _ in self._uses(entry.name))
            if kind in "fV" and any(use == "Add" or "Attention" in use for use in uses):
                return np.where(visible, 0.0, _ADDITIVE_FILL)
            return ~visible if "padding" in name else visible
        if kind == "b":
            return np.full(shape, past > 0) if np.prod(shape) == 1 else rng.random(shape) < 0.8
        if kind not in "iu" and name.endswith(("scale", "scales")):
            return np.asarray(rng.uniform(0.5, 1.5, shape))
        if kind not in "iu":
            return np.asarray(rng.standard_normal(shape))
        rows = min(self._table_sizes(entry.name), default=None)
        if "position" in name and shape:
            positions = np.arange(past, past + shape[-1])
            return np.broadcast_to(positions if rows is None else positions % rows, shape)
        if re.search("offsets|cu_seq", name) and len(shape) == 1:
            return np.linspace(0, total, shape[0]).round()
        if rows is None and re.search("len", name):
            # GroupQueryAttention's seqlens_k counts from zero.
            lengths = np.full(shape, past if "past" in name else total - (name == "seqlens_k"))
            is_padded = padding != "none" and not past and "total" not in name
            return np.ceil(lengths * rng.uniform(0.3, 1, shape)) if is_padded else lengths
        if entry.dtype.itemsize == 1:
            return rng.integers(np.iinfo(entry.dtype).min, np.iinfo(entry.dtype).max, shape)
        if rows is None and re.search("type|segment", name):
            return np.zeros(shape)
        return rng.integers(0, rows or _SMALL_VOCABULARY, shape)

    def _uses(self, name: str) -> Iterator[tuple[NodeProto, int]]:
        """The nodes that read an input's values, past those that only rearrange them."""
        pending, seen = [name], {name}
        while pending:
            for node, index in self._consumers[pending.pop()]:
                if node.op_type not in _KEEPS_VALUES:
                    yield node, index
                elif index == 0 and node.output[0] not in seen:
                    seen.add(node.output[0])
                    pending.append(node.output[0])

    def _table_sizes(self, name: str) -> Iterator[int]:
        for node, index in self._uses(name):
            table = None
            if node.op_type == "Gather" and index == 1 and not protos.attributes(node).get("axis"):
                table = node.input[0]
            elif node.op_type == "EmbedLayerNormalization" and index in _EMBEDDING_TABLES:
                table = node.input[_EMBEDDING_TABLES[index]]
            if table in self._rows:
                yield self._rows[table]


def _length(entry: Input, shapes: Shapes) -> int:
    """The tokens in an input: its last dynamic axis, or 0 if that tells nothing."""
    dynamic = [index for index, axis in enumerate(entry.axes or ()) if isinstance(axis, str)]
    is_data = len(entry.axes or ()) > 1 and not entry.is_cache
    return shapes[entry.name][dynamic[-1]] if dynamic and is_data else 0


def _visible(shape: tuple[int, ...], padding: str, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Each sequence keeps a key. In a batch, the first keeps all."""
    visible = np.ones(shape, bool)
    batch, keys = visible if len(shape) > 1 else visible[None], shape[-1]
    if padding == "none" or keys < 2:
        return visible
    for index in range(int(len(batch) > 1), len(batch)):
        count = int(rng.integers(1, keys // 2 + 1))
        if padding == "right":
            batch[index, ..., keys - count :] = False
        elif index % 2 or len(batch) == 1:
            batch[index, ..., :count] = False
        else:
            batch[index, ..., 1:] = rng.random(batch[index, ..., 1:].shape) > 0.3
    return visible
