"""Profiles of a paged model, its build in TensorRT-RTX, and its steps on the stand-in engine."""

import shlex
from unittest import mock

import numpy as np
import pytest

from tests.runtime import test_engine_run as stand_ins
from tests.runtime.test_engine import rtx  # noqa: F401 (a fixture)
from trt_fmha_plugin import Generator, InputError, build_engine, expand, verify
from trt_fmha_plugin.graph.onnx_io import save_model
from trt_fmha_plugin.graph.signature import Input
from trt_fmha_plugin.runtime import engine_run
from trt_fmha_plugin.runtime.engine import plan_build
from trt_fmha_plugin.runtime.paged import StepSizes, engine_interface, model_interface
from trt_fmha_plugin.runtime.paged_profiles import paged_profiles

from .models import GPT2, LLAMA, PROMPTS, greedy, original, paged, tokens_of

NEW, POOL = 6, "past_key_values.0.key"
LARGEST = "input_ids:16,page_table:3x6,past*:12x8x2x32"


@pytest.fixture
def source(tmp_path):
    save_model(paged(LLAMA), tmp_path / "paged.onnx")
    return tmp_path / "paged.onnx"


def test_a_prefill_and_a_decode_profile(source, cli):
    plan = plan_build(source, source.with_suffix(".engine"), max_shapes=LARGEST)
    prefill, decode = plan.profiles
    assert (prefill.max["input_ids"], decode.max["input_ids"]) == ((16,), (3,))
    for profile in plan.profiles:
        assert profile.max["q_offsets"] == (4,) and profile.max["output_indices"] == (3,)
        assert profile.max[POOL] == (12, 8, 2, 32) and profile.min["page_table"] == (1, 1)
    options = [word.partition("=")[0] for word in shlex.split(plan.trtexec)]
    assert options[-9:-1] == ["--profile", "--minShapes", "--optShapes", "--maxShapes"] * 2
    outcome = cli("build", source, "-o", source.with_suffix(".engine"), "--dry-run")
    assert outcome.status == 0 and "Profile 1, for decoding" in outcome.out


def test_a_shape_for_every_input_fixes_the_engine(source):
    shapes = model_interface(paged(LLAMA)).shapes(StepSizes(9, 2, 3, 4, 5))
    [profile] = plan_build(source, source.with_suffix(".engine"), opt_shapes=shapes).profiles
    assert profile.min == profile.max == shapes


def test_a_converted_model_is_still_paged(source):
    plan = plan_build(source, source.with_suffix(".engine"), precision="fp16")
    result = verify(original(LLAMA), plan.source, shapes="input_ids:1x20", backend="cpu")
    assert len(plan.profiles) == 2 and result.passed, result.failure


def test_suggestions_stay_within_the_positions():
    interface = model_interface(paged(GPT2))
    prefill, _ = paged_profiles(interface, None, None, None)
    assert prefill.max["page_table"][1] <= interface.pages_for(interface.max_length)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"max_shapes": "q_offsets:4,kv_lengths:4"}, "give only one"),
        ({"opt_shapes": "input_ids:9", "max_shapes": "input_ids:8"}, "min <= opt <= max"),
    ],
)
def test_shapes_that_contradict_each_other(source, shapes, message):
    with pytest.raises(InputError, match=message):
        plan_build(source, source.with_suffix(".engine"), **shapes)


def test_the_expanded_model_builds(rtx, tmp_path):  # noqa: F811
    expand(paged(LLAMA), tmp_path / "plain.onnx")
    build = rtx(build_engine, tmp_path / "plain.onnx", tmp_path / "plain.engine")
    assert len(build.profiles) == 2
    assert build.paged.engine_name.encode() in (tmp_path / "plain.engine").read_bytes()


def test_names_pair_the_pools_of_an_engine_that_another_tool_built():
    interface = model_interface(paged(LLAMA))
    outputs = ["logits", *reversed(interface.pools.values())]
    assert engine_interface("", interface.inputs, outputs).pools == interface.pools
    odd = [*interface.inputs, Input("cache", np.dtype("float16"), ("", 8, 2, 32))]
    assert engine_interface("", odd, [*outputs, "new_cache"]) is None


def generate_on_an_engine(path, prompts, **options):
    """The tokens, and for each step its profile, its count of new tokens, and the pools' places."""
    interface, steps = model_interface(paged(LLAMA)), []
    profiles = paged_profiles(interface, None, None, LARGEST)

    class Context(stand_ins.IExecutionContext):
        profile = 0

        def set_optimization_profile_async(self, profile_index, stream_handle):
            self.profile, self._shapes = profile_index, {}
            return True

        def execute_async_v3(self, stream_handle):
            places = [(self._addresses[a], self._addresses[b]) for a, b in interface.pools.items()]
            new = self._shapes["input_ids"][0] - self._shapes["kv_lengths"][0]
            steps.append((self.profile, new, places))
            return super().execute_async_v3(stream_handle)

    class Engine(stand_ins.ICudaEngine):
        name, num_optimization_profiles = interface.engine_name, len(profiles)

        def get_tensor_profile_shape(self, name, profile_index):
            own = profiles[profile_index]
            return own.min[name], own.opt[name], own.max[name]

        def create_execution_context(self):
            return Context(self)

    assert hasattr(stand_ins.trt().IExecutionContext, "set_optimization_profile_async")
    with (
        stand_ins.stand_in(),
        mock.patch.object(engine_run.polygraphy_trt, "engine_from_bytes", Engine),
        Generator(path, **options) as generator,
    ):
        return tokens_of(generator.generate(prompts, NEW)), steps


@stand_ins.pytestmark
def test_an_engine_keeps_each_pool_at_one_address(on_fake_gpu, source):
    path = source.rename(source.with_suffix(".engine"))
    tokens, steps = on_fake_gpu(generate_on_an_engine, path, PROMPTS)
    assert tokens == greedy(LLAMA, NEW)
    first = steps[0][2]
    assert all(past == present for past, present in first) and len(set(first)) == 4
    assert all(places == first for _, _, places in steps)
    assert {profile for profile, more, _ in steps if more == 0} == {1}
    assert {profile for profile, more, _ in steps if more > 2} == {0}
    with pytest.raises(InputError, match="the engine's page table has 6"):
        on_fake_gpu(generate_on_an_engine, path, [[1] * 48])
