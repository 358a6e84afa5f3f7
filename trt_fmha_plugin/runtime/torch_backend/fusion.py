"""What an engine builder does around attention: it merges products, and fuses pointwise work."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from trt_fmha_plugin.runtime.torch_backend import plan
from trt_fmha_plugin.runtime.torch_backend.plan import REGION, Plan, Step, Value

_Readers = Mapping[Value, Sequence[Step]]
_VIEWS = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# The tensor cores want the widths of a product, and of its parts, in multiples of this.
_ALIGNMENT = 8
# One row times so few weights takes less time than a launch, so it is fused with its neighbours.
_MOST_FUSED_WEIGHTS = 2**21
_FUSED_TYPES = (torch.float16, torch.bfloat16, torch.float32)
# Inductor's timings are too noisy for these choices. Its second tile takes 1.4 times as long on a
# large GELU, and padding a product's rows costs a copy of them.
_COMPILER_OPTIONS: dict[str, Any] = {"triton.autotune_pointwise": False, "shape_padding": False}
# Equal regions share their code: the layers of a model, and the two sides of a comparison, which
# the compiler might otherwise tune differently.
_compiled: dict[Hashable, Callable[..., Any]] = {}


def fuse(recorded: Plan) -> Plan:
    """The plan with each run of steps between two opaque ones as one compiled region."""
    steps = _merge_products(_add_biases(recorded.steps, recorded), recorded)
    readers = _readers(steps)
    outputs = set(recorded.outputs.values())
    fused: list[Step] = []
    for is_opaque, group in itertools.groupby(steps, lambda step: step.opaque):
        members = list(group)
        if is_opaque:
            fused += members
            continue
        inside, made = set(members), [value for step in members for value in step.outputs]
        read = dict.fromkeys(value for step in members for value in step.inputs)
        outer = read.keys() - made
        inputs = [v for v in read if v in outer and _literal(v) is None]
        results = [v for v in made if v in outputs or not inside.issuperset(readers[v])]
        region = _Region(members, inputs, results)
        fused.append(Step(REGION, region, tuple(inputs), tuple(results)))
    return dataclasses.replace(recorded, steps=fused)


def _readers(steps: Sequence[Step]) -> _Readers:
    readers = defaultdict(list)
    for step in steps:
        for value in step.inputs:
            readers[value].append(step)
    return readers


def _constant(tensor: Tensor) -> Value:
    return Value.like(tensor, is_constant=True)


def _add_biases(steps: Sequence[Step], recorded: Plan) -> list[Step]:
    """Makes one linear layer of each product with a weight matrix and the bias after it."""
    readers, outputs = _readers(steps), set(recorded.outputs.values())
    kept, absorbed = [], set()
    for step in steps:
        weight = step.arguments[1] if step.kind == "MatMul" else None
        if weight is not None and weight.constant is not None and len(weight.shape) == 2:
            [result], bias = step.outputs, None
            after = readers[result][0] if len(readers[result]) == 1 else None
            if after is not None and after.kind == "Add" and result not in outputs:
                [other] = [value for value in after.inputs if value is not result]
                if other.constant is not None and other.shape == weight.shape[1:]:
                    [result], bias = after.outputs, other
                    absorbed.add(after)
            step = _linear_step(step.arguments[0], weight.constant.T, bias, result)
        if step not in absorbed:
            kept.append(step)
    return kept


def _linear_step(source: Value, weight: Tensor, bias: Value | None, result: Value) -> Step:
    """Weights of an odd width, as a vocabulary has, are padded for the tensor cores."""
    spare = -len(weight) % _ALIGNMENT
    if not spare:
        return Step("linear", _linear, (source, _constant(weight.contiguous()), bias), (result,))
    if bias is not None and bias.constant is not None:
        bias = _constant(functional.pad(bias.constant, (0, spare)))
    padded = _constant(functional.pad(weight, (0, 0, 0, spare)).contiguous())
    return Step("linear", _linear_cut, (source, padded, bias), (result,), {"width": len(weight)})


def _merge_products(steps: Sequence[Step], recorded: Plan) -> list[Step]:
    """Joins the linear layers of one input, unless a plugin node needs a result of its own."""
    readers = _readers(steps)

    def stays_dense(value: Value) -> bool:
        return value in recorded.outputs.values() or any(
            step.opaque or (step.kind in _VIEWS and stays_dense(step.outputs[0]))
            for step in readers[value]
        )

    siblings: dict[Value, list[Step]] = defaultdict(list)
    for step in steps:
        is_aligned = step.kind == "linear" and step.outputs[0].shape[-1] % _ALIGNMENT == 0
        if is_aligned and not stays_dense(step.outputs[0]):
            siblings[step.arguments[0]].append(step)
    replaced: dict[Step, list[Step]] = {}
    for source, layers in siblings.items():
        if len(layers) == 1:
            continue
        weights = [layer.arguments[1].constant for layer in layers]
        biases = [
            weight.new_zeros(len(weight)) if bias is None else bias.constant
            for weight, (_, _, bias) in zip(weights, (s.arguments for s in layers), strict=True)
        ]
        has_bias = any(layer.arguments[2] for layer in layers)
        joined = (_constant(torch.cat(weights)), _constant(torch.cat(biases)) if has_bias else None)
        outputs = tuple(layer.outputs[0] for layer in layers)
        widths = {"widths": list(map(len, weights))}
        replaced |= {layer: [] for layer in layers}
        replaced[layers[0]] = [Step("linear", _linear_parts, (source, *joined), outputs, widths)]
    return [new for step in steps for new in replaced.get(step, [step])]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if (
        x.numel() == x.shape[-1]
        and x.dtype in _FUSED_TYPES
        and weight.numel() <= _MOST_FUSED_WEIGHTS
    ):
        sums = (x.float().unsqueeze(-2) * weight.float()).sum(-1)
        return (sums if bias is None else sums + bias).to(x.dtype)
    # Only a contiguous input gets its bias from the product's own kernel.
    return functional.linear(x.contiguous() if x.ndim > 2 else x, weight, bias)


def _linear_cut(x: Tensor, weight: Tensor, bias: Tensor | None, width: int) -> Tensor:
    return _linear(x, weight, bias)[..., :width].contiguous()


def _linear_parts(
    x: Tensor, weight: Tensor, bias: Tensor | None, widths: list[int]
) -> Sequence[Tensor]:
    return tuple(_linear(x, weight, bias).split(widths, -1))


def _literal(value: Value) -> Any:
    """The number in a constant of one element, which the compiler should see."""
    if value.constant is None or value.constant.numel() != 1 or value.dtype == torch.float8_e4m3fn:
        return None
    return value.constant.item()


class _Region:
    """Steps as one function, compiled at its first call."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
    ) -> None:
        self._steps, self._inputs, self._outputs = steps, inputs, outputs
        read = {value for step in steps for value in step.inputs}
        self._literals = {
            value: number for value in read if (number := _literal(value)) is not None
        }
        places = {v: n for n, v in enumerate([*inputs, *(v for s in steps for v in s.outputs)])}

        def described(argument: Any) -> Any:
            if not isinstance(argument, Value):
                return repr(argument)
            if argument in places:
                return places[argument]
            return repr(self._literals[argument]), argument.shape, argument.dtype

        self._structure = (
            tuple((s.function, *map(described, s.arguments), repr(s.keywords)) for s in steps),
            tuple(map(described, outputs)),
        )

    def __call__(self, *tensors: Tensor) -> Any:
        key = (self._structure, *((x.shape, x.stride(), x.dtype, x.device) for x in tensors))
        if key not in _compiled:
            # One tensor for two inputs would be traced as one input.
            traced = make_fx(self._run, tracing_mode="fake")(*(x.detach() for x in tensors))
            # With `fullgraph`, Dynamo would replace any error of a run by one of its own.
            _compiled[key] = torch.compile(traced, dynamic=False, options=_COMPILER_OPTIONS)
        return _compiled[key](*tensors)

    def _run(self, *tensors: Tensor) -> list[Tensor]:
        given = dict(zip(self._inputs, tensors, strict=True))
        for value, number in self._literals.items():
            given[value] = tensors[0].new_full(value.shape, number, dtype=value.dtype)
        return plan.run(self._steps, given, self._outputs)
