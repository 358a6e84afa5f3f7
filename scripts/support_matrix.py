"""Prints docs/support.md, from the variant table and the dispatcher of a full build."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from trt_fmha_plugin.ops.forms import FORMS, Form
from trt_fmha_plugin.ops.operators import AttentionSpec
from trt_fmha_plugin.runtime import support

GPUS = {
    75: "T4",
    80: "A100",
    86: "A10",
    89: "L4, L40S",
    90: "H100, H200",
    100: "B200",
    120: "RTX 5090",
}
# Each name stands for these keys of FORMS.
Types = Mapping[str, Sequence[str]]
TYPES: Types = {"FP16": ["fp16"], "BF16": ["bf16"], "INT8": ["int8"]}
QUANTISED: Types = {
    "FP8": ["e4m3"],
    "FP8 cache": ["e4m3-cache", "fp16-e4m3-cache"],
    "FP4 cache": ["e2m1-cache", "fp16-e2m1-cache"],
    "block scales": ["blocks", "on-the-fly", "fp16-on-the-fly"],
}
FAMILIES = ("bert", "gen", "decode")
HEAD_SIZES = (16, 32, 64, 80, 96, 128, 192, 256)
QUERIES = (1, 8, 512)
BATCH, HEADS, KV_HEADS, KEYS, PAGE = 2, 16, 2, 1024, 16

# Each row's optional inputs and attributes.
FEATURES: dict[str, tuple[str, dict[str, Any]]] = {
    "plain, cross attention, GQA": ("", {}),
    "causal, window, chunks": ("", {"causal": True, "window_left": 64, "chunk_size": 256}),
    "key lengths, key mask, packed mask": ("kv_lengths key_mask mask_bits mask_tiles", {}),
    "bias, ALiBi, soft cap": ("bias alibi_slopes", {"softcap": 30.0}),
    "sinks, log-sum-exp": ("sinks", {"output_lse": True}),
    "packed variable-length batch": ("q_offsets kv_offsets", {}),
    "packed batch with a key mask and a bias": ("q_offsets kv_offsets key_mask bias", {}),
    "paged cache": ("page_table kv_lengths", {}),
    "prefill and decoding in one batch": ("page_table kv_lengths q_offsets", {}),
    "tree mask": ("page_table kv_lengths tree_mask", {}),
}

INTRODUCTION = """\
# Support matrix

This is what the dispatcher accepts. **The kernels have run on SM 90 only**, where the bert family's
code for SM 75 was also run, as PTX. `trt-fmha kernels` lists each kernel, and the choice for a
problem. `python scripts/support_matrix.py` prints this page, and a test keeps it current.
"""


def plans(
    sm: int, form: Form, size: int, queries: int, extras: str, attributes: dict[str, Any]
) -> list[support.Plan]:
    """Those of one problem; none if the operator refuses it. V is inside K if it is narrower."""
    names, words = extras.split(), -(-KEYS // 32)
    q: tuple[int, ...] = (BATCH, queries, HEADS, size)
    k: tuple[int, ...] = (BATCH, KEYS, KV_HEADS, size)
    options = {"v_head_size": size, **attributes}
    if "q_offsets" in names:
        q, options["q_layout"], options["out_layout"] = (BATCH * queries, *q[2:]), "shd", "shd"
    if "kv_offsets" in names:
        k, options["k_layout"], options["v_layout"] = (BATCH * KEYS, *k[2:]), "shd", "shd"
    if "page_table" in names:
        k = (BATCH * KEYS // PAGE, PAGE, *k[2:])
    optional = {
        "kv_lengths": (BATCH,),
        "key_mask": (1, k[0]) if "kv_offsets" in names else (BATCH, KEYS),
        "mask_bits": (1, 1, 1, words),
        "mask_tiles": (1, 1, 1, -(-KEYS // 64)),
        "bias": (1, HEADS, queries, KEYS),
        "alibi_slopes": (HEADS,),
        "sinks": (HEADS,),
        "q_offsets": (BATCH + 1,),
        "kv_offsets": (BATCH + 1,),
        "page_table": (BATCH, KEYS // PAGE),
        "tree_mask": (1, queries, -(-queries // 32)),
    }
    shapes = {"q": q, "k": k} | ({"v": k} if options["v_head_size"] == size else {})
    shapes |= {name: optional[name] for name in names}
    options |= {"num_heads": HEADS, "num_kv_heads": KV_HEADS, "head_size": size, "scale": 1.0}
    spec, stored = form.convert(AttentionSpec(inputs=tuple(shapes), **options), shapes)
    if support.refusal(spec, **form.types):
        return []
    return support.plans(spec, shapes=stored, sm=sm, **form.types)


def served_types(
    sm: int, types: Types, sizes: Sequence[int], extras: str, attributes: dict[str, Any]
) -> str:
    """The types that run at every count of queries, with the head sizes that are missing."""
    cells = []
    for name, keys in types.items():
        forms = [FORMS[key] for key in keys]
        allowed = [size for size in sizes if size % forms[0].size_step == 0]
        problems = list(itertools.product(forms, QUERIES))
        missing = [
            size
            for size in allowed
            if not all(plans(sm, form, size, n, extras, attributes) for form, n in problems)
        ]
        if len(missing) < len(allowed):
            cells.append(name + (f" (not {', '.join(map(str, missing))})" if missing else ""))
    return ", ".join(cells) or "no"


def code_of(sm: int, family: str) -> str:
    """The images of the family that the SM uses."""
    chosen = {
        plan.variant
        for form in FORMS.values()
        for size in HEAD_SIZES
        for queries in QUERIES
        for plan in plans(sm, form, size, queries, "", {})
        if plan.variant.family == family
    }
    targets = {f"{'PTX' if variant.ptx else 'SM'} {variant.sm}" for variant in chosen}
    return ", ".join(sorted(targets)) or "no"


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> Iterator[str]:
    """Markdown."""
    yield f"| {' | '.join(header)} |"
    yield "|---" * len(header) + "|"
    yield from (f"| {' | '.join(map(str, row))} |" for row in rows)


def features(types: Types) -> Iterator[str]:
    """SMs that serve the same share a column, and features that are served alike a row."""
    columns: dict[tuple[str, ...], list[str]] = {}
    for sm in GPUS:
        cells = [served_types(sm, types, HEAD_SIZES, *feature) for feature in FEATURES.values()]
        cells.append(served_types(sm, types, [264, 512], "", {}))
        cells.append(served_types(sm, types, [576], "page_table kv_lengths", {"v_head_size": 512}))
        columns.setdefault(tuple(cells), []).append(str(sm))
    rows: dict[tuple[str, ...], list[str]] = {}
    for name, *cells in zip([*FEATURES, "heads up to 512", "MLA (576/512)"], *columns, strict=True):
        rows.setdefault(tuple(cells), []).append(name)
    header = ["Features", *(f"SM {', '.join(sms)}" for sms in columns.values())]
    return table(header, (("; ".join(names), *cells) for cells, names in rows.items()))


def tiles(types: Types) -> Iterator[str]:
    """The head sizes that have kernels of their own."""
    names = {FORMS[key]: name for name, keys in types.items() for key in keys}
    sizes: dict[tuple[str, int], dict[str, set[int]]] = {}
    for variant in support.variants():
        name = names.get(Form(variant.dtype, variant.kv_dtype))
        if name and variant.family in FAMILIES and not variant.ptx and variant.sm in GPUS:
            by_type = sizes.setdefault((variant.family, variant.sm), {})
            by_type.setdefault(name, set()).add(variant.head_size)
    rows = (
        (*key, *(", ".join(map(str, sorted(by_type.get(name, ())))) or "no" for name in types))
        for key, by_type in sorted(sizes.items())
    )
    return table(["Family", "SM", *types], rows)


def page() -> str:
    """The whole text."""
    gpus = ((sm, name, *(code_of(sm, family) for family in FAMILIES)) for sm, name in GPUS.items())
    lines = [
        INTRODUCTION,
        "## Features\n",
        f"A type is listed if it runs with head sizes from {HEAD_SIZES[0]} to {HEAD_SIZES[-1]}, "
        f"and with {QUERIES[0]} to {QUERIES[-1]} queries.\n",
        *features(TYPES),
        "\nThe [quantised forms](quantised.md), at the head sizes that each allows:\n",
        *features(QUANTISED),
        "\n## The code that a GPU runs\n",
        "The driver compiles PTX when a kernel is first used. Jetson Orin has the kernels of\n"
        "SM 80, compiled for SM 87, in a build for Arm.\n",
        *table(["SM", "Such as", *FAMILIES], gpus),
        "\n## Head sizes with kernels of their own\n",
        "Another size is filled with zeros inside the kernel, up to one of these.\n",
        *tiles(TYPES),
        "",
        *tiles(QUANTISED),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
