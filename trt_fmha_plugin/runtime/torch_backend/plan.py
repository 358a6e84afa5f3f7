"""What is left of a model for fixed input shapes: a list of calls on tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# The kinds of step that are no ONNX operator.
CHECK, READ_BACK, REGION = "check", "read back", "region"


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a plan. `constant` is set if the inputs' values do not change it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    constant: Tensor | None = None

    @classmethod
    def like(cls, tensor: Tensor, *, is_constant: bool = False) -> Value:
        return cls(tuple(tensor.shape), tensor.dtype, tensor if is_constant else None)


@dataclass(frozen=True, eq=False)
class Step:
    """`function(*arguments, **keywords)`, with a tensor in the place of each Value.

    `kind` is an operator's name, or one of the kinds above. No compiler can see into an `opaque`
    step: it launches a plugin, or waits for the GPU.
    """

    kind: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    outputs: tuple[Value, ...]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    opaque: bool = False

    @property
    def inputs(self) -> list[Value]:
        return [argument for argument in self.arguments if isinstance(argument, Value)]

    def run(self, tensors: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
        arguments = (tensor_of(a, tensors) if isinstance(a, Value) else a for a in self.arguments)
        results = as_tuple(self.function(*arguments, **self.keywords))
        return dict(zip(self.outputs, results, strict=False))


@dataclass(frozen=True)
class Plan:
    """With `reads_back`, which names a node, the plan holds only for the recorded inputs."""

    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    steps: Sequence[Step]
    # What must run to see that the indices among new inputs are in range.
    checks: Sequence[Step]
    reads_back: str | None


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    """What a step's function returned: one tensor, several, or None."""
    return (results,) if isinstance(results, Tensor) else tuple(results or ())


def tensor_of(value: Value, tensors: Mapping[Value, Tensor]) -> Tensor:
    return tensors.get(value, value.constant)


def needed(steps: Sequence[Step], values: Iterable[Value], kind: str) -> list[Step]:
    """The steps of one kind, those that give `values`, and all that they depend on."""
    wanted, kept = set(values), []
    for step in reversed(steps):
        if step.kind == kind or wanted.intersection(step.outputs):
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def run(
    steps: Sequence[Step], given: Mapping[Value, Tensor], wanted: Iterable[Value]
) -> list[Tensor]:
    """Runs the steps, and frees each tensor after its last use."""
    tensors, wanted = dict(given), list(wanted)
    last_use = {value: step for step in steps for value in (*step.inputs, *step.outputs)}
    for value in wanted:
        last_use.pop(value, None)
    for step in steps:
        tensors.update(step.run(tensors))
        for value in (*step.inputs, *step.outputs):
            if last_use.get(value) is step:
                tensors.pop(value, None)
    return [tensor_of(value, tensors) for value in wanted]
