// The arithmetic of block scales on the fly.
#pragma once

#include "kernels/ptx/magnitude.cuh"
#include "kernels/ptx/math.cuh"

namespace fmha {

constexpr float kLargestInt8 = 127;

struct Scale {
  float value, inverse;

  // The one that takes `magnitude` to `range`.
  static __device__ __forceinline__ Scale of(float magnitude, float range) {
    const float value = magnitude / range;
    return {value, value >= 0x1p-126f ? 1 / value : 0};
  }

  __device__ __forceinline__ float divide(float x) const {
    return ptx::quotient(x, value, inverse);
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
