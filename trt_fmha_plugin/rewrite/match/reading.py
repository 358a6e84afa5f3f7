"""Small questions about nodes that the matcher, the masks and the layouts all ask."""

from __future__ import annotations

import math
from dataclasses import dataclass

import ml_dtypes
import onnx

from trt_fmha_plugin.graph.scope import Node, Scope, arg, kind, result
from trt_fmha_plugin.graph.small_floats import FP8
from trt_fmha_plugin.graph.small_floats import held as held
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.cases import only
from trt_fmha_plugin.graph.symbolic.elements import Evaluator
from trt_fmha_plugin.graph.symbolic.facts import FLOATS, FP8S, Unknown
from trt_fmha_plugin.graph.symbolic.indexing import PERMUTATIONS
from trt_fmha_plugin.graph.symbolic.poly import Index

# A fill at or below this, which is -10,000 in BF16, hides a key. exp() of -104 is 0 in FP32, so the
# key has no weight unless its score passes every visible one by 9,880.
HIDING = -9984.0
# A score that is replaced is gone whatever its size, so such a fill may still be scaled to this.
_HIDING_AFTER_SCALE = -1000.0
QUANTISERS = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class Term:
    """An input of a node, where it meets `index` of the node's output, times `factor`."""

    node: Node
    place: int
    index: Index
    factor: float

    @property
    def tensor(self) -> str:
        """The input's name."""
        return arg(self.node, self.place)


@dataclass(frozen=True)
class Gate:
    """A node that keeps its data where the input at `place` equals `keeps`, else gives `fill`."""

    node: Node
    index: Index
    keeps: bool
    fill: float
    place: int = 0


def readers(scope: Scope, name: str) -> list[Node]:
    """The nodes that need a tensor's values, not just its shape or type."""
    return [node for node in scope.readers.get(name, ()) if _reads_values(scope, node, name)]


def form_readers(scope: Scope, name: str) -> list[Node]:
    """The Shape and CastLike nodes that read a tensor, or a view of it that serves only them."""
    found = []
    for node in scope.readers.get(name, ()):
        if not _reads_values(scope, node, name):
            found += form_readers(scope, result(node)) if kind(node) in PERMUTATIONS else [node]
    return found


def _reads_values(scope: Scope, node: Node, name: str, views: int = 2) -> bool:
    if kind(node) in PERMUTATIONS and views and arg(node) == name:
        view = result(node)
        later = scope.readers.get(view, ())
        return view in scope.outputs or any(_reads_values(scope, n, view, views - 1) for n in later)
    return kind(node) != "Shape" and (kind(node) != "CastLike" or arg(node) == name)


def is_float_cast(analysis: Analysis, node: Node) -> bool:
    """Whether the node converts between floating-point types."""
    is_cast = kind(node) in ("Cast", "CastLike")
    return is_cast and all(analysis[name].dtype in FLOATS for name in (arg(node), result(node)))


def factor(analysis: Analysis, node: Node, place: int, *, signed: bool = False) -> float | None:
    """The constant at `place` by which a Mul or Div scales; positive, unless `signed`."""
    if kind(node) != "Mul" and (kind(node), place) != ("Div", 1):
        return None
    number = analysis[arg(node, place)].number
    if number is None or not 0 < (abs(number) if signed else number) < math.inf:
        return None
    return number if node.op == "Mul" else 1 / number


def quantisation(analysis: Analysis, node: Node) -> tuple[int, float, float] | None:
    """The narrow type, step and zero point of a Q or DQ node that has one of each."""
    if kind(node) not in QUANTISERS:
        return None
    dtype, step = quantised_type(analysis, node), analysis[arg(node, 1)].number
    zero = analysis[arg(node, 2)].number if arg(node, 2) and dtype not in FP8S else 0
    if step is None or zero is None or not 0 < step < math.inf:
        return None
    return dtype, step, zero


def quantised_type(analysis: Analysis, node: Node) -> int:
    """The narrow type of a Q or DQ node."""
    return analysis[result(node) if kind(node) == "QuantizeLinear" else arg(node)].dtype


def only_rounds(analysis: Analysis, node: Node) -> bool:
    """False for a DQ node that does not undo the Q node before it."""
    if kind(node) == "QuantizeLinear":
        return True
    source = analysis.scope.producer(arg(node))
    while source is not None and kind(source) in PERMUTATIONS:
        source = analysis.scope.producer(arg(source))
    if source is None or kind(source) != "QuantizeLinear":
        return False
    first, second = quantisation(analysis, source), quantisation(analysis, node)
    if first is None or second is None:
        alike = all(arg(source, place) == arg(node, place) for place in (1, 2))
        axes = {x.attrs.get("axis", 1) for x in (source, node)}
        return alike and len(axes) == 1 and arg(node) == result(source)
    # One of the two may hold the step in 16 bits.
    return first[::2] == second[::2] and math.isclose(first[1], second[1], rel_tol=2**-8)


def step(analysis: Analysis, node: Node, narrow: int) -> float | None:
    """The step of a node that converts to or from INT8 or FP8, with one scale and no zero point."""
    if kind(node) == "Cast" and narrow == FP8:
        types = {analysis[name].dtype for name in (arg(node), result(node))}
        return 1.0 if types.difference(FLOATS) == {FP8} != types else None
    found = quantisation(analysis, node)
    return found[1] if found and found[::2] == (narrow, 0) else None


def constant(evaluator: Evaluator, node: Node, place: int, index: Index) -> float | None:
    """The one number that an input holds everywhere."""
    try:
        return only(evaluator.operand(node, place, index)).number
    except Unknown:
        return None


def gate(evaluator: Evaluator, node: Node, place: int, index: Index, scale: float) -> Gate | None:
    """A Where whose input at `place`, times `scale`, hides keys."""
    fill = constant(evaluator, node, place, index)
    if fill is None or not (
        fill * scale <= HIDING or (fill <= HIDING and fill * scale <= _HIDING_AFTER_SCALE)
    ):
        return None
    return Gate(node, index, place == 2, fill * scale)


def lowest(dtype: int) -> float:
    """The lowest finite number of a floating-point type."""
    return float(ml_dtypes.finfo(onnx.helper.tensor_dtype_to_np_dtype(dtype)).min)
