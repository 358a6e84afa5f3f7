"""Runs a model's attention nodes on the fastest other library, as the baseline of a comparison.

A peer gets the cheapest form of the masks that the given inputs allow, made beforehand: no mask if
nothing is hidden, and lengths for padding on the right. So the result holds for those inputs only.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from onnx import NodeProto
from torch import Tensor

from trt_fmha_plugin.bench.inputs import Contender, UnsupportedError
from trt_fmha_plugin.bench.node_tensors import for_peers, split_parts, with_unpacked_mask
from trt_fmha_plugin.bench.peers import PEERS, cudnn_frontend
from trt_fmha_plugin.bench.reference import additive_mask
from trt_fmha_plugin.bench.tracing import workload_of
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.ops.operators import HOLDERS, AttentionSpec
from trt_fmha_plugin.runtime.host import TensorDesc
from trt_fmha_plugin.runtime.torch_backend import timing
from trt_fmha_plugin.runtime.torch_backend.plugin import PluginBinder
from trt_fmha_plugin.runtime.torch_backend.recording import Launch
from trt_fmha_plugin.runtime.torch_backend.tensors import type_name

# The name for nodes that no peer can run, such as those with pages.
PLUGIN = "this plugin"
# As in an export, a finite fill keeps a query that sees no key from giving NaN.
_FILL = -3e4
_CALLS, _ROUNDS = 4, 7
_logger = logging.getLogger(__name__)


class PeerBinder:
    """A `Binder` of the torch back end. `chosen` collects the names of the peers that ran."""

    def __init__(self) -> None:
        self.chosen: dict[str, None] = {}
        self._plugin = PluginBinder()
        self._launches: dict[Hashable, tuple[Launch, object]] = {}

    def __call__(self, node: NodeProto, inputs: Sequence[Tensor], spare: Sequence[bool]) -> Launch:
        if not protos.is_attention(node):
            return self._plugin(node, inputs, spare)
        spec = AttentionSpec.from_attributes(protos.attributes(node))
        named = dict(zip(spec.inputs, inputs, strict=True))
        masks = {name: x for name, x in named.items() if name not in HOLDERS}
        key = (spec, *((x.shape, x.dtype) for x in inputs), *(x.data_ptr() for x in masks.values()))
        if key not in self._launches:
            find = _fastest_in_place if "page_table" in named else _fastest
            name, launch = find(spec, named) or (PLUGIN, self._plugin(node, inputs, spare))
            self.chosen[name] = None
            # The entry holds the masks, so that no other tensor gets their addresses.
            self._launches[key] = launch, masks
        return self._launches[key][0]


class _Problem:
    """One node as `peers.Problem`."""

    def __init__(self, spec: AttentionSpec, named: Mapping[str, Tensor]) -> None:
        descs = {name: TensorDesc(type_name(x), tuple(x.shape)) for name, x in named.items()}
        w = workload_of(spec, descs)
        if w.q_len == 1 and spec.alignment == "bottom_right":
            spec = dataclasses.replace(spec, causal=False)
        self.spec, (self.q, k, v) = spec, _operands(spec, named)
        self.caches = [(k, v)]
        given = {name: x for name, x in named.items() if name not in HOLDERS}
        self.masks = with_unpacked_mask(given, w.q_len, w.kv_len)
        self.withheld = "sinks" if "sinks" in named else None
        self.workload, self.lengths, extras = for_peers(spec, w, self.masks, self.q)
        self.extras = {name: _compact(bias) for name, bias in extras.items()}
        if not (self.workload.causal or self.workload.window):
            self.spec = dataclasses.replace(spec, causal=False, window_left=-1, window_right=-1)
        self._whole = spec

    @functools.cached_property
    def bias(self) -> Tensor:
        """Every mask and bias as one tensor, for a peer without lengths or windows."""
        w = self.workload
        bias = additive_mask(self._whole, self.masks, w.q_len, w.kv_len, self.q.device)
        return _compact(bias.to(self.q.dtype))


def _operands(spec: AttentionSpec, named: Mapping[str, Tensor]) -> list[Tensor]:
    parts: dict[str, Tensor] = {}
    for name in named.keys() & HOLDERS:
        parts.update(zip(name, split_parts(spec, name, named[name]), strict=True))
    return [parts["q"], parts["k"], parts.get("v", parts["k"][..., : spec.v_head_size])]


def _compact(bias: Tensor) -> Tensor:
    """The bias with one row for all queries if they are equal, which is far less to read."""
    first = bias[:, :, :1]
    return (first if bool((bias == first).all()) else bias).clamp(min=_FILL).contiguous()


def _sdpa_with_mask(problem: _Problem) -> Contender:
    """PyTorch's own choice among its fused kernels, with the masks as a tensor."""
    if problem.spec.softcap or problem.withheld:
        raise UnsupportedError("no soft cap or sinks")
    w = problem.workload
    bias = problem.bias if w.bias or w.causal or w.window or problem.lengths is not None else None
    group = w.q_heads // w.kv_heads

    def call(k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (problem.q, k, v))
        if group > 1:
            k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, bias, scale=problem.spec.scale
        )
        return out.transpose(1, 2)

    return Contender(call)


def _cudnn_with_mask(problem: _Problem) -> Contender:
    """For lengths or a diagonal that PyTorch cannot pass on to cuDNN."""
    w = problem.workload
    if problem.lengths is None and not (w.causal or w.window):
        raise UnsupportedError("the same as without a mask")
    return PEERS["cuDNN"](_Masked(problem))


class _Masked:
    """The problem with one bias in place of its lengths and flags."""

    def __init__(self, problem: _Problem) -> None:
        self._problem = problem
        self.workload = dataclasses.replace(problem.workload, causal=False, window=0, bias=True)
        self.lengths: Tensor | None = None
        self.extras = {"bias": problem.bias}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._problem, name)


def _flex_attention(problem: _Problem) -> Contender:
    """Compiled for the node, which takes seconds: only for what the others lack."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    w, cap, sinks = problem.workload, problem.spec.softcap, problem.masks.get("sinks")
    if not cap and sinks is None:
        raise UnsupportedError("other peers have it")
    bias = problem.bias.expand(w.batch, w.q_heads, w.q_len, w.kv_len)
    has_values = bool(((problem.bias > _FILL / 2) & (problem.bias != 0)).any())

    def modify(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        score = cap * torch.tanh(score / cap) if cap else score
        return score + bias[b, h, i, j] if has_values else score

    blocks = create_block_mask(
        lambda b, h, i, j: bias[b, h, i, j] > _FILL / 2,
        *problem.bias.shape[:2],
        w.q_len,
        w.kv_len,
        bias.device,
    )

    def attend(*operands: Tensor) -> Tensor:
        out, lse = flex_attention(
            *(x.transpose(1, 2) for x in operands),
            score_mod=modify,
            block_mask=blocks,
            scale=problem.spec.scale,
            enable_gqa=True,
            return_lse=True,
            # Its decoding kernel fails to compile if the rows of a key head pass one block.
            kernel_options={"FORCE_USE_FLEX_ATTENTION": w.q_len * w.q_heads > 64 * w.kv_heads},
        )
        if sinks is not None:
            out = (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(out.dtype)
        return out.transpose(1, 2)

    compiled = torch.compile(attend, dynamic=False)
    return Contender(lambda k, v: compiled(problem.q, k, v))


CANDIDATES: dict[str, Callable[[_Problem], Contender]] = {
    **PEERS,
    "cuDNN's frontend": cudnn_frontend,
    "cuDNN with a mask tensor": _cudnn_with_mask,
    "SDPA": _sdpa_with_mask,
    "FlexAttention": _flex_attention,
}


def _fastest(spec: AttentionSpec, named: Mapping[str, Tensor]) -> tuple[str, Launch] | None:
    is_plain = all(named[name].element_size() == 2 for name in named.keys() & HOLDERS)
    if not is_plain or named.keys() & {"q_offsets", "page_table"} or len(spec.output_types("")) > 1:
        return None
    problem, inputs = _Problem(spec, named), list(named.values())
    launches, replays = {}, []
    for name, peer in CANDIDATES.items():
        try:
            launch = functools.partial(_launch, spec, problem, peer(problem))
            replays.append(timing.capture(functools.partial(_repeat, launch, inputs)))
            launches[name] = launch
        except Exception:  # Each library refuses a problem with exceptions of its own.
            _logger.debug("%s cannot run the node", name, exc_info=True)
    if not launches:
        return None
    times = dict(zip(launches, timing.microseconds(replays, _ROUNDS), strict=True))
    best = min(times, key=times.__getitem__)
    return best, launches[best]


def _fastest_in_place(
    spec: AttentionSpec, named: Mapping[str, Tensor]
) -> tuple[str, Launch] | None:
    """Where each sequence has one page, in order, the pools are a static cache that peers read."""
    if "q_offsets" not in named or "kv_lengths" not in named or spec.out_layout[0] != "s":
        return None
    batch, lengths = len(named["page_table"]), named["kv_lengths"]
    count, keys = len(named["q"]) // batch, int(lengths.max())
    if (
        (spec.q_layout, spec.k_layout, spec.v_layout) != ("shd", "bshd", "bshd")
        or named["page_table"].flatten().tolist() != list(range(len(named["k"])))
        or named["q_offsets"].tolist() != [count * n for n in range(batch + 1)]
    ):
        return None
    kept = tuple(name for name in spec.inputs if name not in ("page_table", "q_offsets"))
    batched = dataclasses.replace(
        spec, inputs=kept, q_layout="bshd", out_layout=f"b{spec.out_layout}"
    )

    def as_batch(*tensors: Tensor) -> dict[str, Tensor]:
        own = dict(zip(spec.inputs, tensors, strict=True))
        own |= {"q": own["q"].unflatten(0, (batch, count))} | {x: own[x][:, :keys] for x in "kv"}
        return {name: own[name] for name in kept}

    if (found := _fastest(batched, as_batch(*named.values()))) is None:
        return None
    name, launch = found
    return name, lambda *tensors: [launch(*as_batch(*tensors).values())[0].flatten(0, 1)]


def _repeat(launch: Launch, inputs: Sequence[Tensor]) -> None:
    for _ in range(_CALLS):
        launch(*inputs)


def _launch(
    spec: AttentionSpec, problem: _Problem, contender: Contender, *inputs: Tensor
) -> list[Tensor]:
    named = dict(zip(spec.inputs, inputs, strict=True))
    problem.q, k, v = _operands(spec, named)
    out, layout = contender.call(k, v), spec.layout_of("out")
    letters = "".join(letter for letter in "bh" if letter not in layout.letters) + layout.letters
    sizes = dict(zip("bshd", out.shape, strict=True))
    return [out.permute(["bshd".index(letter) for letter in letters]).reshape(layout.shape(sizes))]
