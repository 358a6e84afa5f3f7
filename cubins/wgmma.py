"""Writes the wgmma wrappers. Inline PTX must spell every register, so each width needs its own."""

from __future__ import annotations

# The depth and the types, as the instruction spells them.
_TYPES = {
    "kF16": "k16.f32.f16.f16",
    "kBF16": "k16.f32.bf16.bf16",
    "kE4M3": "k32.f32.e4m3.e4m3",
    "kInt8": "k32.s32.s8.s8",
}
# Whether A is in registers, and the flags that say which operands are transposed.
_FORMS = {
    "wgmmaShared": (False, "0, 0"),
    "wgmmaUnsigned": (False, "0, 0"),
    "wgmmaRegisters": (True, "1"),
    "wgmmaSharedByValues": (False, "0, 1"),
    "wgmmaRegistersByKeys": (True, "0"),
}


def _exists(name: str, dtype: str, width: int) -> bool:
    """8-bit operands cannot be transposed, and INT8 has fewer widths."""
    if width % 16 if dtype == "kInt8" else name == "wgmmaUnsigned":
        return False
    return _TYPES[dtype].startswith("k16") or "1" not in _FORMS[name][1]


def _wrapper(name: str, dtype: str, width: int) -> str:
    a_in_registers, transposes = _FORMS[name]
    count = width // 2
    output = '"+r"(reinterpret_cast<int32_t&>(d[{}]))' if dtype == "kInt8" else '"+f"(d[{}])'
    outputs = ", ".join(output.format(i) for i in range(count))
    accumulators = ", ".join(f"%{i}" for i in range(count))
    b, accumulate, a = (f"%{count + i}" for i in range(3))
    if a_in_registers:
        a_type = "const uint32_t*"
        a = "{" + ", ".join(f"%{count + 2 + i}" for i in range(4)) + "}"
        a_inputs = ", ".join(f'"r"(a[{i}])' for i in range(4))
    else:
        a_type, a_inputs = "uint64_t", '"l"(a)'
    types = _TYPES[dtype].replace("s8", "u8") if name == "wgmmaUnsigned" else _TYPES[dtype]
    flags = {"kInt8": "", "kE4M3": ", 1, 1"}.get(dtype, f", 1, 1, {transposes}")
    return f"""
template <>
__device__ __forceinline__ void {name}<DType::{dtype}, {count}>(
    float (&d)[{count}], {a_type} a, uint64_t b, bool accumulate) {{
  asm volatile(
      "{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0; "
      "wgmma.mma_async.sync.aligned.m64n{width}{types} "
      "{{{accumulators}}}, {a}, {b}, p{flags}; }}"
      : {outputs}
      : "l"(b), "r"(int{{accumulate}}), {a_inputs});
}}
"""


def header(source: str) -> str:
    """The specialisations that kernels/ptx/wgmma.cuh declares and `source` calls."""
    return "".join(
        _wrapper(name, dtype, width)
        for dtype in _TYPES
        for width in range(8, 257, 8)
        for name in _FORMS
        if f"ptx::{name}<" in source and _exists(name, dtype, width)
    )
