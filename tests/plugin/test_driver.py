"""What the plugin and its Python binding ask of the CUDA driver, seen through a fake one."""

import contextlib
import gc
import os
import re
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx_graphsurgeon as gs
import pytest

from tests.fake_gpu import driver, take_calls, take_launches
from tests.graph.test_plugin_nodes import NODES
from trt_fmha_plugin import InputError, attention, graphsurgeon
from trt_fmha_plugin.cli import doctor
from trt_fmha_plugin.ops.operators import ATTENTION, FP8, PACK_MASK, common_attributes
from trt_fmha_plugin.runtime import _frameworks, cuda, gpu, support
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

from .nodes import spec_of

# More causal tiles than multiprocessors, so that the gen kernel draws them from a counter.
SHAPE = (64, 256, 4, 64)
SPEC = spec_of(num_kv_heads=4, v_head_size=64, causal=True)
STREAM, OTHER_STREAM = 0x1000, 0x2000


@pytest.fixture(autouse=True)
def _needs_gen_kernels():
    if not any(variant.family == "gen" for variant in support.variants()):
        pytest.skip("the library was built without SM 90")


def new_layer():
    return Layer(ATTENTION, SPEC.to_attributes(), [TensorDesc("float16", (-1,) * 4)] * 3)


def enqueue(context, stream=STREAM, shape=SHAPE):
    context.enqueue([shape] * 3, [0x10000] * 3, [0x20000], stream)


def first_calls_on_two_gpus():
    layer, barrier = new_layer(), threading.Barrier(2)

    def first_call(device):
        with cuda.on_device(device):
            barrier.wait()
            enqueue(layer.create_context())

    for device in (0, 1):
        driver().fakeReset(device)
    take_calls()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(first_call, (0, 1)))
    return take_launches()


def test_each_cuda_context_gets_its_own_kernels(on_fake_gpu):
    """A factory shared by the process gave invalid handles (FasterTransformer issue 252)."""
    launches = on_fake_gpu(first_calls_on_two_gpus) + on_fake_gpu(first_calls_on_two_gpus)
    assert len({launch["context"] for launch in launches}) == len(launches) == 4


ONE_OF_EACH = ("offsets", "mask", "FP4 cache", "gemm")


def fixed_layer(name):
    spec, tensors = NODES[name]
    if spec is None:
        return Layer(PACK_MASK, common_attributes(), tensors)
    return Layer(spec.op_type, spec.to_attributes(), tensors)


def launches_from_a_new_thread(name, streams):
    """The CUDA context of each launch, and the one that the thread is left with."""
    cuda.ensure_context()
    layer = fixed_layer(name)
    context, shapes = layer.create_context(), [tensor.shape for tensor in layer.inputs]
    buffers = [
        cuda.DeviceArray(x.shape, x.dtype) for x in (*layer.inputs, *layer.output_descs(shapes))
    ]
    addresses, count = [buffer.pointer for buffer in buffers], len(shapes)

    def launch():
        for stream in streams:
            context.enqueue(shapes, addresses[:count], addresses[count:], stream)
        return int(cuda.call("cuCtxGetCurrent"))

    take_calls()
    with ThreadPoolExecutor(1) as pool:
        left = pool.submit(launch).result()
    launch()
    return [launch["context"] for launch in take_launches()], left


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_only_a_thread_without_a_context_borrows_that_of_the_stream(on_fake_gpu, name):
    streams = (STREAM, STREAM + 1)  # of two GPUs
    (first, second, *own), left = on_fake_gpu(launches_from_a_new_thread, name, streams)
    assert first != second
    assert own == [first, first]
    assert left == 0


def test_the_default_stream_needs_a_context(on_fake_gpu):
    with pytest.raises(InputError, match="call cudaSetDevice"):
        on_fake_gpu(launches_from_a_new_thread, "mask", [0])


@contextlib.contextmanager
def another_machine(sm, loads_fail=False, version=13000):
    cuda.ensure_context()
    driver().fakeSetSm(sm)
    driver().fakeFailLoads(loads_fail)
    driver().fakeSetCuda(version)
    driver().fakeReset(0)
    try:
        yield
    finally:
        driver().fakeSetSm(90)
        driver().fakeFailLoads(False)
        driver().fakeSetCuda(13000)
        driver().fakeReset(0)


def build_on(name, *machine):
    with another_machine(*machine):
        fixed_layer(name)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_build_fails_without_a_kernel_or_with_an_old_driver(on_fake_gpu, name):
    on_fake_gpu(build_on, name, 90)
    with pytest.raises(InputError, match=r"no .*kernel runs .*on SM 70"):
        on_fake_gpu(build_on, name, 70)
    with pytest.raises(InputError, match=r"could not load fmha_.*error 200"):
        on_fake_gpu(build_on, name, 90, True)
    version, driver_name = gpu.least_driver()
    on_fake_gpu(build_on, name, 90, False, version)
    with pytest.raises(InputError, match=f"supports CUDA 11.8, .* {re.escape(driver_name)}"):
        on_fake_gpu(build_on, name, 90, False, 11080)


def gemm_node_on_ampere():
    graph = gs.Graph()
    with another_machine(80):
        graphsurgeon.batched_gemm(graph, *(gs.Variable(x, np.dtype(FP8), (2, 8, 32)) for x in "ab"))
    return len(graph.nodes)


def test_a_model_may_be_written_for_another_gpu(on_fake_gpu):
    with pytest.raises(InputError, match="needs SM 90"):
        on_fake_gpu(build_on, "gemm", 80)
    assert on_fake_gpu(gemm_node_on_ampere) == 1


def calls_of_a_capture():
    driver().fakeReset(0)
    context = new_layer().create_context()
    driver().fakeCapture(STREAM)
    try:
        enqueue(context)
        take_calls()
        enqueue(context)
        enqueue(context, shape=(63, *SHAPE[1:]))
    finally:
        driver().fakeCapture(None)
    return take_calls()


def test_enqueue_only_launches_and_may_be_captured_cold(on_fake_gpu):
    """Other work on other streams broke graph capture (NVIDIA/TensorRT issue 802)."""
    calls = on_fake_gpu(calls_of_a_capture)
    assert [(call["call"], call.get("stream")) for call in calls] == [("launch", STREAM)] * 2


def work_of_enqueues():
    """The plans made and the tensor maps encoded by each call."""
    with mock.patch.dict(os.environ, TRT_FMHA_LOG="debug", TRT_FMHA_FAMILY="gen"):
        context = new_layer().create_context()

    def work(shape, address):
        driver().fakeTakeTensorMaps()
        with tempfile.TemporaryFile() as log, open(os.dup(2)) as stderr:
            os.dup2(log.fileno(), 2)
            try:
                context.enqueue([shape] * 3, [address] * 3, [0x20000], STREAM)
            finally:
                os.dup2(stderr.fileno(), 2)
            log.seek(0)
            return len(log.readlines()), driver().fakeTakeTensorMaps() > 0

    other = (63, *SHAPE[1:])
    calls = [(SHAPE, 0x10000)] * 2 + [(SHAPE, 0x30000)] * 2 + [(other, 0x30000)] * 2
    return [work(*call) for call in calls]


def test_enqueue_repeats_no_work(on_fake_gpu):
    """New addresses need new tensor maps, and new shapes also a plan."""
    works = on_fake_gpu(work_of_enqueues)
    assert works[::2] == [(1, True), (0, True), (1, True)]
    assert works[1::2] == [(0, False)] * 3


def failing_launch():
    driver().fakeFailLaunches(1)
    try:
        enqueue(new_layer().create_context())
    finally:
        driver().fakeFailLaunches(0)


def test_a_failed_launch_fails_enqueue(on_fake_gpu):
    """A failure that only printed left wrong results (FlashInfer issue 3125)."""
    with pytest.raises(InputError, match=r"could not launch a kernel.*719"):
        on_fake_gpu(failing_launch)


def calls_of_cycles(count):
    """The workspace is the caller's, as in TensorRT."""
    enqueue(new_layer().create_context())
    take_calls()
    for _ in range(count):
        enqueue(new_layer().create_context(own_workspace=False))
    return [call["call"] for call in take_calls()]


def test_cycles_of_creation_take_nothing_from_the_gpu(on_fake_gpu):
    assert on_fake_gpu(calls_of_cycles, 1000) == ["launch"] * 1000


def copies_through_a_context():
    gc.collect()
    array = np.random.default_rng(0).standard_normal((1, 5, 4, 64)).astype(np.float16)
    context = new_layer().create_context()
    before = driver().fakeAllocations()
    (out,) = context.run([array] * 3)
    copy = cuda.DeviceArray.from_numpy(array[:, ::2]).to_numpy()
    np.testing.assert_array_equal(copy, array[:, ::2])
    return out.shape, out.dtype, driver().fakeAllocations() - before


def test_run_frees_its_device_arrays(on_fake_gpu):
    assert on_fake_gpu(copies_through_a_context) == ((1, 5, 4, 64), np.float16, 0)


class Asynchronous(_frameworks.Framework):
    """Like torch, it can be captured."""

    is_capturing = _frameworks.Torch.is_capturing

    def view(self, name, array):
        return _frameworks._dlpack.read_capsule(array.__dlpack__(stream=-1))

    def empty(self, shape, dtype):
        return _frameworks.View(0x20000, dtype, 2, shape, (), None)

    def finish(self, outputs):
        return outputs


def counters_of_attention():
    q = cuda.DeviceArray(SHAPE, "float16")

    def counter(stream):
        attention(q, q, q, causal=True, stream=stream)
        return take_launches()[-1]["counter"]

    with mock.patch.dict(os.environ, TRT_FMHA_FAMILY="gen"), ThreadPoolExecutor(1) as pool:
        first = counter(STREAM)
        others = [counter(OTHER_STREAM), pool.submit(counter, STREAM).result()]
        driver().fakeCapture(STREAM)
        try:
            with mock.patch.object(_frameworks, "Framework", Asynchronous):
                others += [counter(STREAM), counter(STREAM)]
        finally:
            driver().fakeCapture(None)
        return first, others, counter(STREAM)


def test_attention_shares_no_counter_between_streams_threads_or_graphs(on_fake_gpu):
    first, others, again = on_fake_gpu(counters_of_attention)
    assert first == again
    assert len({0, first, *others}) == 6


def capture_without_torch():
    q = cuda.DeviceArray(SHAPE, "float16")
    driver().fakeCapture(STREAM)
    try:
        with mock.patch.object(_frameworks.Framework, "view", Asynchronous.view):
            attention(q, q, q, stream=STREAM)
    finally:
        driver().fakeCapture(None)


def test_only_torch_tensors_may_be_captured(on_fake_gpu):
    with pytest.raises(InputError, match="torch tensors only"):
        on_fake_gpu(capture_without_torch)


def test_doctor_names_the_gpu_and_the_driver(on_fake_gpu):
    details = {entry.subject: entry.detail for entry in on_fake_gpu(doctor.examine)}
    assert details["Driver"] == "supports CUDA 13.0"
    assert details["GPU"].count("Fake (SM 90, kernels: bert, decode, gen)") == 2


def calls_for_few_queries(keys):
    shapes = [(1, 256, 4, 64), *[(1, keys, 4, 64)] * 2]
    context = new_layer().create_context(own_workspace=False)
    take_calls()
    context.enqueue(shapes, [0x10000] * 3, [0x20000], STREAM, 1 << 40)
    return [launch["kernel"] for launch in take_launches()]


def test_kv_splits_are_merged_by_a_second_launch(on_fake_gpu):
    first, second = on_fake_gpu(calls_for_few_queries, 200_000)
    assert first.startswith("fmha_gen")
    assert second == "fmha_combine"
    assert len(on_fake_gpu(calls_for_few_queries, 512)) == 1
