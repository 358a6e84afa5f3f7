import json

import pytest

from trt_fmha_plugin.bench import workloads
from trt_fmha_plugin.errors import InputError

ROW = {"name": "a", "batch": 4, "q_len": 8, "kv_len": 128, "q_heads": 4, "kv_heads": 2}
ROW |= {"head_dim": 64}


def test_padding_spreads_from_a_quarter_to_full():
    assert workloads.Workload(**ROW, padded=True).lengths() == [32, 64, 96, 128]
    assert workloads.Workload(**ROW, key_mask=True).lengths() == [32, 64, 96, 128]
    assert workloads.Workload(**ROW).lengths() is None


def test_uneven_lengths_fall_with_the_square():
    assert workloads.Workload(**ROW | {"kv_len": 900}, uneven=True).lengths() == [900, 225, 100, 68]


def test_text_lengths_keep_their_mean_under_the_cut():
    workload = workloads.Workload(**ROW | {"batch": 100}, mean_len=70)
    lengths, offsets = workload.lengths(), workload.offsets()
    assert sum(lengths) == pytest.approx(7000, rel=0.01)
    assert min(lengths) < 20 and max(lengths) == 128
    assert offsets[0] == 0 and sorted(offsets[1:] - offsets[:-1]) == lengths


def test_graphs_have_4_to_200_calls_and_decoding_reads_cold():
    for w in workloads.load():
        if w.group == workloads.GEMM:
            continue
        copies = w.copies(element_bytes=2)
        assert 4 <= w.calls(copies) <= (200 if w.cold else 48)
        assert w.calls(copies) % copies == 0
        width = w.head_dim if w.latent else 2 * w.head_dim
        if w.cold:
            assert (
                copies * sum(w.lengths() or [w.batch * w.kv_len]) * w.kv_heads * width * 2 >= 800e6
            )
        else:
            assert copies == 1


def test_select():
    table = workloads.load()
    assert len(workloads.select(table, ["encoder,long"])) == 26
    assert [w.name for w in workloads.select(table, ["long"], "^flux|bert")] == ["flux_s4608"]
    for groups, only in ((["nope"], None), ([], "("), (["long"], "bert")):
        with pytest.raises(InputError):
            workloads.select(table, groups, only)


def test_sweep_is_seeded_and_varied():
    drawn = workloads.sweep(100, seed=1)
    assert drawn == workloads.sweep(100, seed=1) != workloads.sweep(100, seed=2)
    assert {w.dtype for w in drawn} == {"fp16", "bf16"}
    assert all(w.q_heads % w.kv_heads == 0 for w in drawn)
    for option in ("causal", "padded", "bias"):
        assert {getattr(w, option) for w in drawn} == {False, True}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "cannot read"),
        ("{}", "JSON list"),
        (json.dumps([{"name": "a"}]), "lacks the field 'batch'"),
        (json.dumps([ROW | {"heads": 1}]), "unknown field 'heads'"),
        (json.dumps([ROW | {"batch": "4"}]), "type int"),
        (json.dumps([ROW | {"kv_heads": 0}]), "at least 1"),
        (json.dumps([ROW | {"kv_heads": 3}]), "must divide"),
        (json.dumps([ROW | {"dtype": "fp64"}]), "use bf16"),
        (json.dumps([ROW | {"packed": True}]), "q_len = kv_len"),
        (json.dumps([ROW | {"packed": True, "q_len": 128, "bias": True}]), "packed takes no"),
    ],
)
def test_bad_file_names_its_cause(tmp_path, text, cause):
    path = tmp_path / "workloads.json"
    path.write_text(text)
    with pytest.raises(InputError, match=cause):
        workloads.load(path)
