"""An operator is a function, whose signature says what it needs of a node.

Inputs are positional and attributes are keywords, so one function serves the opsets in which
`axes` is an attribute and those in which it is an input. A parameter's annotation decides:

- `Tensor`: the input itself; `Tensor | float`: a number instead, if it is one constant;
- `Form`: only the input's shape and type;
- `Literal[...]`: a node with another value of that attribute is refused before the model runs;
- anything else: the input's values on the host, as a number or a list.

The keywords `opset` and `outputs` receive the model's opset and the node's count of outputs.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from onnx import NodeProto
from torch import Tensor

from trt_fmha_plugin.graph import protos

Ints = list[int]
Indexes = Callable[..., tuple[int, tuple[int, ...]]]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Form(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Operator:
    """From the inputs' shapes and the keywords, `indexes` gives the position of an input that
    holds indices, and the lengths of the axes that it indexes."""

    function: Callable[..., Any]
    indexes: Indexes | None = None

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function, eval_str=True)

    def annotation(self, position: int) -> tuple[Any, ...]:
        """The types that the parameter for an input admits."""
        positional = [p for p in self._signature.parameters.values() if p.kind < p.KEYWORD_ONLY]
        annotation = positional[min(position, len(positional) - 1)].annotation
        if annotation is inspect.Parameter.empty:
            return (Tensor,)
        return typing.get_args(annotation) or (annotation,)

    def keywords(self, node: NodeProto, opset: int) -> dict[str, Any]:
        """The node's attributes, and what else the function asks for."""
        context = {"opset": opset, "outputs": len(node.output)}
        return {
            name: value.decode(errors="replace") if isinstance(value, bytes) else value
            for name, value in protos.attributes(node).items()
        } | {name: value for name, value in context.items() if name in self._signature.parameters}

    def refusal(self, node: NodeProto, keywords: Mapping[str, Any]) -> str | None:
        """The feature of the node that the function lacks, if any."""
        try:
            self._signature.bind(*node.input, **keywords)
        except TypeError as error:
            return f"this form ({error})"
        for name, value in keywords.items():
            annotation = self._signature.parameters[name].annotation
            if typing.get_origin(annotation) is Literal and value not in annotation.__args__:
                return f"{name}={value}"
        return None


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, indexes: Indexes | None = None) -> Callable[[_Function], _Function]:
    """Enters a function into the table."""

    def enter(function: _Function) -> _Function:
        OPERATORS.update(dict.fromkeys(names, Operator(function, indexes)))
        return function

    return enter
