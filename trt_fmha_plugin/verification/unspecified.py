"""The parts of its outputs in which a rewritten model is free to differ from its original."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto

from trt_fmha_plugin.files import Arrays
from trt_fmha_plugin.graph.caches import static_caches
from trt_fmha_plugin.graph.unpadded import read_unpadded


class Unspecified:
    """These are the padded positions of an unpadded model, and the spare room of a static cache."""

    def __init__(self, fused: ModelProto) -> None:
        self.unpadded, self.static = read_unpadded(fused), static_caches(fused)

    def aligned(
        self, feed: Mapping[str, Any], results: Mapping[str, Any], expected: Mapping[str, Any]
    ) -> Arrays:
        """The results, with the expected values in those parts."""
        own = self.unpadded.aligned(feed, results, expected) if self.unpadded else dict(results)
        for name in own.keys() & expected.keys() & set(self.static.values()):
            if own[name].shape == expected[name].shape:
                # ONNX Runtime clears the spare room when past and present are two buffers.
                own[name] = own[name].copy()
                own[name][~np.any(expected[name], -1)] = 0
        return own
