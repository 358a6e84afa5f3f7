"""One row of the variant table."""

from __future__ import annotations

from dataclasses import dataclass

# Machine code is not promised to pass between Tegra and other GPUs, so Jetson Orin has its own.
ORIN = 87

_CPP_TYPES = {
    "f32": "fmha::DType::kF32",
    "f16": "fmha::DType::kF16",
    "bf16": "fmha::DType::kBF16",
    "int8": "fmha::DType::kInt8",
    "e4m3": "fmha::DType::kE4M3",
    "e2m1": "fmha::DType::kE2M1",
}


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A kernel and the SMs to compile it for. The traits are those of kernels/common/tile.h."""

    family: str
    source: str  # below plugin_src/kernels; defines the kernel FMHA_NAME from the traits FMHA_TILE
    sms: tuple[int, ...]  # machine code; it also runs on later SMs of the same major version
    ptx_sms: tuple[int, ...] = ()  # PTX, which the driver compiles for any later SM
    dtype: str = "f32"
    kv_dtype: str = ""  # if it is not `dtype`
    head_size: int = 0
    v_head_size: int = 0
    rows: int = 0
    keys: int = 0
    warps: int = 0
    stages: int = 0
    scored: bool = False
    options: int = 0

    @property
    def machine_sms(self) -> tuple[int, ...]:
        """`sms`, and Orin wherever SM 80 is served."""
        return (*self.sms, ORIN) if 80 in self.sms else self.sms

    @property
    def name(self) -> str:
        """The kernel's symbol, which spells all of its traits."""
        if not self.head_size:
            return f"fmha_{self.family}"
        sizes = f"d{self.head_size}"
        if self.v_head_size != self.head_size:
            sizes += f"v{self.v_head_size}"
        types = "_".join(filter(None, (self.dtype, self.kv_dtype)))
        return (
            f"fmha_{self.family}_{types}_{sizes}_{self.rows}x{self.keys}"
            f"_w{self.warps}s{self.stages}"
            + (f"o{self.options}" if self.options else "")
            + ("_scored" if self.scored else "")
        )

    @property
    def tile(self) -> str:
        """The traits as a C++ expression."""
        numbers = (self.head_size, self.v_head_size, self.rows, self.keys, self.warps, self.stages)
        fields = [_CPP_TYPES[self.dtype], *map(str, numbers), str(self.scored).lower()]
        fields += [str(self.options), _CPP_TYPES[self.kv_dtype or self.dtype]]
        return f"fmha::Tile{{{', '.join(fields)}}}"
