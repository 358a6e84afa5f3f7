"""What the export scripts share: one call of PyTorch's ONNX exporters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

OPSET = 18

# An example tensor, and the names of its dynamic axes.
Example = tuple[torch.Tensor, Mapping[int, str]]
Forward = Callable[..., Sequence[torch.Tensor]]


class _Wrapper(torch.nn.Module):
    def __init__(self, model: Any, names: Sequence[str], forward: Forward) -> None:
        super().__init__()
        self.model, self._names, self._forward = model, names, forward

    def forward(self, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        return self._forward(self.model, **dict(zip(self._names, tensors, strict=True)))


def first_output(model: Any, **inputs: torch.Tensor) -> Sequence[torch.Tensor]:
    """The forward function of a model with one output that matters."""
    return [model(**inputs)[0]]


def tokens(length: int = 9, axis: str = "sequence") -> Example:
    """Token ids or a mask, for a batch of two."""
    return torch.ones(2, length, dtype=torch.int64), {0: "batch", 1: axis}


def with_past(
    layers: Sequence[Sequence[Sequence[int]]],
) -> tuple[dict[str, Example], list[str], Forward]:
    """A decoder's inputs, outputs and forward function, given the shapes of each K and V."""
    shapes = {
        f"{n}.{part}": shape
        for n, pair in enumerate(layers)
        for part, shape in zip(("key", "value"), pair, strict=True)
    }
    inputs = {"input_ids": tokens(9), "attention_mask": tokens(layers[0][0][2] + 9, "total")}
    for slot, shape in shapes.items():
        inputs[f"past_key_values.{slot}"] = (torch.zeros(*shape), {0: "batch", 2: "past"})

    def forward(model: Any, **tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        cache = transformers.DynamicCache()
        stored = [tensors.pop(f"past_key_values.{slot}") for slot in shapes]
        for layer in range(len(layers)):
            cache.update(stored[2 * layer], stored[2 * layer + 1], layer)
        first = model(**tensors, past_key_values=cache, use_cache=True)[0]
        return [first, *(t for layer in cache.layers for t in (layer.keys, layer.values))]

    return inputs, ["logits", *(f"present.{slot}" for slot in shapes)], forward


def export(
    model: Any,
    path: Path,
    inputs: Mapping[str, Example],
    outputs: Sequence[str],
    forward: Forward = first_output,
    *,
    opset: int = OPSET,
    dynamo: bool = True,
) -> None:
    """Writes `forward(model, **inputs)` to `path`. Dynamo puts the weights in a file beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    axes = {name: dict(dynamic) for name, (_, dynamic) in inputs.items()}
    program = torch.onnx.export(
        _Wrapper(model, list(inputs), forward).eval(),
        ([tensor for tensor, _ in inputs.values()],),
        None if dynamo else path,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_shapes=(list(axes.values()),) if dynamo else None,
        dynamic_axes=None if dynamo else axes,
        opset_version=opset,
        dynamo=dynamo,
        verbose=False,
    )
    if program is None:
        return
    for node in program.model.graph.all_nodes():
        # Stack traces, which are large and hold the paths of the exporting machine.
        node.metadata_props.clear()
    program.save(path, external_data=True)
