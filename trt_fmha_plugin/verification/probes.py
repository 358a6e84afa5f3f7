"""Altered copies of a model, whose outputs show what rounding and empty rows can do to it.

A copy takes one more input, a setting, and is compared only with itself at another setting:
ONNX Runtime rounds FP16 at different places as soon as a node is added.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.builder import Builder
from trt_fmha_plugin.graph.dataflow import PRODUCTS
from trt_fmha_plugin.graph.element_types import UNKNOWN, Types
from trt_fmha_plugin.graph.node_replacement import Rule, replace_nodes
from trt_fmha_plugin.graph.protos import is_attention
from trt_fmha_plugin.graph.small_floats import FP8, narrowed, widened
from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.ops.operators import (
    ATTENTION,
    BATCHED_GEMM,
    BLOCK_SCALES,
    HOLDERS,
    AttentionSpec,
)
from trt_fmha_plugin.progress import Progress, steps
from trt_fmha_plugin.runtime.model_cpu import CpuSession
from trt_fmha_plugin.transforms.expand import expand_model
from trt_fmha_plugin.verification.cases import Case
from trt_fmha_plugin.verification.rows import HIDDEN_BELOW, row_errors

# For each output, how far each row moved.
Movement = dict[str, NDArray[Any]]

# The gap between 1 and the next number.
EPSILON: dict[int, float] = {TensorProto.FLOAT16: 2.0**-10, TensorProto.BFLOAT16: 2.0**-7}
# A whole step of FP8 would excuse most faults. This moves so many numbers by a step that the
# error is as large as that of rounding them all.
_FP8_NOISE = 3 / 64
# A node with block scales rounds by itself, and this makes it round differently.
_BLOCKS_NOISE = 2.0**-6
_SUM_NOISE = 2.0**-10  # of the tensor cores' sums of FP8 products
_GROUP_QUERY = "GroupQueryAttention"
_SETTING = "trt_fmha_plugin/probe_setting"
# A prime, so that the noise repeats along no axis.
_NOISE_PERIOD = 8191
# A short row says little about its noise, so it is run until this many numbers were seen.
_NOISE_SAMPLES = 16


def rounding_noise(
    fused: ModelProto,
    folder: Path | None,
    cases: Sequence[Case],
    is_converted: bool = False,
    progress: Progress | None = None,
) -> list[Movement]:
    """Shifts Q, K, V and the output of each plugin node at random, by a step of their type.

    If the model `is_converted` to 16 bits, the first operand of each product is shifted too. That
    stands for all its rounding, which is left out, so that a bad conversion cannot excuse itself.
    """
    # ONNX Runtime has no random operators from opset 22, so the noise is read from a table.
    rng = np.random.default_rng(0)
    table = rng.uniform(-1, 1, _NOISE_PERIOD).astype(np.float32)

    def shake(value: Value, element_type: int, least: float = 0.0) -> Value:
        builder, wide = value.builder, widened(value, element_type)
        start = (Value(builder, _SETTING) + 1) * int(rng.integers(1, _NOISE_PERIOD))
        places = start.apply("Range", start + wide.apply("Size"), 1)
        noise = builder.value(table).take(places.apply("Mod", _NOISE_PERIOD))
        noise = noise.apply("Reshape", wide.apply("Shape"))
        if element_type != TensorProto.INT8:
            own = _FP8_NOISE if element_type == FP8 else EPSILON.get(element_type, 0.0)
            noise = wide * noise * max(own, least)
        return narrowed(wide + noise, element_type)

    def rule(builder: Builder, node: NodeProto, types: Types) -> list[Value]:
        inputs = [Value(builder, name) for name in node.input]
        if node.op_type in PRODUCTS:
            if (element_type := types.get(node.input[0])) in EPSILON:
                inputs[0] = shake(inputs[0], element_type)
            return builder.copy(node, inputs)
        if node.op_type == BATCHED_GEMM:
            pairs = zip(builder.copy(node, inputs), node.output, strict=True)
            return [shake(value, types.get(name, UNKNOWN), _SUM_NOISE) for value, name in pairs]
        spec = AttentionSpec.from_attributes(protos.attributes(node))
        least = _BLOCKS_NOISE if spec.q_block else 0.0
        # The bytes of FP4 are no numbers, so their scales are shaken instead.
        shaken = ("q", *BLOCK_SCALES) if spec.kv_type else HOLDERS
        for index, (role, name) in enumerate(zip(spec.inputs, node.input, strict=False)):
            if role in shaken:
                inputs[index] = shake(inputs[index], types.get(name, UNKNOWN), least)
        outputs = builder.copy(node, inputs)
        index = -1 if spec.out_type == "e2m1" else 0
        outputs[index] = shake(outputs[index], types.get(node.output[index], UNKNOWN))
        return outputs

    shortest = min(np.atleast_1d(x).shape[-1] for case in cases for x in case.expected.values())
    runs = max(2, _NOISE_SAMPLES // max(1, shortest))

    def is_shaken(node: NodeProto) -> bool:
        if protos.is_plugin(node):
            return node.op_type in (ATTENTION, BATCHED_GEMM)
        return is_converted and node.op_type in PRODUCTS

    counted = steps(progress, "Measuring the rounding noise", cases)
    return list(_measure(fused, folder, counted, is_shaken, rule, runs, rounding=not is_converted))


def hidden_rows(original: ModelProto, folder: Path | None, cases: Iterable[Case]) -> list[Movement]:
    """Changes each row of attention whose keys are all hidden, and the padding of a prompt."""
    original = protos.inline_functions(original, _has_hidden_rows)
    sources = _sources(original)

    def rule(builder: Builder, node: NodeProto, types: Types) -> list[Value]:
        if node.op_type == _GROUP_QUERY:
            return _with_negated_padding(builder, node)
        if node.op_type != "Softmax":
            return _with_raised_empty_rows(builder, node)
        (weights,) = builder.copy(node, node.input)
        scores = Value(builder, _before_centring(node.input[0], sources))
        is_hidden = scores.cast().max(protos.attributes(node).get("axis", -1)) < HIDDEN_BELOW
        return [(is_hidden & (Value(builder, _SETTING) > 0)).where(weights.apply("Neg"), weights)]

    return list(_measure(original, folder, cases, _has_hidden_rows, rule))


def _has_hidden_rows(node: NodeProto) -> bool:
    return node.op_type in ("Softmax", _GROUP_QUERY) or shows_scores(node)


def shows_scores(node: NodeProto) -> bool:
    """Whether it is ONNX's own Attention, whose masked scores can be asked for."""
    return node.op_type == "Attention" and node.domain in protos.STANDARD_DOMAINS


def _with_raised_empty_rows(builder: Builder, node: NodeProto) -> list[Value]:
    """Adds the setting to the result of each query of an Attention node that sees no key."""
    output, *others = builder.copy(node, node.input)
    # Without a soft cap, mode 2 is the masked scores in every release of ONNX.
    attributes = protos.attributes(node) | {"softcap": 0.0, "qk_matmul_output_mode": 2}
    has_past = len(node.input) > 4 and bool(node.input[4])
    outputs = ["y", *(name * has_past for name in ("k", "v")), "scores"]
    probe = helper.make_node("Attention", [], outputs)
    probe.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    is_empty = builder.copy(probe, node.input)[-1].cast().max(-1) < HIDDEN_BELOW
    raised = is_empty.cast() * Value(builder, _SETTING).cast()
    # With three axes, the result has its tokens before its heads.
    shape, by_token = output.apply("Shape"), raised.apply("Transpose", perm=[0, 2, 1, 3])
    column = shape.apply("Size").equals(3).where(by_token.reshape([-1, 1]), raised.reshape([-1, 1]))
    rows = output.reshape([column.size(0), -1]) + column.apply("CastLike", output)
    return [rows.apply("Reshape", shape), *others]


def _with_negated_padding(builder: Builder, node: NodeProto) -> list[Value]:
    """GroupQueryAttention does not define its result behind the last token of a first prompt."""
    output, *others = builder.copy(node, node.input)
    last = Value(builder, node.input[5]).cast(TensorProto.INT64).reshape([-1, 1, 1])
    is_padding = output.size(1).indices().unsqueeze(1) > last
    negated = (is_padding & (Value(builder, _SETTING) > 0)).where(output.apply("Neg"), output)
    return [negated, *others]


def _sources(model: ModelProto) -> dict[str, NodeProto]:
    """The node that makes each value, unless two bodies use its name."""
    nodes = [node for node in protos.all_nodes(model) if node.input and node.output]
    counts = Counter(name for node in protos.all_nodes(model) for name in node.output)
    return {node.output[0]: node for node in nodes if counts[node.output[0]] == 1}


def _before_centring(scores: str, sources: Mapping[str, NodeProto]) -> str:
    """`x` of `x - max(x)`, in which a row of fills has become zeros; or else the scores."""

    def source(name: str, *passed: str) -> NodeProto:
        while name in sources and sources[name].op_type in passed:
            name = sources[name].input[0]
        return sources.get(name, NodeProto())

    node = source(scores, "Cast", "Identity", "Mul")
    if node.op_type == "Sub" and source(node.input[-1], "Cast", "Unsqueeze").op_type == "ReduceMax":
        return str(node.input[0])
    return scores


def empty_rows(fused: ModelProto, folder: Path | None, cases: Iterable[Case]) -> list[Movement]:
    """Puts ones in place of the zeros that a plugin node gives a query that sees no key."""

    def rule(builder: Builder, node: NodeProto, types: Types) -> list[Value]:
        [(_, size)] = AttentionSpec.from_attributes(protos.attributes(node)).stored_parts_of("out")
        output, *others = builder.copy(node, node.input)
        element_type = types.get(node.output[0], UNKNOWN)
        rows = widened(output, element_type).reshape([-1, size])
        rows = rows.apply("Abs").max(1).equals(0.0).where(Value(builder, _SETTING).cast(), rows)
        changed = rows.apply("Reshape", output.apply("Shape"))
        return [narrowed(changed, element_type), *others]

    return list(_measure(fused, folder, cases, is_attention, rule))


def _measure(
    model: ModelProto,
    folder: Path | None,
    cases: Iterable[Case],
    wanted: Callable[[NodeProto], bool],
    rule: Rule,
    runs: int = 1,
    rounding: bool = True,
) -> Iterator[Movement]:
    """For each case, the most that the settings 1 to `runs` move each row from setting 0."""
    if not any(map(wanted, protos.all_nodes(model))):
        yield from ({} for _ in cases)
        return
    model = replace_nodes(model, wanted, rule)
    model.graph.input.append(helper.make_tensor_value_info(_SETTING, TensorProto.INT64, []))
    session = CpuSession(expand_model(model), folder, rounding=rounding)
    for case in cases:
        movement: Movement = {}
        results = (session.run(case.feed | {_SETTING: np.array(n)}) for n in range(runs + 1))
        # A fused model that cannot run is reported by the comparison itself.
        with contextlib.suppress(InputError):
            first = next(results)
            for result in results:
                for name, expected in case.expected.items():
                    if result[name].shape == first[name].shape == expected.shape:
                        errors = row_errors(result[name], first[name])
                        movement[name] = np.maximum(errors, movement.get(name, 0))
        yield movement
