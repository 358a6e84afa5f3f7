"""Writes the wgmma wrappers. Inline PTX must spell every register, so each width needs its own."""

from __future__ import annotations

_TYPES = {"kF16": "f16", "kBF16": "bf16"}


def _wrapper(dtype: str, width: int, a_in_registers: bool) -> str:
    count = width // 2
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    accumulators = ", ".join(f"%{i}" for i in range(count))
    b, accumulate, a = (f"%{count + i}" for i in range(3))
    if a_in_registers:
        name, a_type = "wgmmaRegisters", "const uint32_t*"
        a = "{" + ", ".join(f"%{count + 2 + i}" for i in range(4)) + "}"
        a_inputs = ", ".join(f'"r"(a[{i}])' for i in range(4))
        transposes = "1"
    else:
        name, a_type, a_inputs, transposes = "wgmmaShared", "uint64_t", '"l"(a)', "0, 0"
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


def header() -> str:
    """The specialisations that kernels/ptx/wgmma.cuh declares and includes."""
    return "".join(_int8_wrapper(width) for width in range(64, 257, 16)) + "".join(
        _wrapper(dtype, width, a_in_registers)
        for dtype in _TYPES
        for width in range(16, 257, 8)
        for a_in_registers in (False, True)
    )
