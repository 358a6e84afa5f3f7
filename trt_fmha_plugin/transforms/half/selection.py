"""Chooses the type in which each node computes.

16 bits start at each product with a weight matrix and at each plugin node, and follow the data from
there. So shapes, positions, rotary tables and masks keep their types.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import NodeProto, TensorProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.caches import find_caches
from trt_fmha_plugin.graph.dataflow import (
    MOVES,
    PRODUCTS,
    Dataflow,
    body_results,
    data_inputs,
    reach,
)
from trt_fmha_plugin.graph.element_types import UNKNOWN
from trt_fmha_plugin.ops.operators import KvAppendSpec
from trt_fmha_plugin.transforms.half.sensitivity import Hazard, Sensitivity

FLOAT, FLOAT16, BFLOAT16 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
# Other inputs may give larger values than the calibration did.
HEADROOM = 4


class Selection:
    """`peaks` has the largest magnitudes that were measured, by value."""

    def __init__(
        self,
        flow: Dataflow,
        folder: Path | None,
        half: int,
        peaks: Mapping[str, float],
        half_cache: bool,
    ) -> None:
        self.flow, self.half = flow, half
        # BF16 is chosen for its range, which any FP16 tensor on the way would take away.
        self._convertible = (FLOAT, FLOAT16) if half == BFLOAT16 else (FLOAT,)
        self._opset = protos.standard_opset(flow.model) or onnx.defs.onnx_opset_version()
        self._sensitivity = Sensitivity(flow, folder, half)
        self._peaks = self._with_copies(peaks)
        self._out_of_range = self._find_out_of_range()
        self._node_types: dict[str, int] = {}  # by the node's results
        self._activations: set[str] = set()  # what follows from weight products and plugin nodes
        self._narrow: set[str] = set()  # those of them that are made in 16 bits
        self._attended: set[str] = set()  # copies of the results of plugin nodes

        caches = find_caches(flow) if half_cache else []
        caches = [cache for cache in caches if flow.types[cache.past] in self._convertible]
        self._cached = {name for cache in caches for name in cache.values}
        # The inputs and outputs of the model that become 16-bit.
        self.interface = {name for cache in caches for name in (cache.past, cache.present)}
        # A plugin node works on these where they lie, such as on a pool, so it keeps their type.
        self._pinned = {value.name for value in flow.model.graph.input} - self.interface
        self._activations |= self._cached
        self._narrow |= self._cached
        self._check_ranges()
        for node in flow.nodes:
            for body in protos.subgraphs(node):
                self._activations.update(flow.floats(value.name for value in body.input))
        for node in flow.nodes:
            self._choose(node)
        self._undo_round_trips()
        self._choose_for_weights()

    def type_at(self, node: NodeProto, name: str) -> int:
        """The type in which a node reads or writes a value."""
        original = self.flow.types[name]
        if any(protos.subgraphs(node)):
            return self.half if name in node.output and name in self._narrow else original
        if original == FLOAT and name == _projection_of(node):
            # It reads FP32 or the type of its results, and from FP32 it makes only FP16.
            own = self._node_types.get(max(node.output), FLOAT16)
            is_own = own == self.half and name in self._narrow
            return own if is_own or own == BFLOAT16 else FLOAT
        if original not in ((FLOAT16,) if protos.is_plugin(node) else self._convertible):
            return original
        return self._node_types.get(max(node.output), original)

    def _set(self, node: NodeProto, element_type: int) -> None:
        self._node_types[max(node.output)] = element_type

    def _with_copies(self, peaks: Mapping[str, float]) -> dict[str, float]:
        """A copy is at most as large as its sources."""
        found = dict(peaks)
        for name in self.flow.varying(self.flow.producers) if peaks else ():
            sources = self.flow.copied_from(name)
            found.setdefault(name, max((found.get(x, 0.0) for x in sources), default=0.0))
        return found

    def _find_out_of_range(self) -> set[str]:
        """The values that near a limit, and the residual streams that lead to large ones.

        A token that the calibration lacks can make such a stream large many layers earlier.
        """
        flow, limits = self.flow, self._sensitivity
        large = [name for name, peak in self._peaks.items() if peak * HEADROOM > limits.largest]
        small = [name for name, peak in self._peaks.items() if 0 < peak < limits.smallest]

        def terms(name: str) -> list[str]:
            is_sum = flow.op_type(name) == "Add"
            return flow.varying(flow.producers[name].input if is_sum else flow.copied_from(name))

        def is_residual(name: str) -> bool:
            return flow.op_type(name) == "Add" and len(terms(name)) > 1

        return {*large, *small, *filter(is_residual, reach(large, terms))}

    def _check_ranges(self) -> None:
        """Raises InputError if a value overflows that cannot be FP32."""
        flow = self.flow
        casts = [x for x in flow.producers if (flow.op_type(x), flow.types[x]) == ("Cast", FLOAT16)]
        for name in (*casts, *sorted(self._cached)):
            if (peak := self._peaks.get(name, 0.0)) > self._sensitivity.largest:
                raise InputError(
                    f"{name!r} must have 16 bits, but reaches {peak:.3g} on the calibration "
                    "inputs, which FP16 cannot hold: choose the precision bf16"
                )

    def _choose(self, node: NodeProto) -> None:
        flow = self.flow
        inputs, outputs = flow.floats(node.input), flow.floats(node.output)
        if any(protos.subgraphs(node)):
            self._choose_results(node)
        elif protos.is_plugin(node):
            if not any(flow.types[x] == FLOAT16 and x in self._pinned for x in inputs):
                self._set(node, self.half)
            elif not protos.is_attention(node):
                self._pinned.update(outputs)
            for known in (self._activations, self._narrow, self._attended):
                known.update(outputs)
        elif inputs and self._follows(node, inputs):
            if node.op_type in MOVES and self._attended.intersection(inputs):
                self._attended.update(outputs)
            self._activations.update(outputs)
            if self._fits(node, inputs, outputs):
                self._set(node, self.half)
                self._narrow.update(outputs)
            elif self._allows(node, FLOAT):
                self._set(node, FLOAT)

    def _choose_results(self, node: NodeProto) -> None:
        """An If gives 16 bits for a cache, and where both its branches do."""
        for index, name in enumerate(node.output):
            results = body_results(node, index)
            if self._activations.intersection(results):
                self._activations.add(name)
            is_narrow = name in self._cached or self._narrow.issuperset(results)
            if node.op_type == "If" and is_narrow and self.flow.types[name] in self._convertible:
                self._narrow.add(name)

    def _follows(self, node: NodeProto, inputs: list[str]) -> bool:
        """Whether the node is a weight product, or works on what follows from one."""
        flow = self.flow
        # A Cast beside a Q or DQ node would keep TensorRT from computing in 8 bits.
        if any(x.endswith("uantizeLinear") for x in (node.op_type, *map(flow.op_type, inputs))):
            return False
        if node.op_type in PRODUCTS:
            if not any(flow.types[name] in self._convertible for name in inputs):
                return False
            if flow.matrices.intersection(inputs) and flow.varying(inputs):
                return True
        if node.op_type == "Cast" and node.output[0] not in self._cached:
            source, result = flow.types[inputs[0]], flow.types[node.output[0]]
            if source != result == FLOAT:
                # A 16-bit export widens what its author knew to be sensitive.
                return inputs[0] in self._attended
            if result == FLOAT16 != self.half:
                return inputs[0] not in flow.stored
        return not self._activations.isdisjoint(inputs)

    def _fits(self, node: NodeProto, inputs: list[str], outputs: list[str]) -> bool:
        """Whether such a node goes to 16 bits."""
        if self._cached.intersection(outputs):
            is_masked = any(self._sensitivity.hazards[name] == Hazard.HUGE for name in inputs)
            is_foreign = node.domain not in protos.STANDARD_DOMAINS
            return not is_masked and (is_foreign or self._allows(node, self.half))
        if self._sensitivity.spoils(node) or self._out_of_range.intersection(inputs + outputs):
            return False
        # FP32 terms may cancel, as those of x * scale + (bias - mean * scale) do.
        if node.op_type in ("Add", "Sub") and self._narrow.isdisjoint(inputs):
            return False
        return self._allows(node, self.half)

    def _allows(self, node: NodeProto, element_type: int) -> bool:
        """Whether the operator takes the type for each tensor that would change."""
        if node.domain not in protos.STANDARD_DOMAINS:
            return False
        for names, formal in zip(
            (node.input, node.output),
            _takes(node.op_type, self._opset, element_type),
            strict=True,
        ):
            for index, name in enumerate(names):
                found, fits = self.flow.types[name], formal[min(index, len(formal) - 1)]
                changes = found != element_type and found in self._convertible
                if name and (found == UNKNOWN or (changes and not fits)):
                    return False
        return True

    def _undo_round_trips(self) -> None:
        """Moves that lie between FP32 writers and FP32 readers stay FP32."""
        flow, rounded, moves = self.flow, set[str](), list[NodeProto]()
        for node in flow.nodes:
            if node.op_type in MOVES and self._narrow.intersection(node.output) - self._cached:
                inputs = self._narrow.intersection(node.input)
                if rounded.issuperset(inputs) and flow.types[node.output[0]] == FLOAT:
                    rounded.update(node.output)
                    moves.append(node)
        for node in reversed(moves):
            if self.half not in self._reader_types(node):
                self._set(node, FLOAT)

    def _reader_types(self, node: NodeProto) -> set[int]:
        return {self.type_at(reader, x) for x in node.output for reader in self.flow.readers[x]}

    def _choose_for_weights(self) -> None:
        """Moves of weights go to 16 bits if all their readers have, so that the weights can."""
        flow = self.flow
        for node in reversed(flow.nodes):
            if node.op_type not in MOVES or self._sensitivity.spoils(node):
                continue
            sources, outputs = data_inputs(node), flow.floats(node.output)
            if not (sources and outputs and flow.stored.issuperset(flow.floats(sources))):
                continue
            types = self._reader_types(node)
            is_inner = flow.borders.isdisjoint(outputs) and flow.stored.issuperset(outputs)
            if types == {self.half} and is_inner and self._allows(node, self.half):
                self._set(node, self.half)
        # An embedding table that is the head's weight too is stored once, in 16 bits.
        for name in flow.floats(flow.matrices):
            lookups = [node for node in flow.readers[name] if node.op_type == "Gather"]
            others = {self.type_at(n, name) for n in flow.readers[name] if n.op_type != "Gather"}
            for node in lookups if others == {self.half} else ():
                self._set(node, self.half)


def _projection_of(node: NodeProto) -> str | None:
    """The input `qkv` of an FmhaKvAppend node."""
    if not protos.is_kv_append(node):
        return None
    roles = KvAppendSpec.from_attributes(protos.attributes(node)).inputs
    return dict(zip(roles, node.input, strict=False)).get("qkv")


def takes_type(op_type: str, opset: int, element_type: int) -> bool:
    """Whether a standard operator's first input may have the type."""
    return _takes(op_type, opset, element_type)[0][0]


@functools.cache
def _takes(op_type: str, opset: int, element_type: int) -> tuple[list[bool], list[bool]]:
    """For the operator's inputs, and then its outputs, whether each can be given the type."""
    schema = protos.schema(op_type, opset)
    if schema is None:
        return [False], [False]
    text = f"tensor({TensorProto.DataType.Name(element_type).lower()})"
    inputs = [text in entry.types for entry in schema.inputs]
    # An output whose type no input shares gets it from an attribute, which changes only in a Cast.
    bound = {entry.type_str for entry in (schema.outputs if op_type == "Cast" else schema.inputs)}
    outputs = [text in entry.types and entry.type_str in bound for entry in schema.outputs]
    return inputs or [False], outputs or [False]
