"""Test problems: their random tensors, their layouts in memory and their expected results."""

import dataclasses
import itertools
import math
from dataclasses import dataclass

import pytest

from trt_fmha_plugin.ops.forms import FP4, HALVES, Form
from trt_fmha_plugin.ops.layout import Layout
from trt_fmha_plugin.ops.operators import (
    FP4_BLOCK,
    MASK_TILE,
    MASK_WORD_BITS,
    SCALES,
    AttentionSpec,
)

from .device import SANITIZED, poisoned, torch

# isort: split
from trt_fmha_plugin.bench.quantised import quantise
from trt_fmha_plugin.bench.reference import Expected, attend, sequence_masks

INT8_STEPS = 32  # per standard deviation
_ATTRIBUTE_SHARE = 0.75  # of a scale that is both an attribute and an input
_CPU_REFERENCE_SCORES = 1 << 18  # below this, the CPU is done before the GPU's launches are


@dataclass(frozen=True, kw_only=True, repr=False)
class Problem:
    """Options without a comment are the operator's."""

    batch: int = 2
    queries: int = 150  # with offsets: all tokens
    keys: int | None = None  # None: as many as queries
    heads: int = 2
    kv_heads: int | None = None
    size: int = 64
    v_size: int | None = None
    layouts: str = "bshd"  # one for all; or two for q and kv; or three. With a `p`, qkv is packed
    out_layout: str = "bshd"
    scale: float | None = None  # on values of unit variance, whatever the other scales are
    causal: bool = False
    alignment: str = "bottom_right"
    window_left: int = -1
    window_right: int = -1
    chunk_size: int = 0
    softcap: float = 0.0
    output_lse: bool = False
    prob_scale: float = 0.0
    out_scale: float = 2.0  # not in plain 16 bits
    scales: tuple[float, float, float] = (0.3, 0.7, 1.7)  # of Q, K and V in the quantised forms
    device_scales: str = ""  # those of "q k v out" that are inputs; with "both", attributes too
    out_type: str = ""  # if Q has 8 bits, BF16 by default
    blocks: tuple[int, int, int] = (1, 128, 1)  # in the forms that have them
    kv_lengths: tuple[int, ...] | None = None
    key_mask: str | None = None  # a pattern of `_mask`, with "shared " first for a batch of 1
    mask: str | None = None  # a pattern of `_mask`
    mask_axes: str = "bst"  # the axes of [b, h, s, t] that are not 1
    bias: str | None = None  # likewise
    bias_f32: bool = False
    padded: tuple[int, int] = (208, 304)  # with offsets: the queries and keys of the bias
    alibi: bool = False
    sinks: bool = False
    q_offsets: tuple[int, ...] | None = None
    kv_offsets: tuple[int, ...] | None = None
    page_size: int = 0  # K and V lie in a pool of shuffled pages; `keys` is a multiple of this
    latent: bool = False  # V is the start of K
    tree: str | None = None  # the axes of the tree mask: "b", or "" if the batch shares it
    seed: int = 0

    def __repr__(self):
        values = {field: getattr(self, field.name) for field in dataclasses.fields(self)}
        changed = [f"{f.name}={value!r}" for f, value in values.items() if value != f.default]
        return f"Problem({', '.join(changed)})"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def sizes(self):
        keys = self.queries if self.keys is None else self.keys
        return {"b": self.batch, "h": self.heads, "s": self.queries, "t": keys}


def cases(**problems):
    """Parametrises a test over named problems."""
    return pytest.mark.parametrize("problem", problems.values(), ids=list(problems))


def ragged(lengths, kv_lengths=None, *, before=0, after=0, **options):
    """A variable-length batch, with tokens outside every sequence before and after it."""
    q_offsets = tuple(itertools.accumulate(lengths, initial=before))
    if kv_lengths is not None:
        kv_offsets = tuple(itertools.accumulate(kv_lengths, initial=before))
        options |= {"kv_offsets": kv_offsets, "keys": kv_offsets[-1] + after}
    options = {"layouts": "shd", "out_layout": "shd", **options}
    return Problem(batch=1, queries=q_offsets[-1] + after, q_offsets=q_offsets, **options)


def mixed(lengths, kv_lengths, page_size, layout="bshd", *, before=0, after=0, **options):
    """A variable-length batch of queries over a paged cache."""
    keys = math.ceil(max(kv_lengths) / page_size) * page_size
    layouts = f"shd {layout}" + ("" if "p" in layout else f" {layout}")
    problem = ragged(lengths, before=before, after=after, keys=keys, layouts=layouts, **options)
    return problem.but(kv_lengths=tuple(kv_lengths), page_size=page_size)


def fit(problem, form):
    """The nearest problem that a quantised form allows, or None if it lacks a feature."""
    p = problem
    if not form.is_scaled:
        return p
    if form.has_blocks and (p.q_offsets or p.page_size or p.latent or p.tree is not None):
        return None
    if form.on_the_fly and max(p.blocks[:2]) > 128:
        return None
    step = max(form.size_step, 32 * (p.out_type == "e2m1"))
    size, v_size = (n and math.ceil(n / step) * step for n in (p.size, p.v_size))
    layouts = p.layouts.split()
    if "p" in layouts[-1] and form.q != form.kv:
        q, kv = layouts[0].replace("p", ""), layouts[-1]
        layouts = [q, *[kv.replace("p", "")] * 2] if form.kv == FP4 or form.has_blocks else [q, kv]
    return p.but(size=size, v_size=v_size, layouts=" ".join(layouts))


def make_tensors(problem, form, edit=None):
    """The tensors that `attend` takes, on the CPU. What the kernel must not use is poisoned.

    `form` may be one type's name. `edit` may change Q, K and V in place before they are quantised.
    """
    form = Form(form, form) if isinstance(form, str) else form
    p, sizes = problem, problem.sizes
    dtype = torch.float32 if form.is_scaled and form.q not in HALVES else getattr(torch, form.q)
    generator = torch.Generator().manual_seed(p.seed)

    def normal(*shape, dtype=torch.float32):
        values = torch.randn(shape, generator=generator)
        if dtype == torch.int8:
            values = (values * INT8_STEPS).round().clamp(-128, 127)
        return values.to(dtype)

    def broadcast(axes, sizes=sizes):
        return [size if axis in axes else 1 for axis, size in sizes.items()]

    kv_batch = len(p.q_offsets) - 1 if p.q_offsets and p.page_size else p.batch
    kv_shape = (kv_batch, sizes["t"], p.kv_heads or p.heads)
    tensors = {
        "q": normal(p.batch, p.queries, p.heads, p.size, dtype=dtype),
        "k": normal(*kv_shape, p.size, dtype=dtype),
        "v": normal(*kv_shape, p.v_size or p.size, dtype=dtype),
    }
    if p.latent:
        tensors["v"] = tensors["k"][..., : p.v_size]
    if p.tree is not None:
        tensors["tree"] = _mask(
            "holes", (*broadcast(p.tree)[:1], 1, p.queries, p.queries), generator
        )
    for name in ("kv_lengths", "q_offsets", "kv_offsets"):
        if getattr(p, name) is not None:
            tensors[name] = torch.tensor(getattr(p, name), dtype=torch.int32)
    if p.key_mask:
        shape = broadcast("t" if p.key_mask.startswith("shared") else "bt")
        tensors["key_mask"] = _mask(p.key_mask.split()[-1], shape, generator)[:, 0, 0]
    if p.mask:
        tensors["mask"] = _mask(p.mask, broadcast(p.mask_axes + "t"), generator)
    if p.bias is not None:
        wide = p.bias_f32 or dtype == torch.int8
        own = {"b": len(p.q_offsets) - 1, "s": p.padded[0], "t": p.padded[1]} if p.q_offsets else {}
        shape = broadcast(p.bias, sizes | own)
        tensors["bias"] = normal(*shape, dtype=torch.float32 if wide else dtype)
    if p.alibi:
        tensors["alibi_slopes"] = 2 ** torch.linspace(-2, -8, p.heads)
    if p.sinks:
        tensors["sinks"] = 2 + 2 * normal(p.heads)

    if form.is_scaled:
        _vary_blocks(p, form, tensors, generator)
        if edit:
            edit(*(tensors[name] for name in "qkv"))
        tensors |= quantise(form, _spec(p, form), tensors)
        share = _ATTRIBUTE_SHARE if "both" in p.device_scales else 1
        for name, value in _scales(p, on_device=True).items():
            tensors[name] = torch.tensor([value / share])
    _poison(p, tensors)
    return tensors


def _vary_blocks(problem, form, tensors, generator):
    """Sets the block scales apart, so that a kernel which takes a neighbour's fails."""

    def vary(name, axis, block, others):
        x = tensors[name]
        shape = [size if n in (*others, axis) else 1 for n, size in enumerate(x.shape)]
        gains = 2 ** (2 * torch.rand(shape, generator=generator) - 1.2)
        x *= gains.index_select(axis, torch.arange(shape[axis]) // block).to(x.dtype)

    if form.has_blocks:
        for name, axis, block in zip("qkv", (1, 1, 3), problem.blocks, strict=True):
            vary(name, axis, block, (0, 2))
    elif form.kv == FP4:
        for name in "k" if problem.latent else "kv":
            vary(name, 3, FP4_BLOCK, (0, 1, 2))


def _cache_names(tensors):
    """Those of K and V, and of what has a row for each of their tokens."""
    return [
        name for name, x in tensors.items() if name[:2] in ("k", "v", "k_", "v_") and x.ndim == 4
    ]


def _poison(problem, tensors):
    p = problem

    def spoil(name, *place):
        tensors[name][place] = poisoned((), tensors[name].dtype)

    for sequence, length in enumerate(max(length, 0) for length in p.kv_lengths or ()):
        for name in _cache_names(tensors):
            spoil(name, sequence, slice(length, None))
        if "q_block_scales" in tensors:
            spoil("k_block_scales", sequence, ..., slice(math.ceil(length / p.blocks[1]), None))
    if p.q_offsets:
        for name in ["q"] if p.page_size else ["q", *_cache_names(tensors)]:
            offsets = p.q_offsets if name == "q" else p.kv_offsets or p.q_offsets
            spoil(name, slice(None), slice(max(offsets[0], 0)))
            spoil(name, slice(None), slice(max(offsets[-1], 0), None))


def _mask(pattern, shape, generator):
    """Any value but zero shows a key, so the visible ones vary."""
    *outer, rows, keys = shape
    draws = torch.rand(shape, generator=generator)
    if pattern == "holes":
        visible = draws < 0.6
    elif pattern == "sparse":  # many rows see nothing
        visible = draws < 1 / max(keys, 1)
    elif pattern in ("left", "right"):  # padding on that side
        share = torch.rand((*outer, rows, 1), generator=generator)
        visible = torch.arange(keys) < share * keys
        visible = visible.flip(-1) if pattern == "left" else visible
    else:  # "tiles": each is hidden, mixed or visible; "blocks": most are hidden
        tiles = (*outer, math.ceil(rows / MASK_TILE), math.ceil(keys / MASK_TILE))
        kinds = torch.tensor([0] * (40 if pattern == "blocks" else 2) + [0.5, 1])
        share = kinds[torch.randint(len(kinds), tiles, generator=generator)]
        share = share.repeat_interleave(MASK_TILE, -1)[..., :keys]
        visible = draws < share[:, :, torch.arange(rows) // MASK_TILE]
    values = torch.tensor([1, 1, -1, 2, 256, -(2**31)], dtype=torch.int32)
    return values[torch.randint(len(values), shape, generator=generator)] * visible


def pack_mask(mask):
    """FmhaPackMask, from its description."""
    keys = MASK_WORD_BITS if mask.shape[3] == 1 else mask.shape[3]
    visible = (mask != 0).int().expand(-1, -1, -1, keys)
    pad = torch.nn.functional.pad

    words = pad(visible, (0, -keys % MASK_WORD_BITS)).unflatten(-1, (-1, MASK_WORD_BITS))
    bits = (words.long() << torch.arange(MASK_WORD_BITS)).sum(-1).int()

    def per_tile(entries):
        across = pad(entries, (0, -keys % MASK_TILE)).unflatten(3, (-1, MASK_TILE)).sum(4)
        return torch.stack([band.sum(2) for band in across.split(MASK_TILE, 2)], 2)

    return bits, (per_tile(visible) > 0).int() + (per_tile(1 - visible) == 0).int()


def paginate(problem, tensors):
    """Pools for K and V, and their table. Spare pages are poisoned, and spare entries garbage."""
    size, (batch, keys) = problem.page_size, tensors["k"].shape[:2]
    count = batch * keys // size
    order = torch.randperm(count + 3, generator=torch.Generator().manual_seed(problem.seed))[:count]
    pools = {}
    for name in _cache_names(tensors):
        pages = tensors[name].reshape(count, size, *tensors[name].shape[2:])
        pools[name] = poisoned((count + 3, *pages.shape[1:]), pages.dtype)
        pools[name][order] = pages
    table = order.view(batch, keys // size).int()
    for row, length in zip(table, problem.kv_lengths or (), strict=False):
        row[math.ceil(max(length, 0) / size) :] = 2**31 - 1 if length % 2 else -1
    return pools | {"page_table": table}


def arrange(problem, tensors, form=None):
    """The spec, and the operator's inputs by name as they lie in memory."""
    q_type = str(tensors["q"].dtype).removeprefix("torch.")
    p, layouts = problem, problem.layouts.split()
    if len(layouts) == 1 and "p" not in layouts[0]:
        layouts *= 3
    names = {1: ["qkv"], 2: ["q", "kv"], 3: ["q", "k", "v"]}[len(layouts)]
    if p.page_size:
        tensors = tensors | paginate(p, tensors)
    inputs = {
        name: _to_layout([tensors[part] for part in name], Layout.parse(layout))
        for name, layout in zip(names, layouts, strict=True)
        if not (p.latent and name == "v")
    }
    placed = ["q", "mask", *_cache_names(tensors)]
    for name, layout in zip(names[1:], layouts[1:], strict=True):
        if name in inputs and (scales := f"{name}_block_scales") in placed:
            inputs[scales] = _to_layout([tensors[scales]], Layout.parse(layout))
    inputs |= {name: tensor for name, tensor in tensors.items() if name not in placed}
    if "tree" in inputs:
        inputs["tree_mask"] = pack_mask(inputs.pop("tree"))[0][:, 0]
    if "mask" in tensors:
        inputs["mask_bits"], inputs["mask_tiles"] = pack_mask(tensors["mask"])
    named = dict(zip(("q_layout", "k_layout", "v_layout"), layouts, strict=False))
    return _spec(p, form or Form(q_type, q_type), inputs=tuple(inputs), **named), inputs


def _scales(problem, on_device):
    values = zip(SCALES, (*problem.scales, problem.out_scale), strict=True)
    inputs = [f"{name}_scale" for name in problem.device_scales.split()]
    return {name: value for name, value in values if (name in inputs) == on_device}


def _spec(problem, form, **options):
    p = problem
    scale = p.size**-0.5 if p.scale is None else p.scale
    if form.kv == "int8":
        scale /= INT8_STEPS**2
        options |= {"prob_scale": p.prob_scale, "out_scale": p.out_scale}
    if form.is_scaled:
        scale /= p.scales[0] * p.scales[1]
        options |= {"out_type": p.out_type, **_scales(p, on_device=False)}
        if "both" in p.device_scales:
            options |= dict.fromkeys(_scales(p, on_device=True), _ATTRIBUTE_SHARE)
    if form.has_blocks:
        options |= dict(zip(("q_block", "k_block", "v_block"), p.blocks, strict=True))
    spec = AttentionSpec(
        num_heads=p.heads,
        num_kv_heads=p.kv_heads or p.heads,
        head_size=p.size,
        v_head_size=p.v_size or p.size,
        out_layout=p.out_layout,
        scale=scale,
        causal=p.causal,
        alignment=p.alignment,
        window_left=p.window_left,
        window_right=p.window_right,
        chunk_size=p.chunk_size,
        softcap=p.softcap,
        output_lse=p.output_lse,
        **options,
    )
    return form.select(spec)


def _to_layout(parts, layout):
    if layout.concatenates:
        alone = Layout((*layout.groups[:-1], "hd"))
        return torch.cat([_to_layout([part], alone) for part in parts], -1)
    stacked = torch.stack(parts)
    sizes = dict(zip("pbshd", stacked.shape, strict=True))
    order = [axis for axis in "pbshd" if axis not in layout.letters] + list(layout.letters)
    return stacked.permute(["pbshd".index(axis) for axis in order]).reshape(layout.shape(sizes))


def from_layout(out, problem, values=1):
    """The output as [B, S, H, Dv / values], where an element stands for that many values."""
    layout = Layout.parse(problem.out_layout)
    sizes = problem.sizes | {"d": (problem.v_size or problem.size) // values}
    assert tuple(out.shape) == layout.shape(sizes)
    order = [axis for axis in "bshd" if axis not in layout.letters] + list(layout.letters)
    return out.view([sizes[axis] for axis in order]).permute([order.index(a) for a in "bshd"])


def _tree_over_keys(problem, tensors):
    """The tree covers each sequence's last keys, and leaves the earlier ones visible."""
    keys = problem.sizes["t"]
    lengths = torch.tensor(problem.kv_lengths or (keys,) * problem.batch).clamp(0, keys)
    node = (torch.arange(keys) - lengths[:, None] + problem.queries)[:, None, None]
    tree = tensors["tree"].expand(problem.batch, -1, -1, -1)
    index = node.clamp(0, problem.queries - 1).expand(-1, -1, problem.queries, -1)
    return ((node < 0) | (tree.gather(3, index) != 0)) & (tensors.get("mask", 1) != 0)


def expect(problem, spec, tensors):
    """The reference. `lse` is NaN where it is not defined: outside every sequence."""
    if "tree" in tensors:
        tensors = tensors | {"mask": _tree_over_keys(problem, tensors)}
    if math.prod(problem.sizes.values()) > _CPU_REFERENCE_SCORES and not SANITIZED:
        tensors = {name: tensor.cuda() for name, tensor in tensors.items()}
    if problem.q_offsets is None:
        return attend(spec, tensors)

    def sequence(queries, keys, row=0, **masks):
        own = {name: tensors[name][row : row + 1, keys] for name in _cache_names(tensors)}
        scores = {n: tensors[n] for n in ("alibi_slopes", "sinks", *SCALES) if n in tensors}
        return attend(spec, {"q": tensors["q"][:, queries], **own, **scores, **masks})

    def spans(offsets, name):
        bounds = torch.tensor(offsets).clamp(0, tensors[name].shape[1]).tolist()
        return list(itertools.starmap(slice, itertools.pairwise(bounds)))

    blind = sequence(slice(None), slice(0))
    whole = Expected(blind.out, torch.full_like(blind.lse, math.nan), blind.allowance)
    if problem.page_size:
        places = [(slice(max(length, 0)), row) for row, length in enumerate(problem.kv_lengths)]
    else:
        places = [(keys, 0) for keys in spans(problem.kv_offsets or problem.q_offsets, "k")]
    for index, queries in enumerate(spans(problem.q_offsets, "q")):
        keys, row = places[index]
        keys, masks = sequence_masks(tensors, index, queries, keys)
        part = sequence(queries, keys, row, **masks)
        for field in dataclasses.fields(Expected):
            getattr(whole, field.name)[:, queries] = getattr(part, field.name)
    return whole
