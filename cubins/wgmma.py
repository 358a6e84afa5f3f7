"""Writes the wgmma wrappers. Inline PTX must spell every register, so each width needs its own."""

from __future__ import annotations

_TYPES = {"kF16": "f16", "kBF16": "bf16"}
# Whether A is in registers, and the flags that say which operands are transposed.
_FORMS = {
    "wgmmaShared": (False, "0, 0"),
    "wgmmaRegisters": (True, "1"),
    "wgmmaSharedByValues": (False, "0, 1"),
    "wgmmaRegistersByKeys": (True, "0"),
}


def _wrapper(name: str, dtype: str, width: int) -> str:
    a_in_registers, transposes = _FORMS[name]
    count = width // 2
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    accumulators = ", ".join(f"%{i}" for i in range(count))
    b, accumulate, a = (f"%{count + i}" for i in range(3))
    if a_in_registers:
        a_type = "const uint32_t*"
        a = "{" + ", ".join(f"%{count + 2 + i}" for i in range(4)) + "}"
        a_inputs = ", ".join(f'"r"(a[{i}])' for i in range(4))
    else:
        a_type, a_inputs = "uint64_t", '"l"(a)'
    ptx_type = _TYPES[dtype]
    return f"""
template <>
__device__ __forceinline__ void {name}<DType::{dtype}, {count}>(
    float (&d)[{count}], {a_type} a, uint64_t b, bool accumulate) {{
  asm volatile(
      "{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0; "
      "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{ptx_type}.{ptx_type} "
      "{{{accumulators}}}, {a}, {b}, p, 1, 1, {transposes}; }}"
      : {outputs}
      : "l"(b), "r"(int{{accumulate}}), {a_inputs});
}}
"""


def _int8_wrapper(width: int) -> str:
    count = width // 2
    outputs = ", ".join(f'"+r"(reinterpret_cast<int32_t&>(d[{i}]))' for i in range(count))
    accumulators = ", ".join(f"%{i}" for i in range(count))
    a, b, accumulate = (f"%{count + i}" for i in range(3))
    return f"""
template <>
__device__ __forceinline__ void wgmmaShared<DType::kInt8, {count}>(
    float (&d)[{count}], uint64_t a, uint64_t b, bool accumulate) {{
  asm volatile(
      "{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0; "
      "wgmma.mma_async.sync.aligned.m64n{width}k32.s32.s8.s8 {{{accumulators}}}, {a}, {b}, p; }}"
      : {outputs}
      : "l"(a), "l"(b), "r"(int{{accumulate}}));
}}
"""


def header(source: str) -> str:
    """The specialisations that kernels/ptx/wgmma.cuh declares and `source` calls."""
    return "".join(_int8_wrapper(width) for width in range(64, 257, 16)) + "".join(
        _wrapper(name, dtype, width)
        for dtype in _TYPES
        for width in range(16, 257, 8)
        for name in _FORMS
        if f"ptx::{name}<" in source
    )
