"""FmhaKvAppend nodes with a packed projection, and their float64 answers by plain loops."""

import itertools
from dataclasses import dataclass

import numpy as np

from tests.problems import BF16, FP8, lay_out
from trt_fmha_plugin.ops.operators import KvAppendSpec

PAGE = 8


@dataclass
class Projection:
    heads: int = 6
    kv_heads: int = 2
    size: int = 64
    v_size: int = 0
    turned: int = 0
    interleaved: bool = False
    norms: str = ""
    layout: str = "s(phd)"
    dtype: object = np.float16
    fp8: bool = False
    # With a b in the layout, the counts are equal and there are no pages.
    counts: tuple = (11, 0, 1, 20)

    def __post_init__(self):
        rng, batch = np.random.default_rng(0), len(self.counts)
        self.half = np.dtype(np.float16 if self.dtype == np.float32 else self.dtype)
        self.packed = "b" not in self.layout
        self.sizes = self.size, self.size, self.v_size or self.size
        # Two spare tokens belong to no sequence.
        self.tokens = (1, sum(self.counts) + 2) if self.packed else (batch, self.counts[0])
        counts = self.heads, self.kv_heads, self.kv_heads
        gains = (1e6 if self.dtype == np.float32 and x in self.norms else 1 for x in "qkv")
        self.parts = [
            (gain * rng.standard_normal((self.tokens[0], n, self.tokens[1], d))).astype(self.dtype)
            for n, d, gain in zip(counts, self.sizes, gains, strict=True)
        ]
        outer = (5 * batch, PAGE) if self.packed else (batch, 5 * PAGE)
        self.feed = {
            f"{name}_cache": rng.standard_normal((*outer, self.kv_heads, size)).astype(
                FP8 if self.fp8 else self.half
            )
            for name, size in zip("kv", self.sizes[1:], strict=True)
        }
        self.feed["qkv"] = lay_out(self.parts, self.layout)
        self.feed["kv_lengths"] = (self.counts + rng.integers(0, 20, batch)).astype(np.int32)
        if self.packed:
            self.feed["page_table"] = rng.permutation(5 * batch).reshape(batch, 5).astype(np.int32)
            self.feed["q_offsets"] = np.array([0, *itertools.accumulate(self.counts)], np.int32)
        for name in ("cos", "sin") if self.turned else ():
            shape = (*self.tokens[self.packed :], self.turned)
            self.feed[name] = rng.uniform(-1, 1, shape).astype(np.float32)
        for name in self.norms:
            self.feed[f"{name}_norm"] = rng.uniform(0.5, 2, self.size).astype(np.float32)
        self.spec = KvAppendSpec(
            inputs=tuple(self.feed),
            num_heads=self.heads,
            num_kv_heads=self.kv_heads,
            head_size=self.size,
            v_head_size=self.sizes[2],
            new_layout=self.layout,
            norm_epsilon=0.25 if self.norms else 0,
            rotary_size=self.turned,
            rotary_interleaved=self.interleaved,
            **({"k_scale": 0.25, "v_scale": 0.5} if self.fp8 else {}),
        )

    def _changed(self, name, part):
        """As [B, S, H, D]."""
        x = part.astype(float).transpose(0, 2, 1, 3)
        if name in self.norms:
            x = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 0.25) * self.feed[f"{name}_norm"]
        y, half = x.copy(), self.turned // 2
        for pair in range(half if name != "v" else 0):
            i, j = (2 * pair, 2 * pair + 1) if self.interleaved else (pair, pair + half)
            cos, sin = (self.feed[n].reshape(*self.tokens, 1, -1) for n in ("cos", "sin"))
            y[..., i] = x[..., i] * cos[..., i] - x[..., j] * sin[..., i]
            y[..., j] = x[..., j] * cos[..., j] + x[..., i] * sin[..., j]
        return y

    def check(self, k_cache, v_cache, q):
        """Each new value is off by one rounding at most, and no other has changed."""
        step = 2.0**-8 if self.half == BF16 else 2.0**-11
        wanted, *new = map(self._changed, "qkv", self.parts)
        np.testing.assert_allclose(
            q.astype(float), wanted[0] if self.packed else wanted, step, 1e-5
        )
        for name, found, tokens in zip("kv", (k_cache, v_cache), new, strict=True):
            cache = self.feed[f"{name}_cache"].astype(float)
            rows = iter(tokens.reshape(-1, *tokens.shape[2:]) / getattr(self.spec, f"{name}_scale"))
            for n, length in enumerate(self.feed["kv_lengths"]):
                for key in range(length - self.counts[n], length):
                    place = n, key
                    if self.packed:
                        place = self.feed["page_table"][n, key // PAGE], key % PAGE
                    cache[place] = next(rows)
            limits = (2.0**-4 + step, 2.0**-10) if self.fp8 else (step, 1e-5)
            np.testing.assert_allclose(found.astype(float), cache, *limits)


CASES = {
    "copy": {},
    "halves": {"turned": 64},
    "neighbours": {"turned": 32, "interleaved": True, "dtype": BF16},
    "norms": {"turned": 128, "size": 128, "norms": "qk", "heads": 32, "kv_heads": 8},
    "one_norm": {"norms": "k", "size": 40, "dtype": BF16},
    "odd_halves": {"turned": 20, "size": 80, "norms": "q", "kv_heads": 6, "layout": "s(hpd)"},
    "widest": {"turned": 256, "size": 256, "norms": "qk", "v_size": 24},
    "narrowest": {"turned": 4, "size": 8, "v_size": 72, "norms": "qk"},
    "fp32": {"turned": 48, "norms": "qk", "dtype": np.float32},
    "fp8": {"turned": 64, "norms": "qk", "fp8": True},
    "fp32_to_fp8": {"turned": 64, "dtype": np.float32, "fp8": True},
    "batch": {"turned": 64, "norms": "qk", "layout": "bs(phd)", "counts": (7, 7, 7)},
    "many_sequences": {"turned": 16, "size": 16, "counts": (1, 0, 2) * 400},
}
