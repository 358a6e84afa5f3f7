"""What the matcher learns about one block."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from trt_fmha_plugin.graph.scope import Blocked, Node
from trt_fmha_plugin.graph.symbolic.elements import Evaluator
from trt_fmha_plugin.graph.symbolic.indexing import Element
from trt_fmha_plugin.graph.symbolic.poly import Poly, Var
from trt_fmha_plugin.rewrite.match.reading import Gate, Term

# How many nodes may lie between a Softmax and a product.
MAX_STEPS = 32
# For "q", "k" and "v": the variables along which it may be broadcast, and to what strict length.
Stretches = Mapping[str, Mapping[Var, Poly]]


class NotAttention(Blocked):
    """The Softmax serves something else."""


class Unshaped(Blocked):
    """A shape or type is not known well enough, perhaps because of a node further up."""


@dataclass
class Core:
    """Attention between the elements `q`, `k` and `v`, which yields the element `out`."""

    softmax: Node
    key: Var
    # The variables of the Softmax's other axes, in order.
    others: list[Var]
    # How many of them lie before the axis that usually counts heads.
    leading: int
    evaluator: Evaluator
    interior: list[Node] = field(default_factory=list)
    scale: float = 1.0
    softcap: float = 0.0
    # A Max or Clip that lifts the hidden scores to a finite number.
    clamp: Node | None = None
    # What is added to the scores or replaces them, nearest to the Softmax first.
    terms: list[Term | Gate] = field(default_factory=list)
    # Conditions that zero scores, and that zero probabilities.
    blanked: list[Gate] = field(default_factory=list)
    zeroed: list[Gate] = field(default_factory=list)
    # Tensors that scale the scores alike for every key.
    gains: list[Term] = field(default_factory=list)
    # The same for the probabilities, and the conditions of Where nodes that zero whole rows.
    output_gains: list[Term] = field(default_factory=list)
    # The Q and DQ nodes on the probabilities, and on the scores.
    rounding: list[Node] = field(default_factory=list)
    score_rounding: list[Node] = field(default_factory=list)
    sink: Term | None = None
    stretches: Stretches = field(init=False)
    query: tuple[Var, ...] = field(init=False)
    depth: Var = field(init=False)
    width: Var = field(init=False)
    q: Element = field(init=False)
    k: Element = field(init=False)
    v: Element = field(init=False)
    out: Element = field(init=False)
