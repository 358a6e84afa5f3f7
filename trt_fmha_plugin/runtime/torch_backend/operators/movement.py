"""Operators that make, reshape, cut, join and index tensors."""

from __future__ import annotations

import math
from typing import Any, Literal

import torch
from torch import Tensor

from trt_fmha_plugin.graph.symbolic.shapes import python_slice
from trt_fmha_plugin.runtime.torch_backend.operators.table import Form, Ints, operator
from trt_fmha_plugin.runtime.torch_backend.tensors import DTYPES


@operator("Shape")
def shape_of(x: Form, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@operator("Size")
def size_of(x: Form) -> Tensor:
    return torch.tensor(math.prod(x.shape))


@operator("Constant")
def constant(
    *,
    value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Tensor:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64)
    return torch.tensor(value_floats if value_float is None else value_float, dtype=torch.float32)


@operator("ConstantOfShape")
def filled(shape: Ints, *, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(shape)


@operator("Range")
def sequence(
    start: Any, limit: Any, delta: Any, *, stash_type: int = 1, dtype: torch.dtype = torch.int64
) -> Tensor:
    """`dtype` is that of the inputs, which the recording adds."""
    start, limit, delta = (x[0] if isinstance(x, list) else x for x in (start, limit, delta))
    count = max(math.ceil((limit - start) / delta), 0)
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    return (start + delta * torch.arange(count, dtype=wide)).to(dtype)


@operator("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return x.nonzero().T


@operator("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@operator("Dropout")
def dropout(
    x: Tensor, ratio: float = 0.5, training: bool | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training and ratio != 0:
        raise NotImplementedError("training mode")
    return x, torch.ones_like(x, dtype=torch.bool)


@operator("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[n] if not (s or allowzero) else s for n, s in enumerate(shape)])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if any(x.shape[axis] != 1 for axis in axes or ()):
        raise ValueError(f"the axes {axes} of the shape {list(x.shape)} are not all of length 1")
    return x.squeeze(axes) if axes else x.squeeze()


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints | int) -> Tensor:
    axes = axes if isinstance(axes, list) else [axes]
    for axis in sorted([axis % (x.ndim + len(axes)) for axis in axes]):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@operator("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


@operator("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


@operator("Concat")
def concatenate(*inputs: Tensor, axis: int) -> Tensor:
    return torch.cat(inputs, axis)


@operator("Split")
def split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Tensor, ...]:
    if not split:
        most = -(-x.shape[axis] // outputs)
        split = [max(min(most, x.shape[axis] - n * most), 0) for n in range(outputs)]
    return tuple(x.split(split, axis))


@operator("Slice")
def cut(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    entries = zip(starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True)
    for start, end, axis, step in entries:
        size = x.shape[axis]
        start, end, step = python_slice(size, start, end, step).indices(size)
        if step < 0:
            x, start, end, step = x.flip(axis), size - 1 - start, size - 1 - end, -step
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, min(step, size + 1)),)]
    return x


@operator("OneHot")
def one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Tensor:
    [count] = map(int, depth if isinstance(depth, list) else [depth])
    places = indices.long().unsqueeze(-1)
    is_hot = places + count * (places < 0) == torch.arange(count, device=indices.device)
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return (columns - rows[:, None] == k).to(DTYPES[dtype] if dtype else x.dtype)


@operator("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    value: Any = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Tensor:
    sides = zip(pads, pads[len(pads) // 2 :], strict=False)
    [value] = value if isinstance(value, list) and value else [value or 0]
    for axis, (before, after) in zip(axes or range(x.ndim), sides, strict=True):
        if mode == "constant":
            # This comes first, as a negative width on the other side may cut into it.
            widths = [0, 0] * (x.ndim - 1 - axis % x.ndim) + [max(before, 0), max(after, 0)]
            x = torch.constant_pad_nd(x, widths, value) if any(widths) else x
        x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        if mode == "constant":
            continue
        size = x.shape[axis]
        places = torch.arange(-max(before, 0), size + max(after, 0), device=x.device)
        if mode == "reflect":
            places = size - 1 - (places % max(2 * size - 2, 1) - (size - 1)).abs()
        x = x.index_select(axis, places % size if mode == "wrap" else places.clamp(0, size - 1))
    return x


@operator("Trilu")
def triangle(x: Tensor, k: Any = None, *, upper: int = 1) -> Tensor:
    [k] = k if isinstance(k, list) else [k or 0]
    return x.triu(k) if upper else x.tril(k)


def _along_axis(shapes: list[Ints], axis: int = 0, **_: Any) -> tuple[int, tuple[int, ...]]:
    return 1, (shapes[0][axis],)


def _leading_axes(shapes: list[Ints], batch_dims: int = 0, **_: Any) -> tuple[int, tuple[int, ...]]:
    return 1, tuple(shapes[0][batch_dims : batch_dims + shapes[1][-1]])


def _from_start(indices: Tensor, size: int) -> Tensor:
    return indices.where(indices >= 0, indices + size).long()


@operator("Gather", indexes=_along_axis)
def gather(x: Tensor, indices: Tensor | float, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    if not isinstance(indices, Tensor):
        return x.select(axis, int(indices))
    picked = x[(slice(None),) * axis + (indices.flatten().long(),)]
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherElements", indexes=_along_axis)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@operator("GatherND", indexes=_leading_axes)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(size, device=x.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    # The extra axis keeps PyTorch from reading a lone index on the host.
    return x[tuple(part[None] for part in (*batches, *indices.unbind(-1)))][0]


@operator("ScatterElements", indexes=_along_axis)
def scatter_elements(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: Literal["none", "add"] = "none",
) -> Tensor:
    scatter = x.scatter_add if reduction == "add" else x.scatter
    return scatter(axis, _from_start(indices, x.shape[axis]), updates)


@operator("ScatterND", indexes=_leading_axes)
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Literal["none", "add"] = "none"
) -> Tensor:
    places = indices[None].unbind(-1)
    return x.contiguous().index_put(places, updates[None], accumulate=reduction == "add")


@operator("TensorScatter")
def write_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis %= cache.ndim
    places = torch.arange(update.shape[axis], device=cache.device)
    places = places.reshape(-1, *[1] * (cache.ndim - 1 - axis))
    if starts is not None:
        places = places + starts.reshape(-1, *[1] * (cache.ndim - 1))
    return cache.scatter(axis, (places % cache.shape[axis]).expand(update.shape), update)
