"""ONNX's own test cases for each operator of the torch back end."""

import importlib
import pkgutil
import re
import warnings

import numpy as np
import onnx
import onnx.backend.test.case.node as onnx_cases
import pytest

torch = pytest.importorskip("torch")

from trt_fmha_plugin import UnavailableError  # noqa: E402
from trt_fmha_plugin.runtime.torch_backend.model import TorchModel  # noqa: E402
from trt_fmha_plugin.runtime.torch_backend.operators import OPERATORS  # noqa: E402

OLD_ONNX = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)
# ONNX defines these through other operators.
FUNCTIONS = ("Attention", "Elu", "GroupNormalization", "HardSigmoid", "HardSwish", "LeakyRelu")
FUNCTIONS += ("Mish", "PRelu", "RMSNormalization", "Swish")
NAMES = sorted(filter(onnx.defs.has, {*OPERATORS, *FUNCTIONS, "If", "Loop"}))


def cases_of(name):
    """Only this operator's module is imported, as making all cases takes minutes."""
    modules = {
        module.name.replace("_", "").replace("rangeop", "range"): module.name
        for module in pkgutil.iter_modules(onnx_cases.__path__)
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module(f"{onnx_cases.__name__}.{modules[name.lower()]}")
    return [
        case
        for case in onnx_cases._NodeTestCases
        if [node.op_type for node in case.model.graph.node] == [name]
        and "_expanded" not in case.name
        # Its definition rounds every step to FP16, and the expected result does not.
        and not (name == "Attention" and "fp16" in case.name)
        # Before ONNX 1.24 these took the output's length for a fraction, unlike ONNX Runtime.
        and not (OLD_ONNX and re.match("test_resize_downsample_scales_.*_align_corners", case.name))
    ]


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value)


def check_cases(name, device):
    """Every case is right or refused, and some are right."""
    right, wrong = 0, []
    for case in cases_of(name):
        try:
            model = TorchModel(case.model, device=device)
            for inputs, outputs in case.data_sets:
                names = (value.name for value in case.model.graph.input)
                results = model.load(dict(zip(names, map(as_array, inputs), strict=True))).run()
                for found, wanted in zip(results.values(), map(as_array, outputs), strict=True):
                    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
                    # As in ONNX's own runner, BF16 may be off by two steps.
                    rtol = 2**-6 if wanted.dtype.name == "bfloat16" else case.rtol
                    np.testing.assert_allclose(
                        found.astype(float), wanted.astype(float), rtol, case.atol
                    )
            right += 1
        except UnavailableError:
            continue
        except Exception as error:
            wrong.append(
                f"{case.name}: {type(error).__name__} {' '.join(str(error).split())[:250]}"
            )
    assert not wrong, "\n".join(wrong)
    assert right


@pytest.mark.parametrize("name", NAMES)
def test_onnx_cases(name):
    check_cases(name, "cpu")
