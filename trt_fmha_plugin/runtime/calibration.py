"""Reads a user's calibration inputs, and measures how large a model's values become on them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays, load_arrays
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.dataflow import MOVES, Dataflow
from trt_fmha_plugin.graph.signature import Feed, Input, check_feed, list_feeds
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.expand import expand_model

Calibration = Feed | Sequence[Feed]
_BATCH = 8


def read_calibration(inputs: Sequence[Input], calibration: Calibration) -> list[Arrays]:
    """The checked feeds, in batches of a size that suits the CPU."""
    feeds = []
    for entry in list_feeds(calibration):
        arrays = entry if isinstance(entry, Mapping) else load_arrays(entry)
        try:
            feeds += [check_feed(inputs, batch) for batch in _batches(inputs, arrays)]
        except InputError as error:
            where = "calibration" if isinstance(entry, Mapping) else os.fspath(entry)
            raise InputError(f"{where}: {error}") from error
        if not all(np.isfinite(np.asarray(x, float)).any() for x in arrays.values() if np.size(x)):
            raise InputError("a calibration input is all NaN or infinite: give typical inputs")
    if not feeds:
        raise InputError("calibration holds no inputs: give at least one set")
    return feeds


def _batches(inputs: Sequence[Input], arrays: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Many samples in small batches, where the first axis of every input is plainly the batch."""
    firsts = {entry.axes[0] if entry.axes else "" for entry in inputs}
    counts = {np.shape(array)[:1] for array in arrays.values()}
    first, count = min(firsts, key=str, default=""), sum(min(counts, default=()))
    size = first if isinstance(first, int) else _BATCH * ("batch" in first.lower())
    if len(firsts) > 1 or len(counts) > 1 or not 0 < size < count:
        yield arrays
        return
    for start in range(0, count, size):
        yield {name: array[start : start + size] for name, array in arrays.items()}


def measure_peaks(
    model: ModelProto, folder: Path | None, feeds: Sequence[Arrays]
) -> dict[str, float]:
    """The largest finite magnitude of each floating-point value that is neither stored nor a copy.

    It is 0 in a body that never ran. No two values of the model may share a name.
    """
    probed = ModelProto()
    probed.CopyFrom(model)
    probes = _Probes(probed).add(probed.graph)
    if not probes:
        return {}
    del probed.graph.output[:]
    _add_outputs(probed.graph, list(probes.values()))
    session = CpuSession(expand_model(probed), folder)
    results = [session.run(feed) for feed in feeds]
    return {
        name: max(0.0, *(float(result[probe]) for result in results))
        for name, probe in probes.items()
    }


class _Probes:
    """Adds the nodes that reduce each value to its peak, and brings the peaks out of bodies."""

    def __init__(self, model: ModelProto) -> None:
        self._flow = Dataflow(model)
        self._names = protos.fresh_names("peak", protos.all_names(model))
        self._zero, self._infinity = next(self._names), next(self._names)
        model.ir_version = max(model.ir_version, 4)
        for name, number in ((self._zero, 0), (self._infinity, np.inf)):
            model.graph.initializer.append(numpy_helper.from_array(np.array(number, "f"), name))

    def add(self, graph: GraphProto) -> dict[str, str]:
        """By value, the scalar in the graph that holds its peak."""
        nodes: list[NodeProto] = []
        probes = {x: self._peak(nodes, x) for x in self._flow.varying(v.name for v in graph.input)}
        for node in graph.node:
            nodes.append(node)
            if node.op_type not in (*MOVES, "If") or self._makes_floats(node):
                probes |= {x: self._peak(nodes, x) for x in self._flow.varying(node.output)}
            if node.op_type in ("If", "Loop", "Scan"):
                probes |= self._from_bodies(nodes, node)
        del graph.node[:]
        graph.node.extend(nodes)
        return probes

    def _makes_floats(self, node: NodeProto) -> bool:
        """Whether a move takes its elements from integers or from a table."""
        return node.op_type != "If" and not self._flow.varying(node.input)

    def _op(self, nodes: list[NodeProto], op_type: str, *inputs: str, **attributes: int) -> str:
        result = next(self._names)
        nodes.append(helper.make_node(op_type, inputs, [result]))
        nodes[-1].attribute.extend(map(helper.make_attribute, attributes, attributes.values()))
        return result

    def _peak(self, nodes: list[NodeProto], name: str) -> str:
        if self._flow.types[name] != TensorProto.FLOAT:
            name = self._op(nodes, "Cast", name, to=TensorProto.FLOAT)
        size = self._op(nodes, "Abs", name)
        # Masks hold infinities, and a query that sees no key may give NaN.
        is_finite = self._op(nodes, "Less", size, self._infinity)
        finite = self._op(nodes, "Where", is_finite, size, self._zero)
        return self._op(nodes, "ReduceMax", finite, keepdims=0)

    def _from_bodies(self, nodes: list[NodeProto], node: NodeProto) -> dict[str, str]:
        """Each peak becomes an output of the node: of a loop, one with an element for each turn."""
        bodies = [(body, self.add(body)) for body in protos.subgraphs(node)]
        outputs = {name: next(self._names) for _, probes in bodies for name in probes}
        for body, probes in bodies:
            added: list[NodeProto] = []
            peaks = [self._op(added, "Identity", probes.get(name, self._zero)) for name in outputs]
            body.node.extend(added)
            _add_outputs(body, peaks)
        node.output.extend(outputs.values())
        for attribute in node.attribute:
            if attribute.name.startswith("scan_output_"):
                attribute.ints.extend([0] * len(outputs))
        return {name: self._op(nodes, "ReduceMax", x, keepdims=0) for name, x in outputs.items()}


def _add_outputs(graph: GraphProto, scalars: Sequence[str]) -> None:
    graph.output.extend(helper.make_tensor_value_info(x, TensorProto.FLOAT, []) for x in scalars)
