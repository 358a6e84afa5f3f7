"""Whether this machine's driver and GPUs can run the embedded kernels."""

from __future__ import annotations

import importlib.metadata
from dataclasses import dataclass

from trt_fmha_plugin.errors import FmhaError, UnavailableError
from trt_fmha_plugin.ops.operators import AttentionSpec
from trt_fmha_plugin.runtime import cuda, support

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
        return sorted({image.family for image in self._images()})

    def held_back(self) -> dict[str, str]:
        """Those of them that this driver cannot load, each with the driver that it needs."""
        version = _driver_cuda()
        return {
            each.family: each.least_driver for each in self._images() if each.least_cuda > version
        }

    def _images(self) -> list[support.Variant]:
        spec = AttentionSpec(num_heads=1, num_kv_heads=1, head_size=64, v_head_size=64, scale=1.0)
        shapes = dict.fromkeys(spec.inputs, (1, 128, 1, 64))
        try:
            return [plan.variant for plan in support.plans(spec, "float16", shapes, self.sm)]
        except FmhaError:
            return []


def _driver_cuda() -> int:
    return int(cuda.call("cuDriverGetVersion"))


def _release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def least_driver() -> tuple[int, str]:
    """The oldest driver that loads any of the kernels: its CUDA version, and its name."""
    needs = ((variant.least_cuda, variant.least_driver) for variant in support.variants())
    return min(needs, default=(0, "today's driver"))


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
    version, (least, name) = _driver_cuda(), least_driver()
    if version < least:
        rebuild = ", or install this package again with TRT_FMHA_CUDA=12"
        raise UnavailableError(
            f"the driver supports CUDA {_release(version)}, but the kernels need {name} or later: "
            f"install that{rebuild if version // 1000 == 12 < least // 1000 else ''}"
        )
    return _release(version)


def require_driver_for_tensorrt() -> None:
    """Raises UnavailableError if pip's TensorRT is for CUDA 13 and the driver is older."""
    if not cuda.gpu_available() or (version := _driver_cuda()) >= 13000:
        return
    if any(importlib.metadata.distributions(name="tensorrt-cu13-libs")):
        raise UnavailableError(
            f"the driver supports CUDA {_release(version)}, but TensorRT is for CUDA 13: "
            "uninstall tensorrt and the tensorrt-cu13 packages, and run 'pip install tensorrt-cu12'"
        )


def require_kernels() -> None:
    """Raises UnavailableError if the driver, or this thread's GPU, is too old for the kernels."""
    release = require_driver()
    cuda.ensure_context()
    gpu = Gpu.at(int(cuda.call("cuCtxGetDevice")))
    if all(variant.sm > gpu.sm for variant in support.variants()):
        raise UnavailableError(f"no kernel suits {gpu.name} (SM {gpu.sm}): {NO_KERNEL_REMEDY}")
    if (needs := gpu.held_back()) and sorted(needs) == gpu.families():
        raise UnavailableError(
            f"the driver supports CUDA {release}, but the kernels for {gpu.name} (SM {gpu.sm}) "
            f"need {max(needs.values())} or later: install that"
        )
