import time

import trt_fmha_plugin
from tests import corpus
from trt_fmha_plugin.cli import progress


def test_quick_work_writes_nothing(capsys):
    with progress.show_progress("Reading") as update:
        update("Fusing blocks", 0, 2)
    assert capsys.readouterr() == ("", "")


def test_slow_work_writes_lines_to_standard_error(capsys, monkeypatch):
    monkeypatch.setattr(progress, "FIRST_LINE", 0.01)
    monkeypatch.setattr(progress, "NEXT_LINE", 0.01)
    out = err = ""
    with progress.show_progress("Reading") as update:
        update("Fusing blocks", 2, 12)
        deadline = time.monotonic() + 10
        while "of 12" not in err and time.monotonic() < deadline:
            time.sleep(0.02)
            out, err = capsys.readouterr()
    assert (out, "s] Fusing blocks, 3 of 12\n" in err) == ("", True)


def test_rewrite_reports_each_block():
    calls = []
    trt_fmha_plugin.rewrite(corpus.path("bert_dy18_sdpa"), progress=lambda *c: calls.append(c))
    fusing = [("Fusing blocks", n, 2) for n in range(2)]
    assert calls == [("Analysing the graph", 0, 1), *fusing, ("Following the padding", 0, 1)]
