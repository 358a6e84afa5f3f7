"""A model's inputs: their types and axes, sizes for the dynamic ones, and checks of a feed."""

from __future__ import annotations

import ast
import contextlib
import fnmatch
import functools
import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.files import Arrays, StrPath, load_arrays
from trt_fmha_plugin.graph.symbolic.poly import Poly, Symbol
from trt_fmha_plugin.graph.unpadded import TOKEN_INDICES, Unpadded, read_unpadded

Shapes = dict[str, tuple[int, ...]]
# trtexec's syntax, such as "input_ids:8x128,attention_mask:8x128", or the same as a mapping.
ShapesLike = str | Mapping[str, Sequence[int]]
# An .npz file, or arrays by input name.
Feed = StrPath | Mapping[str, Any]

# No memory holds as many, and numpy refuses a little more.
_MAX_ELEMENTS = 2**48

_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}


@dataclass(frozen=True)
class Axis:
    """A dynamic axis. Its size is a symbol that equal axes share, or follows from such symbols."""

    size: Poly
    # "batch", "length", "past", "side" (of an image), "channels", "room" (of a static cache),
    # "mask" (past and new tokens) or "formula" (its name is one).
    kind: str
    # If convolutions make frames of it, what the first takes, and what each further one adds.
    first_frame: int = 1
    hop: int = 1


@dataclass(frozen=True)
class Use:
    """What a graph does with an input's values. Lengths are in the symbols of the axes."""

    # "mask", "additive" (to scores), "summed" (as a mask is for its lengths), "lengths", "total"
    # (the number of keys), "bound" (compared with positions), "starts" or "slots" (where new
    # tokens go in a static cache), "cache", "image", "signal" (convolved in one dimension), or "".
    role: str = ""
    # The sizes of the tables that it indexes.
    rows: tuple[Poly, ...] = ()
    # The tokens that it holds, counts or points into, and how many are written there.
    extent: Poly | None = None
    count: Poly | None = None
    # What the graph adds to it, to get a length.
    offset: int = 0
    # A mask's values for a key that is seen and one that is not. If additive, the latter's sign.
    shown: float = 1
    hidden: float = 0
    # Whether its last two axes are the sides of an image.
    is_plane: bool = False


@dataclass(frozen=True)
class Input:
    """An input. Each axis is a size, or a name that is empty if the model gives none."""

    name: str
    dtype: np.dtype[Any]
    axes: tuple[int | str, ...] | None
    # What `traced_inputs` has read from the graph. Without it, names decide.
    use: Use | None = field(default=None, compare=False)
    traced: Mapping[int, Axis] = field(default_factory=dict, compare=False)
    # Set for `token_indices` of an unpadded model, which follow from another input.
    unpadded: Unpadded | None = field(default=None, compare=False)
    # Formulas of the axes that must not be negative, such as the rows left in a table of positions.
    limits: tuple[Poly, ...] = field(default=(), compare=False)

    @functools.cached_property
    def dynamic_axes(self) -> dict[int, Axis]:
        """By index. An axis without a name shares its size with the nameless ones of its kind."""
        return {
            index: self.traced.get(index) or Axis(Poly(Symbol(name or kind)), kind)
            for index, name in enumerate(self.axes or ())
            if isinstance(name, str) and (kind := kind_by_name(self, index))
        }

    @property
    def is_dynamic(self) -> bool:
        return self.axes is None or any(isinstance(axis, str) for axis in self.axes)

    @property
    def is_cache(self) -> bool:
        """Whether its name says that it holds the keys or values of earlier tokens."""
        name = self.name.lower()
        is_cross = "encoder" in name or "cross" in name
        return bool(re.search("past|cache", name)) and len(self.axes or ()) >= 3 and not is_cross

    def check_shape(self, shape: Sequence[int]) -> None:
        if self.axes is not None and (
            len(shape) != len(self.axes)
            or any(isinstance(a, int) and a != n for a, n in zip(self.axes, shape, strict=True))
        ):
            wanted = ", ".join("?" if axis == "" else str(axis) for axis in self.axes)
            raise InputError(f"input {self.name!r} has the shape {list(shape)}: give [{wanted}]")


@dataclass(frozen=True)
class Sizes:
    """What to give each kind of dynamic axis."""

    batch: int
    length: int
    past: int = 0
    side: int = 32
    # Added for each further length with a name of its own, such as the source of cross attention.
    stagger: int = 0


def model_inputs(model: ModelProto) -> list[Input]:
    """The inputs that a caller must supply."""
    defaults = {tensor.name for tensor in model.graph.initializer}
    inputs = []
    for value in model.graph.input:
        if value.name in defaults:
            continue
        tensor = value.type.tensor_type
        if not tensor.elem_type:
            raise InputError(f"input {value.name!r} is not a tensor: only tensors can be fed")
        axes = tuple(
            axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param
            for axis in tensor.shape.dim
        )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        derived = read_unpadded(model) if value.name == TOKEN_INDICES else None
        shape = axes if tensor.HasField("shape") else None
        inputs.append(Input(value.name, dtype, shape, unpadded=derived))
    return inputs


def complete_feed(inputs: Sequence[Input], feed: Mapping[str, Any]) -> Mapping[str, Any]:
    """The feed with the inputs that follow from its others."""
    return next((entry.unpadded.complete(feed) for entry in inputs if entry.unpadded), feed)


def check_feed(inputs: Sequence[Input], feed: Mapping[str, Any]) -> Arrays:
    """The feed in the inputs' own types. Raises InputError if it does not fit them."""
    names, feed = [entry.name for entry in inputs], complete_feed(inputs, feed)
    faults = [
        f"{fault} {min(wrong, key=str)!r}"
        for fault, wrong in (
            ("lack", set(names) - set(feed)),
            ("have the unknown", set(feed) - set(names)),
        )
        if wrong
    ]
    if faults:
        raise InputError(f"the inputs {' and '.join(faults)}: give {', '.join(names)}")
    checked = {}
    for entry in inputs:
        try:
            array = np.asarray(feed[entry.name])
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"input {entry.name!r} is no array ({error}): give one") from error
        entry.check_shape(array.shape)
        if array.dtype != entry.dtype:
            # Floats may be rounded, since .npz files cannot hold BF16. Integers must survive.
            if (
                array.dtype.kind not in "biufV"
                or array.dtype.fields
                or (
                    entry.dtype.kind in "biu"
                    and (
                        array.dtype.kind not in "biu" or (array.astype(entry.dtype) != array).any()
                    )
                )
            ):
                raise InputError(f"input {entry.name!r} is {array.dtype}: give {entry.dtype}")
            array = array.astype(entry.dtype)
        checked[entry.name] = np.asarray(array, order="C")
    return checked


def list_feeds(given: Feed | Iterable[Feed]) -> list[Feed]:
    """One feed, or several."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return [given]
    return list(given)


def read_feed(inputs: Sequence[Input], feed: Feed) -> Arrays:
    """`check_feed` for a file too, which an error then names."""
    if isinstance(feed, Mapping):
        return check_feed(inputs, feed)
    arrays = load_arrays(feed)
    try:
        return check_feed(inputs, arrays)
    except InputError as error:
        raise InputError(f"{feed}: {error}") from error


def parse_shapes(given: ShapesLike, inputs: Sequence[Input]) -> Shapes:
    """Reads shapes as trtexec does: a name may be in single quotes, and may hold a ``*``."""
    if isinstance(given, str):
        entries = [
            re.fullmatch(r"'?(.+?)'?:([0-9]{1,10}(?:x[0-9]{1,10})*|scalar)", entry.strip())
            for entry in given.split(",")
        ]
        if not all(entries):
            raise InputError(f"cannot read the shapes {given!r}: write name:8x128,other:8x128")
        given = {e[1]: [int(n) for n in re.findall("[0-9]+", e[2])] for e in entries if e}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError(f"the shapes are {given!r}: give them by name, as in {{'x': (8, 128)}}")
    shapes = {}
    for pattern in sorted(given, key=lambda name: "*" not in name):
        shape = _sizes(pattern, given[pattern])
        literal = re.sub(r"([\[?])", r"[\1]", pattern)
        matches = [entry for entry in inputs if fnmatch.fnmatchcase(entry.name, literal)]
        if len(matches) > 1:
            matches = [entry for entry in matches if not entry.unpadded]
        if not matches:
            names = ", ".join(entry.name for entry in inputs)
            raise InputError(f"the model has no input {pattern!r}: its inputs are {names}")
        for entry in matches:
            entry.check_shape(shape)
            shapes[entry.name] = shape
    return shapes


def _sizes(name: str, given: Sequence[int]) -> tuple[int, ...]:
    with contextlib.suppress(TypeError):
        shape = tuple(map(operator.index, given))
        if math.prod(max(size, 1) for size in shape) > _MAX_ELEMENTS:
            raise InputError(f"the shape {list(shape)} of {name!r} fits no memory: make it smaller")
        if min(shape, default=0) >= 0:
            return shape
    raise InputError(f"the shape of {name!r} is {given!r}: give integers from 0, such as (8, 128)")


def format_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    """The shapes in trtexec's syntax."""
    return ",".join(
        (f"'{name}'" if ":" in name else name) + ":" + ("x".join(map(str, shape)) or "scalar")
        for name, shape in shapes.items()
    )


def choose_shapes(
    inputs: Sequence[Input],
    sizes: Sizes,
    given: Shapes | None = None,
    lengths: dict[str, int] | None = None,
) -> Shapes:
    """A shape for each input that `given` lacks, from the kinds of its axes and their ties.

    `lengths` has sizes for single symbols, which come before those of their kinds.
    """
    given = given or {}
    for entry in inputs:
        if entry.axes is None and entry.name not in given:
            raise InputError(f"input {entry.name!r} has no declared shape: give its shape")
    known = _choose_lengths(inputs, sizes, (lengths or {}) | axis_lengths(inputs, given))

    def shape(entry: Input) -> tuple[int, ...]:
        return tuple(
            axis if isinstance(axis, int) else evaluate(entry.dynamic_axes[index].size, known)
            for index, axis in enumerate(entry.axes or ())
        )

    return {entry.name: shape(entry) for entry in inputs} | given


def axis_lengths(inputs: Sequence[Input], shapes: Shapes) -> dict[str, int]:
    """The value that these shapes give each symbol of the inputs' axes; of two, the larger."""
    return dict(
        sorted(
            (symbol.key, shapes[entry.name][index])
            for entry in inputs
            for index, axis in entry.dynamic_axes.items()
            if entry.name in shapes and (symbol := axis.size.symbol)
        )
    )


def evaluate(length: Poly, known: Mapping[str, int]) -> int:
    """A length, from the values of its symbols."""
    values = {symbol: Poly(known[symbol.key]) for symbol in length.symbols}
    return max(0, length.substitute(values).size or 0)


def _choose_lengths(inputs: Sequence[Input], sizes: Sizes, known: dict[str, int]) -> dict[str, int]:
    """`known`, completed. Of several kinds that a symbol has, the first below counts."""
    axes = [axis for entry in inputs for axis in entry.dynamic_axes.values()]
    first: dict[str, int] = {}
    lengths = 0
    for kind in ("batch", "past", "side", "channels", "length", "room", "mask", "formula"):
        for key in (s.key for axis in axes if axis.kind == kind and (s := axis.size.symbol)):
            new = first.get("length", sizes.length)
            if kind == "formula":
                known.setdefault(key, _evaluate(key, known) or sizes.length)
            elif kind == "room":
                known.setdefault(key, first.get("room", sizes.past + new))
            elif kind == "mask" and (
                first.keys() & {"past", "room"} or not key.isidentifier() or key == kind
            ):
                known.setdefault(key, first.get("room", first.get("past", 0) + new))
            elif kind in ("length", "mask") and key not in known:
                known[key] = max(1, new + lengths * sizes.stagger)
                lengths += 1
            elif key not in known:
                known[key] = first.get(kind, 3 if kind == "channels" else getattr(sizes, kind))
            first.setdefault(kind, known[key])
        if kind == "length":
            # Models for generation may fix the number of new tokens.
            fixed = (e.axes[-1] for e in inputs if e.name.endswith("input_ids") and e.axes)
            first.setdefault(kind, next((n for n in fixed if isinstance(n, int)), sizes.length))
    return known


def is_side_name(axis: str) -> bool:
    """Whether an axis is named like a side of an image."""
    return bool(re.search("height|width|^[hw]$", axis.lower()))


def kind_by_name(entry: Input, index: int) -> str:
    """What a dynamic axis counts, as far as its name and that of its input tell."""
    axes = entry.axes or ()
    rank, text = len(axes), str(axes[index]).lower()
    is_side = is_side_name(text)
    if "mask" in entry.name.lower():
        if rank >= 3 and index >= rank - 2 and (is_side or "pixel" in entry.name):
            return "side"
        if index == rank - 1:
            return "mask"
    if re.search("[-+*/]", text):
        return "formula"
    is_length = bool(re.search("seq|len|token|time|past", text))
    if "batch" in text or (index == 0 and not is_length and "position" not in entry.name):
        return "batch"
    if entry.is_cache:
        return "past"
    if "channel" in text:
        return "channels"
    is_plane = not is_length and all(isinstance(size, str) for size in axes[-2:])
    is_image = is_plane or re.search("pixel|image|sample|latent", entry.name)
    return "side" if is_side or (rank == 4 and index >= 2 and is_image) else "length"


def _evaluate(formula: str, known: Mapping[str, int]) -> int | None:
    """The value of an axis name such as ``2*half + 1``, if its parts are known."""

    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return int(_ARITHMETIC[type(node.op)](value(node.left), value(node.right)))
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        return known[getattr(node, "id", "")]

    try:
        return max(0, value(ast.parse(formula.strip()[:200], mode="eval").body))
    except (SyntaxError, KeyError, ValueError, ZeroDivisionError):
        return None
