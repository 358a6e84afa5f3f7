"""Engine builds: with TensorRT-RTX, which needs no GPU, and with TensorRT where it exists."""

import dataclasses
import importlib.util
import multiprocessing
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import onnx.parser
import pytest
from onnx import helper
from polygraphy.backend.trt import Profile
from polygraphy.logger import G_LOGGER

import trt_fmha_plugin
from tests import corpus, problems
from tests.problems import model_of, value
from trt_fmha_plugin import InputError, UnavailableError, library_path
from trt_fmha_plugin.cli.demo import demo_model
from trt_fmha_plugin.graph.onnx_io import save_model
from trt_fmha_plugin.graph.signature import Sizes, choose_shapes, model_inputs
from trt_fmha_plugin.runtime import cuda
from trt_fmha_plugin.runtime.conversion import convert_precision
from trt_fmha_plugin.runtime.engine import build_engine, build_for, plan_build
from trt_fmha_plugin.runtime.engine_api import explained
from trt_fmha_plugin.runtime.engine_run import Engine, is_engine

HAS_TENSORRT = importlib.util.find_spec("tensorrt") is not None
needs_gpu = pytest.mark.skipif(not cuda.gpu_available(), reason="needs a GPU")
needs_tensorrt = pytest.mark.skipif(not HAS_TENSORRT, reason="needs the tensorrt package")
needs_trtexec = pytest.mark.skipif(not shutil.which("trtexec"), reason="needs trtexec")


@pytest.fixture(scope="module")
def rtx():
    """Calls a function in a process that uses TensorRT-RTX: Polygraphy chooses when imported."""
    if importlib.util.find_spec("tensorrt_rtx") is None:
        pytest.skip("needs the tensorrt-rtx package")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, POLYGRAPHY_USE_TENSORRT_RTX="1"):
            pool.submit(os.getpid).result()
        yield lambda function, *args, **options: pool.submit(function, *args, **options).result()


@pytest.fixture
def original(tmp_path):
    save_model(demo_model(), tmp_path / "my model.onnx")
    return tmp_path / "my model.onnx"


@pytest.fixture
def fused(original):
    trt_fmha_plugin.rewrite(original, original.with_name("fused é.onnx"), strict=True)
    return original.with_name("fused é.onnx")


def build_with_progress(source, output, **options):
    steps = []
    build_engine(source, output, progress=lambda *step: steps.append(step), **options)
    return steps


def test_trtexec_command(fused, tmp_path):
    engine, cache = tmp_path / "x.engine", tmp_path / "cache"
    plan = plan_build(fused, engine, max_shapes="*:8x64", timing_cache=cache, embed_plugin=True)
    assert shlex.split(plan.trtexec) == [
        "trtexec",
        f"--onnx={fused}",
        f"--saveEngine={engine}",
        "--stronglyTyped",
        f"--dynamicPlugins={library_path()}",
        f"--setPluginsToSerialize={library_path()}",
        "--minShapes=input_ids:1x1,attention_mask:1x1",
        "--optShapes=input_ids:8x64,attention_mask:8x64",
        "--maxShapes=input_ids:8x64,attention_mask:8x64",
        f"--timingCacheFile={cache}",
        "--skipInference",
    ]


def test_outputs_may_not_replace_the_model(original, tmp_path):
    for output, cache in ((original, None), (tmp_path / "x", original), (tmp_path / "x",) * 2):
        with pytest.raises(InputError, match="choose"):
            build_engine(original, output, timing_cache=cache)


def test_the_fp16_model_replaces_only_an_earlier_one(original, fused, tmp_path):
    before = original.read_bytes()
    with pytest.raises(InputError, match="would replace"):
        plan_build(fused, original.with_suffix(""), precision="fp16")
    assert original.read_bytes() == before
    for _ in range(2):
        assert plan_build(fused, tmp_path / "x", precision="fp16").source == tmp_path / "x.onnx"


def test_a_builder_that_cannot_start_gives_its_logged_reason():
    with pytest.raises(InputError, match="CUDA initialization failure"), explained("build"):
        G_LOGGER.error("CUDA initialization failure")
        raise TypeError("pybind11::init(): factory function returned nullptr")
    with pytest.raises(TypeError), explained("build"):
        raise TypeError("a fault of ours")


def test_without_tensorrt_it_says_how_to_install_it(original, tmp_path, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    outcome = cli("build", original, "-o", tmp_path / "x.engine")
    assert outcome.status == 2
    assert "pip install tensorrt" in outcome.err
    assert "trtexec" in outcome.out
    assert list(tmp_path.iterdir()) == [original]


def test_rtx_builds_with_a_suggested_profile_and_a_timing_cache(rtx, original, tmp_path):
    engine, cache = tmp_path / "out", tmp_path / "cache"
    for _ in range(2):
        steps = rtx(build_with_progress, original, engine, timing_cache=cache)
    assert all(0 <= done <= total for _, done, total in steps)
    assert steps
    assert is_engine(engine)
    assert not is_engine(original)
    assert cache.stat().st_size > 0


def profile_for(feed, source, output):
    """The profile that reaches the builder."""
    to_trt, profiles = Profile.to_trt, []

    def record(*arguments):
        profiles.append(to_trt(*arguments))
        return profiles[-1]

    with mock.patch.object(Profile, "to_trt", record):
        build_for(feed, source, output)
    return [tuple(map(int, point)) for point in profiles[0].get_shape_input("shape")]


def test_rtx_builds_for_the_values_of_an_input_that_sets_shapes(rtx, tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 17]>
        g (float[n] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"""
    save_model(onnx.parser.parse_model(text), tmp_path / "x.onnx")
    feed = {"x": np.ones(6, np.float32), "shape": np.array([3, 2])}
    assert rtx(profile_for, feed, tmp_path / "x.onnx", tmp_path / "out") == [(3, 2)] * 3
    assert is_engine(tmp_path / "out")


def build_with_the_library(source, output):
    """As for a fused model, whose nodes TensorRT-RTX cannot parse."""
    plan = dataclasses.replace(plan_build(source, output, embed_plugin=True), has_plugin=True)
    unchecked = dict.fromkeys(("require_plugin_layers", "gpu", "register"), mock.DEFAULT)
    with mock.patch.multiple("trt_fmha_plugin.runtime.engine", **unchecked):
        plan.run()


def test_rtx_embeds_the_library(rtx, original, tmp_path):
    rtx(build_with_the_library, original, tmp_path / "out")
    assert library_path().read_bytes() in (tmp_path / "out").read_bytes()


def test_rtx_refusals_are_explained(rtx, fused, tmp_path):
    engine = tmp_path / "x.engine"
    with pytest.raises(UnavailableError, match="no plugin layers"):
        rtx(build_engine, fused, engine)
    node = helper.make_node("Unheard", ["x"], ["y"], domain="trt.plugins")
    save_model(
        model_of([node], [value("x", "f", [1])], [value("y", "f", [1])]), tmp_path / "x.onnx"
    )
    with pytest.raises(InputError, match="Unheard"):
        rtx(build_engine, tmp_path / "x.onnx", engine)
    assert not engine.exists()


@pytest.mark.parametrize("name", corpus.names())
def test_rtx_builds_the_nodes_around_the_plugin(rtx, name, tmp_path):
    model = trt_fmha_plugin.expand(trt_fmha_plugin.rewrite(corpus.path(name)).model)
    save_model(model, tmp_path / "x.onnx")
    largest = choose_shapes(model_inputs(model), Sizes(batch=2, length=64, past=8))
    rtx(build_engine, tmp_path / "x.onnx", tmp_path / "out", max_shapes=largest)
    assert is_engine(tmp_path / "out")


@pytest.mark.parametrize("name", ["bert_ts14_eager_hf4", "mistral_dy18_sdpa"])
def test_rtx_builds_an_fp32_export_in_fp16(rtx, name, tmp_path):
    options = {"opt_shapes": "*:2x16", "precision": "fp16"}
    build = rtx(build_engine, corpus.path(name), tmp_path / "out", **options)
    assert build.source == tmp_path / "out.onnx"
    assert is_engine(tmp_path / "out")


@pytest.mark.parametrize("name", ["llama_past_ts17_sdpa_hf4", "vit_dy18_eager"])
def test_rtx_builds_an_expanded_bf16_model(rtx, name, tmp_path):
    fused = trt_fmha_plugin.rewrite(corpus.path(name)).model
    half = convert_precision(fused, None, "bf16", half_cache=True)
    trt_fmha_plugin.expand(half, tmp_path / "x.onnx")
    shapes = {name: array.shape for name, array in corpus.feed(name).items()}
    rtx(build_engine, tmp_path / "x.onnx", tmp_path / "out", opt_shapes=shapes)
    assert is_engine(tmp_path / "out")


@pytest.mark.parametrize("seed", [*range(8), "int8"])
def test_rtx_builds_expanded_nodes(rtx, seed, tmp_path):
    if seed == "int8":
        problem, opset = problems.make_problem(np.random.default_rng(0), np.int8), 17
    else:
        problem, opset = problems.random_problem(seed)
    trt_fmha_plugin.expand(problem.model(opset), tmp_path / "x.onnx")
    shapes = {name: array.shape for name, array in problem.feed().items()}
    rtx(build_engine, tmp_path / "x.onnx", tmp_path / "out", opt_shapes=shapes)
    assert is_engine(tmp_path / "out")


@needs_tensorrt
@needs_gpu
def test_real_engine_matches_the_original(original, fused):
    result = trt_fmha_plugin.verify(original, fused, backend="tensorrt")
    assert result.passed, result.failure


@needs_tensorrt
@needs_gpu
def test_real_engine_serves_every_shape_of_its_profile(original, fused, tmp_path):
    engine = Engine(build_engine(fused, tmp_path / "x.engine", tf32=False).output)
    for shape in ((1, 1), (3, 65), (2, 385)):
        feed = {"input_ids": np.random.default_rng(0).integers(0, 1000, shape)}
        feed["attention_mask"] = np.ones(shape, np.int64)
        (expected,) = problems.run(demo_model(), feed)
        np.testing.assert_allclose(engine.run(feed)["hidden_states"], expected, atol=0.01)


@needs_tensorrt
@needs_gpu
def test_engine_with_the_plugin_embedded_loads_without_it(fused, tmp_path):
    build_engine(fused, tmp_path / "x.engine", embed_plugin=True)
    script = (
        "import sys; from polygraphy.backend.trt import engine_from_path;"
        "assert engine_from_path(sys.argv[1]).create_execution_context()"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "x.engine"], check=True)


@needs_trtexec
@needs_gpu
def test_printed_trtexec_command_builds_an_engine_that_runs(fused, tmp_path):
    plan = plan_build(fused, tmp_path / "x.engine")
    subprocess.run(shlex.split(plan.trtexec), check=True)
    shapes = "--shapes=input_ids:2x77,attention_mask:2x77"
    load = [f"--loadEngine={plan.output}", f"--dynamicPlugins={library_path()}"]
    subprocess.run(["trtexec", *load, shapes], check=True)
