"""Runs a graph once, node by node, and keeps the steps that depend on the inputs' values."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from torch import Tensor

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.onnx_io import read_tensor
from trt_fmha_plugin.runtime.torch_backend import plan
from trt_fmha_plugin.runtime.torch_backend.lowering import lacks, opset_of
from trt_fmha_plugin.runtime.torch_backend.operators import OPERATORS
from trt_fmha_plugin.runtime.torch_backend.operators.table import Form
from trt_fmha_plugin.runtime.torch_backend.plan import CHECK, READ_BACK, Plan, Step, Value
from trt_fmha_plugin.runtime.torch_backend.tensors import DTYPES, from_numpy, memory_errors

Launch = Callable[..., Sequence[Tensor]]
# Makes the function that runs a plugin node on inputs like these. The flags say which inputs it
# may overwrite.
Binder = Callable[[NodeProto, Sequence[Tensor], Sequence[bool]], Launch]


class _Known(NamedTuple):
    value: Value
    tensor: Tensor


_Names = MutableMapping[str, _Known]


class Weights:
    """The stored tensors of one model, each copied to the device when it is first read."""

    def __init__(self, folder: Path | None, device: torch.device) -> None:
        self.device, self._folder = device, folder
        self._loaded: dict[int, tuple[TensorProto, Tensor]] = {}

    def __getitem__(self, stored: TensorProto) -> Tensor:
        if id(stored) not in self._loaded:
            # The entry holds on to the protobuf, whose id another could otherwise take.
            tensor = from_numpy(read_tensor(stored, self._folder), self.device)
            self._loaded[id(stored)] = stored, tensor
        return self._loaded[id(stored)][1]


def record(
    model: ModelProto, weights: Weights, bind: Binder, feed: Mapping[str, Tensor]
) -> tuple[Plan, dict[str, Tensor]]:
    """The plan of a lowered model for inputs of these shapes, and its outputs for these inputs."""
    inputs = {name: _Known(Value.like(tensor), tensor) for name, tensor in feed.items()}
    uses = Counter(name for node in protos.all_nodes(model) for name in node.input)
    uses.update(value.name for value in model.graph.output)
    spare = {known.value for name, known in inputs.items() if uses[name] == 1}
    recorder = _Recorder(opset_of(model), weights, bind, spare)
    results = recorder.graph(model.graph, inputs, {})
    outputs = dict(zip((value.name for value in model.graph.output), results, strict=True))
    recorded = Plan(
        inputs={name: known.value for name, known in inputs.items()},
        outputs={name: known.value for name, known in outputs.items()},
        steps=plan.needed(recorder.steps, (known.value for known in results), READ_BACK),
        checks=plan.needed(recorder.steps, (), CHECK),
        reads_back=recorder.reads_back,
    )
    return recorded, {name: known.tensor for name, known in outputs.items()}


class _Recorder:
    def __init__(self, opset: int, weights: Weights, bind: Binder, spare: set[Value]) -> None:
        self._opset, self._weights, self._bind, self._spare = opset, weights, bind, spare
        self.steps: list[Step] = []
        self.reads_back: str | None = None

    def graph(self, graph: GraphProto, given: Mapping[str, _Known], outer: _Names) -> list[_Known]:
        own = {t.name: self._constant(self._weights[t]) for t in graph.initializer} | dict(given)
        names = ChainMap(own, outer)
        last_use = {
            name: index for index, node in enumerate(graph.node) for name in protos.reads(node)
        } | {value.name: -1 for value in graph.output}
        for index, node in enumerate(graph.node):
            own.update(zip(node.output, self._node(node, names), strict=False))
            for name in (*protos.reads(node), *node.output):
                if last_use.get(name, index) == index:
                    own.pop(name, None)
        return [names[value.name] for value in graph.output]

    def _node(self, node: NodeProto, names: _Names) -> Sequence[_Known]:
        inputs: list[Any] = [names[name] if name else None for name in node.input]
        if node.op_type == "If":
            branch = "then_branch" if self._holds(node, inputs[0]) else "else_branch"
            return self.graph(protos.attributes(node)[branch], {}, names)
        if node.op_type == "Loop":
            return self._loop(node, names, *inputs)
        try:
            with memory_errors():
                if protos.is_plugin(node):
                    return self._plugin(node, inputs)
                return self._standard(node, inputs)
        except NotImplementedError as error:
            raise lacks(node, _first_line(error)) from error
        except (ArithmeticError, IndexError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{protos.label(node)} cannot run these inputs: {_first_line(error)}"
            ) from error

    def _standard(self, node: NodeProto, inputs: Sequence[_Known | None]) -> list[_Known]:
        operator = OPERATORS[node.op_type]
        keywords = {
            name: self._weights[value] if isinstance(value, TensorProto) else value
            for name, value in operator.keywords(node, self._opset).items()
        }
        if operator.indexes:
            place, sizes = operator.indexes([x and x.value.shape for x in inputs], **keywords)
            for indices in filter(None, inputs[place : place + 1]):
                self._call(CHECK, functools.partial(_check_indices, node, sizes), [indices], {})
        arguments: list[Any] = [
            known and self._argument(node, known, operator.annotation(position))
            for position, known in enumerate(inputs)
        ]
        if node.op_type == "Range" and inputs[0]:
            keywords["dtype"] = inputs[0].value.dtype
        is_shaped = node.op_type == "NonZero"
        if is_shaped and arguments[0].value.constant is None:
            self.reads_back = self.reads_back or protos.label(node)
        return self._call(node.op_type, operator.function, arguments, keywords, opaque=is_shaped)

    def _argument(self, node: NodeProto, known: _Known, admitted: tuple[Any, ...]) -> Any:
        if Form in admitted:
            return Form(known.value.shape, known.value.dtype)
        is_number = float in admitted and known.value.constant is not None and not known.value.shape
        return known if Tensor in admitted and not is_number else self._read(node, known)

    def _plugin(self, node: NodeProto, inputs: Sequence[_Known]) -> list[_Known]:
        dense = [self._call("Identity", Tensor.contiguous, [known], {})[0] for known in inputs]
        spare = [known.value in self._spare for known in inputs]
        try:
            launch = self._bind(node, [known.tensor for known in dense], spare)
            return self._call(node.op_type, launch, dense, {}, opaque=True)
        except InputError as error:
            raise InputError(f"{protos.label(node)}: {error}") from error

    def _loop(
        self,
        node: NodeProto,
        names: _Names,
        limit: _Known | None,
        going: _Known | None = None,
        *carried: _Known,
    ) -> list[_Known]:
        body, count = protos.attributes(node)["body"], len(carried)
        most = limit and torch.tensor(self._read(node, limit)).item()
        going = going or self._constant(torch.tensor(True))
        turns: list[list[_Known]] = []
        for turn in itertools.count() if most is None else range(most):
            if not self._holds(node, going):
                break
            counter = torch.full([1] * len(body.input[0].type.tensor_type.shape.dim), turn)
            arguments = (self._constant(counter), going, *carried)
            given = dict(zip((value.name for value in body.input), arguments, strict=True))
            going, *results = self.graph(body, given, names)
            carried = tuple(results[:count])
            turns.append(results[count:])
        stacked = [self._call("Loop", _stack, column, {})[0] for column in zip(*turns, strict=True)]
        for value in () if turns else body.output[1 + count :]:
            declared = value.type.tensor_type
            shape = [0, *(axis.dim_value for axis in declared.shape.dim)]
            stacked.append(self._constant(torch.empty(shape, dtype=DTYPES.get(declared.elem_type))))
        return [*carried, *stacked]

    def _call(
        self,
        kind: str,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        *,
        opaque: bool = False,
    ) -> list[_Known]:
        """Runs a function, and records it unless all its tensors are constant."""
        tensors = (a.tensor if isinstance(a, _Known) else a for a in arguments)
        results = plan.as_tuple(function(*tensors, **keywords))
        if all(a.value.constant is not None for a in arguments if isinstance(a, _Known)):
            return list(map(self._constant, results))
        outputs = [_Known(Value.like(tensor), tensor) for tensor in results]
        values = tuple(a.value if isinstance(a, _Known) else a for a in arguments)
        made = tuple(known.value for known in outputs)
        self.steps.append(Step(kind, function, values, made, keywords, opaque))
        return outputs

    def _constant(self, tensor: Tensor) -> _Known:
        tensor = tensor.to(self._weights.device)
        return _Known(Value.like(tensor, is_constant=True), tensor)

    def _read(self, node: NodeProto, known: _Known) -> Any:
        """A tensor's values on the host. A plan that waits for them cannot be captured."""
        if known.value.constant is None:
            self.reads_back = self.reads_back or protos.label(node)
            self.steps.append(Step(READ_BACK, Tensor.cpu, (known.value,), (), opaque=True))
        return known.tensor.tolist()

    def _holds(self, node: NodeProto, condition: _Known) -> bool:
        return bool(torch.tensor(self._read(node, condition)))


def _stack(*tensors: Tensor) -> Tensor:
    return torch.stack(tensors)


def _check_indices(node: NodeProto, sizes: tuple[int, ...], indices: Tensor) -> None:
    """On a GPU an index out of range would end the process's use of CUDA."""
    limits = indices.new_tensor(sizes if len(sizes) != 1 else sizes[0], dtype=torch.int64)
    outside = (indices < -limits) | (indices >= limits)
    if outside.any():
        raise InputError(
            f"{protos.label(node)} gets the index {indices[outside][0].item()} for axes of "
            f"{list(sizes)}: give inputs in the model's range"
        )


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
