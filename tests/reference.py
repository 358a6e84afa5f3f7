"""What the installed ONNX Runtime can be the reference for. Python 3.10 has none after 1.23."""

import pytest

from trt_fmha_plugin.graph import protos
from trt_fmha_plugin.runtime import model_cpu


def skip_unless_reliable(model):
    """Skips the test if the model has what an old ONNX Runtime refuses or computes wrongly."""
    too_new = protos.standard_opset(model) > 23 and model_cpu.VERSION < (1, 24)
    if too_new or model_cpu.misreads_attention(model):
        pytest.skip("needs a newer ONNX Runtime")
