// Conversions to and from E4M3 (FP8) and E2M1 (FP4), on every SM. They round to nearest even and
// saturate. The first value comes first in memory, which for E2M1 is the low half of a byte.
#pragma once

#include "kernels/ptx/magnitude.cuh"
#include "kernels/ptx/math.cuh"

namespace fmha::ptx {

constexpr float kLargestE4M3 = 448;
constexpr float kLargestE2M1 = 6;

// The code of a magnitude that the format can hold. Scaled so that the format's subnormals are
// FP32's, it only has to lose its low bits; adding a large power of two rounds them away first.
template <int kMantissaBits, int kBias>
__device__ __forceinline__ uint32_t codeOf(float magnitude) {
  constexpr uint32_t kDropped = 23 - kMantissaBits;
  const uint32_t exponent = max(__float_as_uint(magnitude) >> 23, uint32_t{128 - kBias});
  const float large = __uint_as_float((exponent + kDropped) << 23);
  const float rounded = __fsub_rn(__fadd_rn(magnitude, large), large);
  return __float_as_uint(rounded * __uint_as_float(kBias << 23)) >> kDropped;
}

// Two values, in the low 16 bits.
__device__ __forceinline__ uint32_t packE4M3(float first, float second) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
#else
  const auto byte = [](float x) {
    const uint32_t sign = __float_as_uint(x) >> 24 & 0x80;
    return isnan(x) ? 0x7f : codeOf<3, 7>(fminf(fabsf(x), kLargestE4M3)) | sign;
  };
  return byte(first) | byte(second) << 8;
#endif
}

__device__ __forceinline__ uint32_t packE4M3(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 890
  uint32_t four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
#else
  return packE4M3(a, b) | packE4M3(c, d) << 16;
#endif
}

// The value in the low byte.
__device__ __forceinline__ float unpackE4M3(uint32_t byte) {
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(byte)));
  return unpack<DType::kF16>(halves, 0);
#else
  if ((byte & 0x7f) == 0x7f) return __uint_as_float(0x7fffffff);
  return __uint_as_float((byte & 0x80) << 24 | (byte & 0x7f) << 20) * 0x1p120f;
#endif
}

// Two values, in the low byte.
__device__ __forceinline__ uint32_t packE2M1(float first, float second) {
  const auto nibble = [](float x) {
    return codeOf<1, 1>(fminf(fabsf(x), kLargestE2M1)) | (__float_as_uint(x) >> 28 & 8);
  };
  return nibble(first) | nibble(second) << 4;
}

// The scale of a block of values of E2M1.
struct Fp4Scale {
  uint32_t code;  // E4M3
  float value;

  // `largest` is the largest of their magnitudes.
  static __device__ __forceinline__ Fp4Scale of(float largest) {
    const uint32_t code = packE4M3(largest * (1 / kLargestE2M1), 0);
    return {code, unpackE4M3(code)};
  }

  // For packE2M1(). A quotient that is exact, as every tie is, comes out so.
  __device__ __forceinline__ float divide(float x) const {
    const float inverse = value > 0 ? reciprocal(value) : 0;
    const float guess = x * inverse;
    return fabsf(guess) > 2 * kLargestE2M1 ? guess : quotient(x, value, inverse);
  }
};

}  // namespace fmha::ptx
