"""The README's commands run, and the manual's links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from trt_fmha_plugin import library_path
from trt_fmha_plugin.cli import app
from trt_fmha_plugin.cli.demo import demo_model
from trt_fmha_plugin.graph.onnx_io import save_model
from trt_fmha_plugin.runtime.engine import plan_build

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def test_the_readme_commands_run_in_order(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(demo_model(), "model.onnx")
    lines = "".join(blocks("README.md", "sh")).splitlines()
    assert lines
    for line in lines:
        program, *words = shlex.split(line.replace("$(trt-fmha library)", str(library_path())))
        if program == "trtexec":
            # test_engine.py runs that command, where trtexec exists.
            assert set(words) <= set(shlex.split(plan_build("fused.onnx", "model.engine").trtexec))
            continue
        outcome = cli(*words)
        lacks_a_part = re.search("pip install tensorrt|needs an NVIDIA GPU", outcome.err)
        assert outcome.status == 0 or (words[0] in ("build", "compare") and lacks_a_part), line


def test_every_command_is_in_the_manual():
    table = (ROOT / "docs" / "commands.md").read_text().partition("The exit status")[0]
    assert [c for c in app.registered_commands if f"`{c.callback.__name__}`" not in table] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_example_of_token_indices_holds():
    [example] = blocks("docs/unpadding.md", "python")
    assert "assert " in example
    exec(example, {})
