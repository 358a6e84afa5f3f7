"""Finds out what each input is for, by following its values through the graph.

A few trial values stand for all elements of an input, and pass through element-wise nodes and
those that only move elements. What arrives at a Softmax shows whether the input is a mask, and
which value hides a key. Other operands count as neutral, unless they hold a single number.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from trt_fmha_plugin.graph.dataflow import MOVES
from trt_fmha_plugin.graph.inputs import attention
from trt_fmha_plugin.graph.scope import Node, arg, kind, result
from trt_fmha_plugin.graph.signature import Input, Use
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import FLOATS, FP8S, Call, Unknown
from trt_fmha_plugin.graph.symbolic.poly import ONE, Poly, Shape
from trt_fmha_plugin.graph.symbolic.values import NUMPY, ORDERINGS, RESHAPES, fill_of

Trials = NDArray[np.float64]

_RESAMPLING = ("Resize", "Upsample", "MaxPool", "AveragePool")
_REDUCTIONS = ("ReduceMax", "ReduceMin", "ReduceMean", "ReduceSum")
# Each with the inputs whose elements reach the output.
_MOVES = {**MOVES, **dict.fromkeys((*_RESAMPLING, "CastLike", "Clip", "Pad"), slice(1))}
_NEUTRAL = {"Add": 0, "Sum": 0, "Sub": 0, "Or": 0, "Xor": 0, "Mul": 1, "Div": 1, "And": 1}
_NEUTRAL_BOUNDS = {"Min": np.inf, "Max": -np.inf}
# For each input that holds indices, the input with their table.
_TABLES = {
    "Gather": {1: 0},
    "GatherElements": {1: 0},
    "RotaryEmbedding": {3: 1},
    "com.microsoft.RotaryEmbedding": {1: 2},
    "com.microsoft.GatherBlockQuantized": {1: 0},
    "com.microsoft.GroupQueryAttention": {9: 7},
    "com.microsoft.EmbedLayerNormalization": {0: 2, 1: 4, 8: 3},
}
# The role of the indices, and their position. The updates are the other one of inputs 1 and 2.
_SCATTERS = {
    "TensorScatter": ("starts", 2),
    "ScatterElements": ("slots", 1),
    "ScatterND": ("slots", 1),
}
# Of two roles, the later one counts.
_RANKING = (
    *("", "signal", "image", "additive", "cache", "summed", "bound", "lengths", "total"),
    *("slots", "starts", "mask"),
)
# A score that is this much lower has no weight left.
_HIDING = 50


def find_uses(
    inputs: Sequence[Input], nodes: Sequence[tuple[Analysis, Node]], static: Collection[str]
) -> dict[str, Use]:
    """The use of each input by name. Its lengths are in the analysis's symbols."""
    compared = {
        analysis[tensor.name].number or 0
        for analysis, node in nodes
        if kind(node) == "Equal"
        for tensor in node.inputs
    }
    # The 2 tells an input from a test of it.
    trials = np.array([0, 1, *sorted(compared - {0, 1}), 2], np.float64)
    follower = _Follower(inputs, trials, static)
    with np.errstate(all="ignore"):
        for analysis, node in nodes:
            follower.visit(analysis, node)
    # What is summed as it is holds no ids, even if a table is read at a multiple of it.
    return {
        name: dataclasses.replace(use, rows=())
        if name in follower.summed and use.role == "mask"
        else use
        for name, use in follower.uses.items()
    }


class _Follower:
    def __init__(self, inputs: Sequence[Input], trials: Trials, static: Collection[str]) -> None:
        self.uses = {entry.name: Use() for entry in inputs}
        self.summed: set[str] = set()
        self._inputs = {entry.name: entry for entry in inputs}
        self._trials, self._static = trials, static
        # For each tensor, what the trial values of each input have become in it.
        self._flows = {entry.name: {entry.name: trials} for entry in inputs}
        self._fills: dict[str, Any] = {}

    def visit(self, analysis: Analysis, node: Node) -> None:
        scope = analysis.scope
        if scope.holder is not None and node is scope.nodes[0]:
            self._pass([x.name for x in scope.holder.inputs], [x.name for x in scope.proto.input])
        for body in scope.bodies.get(id(node), {}).values():
            self._pass(body.outputs, [tensor.name for tensor in node.outputs])
        flows = [self._flows.get(tensor.name, {}) for tensor in node.inputs]
        if not any(flows) and analysis[result(node)].value is not None:
            return
        call = analysis.call(node)
        fills = [
            self._fills.get(tensor.name, info.number)
            for tensor, info in zip(node.inputs, call.inputs, strict=True)
        ]
        if kind(node) == "ConstantOfShape":
            self._fills[result(node)] = fill_of(node).number
        elif kind(node) != "Concat" and (fill := _evaluate(call, fills, neutral=False)) is not None:
            self._fills[result(node)] = fill
        for source in dict.fromkeys(name for flow in flows for name in flow):
            operands = [flow.get(source, fill) for flow, fill in zip(flows, fills, strict=True)]
            for position in (n for n, flow in enumerate(flows) if source in flow):
                with contextlib.suppress(Unknown, LookupError):
                    self._notice(analysis, call, position, source)
            if np.ndim(trials := _evaluate(call, operands, neutral=True)):
                for tensor in node.outputs:
                    self._flows.setdefault(tensor.name, {})[source] = trials
        self._flows.pop("", None)

    def _pass(self, given: Sequence[str], taken: Sequence[str]) -> None:
        """Into a body or out of it, where both lists end alike."""
        for old, new in zip(given[::-1], taken[::-1], strict=False):
            if new and old in self._flows:
                self._flows[new] = self._flows.get(new, {}) | self._flows[old]

    def _notice(self, analysis: Analysis, call: Call, position: int, source: str) -> None:
        """Records what it means that `source` reaches this input of the node."""
        node, op, entry = call.node, kind(call.node), self._inputs[source]
        trials = self._flows[arg(node, position)][source]
        is_float, rank = entry.dtype.kind in "fV", len(entry.axes or ())
        offset = int(trials[0]) if trials[1] - trials[0] == 1 else None
        claim = functools.partial(self._claim, source)
        role = next((r for r, n in attention.roles(node).items() if n == position), "")
        if position in _TABLES.get(op, ()) and offset is not None and not is_float:
            rows = call.dims(_TABLES[op][position])[node.attrs.get("axis", 0)] - offset
            self._update(source, rows=(*self.uses[source].rows, rows))
        elif op in ("Softmax", "LogSoftmax", "Exp") or role in ("mask", "bias", "key_mask"):
            is_added = role != "key_mask" and call.inputs[position].dtype in FLOATS
            if role == "key_mask" and rank == 1:
                claim("lengths")
                return
            self._claim_mask(source, trials if is_added else (trials != 0) * _HIDING)
            if is_float and op != "Exp" and trials[1] != trials[0]:
                claim("additive", hidden=float(np.sign(trials[0] - trials[1])))
        elif op == "Mul" and not is_float and _is_probability(analysis, arg(node, 1 - position)):
            self._claim_mask(source, (trials != 0) * _HIDING)
        elif role in ("kv_lengths", "last_key", "total") and offset is not None:
            claim("total" if role == "total" else "lengths", offset=offset + (role == "last_key"))
            if role == "kv_lengths":
                self._update(source, extent=attention.extents(call).keys)
        elif role.startswith("past"):
            new = attention.extents(call).queries if source in self._static else None
            claim("cache", extent=call.dims(position)[-2], count=new)
        elif position < 2 and (lengths := attention.appended(call)):
            claim("cache", extent=lengths[0], count=lengths[1])
        elif op == "Concat" and position == 0 and is_float and rank >= 3 and call.axis():
            extents = [info.dims[call.axis()] for info in call.inputs]
            is_kept = rank > 3 or _is_output(analysis, result(node))
            if is_kept and extents[0] not in extents[1:]:
                claim("cache", extent=extents[0])
        elif (
            op in _SCATTERS
            and position == _SCATTERS[op][1]
            and offset is not None
            and _holds_keys(call)
        ):
            room, new = _scattered_axis(call, call.dims(3 - position))
            claim(_SCATTERS[op][0], extent=room, count=new)
        elif op in ORDERINGS and offset is not None and not is_float:
            others = [dim for dim in call.dims(1 - position) if dim != 1]
            if others and source not in self._flows.get(arg(node, 1 - position), ()):
                claim("bound", extent=others[-1], offset=offset)
        elif op in ("ReduceSum", "CumSum") and position == 0 and rank == 2 and not is_float:
            is_inverted = int(trials[1] < trials[0])
            claim("summed", shown=1 - is_inverted, hidden=is_inverted)
            if np.array_equal(trials, self._trials):
                self.summed.add(source)
        elif op == "Conv" and position == 0 and is_float:
            claim("signal" if len(call.dims()) == 3 else "image")
        elif rank >= 3 and position == 0 and _treats_as_plane(analysis, call):
            self._update(source, is_plane=True)

    def _claim_mask(self, source: str, scores: NDArray[Any]) -> None:
        """Does so if a trial value hides keys."""
        scores = np.nan_to_num(scores)
        shown = int(scores[1] >= scores[0])
        hides = scores[shown] - scores >= _HIDING
        if self._inputs[source].dtype.kind not in "iu":
            hides = hides[:2]
        if hides.any():
            self._claim(source, "mask", shown=shown, hidden=float(self._trials[hides.argmax()]))

    def _claim(self, source: str, role: str, **facts: Any) -> None:
        if _RANKING.index(role) > _RANKING.index(self.uses[source].role):
            self._update(source, role=role, **facts)

    def _update(self, source: str, **facts: Any) -> None:
        self.uses[source] = dataclasses.replace(self.uses[source], **facts)


def _evaluate(call: Call, operands: list[Any], *, neutral: bool) -> Any:
    """A node's result for numbers or trial values, or None. An unknown operand is None too."""
    op = kind(call.node)
    is_transpose = op == "Einsum" and len(operands) == 1
    if (op in _MOVES and op != "Where") or is_transpose or _pools_patches(call):
        moved = [x for x in operands[_MOVES.get(op, slice(1))] if x is not None]
        value = max(moved, key=np.ndim, default=None)
        is_test = call.node.attrs.get("to") == TensorProto.BOOL and value is not None
        return (value != 0) * 1.0 if is_test else value
    if op == "MatMul" and (call.inputs[0].shape or ())[-1:] == (ONE,):  # an outer product
        op = "Mul"
    if op not in NUMPY:
        return None
    if neutral and op == "Where":
        condition, yes, no = operands
        if condition is None:
            return max(yes, no, key=np.ndim)
        # Beside a truth value, an unknown one is taken to be the other.
        known = no if yes is None else yes
        is_truth = call.inputs[1].dtype == TensorProto.BOOL and known is not None
        operands = [(1 - known if is_truth else 0) if x is None else x for x in operands]
    elif neutral:
        operands = [(_NEUTRAL | _NEUTRAL_BOUNDS).get(op) if x is None else x for x in operands]
    if any(x is None for x in operands):
        return None
    if op in _NEUTRAL_BOUNDS:
        return functools.reduce(NUMPY[op], operands)
    return np.asarray(np.where(*operands) if op == "Where" else NUMPY[op](*operands), np.float64)


def _is_probability(analysis: Analysis, name: str) -> bool:
    node = analysis.scope.producer(name)
    return node is not None and kind(node) in ("Softmax", "Exp") and len(analysis[name].dims) >= 3


def _holds_keys(call: Call) -> bool:
    """Whether the first input could be a cache."""
    return len(call.dims()) >= 3 and call.inputs[0].dtype in (*FLOATS, *FP8S, TensorProto.INT8)


def _scattered_axis(call: Call, updates: Shape) -> tuple[Poly, Poly]:
    """Its length in the data, and in the updates."""
    pairs = list(zip(call.dims(), updates, strict=False))
    if call.node.op != "ScatterND":
        return pairs[call.axis(-2 if call.node.op == "TensorScatter" else 0)]
    return [pair for pair in pairs[: call.dims(1)[-1].size] if pair[0] != pair[1]][-1]


def _is_output(analysis: Analysis, name: str) -> bool:
    readers = analysis.scope.readers.get(name, ())
    copies = (result(node) for node in readers if node.op in ("Identity", "Cast"))
    return name in analysis.scope.outputs or any(_is_output(analysis, copy) for copy in copies)


def _pools_patches(call: Call) -> bool:
    """Whether the node reduces a tensor whose sides were each split into patches and pixels."""
    return kind(call.node) in _REDUCTIONS and len(call.inputs[0].shape or ()) >= 5


def _treats_as_plane(analysis: Analysis, call: Call) -> bool:
    """Whether the node resamples the last two axes of its input, or makes one axis of them."""
    height, width = call.dims()[-2], call.dims()[-1]
    if ONE in (height, width):
        return False
    if kind(call.node) in RESHAPES:
        return analysis[result(call.node)].dims[-1] == height * width
    return kind(call.node) in _RESAMPLING or _pools_patches(call)
