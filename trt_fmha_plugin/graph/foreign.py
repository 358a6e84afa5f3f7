"""The operators of a model that TensorRT's ONNX parser does not know. It needs no TensorRT."""

from __future__ import annotations

import re

import onnx
from onnx import ModelProto, NodeProto

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.small_floats import TRT_DOMAIN

# The standard operators that neither TensorRT 10 nor the parser of TensorRT-RTX 1.7 has.
_LACKING = """AffineGrid Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    CenterCropPad Col2Im Compress ConcatFromSequence ConvInteger CumProd DFT DequantizePacked Det
    DynamicQuantizeLinear Expm1 GeGLU GroupedMatMul ImageDecoder Log1p LogCumSumExp MatMulInteger
    MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional
    OptionalGetElement OptionalHasElement Pack QLinearConv QLinearMatMul RegexFullMatch SequenceAt
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap
    SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit SwiGLU
    TfIdfVectorizer Unique Unpack"""
# The parser goes by the name alone, and these mean the same in ONNX Runtime's domain.
_NAMESAKES = ("Gelu", "QuantizeLinear", "DequantizeLinear", "Trilu")
_TENSORRTS_OWN = re.compile("^TRT_|_TRT$|Plugin")


def foreign_operators(model: ModelProto) -> list[str]:
    """Their names, with their domains. A node that names its plugin's version is not among them."""
    functions, names = protos.local_functions(model), set()
    pending = list(protos.walk(model.graph.node))
    unread = dict(functions)
    while pending:
        node = pending.pop()
        if function := unread.pop(protos.callee(node), None):
            pending += protos.walk(function.node)
        elif protos.callee(node) not in functions and not _is_known(node):
            names.add(f"{node.domain}.{node.op_type}".lstrip("."))
    return sorted(names)


def foreign_remark(model: ModelProto) -> str | None:
    """What the user must know of them, if there are any."""
    if not (names := foreign_operators(model)):
        return None
    remedy = "an engine needs plugins for them, or an export without them"
    return f"TensorRT lacks {', '.join(names)}: {remedy}"


def _is_known(node: NodeProto) -> bool:
    is_declared = any(attribute.name == "plugin_version" for attribute in node.attribute)
    if is_declared or protos.is_plugin(node) or _TENSORRTS_OWN.search(node.op_type):
        return True
    if node.domain in protos.STANDARD_DOMAINS:
        return onnx.defs.has(node.op_type) and node.op_type not in _LACKING.split()
    return node.domain == TRT_DOMAIN or (
        node.domain == "com.microsoft" and node.op_type in _NAMESAKES
    )
