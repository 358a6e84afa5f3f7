"""The passes of `rewrite`, in their order.

Each takes the job's model as the passes before it left it, and may change any part of it, its
inputs and outputs too. It proves that it keeps the result, or changes nothing and says why.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from onnx import ModelProto

from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.caches import static_caches
from trt_fmha_plugin.graph.element_types import declare_plugin_outputs
from trt_fmha_plugin.graph.foreign import foreign_remark
from trt_fmha_plugin.graph.scope import Document
from trt_fmha_plugin.graph.small_floats import TRT_DOMAIN
from trt_fmha_plugin.ops import operators
from trt_fmha_plugin.progress import Progress, begin
from trt_fmha_plugin.rewrite import cache, migrate, rope, unpad
from trt_fmha_plugin.rewrite.blocks import Rewriter, may_be_candidate
from trt_fmha_plugin.rewrite.cache.calibration import measure_steps
from trt_fmha_plugin.rewrite.calibration import Calibration, measure_ranges
from trt_fmha_plugin.rewrite.emit.block import IN_PLACE, PAGED, Options
from trt_fmha_plugin.rewrite.emit.precision import EIGHT_BITS, Ranges
from trt_fmha_plugin.rewrite.normalise import group_query
from trt_fmha_plugin.rewrite.report import Block, Paging, Unpadding
from trt_fmha_plugin.rewrite.selection import Selection
from trt_fmha_plugin.rewrite.standardise import Standardised, standardise

# The precisions that need scales.
STATIC = ("int8", "fp8")
_SCALED = ("DequantizeLinear", migrate.OPERATOR, operators.ATTENTION)


@dataclass(kw_only=True)
class Job:
    """One model, what was asked for it, and what the passes have found so far."""

    model: ModelProto
    folder: Path | None
    options: Options
    selection: Selection
    calibration: Calibration | None
    unpad: bool
    unpad_in_graph: bool
    # The tokens of a page, and whether it is FP8, if the cache is to be paged.
    page_size: int
    fp8_cache: bool
    progress: Progress | None

    # Whether a pass has changed what the model computes with, and not just its spelling.
    changed: bool = False
    # The model before it was fused for paging, if that differs from fusing it plainly.
    unfused: ModelProto | None = None
    ranges: dict[int, Ranges] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    # How many nodes of each of ONNX Runtime's own operators have become standard ones.
    standardised: Counter[str] = field(default_factory=Counter)
    unpadding: Unpadding | None = None
    paging: Paging | None = None
    warnings: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)


def normalise(job: Job) -> None:
    """Inlines functions: a block may span them, and its sizes are known only at their calls.

    Bodies lose the names that hide outer ones, since a block in a body reads outer tensors too.
    """
    if job.model.functions or len(protos.all_graphs(job.model)) > 1:
        holds_blocks = any(may_be_candidate(node.op_type) for node in protos.all_nodes(job.model))
        job.model = protos.inline_functions(job.model, lambda _: holds_blocks)
    protos.sort_graph(job.model.graph)


def standardise_early(job: Job) -> None:
    """Spells ONNX Runtime's own operators, through which the matcher can then follow shapes.

    It reads FusedMatMul itself, and so takes the factor without a rounding.
    """
    _standardise(job, "com.microsoft.FusedMatMul")


def standardise_rest(job: Job) -> None:
    """Spells those that fusing has left, and says why any stay."""
    for (operator, reason), nodes in _standardise(job).left.items():
        others = f" and {len(nodes) - 1} more" if nodes[1:] else ""
        job.warnings.append(f"{operator} stays at node {nodes[0]}{others}: {reason}")


def _standardise(job: Job, *spared: str) -> Standardised:
    found = standardise(job.model, job.folder, spared)
    if found.spelt:
        job.model, job.changed = found.model, True
        job.standardised += found.spelt
    return found


def calibrate(job: Job) -> None:
    """Measures the ranges from which 8-bit nodes get their scales."""
    precision = job.options.precision
    if job.calibration is not None and precision in STATIC:
        begin(job.progress, "Calibrating")
        own = copy.deepcopy(job.model)
        job.ranges = dict(measure_ranges(own, job.folder, job.options, job.calibration))
    elif precision in STATIC and not any(
        node.op_type.endswith(_SCALED) for node in protos.all_nodes(job.model)
    ):
        raise InputError(
            f"the model has no Q/DQ nodes to take {EIGHT_BITS[precision]} scales from: give "
            "calibration inputs, or choose the precision block8, which needs none"
        )


def fuse(job: Job) -> None:
    """Replaces each attention block by a plugin node."""
    begin(job.progress, "Analysing the graph")
    nodes = list(protos.all_nodes(job.model))
    kinds = {node.op_type for node in nodes}
    has_group_query = any(map(group_query.has_cache, nodes))
    if job.options.cache == PAGED and (
        group_query.OPERATOR in kinds or any("uantize" in op for op in kinds)
    ):
        job.unfused = copy.deepcopy(job.model)
    is_open = has_group_query and not job.options.cache
    if is_open and group_query.shares_buffers(job.model, job.folder):
        job.options = dataclasses.replace(job.options, cache=IN_PLACE)
    document = Document(job.model, job.folder)
    rewriter = Rewriter(job.options, job.selection.wants, job.ranges)
    rewriter.run(document.root, progress=job.progress)
    job.selection.check(rewriter.blocks)
    job.blocks = rewriter.blocks
    if rewriter.changed:
        document.root.write()
        job.changed = True
    if (
        has_group_query
        and not job.options.cache
        and rewriter.changed
        and not static_caches(job.model)
    ):
        job.hints.append(
            "the cache is copied at each step; if past and present share a buffer with room for "
            "all tokens, give --cache in-place"
        )


def drop_padding(job: Job) -> None:
    """Packs the real tokens if that was asked for, and otherwise says whether it could."""
    begin(job.progress, "Following the padding")
    if job.unpad:
        job.unpadding = unpad.unpad(
            job.model,
            job.folder,
            right_padded=job.options.right_padded,
            in_graph=job.unpad_in_graph,
        )
        job.changed |= job.unpadding.done
    elif job.options.cache != PAGED and unpad.can_unpad(job.model, job.folder):
        job.hints.append("with --unpad, the whole model would do no work on padding")


def page_cache(job: Job) -> None:
    """Gives a decoder pools of pages and a packed batch, if that was asked for."""
    if job.options.cache != PAGED:
        return
    begin(job.progress, "Paging the cache")
    steps: dict[str, float] | None = {} if job.fp8_cache else None
    if job.fp8_cache and job.calibration is not None:
        wide = copy.deepcopy(job.model)
        job.paging = cache.page(wide, job.folder, job.page_size)
        if job.paging.done:
            begin(job.progress, "Calibrating")
            steps = measure_steps(wide, job.folder, job.calibration)
    if job.paging is None or job.paging.done:
        job.paging = cache.page(job.model, job.folder, job.page_size, steps)
    job.changed |= job.paging.done
    if job.unfused and not job.paging.done:
        job.model, job.options = job.unfused, dataclasses.replace(job.options, cache=None)
        fuse(job)
        # The report already holds these operators.
        job.model = standardise(job.model, job.folder).model


def fuse_rope(job: Job) -> None:
    """Moves a paged model's RoPE and QK norms into the nodes that append to its cache."""
    if job.paging and job.paging.done:
        rotated = rope.fuse_rope(job.model, job.folder, pack_qkv=job.options.pack_qkv)
        job.paging = dataclasses.replace(job.paging, fused_rope=rotated)


def declare(job: Job) -> None:
    """Declares the outputs of all plugin nodes, and the domains of new nodes."""
    job.changed |= declare_plugin_outputs(job.model)
    if not job.changed:
        return
    # Before version 4, every initializer had to be an input as well.
    job.model.ir_version = max(job.model.ir_version, 4)
    missing = {node.domain for node in protos.all_nodes(job.model)}
    missing -= {opset.domain for opset in job.model.opset_import}
    for domain, version in ((operators.DOMAIN, operators.DOMAIN_VERSION), (TRT_DOMAIN, 1)):
        if domain in missing:
            job.model.opset_import.add(domain=domain, version=version)


def warn_of_foreign_operators(job: Job) -> None:
    """Names the operators that TensorRT would refuse."""
    if remark := foreign_remark(job.model):
        job.warnings.append(remark)


PASSES: tuple[Callable[[Job], None], ...] = (
    normalise,
    standardise_early,
    calibrate,
    fuse,
    standardise_rest,
    drop_padding,
    page_cache,
    fuse_rope,
    declare,
    warn_of_foreign_operators,
)
