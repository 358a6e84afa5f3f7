"""No shape that could take a kernel out of bounds is accepted, at build time or at run time."""

import pytest

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.operators import ATTENTION
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

from .nodes import dynamic_layer, inputs_of, shapes_of, spec_of, static_layer

SPECS = {
    "padded": spec_of(
        "kv_lengths", "key_mask", "mask_bits", "mask_tiles", "bias", "alibi_slopes", "sinks"
    ),
    "packed": spec_of("bias", qkv=("q", "kv"), q_layout="(bh)sd", k_layout="sb(phd)"),
    "ragged": spec_of("q_offsets", "kv_offsets"),
}
MAX_LENGTH = 2**29


def spoilt(spec):
    """The inputs, with each axis in turn one longer."""
    inputs = inputs_of(spec)
    for name, tensor in inputs.items():
        for axis in range(len(tensor.shape)):
            if (name, axis) == ("q", 0) and "q_offsets" in inputs:
                continue  # nothing else depends on the number of tokens
            shape = tuple(size + (index == axis) for index, size in enumerate(tensor.shape))
            yield inputs | {name: TensorDesc(tensor.dtype, shape)}


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_any_wrong_axis_is_refused(spec):
    context = dynamic_layer(spec).create_context()
    for inputs in spoilt(spec):
        with pytest.raises(InputError, match="must be"):
            static_layer(spec, inputs)
        with pytest.raises(InputError, match="must be"):
            context.set_shapes(shapes_of(inputs))
        context.set_shapes(shapes_of(inputs_of(spec)))


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_any_wrong_rank_is_refused(spec):
    inputs = inputs_of(spec)
    for name, tensor in inputs.items():
        for shape in (tensor.shape[1:], (1, *tensor.shape)):
            with pytest.raises(InputError, match=f"input '{name}' has the shape"):
                dynamic_layer(spec, inputs | {name: TensorDesc(tensor.dtype, shape)})


def test_tiles_must_belong_to_the_bits():
    spec = spec_of("mask_bits", "mask_tiles")
    with pytest.raises(InputError, match=r"'mask_tiles' .* must be \[3, 4, 2, 3\]"):
        static_layer(spec, inputs_of(spec) | {"mask_tiles": TensorDesc("int32", (1, 1, 1, 3))})


def test_offsets_cannot_be_empty():
    spec = spec_of("q_offsets")
    with pytest.raises(InputError, match=r"must be \[batch \+ 1\]"):
        static_layer(spec, inputs_of(spec) | {"q_offsets": TensorDesc("int32", (0,))})


@pytest.mark.parametrize(
    ("name", "shape", "wanted"),
    [
        ("key_mask", (3, 130), r"\[1, 130\]"),
        ("key_mask", (1, 131), r"\[1, 130\]"),
        ("bias", (2, 4, 9, 9), r"\[3 or 1, 4 or 1, "),
        ("bias", (3, 2, 9, 9), r"\[3 or 1, 4 or 1, "),
    ],
)
def test_masks_beside_offsets(name, shape, wanted):
    spec = spec_of("q_offsets", name)
    inputs = inputs_of(spec)
    with pytest.raises(InputError, match=f"'{name}' .* must be {wanted}"):
        static_layer(spec, inputs | {name: TensorDesc(inputs[name].dtype, shape)})


def test_size_limits():
    spec = spec_of()
    context = dynamic_layer(spec).create_context()
    context.set_shapes(shapes_of(inputs_of(spec, keys=MAX_LENGTH)))
    for extent in ({"keys": MAX_LENGTH + 1}, {"batch": MAX_LENGTH, "queries": MAX_LENGTH}):
        with pytest.raises(InputError, match="too large"):
            context.set_shapes(shapes_of(inputs_of(spec, **extent)))
        with pytest.raises(InputError, match="too large"):
            static_layer(spec, inputs_of(spec, **extent))


def test_shapes_must_lie_within_the_profile():
    spec = spec_of()
    inputs = inputs_of(spec)
    smaller, larger = (shapes_of(inputs_of(spec, keys=keys)) for keys in (1, 131))
    bounded = Layer(
        ATTENTION, spec.to_attributes(), list(inputs.values()), max_shapes=shapes_of(inputs)
    )
    bounded.create_context().set_shapes(smaller)
    for layer, shapes in ((bounded, larger), (static_layer(spec), smaller)):
        with pytest.raises(InputError, match=r"input 1 .* was built for"):
            layer.create_context().set_shapes(shapes)
    with pytest.raises(InputError, match="2 input shapes are given"):
        bounded.output_descs(smaller[:2])
