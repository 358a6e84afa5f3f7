// Maxima of magnitudes that keep a NaN. Those of pairs need SM 86.
#pragma once

#include "kernels/ptx/dtype.h"

namespace fmha::ptx {

// The larger magnitude. NaN if either is, so that it reaches the scale and the result.
__device__ __forceinline__ float largerMagnitude(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(fabsf(a)), "f"(fabsf(b)));
  return result;
#else
  return __uint_as_float(max(__float_as_uint(fabsf(a)), __float_as_uint(fabsf(b))));
#endif
}

// The same for each half of two pairs of 16-bit values, but with any sign.
template <DType kType>
__device__ __forceinline__ uint32_t largerOfPairs(uint32_t a, uint32_t b) {
  uint32_t result;
  if constexpr (kType == DType::kBF16) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

}  // namespace fmha::ptx
