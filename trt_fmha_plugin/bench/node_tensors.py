"""The inputs of an FmhaAttention node in the plain forms that other attention libraries take."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from trt_fmha_plugin.bench.reference import additive_mask
from trt_fmha_plugin.bench.tracing import extents
from trt_fmha_plugin.bench.workloads import Workload
from trt_fmha_plugin.ops.operators import MASK_WORD_BITS, AttentionSpec


def split_parts(spec: AttentionSpec, holder: str, tensor: Tensor) -> list[Tensor]:
    """Views as [batch, length, heads, size] of each part of an input, or of "out"."""
    layout, sizes = spec.layout_of(holder), extents(spec, holder, tensor.shape)
    if layout.concatenates:
        shapes = spec.parts_of(holder)
        pieces = tensor.split([math.prod(shape) for shape in shapes], -1)
        parts = [x.unflatten(-1, shape) for shape, x in zip(shapes, pieces, strict=True)]
    else:
        whole = tensor.view([sizes[letter] for letter in layout.letters])
        parts = list(whole.unbind(layout.letters.index("p"))) if "p" in layout.letters else [whole]
    letters = layout.letters.replace("p", "")
    missing = [letter for letter in "bh" if letter not in letters]
    order = ["".join([*missing, letters]).index(letter) for letter in "bshd"]
    return [part[(None,) * len(missing)].permute(order) for part in parts]


def _bits(words: Tensor) -> Tensor:
    shifts = torch.arange(MASK_WORD_BITS, device=words.device)
    return (words[..., None] >> shifts & 1).flatten(-2).bool()


def with_unpacked_mask(given: dict[str, Tensor], queries: int, keys: int) -> dict[str, Tensor]:
    """The inputs, and as `mask` what their bits allow."""
    allowed = [_bits(given["mask_bits"])[..., :keys]] if "mask_bits" in given else []
    if (tree := given.get("tree_mask")) is not None:
        lengths = given.get("kv_lengths", tree.new_tensor([keys])).clamp(0, keys)
        new = torch.arange(keys, device=tree.device) - (lengths.view(-1, 1, 1) - queries)
        seen = _bits(tree).take_along_dim(new.clamp(0, queries - 1), -1)
        allowed.append((seen | (new < 0))[:, None])
    return given | {"mask": allowed[0] & allowed[-1]} if allowed else given


def for_peers(
    spec: AttentionSpec, w: Workload, masks: Mapping[str, Tensor], q: Tensor
) -> tuple[Workload, Tensor | None, dict[str, Tensor]]:
    """Flags and lengths where they can say what the node computes, and a bias for the rest."""
    lengths = masks.get("kv_lengths", torch.tensor([w.kv_len], device=q.device))
    lengths = lengths.clamp(0, w.kv_len).int().expand(w.batch)
    rest = {name: x for name, x in masks.items() if name in ("mask", "bias", "alibi_slopes")}

    window = max(spec.window_left, 0)
    sides = (window or -1, -1 if spec.causal else window or -1)
    has_flags = (
        (spec.window_left, spec.window_right) == sides
        and not spec.chunk_size
        and (spec.alignment == "bottom_right" or bool((lengths == w.q_len).all()))
    )
    plain = dataclasses.replace(spec, causal=False, window_left=-1, window_right=-1, chunk_size=0)
    has_diagonal = spec != plain

    if "key_mask" in masks:
        keys = torch.arange(w.kv_len, device=lengths.device)
        visible = (masks["key_mask"] != 0) & (keys < lengths[:, None])
        counts = visible.sum(1).int()
        is_prefix = bool((visible == (keys < counts[:, None])).all())
        # Shorter lengths would move a diagonal.
        if is_prefix and (not has_diagonal or bool((counts == lengths).all())):
            lengths = counts
        else:
            rest["key_mask"] = masks["key_mask"]

    if has_flags:
        w = dataclasses.replace(w, causal=spec.causal, window=window)
        spec = plain
    extras = {}
    if rest or (has_diagonal and not has_flags):
        w = dataclasses.replace(w, bias=True)
        rest |= {name: x for name, x in masks.items() if name == "kv_lengths"}
        bias = additive_mask(spec, rest, w.q_len, w.kv_len, q.device)
        extras["bias"] = bias.to(q.dtype if q.element_size() == 2 else bias)
    return w, lengths.contiguous() if bool((lengths < w.kv_len).any()) else None, extras
