"""Writes the tables of trt_fmha_plugin/ops into docs/: python -m scripts.operator_docs

Each goes under a comment that names it, such as <!-- generated: FmhaAttention inputs -->.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trt_fmha_plugin.ops import attributes, inputs, operators
from trt_fmha_plugin.ops.forms import ALL_FORMS, FORMS_OF, FP4, Form
from trt_fmha_plugin.ops.inputs import FP8, HALVES, Axis, Input, Kind
from trt_fmha_plugin.ops.operators import Spec

DOCS = Path(__file__).resolve().parents[1] / "docs"

_TYPES = {
    "float32": "FP32",
    "int32": "INT32",
    "float16": "FP16",
    "bfloat16": "BF16",
    "int8": "INT8",
    FP8: "FP8",
    FP4: "FP4",
}
_OTHER_TYPES = {Kind.BIAS: ", or the type of a 16-bit Q", Kind.CACHE_SCALES: ", or FP8 for FP4"}
_ATTRIBUTE_TYPES = {"int": "int", "bool": "int", "float": "float"}
_BLOCKS = ", ".join(f"`{name}`" for name in operators.USUAL_BLOCKS)


def _markdown(headings: str, rows: Iterable[Sequence[object]]) -> str:
    """Neighbours that differ only in their first cell share a row."""
    names = headings.split(", ")
    groups = itertools.groupby(rows, lambda row: row[1:])
    merged = [(", ".join(str(row[0]) for row in group), *rest) for rest, group in groups]
    lines = [f"| {' | '.join(map(str, row))} |\n" for row in (names, *merged)]
    return "".join([lines[0], f"|{'---|' * len(names)}\n", *lines[1:]])


def _either(types: Iterable[str]) -> str:
    *others, last = (_TYPES[name] for name in sorted(set(types), key=list(_TYPES).index))
    return f"{', '.join(others)} or {last}" if others else last


def _parts(form: Form) -> dict[Kind, str]:
    k = form.kv if form.kv == FP4 else form.types["k_dtype"]
    return {Kind.Q: form.q, Kind.K: k, Kind.V: form.kv}


def _axis(axis: Axis) -> str:
    size = axis.size if axis.per == 1 else f"ceil({axis.size} / {axis.per})"
    return size + " or 1" * axis.broadcasts


def _inputs(table: dict[str, Input], forms: Sequence[Form]) -> str:
    def cells(row: Input) -> tuple[str, ...]:
        types = [row.dtype] if row.dtype else [_parts(form)[row.kind] for form in forms]
        if all(part in row.name for part in "kv") and not row.dtype:
            types = [name for name in types if name != FP4]  # which cannot be packed
        if row is inputs.KV_APPEND["qkv"]:
            types = [*HALVES, "float32"]
        shape = row.shape if isinstance(row.shape, str) else f"[{', '.join(map(_axis, row.shape))}]"
        return f"`{row.name}`", _either(types) + _OTHER_TYPES.get(row.kind, ""), shape, row.meaning

    return _markdown("Input, Type, Shape, Meaning", map(cells, table.values()))


def _default(value: Any) -> str:
    if value is attributes.REQUIRED:
        return "required"
    if isinstance(value, int | float):
        return f"{value:g}"
    return f"`{value if isinstance(value, str) else ','.join(value)}`" if value else "empty"


def _attributes(kind: type[Spec]) -> str:
    return _markdown(
        "Attribute, Type, Default, Schema, Meaning",
        (
            (
                f"`{field.name}`",
                _ATTRIBUTE_TYPES.get(str(field.type), "string"),
                _default(field.default),
                field.metadata["schema"],
                field.metadata["meaning"],
            )
            for field in dataclasses.fields(kind)
        ),
    )


def _selection(form: Form) -> tuple[str, str]:
    """The name of a quantised form, and the attributes that select it."""
    if form.on_the_fly:
        return "Block scales on the fly", _BLOCKS
    if form.has_blocks:
        return "Block scales", f"{_BLOCKS}, and `out_type`"
    name = _TYPES[form.kv] + " cache" * (form.q in HALVES)
    return name, '`kv_type="e2m1"`' if form.kv == FP4 else "none"


def _quantised_forms() -> str:
    groups: dict[tuple[str, str], list[Form]] = {}
    for form in sorted(ALL_FORMS, key=lambda form: (form.has_blocks, form.q in HALVES)):
        if form.is_scaled:
            groups.setdefault(_selection(form), []).append(form)
    rows = []
    for (name, selection), forms in groups.items():
        q, k, v = (_either(_parts(form)[part] for form in forms) for part in _parts(forms[0]))
        rows.append((name, q, *(("as Q",) * 2 if forms[0].on_the_fly else (k, v)), selection))
    return _markdown("Form, Q, K, V, Attributes that select it", rows)


def tables() -> dict[str, str]:
    """Every table, by the name in its comment."""
    found = {
        "quantised forms": _quantised_forms(),
        f"{operators.PACK_MASK} inputs": _inputs(inputs.PACK_MASK, ()),
    }
    for op_type, kind in operators.SPECS.items():
        found[f"{op_type} inputs"] = _inputs(kind.table, FORMS_OF.get(op_type, ()))
        found[f"{op_type} attributes"] = _attributes(kind)
    return found


def updated(page: str) -> str:
    """The page with its generated tables written again."""
    current = tables()
    marked = r"^(<!-- generated: (.+) -->\n)(?:\|.*\n)*"
    return re.sub(marked, lambda found: found[1] + current[found[2]], page, flags=re.MULTILINE)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
