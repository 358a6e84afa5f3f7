"""The standard operators in PyTorch, as one table. `table.py` says how an entry is written."""

from trt_fmha_plugin.runtime.torch_backend.operators import arithmetic, layers, movement
from trt_fmha_plugin.runtime.torch_backend.operators.table import OPERATORS

__all__ = ["OPERATORS", "arithmetic", "layers", "movement"]
