"""Small ONNX graphs written as Python expressions."""

import itertools
import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper

FLOAT, HALF, BOOL = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BOOL
INT32, INT64 = TensorProto.INT32, TensorProto.INT64
LOWEST, INF = float(np.finfo(np.float32).min), math.inf
HEADS, SIZE = 2, 16
SIZES = (
    {"B": 2, "S": 7, "T": 11, "P": 4},
    {"B": 3, "S": 1, "T": 5, "P": 9},
    {"B": 1, "S": 13, "T": 13, "P": 1},
)
_serial = itertools.count()


class Graph:
    """`g.Add(x, 1.0)` adds a node. Numbers, lists and arrays become initializers."""

    def __init__(self, opset=17, dtype=FLOAT, seed=0):
        self.opset, self.dtype, self.rng = opset, dtype, np.random.default_rng(seed)
        self.nodes, self.stored, self.inputs, self._makers = [], [], [], {}

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)

        def add(*inputs, outputs=1, **attributes):
            names = [f"{op}_{next(_serial)}" for _ in range(outputs)]
            inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            if op in ("Squeeze", "Unsqueeze", "ReduceSum") and self.opset >= 13:
                inputs.append(self.constant(attributes.pop("axes")))
            self.nodes.append(helper.make_node(op, inputs, names, names[0], **attributes))
            return names[0] if outputs == 1 else names

        return add

    def constant(self, value):
        array = np.asarray(value)
        if array.dtype == np.float64:
            array = array.astype(helper.tensor_dtype_to_np_dtype(self.dtype))
        self.stored.append(numpy_helper.from_array(array, f"stored_{next(_serial)}"))
        return self.stored[-1].name

    def input(self, name, shape, dtype=None, make=None):
        """An axis is a number, or a sum of the letters of SIZES. `make` gets the real shape."""
        self.inputs.append(helper.make_tensor_value_info(name, dtype or self.dtype, shape))
        self._makers[name] = shape, dtype or self.dtype, make or self.rng.standard_normal
        return name

    def mask(self, name="mask", shape=("B", "S"), dtype=INT64):
        """Zeros and ones with holes, whose first key is visible."""
        return self.input(
            name, shape, dtype, lambda s: (self.rng.random(s) > 0.4) | (np.arange(s[-1]) == 0)
        )

    def feed(self, **sizes):
        def length(axis):
            return sum(int(sizes.get(part, part)) for part in str(axis).split("+"))

        return {
            name: np.asarray(make(tuple(map(length, shape)))).astype(
                helper.tensor_dtype_to_np_dtype(dtype)
            )
            for name, (shape, dtype, make) in self._makers.items()
        }

    def feeds(self):
        return [self.feed(**sizes) for sizes in SIZES]

    def graph(self, *outputs):
        """An output is a name, or a name and a type."""
        pairs = [(x, self.dtype) if isinstance(x, str) else x for x in outputs]
        values = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in pairs]
        return helper.make_graph(self.nodes, "test", self.inputs, values, self.stored)

    def model(self, *outputs):
        domains = sorted({node.domain for node in self.nodes} - {""})
        imports = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(d, 1) for d in domains),
        ]
        return helper.make_model(self.graph(*outputs), opset_imports=imports, ir_version=10)

    def qkv(self, queries="S", keys="S", heads=HEADS, size=SIZE):
        """Three inputs as [B, H, tokens, D]."""
        tokens = {"q": queries, "k": keys, "v": keys}
        return [self.input(name, ["B", heads, count, size]) for name, count in tokens.items()]

    def linear(self, x, width=HEADS * SIZE, columns=HEADS * SIZE):
        weight = self.rng.standard_normal((width, columns)) / width**0.5
        return self.Add(self.MatMul(x, weight), self.rng.standard_normal(columns) / 4)

    def split(self, x, heads=HEADS, size=SIZE):
        return self.Transpose(self.Reshape(x, [0, 0, heads, size]), perm=[0, 2, 1, 3])

    def merge(self, x):
        return self.Reshape(self.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])

    def length(self, x, axis=2):
        return self.Gather(self.Shape(x), axis)

    def positions(self, q, k):
        """The queries' indices as a column, and the keys' as a row."""
        rows, columns = (self.Range(0, self.length(x), 1) for x in (q, k))
        return self.Unsqueeze(rows, axes=[1]), self.Unsqueeze(columns, axes=[0])

    def per_key(self, mask):
        return self.Unsqueeze(mask, axes=[1, 2])

    def scores(self, q, k, scale=SIZE**-0.5):
        product = self.MatMul(q, self.Transpose(k, perm=[0, 1, 3, 2]))
        return product if scale is None else self.Mul(product, scale)

    def weigh(self, scores, v):
        return self.MatMul(self.Softmax(scores, axis=3), v)

    def layer(self, x, change=lambda scores: scores):
        """Self-attention with its projections."""
        q, k, v = (self.split(self.linear(x)) for _ in "qkv")
        return self.linear(self.merge(self.weigh(change(self.scores(q, k)), v)))
