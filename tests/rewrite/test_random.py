"""Seeded random attention graphs and near misses: whatever is done to them, the result stays."""

import os

import numpy as np
import pytest
from onnx import AttributeProto, helper

from trt_fmha_plugin import rewrite

from .building import BOOL, FLOAT, INF, INT64, LOWEST, Graph
from .checks import assert_accepted, plugin_nodes, session, unrounded

SEEDS = int(os.environ.get("TRT_FMHA_TEST_GRAPHS", "120"))
SHAPES = ((2, 8, 8, 8), (4, 5, 11, 3), (1, 3, 1, 1))


class RandomBlock:
    """One block. It is `plain` unless a twist was drawn that the plugin may lack."""

    def __init__(self, seed):
        self.rng, self.plain = np.random.default_rng(seed), True
        self.g = Graph(self.pick(11, 12, 13, 14, 17, 18, 21, 23), seed=seed)
        self.heads, self.size = self.pick(1, 2, 4), self.pick(8, 8, 16, 12)
        self.kv_heads = self.pick(*[n for n in (1, 2, 4, 4) if n <= self.heads])
        # Equal lengths let a confusion of axes through to the result.
        self.batch, self.queries = self.pick("B", "B", 4), self.pick("S", "S", "S", 8, 4)
        self.kind = self.pick("self", "self", "cross", "past")
        self.keys = {"self": self.queries, "cross": "T", "past": f"P+{self.queries}"}[self.kind]
        # Input axes with names of their own, each as long as another axis or else 1.
        self.loose, self.functions = {}, []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, share):
        return self.rng.random() < share

    def twist(self, share=0.04):
        drawn = self.chance(share)
        self.plain &= not drawn
        return drawn

    def axes(self, *lengths):
        """Some become axes that may broadcast."""
        shape = []
        for length in lengths:
            name = f"own{len(self.loose)}"
            if self.chance(0.25):
                self.loose[name] = length
            shape.append(name if name in self.loose else length)
        return shape

    def feed(self, **sizes):
        for name, length in self.loose.items():
            sizes[name] = self.pick(1, sum(int(sizes.get(x, x)) for x in str(length).split("+")))
        return self.g.feed(**sizes)

    def share_names(self, model):
        """The axes of masks and biases that may be 1 take the names of those that they meet."""
        for value in model.graph.input:
            for dim in value.type.tensor_type.shape.dim if value.name != "y" else ():
                if isinstance(name := self.loose.get(dim.dim_param), str):
                    dim.dim_param = name

    def build(self):
        g = self.g
        q, k, v = self.operands()
        projections = len(g.nodes)
        scores = self.product(self.scaled(q), self.scaled(k))
        if self.chance(0.15):
            scores = g.Mul(g.Tanh(g.Div(scores, self.pick(2.0, 3.0))), 3.0)
        for _ in range(self.pick(0, 1, 1, 2, 2, 3)):
            scores = self.pick(self.masked, self.masked, self.masked, self.biased)(scores, q, k)
            if self.twist():
                scores = self.pick(g.Tanh, g.Neg, g.Relu, lambda x: g.Mul(x, 1e-4))(scores)
        weights = g.Softmax(scores, axis=self.pick(1, 2) if self.twist() else 3)
        if self.chance(0.2):
            weights = g.Where(g.IsNaN(weights), 0.0, weights)
        if self.twist():
            weights = g.Mul(weights, self.pick(0.5, g.Cast(self.condition(q, k), to=FLOAT)))
        context = g.MatMul(weights, self.scaled(v))
        merged = self.pick(g.merge, g.merge, g.Identity, lambda x: g.Reshape(x, [0, -1]))(context)
        if self.chance(0.15):
            model = g.model(self.in_loop(merged, projections))
        else:
            others = [self.pick(scores, weights)] * self.twist() + [k] * self.chance(0.1)
            model = g.model(merged, *others)
        model.functions.extend(self.functions)
        if self.functions and len(model.opset_import) == 1:
            model.opset_import.add(domain="own", version=1)
        return model

    def in_loop(self, output, first):
        """Moves the later nodes into a body, whose state hides a tensor before them."""
        g, body = self.g, Graph()
        g.nodes, body.nodes = g.nodes[:first], g.nodes[first:]
        read = {name for node in body.nodes for name in node.input}
        hidden = self.pick(*[x for node in g.nodes for x in node.input if x not in read])
        body.input("step", [], INT64)
        going, state = body.Identity(body.input("going", [], BOOL)), body.input(hidden, [])
        graph = body.graph((going, BOOL), body.Neg(state), body.Add(output, body.Sub(state, 0.5)))
        return g.Loop(1, True, 0.5, body=graph, outputs=2)[1]

    def by_default(self, x):
        """Scales in a local function, by an attribute that the call may leave out."""
        body, name = Graph(), f"Scale{len(self.functions)}"
        output = body.Mul("x", body.Constant())
        body.nodes[0].attribute.add(
            name="value_float", ref_attr_name="by", type=AttributeProto.FLOAT
        )
        imports, default = [helper.make_opsetid("", self.g.opset)], helper.make_attribute("by", 0.7)
        self.functions.append(
            helper.make_function("own", name, ["x"], [output], body.nodes, imports, [], [default])
        )
        return getattr(self.g, name)(x, domain="own", **self.pick({}, {}, {"by": 0.4}))

    def rescaled(self, x):
        """The same values, by way of some that FP16 cannot hold. Neg keeps the factors apart."""
        g, factor = self.g, self.pick(1e-6, 1e7)
        return g.Mul(g.Neg(g.Div(x, -factor)), factor) if self.chance(0.15) else x

    def operands(self):
        g, counts = self.g, [self.heads, self.kv_heads, self.kv_heads]
        x = g.input("x", [self.batch, self.queries, 16])
        source = g.input("y", [*self.axes(self.batch), "T", 16]) if self.kind == "cross" else x
        widths = [count * self.size for count in counts]
        if self.kind != "cross" and self.chance(0.4):
            packed, order = g.linear(x, 16, sum(widths)), self.rng.permutation(3)
            order = order if self.chance(0.3) else np.arange(3)
            starts = dict(zip(order, np.cumsum([0, *np.take(widths, order[:2])]), strict=True))
            flat = [g.Slice(packed, [starts[n]], [starts[n] + widths[n]], [2]) for n in range(3)]
        else:
            flat = [
                g.linear(name, 16, n) for name, n in zip((x, source, source), widths, strict=True)
            ]
        q, k, v = map(self.split, map(self.rescaled, flat), counts)
        if self.kind == "past":
            shape = [self.batch, self.kv_heads, "P", self.size]
            k, v = (
                g.Concat(g.input(f"past_{n}", shape), new, axis=2) for n, new in enumerate((k, v))
            )
        return q, self.repeated(k), self.repeated(v)

    def split(self, x, count):
        g = self.g
        if self.chance(0.1):
            return g.Transpose(g.Reshape(x, [0, 0, self.size, count]), perm=[0, 3, 1, 2])
        if self.chance(0.05):
            return g.Reshape(x, [0, count, -1, self.size])
        return g.split(x, count, self.size)

    def repeated(self, x):
        g, copies = self.g, self.heads // self.kv_heads
        if copies == 1 or (self.kv_heads == 1 and self.chance(0.5)):
            return x
        if self.chance(0.2):
            return g.Tile(x, [1, copies, 1, 1])
        spread = g.Expand(g.Unsqueeze(x, axes=[2]), [1, 1, copies, 1, 1])
        return g.Reshape(spread, [0, self.heads, -1, self.size])

    def scaled(self, x):
        g = self.g
        if g.opset >= 12 and self.chance(0.05):
            return self.by_default(x)
        return self.pick(x, x, g.Mul(0.6, x), g.Div(x, [1.7]))

    def product(self, q, k):
        g = self.g
        if self.kv_heads == self.heads and not self.loose and self.chance(0.25):
            merged = (
                g.Reshape(x, g.Concat([-1], g.Slice(g.Shape(x), [2], [4]), axis=0)) for x in (q, k)
            )
            scores = g.MatMul(next(merged), g.Transpose(next(merged), perm=[0, 2, 1]))
            shape = g.Concat([-1, self.heads], g.Slice(g.Shape(scores), [1], [3]), axis=0)
            return self.scaled(g.Reshape(scores, shape))
        if self.chance(0.15):
            return g.Transpose(g.scores(k, q, 0.3), perm=[0, 1, 3, 2])
        return self.scaled(g.scores(q, k, None))

    def condition(self, q, k, depth=0):
        """Where a key is visible. Data never hides key 0, while positions may hide a whole row."""
        g, (i, j) = self.g, self.g.positions(q, k)
        if depth < 2 and self.chance(0.3):
            parts = [self.condition(q, k, depth + 1) for _ in range(2)]
            return self.pick(g.And, g.And, g.Or)(*parts)
        if self.chance(0.5):
            i = g.Add(i, g.Sub(g.length(k), g.length(q)))
        reach, name = self.pick(0, 0, 1, 1, 2, 3, -1, 5000), f"mask_{len(g.inputs)}"
        return self.pick(
            lambda: g.Less(j, g.Add(i, 1)),
            lambda: g.Less(j, g.Add(i, reach)),
            lambda: g.Greater(j, g.Sub(i, reach)),
            lambda: g.Less(g.Abs(g.Sub(i, j)), reach),
            lambda: g.Equal(g.Div(i, 3), g.Div(j, self.pick(3, 3, 4))),
            lambda: g.Equal(g.Mod(j, 2), 0),
            lambda: g.Not(g.Equal(j, i)),
            lambda: g.Greater(i, reach - 2),
            lambda: g.Cast(g.per_key(g.mask(name, self.axes(self.batch, self.keys))), to=BOOL),
            lambda: g.Not(g.Equal(g.per_key(g.mask(name, self.axes(self.batch, self.keys))), 0)),
            lambda: g.mask(
                name, self.axes(self.pick(1, self.heads), self.queries, self.keys), BOOL
            ),
        )()

    def masked(self, scores, q, k):
        g, seen = self.g, self.condition(q, k)
        fill = self.pick(-3.0, 0.0) if self.twist() else self.pick(-INF, -INF, LOWEST, -1e30)
        return self.pick(
            lambda: g.Where(seen, scores, fill),
            lambda: g.Where(g.Not(seen), fill, scores),
            lambda: g.Add(scores, g.Where(seen, 0.0, fill)),
            lambda: g.Sub(scores, g.Mul(g.Sub(1.0, g.Cast(seen, to=FLOAT)), min(-fill, 1e30))),
        )()

    def biased(self, scores, q, k):
        g = self.g
        if self.chance(0.4):
            distance = g.Cast(g.Sub(*g.positions(q, k)), to=FLOAT)
            slopes = self.rng.random((self.heads, 1, 1)) - 0.8
            return g.Add(scores, g.Mul(self.pick(distance, g.Abs(distance)), slopes))
        axes = self.axes(self.batch, self.heads, self.queries, self.keys)
        shape = [self.pick(1, axis) for axis in axes][self.pick(0, 0, 1, 2) :]
        return self.scaled(g.Add(g.input(f"bias_{len(g.inputs)}", shape), scores))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_result_changes(seed):
    block = RandomBlock(seed)
    model = block.build()
    if seed % 2:
        block.share_names(model)
    report = rewrite(model, pack_qkv=block.chance(0.8))
    (entry,) = report.blocks
    assert entry.fused or not block.plain, entry.reason
    if not entry.fused:
        assert "internal error" not in entry.reason
        assert report.model == model
        return
    assert len(plugin_nodes(report.model)) == 1
    feeds = [block.feed(**dict(zip("BSTP", sizes, strict=True))) for sizes in SHAPES]
    assert_accepted(report.model, feeds)
    noted = any("sees no key" in note for note in entry.notes)
    theirs, exact, rounded = map(session, (model, unrounded(report.model), report.model))
    for feed in feeds:
        actual, in_fp16 = exact.run(feed), rounded.run(feed)
        for name, expected in theirs.run(feed).items():
            np.testing.assert_allclose(in_fp16[name], actual[name], atol=2e-2)
            # A query with no key gives zeros in place of NaN or, where noted, an average.
            exempt = (actual[name] == 0) & (noted | np.isnan(expected))
            np.testing.assert_allclose(actual[name], np.where(exempt, 0, expected), atol=1e-4)
