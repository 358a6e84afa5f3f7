"""What the export scripts share: one call of PyTorch's ONNX exporter."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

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


def export(
    model: Any,
    path: Path,
    inputs: Mapping[str, Example],
    outputs: Sequence[str],
    forward: Forward = first_output,
) -> None:
    """Writes `forward(model, **inputs)` to `path`, with the weights in a file beside it."""
    program = torch.onnx.export(
        _Wrapper(model, list(inputs), forward).eval(),
        ([tensor for tensor, _ in inputs.values()],),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_shapes=([dict(axes) for _, axes in inputs.values()],),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        # Stack traces, which are large and hold the paths of the exporting machine.
        node.metadata_props.clear()
    path.parent.mkdir(parents=True, exist_ok=True)
    program.save(path, external_data=True)
