"""Runs a paged model through mixed steps, beside its original on each sequence alone."""

import itertools

import numpy as np

from trt_fmha_plugin.graph.paged import read_paged
from trt_fmha_plugin.graph.signature import model_inputs
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.expand import expand_model
from trt_fmha_plugin.verification.rows import row_errors

# The new tokens of three sequences at each step: prefills, chunks, decoding, and sitting out.
STEPS = ((5, 11, 0), (1, 6, 3), (1, 1, 9), (0, 1, 1))
WIDTH = 4


def worst_error(original, paged_model, folder=None, vocabulary=50):
    """The largest row error of any wanted token."""
    paged, rng = read_paged(paged_model), np.random.default_rng(0)
    theirs, ours = CpuSession(original, folder), CpuSession(expand_model(paged_model), folder)
    table = rng.permutation(3 * WIDTH).reshape(3, WIDTH).astype(np.int32)
    before, after = ({x.name: x for x in model_inputs(m)} for m in (original, paged_model))
    pools = {n: np.zeros((table.size, *after[n].axes[1:]), after[n].dtype) for n in paged.pools}
    empty = {
        name: np.zeros(
            [1, *(0 if isinstance(x, str) else x for x in before[name].axes[1:])],
            before[name].dtype,
        )
        for name in paged.pools
    }
    pasts, lengths, worst = [empty] * 3, np.zeros(3, np.int32), 0.0
    for counts in STEPS:
        ids, expected = [rng.integers(0, vocabulary, count) for count in counts], []
        for n, own in enumerate(ids):
            if not len(own):
                continue
            total = lengths[n] + len(own)
            feed = {"input_ids": own[None], paged.mask: np.ones((1, total), np.int64)} | pasts[n]
            feed[paged.positions] = np.arange(lengths[n], total)[None]
            results = theirs.run({name: feed[name] for name in before})
            pasts[n] = {past: results.pop(present) for past, present in paged.pools.items()}
            expected.append(results)
        lengths += counts
        wanted = rng.permutation(sum(counts))[: sum(counts) - 1].astype(np.int32)
        feed = pools | {
            # Two spare tokens belong to no sequence.
            "input_ids": np.concatenate([*ids, [0, 0]]),
            "q_offsets": np.array([0, *itertools.accumulate(counts)], np.int32),
            "kv_lengths": lengths,
            "page_table": table,
            "output_indices": wanted,
        }
        results = ours.run(feed)
        pools = {past: results.pop(present) for past, present in paged.pools.items()}
        for name, found in results.items():
            whole = np.concatenate([own[name][0] for own in expected])
            assert found.shape == whole[wanted].shape
            worst = max(worst, row_errors(found, whole[wanted]).max())
    return worst
