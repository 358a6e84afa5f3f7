"""The refusals that the GPU tests expect are exactly the dispatcher's. No GPU."""

import dataclasses
import itertools

import pytest

from scripts.cost_model.model import timed_variants
from scripts.cost_model.shapes import Node, node_of
from tests.gpu.refusals import expected_refusal
from trt_fmha_plugin.bench.workloads import Workload
from trt_fmha_plugin.ops.forms import FORMS

BASE = Workload(name="", batch=2, q_len=70, kv_len=144, q_heads=4, kv_heads=2, head_dim=64)
FEATURES = [
    {},
    {"causal": True},
    {"key_mask": True},
    {"softcap": 5.0},
    {"bias": True},
    {"bias": True, "kv_len": 141},
    {"page_size": 16},
    {"page_size": 16, "softcap": 5.0},
]


def nodes(name):
    form = FORMS[name]
    attributes = [{}, {"output_lse": True}, *[{"prob_scale": 1 / 256}] * (form.kv == "int8")]
    for size, feature, own in itertools.product((64, 128, 256), FEATURES, attributes):
        if "page_size" not in feature or not (form.has_blocks or form.q == "int8"):
            node = node_of(dataclasses.replace(BASE, dtype=name, head_dim=size, **feature))
            yield Node(dataclasses.replace(node.spec, **own), node.inputs)
    if name in ("bf16", "fp16"):
        yield node_of(dataclasses.replace(BASE, dtype=name, head_dim=32, packed=True))
        yield node_of(dataclasses.replace(BASE, dtype=name, head_dim=32, kv_len=4000))
        short = dataclasses.replace(BASE, dtype=name, head_dim=32, q_len=49, kv_len=64, bias=True)
        yield from (node_of(dataclasses.replace(short, **own)) for own in FEATURES)
        yield from (
            node_of(dataclasses.replace(BASE, dtype=name, head_dim=512, **own)) for own in FEATURES
        )


@pytest.mark.parametrize("name", FORMS)
def test_refusals_are_as_expected(monkeypatch, name):
    form = FORMS[name]
    types = ("int8", "float8_e4m3fn") if form.has_blocks else (form.q, form.kv)
    kernels = [v for v in timed_variants() if (v.dtype, v.kv_dtype) == types]
    families = ["gen", *["bert"] * (not form.is_scaled), *["decode"] * (types[0] != "int8")]
    for family, node in itertools.product(families, list(nodes(name))):
        monkeypatch.setenv("TRT_FMHA_FAMILY", family)
        taken = {plan.variant for plan in node.plans(90)}
        asked = family, form, node.spec, node.shapes, node.types[3]
        assert bool(taken) == (expected_refusal(*asked) is None), (family, node)
        for variant in (v for v in kernels if v.family == family != "decode"):
            assert (variant in taken) == (expected_refusal(*asked, variant) is None), (
                variant,
                node,
            )
