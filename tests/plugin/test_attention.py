"""attention() on arrays in CPU memory that claim to be on a GPU, with the launches recorded."""

import ctypes
import gc
import itertools
import weakref
from unittest import mock

import numpy as np
import pytest

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.runtime import _dlpack, _frameworks, _launch, cuda
from trt_fmha_plugin.runtime.attention import attention
from trt_fmha_plugin.runtime.kv_cache import kv_append

B, S, T, H, D = 2, 5, 7, 4, 16


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    """Replaces the driver with CPU memory. Yields the live allocations."""
    memory = {}

    def call(function, *arguments):
        if function == "cuMemAlloc":
            block = np.zeros(arguments[0], np.uint8)
            memory[block.ctypes.data] = block
            return block.ctypes.data
        if function == "cuMemFree":
            del memory[arguments[0]]
        if function.startswith("cuMemcpy"):
            ctypes.memmove(*arguments)
        return 0

    monkeypatch.setattr(cuda, "call", call)
    monkeypatch.setattr(cuda, "driver", mock.Mock())
    cuda._primary_context.cache_clear()
    _launch._context.cache_clear()
    yield memory
    gc.collect()
    cuda._primary_context.cache_clear()
    _launch._context.cache_clear()


class OnGpu:
    def __init__(self, array, device=0):
        self.array, self.device, self.streams = array, device, []

    def __dlpack_device__(self):
        return _dlpack.CUDA, self.device

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return self.array.__dlpack__()


def half(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float16)


def plain():
    return [OnGpu(half(B, S, H, D)), OnGpu(half(B, T, H, D)), OnGpu(half(B, T, H, D))]


def assert_read_in_place(launch, q, k, v):
    for name, array in zip("qkv", (q, k, v), strict=True):
        batch, head, token = launch["shape"][name]
        assert launch["buffers"][name] == array.ctypes.data
        strides = [batch, token, head, 1][-array.ndim :]
        assert all(
            n == 1 or 2 * got == wanted
            for n, got, wanted in zip(array.shape, strides, array.strides, strict=True)
        )


def test_defaults(launches):
    q, k, v = OnGpu(half(B, S, H, D)), OnGpu(half(B, T, 2, D)), OnGpu(half(B, T, 2, 8))
    out = attention(q, k, v)
    (launch,) = launches()
    assert (out.shape, out.dtype, out.pointer) == (
        (B, S, H, 8),
        np.float16,
        launch["buffers"]["out"],
    )
    assert (
        launch["shape"].items()
        >= {
            "batch": B,
            "qLen": S,
            "kvLen": T,
            "heads": H,
            "kvHeads": 2,
            "scale": 0.25,
            "windowLeft": -1,
            "windowRight": -1,
            "out": [S * H * 8, 8, H * 8],
        }.items()
    )
    assert (launch["stream"], q.streams) == (0, [_dlpack.LEGACY_STREAM])


def test_options(launches):
    q, k, v = (OnGpu(x.array.astype(np.int8)) for x in plain())
    options = {"window_left": 3, "window_right": 2, "chunk_size": 4, "softcap": 9, "scale": 2}
    _, lse = attention(
        q,
        k,
        v,
        **options,
        alignment="top_left",
        prob_scale=0.5,
        out_scale=3,
        output_lse=True,
        stream=42,
    )
    (launch,) = launches()
    assert (
        launch["shape"].items()
        >= {
            "windowLeft": 3,
            "windowRight": 2,
            "chunkSize": 4,
            "softcap": 9,
            "scale": 2,
            "bottomRight": 0,
            "probScale": 0.5,
            "outScale": 3,
        }.items()
    )
    assert (lse.shape, lse.dtype, lse.pointer) == ((B, H, S), np.float32, launch["buffers"]["lse"])
    assert (launch["stream"], v.streams) == (42, [42])


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_transposed_views_are_read_in_place(launches, order):
    axes = (*order, 3)
    views = [x.array.transpose(axes).copy().transpose(np.argsort(axes)) for x in plain()]
    attention(*map(OnGpu, views))
    assert_read_in_place(*launches(), *views)


@pytest.mark.parametrize("axis", range(4))
def test_stacked_parts_are_read_in_place(launches, axis):
    parts = np.moveaxis(np.stack([half(B, S, H, D)] * 3, axis), axis, 0)
    attention(*map(OnGpu, parts))
    assert_read_in_place(*launches(), *parts)
    q, kv = half(B, 1, H, D), np.moveaxis(np.stack([half(B, T, 2, D)] * 2, axis), axis, 0)
    attention(OnGpu(q), *map(OnGpu, kv))
    assert_read_in_place(*launches(), q, *kv)


@pytest.mark.parametrize("ragged", [False, True])
def test_slices_of_a_projection_are_read_in_place(launches, ragged):
    tokens = (S,) if ragged else (B, S)
    pieces = np.split(half(*tokens, H * D + 2 * D + 2 * 8), [H * D, H * D + 2 * D], axis=-1)
    parts = [
        piece.reshape(*tokens, heads, -1) for piece, heads in zip(pieces, (H, 2, 2), strict=True)
    ]
    offsets = OnGpu(np.array([0, 2, S], np.int32)) if ragged else None
    out = attention(*map(OnGpu, parts), q_offsets=offsets)
    assert out.shape == (*tokens, H, 8)
    assert_read_in_place(*launches(), *parts)


@pytest.mark.parametrize(
    "views",
    [
        lambda: half(3, B, 2 * S, H, D)[:, :, :S],
        lambda: half(3, B, S, H, 2 * D)[..., ::2],
        lambda: half(3, B, S, H, D)[:, :, ::-1],
        lambda: np.moveaxis(half(B, S, 3, H, D), 2, 0)[::-1],
        lambda: np.moveaxis(half(B, S, 4, H, D), 2, 0)[:3],
        lambda: half(3 * B * S * H * D + 1)[1:].reshape(3, B, S, H, D),
    ],
)
def test_other_views_are_refused(launches, views):
    with pytest.raises(InputError, match="cannot be read in place"):
        attention(*map(OnGpu, views()))
    assert launches() == []


def test_a_mask_is_packed_first(launches):
    mask, bias = np.ones((S, T), np.int32), half(H, 1, T)
    expanded = np.lib.stride_tricks.as_strided(bias, (B, H, S, T), (0, 2 * T, 0, 2))
    attention(*plain(), mask=OnGpu(mask), bias=OnGpu(expanded))
    packing, launch = launches()
    assert (
        packing.items() >= {"mask": mask.ctypes.data, "matrices": 1, "rows": S, "keys": T}.items()
    )
    assert (
        launch["buffers"].items()
        >= {
            "maskBits": packing["bits"],
            "maskTiles": packing["tiles"],
            "bias": bias.ctypes.data,
        }.items()
    )
    assert (launch["shape"]["bias"], launch["shape"]["biasType"]) == ([0, T, 0], 1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mask": OnGpu(np.ones((S, T + 1), np.int32))}, "last axis must be 7"),
        ({"mask": OnGpu(np.ones((S + 1, T), np.int32))}, "'mask_bits' has the shape"),
        ({"mask": OnGpu(np.zeros((S, T), np.float32))}, "'bias' is additive"),
        ({"bias": OnGpu(np.zeros((S, T), bool))}, "'mask' is on/off"),
        ({"kv_lengths": OnGpu(np.ones(B, np.int64))}, "contiguous int32 copy"),
        ({"kv_lengths": OnGpu(np.ones(B + 1, np.int32))}, "'kv_lengths' has the shape"),
        ({"kv_lengths": [1, 2]}, "is a list"),
        ({"sinks": np.ones(H, np.float32)}, "not in an NVIDIA GPU's memory"),
        ({"sinks": OnGpu(np.ones(H, np.float32), device=1)}, "on GPU 1"),
        ({"q_offsets": OnGpu(np.ones(2, np.int32))}, r"give \[S, H, D\]"),
        ({"window_left": 1.5}, "give an integer"),
        ({"alignment": "top"}, "bottom_right or top_left"),
    ],
)
def test_wrong_options(launches, options, reason):
    with pytest.raises(InputError, match=reason):
        attention(*plain(), **options)


def test_wrong_types_and_shapes(launches):
    q, k, v = plain()
    with pytest.raises(InputError, match="cast all three"):
        attention(q, k, OnGpu(v.array.astype(np.float32)))
    with pytest.raises(InputError, match="have the shapes"):
        attention(q, k, q)
    with pytest.raises(InputError, match="INT8 needs 'scale'"):
        attention(*(OnGpu(x.array.astype(np.int8)) for x in (q, k, v)))


def test_a_context_serves_every_shape_of_one_stream_and_kernel_choice(launches, monkeypatch):
    q, k, v = plain()
    attention(q, k, v)
    attention(k, q, q)
    assert _launch._context.cache_info().currsize == 1
    attention(q, k, v, stream=5)
    monkeypatch.setenv("TRT_FMHA_FAMILY", "bert")
    attention(q, k, v)
    assert _launch._context.cache_info().currsize == 3
    assert [launch["shape"]["qLen"] for launch in launches()] == [S, T, S, S]


def test_torch_tensors_are_copied_where_needed(launches, monkeypatch):
    torch = pytest.importorskip("torch")
    made = {}

    class OnCpu(_frameworks.Torch):
        def __init__(self, q, *_):
            self._torch, self._torch_device, self.device, self.stream = torch, q.device, 0, 5

        def empty(self, shape, dtype):
            view = super().empty(shape, dtype)
            made[view.pointer] = view.owner
            return view

    monkeypatch.setattr(_frameworks, "Torch", OnCpu)
    q, cache = torch.from_numpy(half(B, S, H, D)), torch.from_numpy(half(B, T + 2, 2, D))
    k, v = cache[:, 1:-1], cache[:, 2:]
    rows = torch.arange(S)[:, None] > 1
    bias = torch.from_numpy(half(H, S, 2 * T)).double()[..., 1::2].requires_grad_()
    key_mask = torch.tensor([1, 0, 2**32, 1, 1, 1, 0]).expand(B, T)

    out = attention(
        q, k, v, mask=rows, key_mask=key_mask, bias=bias, kv_lengths=torch.tensor([3, 2**33])
    )

    packing, launch = launches()
    given = {name: made.get(address) for name, address in launch["buffers"].items()}
    assert (launch["buffers"]["q"], launch["stream"]) == (q.data_ptr(), 5)
    assert given["out"] is out
    assert torch.equal(given["k"], k) and torch.equal(given["v"], v)
    assert torch.equal(given["bias"], bias.float()[None])
    assert torch.equal(made[packing["mask"]], rows.int().expand(1, 1, S, T))
    assert given["keyMask"].tolist() == [[1, 0, 1, 1, 1, 1, 0]]
    assert given["kvLengths"].tolist() == [3, 2**31 - 1]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "float32", "float8_e4m3fn"])
@pytest.mark.parametrize("shape", [(2, 3), (0, 3), ()])
def test_device_arrays(driver, dtype, shape):
    source = np.arange(np.prod(shape)).reshape(shape).astype(dtype).T
    array = cuda.DeviceArray.from_numpy(source)
    assert np.array_equal(array.to_numpy(), source)
    view, pointer, alive = (
        _dlpack.read_capsule(array.__dlpack__()),
        array.pointer,
        weakref.ref(array),
    )
    del array
    assert (view.pointer, view.dtype, view.shape) == (pointer, dtype, source.shape)
    assert alive() and pointer in driver
    del view
    assert not driver


def test_v_inside_k_is_read_in_place(launches):
    q, k = half(B, S, H, 576), half(B, T, 1, 576)
    assert attention(OnGpu(q), OnGpu(k), OnGpu(k[..., :512])).shape == (B, S, H, 512)
    assert_read_in_place(*launches(), q, k, k[..., :512])


@pytest.mark.parametrize("packed", [False, True])
def test_kv_append_reaches_both_caches(launches, packed):
    pool = half(9, 2, H, 8, D) if packed else half(2, 9, H, 8, D).swapaxes(0, 1)
    caches, fresh = pool.transpose(1, 0, 3, 2, 4), half(2, B, S, H, D)
    lengths, table = np.zeros(B, np.int32), np.zeros((B, 3), np.int32)
    kv_append(*map(OnGpu, (*caches, *fresh, lengths)), page_table=OnGpu(table))
    [launch] = launches()
    assert (launch["batch"], launch["tokens"], launch["capacity"]) == (B, S, 24)
    for part, cache, tokens in zip((launch["k"], launch["v"]), caches, fresh, strict=True):
        assert (part["cache"], part["tokens"]) == (cache.ctypes.data, tokens.ctypes.data)
        for name, array in (("to", cache), ("from", tokens)):
            assert part[name] == [array.strides[axis] for axis in (0, 2, 1)]
