import runpy
from pathlib import Path

import pytest

from trt_fmha_plugin.runtime import support

ROOT = Path(__file__).parents[2]


def test_the_page_is_current():
    if not {75, 80, 90, 100, 120} <= {v.sm for v in support.variants() if v.family == "bert"}:
        pytest.skip("the library was built for some SMs only")
    page = runpy.run_path(ROOT / "scripts" / "support_matrix.py")["page"]()
    assert (ROOT / "docs" / "support.md").read_text() == page
