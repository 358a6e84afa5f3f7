"""When a long prefill reads a 16-bit copy of its cache, and the workspace that this takes."""

import dataclasses

import pytest

from tests.fake_gpu import take_calls, take_launches
from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.forms import FORMS, HALVES
from trt_fmha_plugin.ops.node_specs import attention_spec
from trt_fmha_plugin.ops.operators import ATTENTION, FP8
from trt_fmha_plugin.runtime import support
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

pytestmark = pytest.mark.skipif(
    not {80, 90} <= {v.sm for v in support.variants() if v.family == "widen"},
    reason="the build leaves out kernels",
)

MIB = 1 << 20


def node(queries=8192, keys=8192, types=("bfloat16", FP8), **attributes):
    """As the builders make it, with 16 heads of 128."""
    cache = TensorDesc(types[1], (1, keys, 16, 128))
    tensors = {"q": TensorDesc(types[0], (1, queries, 16, 128)), "k": cache, "v": cache}
    return attention_spec(tensors | attributes, "bshd", lambda tensor: tensor.dtype)


def widens(spec, tensors, sm=90):
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    q, kv = tensors["q"].dtype, tensors["k"].dtype
    [plan, *_] = support.plans(spec, q, shapes, sm, k_dtype=kv, v_dtype=kv)
    return plan.variant.family != "decode" and plan.variant.kv_dtype in HALVES


def workspace(spec, tensors):
    return Layer(ATTENTION, spec.to_attributes(), list(tensors.values())).workspace_bytes


@pytest.mark.parametrize("sm", [80, 90, 120])
def test_only_many_queries_pay_for_a_copy(sm):
    assert widens(*node(), sm)
    assert not widens(*node(queries=4), sm)


def test_int8_copies_only_v():
    spec, tensors = node(types=("int8", "int8"), scale=1e-4)
    assert widens(spec, tensors)
    assert 32 * MIB <= workspace(spec, tensors) < 33 * MIB


def test_scales_on_the_device_have_a_kernel_on_hopper():
    spec, tensors = node(k_scale=TensorDesc("float32", (1,)))
    assert widens(spec, tensors)
    assert not widens(spec, tensors, sm=80)


@pytest.mark.parametrize(
    "attributes", [{"out_type": "e4m3"}, {"out_scale": 1e-20}, {"widening_mib": 63}], ids=str
)
def test_what_the_copy_cannot_serve(attributes):
    assert not widens(*node(**attributes))


def test_a_node_of_an_earlier_schema_keeps_to_the_workspace_of_its_engine():
    spec, tensors = node(widening_mib=0, k_scale=0.5)
    assert spec.to_attributes()["schema"] == 2
    assert not widens(spec, tensors)
    assert workspace(spec, tensors) < 10 * MIB


def test_the_workspace_holds_the_copy_up_to_its_limit():
    without = workspace(*node(widening_mib=0))
    more = [workspace(*own) - without for own in (node(), node(keys=1 << 20), node(queries=64))]
    assert [size // MIB for size in more] == [64, 256, 0]


def test_a_negative_limit_is_refused():
    with pytest.raises(InputError, match="'widening_mib' is -1: give a positive size"):
        workspace(*node(widening_mib=-1))


@pytest.mark.parametrize("size", [64, 128])
def test_only_forms_that_can_use_a_copy_ask_for_one(size):
    plain = dataclasses.replace(node()[0], head_size=size, v_head_size=size, widening_mib=0)
    asking = {name for name, form in FORMS.items() if form.select(plain).widening_mib}
    assert asking == {name for name in FORMS if "cache" in name or (name == "int8" and size > 64)}


def launches_of_a_prefill():
    spec, tensors = node()
    layer = Layer(ATTENTION, spec.to_attributes(), list(tensors.values()))
    context = layer.create_context(own_workspace=False)
    take_calls()
    shapes = [tensor.shape for tensor in tensors.values()]
    context.enqueue(shapes, [0x10000] * 3, [0x20000], 0x1000, 1 << 40)
    return [launch["kernel"] for launch in take_launches()]


def test_the_copy_is_made_by_a_launch_before(on_fake_gpu):
    first, second = on_fake_gpu(launches_of_a_prefill)
    assert first == "fmha_widen"
    assert second.startswith("fmha_gen_bf16_d128")
