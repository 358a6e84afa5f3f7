"""The shapes that are timed, and the node that each stands for."""

from __future__ import annotations

import dataclasses
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trt_fmha_plugin.bench import workloads
from trt_fmha_plugin.bench.workloads import GemmWorkload, Row, Workload
from trt_fmha_plugin.ops.forms import FORMS, FP4, HALVES
from trt_fmha_plugin.ops.operators import FP8, AttentionSpec, BatchedGemmSpec
from trt_fmha_plugin.runtime import support
from trt_fmha_plugin.runtime.host import TensorDesc

INT8_DEVIATION = 25  # of the normal values in an INT8 tensor
# Longer shapes would take most of the GPU's time, and say little more.
_MOST_FLOPS = 1.5e11
_MOST_BYTES = 5e8


@dataclass(frozen=True)
class Node:
    """A workload as the plugin sees it."""

    spec: AttentionSpec | BatchedGemmSpec
    inputs: dict[str, TensorDesc]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: desc.shape for name, desc in self.inputs.items()}

    @property
    def types(self) -> list[str]:
        """Those of an attention's Q, K, V and bias."""
        q = self.inputs.get("qkv") or self.inputs["q"]
        k = self.inputs.get("k", q)
        bias = self.inputs.get("bias", TensorDesc("float32", ()))
        return [desc.dtype for desc in (q, k, self.inputs.get("v", k), bias)]

    def plans(self, sm: int) -> list[support.Plan]:
        """Those of the built library, cheapest first."""
        if isinstance(self.spec, BatchedGemmSpec):
            return support.gemm_plans(self.spec, self.shapes, sm)
        q, k, v, bias = self.types
        return support.plans(self.spec, q, self.shapes, sm, k_dtype=k, v_dtype=v, bias_dtype=bias)


def node_of(row: Row) -> Node:
    """The node that `trt-fmha bench` would time."""
    if isinstance(row, GemmWorkload):
        return _gemm_node(row)
    return _packed_node(row) if row.packed else _attention_node(row)


def _packed_node(w: Workload) -> Node:
    shape = (int(w.offsets()[-1]), (w.q_heads + 2 * w.kv_heads) * w.head_dim)
    qkv, offsets = TensorDesc(FORMS[w.dtype].q, shape), TensorDesc("int32", (w.batch + 1,))
    return Node(w.spec(), {"qkv": qkv, "q_offsets": offsets})


def _attention_node(w: Workload) -> Node:
    form = FORMS[w.dtype]
    pages = math.ceil(w.kv_len / w.page_size) if w.page_size else 0
    cache = (w.batch * pages, w.page_size) if pages else (w.batch, w.kv_len)
    optional: dict[str, tuple[object, tuple[int, ...]]] = {
        "q": (True, (w.batch, w.q_len, w.q_heads, w.head_dim)),
        "k": (True, (*cache, w.kv_heads, w.head_dim)),
        "v": (not w.latent, (*cache, w.kv_heads, w.value_size)),
        "page_table": (pages, (w.batch, pages)),
        "kv_lengths": (pages or (w.lengths() and not w.key_mask), (w.batch,)),
        "key_mask": (w.key_mask, (w.batch, w.kv_len)),
        "bias": (w.bias, (1, w.q_heads, w.q_len, w.kv_len)),
    }
    plain = w.spec()
    if form.q == "int8":
        plain = dataclasses.replace(plain, scale=plain.scale / INT8_DEVIATION**2)
    spec, shapes = form.convert(plain, {n: shape for n, (has, shape) in optional.items() if has})
    types = dict(zip("qkv", form.types.values(), strict=True))
    types["bias"] = form.q if form.q in HALVES else "float32"
    for name in "qkv":
        types[f"{name}_block_scales"] = FP8 if form.kv == FP4 else "float32"
    return Node(spec, {n: TensorDesc(types.get(n, "int32"), s) for n, s in shapes.items()})


def _gemm_node(w: GemmWorkload) -> Node:
    kind = "block_scales" if w.block_scales else "scale"
    sizes = {"b": w.batch, "m": w.m * (w.batch if w.ragged else 1), "n": w.n, "k": w.k}
    layouts = ("mk", "mn") if w.ragged else ("bmk", "bmn")
    spec = BatchedGemmSpec(a_layout=layouts[0], out_layout=layouts[1], out_type="bfloat16")
    inputs = {name: TensorDesc(FP8, spec.shape_of(name, sizes)) for name in "ab"}
    for name in (f"a_{kind}", f"b_{kind}"):
        shape = spec.shape_of(name, sizes) if w.block_scales else (w.batch,)
        inputs[name] = TensorDesc("float32", shape)
    if w.ragged:
        inputs["m_offsets"] = TensorDesc("int32", (w.batch + 1,))
    return Node(dataclasses.replace(spec, inputs=tuple(inputs)), inputs)


def benchmark_rows() -> list[Row]:
    """Those of `trt-fmha bench` in BF16 with both page sizes, and the encoders in INT8."""
    table = workloads.load()
    rows = [
        own
        for row in table
        # The times of these two depend on values, which the estimates cannot know.
        if isinstance(row, GemmWorkload) or not (row.alibi or row.blocks)
        for pages in (16, 64)
        for own in workloads.in_types(row, ["bf16"], pages)
    ]
    rows += [
        dataclasses.replace(row, dtype="int8")
        for row in table
        if isinstance(row, Workload) and row.group == "encoder" and row.head_dim % 16 == 0
    ]
    return list(dict.fromkeys(rows))


def random_rows(seed: int) -> Iterator[Row]:
    """Without end, and with the groups mixed, so that any first part is a fair sample."""
    draw = random.Random(seed)
    context, decode, mla = _context(draw), _decode(draw, "decode"), _decode(draw, "mla")
    gemm, packed = _gemm(draw), _packed(draw)
    sources: list[Iterator[Row]] = [context, decode, context, gemm, context, decode, mla, gemm]
    for source in itertools.cycle([*sources, packed, packed]):
        yield next(source)


def _between(draw: random.Random, least: int, most: int, multiple: int = 1) -> int:
    """Uniform in the logarithm."""
    return max(round(least * (most / least) ** draw.random() / multiple), 1) * multiple


def _context(draw: random.Random) -> Iterator[Workload]:
    while True:
        [w] = workloads.sweep(1, draw.getrandbits(32))
        dtype = draw.choice([*[w.dtype] * 7, "int8", "e4m3", "blocks"])
        extra: dict[str, Any] = draw.choice([*[{}] * 8, {"window": 256}, {"softcap": 30.0}])
        key_mask = w.padded and draw.random() < 0.5
        flops = 4 * w.batch * w.q_heads * w.q_len * w.kv_len * w.head_dim
        if flops <= _MOST_FLOPS and w.head_dim % FORMS[dtype].size_step == 0:
            yield dataclasses.replace(
                w, name="", group="context", dtype=dtype, key_mask=key_mask, **extra
            )


def _packed(draw: random.Random) -> Iterator[Workload]:
    while True:
        mean, causal = _between(draw, 8, 500), draw.random() < 0.2
        longest = mean * draw.choice([1, 2, 3, 4, 8])
        heads = draw.choice([6, 8, 12, 12, 16])
        yield Workload(
            name="",
            group="packed",
            batch=max(_between(draw, 500, 40_000) // mean, 2),
            q_len=longest,
            kv_len=longest,
            q_heads=heads,
            kv_heads=heads // draw.choice([1, 2]) if causal else heads,
            head_dim=draw.choice([32, 32, 48, 64, 64, 64, 80, 96, 128, 128]),
            dtype="fp16",
            causal=causal,
            mean_len=mean,
            packed=True,
        )


def _decode(draw: random.Random, group: str) -> Iterator[Workload]:
    while True:
        if group == "mla":
            kv_heads, ratio, size, v_size = 1, draw.choice([8, 16, 32, 64, 128]), 576, 512
        else:
            kv_heads, ratio = draw.choice([1, 2, 4, 8, 8, 16]), draw.choice([1, 2, 4, 4, 7, 8, 16])
            size, v_size = draw.choice([64, 96, 128, 128, 128, 256]), 0
        dtype = draw.choice(
            ["bf16", "bf16", "fp16", "e4m3-cache", "e4m3-cache", "e2m1-cache", "e4m3"]
        )
        queries = draw.choice([1, 1, 1, 1, 2, 4, 8])
        w = Workload(
            name="",
            group=group,
            batch=_between(draw, 1, 128),
            q_len=queries,
            kv_len=_between(draw, 256, 32768, 64),
            q_heads=kv_heads * ratio,
            kv_heads=kv_heads,
            head_dim=size,
            v_dim=v_size,
            dtype=dtype,
            causal=queries > 1,
            page_size=draw.choice([0, 16, 16, 64]),
        )
        values = w.batch * w.kv_len * (size if w.latent else 2 * size)
        small = (
            2 * values * kv_heads <= _MOST_BYTES and 4 * values * w.q_heads * queries <= _MOST_FLOPS
        )
        if small and size % FORMS[dtype].size_step == 0:
            yield w


def _gemm(draw: random.Random) -> Iterator[GemmWorkload]:
    while True:
        batch = draw.choice([1, _between(draw, 2, 128)])
        w = GemmWorkload(
            name="",
            batch=batch,
            m=_between(draw, 1, 8192),
            n=_between(draw, 128, 16384, 128),
            k=_between(draw, 128, 16384, 128),
            block_scales=draw.random() < 0.5,
            ragged=batch > 1 and draw.random() < 0.5,
            cold=True,
        )
        weights = batch * w.n * w.k
        if weights <= _MOST_BYTES and 2 * weights * w.m <= 2 * _MOST_FLOPS:
            yield w
