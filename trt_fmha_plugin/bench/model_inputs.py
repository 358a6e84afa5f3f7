"""The tensors of one attention call of a model: the node's own for us, plain ones for the peers."""

from __future__ import annotations

import dataclasses
import itertools
import math

import torch
from torch import Tensor

from trt_fmha_plugin.bench.inputs import Inputs, with_usual_scales
from trt_fmha_plugin.bench.reference import Expected, additive_mask, attend
from trt_fmha_plugin.bench.tracing import Call, extents
from trt_fmha_plugin.bench.workloads import DTYPES
from trt_fmha_plugin.operators import MASK_WORD_BITS, AttentionSpec

_CHECKED_SEQUENCES = 4  # of a batch with offsets
_MOST_CACHE_BYTES = 2**32  # a pool may be far larger than what one call reads


class ModelInputs(Inputs):
    """Normal values in the node's layouts, with the model's own masks, bias and page table."""

    def __init__(self, call: Call, device: str = "cuda") -> None:
        w = self.workload = call.workload
        self.dtype = DTYPES[w.dtype]
        self.spec = with_usual_scales(call.spec, self.dtype)
        self._generator = torch.Generator(device).manual_seed(0)
        held = {name: self._normal(self.dtype, *shape) for name, shape in call.shapes.items()}
        given = {
            name: torch.tensor(x.astype("f") if x.dtype.kind == "V" else x, device=device).to(
                getattr(torch, x.dtype.name)
            )
            for name, x in call.extras.items()
        }

        parts: dict[str, Tensor] = {}
        for name, tensor in held.items():
            parts.update(zip(name, _split(self.spec, name, tensor), strict=True))
        self.q = parts.pop("q").contiguous()
        if "page_table" in given:
            table = given["page_table"].long().clamp(0, len(parts["k"]) - 1)
            parts = {name: pool[table].flatten(1, 2) for name, pool in parts.items()}

        self.caches = []
        self._own: dict[int, dict[str, Tensor]] = {}  # by the address of the peers' K
        most = _MOST_CACHE_BYTES // sum(tensor.nbytes for tensor in held.values())
        for _ in range(max(min(w.copies(self.q.element_size()), most), 1)):
            copy = {n: x.clone(memory_format=torch.contiguous_format) for n, x in parts.items()}
            k = copy["k"]
            self.caches.append((k, copy.get("v", k[..., : w.value_size])))
            own = {name: x if name == "q" else x.clone() for name, x in held.items()} | given
            self._own[k.data_ptr()] = {name: own[name] for name in self.spec.inputs}

        masks = _unpacked(given, w.q_len, w.kv_len)
        self.lengths, self.extras = None, {}
        if "q_offsets" in given or "sinks" in given:
            self.withheld = "offsets" if "q_offsets" in given else "sinks"
        else:
            self._state_for_peers(masks)
        self._checks = self._expect(masks)

    def tensors(self, k: Tensor, v: Tensor) -> dict[str, Tensor]:
        return self._own[k.data_ptr()]

    def outputs(self) -> list[Tensor]:
        batch, queries, heads, _ = self.q.shape
        sizes = {"b": batch, "s": queries, "h": heads, "d": self.workload.value_size}
        out = self.q.new_empty(self.spec.layout_of("out").shape(sizes))
        lse = self.q.new_empty(batch, heads, queries, dtype=torch.float32)
        return [*_split(self.spec, "out", out), lse][: 1 + self.spec.output_lse]

    def _expect(self, masks: dict[str, Tensor]) -> list[tuple[Tensor, Expected]]:
        k, v = self.caches[0]
        if "q_offsets" not in masks:
            rows = self._sample(self.workload.q_len)
            return [(rows, attend(self.spec, {"q": self.q, "k": k, "v": v, **masks}, rows))]
        queries = _spans(masks["q_offsets"], self.q.shape[1])
        keys = _spans(masks.get("kv_offsets", masks["q_offsets"]), k.shape[1])
        filled = [n for n, span in enumerate(queries) if span.start < span.stop]
        checks = []
        for n in filled[:: math.ceil(len(filled) / _CHECKED_SEQUENCES) or 1]:
            own = (slice(n, n + 1),) if "page_table" in masks else (slice(None), keys[n])
            tensors = masks | {"q": self.q[:, queries[n]], "k": k[own], "v": v[own]}
            if "kv_lengths" in masks:
                tensors["kv_lengths"] = masks["kv_lengths"][n : n + 1]
            rows = self._sample(tensors["q"].shape[1])
            checks.append((rows + queries[n].start, attend(self.spec, tensors, rows)))
        return checks

    def _state_for_peers(self, masks: dict[str, Tensor]) -> None:
        """Flags and lengths where they can say what the node computes, and a bias for the rest."""
        spec, w = self.spec, self.workload
        lengths = masks.get("kv_lengths", torch.tensor([w.kv_len], device=self.q.device))
        lengths = lengths.clamp(0, w.kv_len).int().expand(w.batch)
        rest = {name: x for name, x in masks.items() if name in ("mask", "bias", "alibi_slopes")}

        window = max(spec.window_left, 0)
        sides = (window or -1, -1 if spec.causal else window or -1)
        has_flags = (
            (spec.window_left, spec.window_right) == sides
            and not spec.chunk_size
            and (spec.alignment == "bottom_right" or bool((lengths == w.q_len).all()))
        )
        plain = dataclasses.replace(
            spec, causal=False, window_left=-1, window_right=-1, chunk_size=0
        )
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
            self.workload = dataclasses.replace(w, causal=spec.causal, window=window)
            spec = plain
        if bool((lengths < w.kv_len).any()):
            self.lengths = lengths.contiguous()
        if rest or (has_diagonal and not has_flags):
            self.workload = dataclasses.replace(self.workload, bias=True)
            rest |= {name: x for name, x in masks.items() if name == "kv_lengths"}
            bias = additive_mask(spec, rest, w.q_len, w.kv_len, self.q.device)
            self.extras["bias"] = bias.to(self.q.dtype if self.q.is_floating_point() else bias)


def _split(spec: AttentionSpec, holder: str, tensor: Tensor) -> list[Tensor]:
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


def _spans(offsets: Tensor, tokens: int) -> list[slice]:
    bounds = offsets.clamp(0, tokens).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


def _bits(words: Tensor) -> Tensor:
    shifts = torch.arange(MASK_WORD_BITS, device=words.device)
    return (words[..., None] >> shifts & 1).flatten(-2).bool()


def _unpacked(given: dict[str, Tensor], queries: int, keys: int) -> dict[str, Tensor]:
    """The inputs, and as `mask` what their bits allow."""
    allowed = [_bits(given["mask_bits"])[..., :keys]] if "mask_bits" in given else []
    if (tree := given.get("tree_mask")) is not None:
        lengths = given.get("kv_lengths", tree.new_tensor([keys])).clamp(0, keys)
        new = torch.arange(keys, device=tree.device) - (lengths.view(-1, 1, 1) - queries)
        seen = _bits(tree).take_along_dim(new.clamp(0, queries - 1), -1)
        allowed.append((seen | (new < 0))[:, None])
    return given | {"mask": allowed[0] & allowed[-1]} if allowed else given
