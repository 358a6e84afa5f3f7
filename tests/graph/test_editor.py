"""The editor and the builder, as a pass uses them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests import problems
from trt_fmha_plugin import InputError, node_builder, node_replacement
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.node_replacement import replace_nodes
from trt_fmha_plugin.graph.scope import Document

FLOAT = TensorProto.FLOAT
X = np.array([[1, -2, 3], [-4, 5, 6]], "f")


def parsed(body, opset=17, outputs="float[2, 3] y", ir=8):
    head = f'<ir_version: {ir}, opset_import: ["": {opset}]>'
    return onnx.parser.parse_model(f"{head} g (float[2, 3] x) => ({outputs}) {{ {body} }}")


def run(model, **feed):
    onnx.checker.check_model(model, full_check=True)
    return problems.run(model, feed)


def operators(model):
    return [node.op_type for node in model.graph.node]


def test_a_pass_changes_the_inputs_and_outputs_and_the_next_sees_it():
    model = parsed("a = Neg(x) y = Abs(a) z = Exp(x)", outputs="float[2, 3] y, float[2, 3] z")
    scope = Document(model).root
    rows = Builder(scope).value(scope.add_input("rows", FLOAT, [3, 2]))
    scope.remove_input("x")
    scope.remove_output("z")
    scope.replace({"x": rows.transpose([1, 0]).name, "total": rows.sum(keep=False).name})
    scope.add_output("total", FLOAT, [])
    scope.write()
    y, total = run(model, rows=X.T)
    np.testing.assert_array_equal(y, abs(X))
    assert total == X.sum()

    scope = Document(model).root
    assert [node.op for node in scope.nodes] == ["Transpose", "Neg", "Abs", "ReduceSum"]
    assert [node.op for node in scope.readers["rows"]] == ["Transpose", "ReduceSum"]
    assert scope.producer("x").op == "Transpose"


def test_an_input_can_return_with_another_shape_but_takes_no_used_name():
    model = parsed("a = Neg(x) y = Abs(a)")
    scope = Document(model).root
    for name in ("x", "a"):
        with pytest.raises(InputError, match=f"named '{name}'"):
            scope.add_input(name, FLOAT, None)
    scope.remove_input("x")
    scope.add_input("x", FLOAT, ["n", 3])
    scope.write()
    assert list(model.graph.input) == [helper.make_tensor_value_info("x", FLOAT, ["n", 3])]


def test_an_input_that_is_still_read_cannot_go():
    scope = Document(parsed("y = Neg(x)")).root
    scope.remove_input("x")
    with pytest.raises(RuntimeError, match="'x', which is still read"):
        scope.write()


def test_a_node_is_added_with_the_attributes_of_another_and_a_name():
    model = parsed("y = Softmax <axis = 0> (x)")
    scope = Document(model).root
    node = scope.add_node("LogSoftmax", ["x"], **scope.producer("y").attrs)
    node.name = "chosen"
    scope.replace({"y": node.outputs[0].name})
    scope.write()
    assert [*model.graph.node] == [helper.make_node("LogSoftmax", ["x"], ["y"], "chosen", axis=0)]


def test_a_new_tensor_can_be_an_output_and_a_replacement():
    model = parsed("y = Neg(x)")
    scope = Document(model).root
    twice = (Builder(scope).value("x") * 2.0).name
    scope.replace({"y": twice})
    scope.add_output(twice, FLOAT, [2, 3])
    scope.write()
    np.testing.assert_array_equal(run(model, x=X), [2 * X, 2 * X])


@pytest.mark.parametrize(
    ("prune", "left"), [(True, ["Neg", "Sin", "Abs"]), (False, ["Neg", "Sin", "Exp", "Abs"])]
)
def test_new_nodes_run_beside_the_visited_one_and_unread_ones_go(prune, left):
    model = parsed("a = Neg(x) dead = Exp(x) y = Abs(a)")
    scope = Document(model).root
    for node in scope.visit():
        if node.op_type == "Neg":
            value = Builder(scope).value("a")
            value.apply("Cos")
            scope.add_output(value.apply("Sin").name, FLOAT, [2, 3])
    scope.write(prune=prune)
    assert operators(model) == left


@pytest.mark.parametrize(("opset", "ir"), [(11, 3), (13, 7), (14, 7), (18, 8)])
def test_each_opset_gets_its_own_spelling(opset, ir):
    def rule(builder, node, types):
        x = builder.value("x")
        peak = x.max(1, keep=False).unsqueeze(1) + x.sum(0).squeeze(0)
        return [(peak + x.size(1).indices().cast()).reshape([x.size(0), 3])]

    model = replace_nodes(parsed("y = Neg(x)", opset, ir=ir), bool, rule)
    np.testing.assert_array_equal(run(model, x=X)[0], X.max(1)[:, None] + X.sum(0) + np.arange(3))


def test_the_released_builder_collects_nodes():
    builder = node_builder.Builder(17, protos.fresh_names("new", set()))
    x = node_builder.Value(builder, "x")
    flat = builder.op("Reshape", x.max(1) * x, builder.vector([x.size(0) * 3])).slice(0, 6, 0)
    builder.name(flat.reshape([2, 3]) + 0.5, "y")
    model = parsed("")
    model.graph.node.extend(builder.nodes)
    assert all(node.name.startswith("new_") for node in builder.nodes)
    np.testing.assert_array_equal(run(model, x=X)[0], X.max(1)[:, None] * X + 0.5)


def test_a_rule_for_the_released_replacement():
    def rule(builder, node, types):
        (copy,) = builder.copy(node, [node_builder.Value(builder, "x")])
        return [builder.op("Max", copy, 0.0) + 1.0]

    model = node_replacement.replace_nodes(parsed("y = Neg(x)"), bool, rule)
    np.testing.assert_array_equal(run(model, x=X)[0], np.maximum(-X, 0) + 1)
