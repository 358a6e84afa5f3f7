"""Converts nodes of TensorRT's deprecated BERT attention plugin, exactly or not at all."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
from onnx import TensorProto

from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.scope import Blocked, Node, arg, result
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.ops.operators import AttentionSpec
from trt_fmha_plugin.rewrite.emit.fusion import Fusion, add_attention, form_of
from trt_fmha_plugin.rewrite.emit.precision import (
    EIGHT_BITS,
    HALF_PRECISIONS,
    INT8,
    INT8_MAX,
    check_opset,
)
from trt_fmha_plugin.rewrite.match import reading

OPERATOR = "CustomQKVToContextPluginDynamic"
_EMBEDDING = "CustomEmbLayerNormPluginDynamic"
INT32 = TensorProto.INT32
_TYPES = {0: TensorProto.FLOAT, 1: TensorProto.FLOAT16, 2: INT8}
# At these lengths, below FP32, the mask is in a private format of the plugin's fused kernels.
_PACKED_LENGTHS = (64, 96, 128, 384)
_FIELDS = """plugin_version plugin_namespace hidden_size num_heads dq_probs type_id has_mask
    var_seqlen use_int8_scale_max use_explicit_int8 input_qkv_scale output_ctx_scale"""


def convert(builder: Builder, analysis: Analysis, node: Node, wanted: str | None) -> Fusion:
    """Replaces the node, or raises Blocked."""
    old = _OldNode(analysis, node)
    heads, hidden = int(old.field("num_heads")), int(old.field("hidden_size"))
    old.refuse(min(heads, hidden) < 1 or hidden % heads, "num_heads does not divide hidden_size")
    old.check_input(3 * hidden)
    dtype = INT8 if old.dtype == INT8 else HALF_PRECISIONS.get(wanted, TensorProto.FLOAT16)
    check_opset(analysis.scope, node, dtype)
    notes = []
    if wanted and dtype != (INT8 if wanted == "int8" else HALF_PRECISIONS.get(wanted)):
        name = EIGHT_BITS.get(wanted, wanted.upper())
        notes.append(f"it is not {name}, as the old node was not: leave --precision out")

    if old.channels_first:
        qkv = builder.transpose(builder.reshape(arg(node), [3 * hidden, -1]), [1, 0])
        layouts = "s(phd)", "s(hd)"
    elif old.ragged:
        qkv, layouts = builder.reshape(arg(node), [0, 3 * hidden]), ("s(hpd)", "s(hd)")
    else:
        qkv, layouts = builder.reshape(arg(node), [0, 0, 3 * hidden]), ("sb(hpd)", "sb(hd)")
    inputs = {"qkv": builder.cast(qkv, analysis[arg(node)].dtype, dtype)}
    if old.ragged:
        offsets = arg(node, 1 if old.channels_first else 2)
        inputs["q_offsets"] = builder.cast(offsets, analysis[offsets].dtype, INT32)
    elif old.field("has_mask"):
        inputs |= _mask(builder, analysis, old)
    spec = AttentionSpec(
        inputs=tuple(inputs),
        num_heads=heads,
        num_kv_heads=heads,
        head_size=hidden // heads,
        v_head_size=hidden // heads,
        q_layout=layouts[0],
        out_layout=layouts[1],
        scale=(hidden // heads) ** -0.5,
    )
    if dtype == INT8:
        step, prob_step, out_step = old.int8_steps()
        spec = dataclasses.replace(
            spec, scale=spec.scale * step**2, prob_scale=prob_step, out_scale=step / out_step
        )

    fusion = Fusion(spec, form_of(spec, dtype, dtype), tuple(notes))
    name = add_attention(builder, node, fusion, list(inputs.values()))
    if old.channels_first:
        name = builder.reshape(builder.transpose(name, [1, 0]), [1, hidden, -1, 1])
    else:
        name = builder.reshape(name, [0] * (2 if old.ragged else 3) + [1, 1])
    name = builder.cast(name, dtype, analysis[arg(node)].dtype or old.dtype)
    analysis.scope.replace({result(node): name})
    return fusion


class _OldNode:
    """The fields and inputs of a node, checked against its version."""

    def __init__(self, analysis: Analysis, node: Node) -> None:
        self.node = node
        self._analysis = analysis
        unknown = sorted(set(node.attrs) - set(_FIELDS.split()))
        self.refuse(unknown, f"it has the unknown field {', '.join(unknown)}")
        self.refuse(node.attrs.get("plugin_namespace"), "its namespace is not TensorRT's own")
        version = str(node.attrs.get("plugin_version", "1"))
        self.refuse(version not in list("123456"), f"plugin_version {version} is unknown")
        # Versions 4 to 6 are twins of 1 to 3.
        self.version = (int(version) - 1) % 3 + 1
        self.channels_first = self.version == 3
        self.ragged = self.channels_first or (self.version == 2 and self.field("var_seqlen", 0))
        type_id = 2 if self.channels_first else self.field("type_id")
        self.refuse(type_id not in _TYPES, f"type_id {type_id} is unknown")
        self.dtype = _TYPES[type_id]
        count = 3 if self.channels_first else 4 if self.ragged else 1 + bool(self.field("has_mask"))
        present = sum(bool(tensor.name) for tensor in node.inputs)
        self.refuse(
            not present == len(node.inputs) == count or len(node.outputs) != 1,
            f"its fields call for {count} input(s) and one output; has_mask=1 needs input_mask",
        )

    def refuse(self, condition: object, reason: str) -> None:
        """Raises Blocked if the condition holds."""
        if condition:
            raise Blocked(self.node, reason)

    def field(self, name: str, default: float | None = None) -> Any:
        """A number, which the node may also hold as a list or a tensor."""
        value = self.node.attrs.get(name, default)
        array = np.asarray(getattr(value, "values", value))
        self.refuse(array.size != 1 or array.dtype.kind not in "biuf", f"{name} is not one number")
        return array.item()

    def check_input(self, width: int) -> None:
        """Whatever is known of the packed input must suit the version."""
        info = self._analysis[arg(self.node)]
        tokens = [None] * (1 if self.ragged else 2)
        wanted = [1, width, None, 1] if self.channels_first else [*tokens, width, 1, 1]
        found = wanted if info.shape is None else [dim.size for dim in info.shape]
        self.refuse(
            len(found) != len(wanted)
            or any(a != b and None not in (a, b) for a, b in zip(found, wanted, strict=True)),
            f"its input is not [{', '.join(str(size or '?') for size in wanted)}]",
        )
        self.refuse(
            (info.dtype == INT8) != (self.dtype == INT8),
            "INT8 needs both an INT8 input and type_id=2: scales that the builder calibrates are "
            "not in the model, so put QuantizeLinear before the node and DequantizeLinear after it",
        )

    def int8_steps(self) -> tuple[float, float, float]:
        """The steps of the input, the probabilities and the output."""
        analysis, node = self._analysis, self.node
        if self.field("use_explicit_int8", 0):
            step, out_step = self.field("input_qkv_scale"), self.field("output_ctx_scale")
        else:
            before = analysis.scope.producer(arg(node))
            step = before and reading.step(analysis, before, INT8)
            readers = reading.readers(analysis.scope, result(node))
            after = {reading.step(analysis, reader, INT8) for reader in readers}
            out_step = after.pop() if len(after) == 1 else None
        prob_step = self.field("dq_probs", -1)
        steps = step, 1 / INT8_MAX if prob_step < 0 else prob_step, out_step
        self.refuse(
            not all(found and 0 < found < math.inf for found in steps),
            "its INT8 scales are not in the model: put a symmetric QuantizeLinear before the node "
            "and a DequantizeLinear after it",
        )
        return steps


def _mask(builder: Builder, analysis: Analysis, old: _OldNode) -> dict[str, str]:
    mask, shape = arg(old.node, 1), analysis[arg(old.node)].shape
    fixed_length = old.version == 1 and old.dtype != TensorProto.FLOAT
    may_pack = fixed_length and (not shape or shape[0].size in (None, *_PACKED_LENGTHS))
    mask = analysis.scope.original(mask)
    embedding = analysis.scope.producer(mask)
    if embedding is not None and embedding.op == _EMBEDDING:
        old.refuse(
            str(embedding.attrs.get("plugin_version", "1")) not in ("1", "6")
            or mask != result(embedding, 1)
            or len(embedding.inputs) != 3,
            f"its mask is not the mask output of a fixed-length {_EMBEDDING}",
        )
        return _embedding_mask(builder, arg(embedding, 2), may_pack)
    dims = analysis[mask].shape
    old.refuse(
        not dims or dims[1:] not in ((), (1,)) or (may_pack and shape and shape[0].size),
        "its mask may be in the plugin's private packed format: feed it from "
        f"{_EMBEDDING}, or give lengths as [batch, 1] with type_id=0",
    )
    return {"kv_lengths": builder.cast(builder.reshape(mask, [-1]), analysis[mask].dtype, INT32)}


def _embedding_mask(builder: Builder, tokens: str, may_pack: bool) -> dict[str, str]:
    """From the [S, B] input. A length ends at the first zero, while a packed mask keeps holes."""
    tokens = builder.op("Cast", builder.transpose(tokens, [1, 0]), to=TensorProto.INT64)
    gaps = builder.op("Cast", builder.op("Equal", tokens, 0), to=INT32)
    leading = builder.op("Equal", builder.op("CumSum", gaps, 1), builder.constant(0, INT32))
    if not may_pack:
        return {"kv_lengths": builder.reduce_sum(builder.op("Cast", leading, to=INT32), 1)}
    matches = builder.op("Equal", builder.dim(tokens, 1), builder.constant(_PACKED_LENGTHS))
    packed = builder.op(
        "Cast", builder.reduce_sum(builder.op("Cast", matches, to=INT32), 0), to=TensorProto.BOOL
    )
    choices = [builder.op("Cast", x, to=INT32) for x in (builder.op("Equal", tokens, 1), leading)]
    return {"key_mask": builder.op("Where", packed, *choices)}
