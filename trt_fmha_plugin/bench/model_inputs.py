"""The tensors of one attention call of a model: the node's own for us, plain ones for the peers."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from trt_fmha_plugin.bench import quantised
from trt_fmha_plugin.bench.inputs import Inputs
from trt_fmha_plugin.bench.node_tensors import for_peers, split_parts, with_unpacked_mask
from trt_fmha_plugin.bench.reference import Expected, attend, sequence_masks
from trt_fmha_plugin.bench.tracing import Call
from trt_fmha_plugin.ops.forms import FORMS, FP4
from trt_fmha_plugin.ops.operators import (
    BLOCK_SCALES,
    HOLDERS,
    SCALES,
    AttentionSpec,
)

_CHECKED_SEQUENCES = 4  # of a batch with offsets
_INT8_STEPS = 32  # per standard deviation
_INT8_OUT_SCALE = 2.0


class ModelInputs(Inputs):
    """Normal values in the node's layouts, with the model's own masks, bias and page table."""

    def __init__(self, call: Call, device: str = "cuda") -> None:
        w = self.workload = call.workload
        self.form = FORMS[w.dtype]
        self.spec = _with_usual_scales(call.spec, int8=self.form.kv == "int8")
        self._generator = torch.Generator(device).manual_seed(0)
        self._original = None
        self._out_scales: dict[int, Tensor] = {}  # by the address of an FP4 output
        held = self._draw(call.shapes)
        given = {
            name: torch.tensor(x.astype("f") if x.dtype.kind == "V" else x, device=device).to(
                getattr(torch, x.dtype.name)
            )
            for name, x in call.extras.items()
        }
        given |= {name: torch.ones_like(x) for name, x in given.items() if name in SCALES}
        if self.form.has_blocks:
            given |= {name: held.pop(name) for name in BLOCK_SCALES if name in held}

        parts: dict[str, Tensor] = {}
        for name, tensor in held.items():
            names = name if name in HOLDERS else [name]
            parts.update(zip(names, split_parts(self.spec, name, tensor), strict=True))
        self.q = parts.pop("q").contiguous()
        if "page_table" in given:
            table = given["page_table"].long().clamp(0, len(parts["k"]) - 1)
            parts = {
                name: pool.view(torch.uint8)[table].flatten(1, 2).view(pool.dtype)
                for name, pool in parts.items()
            }

        self.caches = []
        self._own = {}
        for _ in range(self._copies(parts["k"], held)):
            copy = {n: x.clone(memory_format=torch.contiguous_format) for n, x in parts.items()}
            k = copy["k"]
            self.caches.append((k, copy.get("v", k[..., : w.value_size])))
            own = {name: x if name == "q" else x.clone() for name, x in held.items()} | given
            self._own[k.data_ptr()] = {name: own[name] for name in self.spec.inputs}

        masks = with_unpacked_mask(given, w.q_len, w.kv_len)
        self.lengths, self.extras = None, {}
        if "q_offsets" in given or "sinks" in given:
            self.withheld = "offsets" if "q_offsets" in given else "sinks"
        else:
            self.workload, self.lengths, self.extras = for_peers(self.spec, w, masks, self.q)
        self._checks = self._expect(parts, masks)

    def outputs(self) -> list[Tensor]:
        out, *others = super().outputs()
        if self.spec.out_type == "e2m1":
            [self._out_scales[out.data_ptr()]] = split_parts(
                self.spec, "out_block_scales", others[-1]
            )
        return [*split_parts(self.spec, "out", out), *others]

    def error(self, out: Tensor, gain: float) -> float:
        if out.dtype != torch.int8 or self.spec.out_type != "e2m1":
            return super().error(out, gain)
        scales = self._out_scales[out.data_ptr()].float()
        errors = (own.errors(out[:, rows], scales[:, rows]) for rows, own in self._checks)
        return max((float(own.max()) for own in errors), default=0.0)

    def _draw(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
        """Tensors that stand for normal values."""
        drawn = {}
        for name, (*outer, size) in ((n, shape) for n, shape in shapes.items() if n in HOLDERS):
            as_q = "q" in name or (name == "k" and self.form.q == "int8")
            dtype = self.form.q if as_q else self.form.kv
            values = self._normal("float32", *outer, size * (2 if dtype == FP4 else 1))
            if dtype == FP4:
                drawn[name], drawn[f"{name}_block_scales"] = quantised.to_fp4(values)
                continue
            step = 1 / _INT8_STEPS if dtype == "int8" else 1
            values = (values / step).round().clamp(-127, 127) if dtype == "int8" else values
            drawn[name] = values.to(getattr(torch, dtype))
            if shape := shapes.get(f"{name}_block_scales"):
                drawn[f"{name}_block_scales"] = values.new_full(shape, step)
        return drawn

    def _expect(
        self, cache: dict[str, Tensor], masks: dict[str, Tensor]
    ) -> list[tuple[Tensor, Expected]]:
        if "v" not in cache:
            cache = cache | {
                f"v{name[1:]}": x[..., : self.spec.stored_parts_of(f"v{name[1:]}")[0][1]]
                for name, x in cache.items()
            }
        k = cache["k"]
        if "q_offsets" not in masks:
            rows = self._sample(self.workload.q_len)
            return [(rows, attend(self.spec, {"q": self.q, **cache, **masks}, rows))]
        queries = _spans(masks["q_offsets"], self.q.shape[1])
        keys = _spans(masks.get("kv_offsets", masks["q_offsets"]), k.shape[1])
        filled = [n for n, span in enumerate(queries) if span.start < span.stop]
        checks = []
        for n in filled[:: math.ceil(len(filled) / _CHECKED_SEQUENCES) or 1]:
            span, own_masks = sequence_masks(masks, n, queries[n], keys[n])
            own = (slice(n, n + 1),) if "page_table" in masks else (slice(None), span)
            tensors = masks | own_masks | {name: x[own] for name, x in cache.items()}
            tensors["q"] = self.q[:, queries[n]]
            if "kv_lengths" in masks:
                tensors["kv_lengths"] = masks["kv_lengths"][n : n + 1]
            rows = self._sample(tensors["q"].shape[1])
            checks.append((rows + queries[n].start, attend(self.spec, tensors, rows)))
        return checks


def _with_usual_scales(spec: AttentionSpec, *, int8: bool) -> AttentionSpec:
    """Scales that give normal inputs scores of unit variance. The sign stays: it picks kernels."""
    sign = (spec.scale > 0) - (spec.scale < 0)
    return dataclasses.replace(
        spec,
        scale=sign * spec.head_size**-0.5 / (_INT8_STEPS**2 if int8 else 1),
        q_scale=1.0,
        k_scale=1.0,
        v_scale=1.0,
        out_scale=_INT8_OUT_SCALE if int8 else 1.0,
    )


def _spans(offsets: Tensor, tokens: int) -> list[slice]:
    bounds = offsets.clamp(0, tokens).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
