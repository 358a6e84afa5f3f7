"""One node of ONNX Runtime's own, as the rules that spell it see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.scope import Blocked, Node, arg, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import FLOATS, Unknown, sizes
from trt_fmha_plugin.graph.value import Value


class Operator:
    """A method raises Unknown if the graph does not tell the shape or type that it asks for."""

    def __init__(self, build: Builder, analysis: Analysis, node: Node) -> None:
        self.build, self.analysis, self.node = build, analysis, node

    def __getitem__(self, place: int) -> Value:
        """An input that the operator must have."""
        self.refuse(not self.has(place), f"it lacks input {place}")
        return self.build.value(arg(self.node, place))

    def has(self, place: int) -> bool:
        """Whether an optional input is given."""
        return bool(arg(self.node, place))

    def optional(self, place: int) -> Value | None:
        """An input, if it is given."""
        return self[place] if self.has(place) else None

    def plus(self, value: Value, place: int) -> Value:
        """The value with an optional input added."""
        return value + self[place] if self.has(place) else value

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute, which the node must have unless there is a default."""
        value = self.node.attrs.get(name, default)
        self.refuse(value is None, f"it lacks the attribute {name}")
        return value

    def is_used(self, output: int) -> bool:
        """Whether anything reads an output."""
        return self.analysis.scope.is_used(result(self.node, output))

    def dtype(self, *places: int) -> int:
        """The floating-point type that these inputs share."""
        for name in filter(None, (arg(self.node, place) for place in places)):
            dtype = self.analysis[name].dtype or self.analysis.scope.types.get(name)
            if dtype in FLOATS:
                return int(dtype)
        raise Unknown

    def rank(self, place: int) -> int:
        """The rank of an input."""
        return len(self.analysis[self[place].name].dims)

    def size(self, place: int, axis: int) -> int:
        """A constant length of an input."""
        self.refuse(not -self.rank(place) <= axis < self.rank(place), f"input {place} lacks axes")
        return sizes([self.analysis[self[place].name].dims[axis]])[0]

    def number(self, value: float, dtype: int) -> Value:
        """A scalar."""
        return self.build.value(self.build.constant(value, dtype))

    def cast(self, value: Value, present: int, wanted: int) -> Value:
        """The value in the type `wanted`."""
        return value if present == wanted else value.cast(wanted)

    def refuse(self, condition: object, reason: str) -> None:
        """Raises Blocked if the condition holds."""
        if condition:
            raise Blocked(self.node, reason)


@dataclass(frozen=True)
class Spelling:
    """A rule, which gives a value for each output, and all that it knows of its operator."""

    rule: Callable[[Operator], Sequence[Value | None]]
    inputs: int
    attributes: str = ""
