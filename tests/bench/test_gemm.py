"""The group `gemm`: its rows, and the check of what it times."""

import json

import pytest

from trt_fmha_plugin.bench import workloads
from trt_fmha_plugin.errors import InputError

ROW = {"group": "gemm", "name": "a", "batch": 3, "m": 5, "n": 130, "k": 144}


def test_cold_weights_exceed_the_cache():
    for w in workloads.select(workloads.load(), ["gemm"]):
        assert 4 <= w.calls(w.copies()) <= 48 and w.calls(w.copies()) % w.copies() == 0
        assert w.copies() * w.batch * w.n * w.k >= 200e6 if w.cold else w.copies() == 1


@pytest.mark.parametrize(
    ("changes", "cause"), [({"k": 20}, "multiple of 16"), ({"q_len": 1}, "unknown field 'q_len'")]
)
def test_bad_rows_are_refused(changes, cause, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps([ROW | changes]))
    with pytest.raises(InputError, match=cause):
        workloads.load(tmp_path / "rows.json")


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("block_scales", [False, True])
def test_the_check_tells_right_from_wrong(ragged, block_scales):
    pytest.importorskip("torch")
    from trt_fmha_plugin.bench.gemm import GemmInputs
    from trt_fmha_plugin.torch import batched_gemm

    workload = workloads.GemmWorkload(**ROW, ragged=ragged, block_scales=block_scales)
    inputs = GemmInputs(workload, "cpu")
    out = batched_gemm(**inputs.tensors(*inputs.caches[0]))
    assert inputs.error(out, 1) <= 1 and inputs.accuracy(out)[0] < 2**-8
    out.view(-1)[-1] += 1
    assert inputs.error(out, 1) > 1
