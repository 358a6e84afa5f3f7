"""Inputs as real models have them. In 16 bits, every kernel stays near the error of PyTorch's."""

import functools
import math
import warnings
from dataclasses import dataclass

import pytest

from cubins.config import constant
from trt_fmha_plugin import attention
from trt_fmha_plugin.errors import FmhaError
from trt_fmha_plugin.runtime import support

from .device import torch
from .harness import ROUTES, device_sm, route_name
from .problems import Problem, cases, mixed
from .refusals import columns_of, needs_a_copy, needs_offsets, shares_bias

# isort: split
from torch.nn.attention import SDPBackend, sdpa_kernel

TIMES_SDPA = 3
LONG = 131_072 + 512  # past two accumulation intervals in every type
PAGE = 16
INTERVALS = {"float16": 1 << 14, "bfloat16": 1 << 16}
GEN_PAGED, GEN_BIAS_TILES = constant("gen", "kPaged"), constant("gen", "kBiasTiles")
DECODE_LATENT, BERT_PADDING_ONLY = constant("decode", "kLatent"), constant("bert", "kPaddingOnly")


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """Normal Q, K and V, and what is done to them. Scores are in natural units."""

    keys: int = 16_000
    dominant: tuple[int, int] = (0, 0)  # a range of keys
    lead: float = 16.0  # of their scores
    dominant_v: float = 0.01  # a factor on their V
    v_mean: float = 0.0
    v_gains: tuple[float, float] = (1.0, 1.0)  # of the columns 5, 69, ..., and of the others
    ramp: tuple[float, float] = (0.0, 0.0)  # added to the first score and the last
    spread: float = 1.0  # of the scores

    @property
    def by_column(self):
        return self.v_gains != (1, 1)


SINK = {"dominant": (0, 1), "v_mean": 1.0}
INPUTS = {
    "sink": Inputs(keys=LONG, **SINK),
    "weak_sink": Inputs(keys=LONG, lead=12, **SINK),
    "strong_sink": Inputs(keys=LONG, lead=20, **SINK),
    "sink_with_a_value": Inputs(keys=LONG, dominant_v=1, **SINK),
    "sink_over_a_short_tail": Inputs(keys=2048, dominant_v=0, **SINK),
    "sixteen_sinks": Inputs(dominant=(0, 16), dominant_v=0.001, v_mean=1),
    "sink_in_the_middle": Inputs(keys=LONG, dominant=(40_003, 40_004), v_mean=1),
    "long_and_flat": Inputs(keys=LONG, v_mean=1),
    "outlier_columns": Inputs(v_gains=(1000, 1)),
    "outliers_beside_small_columns": Inputs(v_gains=(1000, 1e-3), v_mean=1),
    "high_scores": Inputs(ramp=(200, 200)),
    "low_scores": Inputs(ramp=(-200, -200)),
    "offset_values": Inputs(v_mean=100),
    "rising": Inputs(keys=LONG, ramp=(-30, 30)),
    "falling": Inputs(keys=LONG, ramp=(30, -30)),
    "steeply_rising": Inputs(keys=2048, ramp=(-100, 100)),
    "steeply_falling": Inputs(keys=2048, ramp=(100, -100)),
    "peaked": Inputs(spread=4),
}


def _draw(inputs, dtype, rows, size, v_size, latent):
    """Q, K and V as matrices. The last column of Q and K carries what is added to the scores."""
    generator = torch.Generator("cuda").manual_seed(0)
    q, k, v = (
        torch.randn(shape, generator=generator, device="cuda")
        for shape in ((rows, size), (inputs.keys, size), (inputs.keys, v_size))
    )
    q *= inputs.spread
    q[:, -1] = math.sqrt(size)
    k[:, -1] = torch.linspace(*inputs.ramp, inputs.keys, device="cuda")
    k[slice(*inputs.dominant), -1] += inputs.lead
    gains = torch.full((v_size,), float(inputs.v_gains[1]), device="cuda")
    gains[5::64] = inputs.v_gains[0]
    v = (v + inputs.v_mean) * gains
    v[slice(*inputs.dominant)] *= inputs.dominant_v
    if latent:  # V is the start of K, and its sizes must not reach the scores
        k[:, :v_size] = v
        q[:, :v_size] /= gains
        q[:, :v_size] -= q[:, :v_size].mul(gains).mean(1, keepdim=True) / gains
    k = k.to(dtype)
    return q.to(dtype), k, k[:, :v_size] if latent else v.to(dtype)


def _worst(got, wanted, by_column):
    """The largest relative L2 error of a row, or of a column."""
    axis = 0 if by_column else 1
    errors = (got.double() - wanted).norm(dim=axis) / wanted.norm(dim=axis)
    return errors.nan_to_num(math.inf).max().item()


def _fused_results(q, k, v):
    """Those of each of PyTorch's fused kernels that takes these sizes."""
    padded = torch.nn.functional.pad(v, (0, k.shape[1] - v.shape[1]))
    for name in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION"):
        with warnings.catch_warnings(), sdpa_kernel(getattr(SDPBackend, name)):
            warnings.simplefilter("ignore")  # they explain a refusal
            try:
                out = torch.nn.functional.scaled_dot_product_attention(
                    q[None, None], k[None, None], padded[None, None]
                )
            except RuntimeError:
                continue
        yield out[0, 0, :, : v.shape[1]]


@functools.lru_cache(maxsize=len(INPUTS))
def _case(inputs, *shape):
    """Q, K and V, their result in float64, and the error of the best of PyTorch's kernels."""
    q, k, v = _draw(inputs, *shape)
    wanted = (q.double() @ k.double().T / math.sqrt(q.shape[1])).softmax(1) @ v.double()
    errors = [_worst(out, wanted, inputs.by_column) for out in _fused_results(q, k, v)]
    return q, k, v, wanted, min(errors)


@pytest.fixture(scope="module", autouse=True)
def _forget_cases():
    yield
    _case.cache_clear()


def _attend(variant, q, k, v):
    """One head, with the inputs that the variant cannot do without."""
    keys, options = len(k), {}
    k, v = k[None, :, None], v[None, :, None]
    if v.data_ptr() == k.data_ptr():
        v = k[..., : v.shape[-1]]
    if variant.family == "gen" and variant.options & GEN_PAGED:
        k, v = (x.view(-1, PAGE, 1, x.shape[-1]) for x in (k, v))
        options["page_table"] = torch.arange(keys // PAGE, dtype=torch.int32, device="cuda")[None]
        options["kv_lengths"] = torch.tensor([keys], dtype=torch.int32, device="cuda")
    if variant.family == "gen" and variant.options & GEN_BIAS_TILES:
        options["bias"] = q.new_zeros(1, 1, len(q), keys)
    if needs_offsets(variant):
        for name, length in (("q_offsets", len(q)), ("kv_offsets", keys)):
            options[name] = torch.tensor([0, length], dtype=torch.int32, device="cuda")
        return attention(q[:, None], k[0], v[0], **options)[:, 0]
    return attention(q[None, :, None], k, v, **options)[0, :, 0]


def _kernels():
    """This GPU's own 16-bit kernels. Those for decoding are also tried with the keys split."""
    paths = {family: path for path, (family, sm) in ROUTES.items() if sm is None}
    for variant in support.variants():
        native = not variant.ptx and variant.sm // 10 == device_sm() // 10
        if not (native and variant.family in paths and variant.kv_dtype == variant.dtype):
            continue
        if variant.dtype not in ("float16", "bfloat16") or shares_bias(variant):
            continue
        if needs_a_copy(variant):
            continue
        splits = [None]
        if variant.family == "decode":
            splits += ["1,1", "3,1", *["1,8", "2,2"] * (variant.sm == 90)]
        name = route_name(paths[variant.family], variant)
        for split in splits:
            yield pytest.param(name, variant, split, id=f"{name}-{variant.name}-{split or 'free'}")


@pytest.mark.parametrize(("name", "variant", "split"), list(_kernels()))
def test_near_the_error_of_sdpa(open_route, record_property, name, variant, split):
    route = open_route(name, variant.name, split)
    latent = variant.family == "decode" and bool(variant.options & DECODE_LATENT)
    rows = 64 if variant.family == "decode" else 256
    shape = (rows, variant.head_size, 512 if latent else columns_of(variant), latent)
    encodes = variant.family == "bert" and variant.options & BERT_PADDING_ONLY
    short_only = encodes and variant.head_size == 64
    too_far = []
    for label, inputs in INPUTS.items():
        q, k, v, wanted, sdpa = _case(inputs, getattr(torch, variant.dtype), *shape)
        if short_only and inputs.keys > INTERVALS[variant.dtype]:
            with route.environment(), pytest.raises(FmhaError, match=variant.name):
                _attend(variant, q, k, v)
            continue
        with route.environment():
            ours = _worst(_attend(variant, q, k, v), wanted, inputs.by_column)
        record_property(label, f"{ours:.3g} {sdpa:.3g}")
        if ours > TIMES_SDPA * sdpa:
            too_far.append(f"{label}: {ours:.2g} against {sdpa:.2g}")
    assert not too_far, "; ".join(too_far)


LONG_ROWS = Problem(batch=2, queries=70, keys=LONG, heads=2, kv_heads=1)
long_rows = cases(
    lengths=LONG_ROWS.but(kv_lengths=(LONG - 3, 65_537), causal=True, sinks=True),
    hidden_intervals=LONG_ROWS.but(key_mask="left", output_lse=True, seed=1),
    window_across_an_interval=LONG_ROWS.but(kv_lengths=(131_100, 65_560), window_left=40),
    scored=LONG_ROWS.but(batch=1, softcap=8.0, bias="t", output_lse=True, sinks=True),
)


@long_rows
def test_rows_of_several_accumulation_intervals(route, problem):
    route.check(problem).repeat(times=1)


def test_interval_that_starts_with_hidden_keys(route):
    problem = LONG_ROWS.but(batch=1, queries=128, key_mask="holes", scale=1.0)
    tensors = route.tensors(problem)
    tensors["key_mask"][:, 65_536:65_836] = 0
    route.check(problem, tensors)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("via_gen-bf16_e4m3", None),
        ("via_gen-f16_e2m1", None),
        ("via_decode-f16_e4m3", "1,1"),
        ("via_decode-bf16_e2m1", "1,1"),
    ],
)
def test_long_rows_of_a_quantised_cache(open_route, name, split):
    problem = LONG_ROWS.but(batch=1, queries=8, size=128, output_lse=True)
    open_route(name, split=split).check(problem)


@pytest.mark.parametrize("split", ["1,1", "2,1", "3,2", "2,pair"])
def test_long_rows_beside_short_ones(open_route, split):
    """A block goes on to other sequences after a long one, and shares that with another block."""
    if device_sm() != 90:
        pytest.skip("the wide kernel needs a Hopper GPU")
    route = open_route("via_decode-f16", "fmha_decode_f16_d128_64x64_w12s6o1_scored", split)
    lengths, options = (70_001, 5, 0, 40_000), {"heads": 32, "kv_heads": 1, "output_lse": True}
    problem = Problem(batch=4, queries=4, keys=70_016, kv_lengths=lengths, causal=True, **options)
    route.check(problem).repeat(times=1)
    if "pair" not in split:
        route.check(mixed((3, 1, 2, 1), lengths, PAGE, causal=True, **options))
