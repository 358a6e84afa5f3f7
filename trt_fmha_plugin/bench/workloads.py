"""The problems that `bench` times: the built-in table, a user's file or a seeded random sweep."""

from __future__ import annotations

import dataclasses
import json
import math
import random
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.forms import FORMS
from trt_fmha_plugin.ops.operators import AttentionSpec

BUILT_IN = Path(__file__).with_name("workloads.json")
GEMM = "gemm"
MASK_BLOCK = 128
COLD_GROUPS = ("decode", "mla")

_COLD_BYTES = 200e6  # several times any L2 cache
# The decode kernels stream most of a cache past L2, which then keeps the little that they prefetch
# through a rotation of that size.
_COLD_CACHE_BYTES, _MOST_CACHES = 4e9, 200
_FEWEST_CALLS, _MOST_CALLS = 4, 48
_FLOPS_PER_GRAPH = 1e12  # about 2 ms on an H100
_JSON_TYPES = {"str": (str,), "int": (int,), "bool": (bool,), "float": (int, float)}
_SWEEP_KINDS = (
    *["plain", "causal"] * 2,
    "cross",
    "padded",
    "bias",
    "softcap",
    "window",
    "few",
    "short",
    "step",
)
_LENGTH_SPREAD = 0.6  # of the logarithm of a text's length


def text_shares(batch: int, mean: float) -> NDArray[np.float64]:
    """The lengths of texts as rising shares of the longest allowed, which are log-normal."""
    normal = statistics.NormalDist(0, _LENGTH_SPREAD)
    shares: NDArray[np.float64] = np.exp([normal.inv_cdf((n + 0.5) / batch) for n in range(batch)])
    for _ in range(20):  # cutting the longest lowers the mean again
        shares = np.minimum(shares * mean / shares.mean(), 1)
    return shares


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One row of a workloads file. Tensors are [batch, length, heads, size]."""

    name: str
    group: str = "custom"  # "decode" and "mla" read cold caches; in "mla", V is the start of K
    batch: int
    q_len: int
    kv_len: int
    q_heads: int
    kv_heads: int
    head_dim: int
    v_dim: int = 0  # 0: as head_dim
    dtype: str = ""  # a key of FORMS; empty: the command's
    causal: bool = False  # bottom-right
    padded: bool = False  # key lengths spread evenly from a quarter to full
    key_mask: bool = False  # the same padding, which the plugin gets as a mask
    bias: bool = False  # [1, heads, q_len, kv_len]
    window: int = 0  # keys visible on each side of a query's own; 0: all
    softcap: float = 0.0
    alibi: bool = False
    lse: bool = False  # the log-sum-exp is a second output
    blocks: float = 0.0  # a packed mask shows this share of the 128 x 128 blocks, at random
    uneven: bool = False  # sequence n has kv_len / n^2 keys, but at least 64 + n
    page_size: int = 0  # the plugin reads shuffled pages of this many tokens; 0: the command's
    mean_len: int = 0  # key lengths are log-normal with this mean, and cut at kv_len
    packed: bool = False  # sequences lie end to end in one QKV tensor, with a query for each key

    @property
    def value_size(self) -> int:
        """The head size of V."""
        return self.v_dim or self.head_dim

    @property
    def latent(self) -> bool:
        """Whether V is the first columns of K."""
        return self.group == "mla"

    @property
    def cold(self) -> bool:
        """Whether K and V should come from memory, not from the L2 cache."""
        return self.group in COLD_GROUPS

    def lengths(self) -> list[int] | None:
        """The keys of each sequence, if padded."""
        if self.mean_len:
            shares = text_shares(self.batch, self.mean_len / self.kv_len)
            return [max(round(share * self.kv_len), 1) for share in shares]
        if self.uneven:
            return [
                max(self.kv_len // n**2, min(self.kv_len, 64 + n)) for n in range(1, self.batch + 1)
            ]
        if not (self.padded or self.key_mask):
            return None
        shortest = max(self.kv_len // 4, 1)
        steps = max(self.batch - 1, 1)
        return [shortest + (self.kv_len - shortest) * n // steps for n in range(self.batch)]

    def offsets(self) -> NDArray[np.int32]:
        """Of the sequences when they are packed, in a shuffled order."""
        lengths = np.random.default_rng(0).permutation(self.lengths() or [self.kv_len] * self.batch)
        return np.cumsum([0, *lengths], dtype=np.int32)

    def spec(self) -> AttentionSpec:
        """The node in 16 bits, without its optional inputs."""
        spec = AttentionSpec(
            num_heads=self.q_heads,
            num_kv_heads=self.kv_heads,
            head_size=self.head_dim,
            v_head_size=self.value_size,
            scale=self.head_dim**-0.5,
            causal=self.causal,
            window_left=self.window or -1,
            window_right=-1 if self.causal else self.window or -1,
            softcap=self.softcap,
            output_lse=self.lse,
        )
        if not self.packed:
            return spec
        return dataclasses.replace(
            spec, inputs=("qkv", "q_offsets"), q_layout="s(phd)", out_layout="shd"
        )

    def copies(self, element_bytes: float) -> int:
        """How many copies of K and V the calls rotate over."""
        if not self.cold:
            return 1
        width = self.head_dim + (0 if self.latent else self.value_size)
        size = (
            sum(self.lengths() or [self.batch * self.kv_len])
            * self.kv_heads
            * width
            * element_bytes
        )
        return min(math.ceil(_COLD_CACHE_BYTES / size), _MOST_CACHES)

    def calls(self, copies: int) -> int:
        """The calls in one CUDA graph: many if they are short, and as many for each copy."""
        pairs = self.batch * self.q_heads * self.q_len * self.kv_len / (2 if self.causal else 1)
        flops = 2 * pairs * (self.head_dim + self.value_size)
        return _calls(flops, copies)


@dataclass(frozen=True, kw_only=True)
class GemmWorkload:
    """A row of the group "gemm": `batch` FP8 products of [m, k] and [n, k], with BF16 output."""

    name: str
    group: str = GEMM
    batch: int
    m: int
    n: int
    k: int
    block_scales: bool = False  # otherwise each operand has one scale in each batch
    ragged: bool = False  # the rows of all batches are packed, and their offsets on the device
    cold: bool = False  # the weights should come from memory, not from the L2 cache

    def copies(self) -> int:
        """How many copies of the weights the calls rotate over."""
        size = self.batch * self.n * self.k
        return min(math.ceil(_COLD_BYTES / size), _MOST_CALLS) if self.cold else 1

    def calls(self, copies: int) -> int:
        """As for a Workload. Reading a weight takes as long as multiplying it with 256 rows."""
        return _calls(2 * self.batch * max(self.m, 256) * self.n * self.k, copies)


Row = Workload | GemmWorkload


def _calls(flops: float, copies: int) -> int:
    calls = min(max(int(_FLOPS_PER_GRAPH / flops), _FEWEST_CALLS), _MOST_CALLS)
    return max(calls // copies, 1) * copies


def load(path: Path = BUILT_IN) -> list[Row]:
    """Reads a JSON list of objects with the fields of Workload or of GemmWorkload."""
    try:
        rows = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read the workloads in {path}: {error}") from error
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise InputError(f"{path} must hold a JSON list of objects, one for each workload")
    return [_parse(row, f"workload {number} of {path}") for number, row in enumerate(rows, 1)]


def _parse(row: dict[str, Any], where: str) -> Row:
    is_gemm = row.get("group") == GEMM
    fields = {f.name: f for f in dataclasses.fields(GemmWorkload if is_gemm else Workload)}
    for name, value in row.items():
        if name not in fields:
            raise InputError(f"{where} has the unknown field {name!r}: use {', '.join(fields)}")
        kind = str(fields[name].type)
        if type(value) not in _JSON_TYPES[kind]:
            raise InputError(f"{where} has {name}={value!r}: give a value of type {kind}")
        least = 1 if fields[name].default is dataclasses.MISSING else 0
        if kind in ("int", "float") and not least <= value < 2**31:
            raise InputError(f"{where} has {name}={value}: give at least {least} and under 2^31")
    for name, field in fields.items():
        if field.default is dataclasses.MISSING and name not in row:
            raise InputError(f"{where} lacks the field {name!r}")
    if is_gemm:
        if row["k"] % 16:
            raise InputError(f"{where}: k must be a multiple of 16")
        return GemmWorkload(**row)
    workload = Workload(**row)
    if workload.dtype and workload.dtype not in FORMS:
        raise InputError(f"{where} has dtype={workload.dtype!r}: use {', '.join(FORMS)}")
    if workload.q_heads % workload.kv_heads:
        raise InputError(f"{where}: kv_heads must divide q_heads")
    if workload.page_size % 8:
        raise InputError(f"{where}: page_size must be a multiple of 8")
    if workload.latent and workload.value_size > workload.head_dim:
        raise InputError(f"{where}: in the group mla, v_dim cannot exceed head_dim")
    if workload.blocks and (workload.q_len | workload.kv_len) % MASK_BLOCK:
        raise InputError(f"{where}: blocks needs lengths that are multiples of {MASK_BLOCK}")
    if workload.packed:
        if workload.alibi or workload.lse or workload.blocks:
            raise InputError(f"{where}: packed takes no alibi, lse or blocks")
        if workload.q_len != workload.kv_len or workload.value_size != workload.head_dim:
            raise InputError(f"{where}: packed needs q_len = kv_len and v_dim = head_dim")
        if workload.key_mask or workload.bias or workload.page_size or workload.cold:
            raise InputError(f"{where}: packed takes no key_mask, bias, pages or cold caches")
    return workload


class _HasName(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def group(self) -> str: ...


_Named = TypeVar("_Named", bound=_HasName)


def select(
    workloads: Sequence[_Named], groups: Sequence[str] = (), only: str | None = None
) -> list[_Named]:
    """The workloads of these groups (each may be a comma list) whose names match `only`."""
    known = list(dict.fromkeys(workload.group for workload in workloads))
    wanted = [name for group in groups for name in group.split(",")] or known
    for name in wanted:
        if name not in known:
            raise InputError(f"there is no group {name!r}: use {', '.join(known)}")
    try:
        pattern = re.compile(only or "")
    except re.error as error:
        raise InputError(f"{only!r} is not a regular expression: {error}") from error
    chosen = [w for w in workloads if w.group in wanted and pattern.search(w.name)]
    if not chosen:
        raise InputError("no workload is selected: check --group, --only and --workloads")
    return chosen


def in_types(workload: Row, dtypes: Sequence[str], page_size: int) -> list[Row]:
    """The workload in each of the command's types unless it has one, and with its pages."""
    if isinstance(workload, GemmWorkload):
        return [workload]
    rows: list[Row] = []
    for dtype in [workload.dtype] if workload.dtype else dtypes:
        pages = workload.page_size or page_size * (workload.cold and not FORMS[dtype].has_blocks)
        rows.append(dataclasses.replace(workload, dtype=dtype, page_size=pages))
    return rows


def sweep(count: int, seed: int, *, typed: bool = True) -> list[Workload]:
    """Random shapes of up to a few milliseconds each, in FP16 and BF16 if they are `typed`."""
    draw = random.Random(seed)

    def length() -> int:
        step = draw.choice([1, 8, 64])
        return math.ceil(2 ** draw.uniform(5, 13) / step) * step

    workloads: list[Workload] = []
    while len(workloads) < count:
        batch, q_len = round(2 ** draw.uniform(0, 7)), length()
        heads = draw.choice([4, 6, 8, 12, 16, 20, 24, 32])
        size = draw.choice([32, 40, 48, 64, 64, 64, 72, 80, 96, 128, 128, 160, 192, 256])
        kind = draw.choice(_SWEEP_KINDS)
        kv_len = length() if kind == "cross" else q_len
        if kind == "few":
            batch, q_len, kv_len = 1, draw.randint(33, 512), round(2 ** draw.uniform(13, 16))
        if kind == "short":
            batch, q_len, kv_len = 32 * batch, *[draw.randint(8, 64)] * 2
        if kind == "step":
            q_len, kv_len, heads = 1, 4 * kv_len, draw.randint(12, 96)
        too_long = 4 * batch * heads * q_len * kv_len * size > _FLOPS_PER_GRAPH
        stored = 1 if kind == "step" else heads
        too_large = max(batch * max(q_len, kv_len) * size, q_len**2 * (kind == "bias")) * stored
        if too_long or too_large > 2**26:
            continue
        ratio = draw.choice([n for n in (1, 2, 4) if heads % n == 0]) if kind == "causal" else 1
        dtype = draw.choice(["bf16", "fp16"]) * typed
        workloads.append(
            Workload(
                name=f"b{batch}_s{q_len}x{kv_len}_h{heads}_d{size}_{kind}_{dtype}".rstrip("_"),
                group="sweep",
                batch=batch,
                q_len=q_len,
                kv_len=kv_len,
                q_heads=heads,
                kv_heads=stored // ratio,
                head_dim=size,
                dtype=dtype,
                causal=kind in ("causal", "softcap", "window"),
                softcap=50.0 * (kind == "softcap"),
                window=q_len // 4 * (kind == "window"),
                padded=kind == "padded",
                bias=kind == "bias",
            )
        )
    return workloads
