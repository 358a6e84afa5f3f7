"""Finds the dynamic axes of Q, K and V that may be 1, and broadcast against the rest of a block.

A block is traced as if dynamic axes that meet were equal. The strict analysis tells where they
need not be.
"""

from __future__ import annotations

import itertools

from trt_fmha_plugin.graph.symbolic.indexing import Element
from trt_fmha_plugin.graph.symbolic.poly import Poly, Var
from trt_fmha_plugin.rewrite.match.core import Core, Stretches
from trt_fmha_plugin.rewrite.match.routes import Chains


def stretches(core: Core) -> Stretches:
    """The plugin broadcasts no axis of an operand, so these must be expanded for it."""
    lengths = core.evaluator.analysis.strict.lengths
    whole = _whole_lengths(core)
    return {
        part: {
            var: whole[var]
            for var, length in _strict_lengths(core, element).items()
            if var in whole
            and (whole[var].size or lengths.follows_inputs(whole[var]))
            and lengths.may_stretch(length, whole[var])
        }
        for part, element in {"q": core.q, "k": core.k, "v": core.v}.items()
    }


def with_own_axes(chains: Chains, stretched: Stretches) -> Chains:
    """Each route, for as long as the variables to be expanded have axes to themselves."""
    kept = dict(chains)
    for part, lengths in stretched.items():
        fits = [set(map(Poly, lengths)) <= set(stop.index) for stop in chains[part]]
        kept[part] = chains[part][: [*fits, False].index(False)]
    return kept


def confuses_axes(core: Core) -> bool:
    """Whether two axes of the block, such as queries and keys, were wrongly taken to be equal."""
    strict = core.evaluator.analysis.strict.lengths
    lengths = _strict_lengths(core, core.k) | _strict_lengths(core, core.q)
    known = [
        var for var in lengths if var.extent.size is None and strict.follows_inputs(lengths[var])
    ]
    return not core.evaluator.analysis.lengths.strict and any(
        a.extent == b.extent and lengths[a] != lengths[b]
        for a, b in itertools.combinations(known, 2)
    )


def free_lengths(core: Core) -> frozenset[tuple[Var, Poly]]:
    """The strict lengths that may differ between two blocks which share a mask with an axis of 1.

    Sums of past and new tokens are left out, as the caches of all layers are equally long.
    """
    strict = core.evaluator.analysis.strict.lengths
    pairs = _whole_lengths(core).items()
    return frozenset((var, n) for var, n in pairs if strict.follows_inputs(n) and len(n.terms) == 1)


def _whole_lengths(core: Core) -> dict[Var, Poly]:
    return _strict_lengths(core, core.v) | _strict_lengths(core, core.out)


def _strict_lengths(core: Core, element: Element) -> dict[Var, Poly]:
    """Those of the axes that hold one variable each."""
    shape = core.evaluator.analysis.strict[element.tensor].shape or ()
    pairs = zip(element.index, shape, strict=False)
    return {entry.symbol: dim for entry, dim in pairs if isinstance(entry.symbol, Var)}
