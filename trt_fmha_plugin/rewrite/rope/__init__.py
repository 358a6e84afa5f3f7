"""Private. The pass that lets FmhaKvAppend read a paged model's packed projections.

The node then applies each head's norm and RoPE, so that nothing else runs between a layer's
projection and its attention. `elements` follows Q, K and V backwards, `rotation` and `norm`
recognise what lies on the way, and `layer` writes the new nodes. What is not recognised stays.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

from onnx import ModelProto

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.graph.scope import Document
from trt_fmha_plugin.graph.symbolic.analysis import Analysis
from trt_fmha_plugin.graph.symbolic.facts import Unknown
from trt_fmha_plugin.graph.symbolic.poly import ONE
from trt_fmha_plugin.rewrite.rope.layer import LayerWriter
from trt_fmha_plugin.rewrite.rope.operator import OPERATOR, spell_rotations
from trt_fmha_plugin.rewrite.tokens.axes import Tokens
from trt_fmha_plugin.rewrite.tokens.nodes import roles_of


def fuse_rope(model: ModelProto, folder: Path | None, *, pack_qkv: bool) -> int:
    """Edits a paged model in place. Returns the number of its layers whose RoPE is fused."""
    if any(node.op_type == OPERATOR for node in model.graph.node):
        spell_rotations(Analysis(Document(model, folder).root))
    scope = Document(model, folder).root
    appends = [n for n in scope.nodes if protos.is_kv_append(n.proto) and "k" in roles_of(n)]
    analysis = Analysis(scope)
    if appends and (shape := analysis[roles_of(appends[0])["k"]].shape):
        writer = LayerWriter(Tokens(analysis, ONE, shape[0]), pack_qkv=pack_qkv)
        for node in appends:
            with contextlib.suppress(Unknown):
                writer.rewrite(node)
    scope.write()
    nodes = filter(protos.is_kv_append, model.graph.node)
    return sum(bool(protos.attributes(node).get("rotary_size")) for node in nodes)
