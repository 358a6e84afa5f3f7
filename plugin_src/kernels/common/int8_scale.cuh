// The arithmetic of block scales on the fly. SM 86 and later.
#pragma once

#include "kernels/ptx/math.cuh"

namespace fmha {

constexpr float kLargestInt8 = 127;

// The larger magnitude. NaN if either is, so that it reaches the scale and the result.
__device__ __forceinline__ float larger(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(fabsf(a)), "f"(fabsf(b)));
  return result;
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

struct Scale {
  float value, inverse;

  // The one that takes `magnitude` to `range`.
  static __device__ __forceinline__ Scale of(float magnitude, float range) {
    const float value = magnitude / range;
    return {value, value >= 0x1p-126f ? 1 / value : 0};
  }

  // x / value. The correction makes it the rounded quotient, which decides ties.
  __device__ __forceinline__ float divide(float x) const {
    const float guess = x * inverse;
    return fmaf(fmaf(guess, value, -x), -inverse, guess);
  }

  // `valueAt(0)` to `valueAt(3)` as INT8.
  template <typename ValueAt>
  __device__ __forceinline__ uint32_t fourBytes(ValueAt valueAt) const {
    const auto byte = [&](int j) {
      return __float_as_uint(__fadd_rn(divide(valueAt(j)), ptx::kRounder));
    };
    return __byte_perm(__byte_perm(byte(0), byte(1), 0x40), __byte_perm(byte(2), byte(3), 0x40),
                       0x5410);
  }
};

}  // namespace fmha
