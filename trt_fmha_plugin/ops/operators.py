"""The plugin's ONNX operators (see docs/operators.md), built on inputs.py and attributes.py."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops import inputs as tables
from trt_fmha_plugin.ops.attributes import (
    LATEST_SCHEMA,
    AttentionAttributes,
    BatchedGemmAttributes,
    KvAppendAttributes,
)
from trt_fmha_plugin.ops.attributes import SCALED_SCHEMA as SCALED_SCHEMA
from trt_fmha_plugin.ops.attributes import SCHEMA as SCHEMA
from trt_fmha_plugin.ops.inputs import FP4_BLOCK as FP4_BLOCK
from trt_fmha_plugin.ops.inputs import FP8 as FP8
from trt_fmha_plugin.ops.inputs import GEMM_BLOCK as GEMM_BLOCK
from trt_fmha_plugin.ops.inputs import MASK_TILE as MASK_TILE
from trt_fmha_plugin.ops.inputs import MASK_WORD_BITS as MASK_WORD_BITS
from trt_fmha_plugin.ops.inputs import Input, Kind, names_of
from trt_fmha_plugin.ops.layout import Layout

DOMAIN = "trt.plugins"
DOMAIN_VERSION = 1
PLUGIN_VERSION = "1"
PLUGIN_NAMESPACE = ""

ATTENTION = "FmhaAttention"
PACK_MASK = "FmhaPackMask"
KV_APPEND = "FmhaKvAppend"
BATCHED_GEMM = "FmhaBatchedGemm"

OUT_TYPES = {"float16": "float16", "bfloat16": "bfloat16", "e4m3": FP8, "e2m1": "int8"}
USUAL_BLOCKS = {"q_block": 1, "k_block": 128, "v_block": 1}

# The inputs that hold Q, K and V. Each is named after its parts.
HOLDERS = names_of(tables.ATTENTION, Kind.Q, Kind.K, Kind.V)
# Those that may hide padding.
MASK_ROLES = ("key_mask", "kv_lengths", "mask_bits", "bias")
SCALES = names_of(tables.ATTENTION, Kind.SCALE)
BLOCK_SCALES = tuple(name for name in tables.ATTENTION if name.endswith("_block_scales"))
ATTENTION_INPUTS = tuple(tables.ATTENTION)
KV_APPEND_INPUTS = tuple(tables.KV_APPEND)
KV_APPEND_OUTPUTS = tuple(name for name, row in tables.KV_APPEND.items() if row.written)
GEMM_SCALES = names_of(tables.BATCHED_GEMM, Kind.SCALE)
# With the type of each.
GEMM_INPUTS = {name: row.dtype for name, row in tables.BATCHED_GEMM.items()}

Attribute = int | float | str


def common_attributes() -> dict[str, Attribute]:
    """The attributes that every node of the domain carries."""
    return {
        "plugin_version": PLUGIN_VERSION,
        "plugin_namespace": PLUGIN_NAMESPACE,
        "schema": SCHEMA,
    }


def check_schema(op_type: str, attributes: Mapping[str, Any]) -> None:
    """Raises InputError unless this release can read a node with these attributes."""
    schema = attributes.get("schema")
    if schema not in range(SCHEMA, LATEST_SCHEMA + 1):
        raise InputError(
            f"{op_type} has schema {schema!r}, but this release reads schemas {SCHEMA} to "
            f"{LATEST_SCHEMA}: upgrade trt-fmha-plugin, or rewrite the original model again"
        )


_Spec = TypeVar("_Spec", bound="Spec")


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The attributes of one node. The plugin judges whether they are valid."""

    op_type: ClassVar[str]
    table: ClassVar[dict[str, Input]]  # every input that it may have

    def to_attributes(self) -> dict[str, Attribute]:
        """Every attribute of the node, each in the Python type that ONNX should store.

        Defaults are there too, as TensorRT's parser warns of each attribute that a node lacks.
        """
        attributes = common_attributes()
        fields = dataclasses.fields(self)
        changed = (field for field in fields if getattr(self, field.name) != field.default)
        attributes["schema"] = max((field.metadata["schema"] for field in changed), default=SCHEMA)
        for field in fields:
            attributes[field.name] = _WRITERS[str(field.type)](getattr(self, field.name))
        return attributes

    @classmethod
    def from_attributes(cls: type[_Spec], attributes: Mapping[str, Any]) -> _Spec:
        """Reads a node's attributes; strings may be bytes, as ONNX stores them."""
        check_schema(cls.op_type, attributes)
        values = {}
        for field in dataclasses.fields(cls):
            if field.name not in attributes:
                if field.default is dataclasses.MISSING:
                    raise InputError(
                        f"{cls.op_type} lacks the attribute {field.name!r}: "
                        "rewrite the original model again"
                    )
                continue
            value = attributes[field.name]
            try:
                text = value.decode() if isinstance(value, bytes) else value
                values[field.name] = _READERS[str(field.type)](text)
            except (AttributeError, TypeError, ValueError) as error:
                raise InputError(
                    f"{cls.op_type} attribute {field.name!r} is {value!r}: give a {field.type}"
                ) from error
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(AttentionAttributes, Spec):
    """The attributes of one FmhaAttention node."""

    op_type = ATTENTION
    table = tables.ATTENTION

    def layout_of(self, name: str) -> Layout:
        """The layout of one of HOLDERS, of "out", or of their FP4 block scales."""
        return Layout.parse(getattr(self, f"{'out' if name[0] == 'o' else name[0]}_layout"))

    def parts_of(self, name: str) -> list[tuple[int, int]]:
        """The head count and head size of each part of one of HOLDERS, or of "out"."""
        if name == "out":
            return [(self.num_heads, self.v_head_size)]
        sizes = {
            "q": (self.num_heads, self.head_size),
            "k": (self.num_kv_heads, self.head_size),
            "v": (self.num_kv_heads, self.v_head_size),
        }
        return [sizes[part] for part in name]

    def stored_parts_of(self, name: str) -> list[tuple[int, int]]:
        """As `parts_of`, but in the tensor's elements, and for the block scales of FP4 too."""
        holder = name.removesuffix("_block_scales")
        fp4 = holder != "q" and (self.out_type if holder == "out" else self.kv_type) == "e2m1"
        values = FP4_BLOCK if holder != name else 2 if fp4 else 1
        return [(heads, size // values) for heads, size in self.parts_of(holder)]

    def output_types(self, q_type: str) -> dict[str, str]:
        """The type of each output, by name and in order."""
        types = {"out": OUT_TYPES.get(self.out_type, q_type)}
        if self.output_lse:
            types["lse"] = "float32"
        if self.out_type == "e2m1":
            types["out_block_scales"] = FP8
        return types

    def output_shapes(self, batch: Any, queries: Any) -> dict[str, tuple[Any, ...]]:
        """Likewise their shapes. With offsets, `batch` is 1. Both sizes may be symbolic."""

        def shape(name: str) -> tuple[Any, ...]:
            if name == "lse":
                return batch, self.num_heads, queries
            [(heads, size)] = self.stored_parts_of(name)
            return self.layout_of(name).shape({"b": batch, "s": queries, "h": heads, "d": size})

        return {name: shape(name) for name in self.output_types("")}


@dataclass(frozen=True, kw_only=True)
class KvAppendSpec(KvAppendAttributes, Spec):
    """The attributes of one FmhaKvAppend node."""

    op_type = KV_APPEND
    table = tables.KV_APPEND

    @property
    def caches(self) -> tuple[str, ...]:
        """The inputs that come out again, in the order of the outputs."""
        return tuple(name for name in KV_APPEND_OUTPUTS if name in self.inputs)

    @property
    def parts(self) -> list[tuple[int, int]]:
        """The head count and head size of Q, K and V."""
        keys = self.num_kv_heads, self.head_size
        return [(self.num_heads, self.head_size), keys, (self.num_kv_heads, self.v_head_size)]


def check_kv_append_inputs(names: Sequence[str]) -> None:
    """Raises InputError unless the inputs are one of the operator's forms."""
    forms = ({"k_cache", "v_cache", "k", "v"}, {"kv_cache", "k", "v"}, {"k_cache", "k"})
    tensors = set(names) - {name for name, row in tables.KV_APPEND.items() if row.dtype}
    if "qkv" in tensors and tensors.isdisjoint("kv"):
        tensors ^= {"qkv", "k", "v"}
    if "kv_lengths" not in names or tensors not in forms:
        raise InputError(
            f"{KV_APPEND} is given {', '.join(names)}: give kv_lengths, k with its cache and, "
            "except for MLA, v with its cache"
        )


@dataclass(frozen=True, kw_only=True)
class BatchedGemmSpec(BatchedGemmAttributes, Spec):
    """The attributes of one FmhaBatchedGemm node (see docs/gemm.md)."""

    op_type = BATCHED_GEMM
    table = tables.BATCHED_GEMM

    @property
    def offsets(self) -> str | None:
        """The input that makes the batch ragged."""
        return next((name for name in ("m_offsets", "n_offsets") if name in self.inputs), None)

    @property
    def channel_axis(self) -> str:
        """The rows of the weights, which are the operand that cannot be ragged."""
        return "m" if "n_offsets" in self.inputs else "n"

    def layout_of(self, name: str) -> str:
        """The layout of "a", "b" or "out", or of its block scales."""
        return str(getattr(self, f"{name.removesuffix('_block_scales')}_layout"))

    def shape_of(
        self,
        name: str,
        sizes: Mapping[str, Any],
        divide: Callable[[Any, int], Any] = operator.floordiv,
    ) -> tuple[Any, ...]:
        """The shape of such a tensor, from the size of each axis. Those may be symbolic."""
        blocked = f"k{self.channel_axis}" if name.endswith("_block_scales") else ""
        return tuple(
            divide(sizes[axis] + GEMM_BLOCK - 1, GEMM_BLOCK) if axis in blocked else sizes[axis]
            for axis in self.layout_of(name)
        )

    def output_types(self) -> dict[str, str]:
        """The type of each output, by name and in order."""
        self.check()
        scales = {"out_block_scales": "float32"} if self.output_block_scales else {}
        return {"out": OUT_TYPES[self.out_type], **scales}

    def sizes_of(self, a: Sequence[Any], b: Sequence[Any]) -> dict[str, Any]:
        """The size of each axis, from the shapes of the operands."""
        for name, shape in (("a", a), ("b", b)):
            if len(shape) != len(layout := self.layout_of(name)):
                raise InputError(
                    f"{name} has {len(shape)} axes, but its layout is {layout!r}: "
                    f"give {name}_layout"
                )
        return dict(zip(self.a_layout + self.b_layout, (*a, *b), strict=True))

    def check(self) -> None:
        """Raises InputError unless the layouts and the type give the outputs a meaning."""
        ragged = self.offsets[0] if self.offsets else ""
        batched = not ragged and "b" in self.a_layout + self.b_layout
        choices = {
            "a_layout": ("mk",) if ragged == "m" else ("bmk", "mbk", "mk"),
            "b_layout": ("nk",) if ragged == "n" else ("bnk", "nbk", "nk"),
            "out_layout": ("bmn", "mbn", "bnm", "nbm") if batched else ("mn", "nm"),
            "out_type": ("e4m3",) if self.output_block_scales else ("float16", "bfloat16", "e4m3"),
        }
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                raise InputError(
                    f"attribute {name!r} is {value!r}: give {' or '.join(map(repr, allowed))}"
                )


SPECS: dict[str, type[Spec]] = {
    kind.op_type: kind for kind in (AttentionSpec, KvAppendSpec, BatchedGemmSpec)
}


def read_spec(op_type: str, attributes: Mapping[str, Any]) -> Spec | None:
    """A node's attributes, or None for FmhaPackMask, which has none of its own."""
    if op_type != PACK_MASK and op_type not in SPECS:
        raise InputError(f"the operator {op_type!r} is unknown: upgrade trt-fmha-plugin")
    return SPECS[op_type].from_attributes(attributes) if op_type in SPECS else None


_WRITERS: dict[str, Any] = {
    "int": int,
    "bool": int,
    "float": float,
    "str": str,
    "tuple[str, ...]": ",".join,
}
_READERS: dict[str, Any] = {
    **_WRITERS,
    "bool": bool,
    "tuple[str, ...]": lambda text: tuple(text.split(",")),
}
