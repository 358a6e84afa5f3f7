"""Damaged fields and shapes under AddressSanitizer, LeakSanitizer and UBSan."""

import os
import subprocess

import pytest

from .conftest import HERE, SOURCES

SANITIZE = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
ROUNDS = int(os.environ.get("TRT_FMHA_FUZZ_ROUNDS", "5000"))


def test_damaged_nodes_are_refused_or_stay_in_bounds(compile_with_plugin, tmp_path):
    empty = tmp_path / "empty.cpp"
    empty.write_text("int main() {}")
    try:
        subprocess.run(compile_with_plugin([empty], *SANITIZE, with_plugin=False), check=True)
    except subprocess.CalledProcessError:
        pytest.skip("the sanitizers do not work on this machine")
    host = [SOURCES / "host" / f"{name}.cpp" for name in ("expression", "layer", "library")]
    program = compile_with_plugin([*host, HERE / "fuzz.cpp"], *SANITIZE, "-D_GLIBCXX_ASSERTIONS")

    result = subprocess.run(
        [program, "1", str(ROUNDS)], capture_output=True, text=True, errors="replace"
    )

    assert result.returncode == 0, result.stderr[-4000:]
    built, launched = map(int, result.stdout.split())
    assert ROUNDS / 10 < launched < built < ROUNDS * 0.9
