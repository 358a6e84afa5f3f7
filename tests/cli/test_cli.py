import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx.parser
import pytest

import trt_fmha_plugin
from tests import corpus
from tests.rewrite.test_fp8 import cached
from trt_fmha_plugin.cli.demo import demo_model
from trt_fmha_plugin.graph import onnx_io, protos
from trt_fmha_plugin.graph.onnx_io import load_model, save_model
from trt_fmha_plugin.runtime import support

ROOT = Path(trt_fmha_plugin.__file__).parents[1]


@pytest.fixture
def model(tmp_path):
    save_model(demo_model(), tmp_path / "un modèle.onnx")
    return tmp_path / "un modèle.onnx"


def plugin_nodes(path):
    return sum(map(protos.is_plugin, protos.all_nodes(load_model(path))))


def assert_refused(outcome, message):
    assert outcome.status == 2
    assert message in outcome.err
    assert outcome.err.count("\n") == 1


def python(script):
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize(("precision", "shown"), [("fp8", "float8_e4m3fn"), ("block8", "block")])
def test_8_bit_flow(cli, model, tmp_path, precision, shown):
    fused, feed = tmp_path / "fused.onnx", tmp_path / "in.npz"
    np.savez(feed, input_ids=[range(5, 14)], attention_mask=[[1] * 8 + [0]])
    calibration = ["--calibration", feed] * (precision == "fp8")
    outcome = cli("rewrite", model, "-o", fused, "--precision", precision, *calibration, "--strict")
    assert (outcome.status, outcome.err) == (0, "")
    assert shown in outcome.out
    assert "for Hopper" in outcome.out
    assert cli("verify", model, fused, "--backend", "cpu", "--inputs", feed).status == 0


def test_run_takes_and_gives_fp8(cli, tmp_path):
    save_model(trt_fmha_plugin.rewrite(cached("joined in fp8")[0]).model, tmp_path / "m.onnx")
    outcome = cli("run", tmp_path / "m.onnx", "--backend", "cpu", "-o", tmp_path / "out.npz")
    assert (outcome.status, outcome.err) == (0, "")
    assert outcome.out.count("float8_e4m3fn") == 2
    assert all(np.isfinite(array).all() for array in np.load(tmp_path / "out.npz").values())


def test_rewrite_parses_its_model_once(cli, model, tmp_path):
    with mock.patch.object(onnx_io, "_parse", wraps=onnx_io._parse) as parse:
        assert cli("rewrite", model, "-o", tmp_path / "fused.onnx").status == 0
    assert parse.call_count == 1


def test_whole_flow(cli, model, tmp_path):
    fused, plain, report = (tmp_path / name for name in ("fused.onnx", "plain.onnx", "r.json"))
    outcome = cli("rewrite", model, "-o", fused, "--strict", "--report", report)
    assert (outcome.status, outcome.err) == (0, "")
    assert "2 of 2 attention blocks fused" in outcome.out
    assert [block["fused"] for block in json.loads(report.read_text())["blocks"]] == [True, True]
    assert cli("expand", fused, "-o", plain).status == 0
    assert (plugin_nodes(fused), plugin_nodes(plain)) == (2, 0)

    outcome = cli("verify", model, fused, "--backend", "cpu", "--shapes", "*:2x9")
    assert outcome.status == 0
    assert "Back end: cpu" in outcome.out
    outcome = cli("verify", model, fused, "--backend", "cpu", "--shapes", "*:2x9", "--tolerance", 0)
    assert outcome.status == 1
    assert "'hidden_states' differs" in outcome.err

    feed, result = tmp_path / "in.npz", tmp_path / "out.npz"
    np.savez(feed, input_ids=[[5, 6, 7]], attention_mask=[[1, 1, 0]])
    assert "Back end:" in cli("run", fused, "--inputs", feed, "-o", result).out
    assert np.load(result)["hidden_states"].shape == (1, 3, 256)
    assert "[1, 5, 256]" in cli("run", fused, "--shapes", "input_ids:1x5").out


@pytest.mark.parametrize(
    ("options", "count"),
    [(["--only", "1"], 1), (["--skip", "softmax0"], 1), (["--skip", "0,1"], 0)],
)
def test_choosing_blocks(cli, model, tmp_path, options, count):
    assert cli("rewrite", model, "-o", tmp_path / "x.onnx", "--strict", *options).status == 0
    assert plugin_nodes(tmp_path / "x.onnx") == count


def test_precision_and_packing(cli, model, tmp_path):
    path = tmp_path / "x.onnx"
    assert (
        "bfloat16" in cli("rewrite", model, "-o", path, "--precision", "bf16", "--no-pack-qkv").out
    )
    node = next(filter(protos.is_plugin, load_model(path).graph.node))
    assert protos.attributes(node)["inputs"].startswith(b"q,k,v")


def test_int8_is_calibrated_on_the_given_inputs(cli, model, tmp_path):
    feed, path = tmp_path / "typical.npz", tmp_path / "x.onnx"
    ids = np.random.default_rng(0).integers(0, 1000, (4, 32))
    np.savez(feed, input_ids=ids, attention_mask=np.ones_like(ids))
    options = ("--precision", "int8", "--calibration", feed)
    assert_refused(cli("rewrite", model, "-o", path, *options[:2]), "calibration")
    assert_refused(cli("rewrite", model, "-o", feed, *options), "also an input")
    outcome = cli("rewrite", model, "-o", path, "--strict", *options)
    assert outcome.status == 0
    assert "int8" in outcome.out
    assert cli("verify", model, path, "--inputs", feed).status == 0


def test_strict_explains_and_writes_no_model(cli, tmp_path):
    path = corpus.path("not_probs_output_dy18_eager")
    outcome = cli("rewrite", path, "-o", tmp_path / "x.onnx", "--strict")
    assert outcome.status == 1
    assert "is not fused at node" in outcome.out
    assert cli("inspect", path).status == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("op_type", ["Relu", "Softmax"])
def test_strict_fails_without_attention(cli, tmp_path, op_type):
    path, output = tmp_path / "plain.onnx", tmp_path / "x.onnx"
    text = f'<opset_import: ["" : 17]> g (float[2, 8] x) => (float[2, 8] y) {{ y = {op_type}(x) }}'
    save_model(onnx.parser.parse_model(text), path)
    outcome = cli("rewrite", path, "-o", output, "--strict")
    assert outcome.status == 1
    assert "no attention was found" in outcome.err
    with pytest.raises(trt_fmha_plugin.CheckError, match="no attention was found"):
        trt_fmha_plugin.rewrite(path, output, strict=True)
    assert not output.exists()
    assert cli("rewrite", path, "-o", output).status == 0


def test_strict_passes_a_model_that_was_fused_already(cli, model):
    for _ in range(2):
        assert cli("rewrite", model, "-o", model, "--strict").status == 0
    assert plugin_nodes(model) == 2


def test_names_are_printed_as_text(cli, model):
    graph = demo_model()
    next(node for node in graph.graph.node if node.name == "softmax0").name = "[/b][red]:x:\x1b[2J"
    save_model(graph, model)
    outcome = cli("inspect", model)
    assert r"[/b][red]:x:\x1b[2J" in outcome.out
    assert "\x1b" not in outcome.out


@pytest.mark.parametrize(
    "command", ["rewrite", "inspect", "expand", "verify", "build", "run", "compare"]
)
def test_bad_models_give_one_line(cli, model, tmp_path, command):
    bad, output = tmp_path / "bad.onnx", tmp_path / "out"
    arguments = {"inspect": [], "verify": [model], "compare": [model]}.get(command, ["-o", output])
    assert_refused(cli(command, bad, *arguments), "does not exist")
    assert_refused(cli(command, tmp_path, *arguments), "not a plain file")
    for data, message in ((b"", "is empty"), (model.read_bytes()[:9999], "truncated")):
        bad.write_bytes(data)
        assert_refused(cli(command, bad, *arguments), message)
    assert not output.exists()


def test_wrong_npz(cli, model, tmp_path):
    feed = tmp_path / "in.npz"
    for command in (["run", model], ["verify", model, model]):
        feed.write_text("text")
        assert_refused(cli(*command, "--inputs", feed), "not an .npz file")
        np.savez(feed, input_ids=[[1]])
        assert_refused(cli(*command, "--inputs", feed), f"{feed}: the inputs lack 'attention_mask'")
        np.savez(feed, input_ids=[[10**6]], attention_mask=[[1]])
        assert_refused(cli(*command, "--inputs", feed), "cannot run these inputs")


def test_side_outputs_never_replace_the_model(cli, model):
    before = model.read_bytes()
    assert_refused(cli("inspect", model, "--report", model), "also an input")
    assert_refused(cli("run", model, "-o", model), "also an input")
    assert model.read_bytes() == before


def test_an_unforeseen_error_is_one_line_too(cli, model, monkeypatch):
    monkeypatch.setattr(protos, "sort_graph", lambda graph: 1 / 0)
    assert_refused(cli("inspect", model), "unexpected ZeroDivisionError")


def test_kernels(cli):
    listing = cli("kernels").out
    assert all(variant.name in listing for variant in support.variants())
    assert_refused(cli("kernels", "--head-size", 100, "--sm", 90), "100")
    assert_refused(cli("kernels", "--dtype", "fp7"), "use bf16")
    assert_refused(cli("kernels", "--dtype", "e2m1-cache", "--head-size", 80, "--sm", 90), "of 64")
    outcome = cli("kernels", "--queries", 4096, "--head-size", 128, "--causal", "--sm", 90)
    assert outcome.out.splitlines()[-1].removeprefix("Chosen: ") in listing.split()


def test_library_and_doctor(cli, tmp_path, monkeypatch):
    assert cli("library").out == f"{trt_fmha_plugin.library_path()}\n"
    outcome = cli("doctor")
    assert outcome.status == 0
    assert all(part in outcome.out for part in ("GPU", "Driver", "TensorRT", "Embedded kernels"))
    monkeypatch.setenv("TRT_FMHA_LIBRARY_DIR", str(tmp_path))
    assert_refused(cli("library"), "TRT_FMHA_LIBRARY_DIR")
    assert cli("doctor").status == 1


def test_demo(cli, tmp_path):
    outcome = cli("demo", "--keep", tmp_path / "new")
    assert outcome.status == 0
    assert all(text in outcome.out for text in ("2 of 2", "Back end: ", "matches the original"))
    assert plugin_nodes(tmp_path / "new" / "fused.onnx") == 2
    assert_refused(cli("demo", "--keep", tmp_path / "new"), "already holds")


def test_attention_and_bench_need_no_onnx_tooling():
    python(
        "import sys; from trt_fmha_plugin import attention, library_path, register, cli;"
        "assert not {'onnx', 'onnx_graphsurgeon', 'polygraphy', 'torch'} & set(sys.modules)"
    )


def test_rewrite_stays_callable_after_its_subpackage_is_imported():
    python(
        "import trt_fmha_plugin.transforms.expand as module, trt_fmha_plugin as package;"
        "from trt_fmha_plugin.cli.demo import demo_model;"
        "assert package.rewrite(demo_model()).blocks and package.expand is module.expand;"
        "assert all(callable(getattr(package, name)) for name in package.__all__)"
    )
