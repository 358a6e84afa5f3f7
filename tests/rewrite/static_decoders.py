"""Decoders whose cache has all its room from the start, and is written in place."""

import numpy as np

from .building import BOOL, HEADS, INT32, INT64, LOWEST, SIZE, Graph

WIDTH, ROWS, POSITIONS = HEADS * SIZE, 50, 300
MICROSOFT = {"domain": "com.microsoft"}


class Stack(Graph):
    """Two blocks between an embedding and a head. A subclass gives `attend`."""

    def __init__(self, room, **options):
        super().__init__(**options)
        self.room, self.ids, self.presents = room, self.input("input_ids", ["B", "S"], INT64), []

    def whole(self):
        x = self.Gather(self.rng.standard_normal((ROWS, WIDTH)), self.ids)
        for n in (0, 1):
            pasts = [self.input(f"past.{n}.{part}", ["B", HEADS, self.room, SIZE]) for part in "kv"]
            out, *presents = self.attend(*(self.linear(x) for _ in "qkv"), *pasts)
            self.presents += presents
            x = self.Add(x, self.linear(out))
        return self.model(self.linear(x, columns=24), *self.presents)


class GroupQuery(Stack):
    """As onnxruntime-genai exports it, with lengths from a mask, or else as inputs."""

    def __init__(self, from_mask=True, short=1, attributes=(), **options):
        super().__init__("P", **options)
        self.attributes = {"num_heads": HEADS, "kv_num_heads": HEADS, "do_rotary": 1}
        self.attributes |= dict(attributes)
        if from_mask:
            mask = self.mask("attention_mask", ["B", "T"])
            self.last = self.Cast(self.Sub(self.ReduceSum(mask, axes=[1]), short), to=INT32)
            self.total = self.Cast(self.length(mask, 1), to=INT32)
        else:
            self.last = self.input("seqlens_k", ["B"], INT32)
            self.total = self.input("total_sequence_length", [], INT32)

    def attend(self, *operands):
        angles = np.outer(np.arange(POSITIONS), np.geomspace(1, 1e-3, SIZE // 2))
        inputs = *operands, self.last, self.total, np.cos(angles), np.sin(angles)
        return self.GroupQueryAttention(*inputs, outputs=3, **self.attributes, **MICROSOFT)


class Scattered(Stack):
    """TensorScatter, and then Attention with lengths or a mask. `late` shifts what a query sees."""

    def __init__(self, with_lengths=True, room="R", late=0, mode="linear"):
        super().__init__(room, opset=24)
        self.with_lengths, self.late, self.mode = with_lengths, late, mode
        self.starts = self.input("write_indices", ["B"], INT64)

    def attend(self, q, k, v, *pasts):
        k, v = (
            self.TensorScatter(past, self.split(new), self.starts, mode=self.mode)
            for past, new in zip(pasts, (k, v), strict=True)
        )
        q, new = self.split(q), self.length(self.ids, 1)
        if self.with_lengths:
            ends = self.Add(self.starts, self.Add(new, self.late))
            return self.merge(self.Attention(q, k, v, "", "", "", ends, is_causal=1)), k, v
        rows, columns = self.positions(q, k)
        last = self.Add(self.Unsqueeze(self.starts, axes=[1, 2, 3]), self.Add(rows, self.late))
        shown = self.Cast(self.LessOrEqual(columns, last), to=BOOL)
        return self.merge(self.weigh(self.Where(shown, self.scores(q, k), LOWEST), v)), k, v
