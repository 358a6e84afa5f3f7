"""Private. Converts an FP32 model to FP16 or BF16, which a strongly typed builder does not do.

`sensitivity` says which values 16 bits would spoil, `selection` chooses each node's type, and
`casts` changes the model.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path

from onnx import ModelProto, TensorProto, helper
from onnx.shape_inference import InferenceError
from onnx.version_converter import ConvertError, convert_version

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.dataflow import PRODUCTS, Dataflow
from trt_fmha_plugin.graph.element_types import declare_plugin_outputs
from trt_fmha_plugin.transforms.half.casts import apply_selection
from trt_fmha_plugin.transforms.half.selection import Selection, takes_type

# Gives the largest magnitude that each value of a model takes on typical inputs.
Measure = Callable[[ModelProto], Mapping[str, float]]

# From this opset on, convolutions take BF16.
_BF16_OPSET = 22


def to_float16(model: ModelProto, folder: Path | None = None) -> ModelProto:
    """A copy of the model in FP16. `folder` holds its external data."""
    return to_half(model, folder, TensorProto.FLOAT16)


def to_half(
    model: ModelProto,
    folder: Path | None,
    half: int,
    *,
    measure: Measure | None = None,
    half_cache: bool = False,
) -> ModelProto:
    """A copy of the model in the 16-bit type `half`. It holds the converted weights itself."""
    model = protos.inline_functions(model, lambda _: True)
    protos.sort_graph(model.graph)
    model = _with_products_in(half, model)
    if not takes_type("Cast", opset := protos.standard_opset(model) or _BF16_OPSET, half):
        raise InputError(f"opset {opset} lacks that type: export with opset 13 or later")
    flow = _without_cast_like(Dataflow(model))
    peaks = measure(flow.model) if measure else {}
    apply_selection(Selection(flow, folder, half, peaks, half_cache), folder)
    declare_plugin_outputs(flow.model)
    return flow.model


def _with_products_in(half: int, model: ModelProto) -> ModelProto:
    """The model at an opset whose products take the type, if ONNX can bring it there."""
    opset = protos.standard_opset(model) or _BF16_OPSET
    products = PRODUCTS.intersection(node.op_type for node in protos.all_nodes(model))
    if any(takes_type(x, _BF16_OPSET, half) and not takes_type(x, opset, half) for x in products):
        with contextlib.suppress(RuntimeError, ConvertError, InferenceError):
            raised = convert_version(model, _BF16_OPSET)
            # The converter adds the shapes that it infers.
            for field in ("input", "output", "value_info"):
                del getattr(raised.graph, field)[:]
                getattr(raised.graph, field).extend(getattr(model.graph, field))
            return raised
    return model


def _without_cast_like(flow: Dataflow) -> Dataflow:
    """CastLike becomes Cast, so that a constant does not take the type of an activation."""
    nodes = [x for x in flow.nodes if x.op_type == "CastLike" and flow.floats(x.output)]
    for node in nodes:
        del node.input[1:]
        node.op_type = "Cast"
        node.attribute.append(helper.make_attribute("to", flow.types[node.output[0]]))
    return Dataflow(flow.model) if nodes else flow
