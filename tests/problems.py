"""Random FmhaAttention problems as one-node models, and their float64 answers by plain loops."""

import math
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.ops.operators import AttentionSpec

BF16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
FP8 = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def value(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, onnx_type(dtype), shape)


def model_of(nodes, inputs, outputs, opset=17, initializers=(), functions=()):
    opsets = [("", opset), (operators.DOMAIN, 1), *{(f.domain, 1) for f in functions}]
    return helper.make_model(
        helper.make_graph(nodes, "test", inputs, outputs, initializers),
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets],
        functions=functions,
        ir_version=10,
    )


def attention_node(spec, inputs, outputs, name="attention"):
    node = helper.make_node(spec.op_type, inputs, outputs, name, domain=operators.DOMAIN)
    node.attribute.extend(helper.make_attribute(*item) for item in spec.to_attributes().items())
    return node


def pack_node(mask, outputs=("mask_bits", "mask_tiles")):
    attributes = operators.common_attributes()
    return helper.make_node(
        operators.PACK_MASK, [mask], outputs, domain=operators.DOMAIN, **attributes
    )


def run(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, feed)


def lay_out(parts, text):
    """Arrays of [B, H, S, D] as one tensor in a layout."""
    layout = Layout.parse(text)
    if layout.concatenates:
        single = text.replace("(phd)", "(hd)")
        return np.concatenate([lay_out([part], single) for part in parts], axis=-1)
    stacked = np.stack(parts)
    sizes = dict(zip("pbhsd", stacked.shape, strict=True))
    order = sorted(range(5), key=lambda axis: layout.letters.find("pbhsd"[axis]))
    return stacked.transpose(order).reshape(layout.shape(sizes))


@dataclass
class Problem:
    """Q, K and V are [B, H, S, D] here; `extras` has the other inputs, and `mask` to pack."""

    spec: AttentionSpec
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    extras: dict
    fp8_weights: bool = False

    def feed(self):
        """BF16 tensors are fed as FP32, and cast inside the model."""
        spec = self.spec
        holders = {
            "q": ([self.q], spec.q_layout),
            "k": ([self.k], spec.k_layout),
            "v": ([self.v], spec.v_layout),
            "kv": ([self.k, self.v], spec.k_layout),
            "qkv": ([self.q, self.k, self.v], spec.q_layout),
        }
        wide = np.float32 if self.q.dtype == BF16 else self.q.dtype
        return self.extras | {
            name: lay_out([part.astype(wide) for part in parts], layout)
            for name, (parts, layout) in holders.items()
            if name in spec.inputs
        }

    def model(self, opset=17, dynamic=True):
        feed, nodes, names = self.feed(), [], list(self.spec.inputs)
        if self.q.dtype == BF16:
            for index, name in enumerate(names):
                if name in ("q", "k", "v", "kv", "qkv"):
                    names[index] = f"{name}_narrow"
                    nodes.append(
                        helper.make_node("Cast", [name], [names[index]], to=onnx_type(BF16))
                    )
        if "mask" in feed:
            nodes.append(pack_node("mask"))
        outputs = ["narrow", "lse"][: 1 + self.spec.output_lse]
        nodes.append(attention_node(self.spec, names, outputs))
        nodes.append(helper.make_node("Cast", ["narrow"], ["out"], to=TensorProto.FLOAT))
        ranks = {"out": len(Layout.parse(self.spec.out_layout).groups), "lse": 3}
        return model_of(
            nodes,
            [value(n, x.dtype, [None] * x.ndim if dynamic else x.shape) for n, x in feed.items()],
            [value(name, np.float32, [None] * ranks[name]) for name in ["out", *outputs[1:]]],
            opset,
        )

    def answer(self):
        """The output in its layout, and lse."""
        batch, heads, queries, _ = self.q.shape
        out = np.zeros((batch, heads, queries, self.v.shape[-1]))
        lse = np.full((batch, heads, queries), -np.inf)
        if "sinks" in self.extras:
            lse[:] = self.extras["sinks"][:, None]
        for b, sequence, rows, columns in self._sequences():
            for h in range(heads):
                for i in rows:
                    out[b, h, i], lse[b, h, i] = self._row(b, sequence, h, i, rows, columns)
        if self.q.dtype == np.int8:
            out = np.clip(out * self.spec.out_scale, -128, 127)
        return lay_out([out], self.spec.out_layout), lse

    def _sequences(self):
        queries, keys = self.q.shape[2], self.k.shape[2]
        if "q_offsets" in self.extras:
            rows = self.extras["q_offsets"].clip(0, queries)
            columns = self.extras.get("kv_offsets", self.extras["q_offsets"]).clip(0, keys)
            for n in range(len(rows) - 1):
                spans = range(rows[n], rows[n + 1]), range(columns[n], columns[n + 1])
                room = self.extras["bias"].shape[2:] if "bias" in self.extras else (1, 1)
                if all(size == 1 or len(x) <= size for x, size in zip(spans, room, strict=True)):
                    yield 0, n, *spans
            return
        lengths = self.extras.get("kv_lengths", np.full(len(self.q), keys))
        for b, length in enumerate(lengths.clip(0, keys)):
            yield b, b, range(queries), range(length)

    def _row(self, b, sequence, h, i, rows, columns):
        spec, extras = self.spec, self.extras
        key_head = h // (spec.num_heads // spec.num_kv_heads)
        pos = i - rows.start + (len(columns) - len(rows) if spec.alignment == "bottom_right" else 0)

        def entry(name, *index):
            return extras[name][
                tuple(n % size for n, size in zip(index, extras[name].shape, strict=True))
            ]

        scores, values = [], []
        for j, column in enumerate(columns):
            if (
                (spec.causal and j > pos)
                or 0 <= spec.window_left < pos - j
                or 0 <= spec.window_right < j - pos
                or (spec.chunk_size and j // spec.chunk_size != pos // spec.chunk_size)
                or ("key_mask" in extras and not entry("key_mask", b, column))
                or ("mask" in extras and not entry("mask", b, h, i, j))
            ):
                continue
            x = spec.scale * (
                self.q[b, h, i].astype(float) @ self.k[b, key_head, column].astype(float)
            )
            if spec.softcap:
                x = spec.softcap * math.tanh(x / spec.softcap)
            if "bias" in extras:
                x += float(entry("bias", sequence, h, i - rows.start, j))
            if "alibi_slopes" in extras:
                x -= float(extras["alibi_slopes"][h]) * abs(pos - j)
            if x > -math.inf:
                scores.append(x)
                values.append(self.v[b, key_head, column].astype(float))
        sink = float(extras["sinks"][h]) if "sinks" in extras else -math.inf
        if not scores:
            return 0, sink
        peak = max(sink, *scores)
        weights = np.exp(np.array(scores) - peak)
        if self.fp8_weights:
            unit = weights.max() / 256
            weights = (weights / unit).astype(FP8).astype(float) * unit
        total = weights.sum() + math.exp(sink - peak)
        p = weights / total
        if spec.prob_scale:
            p = spec.prob_scale * np.minimum(127, np.round(p / spec.prob_scale))
        return p @ np.array(values), peak + math.log(total)


def make_problem(
    rng, dtype=np.float16, *, batch=2, queries=5, keys=7, holders="q,k,v", extras=None, **attributes
):
    extras = extras or {}
    others = [name for name in extras if name != "mask"]
    others += ["mask_bits", "mask_tiles"] * ("mask" in extras)
    defaults = {"num_heads": 4, "num_kv_heads": 2, "head_size": 16, "v_head_size": 16, "scale": 0.3}
    spec = AttentionSpec(inputs=(*holders.split(","), *others), **(defaults | attributes))

    def draw(heads, length, size):
        data = rng.standard_normal((batch, heads, length, size))
        return (data * 30).clip(-127, 127).astype(dtype) if dtype == np.int8 else data.astype(dtype)

    q = draw(spec.num_heads, queries, spec.head_size)
    k = draw(spec.num_kv_heads, keys, spec.head_size)
    return Problem(spec, q, k, draw(spec.num_kv_heads, keys, spec.v_head_size), extras)


def random_problem(seed):
    """Any legal mix of inputs, layouts and options, with the opset to write it in."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    ragged, holders = pick(False, False, True), pick("q,k,v", "q,kv", "qkv")
    batch, queries = 1 if ragged else pick(1, 2, 3), pick(1, 5, 9)
    keys = queries if holders == "qkv" else pick(1, 6, 35, 67)
    single = ["bshd", "bhsd", "sbhd", "bs(hd)", "(bh)sd", "s(bh)d", "(hb)sd"]
    packed = ["bs(phd)", "sb(hpd)", "bphsd", "bsphd", "(pb)hsd"]
    if ragged:
        single, packed = ["shd", "hsd", "s(hd)"], ["s(phd)", "shpd", "pshd"]
    attributes = {f"{name}_layout": pick(*single) for name in ("q", "k", "v", "out")}
    heads, key_heads, v_size = 4, pick(1, 2, 4), pick(8, 16)
    if holders != "q,k,v":
        layout = attributes["q_layout" if holders == "qkv" else "k_layout"] = pick(*packed)
        if not layout.endswith("(phd)"):
            key_heads, v_size = heads if holders == "qkv" else key_heads, 16

    def offsets(total):
        return np.sort(rng.integers(-1, total + 3, 4)).astype(np.int32)

    def broadcast():
        return [pick(1, size) for size in (3 if ragged else batch, heads, queries)]

    bias = rng.standard_normal((*broadcast(), pick(1, keys, keys))).astype(pick("f", "f", "e"))
    bias[rng.random(bias.shape) < 0.1] = -np.inf
    optional = {
        "alibi_slopes": rng.random(heads, np.float32),
        "sinks": rng.standard_normal(heads, np.float32),
    }
    if ragged:
        optional["kv_offsets"] = offsets(keys)
        optional["key_mask"] = rng.integers(-1, 4, (1, keys), np.int32)
        optional["bias"] = bias
    else:
        optional["kv_lengths"] = rng.integers(-1, keys + 3, batch, np.int32)
        optional["key_mask"] = rng.integers(-1, 4, (pick(1, batch), keys), np.int32)
        optional["mask"] = rng.integers(-1, 4, (*broadcast(), keys), np.int32)
        optional["bias"] = bias
    extras = {name: array for name, array in optional.items() if rng.random() < 0.35}
    if ragged:
        extras["q_offsets"] = offsets(queries)
    opset = int(rng.integers(11, 25))
    problem = make_problem(
        rng,
        pick(np.float16, BF16) if opset >= 13 else np.float16,
        batch=batch,
        queries=queries,
        keys=keys,
        holders=holders,
        extras=extras,
        num_kv_heads=key_heads,
        v_head_size=v_size,
        causal=pick(False, True),
        alignment=pick("top_left", "bottom_right"),
        window_left=pick(-1, -1, 0, 3),
        window_right=pick(-1, -1, 0, 2),
        chunk_size=pick(0, 0, 4),
        softcap=pick(0.0, 1.5),
        output_lse=pick(False, True),
        **attributes,
    )
    return problem, opset


def check_model(model):
    onnx.checker.check_model(model, full_check=True)


def _body(model, name, leading_inputs=(), leading_outputs=()):
    """The model's nodes as a body that reads the model's inputs from outside."""
    nodes = [*model.graph.node, helper.make_node("Identity", ["out"], [f"{name}_result"])]
    body = helper.make_graph(
        nodes, name, leading_inputs, [*leading_outputs, value(f"{name}_result", np.float32)]
    )
    for node in body.node:
        for names in (node.input, node.output):
            names[:] = [f"{name}_out" if entry == "out" else entry for entry in names]
    return body


def _around(model, nodes, functions=()):
    opset = model.opset_import[0].version
    return model_of(nodes, model.graph.input, model.graph.output, opset, functions=functions)


def constant(name, array):
    return helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(array))


def in_if(model):
    """Only the branch that is taken holds the model."""
    other = helper.make_graph(
        [constant("zero", np.zeros((1, 1, 1, 1), np.float32))], "else", [], [value("zero", "f")]
    )
    branch = helper.make_node(
        "If", ["yes"], ["out"], then_branch=_body(model, "then"), else_branch=other
    )
    return _around(model, [constant("yes", np.array(True)), branch])


def in_loop(model):
    """Three turns, whose results are stacked; the last is the output."""
    inputs = [value("turn", np.int64, []), value("go", bool, [])]
    body = _body(model, "body", inputs, [value("again", bool, [])])
    body.node.append(helper.make_node("Identity", ["go"], ["again"]))
    nodes = [
        constant("turns", np.array(3)),
        constant("last", np.array(2)),
        helper.make_node("Loop", ["turns", ""], ["stack"], body=body),
        helper.make_node("Gather", ["stack", "last"], ["out"]),
    ]
    return _around(model, nodes)


def in_function(model):
    inputs, name = [entry.name for entry in model.graph.input], f"F{len(model.functions)}"
    function = helper.make_function(
        "local", name, inputs, ["out"], model.graph.node, model.opset_import
    )
    call = helper.make_node(name, inputs, ["out"], domain="local")
    return _around(model, [call], [*model.functions, function])


def in_nested_functions_with_if(model):
    return in_function(in_function(in_if(model)))


WRAPPERS = [in_if, in_loop, in_function, in_nested_functions_with_if]
