"""Whether this machine's driver and GPUs can run the embedded kernels."""

from __future__ import annotations

from dataclasses import dataclass

from trt_fmha_plugin.errors import FmhaError, UnavailableError
from trt_fmha_plugin.ops.operators import AttentionSpec
from trt_fmha_plugin.runtime import cuda, support

# The kernels are compiled by CUDA 13, which needs driver 580 or later.
_MIN_DRIVER_CUDA = 13000
NO_KERNEL_REMEDY = "SM 75 or later is needed; install again with TRT_FMHA_ARCHS unset"


@dataclass(frozen=True)
class Gpu:
    """A GPU's name, and its compute capability as one number."""

    name: str
    sm: int

    @classmethod
    def at(cls, index: int) -> Gpu:
        attribute, device = cuda.driver().CUdevice_attribute, cuda.call("cuDeviceGet", index)
        major, minor = (
            cuda.call("cuDeviceGetAttribute", part, device)
            for part in (
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        name = cuda.call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        return cls(name, 10 * major + minor)

    def families(self) -> list[str]:
        """The kernel families that can run an ordinary problem on it."""
        spec = AttentionSpec(num_heads=1, num_kv_heads=1, head_size=64, v_head_size=64, scale=1.0)
        shapes = dict.fromkeys(spec.inputs, (1, 128, 1, 64))
        try:
            plans = support.plans(spec, "float16", shapes, self.sm)
        except FmhaError:
            return []
        return sorted({plan.variant.family for plan in plans})


def speed_notes() -> tuple[str, ...]:
    """What to expect on those of this machine's GPUs whose tensor cores we use only in part."""
    count = cuda.call("cuDeviceGetCount") if cuda.gpu_available() else 0
    return tuple(
        f"on {card.name} (SM {card.sm}) the kernels use only mma.sync, so TensorRT's own attention "
        "may well be faster on long sequences: measure with 'trt-fmha compare'"
        for card in dict.fromkeys(map(Gpu.at, range(count)))
        if card.sm >= 100
    )


def require_driver() -> str:
    """The CUDA version that the driver supports, or UnavailableError if it is too old.

    Check this before calling TensorRT, whose bindings can crash when CUDA does not start.
    """
    version = int(cuda.call("cuDriverGetVersion"))
    text = f"{version // 1000}.{version % 1000 // 10}"
    if version < _MIN_DRIVER_CUDA:
        raise UnavailableError(
            f"the driver supports CUDA {text}, and 13.0 is needed: install driver 580 or later"
        )
    return text


def require_kernels() -> None:
    """Raises UnavailableError if the driver, or this thread's GPU, is too old for the kernels."""
    require_driver()
    cuda.ensure_context()
    gpu = Gpu.at(int(cuda.call("cuCtxGetDevice")))
    if all(variant.sm > gpu.sm for variant in support.variants()):
        raise UnavailableError(f"no kernel suits {gpu.name} (SM {gpu.sm}): {NO_KERNEL_REMEDY}")
