"""A paged model's RoPE and QK norms move into FmhaKvAppend, and near misses keep their results."""

import numpy as np
import pytest

from trt_fmha_plugin import rewrite, verify
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.ops.operators import KvAppendSpec
from trt_fmha_plugin.runtime.conversion import convert_precision

from .building import BOOL, FLOAT, HEADS, INT64, LOWEST, SIZE
from .checks import HALF, operators
from .paged_steps import worst_error
from .test_cache import ROWS, WIDTH, Decoder


class Rotary(Decoder):
    """`change(g, x, part)` gets Q and K as [batch, heads, tokens, size]."""

    def __init__(
        self, change, project=lambda g, x: [g.split(g.linear(x)) for _ in "qkv"], opset=17
    ):
        super().__init__(opset=opset)
        self._change, self._project = change, project

    def rows(self, seed, width=SIZE):
        """A table of any values, which each use gathers anew."""
        return self.Gather(np.random.default_rng(seed).uniform(-1, 1, (ROWS, width)), self.queries)

    def part(self, x, start, stop, step=1):
        return self.Slice(x, [start], [stop], [3], [step])

    def block(self, n, x, *_):
        q, k, v = self._project(self, x)
        q, k = self._change(self, q, "q"), self._change(self, k, "k")
        k, v = (self.Concat(self.pasts[n, part], new, axis=2) for part, new in (("k", k), ("v", v)))
        self.presents += [k, v]
        shown = self.per_key(self.Cast(self.given, to=BOOL))
        shown = self.And(shown, self.Greater(self.distance, -1))
        scores = self.Where(shown, self.scores(q, k), LOWEST)
        return self.Add(x, self.linear(self.merge(self.weigh(scores, v))))


def halves(g, x, _, size=SIZE, seed=0, sign=-1.0):
    swapped = g.Concat(g.Mul(g.part(x, size // 2, size), sign), g.part(x, 0, size // 2), axis=3)
    return g.Add(g.Mul(x, g.rows(seed, size)), g.Mul(g.rows(1, size), swapped))


def partial(g, x, part, size=12):
    return g.Concat(halves(g, g.part(x, 0, size), part, size), g.part(x, size, SIZE), axis=3)


def pairs(g, x, _):
    even, odd = g.part(x, 0, SIZE, 2), g.part(x, 1, SIZE, 2)
    cos, sin = g.rows(0, SIZE // 2), g.rows(1, SIZE // 2)
    turned = g.Sub(g.Mul(even, cos), g.Mul(odd, sin)), g.Add(g.Mul(even, sin), g.Mul(odd, cos))
    return g.Reshape(g.Concat(*(g.Unsqueeze(y, axes=[4]) for y in turned), axis=4), [0, 0, 0, -1])


def operator(g, x, _, **attributes):
    tables = (np.random.default_rng(n).uniform(-1, 1, (ROWS, 4)) for n in (0, 1))
    positions = g.Expand(g.queries, g.Shape(g.ids))
    return g.RotaryEmbedding(x, *tables, positions, rotary_embedding_dim=8, **attributes)


def norm(g, x, part, axes=(-1,), epsilon=0.3, gains=(SIZE,), power=2.0):
    root = g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, power), axes=axes), epsilon))
    unit = g.Div(x, root) if part == "q" else g.Mul(g.Div(1.0, root), x)
    return g.Mul(g.Add(g.rng.uniform(-0.5, 0.5, gains), 1.0), unit)


def fused_alike(graph, **options):
    model = graph.whole()
    report = rewrite(model, cache="paged", page_size=8, strict=True, **options)
    assert worst_error(model, report.model) < HALF
    nodes = filter(protos.is_kv_append, report.model.graph.node)
    one, other = (KvAppendSpec.from_attributes(protos.attributes(node)) for node in nodes)
    assert one == other and report.paging.fused_rope == 2 * bool(one.rotary_size)
    return one, report.model


@pytest.mark.parametrize(
    ("change", "size", "interleaved"),
    [
        (halves, SIZE, False),
        (lambda g, x, part: halves(g, x, part, sign=1.0), SIZE, False),
        (lambda g, x, part: g.Neg(halves(g, x, part)), SIZE, False),
        (partial, 12, False),
        (pairs, SIZE, True),
        (operator, 8, False),
        (lambda g, x, part: operator(g, x, part, interleaved=1), 8, True),
    ],
)
def test_a_layer_is_its_projections_and_two_nodes(change, size, interleaved):
    spec, fused = fused_alike(Rotary(change, opset=23))
    assert (spec.rotary_size, spec.rotary_interleaved) == (size, interleaved)
    assert operators(fused)["MatMul"] == 2 * 2 + 1
    first, second = (
        dict(zip(spec.inputs, node.input, strict=True))
        for node in filter(protos.is_kv_append, fused.graph.node)
    )
    assert (first["cos"], first["sin"]) == (second["cos"], second["sin"])


@pytest.mark.parametrize(
    ("normalise", "opset"),
    [(norm, 17), (lambda g, x, _: g.RMSNormalization(x, g.rng.random(SIZE), epsilon=0.3), 23)],
)
def test_norms_move_too(normalise, opset):
    spec, fused = fused_alike(Rotary(lambda g, x, n: halves(g, normalise(g, x, n), n), opset=opset))
    assert {"q_norm", "k_norm", "cos"} <= set(spec.inputs)
    assert spec.norm_epsilon == pytest.approx(0.3)
    assert operators(fused).keys().isdisjoint(("ReduceMean", "RMSNormalization"))


def test_the_operator_ties_given_positions_to_the_tokens():
    def change(g, x, _):
        tables = (np.random.default_rng(n).uniform(-1, 1, (ROWS, SIZE // 2)) for n in (0, 1))
        return g.RotaryEmbedding(x, *tables, "position_ids")

    graph = Rotary(change, opset=23)
    graph.input("position_ids", ["B", "S"], INT64)
    assert fused_alike(graph)[0].rotary_size == SIZE


def test_what_a_norm_takes_may_be_too_large_for_fp16():
    def project(g, x):
        return [
            g.split(g.MatMul(x, g.rng.standard_normal((WIDTH, WIDTH)) * n)) for n in (1e5, 1e5, 0.2)
        ]

    assert "q_norm" in fused_alike(Rotary(norm, project))[0].inputs


@pytest.mark.parametrize(
    "change",
    [
        lambda g, x, part: halves(g, x, part, seed=ord(part)),
        lambda g, x, part: halves(g, x, part) if part == "q" else x,
        lambda g, x, part: halves(g, x, part, sign=0.5),
        lambda g, x, part: partial(g, x, part, 6),
        lambda g, x, part: norm(g, halves(g, x, part), part),
        lambda g, x, part: (
            g.Slice(halves(g, x, part), [-1], [-99], [3], [-1])
            if part == "k"
            else halves(g, x, part)
        ),
        lambda g, x, part: g.Concat(g.part(x, 0, 8), halves(g, g.part(x, 8, 16), part, 8), axis=3),
        lambda g, x, _: g.Add(g.Mul(x, g.rows(0)), g.Mul(g.Gather(x, [1, 0], axis=1), g.rows(1))),
        lambda g, x, _: g.Add(
            g.Mul(x, g.rows(0)), g.Mul(g.Gather(x, np.roll(range(SIZE), 1), axis=3), g.rows(1))
        ),
    ],
)
def test_other_rotations_keep_their_results(change):
    fused_alike(Rotary(change))


@pytest.mark.parametrize(
    "options",
    [{"axes": (1, 3)}, {"axes": (1,)}, {"gains": (HEADS, 1, SIZE)}, {"power": 4.0}],
)
def test_other_norms_stay(options):
    spec, _ = fused_alike(Rotary(lambda g, x, n: halves(g, norm(g, x, n, **options), n)))
    assert spec.rotary_size and {"q_norm", "k_norm"}.isdisjoint(spec.inputs)


def test_of_two_epsilons_one_stays():
    spec, _ = fused_alike(Rotary(lambda g, x, n: norm(g, x, n, epsilon=0.1 + (n == "k"))))
    assert "q_norm" in spec.inputs and "k_norm" not in spec.inputs


def one_projection(order):
    def project(g, x):
        sizes = {"p": 3, "h": HEADS}
        whole = g.Reshape(g.linear(x, columns=3 * WIDTH), [0, 0, *map(sizes.get, order), SIZE])
        parts = (g.Gather(whole, n, axis=2 + order.index("p")) for n in range(3))
        return [g.Transpose(part, perm=[0, 2, 1, 3]) for part in parts]

    return project


@pytest.mark.parametrize("order", ["ph", "hp"])
def test_a_packed_projection_is_read_where_it_lies(order):
    spec, _ = fused_alike(Rotary(halves, one_projection(order)))
    assert spec.new_layout == f"s({order}d)"


def reversed_heads(widths, weight):
    def project(g, x):
        products = (g.MatMul(x, weight(g, g.rng.normal(0, 0.2, (WIDTH, n)))) for n in widths)
        sums = (g.Add(y, g.rng.random(n)) for y, n in zip(products, widths, strict=True))
        whole = g.Concat(*sums, axis=2)
        order = np.arange(3 * WIDTH).reshape(-1, SIZE)[::-1].reshape(3, WIDTH)
        return [g.split(g.Gather(whole, own, axis=2)) for own in order]

    return project


@pytest.mark.parametrize("widths", [(3 * WIDTH,), (WIDTH, 2 * WIDTH)])
@pytest.mark.parametrize(
    ("weight", "joins"),
    [
        (lambda g, w: w, False),
        (lambda g, w: g.Transpose(w.T), False),
        (lambda g, w: g.DequantizeLinear((w * 100).astype(np.int8), 0.01), True),
    ],
)
def test_weights_are_put_in_order_unless_they_are_quantised(widths, weight, joins):
    spec, fused = fused_alike(Rotary(halves, reversed_heads(widths, weight)))
    columns = [n for n in fused.graph.node if protos.attributes(n).get("axis") == 1]
    assert spec.rotary_size and any(n.op_type == "Concat" for n in columns) == joins


def test_projections_that_cannot_be_merged_are_joined():
    def project(g, x):
        return [g.split(g.Add(g.linear(x), g.linear(g.linear(x, columns=4), 4))) for _ in "qkv"]

    assert fused_alike(Rotary(partial, project))[0].rotary_size == 12
    spec, fused = fused_alike(Rotary(halves), pack_qkv=False)
    assert spec.rotary_size and operators(fused)["MatMul"] == 2 * 4 + 1


@pytest.mark.parametrize(("precision", "fp8"), [("fp16", False), ("fp16", True), ("bf16", True)])
def test_a_converted_projection_is_read_in_16_bits(precision, fp8):
    model = Rotary(lambda g, x, n: halves(g, norm(g, x, n), n)).whole()
    ids = {"input_ids": np.arange(ROWS)[None]}
    options = {"cache_type": "fp8", "calibration": ids} if fp8 else {}
    converted = convert_precision(rewrite(model, cache="paged", **options).model, None, precision)
    casts = [node for node in converted.graph.node if node.op_type == "Cast"]
    widened = {node.output[0] for node in casts if protos.attributes(node)["to"] == FLOAT}
    assert widened.isdisjoint(
        n.input[-1] for n in filter(protos.is_kv_append, converted.graph.node)
    )
    assert verify(model, converted, backend="cpu", shapes="input_ids:1x20").passed


MOVES = (
    lambda g, x: g.Neg(x),
    lambda g, x: g.Slice(x, [-1], [-99], [1], [-1]),
    lambda g, x: g.Slice(x, [-1], [-99], [3], [-1]),
    lambda g, x: g.Gather(x, np.roll(range(-SIZE, 0), 3), axis=3),
    lambda g, x: g.Tile(g.part(x, 0, SIZE // 2), [1, 1, 1, 2]),
    lambda g, x: g.Expand(g.Slice(x, [0], [1], [1]), [1, HEADS, 1, 1]),
    lambda g, x: g.Concat(*g.Split(x, [2, SIZE - 2], axis=-1, outputs=2)[::-1], axis=-1),
    lambda g, x: g.Reshape(g.Neg(g.Reshape(x, [-1, SIZE])), g.Shape(x)),
    lambda g, x: g.split(g.Reshape(g.Transpose(x, perm=[0, 2, 3, 1]), [0, 0, -1])),
)


@pytest.mark.parametrize("seed", range(12))
def test_any_moves_between_the_steps_keep_the_result(seed):
    def change(g, x, part):
        rng = np.random.default_rng([seed, ord(part) * (seed % 2)])
        for step in (norm, rng.choice([halves, partial, pairs]), lambda g, x, _: x):
            for move in rng.choice(MOVES, rng.integers(3)):
                x = move(g, x)
            x = step(g, x, part)
        return x

    fused_alike(Rotary(change))
