"""Finds the chains of nodes that 16 bits would spoil, from the graph and its constants alone.

A hazard belongs to a value, and passes on to what is computed from it until an operator brings the
result back into range. A variance is thus FP32 from the square to the division by its root.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Set
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.dataflow import (
    MOVES,
    PRODUCTS,
    Dataflow,
    body_results,
    data_inputs,
    reach,
)
from trt_fmha_plugin.graph.onnx_io import read_tensor


class Hazard(enum.IntEnum):
    """Why a value must not be rounded. A value with several sources has the highest of theirs."""

    NONE = 0
    # Squares, sums, scores, positions and what holds an epsilon. A weight product may round it.
    WIDE = 1
    # Exponentials and the fill values of masks.
    HUGE = 2
    # A reciprocal. Its product with an activation is a quotient.
    INVERSE = 3


_SUMS = {"CumSum", "Range", "ReduceL1", "ReduceL2", "ReduceProd", "ReduceSum", "ReduceSumSquare"}
# These sum or exponentiate inside, in their input's type, or are steep where they are used.
_EXACT = {
    *("Log", "LogSoftmax", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "Softmax", "TopK"),
    *("GlobalLpPool", "LRN", "LpNormalization", "LpPool", "MeanVarianceNormalization", "Pow"),
}
# Their results are in range whatever they read, and so are those of normalisations and attention.
_BOUNDED = {
    *("Cos", "Erf", "HardSigmoid", "Log", "LogSoftmax", "Sigmoid"),
    *("Sign", "Sin", "Softmax", "Softsign", "Tanh"),
}
_SCALE_STEPS = {"Add", "Cast", "Clip", "Div", "Max", "Mul", "Reshape", "Squeeze", "Unsqueeze"}


def _is_bounded(node: NodeProto) -> bool:
    return node.op_type in _BOUNDED or node.op_type.endswith(("Normalization", "Attention"))


class Sensitivity:
    """The hazard of each value of a model, and whether each node may compute in the type `half`."""

    def __init__(self, flow: Dataflow, folder: Path | None, half: int) -> None:
        self._flow, self._folder = flow, folder
        limits = ml_dtypes.finfo(helper.tensor_dtype_to_np_dtype(half))
        self.smallest, self.largest = float(limits.smallest_normal), float(limits.max)
        self.hazards: dict[str, Hazard] = defaultdict(lambda: Hazard.NONE)
        self._tiny: set[str] = set()  # stored values that lie wholly under the normal range
        self._single: set[str] = set()  # stored values of one element
        self._peaks: dict[str, float] = {}  # the largest magnitudes of stored values, where known
        self._probabilities: set[str] = set()
        self._spoilt: set[str] = set()  # the results of the nodes that must be FP32
        self._steep = self._steep_inputs()
        self._scales = self._plugin_scales()
        for name in flow.floats([*flow.initializers, *flow.producers]):
            if (values := self._values(name)) is not None:
                self._note_stored(name, values)
        for node in flow.nodes:
            for body in protos.subgraphs(node):
                # What a loop carries may be a running sum.
                for name in flow.floats(value.name for value in body.input):
                    self.hazards[name] = Hazard.WIDE
        for node in flow.nodes:
            self._visit(node)

    def spoils(self, node: NodeProto) -> bool:
        """Whether the node must be FP32."""
        return not self._spoilt.isdisjoint(node.output)

    def _values(self, name: str) -> NDArray[Any] | None:
        """Those of an initializer or a constant."""
        if name in self._flow.initializers:
            return read_tensor(self._flow.initializers[name], self._folder)
        if self._flow.op_type(name) in ("Constant", "ConstantOfShape"):
            for value in protos.attributes(self._flow.producers[name]).values():
                if isinstance(value, TensorProto):
                    return read_tensor(value, self._folder)
                if isinstance(value, int | float | list):
                    return np.asarray(value)
        return None

    def _note_stored(self, name: str, values: NDArray[Any]) -> None:
        peak = max(float(values.max(initial=0)), -float(values.min(initial=0)))
        if not np.isfinite(peak):
            peak = float(np.abs(values[np.isfinite(values)]).max(initial=0))
        self._note_peak(name, peak)
        if values.size == 1:
            self._single.add(name)

    def _note_peak(self, name: str, peak: float) -> None:
        self._peaks[name] = peak
        if peak > self.largest:
            self.hazards[name] = Hazard.HUGE
        elif 0 < peak < self.smallest:
            self._tiny.add(name)

    def _computed_peak(self, node: NodeProto, inputs: list[str]) -> float | None:
        """That of a constant which is cast from an integer, copied, or scaled by a number."""
        if node.op_type == "Cast" and not self._flow.floats(inputs):
            values = self._values(inputs[0])
            is_number = values is not None and values.size == 1 and values.dtype.kind in "iu"
            return abs(float(np.asarray(values).item())) if is_number else None
        if not inputs or not self._peaks.keys() >= set(inputs):
            return None
        peaks = [self._peaks[name] for name in inputs]
        if node.op_type in (*MOVES, "Neg"):
            return max(peaks)
        if node.op_type == "Mul" and self._single.intersection(inputs):
            return peaks[0] * peaks[1]
        if node.op_type == "Div" and inputs[1] in self._single and peaks[1]:
            return peaks[0] / peaks[1]
        return None

    def _exponents(self, node: NodeProto) -> NDArray[Any]:
        """Those of a Pow, or NaN if they are not constant."""
        name = node.input[1]
        while self._flow.op_type(name) in ("Cast", "Identity"):
            name = self._flow.producers[name].input[0]
        values = self._values(name)
        return np.array(np.nan) if values is None else values

    def _is_square(self, node: NodeProto) -> bool:
        if node.op_type == "Pow":
            return bool((self._exponents(node) > 1).all())
        return node.op_type == "Mul" and len(set(node.input)) == 1

    def _steep_inputs(self) -> Set[str]:
        """Divisors and arguments of logarithms, back to where their chains begin."""
        flow, starts = self._flow, list[str]()
        for node in flow.nodes:
            if node.op_type in ("Div", "Log", "Reciprocal"):
                starts += node.input[-1:]
            elif node.op_type == "Pow" and (self._exponents(node) < 0).any():
                starts += node.input[:1]

        def earlier(name: str) -> list[str]:
            node = flow.producers.get(name)
            if node is None or node.op_type in (*PRODUCTS, "ReduceL2", "ReduceSumSquare"):
                return []
            inputs = flow.varying(data_inputs(node))
            # Past a sum of activations, the chain would take in the whole residual stream.
            is_join = node.op_type in ("Add", "Sub", "Sum") and len(inputs) > 1
            return [] if is_join or _is_bounded(node) or self._is_square(node) else inputs

        return reach(flow.varying(starts), earlier)

    def _plugin_scales(self) -> Set[str]:
        """The results of the arithmetic that gives plugin nodes their scales."""
        flow, starts = self._flow, list[str]()
        for node in filter(protos.is_plugin, flow.nodes):
            roles = protos.attributes(node).get("inputs", b"").split(b",")
            starts += [x for role, x in zip(roles, node.input, strict=False) if b"scale" in role]

        def steps(names: list[str]) -> list[str]:
            return [name for name in names if flow.op_type(name) in _SCALE_STEPS]

        return reach(steps(starts), lambda name: steps(list(flow.producers[name].input)))

    def _visit(self, node: NodeProto) -> None:
        flow, outputs = self._flow, list(filter(None, node.output))
        if any(protos.subgraphs(node)):
            for index, name in enumerate(node.output):
                self.hazards[name] = max(self.hazards[x] for x in body_results(node, index))
            return
        if not outputs or node.op_type in ("Constant", "ConstantOfShape"):
            return
        # Positions are integers at first. They pass their hazard to floats only through a Cast.
        is_float = bool(flow.floats(outputs))
        inputs = [x for x in data_inputs(node) if bool(flow.floats([x])) == is_float]
        inputs = list(node.input) if node.op_type == "Cast" else inputs
        if outputs[0] in flow.stored:
            hazard, spoilt = self._of_stored(node, inputs)
        else:
            hazard, spoilt = self._of_activation(node, inputs)
        if flow.types[outputs[0]] != TensorProto.BOOL:
            self.hazards.update(dict.fromkeys(outputs, hazard))
        if not is_float:
            spoilt = any(self.hazards[x] or x in self._tiny for x in flow.floats(node.input))
        if spoilt or not self._scales.isdisjoint(outputs):
            self._spoilt.update(outputs)

    def _of_stored(self, node: NodeProto, inputs: list[str]) -> tuple[Hazard, bool]:
        """The hazard of a computed constant, and whether its node must be FP32."""
        if (peak := self._computed_peak(node, inputs)) is not None:
            self._note_peak(node.output[0], peak)
        for known in (self._tiny, self._single):
            if node.op_type in MOVES and inputs and known.issuperset(inputs):
                known.update(node.output)
        grows = node.op_type in (*_SUMS, "Exp", "Pow", "Reciprocal")
        hazard = max([Hazard(grows), *(self.hazards[x] for x in (*inputs, *node.output))])
        hazard = Hazard.NONE if _is_bounded(node) else hazard
        return hazard, bool(hazard)

    def _of_activation(self, node: NodeProto, inputs: list[str]) -> tuple[Hazard, bool]:
        """The same for any other value."""
        flow, op_type = self._flow, node.op_type
        stored = [name for name in inputs if name in flow.stored]
        varying = [name for name in inputs if name not in flow.stored]
        # A tiny bias can be lost, but not a tiny factor or an epsilon.
        is_factor = op_type in ("BatchNormalization", "Div", "Mul", *PRODUCTS)
        factors = node.input[:2] if op_type in PRODUCTS else inputs
        is_tiny = any(x in self._tiny and (is_factor or x in self._single) for x in factors)
        is_huge = any(self.hazards[name] == Hazard.HUGE for name in stored)
        read = max([Hazard(is_tiny), *(self.hazards[name] for name in varying)])
        if is_huge and op_type != "Clip":
            read = max(read, Hazard.HUGE)
        is_steep = not self._steep.isdisjoint(node.output)
        if op_type in PRODUCTS:
            is_scores = len(varying) == len(inputs) and self._probabilities.isdisjoint(inputs)
            spoilt = is_scores or is_tiny or read > Hazard.WIDE or bool(read and is_steep)
            return Hazard(spoilt), spoilt

        hazard = self._passed_on(node, varying, read)
        is_quotient = op_type in ("Div", "Mul") and read >= Hazard.HUGE and not hazard
        if op_type == "Softmax" or is_quotient or not self._probabilities.isdisjoint(inputs):
            self._probabilities.update(node.output)
        spoilt = any((read, hazard, is_steep, *(self.hazards[name] for name in stored)))
        return hazard, spoilt or self._is_exact(node, varying)

    def _passed_on(self, node: NodeProto, varying: list[str], read: Hazard) -> Hazard:
        """The hazard of a node's result, given the highest of its inputs'."""
        op_type = node.op_type
        if _is_bounded(node) or protos.is_plugin(node):
            return Hazard.NONE
        if op_type == "Reciprocal" or (op_type == "Div" and node.input[0] not in varying):
            return Hazard.INVERSE
        if op_type == "Pow" and (self._exponents(node) < 0).any():
            return Hazard.INVERSE
        if op_type == "Div" and node.input[1] in varying:
            # A normalisation, unless it only scales what is huge, such as masked scores.
            above, below = (self.hazards[name] for name in node.input)
            return above if above > Hazard.WIDE and not below else self._of_quotient(node, 1)
        inverse = [self.hazards[name] == Hazard.INVERSE for name in varying]
        if op_type == "Mul" and sorted(inverse) == [False, True]:
            return self._of_quotient(node, inverse.index(True))
        if op_type in ("Cosh", "Exp", "Sinh"):
            return Hazard.HUGE
        grows = op_type == "Pow" and not (self._exponents(node) <= 1).all()
        grows |= op_type == "Mul" and len(varying) > 1 and self._is_summed(node.output[0])
        return max(read, Hazard(grows or op_type in _SUMS or self._is_square(node)))

    def _of_quotient(self, node: NodeProto, below: int) -> Hazard:
        """In `gain / norm(x) * x`, only the second product is back in range."""
        flow = self._flow
        products = [x for x in flow.readers[node.output[0]] if x.op_type == "Mul"]
        factors = flow.varying(name for product in products for name in product.input)

        def earlier(name: str) -> list[str]:
            inputs = flow.varying(data_inputs(flow.producers[name])) if flow.op_type(name) else []
            return inputs if len(set(inputs)) == 1 or name in self._steep else []

        sources = reach([node.input[below]], earlier)
        is_gain = node.input[1 - below] not in sources and not sources.isdisjoint(factors)
        return Hazard.INVERSE if is_gain else Hazard.NONE

    def _is_summed(self, name: str) -> bool:
        """Whether a value holds the terms of a dot product, which may be moved and scaled first."""
        flow = self._flow

        def later(name: str) -> list[str]:
            steps = [x for x in flow.readers[name] if x.op_type in (*MOVES, "Div", "Mul")]
            return [x.output[0] for x in steps if flow.varying(data_inputs(x)) == [name]]

        readers = (reader for x in reach([name], later) for reader in flow.readers[x])
        return any(reader.op_type in ("ReduceMean", "ReduceSum") for reader in readers)

    def _is_exact(self, node: NodeProto, varying: list[str]) -> bool:
        """Whether the node needs FP32 though its inputs and its result fit in 16 bits."""
        flow = self._flow
        if node.op_type == "Div":
            return node.input[1] not in self._single
        if node.op_type == "Sub":
            return flow.op_type(node.input[1]) == "ReduceMean"
        # A mask that is an input may hold any fill value.
        if node.op_type == "Add" and len(varying) > 1:
            readers = flow.readers[node.output[0]]
            return any(reader.op_type in ("LogSoftmax", "Softmax") for reader in readers)
        return node.op_type in _EXACT
