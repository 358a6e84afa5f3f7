"""MatMul, Einsum and their relatives as one kind of contraction."""

from __future__ import annotations

from dataclasses import dataclass

from trt_fmha_plugin.graph.scope import Node, kind
from trt_fmha_plugin.graph.symbolic.facts import Unknown

PRODUCTS = ("MatMul", "Einsum", "Gemm", "com.microsoft.FusedMatMul")
# Products that quantisation tools write, which are never fused, and the places of their operands.
INTEGER_PRODUCTS = {
    "MatMulInteger": (0, 1),
    "QLinearMatMul": (0, 3),
    "com.microsoft.MatMulIntegerToFloat": (0, 1),
    "com.microsoft.DynamicQuantizeMatMul": (0, 1),
}
Labels = tuple[str, ...]


@dataclass(frozen=True)
class Contraction:
    """A label for each axis of the two operands and of the result, as in Einsum."""

    operands: tuple[Labels, Labels]
    output: Labels

    @classmethod
    def of(cls, node: Node, ranks: list[int]) -> Contraction:
        """Raises Unknown for anything but a product of two tensors without diagonals."""
        terms, arrow, output = _equation(node).partition("->")
        if len(ranks) != 2 or terms.count(",") != 1:
            raise Unknown
        left, right = (_labels(t, rank) for t, rank in zip(terms.split(","), ranks, strict=True))
        batch = sorted({label for label in left + right if len(label) > 1}, key=int)
        if not arrow:
            once = sorted(label for label in set(left) ^ set(right) if len(label) == 1)
            output = "..." + "".join(once)
        before, dots, after = output.partition("...")
        return cls((left, right), (*before, *(batch if dots else ()), *after))


def _equation(node: Node) -> str:
    if kind(node) == "Einsum":
        return str(node.attrs["equation"]).replace(" ", "")
    terms = []
    for side, letters in (("A", ("m", "k")), ("B", ("k", "n"))):
        first, last = letters[::-1] if node.attrs.get(f"trans{side}") else letters
        batch_inside = node.attrs.get(f"transBatch{side}")
        terms.append(f"{first}...{last}" if batch_inside else f"...{first}{last}")
    return f"{terms[0]},{terms[1]}->...mn"


def _labels(term: str, rank: int) -> Labels:
    before, dots, after = term.partition("...")
    hidden = rank - len(before) - len(after)
    labels = (*before, *map(str, range(-hidden, 0)), *after)
    if hidden < 0 or (hidden and not dots) or len(set(labels)) < rank:
        raise Unknown
    return labels
