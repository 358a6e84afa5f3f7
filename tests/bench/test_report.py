import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from trt_fmha_plugin.bench import report
from trt_fmha_plugin.bench.command import bench
from trt_fmha_plugin.errors import InputError, UnavailableError

RESULTS = [
    report.Result("a", "encoder", us=2.0, peers={"cuDNN": 8.0, "FA2": 16.0}, kernel="fmha_x"),
    report.Result("b", "encoder", us=8.0, peers={"cuDNN": 8.0}, peer_failures={"FA2": "no bias"}),
    report.Result("c", "fp8", peers={"FA3": 5.0}, unsupported="no FP8 kernel"),
]


def test_table():
    table = report.Table(result.name for result in RESULTS)
    assert table.row(RESULTS[0]).split() == ["a", "2.0", "8.0", "-", "16.0", "4.00", "fmha_x"]
    assert table.row(RESULTS[2]).endswith("unsupported: no FP8 kernel")


def test_summary_has_geometric_means_over_the_best_peer():
    assert report.summary(RESULTS) == [
        "encoder: 4.0 us (2 of 2 rows), 2.000x the best peer (2 rows, lowest 1.00x), "
        "cuDNN 2.00x, FA2 8.00x",
        "FA2 did not run b: no bias",
    ]


def test_json(tmp_path):
    report.write_json(RESULTS, tmp_path / "out.json")
    first, _, last = json.loads((tmp_path / "out.json").read_text())
    assert (first["name"], first["group"], first["us"]) == ("a", "encoder", 2.0)
    assert first["peers"] == {"cuDNN": 8.0, "FA2": 16.0}
    assert last["us"] is None
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]


def test_chart(tmp_path):
    pytest.importorskip("matplotlib")
    report.write_chart(RESULTS, tmp_path / "chart.svg", "a GPU")
    assert "4.00" in (tmp_path / "chart.svg").read_text()


def test_the_manuals_chart_shows_its_tables():
    docs = Path(__file__).parents[2] / "docs"
    rows = csv.DictReader((docs / "kernels.csv").read_text().splitlines())
    shown = [row for row in rows if row["group"] in ("encoder", "long", "fp8", "decode", "mla")]
    names, ratios = zip(*((r["workload"], r["ratio to the best"]) for r in shown), strict=True)
    texts = "|".join(re.findall(">([^<]+)</text>", (docs / "ratios.svg").read_text()))
    assert "|".join(names) in texts
    assert "|".join(ratios) in texts


def test_missing_torch_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UnavailableError, match="pip install torch"):
        bench()


def test_bad_output_path_is_refused_before_timing(tmp_path):
    with pytest.raises(InputError, match="cannot write"):
        bench(json_file=tmp_path / "missing" / "out.json")


def test_module_exits_with_2_on_bad_input():
    command = [sys.executable, "-m", "trt_fmha_plugin.bench", "--group", "nope"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert result.stderr.startswith("error: there is no group 'nope'")


def test_a_long_peer_name_keeps_its_column():
    table = report.Table(["a"], peers=report.DECODE_PEER_NAMES)
    result = report.Result("a", "decode", us=2.0, peers={"FlashInfer": 5.0})
    header, row = table.header(), table.row(result)
    assert header.split()[2:6] == ["ours", *report.DECODE_PEER_NAMES]
    assert header.index("FlashInfer") + len("FlashInfer") == row.index("5.0") + len("5.0")
