"""The analysis gives our own nodes' outputs the types and shapes that the plugin gives them."""

import numpy as np
import pytest
from onnx import helper

from tests.plugin import nodes
from tests.problems import model_of
from trt_fmha_plugin.graph.scope import Document
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.poly import Floor, Poly
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.operators import FP8, BatchedGemmSpec, KvAppendSpec
from trt_fmha_plugin.runtime.host import Layer, TensorDesc


def attention(*optional, dtype="float16", **options):
    spec = nodes.spec_of(*optional, **options)
    return spec, list(nodes.inputs_of(spec, dtype).values())


def descs(*tensors):
    return [TensorDesc(dtype, tuple(shape)) for dtype, *shape in tensors]


EQUAL_PARTS = {"num_kv_heads": 4, "v_head_size": 64}
NODES = {
    **{
        f"{q} to {out}": attention(q_layout=q, out_layout=out, output_lse=True)
        for q in ("bshd", "(bh)sd", "s(bhd)", "b(hs)d")
        for out in ("bhsd", "bs(hd)", "s(hb)d")
    },
    "concatenated": attention(qkv=("qkv",), q_layout="bs(phd)"),
    "interleaved": attention(qkv=("qkv",), q_layout="s(bhp)d", **EQUAL_PARTS),
    "offsets": attention("q_offsets", output_lse=True),
    "FP4 output": attention(dtype=FP8, out_type="e2m1", out_layout="bs(hd)", output_lse=True),
    "mask": (None, descs(("int32", 3, 1, 70, 130))),
    "FP4 cache": (
        KvAppendSpec(
            inputs=("kv_lengths", "k_block_scales", "k", "k_cache"),
            num_kv_heads=2,
            head_size=64,
            v_head_size=0,
            kv_type="e2m1",
        ),
        descs(("int32", 3), (FP8, 3, 40, 2, 4), ("bfloat16", 3, 5, 2, 64), ("int8", 3, 40, 2, 32)),
    ),
    "gemm": (
        BatchedGemmSpec(out_type="float16", a_layout="mk", out_layout="nbm"),
        descs((FP8, 5, 32), (FP8, 3, 200, 32)),
    ),
    "ragged gemm": (
        BatchedGemmSpec(
            inputs=("m_offsets", "b", "a"),
            a_layout="mk",
            out_layout="mn",
            out_type="e4m3",
            output_block_scales=True,
        ),
        descs(("int32", 4), (FP8, 3, 200, 32), (FP8, 5, 32)),
    ),
}


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def evaluate(length, values):
    floors = [symbol for symbol in length.symbols if isinstance(symbol, Floor)]
    inner = {s: Poly(evaluate(s.numerator, values) // s.divisor) for s in floors}
    return length.substitute(values | inner).size


@pytest.mark.parametrize("declared", ["fixed", "dynamic", "no shape"])
@pytest.mark.parametrize("name", NODES)
def test_outputs(name, declared):
    spec, tensors = NODES[name]
    op = spec.op_type if spec else operators.PACK_MASK
    attributes = spec.to_attributes() if spec else operators.common_attributes()
    wanted = Layer(op, attributes, tensors).output_descs([tensor.shape for tensor in tensors])

    given = {f"in{n}": tensor for n, tensor in enumerate(tensors)}
    outputs = [f"out{n}" for n in range(len(wanted))]
    inputs = [
        helper.make_tensor_value_info(
            name,
            code(tensor.dtype),
            {"fixed": tensor.shape, "dynamic": [None] * len(tensor.shape)}.get(declared),
        )
        for name, tensor in given.items()
    ]
    node = helper.make_node(op, list(given), outputs, domain=operators.DOMAIN)
    node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
    model = model_of([node], inputs, list(map(helper.make_empty_tensor_value_info, outputs)))
    analysis = Analysis(Document(model, None).root)

    assert [analysis[name].dtype for name in outputs] == [code(x.dtype) for x in wanted]
    if declared != "no shape":
        values = {
            length.symbol: Poly(size)
            for name, tensor in given.items()
            for length, size in zip(analysis[name].dims, tensor.shape, strict=True)
        }
        found = [tuple(evaluate(x, values) for x in analysis[name].dims) for name in outputs]
        assert found == [x.shape for x in wanted]
