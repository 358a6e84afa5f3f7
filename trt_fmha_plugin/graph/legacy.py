"""The released modules `node_builder` and `node_replacement`, for programs that import them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trt_fmha_plugin.graph import builder, node_replacement
from trt_fmha_plugin.graph.element_types import Types
from trt_fmha_plugin.graph.scope import Document
from trt_fmha_plugin.graph.value import Operand, Value


class Builder(builder.Builder):
    """Collects `nodes` for the caller to place, constants among them, and returns Values."""

    def __init__(self, opset: int, names: Iterator[str]) -> None:
        opsets = [helper.make_opsetid("", opset)]
        super().__init__(Document(ModelProto(opset_import=opsets)).root)
        self.nodes, self._names = self.scope.added, names

    def fresh_name(self, hint: str) -> str:
        return next(self._names)

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> Any:  # type: ignore[override]
        domain = attributes.pop("domain", "")
        return Value(self, self.node(op_type, inputs, 1, domain, **attributes)[0])

    def vector(self, sizes: Sequence[builder.Length | Value]) -> Any:
        return super().vector(sizes)

    def constant(self, value: Any, dtype: int = TensorProto.INT64) -> Any:
        return self.op("Constant", value=numpy_helper.from_array(builder.as_array(value, dtype)))

    def name(self, value: Value, name: str) -> None:
        """Makes `value` available under `name`."""
        self.scope.add(helper.make_node("Identity", [value.name], [name], next(self._names)))


def replace_nodes(
    model: ModelProto,
    wanted: Callable[[NodeProto], bool],
    rule: Callable[[Builder, NodeProto, Types], Sequence[Value]],
) -> ModelProto:
    """A copy of the model with `rule` applied."""

    def adapted(new: builder.Builder, node: NodeProto, types: Types) -> Sequence[Value]:
        old = Builder(new.opset, iter(lambda: new.fresh_name("value"), None))
        results = rule(old, node, types)
        for added in old.nodes:
            new.scope.add(added)
        return results

    return node_replacement.replace_nodes(model, wanted, adapted)
