"""The operators that bring in the tokens' positions."""

from __future__ import annotations

from trt_fmha_plugin.graph.value import Value
from trt_fmha_plugin.rewrite.normalise.rotation import rotate
from trt_fmha_plugin.rewrite.standardise.operator import Operator, Spelling


def _rotary(it: Operator) -> list[Value]:
    """On [batch, tokens, width] or [batch, heads, tokens, size], by rows of two tables."""
    build, x, is_flat, half = it.build, it[0], it.rank(0) == 3, it.size(2, 1)
    it.refuse(it.rank(0) not in (3, 4), "its input has neither three axes nor four")
    it.refuse(it.attribute("scale", 1) != 1, "ONNX Runtime does not define what its scale does")
    turned, count = it.attribute("rotary_embedding_dim", 0), it.attribute("num_heads", 0)
    it.refuse(turned not in (0, 2 * half), "its tables are not half of rotary_embedding_dim wide")
    width = it.size(0, -1)
    size = width if not is_flat else width // count if count else 2 * half
    fits = size >= 2 * half if turned else size == 2 * half
    it.refuse(not size or not fits or width % size, "its tables do not fit its heads")
    positions = it[1]
    if it.rank(1) < 2:
        # One number is the position of the first token.
        positions = (positions + x.size(1 if is_flat else 2).indices()).unsqueeze(0)
    cos, sin = (it[n].take(positions).unsqueeze(2 if is_flat else 1).name for n in (2, 3))
    heads = build.reshape(x.name, [0, 0, width // size, size]) if is_flat else x.name
    interleaved = it.attribute("interleaved", 0) == 1
    name = rotate(build, heads, cos, sin, half=half, size=size, interleaved=interleaved)
    return [build.value(build.reshape(name, [0, 0, width]) if is_flat else name)]


SPELLINGS = {
    "com.microsoft.RotaryEmbedding": Spelling(
        _rotary, 4, "interleaved num_heads rotary_embedding_dim scale is_packed_batching"
    ),
}
