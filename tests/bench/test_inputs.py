"""Every form of a workload is a valid node, and stands for the same 16-bit problem."""

import pytest

from trt_fmha_plugin.bench.workloads import Workload, in_types
from trt_fmha_plugin.ops.forms import FORMS
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

torch = pytest.importorskip("torch")

from trt_fmha_plugin.bench.inputs import Inputs, UnsupportedError  # noqa: E402
from trt_fmha_plugin.bench.packed_inputs import PackedInputs  # noqa: E402

SIZES = {"name": "a", "batch": 2, "kv_len": 200, "q_heads": 4, "kv_heads": 2, "head_dim": 128}
CONTEXT = Workload(**SIZES, q_len=40, padded=True, bias=True)
DECODE = Workload(**SIZES, q_len=1, group="decode")
MLA = Workload(**SIZES, q_len=1, group="mla", v_dim=64)


def inputs_of(workload, dtype, outliers=False):
    [typed] = in_types(workload, [dtype], page_size=16)
    return Inputs(typed, 0.0, outliers, "cpu")


def exact_output(inputs):
    [(rows, expected)] = inputs._checks
    out = inputs.outputs()[0].zero_()
    out[:, rows] = (expected.out.round() if out.dtype == torch.int8 else expected.out).to(out.dtype)
    return out


@pytest.mark.parametrize(
    ("workload", "dtype"),
    [(CONTEXT, dtype) for dtype in FORMS]
    + [(w, dtype) for w in (DECODE, MLA) for dtype in ("e4m3", "e4m3-cache", "e2m1-cache")]
    + [(DECODE, "on-the-fly")],
)
def test_form(workload, dtype):
    inputs = inputs_of(workload, dtype)
    tensors = inputs.tensors(*inputs.caches[-1]).values()
    assert all(tensor.is_contiguous() for tensor in tensors)
    descs = [TensorDesc(str(t.dtype).removeprefix("torch."), tuple(t.shape)) for t in tensors]
    layer = Layer("FmhaAttention", inputs.spec.to_attributes(), descs)
    out = exact_output(inputs)
    assert layer.output_descs([desc.shape for desc in descs]) == [
        TensorDesc(str(out.dtype).removeprefix("torch."), tuple(out.shape))
    ]
    assert inputs.error(out, gain=1) <= 1 < inputs.error(out.roll(1, 2), gain=1)
    stored, original = inputs.accuracy(out)
    assert stored < 2e-2
    assert (original == stored) if dtype in ("bf16", "fp16") else (stored < original < 0.2)


def test_packed_sequences_attend_to_themselves():
    workload = Workload(**SIZES | {"batch": 9}, q_len=200, mean_len=50, packed=True, dtype="fp16")
    inputs = PackedInputs(workload, "cpu")
    tensors = inputs.tensors(*inputs.caches[0])
    descs = [
        TensorDesc(str(t.dtype).removeprefix("torch."), tuple(t.shape)) for t in tensors.values()
    ]
    layer = Layer("FmhaAttention", inputs.spec.to_attributes(), descs)
    [out] = layer.output_descs([desc.shape for desc in descs])
    assert (1, *out.shape) == inputs.outputs()[0].shape
    lengths = tensors["q_offsets"].diff()
    assert lengths.float().mean() == pytest.approx(50, abs=1)

    q, k, v = tensors["qkv"].double().view(1, -1, 8, 128).transpose(1, 2).split([4, 2, 2], 1)
    sequence = torch.arange(9).repeat_interleave(lengths)

    def error(mask):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return inputs.error(out.transpose(1, 2).half(), gain=1)

    assert error(sequence == sequence[:, None]) <= 1 < error(None)


def test_outliers_hurt_per_tensor_scales_most():
    errors = {}
    for dtype in ("e4m3", "on-the-fly"):
        inputs = inputs_of(CONTEXT, dtype, outliers=True)
        errors[dtype] = inputs.accuracy(exact_output(inputs))[1]
    assert errors["on-the-fly"] < errors["e4m3"] / 3


def test_a_size_that_the_form_lacks_is_named():
    with pytest.raises(UnsupportedError, match="multiples of 64"):
        inputs_of(Workload(**SIZES | {"head_dim": 80}, q_len=1), "e2m1-cache")


def test_copies_of_a_mostly_empty_cache_fit_the_memory(monkeypatch):
    sizes = {"batch": 8, "q_len": 1, "kv_len": 4096, "q_heads": 1, "kv_heads": 1, "head_dim": 64}
    workload = Workload(name="uneven", group="decode", dtype="bf16", uneven=True, **sizes)
    monkeypatch.setattr("trt_fmha_plugin.bench.inputs._CACHE_SHARE", 2**9)
    caches = Inputs(workload, 0.0, False, "cpu").caches
    assert sum(k.nbytes + v.nbytes for k, v in caches) == 2**34 // 2**9
