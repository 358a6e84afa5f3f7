"""What an engine stores, and that Python and C++ define the same operators."""

import dataclasses

import pytest

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.operators import (
    ATTENTION,
    BATCHED_GEMM,
    FP8,
    KV_APPEND,
    PACK_MASK,
    AttentionSpec,
    common_attributes,
)
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

from .nodes import STORED, UNUSUAL, inputs_of, spec_of, static_layer

REQUIRED = [f.name for f in dataclasses.fields(AttentionSpec) if f.default is dataclasses.MISSING]


def test_every_attribute_survives():
    fields = static_layer(UNUSUAL, inputs_of(UNUSUAL, "int8")).serialized_fields()
    assert AttentionSpec.from_attributes(fields) == UNUSUAL
    assert fields.items() <= UNUSUAL.to_attributes().items()


@pytest.mark.parametrize(
    "changes", [{}, {"out_scale": 2.0}, {"v_scale": 2.0}, {"out_type": "e4m3"}]
)
def test_the_schema_is_the_oldest_that_holds_the_node(changes):
    spec = spec_of(**changes)
    fields = static_layer(spec, inputs_of(spec, FP8), schema=2).serialized_fields()
    assert AttentionSpec.from_attributes(fields) == spec
    assert fields["schema"] == spec.to_attributes()["schema"]
    assert fields["schema"] == (1 if changes.keys() <= {"out_scale"} else 2)


def test_defaults_agree():
    spec = spec_of()
    given = {name: getattr(spec, name) for name in REQUIRED} | common_attributes()
    fields = Layer(ATTENTION, given, list(inputs_of(spec).values())).serialized_fields()
    assert AttentionSpec.from_attributes(fields) == spec


@pytest.mark.parametrize("name", [*REQUIRED, "schema"])
def test_required_attributes_agree(name):
    attributes = spec_of().to_attributes()
    del attributes[name]
    with pytest.raises(InputError, match=f"'{name}' is missing"):
        Layer(ATTENTION, attributes, list(inputs_of(spec_of()).values()))


@pytest.mark.parametrize("stored", STORED, ids=lambda stored: stored["operator"])
def test_stored_fields_keep_their_meaning(stored):
    inputs = [TensorDesc(dtype, tuple(shape)) for dtype, shape in stored["inputs"]]
    layer = Layer(stored["operator"], stored["fields"], inputs)
    assert layer.serialized_fields() == stored["fields"]
    outputs = layer.output_descs([tensor.shape for tensor in inputs])
    assert [[output.dtype, list(output.shape)] for output in outputs] == stored["outputs"]


def test_every_operator_has_stored_fields():
    assert {stored["operator"] for stored in STORED} == {
        ATTENTION,
        PACK_MASK,
        KV_APPEND,
        BATCHED_GEMM,
    }
