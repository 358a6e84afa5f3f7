"""The real exports of the corpus."""

import pytest

from tests import corpus

from .checks import fused_alike


@pytest.mark.parametrize("name", corpus.names())
def test_fuses_and_matches(name):
    blocks = corpus.manifest()[name]["attention_blocks"]
    fused_alike(corpus.model(name), corpus.feeds(name), blocks)
