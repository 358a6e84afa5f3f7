"""ONNX's own cases for its Attention operator, as one node and spelt out by its function body."""

import importlib

import numpy as np
from onnx.backend.test.case import node as node_cases

from trt_fmha_plugin import rewrite

from .checks import plugin_nodes, run, unrounded

# In onnx 1.24. The unfused ones make the scores an output, or have a head size of 1.
CASES, UNFUSED = 186, 38
TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def cases():
    """Importing a module of cases lists them; collect_testcases would import every operator's."""
    importlib.import_module(f"{node_cases.__name__}.attention")
    return [case for case in node_cases._NodeTestCases if case.name.startswith("test_attention")]


def test_no_case_is_wrong_and_most_fuse():
    fused, unfused = 0, {}
    for case in cases():
        report, graph = rewrite(case.model), case.model.graph
        if not plugin_nodes(report.model):
            unfused[case.name] = [block.reason for block in report.blocks]
            assert report.model == case.model
            continue
        fused += 1
        for inputs, outputs in case.data_sets:
            feed = {value.name: x for value, x in zip(graph.input, inputs, strict=True)}
            is_wide = inputs[0].dtype == np.float32
            actual = run(unrounded(report.model) if is_wide else report.model, feed)
            for value, expected in zip(graph.output, outputs, strict=True):
                np.testing.assert_allclose(
                    actual[value.name].astype(np.float32),
                    expected.astype(np.float32),
                    atol=TOLERANCES[expected.dtype.name],
                    err_msg=case.name,
                )
    assert "internal error" not in str(unfused)
    assert fused >= max(min(fused + len(unfused), CASES) - UNFUSED, 1), unfused
