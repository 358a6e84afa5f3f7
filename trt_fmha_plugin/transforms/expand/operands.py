"""The inputs of a node by role, and the values that FmhaAttention's tensors stand for."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import NodeProto, TensorProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.element_types import UNKNOWN, Types, attention_outputs
from trt_fmha_plugin.graph.small_floats import FP8, narrowed, widened
from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.ops.operators import HOLDERS, AttentionSpec
from trt_fmha_plugin.transforms.expand.layouts import read, write
from trt_fmha_plugin.transforms.expand.quantised import pack_fp4, scale_of, scaled, unpack_fp4


class Inputs(dict[str, Value]):
    """A node's inputs, by the names in its attribute `inputs`."""

    def __init__(
        self, builder: Builder, node: NodeProto, roles: Sequence[str], types: Types
    ) -> None:
        if not len(node.input) == len(set(roles)) == len(roles) or not all(node.input):
            raise InputError(f"it must have one input for each of {','.join(roles)}")
        super().__init__(zip(roles, (Value(builder, name) for name in node.input), strict=True))
        self._types = types

    def __missing__(self, role: str) -> Value:
        raise InputError(f"it lacks the input {role}")

    def type_of(self, role: str) -> int:
        """Raises InputError if it is not known."""
        if (found := self._types.get(self[role].name, UNKNOWN)) == UNKNOWN:
            raise InputError(f"the type of its {role} is not known: add a value_info entry for it")
        return found

    def wide(self, role: str) -> Value:
        """The input as FP32."""
        return widened(self[role], self._types.get(self[role].name, UNKNOWN))


def read_qkv(spec: AttentionSpec, inputs: Inputs) -> list[Value]:
    """Q, K and V as FP32 [B, H, tokens, size], from whichever inputs hold them."""
    present = [name for name in HOLDERS if name in inputs]
    if "".join(present) not in ("qkv", "qk"):
        raise InputError("its inputs must hold q,k,v or q,kv or qkv, or q,k if V is inside K")

    def parts(role: str) -> list[Value]:
        layout = spec.layout_of(role.removesuffix("_block_scales"))
        return read(inputs.wide(role), layout, spec.stored_parts_of(role))

    tensors: list[Value] = []
    for name in present:
        if spec.kv_type == "e2m1" and name != "q":
            tensors.append(unpack_fp4(parts(name)[0], parts(f"{name}_block_scales")[0]))
        else:
            tensors += parts(name)
    if len(tensors) == 2:
        tensors.append(tensors[1].slice(0, spec.v_head_size, 3))
    scales = (scale_of(spec, inputs, f"{part}_scale") for part in "qkv")
    return [scaled(tensor, scale) for tensor, scale in zip(tensors, scales, strict=True)]


def write_output(spec: AttentionSpec, inputs: Inputs, result: Value, q_type: int) -> list[Value]:
    """The output in its layout and type, and with FP4 its block scales."""

    def stored(value: Value, name: str, element_type: int) -> Value:
        laid_out = write([value], spec.layout_of("out"), spec.stored_parts_of(name))
        return narrowed(laid_out, element_type)

    result = scaled(result, scale_of(spec, inputs, "out_scale"))
    if spec.out_type != "e2m1":
        return [stored(result, "out", attention_outputs(spec, q_type)[0])]
    packed, scales = pack_fp4(result)
    return [stored(packed, "out", TensorProto.INT8), stored(scales, "out_block_scales", FP8)]
