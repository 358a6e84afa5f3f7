"""Local functions keep their attributes, and a name means what its scope says."""

import numpy as np
import onnx
import pytest
from onnx.parser import parse_model

from trt_fmha_plugin import rewrite
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.element_types import ElementTypes
from trt_fmha_plugin.runtime.model_cpu import CpuSession

from .building import BOOL, FLOAT, HALF, HEADS, INF, INT32, INT64, SIZE, Graph
from .checks import fused_alike

HEADER = '<ir_version: 10, opset_import: ["": 17, "own": 1]>'
IN_OWN = '<domain: "own", opset_import: ["": 17, "own": 1]>'
FUNCTIONS = f"""
{IN_OWN} Leak <slope: float = 0.5> (a) => (r) {{ r = LeakyRelu <alpha: float = @slope> (a) }}
{IN_OWN} Bare <slope> (a) => (r) {{ r = LeakyRelu <alpha: float = @slope> (a) }}
{IN_OWN} Passes <s> (a) => (r) {{ r = own.Leak <slope: float = @s> (a) }}
{IN_OWN} Overrides <s: float = 0.25> (a) => (r) {{ r = own.Leak <slope: float = @s> (a) }}
{IN_OWN} Times <by: float = 3.0> (a) => (r) {{
    c = Constant <value_float: float = @by> ()
    r = Mul (a, c)
}}
{IN_OWN} Branches <s: float = 0.75> (a) => (r) {{
    yes = Constant <value = bool {{1}}> ()
    r = If (yes) <
        then_branch = t () => (float[1] u) {{ u = own.Leak <slope: float = @s> (a) }},
        else_branch = e () => (float[1] w) {{ w = Identity (a) }}>
}}
"""


def factor_of(model):
    inlined = protos.inline_functions(model, lambda _: True)
    assert not inlined.functions
    return -CpuSession(inlined).run({"x": np.array([-1], np.float32)})["y"].item()


@pytest.mark.parametrize(
    ("call", "factor"),
    [
        ("Leak", 0.5),
        ("Leak <slope = 0.125>", 0.125),
        ("Bare", 0.01),
        ("Passes", 0.5),
        ("Passes <s = 2.0>", 2),
        ("Overrides", 0.25),
        ("Times", 3),
        ("Branches", 0.75),
    ],
)
def test_an_attribute_that_a_call_leaves_out_has_its_default(call, factor):
    text = f"{HEADER} g (float[1] x) => (float[1] y) {{ y = own.{call} (x) }} {FUNCTIONS}"
    assert factor_of(parse_model(text)) == pytest.approx(factor)


def test_overloads_are_different_functions():
    model = parse_model(
        f"""{HEADER} g (float[1] x) => (float[1] y) {{ y = own.F:outer (x) }}
        {IN_OWN.replace(">", ', overload: "outer">')} F (a) => (r) {{
            b = own.F:inner (a)
            r = Add (a, b)
        }}
        {IN_OWN.replace(">", ', overload: "inner">')} F (a) => (r) {{ r = Add (a, a) }}"""
    )
    assert factor_of(rewrite(model).model) == 3


@pytest.mark.parametrize("hidden", ["q", "k", "v", "mask"])
@pytest.mark.parametrize("by", ["input", "initializer"])
def test_a_block_in_a_body_reads_the_outer_tensor_whose_name_the_body_reuses(hidden, by):
    g, body = Graph(), Graph()
    q, k, v = (g.Identity(x) for x in g.qkv())
    seen = g.per_key(g.mask(dtype=BOOL))
    body.input("step", [], INT64)
    going = body.Identity(body.input("going", [], BOOL))
    state = body.input(hidden if by == "input" else "state", ["B", HEADS, "S", SIZE])
    total = body.Add(body.weigh(body.Where(seen, body.scores(q, k), -INF), v), state)
    if by == "initializer":
        body.constant(0.5)
        body.stored[-1].name = hidden
        total = body.Mul(total, hidden)
    model = g.model(g.Loop(2, True, g.Neg(v), body=body.graph((going, BOOL), total)))
    fused_alike(model, g.feeds())
    assert rewrite(model, skip=[0]).model == model


def test_a_body_does_not_take_the_type_of_an_outer_namesake():
    model = parse_model(
        f"""{HEADER} g (int32[1] x, int32[1] z, float[1] a, int64 n) => (y) {{
            y = Loop (n, "", a) <body = b (int64 i, bool go, x) => (go, z) {{ z = Neg (x) }}>
        }}"""
    )
    types = ElementTypes(model).of(model.graph)
    assert (types["x"], types["y"]) == (INT32, FLOAT)


def test_the_outputs_of_plugin_nodes_have_declared_types():
    g, branch = Graph(), Graph()
    x, seen = g.input("x", ["B", "S", 32]), g.mask("mask", ["B", 1, "S", "S"], BOOL)
    inner = branch.graph(branch.layer(x))
    x = g.If(g.input("flag", [], BOOL), then_branch=inner, else_branch=inner)
    fused = rewrite(g.model(g.layer(x, lambda scores: g.Where(seen, scores, -INF)))).model
    found = []
    for graph in protos.all_graphs(fused):
        declared = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
        found += [declared[x] for node in filter(protos.is_plugin, graph.node) for x in node.output]
    assert found == [INT32, INT32, HALF, HALF, HALF]
    onnx.shape_inference.infer_shapes(fused, check_type=True)


def test_a_body_takes_no_length_from_after_itself():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
    g (float[B, 2, S, 8] q, bool flag) => (float[B, 2, S, 8] y, int64 half)
    <float low = {-inf}, int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] last = {1}> {
      y = If(flag) <then_branch = t () => (float[B, 2, S, 8] out) {
        shape = Shape(q)  n = Gather(shape, two)  ahead = Div(n, two)
        j = Range(zero, n, one)  i = Unsqueeze(j, last)  end = Add(i, ahead)
        shown = LessOrEqual(j, end)  k = Transpose <perm = [0, 1, 3, 2]> (q)  s = MatMul(q, k)
        z = Where(shown, s, low)  p = Softmax(z)  mixed = MatMul(p, q)  out = Add(mixed, q)
      }, else_branch = e () => (float[B, 2, S, 8] same) { same = Identity(q) }>
      after = Shape(y)  length = Gather(after, two)  half = Div(length, two)
    }""")
    q = np.random.default_rng(0).standard_normal((2, 2, 9, 8), "f")
    fused_alike(model, [{"q": q, "flag": np.array(True)}])
