"""Private. The standard operators in PyTorch, as one table. `table.py` explains an entry."""

from trt_fmha_plugin.runtime.torch_backend.operators import arithmetic as arithmetic
from trt_fmha_plugin.runtime.torch_backend.operators import layers as layers
from trt_fmha_plugin.runtime.torch_backend.operators import movement as movement
from trt_fmha_plugin.runtime.torch_backend.operators.table import OPERATORS as OPERATORS
