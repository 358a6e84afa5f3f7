"""`rewrite --cache paged` keeps each sequence's results, or names what is in its way."""

import json

import numpy as np
import onnx
import pytest

from tests import corpus
from tests.runtime.test_engine import rtx  # noqa: F401 (a fixture)
from trt_fmha_plugin import CheckError, InputError, build_engine, expand, rewrite, verify
from trt_fmha_plugin.graph.paged import read_paged
from trt_fmha_plugin.graph.signature import model_inputs
from trt_fmha_plugin.runtime.engine_run import is_engine

from .building import BOOL, FLOAT, HEADS, INT64, LOWEST, SIZE, Graph
from .checks import HALF, operators, specs
from .paged_steps import worst_error

WIDTH, ROWS = HEADS * SIZE, 50
SLOPES = np.array([0.5, 0.125]).reshape(HEADS, 1, 1)


class Decoder(Graph):
    """Token ids, a mask over all keys, and for each block a cache that Concat extends."""

    def __init__(self, **options):
        super().__init__(**options)
        self.ids, self.given = (
            self.input("input_ids", ["B", "S"], INT64),
            self.mask(shape=["B", "T"]),
        )
        self.pasts = {
            (n, x): self.input(f"past.{n}.{x}", ["B", HEADS, "P", SIZE])
            for n in (0, 1)
            for x in "kv"
        }
        self.start = self.length(self.pasts[0, "k"])
        self.stop = self.Add(self.start, self.length(self.ids, 1))
        self.queries, self.keys = self.Range(self.start, self.stop, 1), self.Range(0, self.stop, 1)
        self.distance = self.Sub(self.Unsqueeze(self.queries, axes=[1]), self.keys)
        self.presents = []

    def table(self, indices):
        return self.Gather(self.rng.standard_normal((ROWS, WIDTH)), indices)

    def block(self, n, x, change, is_causal):
        q, k, v = (self.split(self.linear(x)) for _ in "qkv")
        k, v = (self.Concat(self.pasts[n, part], new, axis=2) for part, new in (("k", k), ("v", v)))
        self.presents += [k, v]
        shown = self.per_key(self.Cast(self.given, to=BOOL))
        shown = self.And(shown, self.Greater(self.distance, -1)) if is_causal else shown
        scores = self.Where(shown, change(self, self.scores(q, k)), LOWEST)
        return self.Add(x, self.linear(self.merge(self.weigh(scores, v))))

    def whole(
        self, embed=lambda g, x: x, change=lambda g, s: s, head=lambda g, x: x, is_causal=True
    ):
        x = embed(self, self.table(self.ids))
        for n in (0, 1):
            x = self.block(n, x, change, is_causal)
        return self.model(self.linear(head(self, x), columns=7), *self.presents)


def paged_alike(model):
    fused = rewrite(model, cache="paged", page_size=8, strict=True).model
    assert worst_error(model, fused) < HALF
    return fused


@pytest.mark.parametrize("name", ["llama_past_ts17_sdpa_hf4", "gpt2_past_dy18_sdpa"])
def test_an_export_gets_the_paged_interface(name):
    fused = paged_alike(corpus.model(name))
    inputs = {entry.name: (entry.dtype.name, entry.axes) for entry in model_inputs(fused)}
    pools = {f"past_key_values.{n}.{x}" for n in (0, 1) for x in ("key", "value")}
    assert inputs == {
        "input_ids": ("int64", ("tokens",)),
        **dict.fromkeys(pools, ("float16", ("pages", 8, 2, 32))),
        "q_offsets": ("int32", ("sequences + 1",)),
        "kv_lengths": ("int32", ("sequences",)),
        "page_table": ("int32", ("sequences", "width")),
        "output_indices": ("int32", ("outputs",)),
    }
    assert operators(fused)["FmhaKvAppend"] == 2
    assert rewrite(fused, cache="paged", page_size=8, strict=True).model == fused


def vector(g, scalar):
    return g.Unsqueeze(scalar, axes=[0])


def counted_in_the_mask(g, x):
    counts = g.Sub(g.Mul(g.CumSum(g.given, 1), g.given), 1)
    return g.Add(x, g.table(g.Add(g.Slice(counts, vector(g, g.start), [2**62], [1]), 2)))


def counted_from_the_end(g, x):
    start = vector(g, g.Neg(g.length(g.ids, 1)))
    return g.Add(x, g.table(g.Slice(g.Sub(g.CumSum(g.given, 1), 1), start, [2**62], [1])))


def sines_of_all_keys(g, x):
    angles = g.Mul(g.Unsqueeze(g.Cast(g.keys, to=FLOAT), axes=[1]), np.linspace(0.1, 1, WIDTH))
    return g.Add(x, g.Slice(g.Sin(angles), vector(g, g.start), vector(g, g.stop), [0]))


def stored_rows(g, x):
    table = g.rng.standard_normal((1, ROWS, WIDTH))
    return g.Add(x, g.Slice(table, vector(g, g.start), vector(g, g.stop), [1]))


def tiled_rows(g, x):
    """As GPT-J reads its table."""
    batch = vector(g, g.length(g.ids, 0))
    table = g.Tile(g.rng.standard_normal((1, ROWS, WIDTH)), g.Concat(batch, [1, 1], axis=0))
    rows = g.Tile(g.Unsqueeze(g.queries, axes=[0, 2]), g.Concat(batch, [1, WIDTH], axis=0))
    return g.Add(x, g.GatherElements(table, rows, axis=1))


@pytest.mark.parametrize(
    ("embed", "limit"),
    [
        (lambda g, x: g.Add(x, g.table(g.queries)), ROWS),
        (counted_in_the_mask, ROWS - 2),
        (counted_from_the_end, ROWS),
        (sines_of_all_keys, None),
        (stored_rows, ROWS),
        (tiled_rows, ROWS),
    ],
)
def test_positions_that_the_export_derives(embed, limit):
    assert read_paged(paged_alike(Decoder().whole(embed))).max_length == limit


def at_most_one(g):
    return g.Min(g.length(g.ids, 1), 1)


def stored_row(g, x):
    table = g.Slice(g.rng.standard_normal((ROWS, WIDTH)), [0], vector(g, g.Add(g.start, 1)), [0])
    return g.Slice(table, vector(g, g.start), [2**62], [0])


def cut_row(g, x):
    ends = vector(g, g.start), vector(g, g.Add(g.start, 1))
    row = g.Slice(g.rng.standard_normal((ROWS, WIDTH)), *ends, [0])
    return g.Slice(row, [0], vector(g, g.length(x, 1)), [0])


SINGLE_ROWS = {
    "a slice of a slice": stored_row,
    "a clamped slice": lambda g, x: g.Slice(x, [0], vector(g, at_most_one(g)), [1]),
    "a clamped range": lambda g, x: g.table(g.Range(g.start, g.Add(g.start, at_most_one(g)), 1)),
    "a slice of one row": cut_row,
}


@pytest.mark.parametrize("name", SINGLE_ROWS)
def test_one_row_that_broadcasts_is_not_taken_for_a_row_of_each_token(name):
    model = Decoder().whole(lambda g, x: g.Add(x, SINGLE_ROWS[name](g, x)))
    assert "may broadcast" in rewrite(model, cache="paged").paging.reason


def test_three_rows_of_positions_are_refused():
    def embed(g, x):
        rows = g.table(g.input("position_ids", [3, "S"], INT64))
        return g.Add(x, g.ReduceSum(rows, axes=[0]))

    assert "one position for each" in rewrite(Decoder().whole(embed), cache="paged").paging.reason


def test_a_window_stays_and_a_linear_bias_becomes_alibi():
    def change(g, scores):
        biased = g.Add(scores, g.Mul(g.Cast(g.keys, to=FLOAT), SLOPES))
        return g.Where(g.Less(g.distance, 4), biased, LOWEST)

    for spec in specs(paged_alike(Decoder().whole(change=change))):
        assert spec.window_left == 3 and "alibi_slopes" in spec.inputs


def test_only_the_wanted_tokens_reach_the_head():
    nodes = list(paged_alike(Decoder().whole()).graph.node)
    last = max(n for n, node in enumerate(nodes) if node.op_type == "FmhaAttention")
    picked = next(n for n, node in enumerate(nodes) if n > last and "output_indices" in node.input)
    assert "MatMul" not in [node.op_type for node in nodes[last:picked]]


LAST_TOKENS = {
    "Gather": lambda g, x: g.Gather(x, -1, axis=1),
    "Gather and Unsqueeze": lambda g, x: g.Unsqueeze(g.Gather(x, -1, axis=1), axes=[1]),
    "Gather by length": lambda g, x: g.Gather(x, vector(g, g.Sub(g.length(x, 1), 1)), axis=1),
    "Slice": lambda g, x: g.Slice(x, [-1], [2**62], [1]),
}


@pytest.mark.parametrize("name", LAST_TOKENS)
def test_a_head_for_the_last_token_serves_each_wanted_token(name):
    whole, source = Decoder().whole(), Decoder().whole(head=LAST_TOKENS[name])
    for theirs, ours in zip(whole.graph.output, source.graph.output, strict=True):
        whole.graph.node.append(onnx.helper.make_node("Identity", [theirs.name], [ours.name]))
        theirs.name = ours.name
    fused = rewrite(source, cache="paged", page_size=8, strict=True).model
    assert worst_error(whole, fused) < HALF
    assert verify(source, fused, backend="cpu", shapes="input_ids:1x20").passed


@pytest.mark.parametrize(
    "head",
    [
        lambda g, x: g.Gather(x, 0, axis=1),
        lambda g, x: g.Slice(x, [-2], [-1], [1]),
        lambda g, x: g.Slice(x, [-2], [2**62], [1]),
        lambda g, x: g.Add(x, LAST_TOKENS["Slice"](g, x)),
        lambda g, x: g.Softmax(LAST_TOKENS["Slice"](g, x), axis=0),
    ],
)
def test_other_picks_of_tokens_are_refused(head):
    assert "mixes tokens" in rewrite(Decoder().whole(head=head), cache="paged").paging.reason


def test_an_output_may_join_the_batch_with_its_tokens():
    source = Decoder().whole(head=lambda g, x: g.Reshape(x, [-1, WIDTH]))
    fused = rewrite(source, cache="paged", strict=True).model
    assert verify(source, fused, backend="cpu", shapes="input_ids:1x20").passed


def test_an_output_may_not_join_its_tokens_with_their_features():
    graph = Decoder()
    logits, *presents = (value.name for value in graph.whole().graph.output)
    source = graph.model(graph.Reshape(logits, [0, -1]), *presents)
    assert "is not [batch, tokens, ...]" in rewrite(source, cache="paged").paging.reason


def test_a_table_that_is_read_transposed_is_not_misread():
    def embed(g, x):
        table = g.Transpose(g.rng.standard_normal((1, WIDTH, WIDTH)), perm=[0, 2, 1])
        return g.Add(x, g.Slice(table, vector(g, g.start), vector(g, g.stop), [1]))

    assert "own position" in rewrite(Decoder().whole(embed), cache="paged").paging.reason


REFUSALS = {
    "mixes tokens": {"embed": lambda g, x: g.CumSum(x, 1)},
    "it mixes": {"head": lambda g, x: g.Sub(x, g.ReduceMean(x, axes=[1]))},
    "not causal": {"is_causal": False},
    "not linear": {"change": lambda g, s: g.Add(s, g.Sin(g.Cast(g.keys, to=FLOAT)))},
    "hides more": {"change": lambda g, s: g.Where(g.Equal(g.Mod(g.distance, 2), 0), s, LOWEST)},
    "sequence's length": {"embed": lambda g, x: g.Div(x, g.Cast(g.stop, to=FLOAT))},
    "own position": {"embed": lambda g, x: g.Add(x, g.table(g.Sub(g.queries, g.start)))},
    "recurrent states": {"embed": lambda g, x: g.Add(x, g.input("state", ["B", 1, WIDTH]))},
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_what_cannot_be_proved_is_refused(reason):
    model = Decoder().whole(**REFUSALS[reason])
    report = rewrite(model, cache="paged")
    assert reason in report.paging.reason
    assert report.model == rewrite(model).model
    with pytest.raises(CheckError, match="not paged"):
        rewrite(model, cache="paged", strict=True)


def test_a_mask_for_each_query_is_not_taken_for_padding():
    graph = Decoder()
    graph.inputs[1].type.tensor_type.shape.dim[0].dim_param = "S"
    graph.per_key = lambda mask: mask
    assert "mask of [batch, keys]" in rewrite(graph.whole(), cache="paged").paging.reason


@pytest.mark.parametrize("name", ["key_bias", "additive_mask"])
def test_floats_that_are_added_for_each_key_are_not_dropped(name):
    graph = Decoder()
    del graph.inputs[1]
    given = graph.input(name, ["B", "T"])
    graph.given = graph.constant(np.ones((1, 1), np.int64))
    model = graph.whole(change=lambda g, scores: g.Add(scores, g.per_key(given)))
    assert name in rewrite(model, cache="paged").paging.reason


@pytest.mark.parametrize("dtype", [FLOAT, INT64])
def test_a_mask_whose_zeros_show_keys_is_not_replaced_by_ones(dtype):
    graph = Decoder()
    del graph.inputs[1]
    given = graph.input("attention_mask", ["B", "T"], dtype)
    zero = graph.Cast(0, to=dtype)
    graph.given = graph.Not(graph.Less(given, zero))

    def counted(g, x):
        counts = g.CumSum(g.Cast(g.Equal(given, zero), to=INT64), 1)
        return g.Add(x, g.table(g.Slice(counts, vector(g, g.start), [2**62], [1])))

    assert not rewrite(graph.whole(embed=counted), cache="paged").paging.done


@pytest.mark.parametrize(
    ("name", "is_gone"),
    [
        ("position_ids", True),
        ("positionIds", True),
        ("decoder_positions.1", True),
        ("composition_ids", False),
        ("image_position_mask", False),
        ("image_position_ids", False),
    ],
)
def test_which_names_mean_positions(name, is_gone):
    graph = Decoder()
    given = graph.input(name, ["B", "S"], INT64)
    report = rewrite(graph.whole(embed=lambda g, x: g.Add(x, g.table(given))), cache="paged")
    assert report.paging.positions == (name if is_gone else None)
    assert (name in [value.name for value in report.model.graph.input]) != is_gone


def test_a_model_without_a_cache_is_refused():
    assert "past" in rewrite(corpus.path("bert_dy18_sdpa"), cache="paged").paging.reason


@pytest.mark.parametrize("options", [{"page_size": 12}, {"unpad": True}, {"cache": "static"}])
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=r"multiple of 8|no padding|choose 'paged'"):
        rewrite(corpus.path("gpt2_past_dy18_sdpa"), **{"cache": "paged"} | options)


def test_the_command(cli, tmp_path):
    source, report = corpus.path("gpt2_past_dy18_sdpa"), tmp_path / "report.json"
    outcome = cli(
        "rewrite", source, "-o", tmp_path / "p.onnx", "--cache", "paged", "--report", report
    )
    assert "4 pools with pages of 64 tokens" in outcome.out
    assert "attention_mask was taken for the mask" in outcome.out
    assert json.loads(report.read_text())["paging"]["done"]


def test_it_builds_in_tensorrt_rtx(rtx, tmp_path):  # noqa: F811
    fused = rewrite(corpus.path("llama_past_ts17_sdpa_hf4"), cache="paged", page_size=8).model
    onnx.save(expand(fused), tmp_path / "m.onnx")
    shapes = dict.fromkeys(read_paged(fused).pools, (6, 8, 2, 32))
    shapes |= {"input_ids": (9,), "q_offsets": (3,), "kv_lengths": (2,), "page_table": (2, 3)}
    shapes |= {"output_indices": (2,)}
    rtx(build_engine, tmp_path / "m.onnx", tmp_path / "m.engine", opt_shapes=shapes)
    assert is_engine(tmp_path / "m.engine")


def one_layer(batch="B", kv_heads=HEADS, size=SIZE, given_out=lambda g, x: x):
    """Four heads, whose key heads are repeated as transformers does it."""
    g = Graph()
    ids, group = g.input("input_ids", [batch, "S"], INT64), 4 // kv_heads
    x = g.Gather(g.rng.standard_normal((ROWS, WIDTH)), ids)
    q, *new = (g.split(g.linear(x, columns=n * size), n, size) for n in (4, kv_heads, kv_heads))
    pasts = [g.input(f"past.{part}", [batch, kv_heads, "P", size]) for part in "kv"]
    presents = [g.Concat(*pair, axis=2) for pair in zip(pasts, new, strict=True)]
    k, v = (
        g.Reshape(g.Expand(g.Unsqueeze(x, axes=[2]), [1, 1, group, 1, 1]), [0, 4, -1, size])
        for x in presents
    )
    i, j = g.positions(q, presents[0])
    scores = g.Where(g.Greater(j, g.Add(i, g.length(pasts[0]))), LOWEST, g.scores(q, k))
    out = g.linear(g.merge(g.weigh(scores, v)), 4 * size, 7)
    return g.model(out, *(given_out(g, x) for x in presents))


@pytest.mark.parametrize("batch", [1, 2, "B"])
def test_key_heads_are_not_taken_for_a_batch(batch):
    model = one_layer(batch)
    fused = rewrite(model, cache="paged", strict=True).model
    assert [(spec.num_heads, spec.num_kv_heads) for spec in specs(fused)] == [(4, HEADS)]
    assert verify(model, fused, backend="cpu").passed


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"size": 20}, "no multiple of 8"),
        ({"given_out": lambda g, x: g.Slice(x, [-7], [2**62], [2])}, "cut to a window"),
    ],
)
def test_a_cache_that_cannot_be_paged_is_named(options, reason):
    assert reason in rewrite(one_layer(**options), cache="paged").paging.reason


def in_segment(g, ids):
    own = g.Slice(ids, vector(g, g.start), [2**62], [1])
    return g.Where(g.Equal(g.Unsqueeze(own, axes=[1, 3]), g.per_key(ids)), 0.0, LOWEST)


@pytest.mark.parametrize(
    ("name", "dtype", "bias"),
    [
        ("segments", INT64, in_segment),
        ("boost", INT64, lambda g, x: g.per_key(g.Cast(x, to=FLOAT))),
        ("padding_mask", FLOAT, lambda g, x: g.per_key(g.Mul(x, -1e9))),
    ],
)
def test_ones_do_not_stand_for_other_inputs_of_each_key(name, dtype, bias):
    g = Decoder()
    g.inputs.pop(1)
    g.given = g.Expand(1, g.Concat(vector(g, g.length(g.ids, 0)), vector(g, g.stop), axis=0))
    other = g.input(name, ["B", "T"], dtype)
    paging = rewrite(g.whole(change=lambda g, s: g.Add(s, bias(g, other))), cache="paged").paging
    assert name in paging.reason


def test_a_model_whose_every_tensor_is_external(tmp_path):
    inline, external = corpus.path("llama_past_ts17_sdpa_hf4"), tmp_path / "model.onnx"
    options = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    onnx.save(onnx.load(inline), external, **options)
    report = rewrite(external, tmp_path / "paged.onnx", cache="paged", strict=True)
    assert report.paging == rewrite(inline, cache="paged").paging
