"""`--cache-type fp8` takes each pool's scale from Q/DQ nodes or from typical tokens."""

import numpy as np
import onnx
import pytest

from trt_fmha_plugin import InputError, rewrite, verify
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.paged import read_paged
from trt_fmha_plugin.graph.signature import model_inputs
from trt_fmha_plugin.graph.small_floats import FP8, FP8_MAX
from trt_fmha_plugin.runtime.model_cpu import CpuSession

from .checks import HALF, specs
from .paged_steps import worst_error
from .test_cache import ROWS, Decoder

IDS = np.arange(ROWS).reshape(2, -1)
FP8_CACHE = {"cache": "paged", "page_size": 8, "cache_type": "fp8"}


class Rounding(Decoder):
    """Attention reads the cache through Q/DQ nodes."""

    STEPS = (0.02, 0.03)

    def __init__(self):
        super().__init__(opset=21)

    def rounded(self, x, step):
        return self.DequantizeLinear(self.QuantizeLinear(x, step, output_dtype=FP8), step)

    def scores(self, q, k):
        return super().scores(q, self.rounded(k, self.STEPS[0]))

    def weigh(self, scores, v):
        return super().weigh(scores, self.rounded(v, self.STEPS[1]))


def steps(model):
    nodes = [protos.attributes(x) for x in model.graph.node if x.op_type == "FmhaKvAppend"]
    return [node[name] for node in nodes for name in ("k_scale", "v_scale")]


def pool_types(model):
    return {x.dtype.name for x in model_inputs(model) if x.name in read_paged(model).pools}


@pytest.mark.parametrize("cache_type", ["fp8", None])
def test_q_dq_nodes_keep_their_rounding(cache_type):
    source = Rounding().whole()
    fused = rewrite(source, **FP8_CACHE | {"cache_type": cache_type}, strict=True).model
    assert pool_types(fused) == {"float8_e4m3fn" if cache_type else "float16"}
    if cache_type:
        assert steps(fused) == pytest.approx(2 * Rounding.STEPS)
    assert {spec.widening_mib for spec in specs(fused)} == {256 if cache_type else 0}
    verify(source, fused, backend="cpu").check()


def test_calibration_covers_the_largest_value_of_each_cache():
    graph = Decoder()
    source = graph.whole()
    fused = rewrite(source, **FP8_CACHE, calibration={"input_ids": IDS}, strict=True).model
    feed = graph.feed(B=2, S=25, T=25, P=0) | {"input_ids": IDS, "mask": np.ones_like(IDS)}
    results = CpuSession(source).run(feed)
    peaks = [np.abs(results[name]).max() for name in graph.presents]
    # Each step is the least power of two that leaves room for twice the peak.
    assert steps(fused) == list(2 ** np.ceil(np.log2(np.multiply(peaks, 2 / FP8_MAX))))
    assert pool_types(fused) == {"float8_e4m3fn"}
    assert HALF < worst_error(source, fused) < 0.1
    verify(source, fused, backend="cpu").check()


def test_calibration_leaves_out_padding():
    source, ids = Decoder().whole(), np.array([[1, 2, 3]])
    padded = {"input_ids": np.array([[9, 8, 1, 2, 3, 7]]), "mask": np.array([[0, 0, 1, 1, 1, 0]])}
    own, other = (rewrite(source, **FP8_CACHE, calibration=x) for x in ({"input_ids": ids}, padded))
    assert steps(own.model) == steps(other.model)


def test_verify_finds_a_wrong_scale():
    source = Decoder().whole()
    fused = rewrite(source, **FP8_CACHE, calibration={"input_ids": IDS}).model
    node = next(node for node in fused.graph.node if node.op_type == "FmhaKvAppend")
    next(a for a in node.attribute if a.name == "v_scale").f *= 2
    assert not verify(source, fused, backend="cpu").passed


def test_without_scales_it_is_not_paged():
    paging = rewrite(Decoder().whole(), **FP8_CACHE).paging
    assert not paging.done and "--calibration" in paging.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": None}, "give --cache paged"),
        ({"cache_type": "int8"}, "choose 'fp8'"),
        ({"precision": "fp8"}, "computes in 16 bits"),
        ({"calibration": {"ids": IDS}}, "input_ids"),
        ({"calibration": {"input_ids": IDS, "mask": IDS[:1]}}, "differ in batch or length"),
        ({"calibration": {"input_ids": IDS, "mask": 0 * IDS}}, "holds no tokens"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        rewrite(Decoder().whole(), **FP8_CACHE | options)


def test_the_command(cli, tmp_path):
    onnx.save(Decoder().whole(), source := tmp_path / "model.onnx")
    np.savez(tokens := tmp_path / "tokens.npz", input_ids=IDS)
    options = ("--cache", "paged", "--cache-type", "fp8", "--calibration", tokens)
    outcome = cli("rewrite", source, "-o", tmp_path / "paged.onnx", *options)
    assert outcome.status == 0 and "in float8_e4m3fn" in outcome.out
