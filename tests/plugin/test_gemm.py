"""FmhaBatchedGemm without a GPU: its refusals, what it hands to the kernel, and its plans."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

from tests.fake_gpu import driver, take_calls
from trt_fmha_plugin import InputError, batched_gemm
from trt_fmha_plugin.ops.operators import BATCHED_GEMM, FP8, GEMM_INPUTS, BatchedGemmSpec
from trt_fmha_plugin.runtime import _dlpack, support
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

from .test_attention import driver as cpu_memory  # noqa: F401

B, M, N, K = 3, 130, 260, 400
SHAPES = {"a": (B, M, K), "b": (B, N, K)}
RAGGED = {"a": (M, K), "m_offsets": (B + 1,), "a_layout": "mk", "out_layout": "mn"}

needs_kernels = pytest.mark.skipif(
    all(variant.family != "gemm" for variant in support.variants()), reason="built without SM 90"
)


def node(**changes):
    """Tuples are the shapes of inputs, and the rest are attributes."""
    shapes = {n: x for n, x in (SHAPES | changes).items() if isinstance(x, tuple)}
    attributes = {n: x for n, x in changes.items() if not isinstance(x, tuple | None)}
    return BatchedGemmSpec(inputs=tuple(shapes), **{"out_type": "float16", **attributes}), shapes


def layer_of(spec, shapes, dynamic=False, **types):
    descs = [
        TensorDesc((GEMM_INPUTS | types).get(name, "int32"), (-1,) * len(s) if dynamic else s)
        for name, s in shapes.items()
    ]
    return Layer(BATCHED_GEMM, spec.to_attributes(), descs)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"b": None}, "must hold a and b"),
        ({"c": (1,)}, "'c' is none of a, b"),
        ({"out_type": "float32"}, "give 'float16' or 'bfloat16' or 'e4m3'"),
        ({"a_layout": "bkm"}, "give 'bmk' or 'mbk' or 'mk'"),
        ({"out_layout": "mn"}, "'out_layout' is 'mn': give 'bmn'"),
        ({"a": (M, K)}, "layout 'bmk' needs 3 axes"),
        ({"b": (1, N, K)}, "its b axis must have the other operand's size, 3"),
        ({"b": (B, N, 16)}, "its k axis"),
        ({"a": (B, M, 24), "b": (B, N, 24)}, "positive multiple of 16"),
        ({"a": (B, M, 0), "b": (B, N, 0)}, "positive multiple of 16"),
        ({"a_scale": 0.0}, "'a_scale' is 0: give a positive number"),
        ({"a_scale": 1e-30, "b_scale": 1e-30}, "within the range of FP32"),
        ({"b_scale": (2,)}, r"a scalar, \[1\], or \[3\]"),
        ({"a_block_scales": (B, 2, 4)}, r"must be \[3, 130, 4\], for blocks of 1 x 128"),
        ({"b_block_scales": (B, N, 4)}, r"must be \[3, 3, 4\], for blocks of 128 x 128"),
        ({"output_block_scales": True}, "'e4m3' beside output_block_scales"),
        ({"output_block_scales": True, "out_type": "e4m3", "out_layout": "bnm"}, "along n"),
        ({"m_offsets": (B + 1,)}, "'mk' beside m_offsets"),
        (RAGGED | {"out_layout": "bmn"}, "'mn' or 'nm' beside offsets"),
        (RAGGED | {"m_offsets": (B,)}, r"\[batch \+ 1\], and the batch is 3"),
        (RAGGED | {"m_offsets": (1,), "b": (0, N, K)}, "a batch of at least 1"),
        (RAGGED | {"n_offsets": (B + 1,)}, "not both"),
    ],
)
def test_refusals(changes, reason, dynamic):
    spec, shapes = node(**changes)
    with pytest.raises(InputError, match=reason):
        layer_of(spec, shapes, dynamic).create_context().set_shapes(list(shapes.values()))


@pytest.mark.parametrize(
    ("types", "reason"),
    [({"a": "float16"}, "quantise it to FP8"), ({"a_scale": "float16"}, "cast it to FP32")],
)
def test_wrong_types_are_refused(types, reason):
    with pytest.raises(InputError, match=reason):
        layer_of(*node(a_scale=(1,)), **types)


def test_defaults_agree_with_python():
    spec, shapes = node()
    descs = [TensorDesc(FP8, shape) for shape in shapes.values()]
    fields = Layer(BATCHED_GEMM, {"schema": 1, "out_type": "float16"}, descs).serialized_fields()
    assert BatchedGemmSpec.from_attributes(fields) == spec
    assert set(fields) == {"schema", *(field.name for field in dataclasses.fields(spec))}


@pytest.mark.parametrize("seed", range(30))
def test_output_shapes_follow_dynamic_inputs(seed):
    pytest.importorskip("torch")
    from tests.gemm_problems import random_gemm

    problem = random_gemm(seed, largest=140)
    spec, tensors = problem.build()
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    sizes = {"b": problem.batch, "m": problem.m, "n": problem.n}
    assert layer_of(spec, shapes, dynamic=True).output_descs(list(shapes.values())) == [
        TensorDesc(dtype, spec.shape_of(name, sizes)) for name, dtype in spec.output_types().items()
    ]


class OnGpu:
    """A numpy array that claims to be on a GPU. Bytes pass for FP8."""

    def __init__(self, array):
        self.array, self.shape, self.address = array, array.shape, array.ctypes.data

    def __dlpack_device__(self):
        return _dlpack.CUDA, 0

    def __dlpack__(self, stream=None):
        capsule = self.array.__dlpack__()
        if self.array.dtype == np.uint8:
            _dlpack._capsule_pointer(capsule, b"dltensor").contents.code = _dlpack._E4M3
        return capsule


def array(*shape, dtype=np.uint8, order=None):
    return OnGpu(np.zeros(shape, dtype).transpose(order or range(len(shape))))


def test_transposed_views_are_read_in_place(launches):
    a, b = array(M, B, K, order=(1, 0, 2)), array(N, K)
    scales, each = array(M, B, 4, dtype=np.float32, order=(1, 0, 2)), array(B, dtype=np.float32)
    out = batched_gemm(a, b, a_block_scales=scales, a_scale=0.5, b_scale=each, out_scale=3)
    assert (out.shape, out.dtype) == ((B, M, N), ml_dtypes.bfloat16)
    [launch] = launches()
    shape, buffers = launch["shape"], launch["buffers"]
    assert [shape[name] for name in ("batch", "tokens", "channels", "depth")] == [B, M, N, K]
    assert (shape["activations"], shape["activationScales"]) == ([K, B * K], [4, B * 4])
    assert (shape["weights"], shape["out"], shape["outChannelStride"]) == ([0, K], [M * N, N], 1)
    assert (shape["scale"], shape["factorStrides[1]"]) == (1.5, 1)
    names = ("activations", "weights", "activationScales", "factors[0]", "factors[1]")
    assert [buffers[n] for n in names] == [a.address, b.address, scales.address, 0, each.address]


def test_ragged_n_makes_b_the_activations(launches):
    a, b, offsets = array(B, M, K), array(N, K), array(B + 1, dtype=np.int32)
    scales = array(B, 2, 4, dtype=np.float32)
    out, out_scales = batched_gemm(
        a, b, n_offsets=offsets, a_block_scales=scales, out_layout="nm", output_block_scales=True
    )
    assert (out.shape, out.dtype, out_scales.shape) == ((N, M), ml_dtypes.float8_e4m3fn, (N, 2))
    [launch] = launches()
    shape, buffers = launch["shape"], launch["buffers"]
    assert (shape["tokens"], shape["channels"], shape["weightScales"]) == (N, M, [8, 4])
    assert (shape["out"], shape["outScales"]) == ([0, M], [0, 2])
    names = ("activations", "weights", "weightScales", "offsets")
    assert [buffers[n] for n in names] == [b.address, a.address, scales.address, offsets.address]


def test_an_empty_output_launches_nothing(launches):
    assert batched_gemm(array(B, 0, K), array(B, N, K)).shape == (B, 0, N)
    assert not launches()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"a": np.zeros((M, K))}, "a is not in an NVIDIA GPU's memory"),
        ({"b": None}, "b is None: give a tensor"),
        ({"b": array(N, K, dtype=np.float16)}, "b is float16: give float8_e4m3fn"),
        ({"b": array(K, N, order=(1, 0))}, "b is float8_e4m3fn .* cannot be read in place"),
        ({"m_offsets": array(2, dtype=np.float32)}, "m_offsets is float32: give integers"),
        ({"a_scale": "big"}, "a_scale is a str: give a number"),
        ({"scale": 2.0}, "no input or attribute 'scale'"),
    ],
)
def test_the_function_refuses(launches, changes, reason):
    with pytest.raises(InputError, match=reason):
        batched_gemm(**{"a": array(M, K), "b": array(N, K), **changes})


def plans_of(batch, m, n, k, sm=90):
    return support.gemm_plans(*node(a=(batch, m, k), b=(batch, n, k)), sm=sm)


@needs_kernels
def test_the_cost_model_follows_the_shape():
    few = plans_of(1, 5, 2048, 8192)[0]
    assert (few.variant.rows, few.ranks > 1) == (8, True)
    large = plans_of(1, 12000, 12000, 12000)[0]
    assert (large.variant.rows, large.paired) == (256, True)
    many = plans_of(70000, 8, 128, 512)[0]
    assert (many.ranks, many.blocks) == (1, 2 * 132)


def test_other_gpus_have_no_plan():
    assert plans_of(1, 64, 64, 64, sm=89) == plans_of(1, 64, 64, 64, sm=100) == []


def calls_in_a_capture():
    spec, shapes = node()
    context = layer_of(spec, shapes).create_context()

    def enqueue():
        context.enqueue(list(shapes.values()), [0x10000, 0x20000], [0x30000], 0x1000)

    driver().fakeCapture(0x1000)
    try:
        enqueue()
        take_calls(), driver().fakeTakeTensorMaps()
        enqueue()
        calls, maps = take_calls(), driver().fakeTakeTensorMaps()
        driver().fakeFailLaunches(1)
        with pytest.raises(InputError, match="could not launch"):
            enqueue()
    finally:
        driver().fakeFailLaunches(0)
        driver().fakeCapture(None)
    return [(call["call"], call["stream"]) for call in calls], maps


@needs_kernels
def test_a_repeated_enqueue_is_one_launch_whose_failure_is_reported(on_fake_gpu):
    assert on_fake_gpu(calls_in_a_capture) == ([("launch", 0x1000)], 0)
