"""The C++ dispatcher, compiled so that the constants of dispatch/fitted.h can change."""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

from scripts import operator_header
from trt_fmha_plugin.errors import InputError
from trt_fmha_plugin.ops.operators import AttentionSpec
from trt_fmha_plugin.runtime import _abi, support

from .shapes import Node
from .timings import SM, Candidate

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "plugin_src"
FITTED = SOURCES / "dispatch/fitted.h"
_DEFINITION = re.compile(r"^namespace fmha(?:::(\w+))? |^constexpr double (\w+) = ([^;]+);", re.M)
_NEEDS_DRIVER = re.compile(r'#include "dispatch/(driver|factory|launch|runner|gemm_runner)\.h"')


def read_constants(header: str) -> dict[str, float]:
    """Those of a fitted.h, by names such as "gen::kLaunchClocks"."""
    return {name: float(match[3]) for name, match in _definitions(header).items()}


def with_constants(header: str, values: Mapping[str, float]) -> str:
    """The text of a fitted.h with these values."""
    for name, match in reversed(_definitions(header).items()):
        if name in values:
            header = f"{header[: match.start(3)]}{values[name]:.9g}{header[match.end(3) :]}"
    return header


def _definitions(header: str) -> dict[str, re.Match[str]]:
    found, prefix = {}, ""
    for match in _DEFINITION.finditer(header):
        if match[2]:
            found[prefix + match[2]] = match
        else:
            prefix = f"{match[1]}::" if match[1] else ""
    return found


@dataclass(frozen=True)
class Problem:
    """A node that the model knows."""

    index: int
    candidates: list[Candidate]


class Model:
    """Has the kernels of the built library, and the estimates of the checkout's sources."""

    def __init__(self, folder: Path = ROOT / "build/cost_model", optimise: bool = True) -> None:
        header = FITTED.read_text(encoding="utf-8")
        self.checked_in = read_constants(header)
        self._library = ctypes.CDLL(str(_compile(header, folder, "-O1" if optimise else "-O0")))
        table = ctypes.POINTER(ctypes.c_double) * len(self.checked_in)
        places = table.in_dll(self._library, "modelConstants")
        self._places = dict(zip(self.checked_in, places, strict=True))
        self.set(self.checked_in)

    def set(self, constants: Mapping[str, float]) -> None:
        """Changes these constants."""
        for name, value in constants.items():
            self._places[name][0] = value

    def add(self, node: Node) -> Problem:
        """Lists every kernel that runs the node, with every split that the dispatcher compares."""
        types = None
        if isinstance(node.spec, AttentionSpec):
            types = (ctypes.c_int32 * 4)(*map(_abi.data_type, node.types))
        fields, answer = _abi.to_fields(node.spec.to_attributes()), ctypes.c_char_p()
        dims = _abi.dims_array(list(node.shapes.values()))
        refused = self._library.modelAdd(
            ctypes.byref(answer), ctypes.byref(fields), types, dims, SM
        )
        text = _abi.to_text(answer.value or b"")
        if refused:
            raise InputError(text)
        index, rows = json.loads(text)
        plans = [
            support.Plan(**row | {"variant": support.Variant(**row["variant"])}) for row in rows
        ]
        return Problem(index, [Candidate.of(plan) for plan in plans])

    def estimates(self, problem: Problem) -> npt.NDArray[np.float64]:
        """In microseconds, for each candidate."""
        times = np.empty(len(problem.candidates))
        self._library.modelEstimate(problem.index, SM, ctypes.c_void_p(times.ctypes.data))
        return times


def _compile(header: str, folder: Path, level: str) -> Path:
    """As one unit, unless the folder has the result already. The linker drops all that launches."""
    sources = [
        path.relative_to(SOURCES)
        for path in sorted([*SOURCES.glob("dispatch/*.cpp"), *SOURCES.glob("tensorrt/*.cpp")])
        if not _NEEDS_DRIVER.search(path.read_text(encoding="utf-8"))
        and path.stem not in ("companion", "entry", "plugin")
    ]
    addresses = ", ".join(f"&fmha::{name}" for name in read_constants(header))
    unit = "".join(f'#include "{path}"\n' for path in [*sources, "model.cpp"])
    unit += f'extern "C" {{ double* modelConstants[] = {{{addresses}}}; }}\n{_variant_table()}'
    digest = hashlib.sha256((level + unit + operator_header.header()).encode())
    for path in sorted([*SOURCES.rglob("*.cpp"), *SOURCES.rglob("*.h")]):
        digest.update(b"" if path == FITTED else path.read_bytes())
    digest.update(Path(__file__).with_suffix(".cpp").read_bytes())
    library = folder / f"{digest.hexdigest()[:16]}.so"
    if library.exists():
        return library
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        (scratch / "dispatch").mkdir()
        variables = header.replace("constexpr double", "inline double")
        (scratch / "dispatch/fitted.h").write_text(variables, encoding="utf-8")
        operator_header.write(scratch / "operator_tables.h")
        (scratch / "exports").write_text("{ global: model*; local: *; };", encoding="utf-8")
        command = [os.environ.get("CXX", "c++"), "-std=c++17", level, "-shared", "-fPIC"]
        command += [f"-I{path}" for path in (scratch, SOURCES, Path(__file__).parent)]
        command += ["-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections,--no-undefined"]
        command += [f"-Wl,--version-script={scratch}/exports", "-o", f"{scratch}/output"]
        subprocess.run(
            [*command, "-xc++", "-", "-ldl", "-pthread"], input=unit.encode(), check=True
        )
        (scratch / "output").replace(library)
    return library


def _variant_table() -> str:
    """C++ that defines fmha::variants() without images."""
    types = {
        "float16": "kF16",
        "bfloat16": "kBF16",
        "int8": "kInt8",
        "float8_e4m3fn": "kE4M3",
        "float4_e2m1fn": "kE2M1",
    }
    rows = "".join(
        f'{{"{v.name}", Family::k{v.family.title()}, {v.sm}, false, {{DType::{types[v.dtype]}, '
        f"{v.head_size}, {v.v_head_size}, {v.rows}, {v.keys}, {v.warps}, {v.stages}, "
        f"{v.scored:d}, {v.options}, DType::{types[v.kv_dtype]}}}, {v.registers}, nullptr}},\n"
        for v in timed_variants()
    )
    rows += f'{{"fmha_widen", Family::kWiden, {SM}, false, {{}}, 0, nullptr}}'
    return (
        "const std::vector<fmha::Variant>& fmha::variants() {\n"
        f"static const std::vector<Variant> all{{{rows}}};\nreturn all;\n}}\n"
    )


def timed_variants() -> list[support.Variant]:
    """The built library's kernels that have a cost model, for the SM of the constants."""
    families = ("bert", "gen", "decode", "gemm")
    return [v for v in support.variants() if v.sm == SM and not v.ptx and v.family in families]
