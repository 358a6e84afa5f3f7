"""The built-in model of `trt-fmha demo`: a small encoder, written as PyTorch exports BERT."""

from __future__ import annotations

import numpy as np
import onnx.parser
from onnx import ModelProto, numpy_helper

LAYERS, HEADS, HEAD_SIZE, VOCABULARY = 2, 4, 64, 1000
WIDTH = HEADS * HEAD_SIZE

_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
demo (int64[batch, length] input_ids, int64[batch, length] attention_mask)
    => (float[batch, length, {width}] hidden_states)
<
    int64[4] split = {{0, 0, {heads}, {head_size}}}, int64[3] merge = {{0, 0, {width}}},
    int64[2] middle = {{1, 2}},
    float one = {{1}}, float lowest = {{-3.4e38}}, float root = {{{root}}}
>
{{
    x0 = Gather(embeddings, input_ids)
    shown = Cast<to = 1>(attention_mask)
    hidden = Sub(one, shown)
    fill = Mul(hidden, lowest)
    mask = Unsqueeze(fill, middle)
    {layers}
    hidden_states = Identity(x{last})
}}
"""
_PROJECTION = """
    {part}{n} = MatMul(x{n}, {part}_weight{n})
    {part}_split{n} = Reshape({part}{n}, split)
    {part}_heads{n} = Transpose<perm = {order}>({part}_split{n})
"""
_LAYER = """
    products{n} = MatMul(q_heads{n}, k_heads{n})
    scaled{n} = Div(products{n}, root)
    scores{n} = Add(scaled{n}, mask)
    softmax{n} = Softmax<axis = -1>(scores{n})
    context{n} = MatMul(softmax{n}, v_heads{n})
    tokens{n} = Transpose<perm = [0, 2, 1, 3]>(context{n})
    merged{n} = Reshape(tokens{n}, merge)
    update{n} = MatMul(merged{n}, out_weight{n})
    sum{n} = Add(x{n}, update{n})
    x{next} = LayerNormalization(sum{n}, gain)
"""


def demo_model() -> ModelProto:
    """An FP32 encoder with a padding mask, dynamic batch and length, and seeded random weights."""
    rng = np.random.default_rng(0)
    weights = {"embeddings": rng.standard_normal((VOCABULARY, WIDTH)), "gain": np.ones(WIDTH)}
    layers = ""
    for n in range(LAYERS):
        for part, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])):
            layers += _PROJECTION.format(part=part, order=order, n=n)
        layers += _LAYER.format(n=n, next=n + 1)
        for part in ("q", "k", "v", "out"):
            weights[f"{part}_weight{n}"] = rng.standard_normal((WIDTH, WIDTH)) / WIDTH**0.5
    sizes = {"width": WIDTH, "heads": HEADS, "head_size": HEAD_SIZE, "root": HEAD_SIZE**0.5}
    model = onnx.parser.parse_model(_MODEL.format(layers=layers, last=LAYERS, **sizes))
    for node in model.graph.node:
        node.name = node.output[0]
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
    return model
