"""Valid FmhaAttention nodes for the tests to run or to spoil."""

import json
import math
from pathlib import Path

from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.ops.operators import ATTENTION, AttentionSpec
from trt_fmha_plugin.runtime.host import Layer, TensorDesc

BATCH, QUERIES, KEYS, HEADS = 3, 70, 130, 4

# Engines in the field hold these. Add to the file; never change an entry.
STORED = json.loads(Path(__file__).with_name("serialized_fields.json").read_text())

OPTIONAL_INPUTS = {
    "kv_lengths": TensorDesc("int32", (BATCH,)),
    "key_mask": TensorDesc("int32", (BATCH, KEYS)),
    "mask_bits": TensorDesc("int32", (BATCH, HEADS, QUERIES, 5)),
    "mask_tiles": TensorDesc("int32", (BATCH, HEADS, 2, 3)),
    "bias": TensorDesc("float32", (BATCH, HEADS, QUERIES, KEYS)),
    "alibi_slopes": TensorDesc("float32", (HEADS,)),
    "sinks": TensorDesc("float32", (HEADS,)),
    "q_offsets": TensorDesc("int32", (BATCH + 1,)),
    "kv_offsets": TensorDesc("int32", (BATCH + 1,)),
    "tree_mask": TensorDesc("int32", (BATCH, QUERIES, 3)),
}

# No attribute has its default, and no two have the same value.
UNUSUAL = AttentionSpec(
    inputs=("v", "sinks", "k", "q"),
    num_heads=4,
    num_kv_heads=2,
    head_size=48,
    v_head_size=32,
    q_layout="bs(hd)",
    k_layout="bhsd",
    v_layout="sbhd",
    out_layout="(bh)sd",
    scale=0.375,
    causal=True,
    alignment="top_left",
    window_left=17,
    window_right=5,
    chunk_size=96,
    softcap=30.5,
    output_lse=True,
    prob_scale=0.0078125,
    out_scale=1.25,
)


def spec_of(*optional, qkv=("q", "k", "v"), **attributes):
    sizes = {"num_heads": HEADS, "num_kv_heads": 2, "head_size": 64, "v_head_size": 32}
    if "q_offsets" in optional:
        sizes |= {f"{name}_layout": "shd" for name in ("q", "k", "v", "out")}
    return AttentionSpec(**{"inputs": (*qkv, *optional), "scale": 0.125, **sizes, **attributes})


def parts_of(spec, name):
    """The head count and size of each part of an input, or of "out"."""
    sizes = {
        "q": (spec.num_heads, spec.head_size),
        "k": (spec.num_kv_heads, spec.head_size),
        "v": (spec.num_kv_heads, spec.v_head_size),
    }
    return [(spec.num_heads, spec.v_head_size)] if name == "out" else [sizes[n] for n in name]


def layout_of(spec, name):
    return Layout.parse(getattr(spec, f"{'out' if name == 'out' else name[0]}_layout"))


def shape_of(spec, name, batch=BATCH, queries=QUERIES, keys=KEYS):
    layout, parts = layout_of(spec, name), parts_of(spec, name)
    tokens = keys if name[0] in "kv" else queries
    heads, size = parts[0]
    shape = layout.shape({"b": batch, "s": tokens, "p": len(parts), "h": heads, "d": size})
    return (*shape[:-1], sum(map(math.prod, parts))) if layout.concatenates else shape


def inputs_of(spec, dtype="float16", **extent):
    packed = {"key_mask": TensorDesc("int32", (1, KEYS))} if "q_offsets" in spec.inputs else {}
    return {
        name: (OPTIONAL_INPUTS | packed).get(name)
        or TensorDesc(dtype, shape_of(spec, name, **extent))
        for name in spec.inputs
    }


def shapes_of(inputs):
    return [tensor.shape for tensor in inputs.values()]


def static_layer(spec, inputs=None, /, **attributes):
    tensors = list((inputs or inputs_of(spec)).values())
    return Layer(ATTENTION, spec.to_attributes() | attributes, tensors)


def dynamic_layer(spec, inputs=None):
    tensors = (inputs or inputs_of(spec)).values()
    dynamic = [TensorDesc(tensor.dtype, (-1,) * len(tensor.shape)) for tensor in tensors]
    return Layer(ATTENTION, spec.to_attributes(), dynamic)
