"""Shape rules for the operators whose lengths must be followed exactly."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

import onnx
from onnx import TensorProto

from trt_fmha_plugin.graph.scope import arg, kind
from trt_fmha_plugin.graph.symbolic import plugin_nodes
from trt_fmha_plugin.graph.symbolic.facts import Call, Data, Info, Unknown, sizes
from trt_fmha_plugin.graph.symbolic.poly import ONE, ZERO, Poly, Shape, product
from trt_fmha_plugin.graph.symbolic.products import PRODUCTS, Contraction

Rule = Callable[[Call], list[Info]]
RULES: dict[str, Rule] = dict.fromkeys(plugin_nodes.KINDS, plugin_nodes.outputs)

# Exporters write "to the end" as the largest 32-bit or 64-bit integer, or as 10^9.
FAR = 10**9
_TESTS = "Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor Not IsNaN IsInf"
_ELEMENTWISE = """Add Sub Mul Div Mod Pow Min Max Sum Where Neg Abs Sqrt Reciprocal Floor Ceil Sign
    Exp Log Erf Tanh Sigmoid Relu Gelu Sin Cos Identity"""
_LIKE_INPUT = "Trilu CumSum ScatterND Clip Dropout LayerNormalization RMSNormalization"
_CONTRIBUTED_LIKE_INPUT = """BiasGelu FastGelu Gelu QuickGelu SkipLayerNormalization BiasAdd
    SkipSimplifiedLayerNormalization RotaryEmbedding GroupNorm"""


def _rule(names: str, domain: str = "") -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update({domain + name: rule for name in names.split()})
        return rule

    return register


def _like(call: Call, shape: Shape | list[Poly]) -> list[Info]:
    return [Info(call.inputs[0].dtype, tuple(shape))]


@_rule(f"{_TESTS} {_ELEMENTWISE}")
def _elementwise(call: Call) -> list[Info]:
    op = call.node.op
    dtype = TensorProto.BOOL if op in _TESTS.split() else call.inputs[op == "Where"].dtype
    if any(info.shape is None for info in call.inputs):
        return [Info(dtype)]
    return [Info(dtype, call.lengths.broadcast_shapes([info.dims for info in call.inputs]))]


@_rule(f"{_LIKE_INPUT} SimplifiedLayerNormalization")
@_rule(_CONTRIBUTED_LIKE_INPUT, "com.microsoft.")
def _like_input(call: Call) -> list[Info]:
    same = Info(call.inputs[0].dtype, call.inputs[0].shape)
    return [same, Info(), Info(), same] if call.node.op.startswith("Skip") else [same]


@_rule("RotaryEmbedding")
def _rotary_embedding(call: Call) -> list[Info]:
    """Its positions, or else its tables, have an entry for each token."""
    with contextlib.suppress(Unknown):
        tokens = call.dims()[0], call.dims()[-2]
        call.lengths.broadcast_shapes([tokens, call.dims(3 if call.has(3) else 1)[:2]])
    return _like_input(call)


@_rule("TensorScatter")
def _tensor_scatter(call: Call) -> list[Info]:
    for place in filter(call.has, (1, 2)):
        call.lengths.require(call.dims(place)[0], call.dims()[0])
    return _like(call, call.dims())


@_rule("Softmax")
def _softmax(call: Call) -> list[Info]:
    call.lengths.nonempty.update(dim.symbol for dim in call.inputs[0].shape or () if dim.symbol)
    return _like_input(call)


@_rule("Cast CastLike")
def _cast(call: Call) -> list[Info]:
    return [Info(call.node.attrs.get("to") or call.inputs[1].dtype, call.inputs[0].shape)]


@_rule("QuantizeLinear")
def _quantise(call: Call) -> list[Info]:
    default = TensorProto.FLOAT8E4M3FN if "FP8" in call.node.op else TensorProto.UINT8
    named = call.node.attrs.get("output_dtype") or default
    return [Info(call.inputs[2].dtype if call.has(2) else named, call.inputs[0].shape)]


@_rule("DequantizeLinear")
def _dequantise(call: Call) -> list[Info]:
    dtype = call.node.attrs.get("output_dtype") or call.inputs[1].dtype
    return [Info(dtype, call.inputs[0].shape)]


@_rule("TRT_DynamicQuantize TRT_MXFP8DynamicQuantize TRT_FP4DynamicQuantize", "trt.")
@_rule("TRT_BlockDequantize TRT_MXFP8DequantizeLinear", "trt.")
def _quantise_blocks(call: Call) -> list[Info]:
    return [Info(call.node.attrs.get("output_dtype", 0), call.inputs[0].shape)]


@_rule("Shape")
def _shape(call: Call) -> list[Info]:
    dims = call.dims()[call.node.attrs.get("start") : call.node.attrs.get("end")]
    return [Info(TensorProto.INT64, (Poly(len(dims)),))]


def _target(call: Call, position: int) -> list[Poly]:
    """The entries of a shape input. One that the caller supplies could mean anything."""
    if call.inputs[position].value is None:
        return [call.fresh(axis) for axis in range(sizes(call.dims(position))[0])]
    return [
        call.fresh(axis) if any(isinstance(s, Data) for s in entry.symbols) else entry
        for axis, entry in enumerate(call.values(position))
    ]


@_rule("Reshape")
def _reshape(call: Call) -> list[Info]:
    source, dims = call.inputs[0].shape, _target(call, 1)
    if not call.node.attrs.get("allowzero"):
        for axis in (axis for axis, dim in enumerate(dims) if dim == 0):
            dims[axis] = call.fresh(axis) if source is None else source[axis]
    if source is None:
        return _like(call, [call.fresh(a) if dim == -1 else dim for a, dim in enumerate(dims)])
    before, after = list(source), []
    for dim in dims:
        if dim in before:
            before.remove(dim)
        elif dim != -1:
            after.append(dim)
    total, known = product(before), product(after)
    if Poly(-1) in dims:
        rest = call.lengths.quotient(total, known) or call.lengths.symbol("ratio", total, known)
        dims[dims.index(Poly(-1))] = rest
    elif not call.lengths.require(total, known):
        call.lengths.quotient(total, known)
    return _like(call, dims)


@_rule("Flatten")
def _flatten(call: Call) -> list[Info]:
    axis = call.axis(1)
    return _like(call, [product(call.dims()[:axis]), product(call.dims()[axis:])])


@_rule("Squeeze")
def _squeeze(call: Call) -> list[Info]:
    dims, axes = call.dims(), call.integers(1, "axes")
    if axes == []:  # Runtimes disagree about it.
        return [Info(call.inputs[0].dtype)]
    if axes is None:
        axes = [axis for axis, size in enumerate(sizes(dims)) if size == 1]
    dropped = {axis % len(dims) for axis in axes}
    return _like(call, [dim for axis, dim in enumerate(dims) if axis not in dropped])


@_rule("Unsqueeze")
def _unsqueeze(call: Call) -> list[Info]:
    dims, axes = list(call.dims()), call.integers(1, "axes") or []
    for axis in sorted(axis % (len(dims) + len(axes)) for axis in axes):
        dims.insert(axis, ONE)
    return _like(call, dims)


@_rule("Transpose")
def _transpose(call: Call) -> list[Info]:
    dims = call.dims()
    return _like(call, [dims[a] for a in call.node.attrs.get("perm", range(len(dims))[::-1])])


@_rule("Expand")
def _expand(call: Call) -> list[Info]:
    return _like(call, call.lengths.broadcast_shapes([call.dims(), tuple(_target(call, 1))]))


@_rule("Tile")
def _tile(call: Call) -> list[Info]:
    return _like(call, [a * b for a, b in zip(call.dims(), _target(call, 1), strict=True)])


@_rule("ConstantOfShape")
def _constant_of_shape(call: Call) -> list[Info]:
    fill = call.node.attrs.get("value")
    dtype = TensorProto.FLOAT
    if fill is not None:
        dtype = onnx.helper.np_dtype_to_tensor_dtype(fill.values.dtype)
    return [Info(dtype, tuple(_target(call, 0)))]


@_rule("Range")
def _range(call: Call) -> list[Info]:
    start, stop, step = (call.values(position)[0] for position in range(3))
    span = stop - start
    if span.number is not None and step.number:
        return _like(call, [Poly(max(0, int(-(-span.number // step.number))))])
    is_length = span.integral and not any(isinstance(s, Data) for s in span.symbols)
    # The range up to S - 4 is empty for a short S. That from a past up to a total is not.
    if (
        step == 1
        and is_length
        and (span.terms.get((), 0) >= 0 or call.lengths.never_negative(span))
    ):
        return _like(call, [Poly({monomial: int(f) for monomial, f in span.terms.items()})])
    return _like(call, [call.lengths.counted("range", span, step)])


@_rule("Concat")
def _concat(call: Call) -> list[Info]:
    axis, dims = call.axis(), list(call.dims())
    for info in call.inputs[1:]:
        # Runtimes let an empty input have any shape.
        empty = ZERO in info.dims or ZERO in dims
        for position, (mine, theirs) in enumerate(zip(dims, info.dims, strict=True)):
            if position == axis:
                dims[position] += theirs
            elif not empty:
                call.lengths.require(mine, theirs)
            elif mine != theirs:
                raise Unknown
    return _like(call, dims)


@_rule("Split")
def _split(call: Call) -> list[Info]:
    axis, dims, parts = call.axis(), call.dims(), len(call.node.outputs)
    if "split" in call.node.attrs:
        lengths = [Poly(length) for length in call.node.attrs["split"]]
    elif call.has(1):
        lengths = call.values(1)
    elif (size := dims[axis].size) is not None:
        chunk = -(-size // parts)
        lengths = [Poly(min(chunk, size - part * chunk)) for part in range(parts)]
    elif (equal := dims[axis].divide(Poly(parts))) is not None:
        lengths = [equal] * parts
    else:
        raise Unknown
    infos, start = [], ZERO
    for length in lengths:
        shape = (*dims[:axis], length, *dims[axis + 1 :])
        offsets = tuple(start if other == axis else ZERO for other in range(len(dims)))
        infos.append(Info(call.inputs[0].dtype, shape, offsets=offsets))
        start += length
    return infos


def slice_ranges(call: Call) -> list[tuple[int, Poly, Poly, int]]:
    """The axis, start, stop and step of each range of a Slice."""
    if "starts" in call.node.attrs:
        starts, stops = ([Poly(n) for n in call.node.attrs[key]] for key in ("starts", "ends"))
    else:
        starts, stops = call.values(1), call.values(2)
    axes = call.integers(3, "axes") or range(len(starts))
    return list(zip(axes, starts, stops, call.integers(4) or [1] * len(starts), strict=True))


def python_slice(size: int, start: int, stop: int, step: int) -> slice:
    """Going backward too, ONNX moves a start that lies before the axis onto its first entry."""
    return slice(max(start, -size), stop, step)


@_rule("Slice")
def _slice(call: Call) -> list[Info]:
    dims = list(call.dims())
    offsets: list[Poly | None] = [ZERO] * len(dims)
    for axis, start, stop, step in slice_ranges(call):
        offsets[axis], dims[axis] = _window(call, dims[axis], start, stop, step)
    known = tuple(offset for offset in offsets if offset is not None)
    (info,) = _like(call, dims)
    return [dataclasses.replace(info, offsets=known if len(known) == len(dims) else None)]


def reaches_end(dim: Poly, stop: Poly) -> bool:
    """Whether a forward slice with this stop runs to the end of its axis, at every length."""
    return (stop.size or 0) >= FAR or (stop - dim).never_negative()


def _window(call: Call, dim: Poly, start: Poly, stop: Poly, step: int) -> tuple[Poly | None, Poly]:
    """Where a slice starts, if it is contiguous and not empty, and its length."""
    if dim.size is not None and start.size is not None and stop.size is not None:
        picked = range(dim.size)[python_slice(dim.size, start.size, stop.size, step)]
        return Poly(picked.start) if step == 1 else None, Poly(len(picked))
    opaque = ("slice", dim, start, stop, step)
    if step != 1:
        return None, call.lengths.symbol(*opaque)
    to_end = reaches_end(dim, stop)
    from_end = [x for x in (start, stop) if x != 0 and (-x).never_negative()]
    # Such a bound counts from the start if it is 0, and a difference of lengths may have any sign.
    may_be_zero = not all(x == -dim or call.lengths.never_negative(-x - 1) for x in from_end)
    is_data = any(isinstance(symbol, Data) for symbol in stop.symbols)
    if may_be_zero or not (
        to_end or is_data or stop in from_end or call.lengths.never_negative(stop)
    ):
        length = call.lengths.counted(*opaque)
        return start if start.never_negative() else dim - length if to_end else None, length
    last = dim if to_end else dim + stop if stop in from_end else stop
    first = dim + start if start in from_end else start
    if all(map(call.lengths.never_negative, (first, last - first, dim - last))):
        return first, last - first
    # One entry broadcasts, so it must never be taken for the length that it meets.
    if last - first == 1:
        return first if start.never_negative() or start.size is not None else None, ONE
    # Clamping may shorten it. A later node often proves the length that was meant.
    length = call.lengths.sliced(dim, start, stop, last - first)
    if start.never_negative():
        return start, length
    return dim - length if to_end else None, length


def pad_widths(call: Call) -> list[tuple[int, Poly, Poly]]:
    """Each axis of a Pad, with what it gains before and after."""
    pads, axes = call.values(1), call.integers(3) or range(len(call.dims()))
    return list(zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True))


@_rule("Pad")
def _pad(call: Call) -> list[Info]:
    dims = list(call.dims())
    for axis, before, after in pad_widths(call):
        dims[axis] += before + after
    return _like(call, dims)


@_rule("Conv")
def _convolution(call: Call) -> list[Info]:
    attrs, (batch, _, *sides), (channels, _, *kernel) = call.node.attrs, call.dims(), call.dims(1)
    if attrs.get("auto_pad", "NOTSET") != "NOTSET":
        raise Unknown
    pads, ones = attrs.get("pads", [0, 0] * len(sides)), [1] * len(sides)
    for axis, stride in enumerate(attrs.get("strides", ones)):
        reach = (kernel[axis] - 1) * attrs.get("dilations", ones)[axis]
        room = sides[axis] + pads[axis] + pads[axis + len(sides)] - reach
        if room.size is not None:
            sides[axis] = Poly((room.size - 1) // stride + 1)
        else:
            sides[axis] = room if stride == 1 else call.lengths.symbol("strided", room, stride)
    return _like(call, (batch, channels, *sides))


@_rule("Gather")
def _gather(call: Call) -> list[Info]:
    axis, dims = call.axis(), call.dims()
    return _like(call, (*dims[:axis], *call.dims(1), *dims[axis + 1 :]))


@_rule("GatherND")
def _gather_nd(call: Call) -> list[Info]:
    depth = sizes(call.dims(1)[-1:])[0] + call.node.attrs.get("batch_dims", 0)
    return _like(call, (*call.dims(1)[:-1], *call.dims()[depth:]))


@_rule(" ".join(PRODUCTS))
def _product(call: Call) -> list[Info]:
    contraction = Contraction.of(call.node, [len(info.dims) for info in call.inputs])
    dims: dict[str, Poly] = {}
    for labels, info in zip(contraction.operands, call.inputs, strict=True):
        for label, dim in zip(labels, info.dims, strict=True):
            if label in dims and label not in contraction.output and kind(call.node) != "Einsum":
                call.lengths.require(dims[label], dim)
            dims[label] = call.lengths.broadcast(dims.get(label, ONE), dim)
    return _like(call, [dims[label] for label in contraction.output])


@_rule("MatMulNBits", "com.microsoft.")
def _quantised_product(call: Call) -> list[Info]:
    return _like(call, (*call.dims()[:-1], Poly(call.node.attrs["N"])))


@_rule("EmbedLayerNormalization", "com.microsoft.")
def _embedding(call: Call) -> list[Info]:
    hidden = Info(call.inputs[2].dtype, (*call.dims(), call.dims(2)[1]))
    return [hidden, Info(TensorProto.INT32, call.dims()[:1]), hidden]


@_rule("Attention")
def _attention(call: Call) -> list[Info]:
    if len(call.dims()) == 4:
        return _like(call, (*call.dims()[:3], call.dims(2)[3]))
    heads, kv_heads = (Poly(call.node.attrs[key]) for key in ("q_num_heads", "kv_num_heads"))
    return _like(
        call, (*call.dims()[:2], (call.dims(2)[2] * heads).divide(kv_heads) or call.fresh(2))
    )


@_rule("Attention MultiHeadAttention GroupQueryAttention", "com.microsoft.")
def _contributed_attention(call: Call) -> list[Info]:
    return _like(call, (*call.dims()[:2], call.fresh(2)))


def infer_with_onnx(call: Call, proto: onnx.NodeProto, opset: int) -> list[Info]:
    """ONNX's own rule for the node, with our lengths passed through it as names."""
    names: dict[str, Poly] = {}
    types, data = {}, {}
    for position, info in enumerate(call.inputs):
        if name := arg(call.node, position):
            named = [repr(d) if d.size is None else d.size for d in info.shape or ()]
            shape = None if info.shape is None else named
            names.update((repr(dim), dim) for dim in info.shape or ())
            types[name] = onnx.helper.make_tensor_type_proto(info.dtype, shape)
            numbers = [] if info.value is None else [entry.number for entry in info.value.flat]
            if info.value is not None and None not in numbers:
                data[name] = onnx.helper.make_tensor(name, info.dtype, info.value.shape, numbers)
    try:
        schema = onnx.defs.get_schema(kind(call.node), opset)
        imports = [onnx.helper.make_opsetid("", opset)]
        found = onnx.shape_inference.infer_node_outputs(
            schema, proto, types, data, opset_imports=imports
        )
    except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError) as error:
        raise Unknown from error
    infos = []
    for output, name in enumerate(proto.output):
        tensor = found.get(name, onnx.TypeProto()).tensor_type
        dims = tuple(
            Poly(dim.dim_value)
            if dim.HasField("dim_value")
            else names.get(dim.dim_param) or call.fresh(axis, output)
            for axis, dim in enumerate(tensor.shape.dim)
        )
        infos.append(Info(tensor.elem_type, dims if tensor.HasField("shape") else None))
    return infos
