"""Completes a node's attributes from the shapes of its inputs, for any framework's tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.ops.forms import HALVES, Form
from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.ops.operators import AttentionSpec, BatchedGemmSpec, KvAppendSpec, Spec

Tensors = dict[str, Any]  # by name, in order; each has a `shape`, which may be None
TypeOf = Callable[[Any], str]  # the name of a tensor's type, as in numpy

_ATTRIBUTE_TYPES = {
    kind: {f.name: str(f.type) for f in dataclasses.fields(kind) if f.name != "inputs"}
    for kind in operators.SPECS.values()
}
_PLAIN = (float, numbers.Number, str)
_KINDS: dict[str, tuple[type, str]] = {
    "int": (int, "an integer"),
    "bool": (bool, "True or False"),
    "float": (float, "a number"),
    "str": (str, "a string"),
}


def attention_spec(
    arguments: Mapping[str, Any], layout: str, type_of: TypeOf
) -> tuple[AttentionSpec, Tensors]:
    """Sorts the inputs from the attributes, and leaves out those that are None.

    A `mask` comes last among the tensors, where the spec has its packed form. `layout` serves every
    tensor that is not given one, less its b where offsets take the place of that axis. The types
    select a quantised form, and `quantize` selects block scales on the fly.
    """
    arguments = dict(arguments)
    quantize = _typed("quantize", arguments.pop("quantize", False), "bool")
    tensors, given = _sort(AttentionSpec, arguments, "mask")
    q_type, k_type, v_type = input_types(tensors, type_of).values()
    if q_type in HALVES and k_type == "int8":
        given.setdefault("kv_type", "e2m1")
    has_blocks = "q_block_scales" in tensors or (q_type, v_type) == ("int8", operators.FP8)
    if quantize or has_blocks or any(map(given.get, operators.USUAL_BLOCKS)):
        given = operators.USUAL_BLOCKS | given
    layout = _typed("layout", layout, "str")
    if "mask" in tensors:
        tensors["mask"] = tensors.pop("mask")
    queries = layout.replace("b", "") if "q_offsets" in tensors else layout
    keys = layout if "page_table" in tensors else queries
    given = {"q_layout": queries, "k_layout": keys, "v_layout": keys, "out_layout": queries} | given

    def read(attribute: str, part: str, letter: str) -> None:
        holder = _holder(tensors, part)
        values = 2 if (part, letter, given.get("kv_type")) == ("v", "d", "e2m1") else 1
        _read_size(given, attribute, tensors, holder, given[f"{holder[0]}_layout"], letter, values)

    read("num_heads", "q", "h")
    read("num_kv_heads", "k", "h")
    read("head_size", "q", "d")
    if "k" not in tensors or "v" in tensors:
        read("v_head_size", "v", "d")
    elif "v_head_size" not in given:
        raise InputError("there is no v: give it, or v_head_size if V is the start of K")
    if "scale" not in given and q_type == v_type == "int8":
        raise InputError("INT8 needs 'scale': give the softmax scale x Q's step x K's step")
    given.setdefault("scale", max(given["head_size"], 1) ** -0.5)
    names = list(tensors)
    if "mask" in tensors:
        names[-1:] = ["mask_bits", "mask_tiles"]
        _check_mask(tensors, given)
    spec = AttentionSpec(inputs=tuple(names), **given)
    if "widening_mib" not in given:
        spec = Form.of(spec, q_type, v_type).with_widening(spec)
    return spec, tensors


def _check_mask(tensors: Tensors, given: Mapping[str, Any]) -> None:
    """The plugin sees a packed mask only in words of 32 keys, so fixed lengths are compared."""
    holder = _holder(tensors, "k")
    groups, shape = Layout.parse(given[f"{holder[0]}_layout"]).groups, tensors[holder].shape
    if "page_table" in tensors or shape is None or not tensors["mask"].shape:
        return
    keys = dict(zip(groups, shape, strict=False)).get("s")
    covered = list(tensors["mask"].shape)[-1]
    if all(isinstance(size, int) and size >= 0 for size in (keys, covered)) and keys != covered:
        raise InputError(f"the mask covers {covered} keys, and K has {keys}: expand it to {keys}")


def input_types(tensors: Tensors, type_of: TypeOf) -> dict[str, str]:
    """Those of Q, K and V, as the functions of `runtime.support` take them."""
    q, k = (type_of(tensors[_holder(tensors, part)]) for part in "qk")
    return {"dtype": q, "k_dtype": k, "v_dtype": type_of(tensors["v"]) if "v" in tensors else k}


def _holder(tensors: Tensors, part: str) -> str:
    for name in (part, "kv", "qkv"):
        if name in tensors and part in name:
            return name
    raise InputError(f"no input holds {part.upper()}: give q, k and v")


def kv_append_spec(
    arguments: Mapping[str, Any], layout: str, type_of: TypeOf
) -> tuple[KvAppendSpec, Tensors]:
    """As `attention_spec`, for FmhaKvAppend. The tensors that it writes come first."""
    tensors, given = _sort(KvAppendSpec, arguments)
    order = (*operators.KV_APPEND_OUTPUTS, *operators.KV_APPEND_INPUTS)
    tensors = {name: tensors[name] for name in order if name in tensors}
    if "qkv" in tensors:
        raise InputError("only `rewrite --cache paged` writes nodes with qkv: give k and v")
    operators.check_kv_append_inputs(list(tensors))
    if type_of(next(iter(tensors.values()))) == "int8":
        given.setdefault("kv_type", "e2m1")
    layout = _typed("layout", layout, "str")
    fresh = layout.replace("b", "") if "q_offsets" in tensors else layout
    given = {"new_layout": fresh, "cache_layout": layout} | given
    _read_size(given, "num_kv_heads", tensors, "k", given["new_layout"], "h")
    _read_size(given, "head_size", tensors, "k", given["new_layout"], "d")
    if "v" in tensors:
        _read_size(given, "v_head_size", tensors, "v", given["new_layout"], "d")
    given.setdefault("v_head_size", 0)
    return KvAppendSpec(inputs=tuple(tensors), **given), tensors


def gemm_spec(arguments: Mapping[str, Any]) -> tuple[BatchedGemmSpec, Tensors]:
    """The same for FmhaBatchedGemm. The output has A's order of axes, and by default is BF16."""
    tensors, given = _sort(BatchedGemmSpec, arguments)
    if missing := [name for name in "ab" if name not in tensors]:
        raise InputError(f"{missing[0]} is None: give a tensor")
    for name, rows in zip("ab", "mn", strict=True):
        shape = getattr(tensors[name], "shape", None)
        is_flat = f"{rows}_offsets" in tensors or (shape is not None and len(shape) == 2)
        given.setdefault(f"{name}_layout", f"{rows}k" if is_flat else f"b{rows}k")
    is_ragged = "m_offsets" in tensors or "n_offsets" in tensors
    if is_ragged or "b" not in given["a_layout"] + given["b_layout"]:
        given.setdefault("out_layout", "mn")
    given.setdefault("out_layout", "mbn" if given["a_layout"] == "mbk" else "bmn")
    given.setdefault("out_type", "e4m3" if given.get("output_block_scales") else "bfloat16")
    return BatchedGemmSpec(inputs=tuple(tensors), **given), tensors


def _sort(
    kind: type[Spec], arguments: Mapping[str, Any], *further_inputs: str
) -> tuple[Tensors, dict[str, Any]]:
    types, tensors, given = _ATTRIBUTE_TYPES[kind], {}, {}
    for key, value in arguments.items():
        is_input = key in kind.table or key in further_inputs
        if not (is_input or key in types):
            raise InputError(
                f"{kind.op_type} has no input or attribute {key!r}: check the spelling"
            )
        if value is None:
            continue
        # A scale is an attribute if it is a number, and otherwise an input.
        if is_input and not (key in types and isinstance(value, _PLAIN)):
            tensors[key] = value
        else:
            given[key] = _typed(key, value, types[key])
    return tensors, given


def _typed(name: str, value: Any, kind: str) -> Any:
    """The value as a plain Python one, unless that would change it."""
    convert, wanted = _KINDS[kind]
    if type(value) is convert:
        return value
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if (plain := convert(value)) == value or (kind == "float" and not isinstance(value, str)):
            return plain
    raise InputError(f"{name} is {value!r}: give {wanted}")


def _read_size(
    given: dict[str, Any],
    attribute: str,
    tensors: Tensors,
    name: str,
    text: str,
    letter: str,
    values: int = 1,
) -> None:
    """Each element of the axis counts `values` times."""
    if attribute in given:
        return
    layout, shape = Layout.parse(text), tensors[name].shape
    size = 1 if letter not in layout.letters else None
    if shape is not None and len(shape) == len(layout.groups) and letter in layout.groups:
        size = shape[layout.groups.index(letter)]
    if size is None or isinstance(size, str) or int(size) < 0:
        raise InputError(
            f"{attribute} cannot be read from the shape {shape and list(shape)} of {name} in the "
            f"layout {text!r}: give it"
        )
    given[attribute] = int(size) * values
