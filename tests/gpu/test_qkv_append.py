"""FmhaKvAppend with a packed projection: norms, RoPE and Q."""

import pytest

from tests.projections import CASES, Projection
from trt_fmha_plugin.ops.operators import KV_APPEND

from .device import torch
from .harness import Call

# isort: split
from trt_fmha_plugin.runtime.torch_backend.tensors import from_numpy, to_numpy


def _call(case):
    inputs = {name: from_numpy(x, torch.device("cpu")) for name, x in case.feed.items()}
    return Call(KV_APPEND, case.spec.to_attributes(), inputs)


@pytest.mark.parametrize("sm", ["", "75"])
@pytest.mark.parametrize("name", CASES)
def test_projection(name, sm, monkeypatch):
    case = Projection(**CASES[name])
    if sm and case.half.name == "bfloat16":
        pytest.skip("SM 75 has no BF16")
    monkeypatch.setenv("TRT_FMHA_SM", sm)
    call = _call(case)
    call.launch()
    case.check(*map(to_numpy, call.finish()))


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", ["odd_halves", "narrowest", "fp32_to_fp8"])
def test_garbage_spoils_no_query(name):
    call = _call(Projection(**CASES[name]))
    call.launch()
    queries = call.finish()[-1]
    garbage = torch.tensor([2**31 - 1, -1, 5, -(2**31), 1 << 20], dtype=torch.int32)
    for name in ("page_table", "kv_lengths", "q_offsets"):
        shape = call.inputs[name].shape
        call.inputs[name].write(garbage.repeat(4)[: torch.Size(shape).numel()].view(shape))
        call.poison_outputs()
        call.launch()
        assert torch.equal(call.finish()[-1], queries)
