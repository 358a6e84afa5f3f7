"""Running and comparing engines, on the fake driver and a stand-in for TensorRT's runtime.

An "engine" here is an ONNX file that ONNX Runtime runs. Enumerations and base classes are
TensorRT-RTX's own.
"""

import contextlib
import ctypes
import importlib.util
import io
import shutil
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import pytest

import trt_fmha_plugin
from tests.problems import BF16
from trt_fmha_plugin import InputError, cli
from trt_fmha_plugin.cli.demo import demo_model
from trt_fmha_plugin.graph.onnx_io import save_model
from trt_fmha_plugin.runtime import backends, cuda, engine, engine_api, engine_run, gpu
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.verification import engines

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("tensorrt_rtx") is None, reason="needs the tensorrt-rtx package"
)

TYPES = {"float32": "FLOAT", "bfloat16": "BF16", "int64": "INT64"}
TYPES |= {"float16": "HALF", "int32": "INT32"}


def trt():
    return importlib.import_module("tensorrt_rtx")


class ICudaEngine:
    name, num_optimization_profiles = "", 1

    def __init__(self, data):
        model = trt_fmha_plugin.expand(onnx.load_from_string(data))
        self._session, self._inputs = CpuSession(model), [v.name for v in model.graph.input]
        self._types = {
            v.name: v.type.tensor_type for v in (*model.graph.input, *model.graph.output)
        }
        updates = (node for node in model.graph.node if node.op_type == "TensorScatter")
        self._aliases = {node.output[0]: node.input[0] for node in updates}
        self._error = float(model.doc_string or 0)

    @property
    def num_io_tensors(self):
        return len(self._types)

    def get_tensor_name(self, index):
        return list(self._types)[index]

    def get_tensor_mode(self, name):
        return trt().TensorIOMode.INPUT if name in self._inputs else trt().TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return getattr(trt().DataType, TYPES[self._dtype(name).name])

    def get_tensor_shape(self, name):
        return trt().Dims([axis.dim_value or -1 for axis in self._types[name].shape.dim])

    def get_tensor_location(self, name):
        return trt().TensorLocation.HOST if "shape" in name else trt().TensorLocation.DEVICE

    def get_aliased_input_tensor(self, name):
        return self._aliases.get(name)

    def create_execution_context(self):
        return IExecutionContext(self)

    def _dtype(self, name):
        return onnx.helper.tensor_dtype_to_np_dtype(self._types[name].elem_type)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._shapes, self._addresses, self._allocators = engine, {}, {}, {}
        self._results = None

    def set_input_shape(self, name, shape):
        self._shapes[name], self._results = tuple(shape), None
        return max(shape) <= 512

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator

    def get_tensor_shape(self, name):
        return trt().Dims([1, -1] if name == "found" else self._run()[name].shape)

    def execute_async_v3(self, stream_handle):
        if any(self._addresses[a] != self._addresses[b] for a, b in self._engine._aliases.items()):
            return False
        for name, array in self._run().items():
            if allocator := self._allocators.get(name):
                self._addresses[name] = allocator.reallocate_output_async(
                    name, 0, array.nbytes + 64, 256, stream_handle
                )
                allocator.notify_shape(name, trt().Dims(array.shape))
            if self._engine._error:
                array = array * np.float32(1 + self._engine._error)
            ctypes.memmove(self._addresses[name], array.tobytes(), array.nbytes)
        return stream_handle != 0

    def _run(self):
        def read(name, shape):
            dtype = self._engine._dtype(name)
            data = ctypes.string_at(self._addresses[name], int(np.prod(shape)) * dtype.itemsize)
            return np.frombuffer(data, dtype).reshape(shape)

        if self._results is None:
            feed = {name: read(name, shape) for name, shape in self._shapes.items()}
            self._results = self._engine._session.run(feed)
        return self._results


@contextlib.contextmanager
def stand_in():
    def build_for(feed, source, output, **_):
        return shutil.copy(source, output)

    with (
        mock.patch.object(engine_api, "tensorrt", trt),
        mock.patch.multiple(engine_run, tensorrt=trt, register=lambda: None),
        mock.patch.object(engine_run.polygraphy_trt, "engine_from_bytes", ICudaEngine),
        mock.patch.object(engines, "build_for", build_for),
        mock.patch.object(backends, "build_for", build_for),
    ):
        yield


def missing_in_tensorrt():
    return [
        name
        for kind in (ICudaEngine, IExecutionContext)
        for name in vars(kind)
        if not name.startswith("_") and not hasattr(getattr(trt(), kind.__name__), name)
    ]


def test_the_stand_in_has_only_what_tensorrt_has(on_fake_gpu):
    assert on_fake_gpu(missing_in_tensorrt) == []


def run_engine(path, feed):
    with stand_in():
        return engine_run.Engine(path).run(feed)


def test_bf16_shape_tensors_and_shapes_that_depend_on_values(on_fake_gpu, tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 17]>
        all (bfloat16[n] x, int64[2] shape) => (bfloat16[a, b] y, int64[1, m] found) {
            y = Reshape(x, shape)
            found = NonZero(x)
        }"""
    save_model(onnx.parser.parse_model(text), tmp_path / "x.engine")
    x = np.array([0, 1.5, 0, 0, -3, 7], BF16)

    results = on_fake_gpu(run_engine, tmp_path / "x.engine", {"x": x, "shape": [3, 2]})

    assert results["y"].dtype == BF16
    assert results["y"].tolist() == x.reshape(3, 2).tolist()
    assert results["found"].tolist() == [[1, 4, 5]]
    with pytest.raises(InputError, match="'x' does not fit"):
        on_fake_gpu(run_engine, tmp_path / "x.engine", {"x": np.ones(513), "shape": [1, 513]})


def test_an_updated_cache_shares_the_address_of_its_input(on_fake_gpu, tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 24]>
        update (float[1, 1, 4, 1] cache, float[1, 1, n, 1] new, int64[1] start)
            => (float[1, 1, 4, 1] updated) { updated = TensorScatter(cache, new, start) }"""
    save_model(onnx.parser.parse_model(text), tmp_path / "x.engine")
    cache = np.arange(4, dtype=np.float32).reshape(1, 1, 4, 1)
    feed = {"cache": cache, "new": np.full((1, 1, 2, 1), 7), "start": [1]}
    results = on_fake_gpu(run_engine, tmp_path / "x.engine", feed)
    assert results["updated"].ravel().tolist() == [0, 7, 7, 3]


def run_on_an_older_release(path, feed):
    method = ICudaEngine.get_aliased_input_tensor
    del ICudaEngine.get_aliased_input_tensor
    try:
        return run_engine(path, feed)
    finally:
        ICudaEngine.get_aliased_input_tensor = method


def test_a_release_that_reports_no_aliases(on_fake_gpu, tmp_path):
    text = '<ir_version: 10, opset_import: ["" : 17]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    save_model(onnx.parser.parse_model(text), tmp_path / "x.engine")
    assert on_fake_gpu(run_on_an_older_release, tmp_path / "x.engine", {"x": [2]})["y"] == [-2]


def verify_in_engines(error):
    fused = trt_fmha_plugin.rewrite(demo_model()).model
    fused.doc_string = str(error)
    with stand_in():
        result = trt_fmha_plugin.verify(demo_model(), fused, shapes="*:2x9")
    return result.backend, result.passed


@pytest.mark.parametrize("error", [0, 0.05])
def test_verify_prefers_an_engine_and_judges_it(on_fake_gpu, error):
    assert on_fake_gpu(verify_in_engines, error) == ("tensorrt", error == 0)


def command(*arguments):
    text = io.StringIO()
    with stand_in(), contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        try:
            cli.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            return stop.code, text.getvalue()


@pytest.mark.parametrize(("error", "status"), [(0, 0), (0.05, 1)])
def test_compare_reports_and_judges(on_fake_gpu, tmp_path, error, status):
    save_model(demo_model(), tmp_path / "a.onnx")
    fused = trt_fmha_plugin.rewrite(demo_model()).model
    fused.doc_string = str(error)
    save_model(fused, tmp_path / "b.onnx")

    found, text = on_fake_gpu(
        command, "compare", tmp_path / "a.onnx", tmp_path / "b.onnx", "--shapes", "*:2x9"
    )

    assert found == status, text
    assert all(part in text for part in ("GPU: Fake", "input_ids:2x9", "0.1000", "1.00x"))
    assert ("'hidden_states' of the fused engine is off by 0.05" in text) == bool(status)
    assert str(tmp_path) not in text


def on_old_machine(part, *arguments):
    call = cuda.call

    def old_driver(function, *others):
        return 11080 if function == "cuDriverGetVersion" else call(function, *others)

    with (
        mock.patch.object(cuda, "call", old_driver)
        if part == "driver"
        else mock.patch.object(gpu.Gpu, "at", lambda index: gpu.Gpu("V100", 70)),
        mock.patch.object(engine, "tensorrt", trt),
    ):
        return command(*arguments)


@pytest.mark.parametrize(
    ("part", "remedy"), [("driver", "need {} or later"), ("GPU", "SM 75 or later")]
)
def test_an_old_machine_verifies_on_the_cpu_and_builds_nothing(on_fake_gpu, tmp_path, part, remedy):
    remedy = remedy.format(gpu.least_driver()[1])
    status, text = on_fake_gpu(on_old_machine, part, "demo", "--keep", tmp_path)
    assert status == 0, text
    assert "Back end: cpu" in text and remedy in text
    assert remedy in on_fake_gpu(on_old_machine, part, "doctor")[1]
    original, fused = tmp_path / "model.onnx", tmp_path / "fused.onnx"
    for arguments in (("build", fused, "-o", tmp_path / "x.engine"), ("compare", original, fused)):
        status, text = on_fake_gpu(on_old_machine, part, *arguments)
        assert status == 2 and remedy in text


def on_sm(sm, *arguments):
    with mock.patch.object(gpu.Gpu, "at", lambda index: gpu.Gpu("Card", sm)):
        return command(*arguments)


@pytest.mark.parametrize("sm", [90, 100, 120])
def test_later_gpus_are_told_to_compare(on_fake_gpu, tmp_path, sm):
    original, fused = tmp_path / "model.onnx", tmp_path / "fused.onnx"
    save_model(demo_model(), original)
    trt_fmha_plugin.rewrite(original, fused)
    dry_run = ("-o", tmp_path / "x.engine", "--dry-run")
    for arguments, count in (
        (["doctor"], int(sm >= 100)),
        (["build", fused, *dry_run], int(sm >= 100)),
        (["build", original, *dry_run], 0),
    ):
        status, text = on_fake_gpu(on_sm, sm, *arguments)
        assert status == 0, text
        assert text.count("mma.sync") == text.count("'trt-fmha compare'") == count
