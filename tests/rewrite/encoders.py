"""Small encoders with a padding mask, and the check that unpadding keeps their results."""

import numpy as np
from onnx import helper

import trt_fmha_plugin
from trt_fmha_plugin import expand, rewrite
from trt_fmha_plugin.graph.signature import model_inputs
from trt_fmha_plugin.graph.unpadded import read_unpadded
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.verification.feeds import adapt_feed
from trt_fmha_plugin.verification.rows import row_errors

from .building import BOOL, FLOAT, HEADS, LOWEST, SIZE, Graph
from .checks import EXACT, assert_accepted, unrounded

WIDTH = HEADS * SIZE
# Right padding, left padding, holes, one token, and no padding.
MASKS = np.array(
    [[int(x) for x in row] for row in ("1110000", "0001111", "0101101", "0010000", "1111111")]
)
RIGHT = -np.sort(-MASKS)


class Encoder(Graph):
    """Hidden states of [B, S, WIDTH] and a mask, or the same with fixed sizes."""

    def __init__(self, shape=("B", "S"), mask_name="mask", **options):
        super().__init__(**options)
        self.mask_name = mask_name
        self.x, self.given = self.input("x", [*shape, WIDTH]), self.mask(mask_name, shape)
        self.column = self.Unsqueeze(self.Cast(self.given, to=FLOAT), axes=[2])
        self.is_real = self.Cast(self.column, to=BOOL)

    def block(self, x, change=lambda g, scores: scores):
        def masked(scores):
            keys = self.per_key(self.Cast(self.given, to=BOOL))
            return self.Where(keys, change(self, scores), LOWEST)

        return self.Add(x, self.layer(x, masked))

    def distance(self):
        steps = self.Range(0, self.length(self.x, 1), 1)
        return self.Sub(self.Unsqueeze(steps, axes=[1]), steps)

    def padded(self, mask=MASKS):
        return self.feed(B=len(mask), S=mask.shape[1]) | {self.mask_name: mask}


def assert_same(model, report, feed):
    """At every real token and in every other output; with spare indices too."""
    fused, expected = unrounded(report.model), CpuSession(model).run(feed)
    session, unpadded = CpuSession(expand(fused)), read_unpadded(fused)
    feeds = [adapt_feed(feed, model_inputs(fused))]
    assert_accepted(report.model, feeds)
    if "token_indices" in feeds[0]:
        feeds += [feed | {"token_indices": trt_fmha_plugin.token_indices(feed[unpadded.mask], 64)}]
    for own in feeds:
        results = session.run(own)
        results = unpadded.aligned(feed, results, expected) if unpadded else results
        for name, array in expected.items():
            assert results[name].shape == array.shape
            assert row_errors(results[name], array).max() < EXACT, name


def unpadded_alike(model, feed, **options):
    report = rewrite(model, unpad=True, strict=True, **options)
    assert_same(model, report, feed)
    return report


def refused_at(model, op, **options):
    report = rewrite(model, unpad=True, **options)
    assert report.unpadding.blocking_node.startswith(op)
    assert report.model == rewrite(model, **options).model
    return report.unpadding.reason


def branch(op, *inputs):
    output = helper.make_tensor_value_info(op, FLOAT, None)
    return helper.make_graph([helper.make_node(op, inputs, [op])], op, [], [output])


def last_real(g, x):
    numbers = g.Mul(g.given, g.Range(0, g.length(x, 1), 1))
    return g.ArgMax(numbers, axis=1, keepdims=1)


def by_count(g, x):
    """Right for padding on the right; otherwise it may well pick padding."""
    return g.Sub(g.ReduceSum(g.given, axes=[1]), 1)


def flat_gather(g, x):
    starts = g.Mul(g.Range(0, g.length(x, 0), 1), g.length(x, 1))
    return g.Gather(g.Flatten(x, axis=2), g.Add(starts, g.Squeeze(by_count(g, x), axes=[1])))
