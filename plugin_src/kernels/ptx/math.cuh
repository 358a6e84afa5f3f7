// Scalar arithmetic and conversions.
#pragma once

#include "kernels/ptx/dtype.h"

namespace fmha::ptx {

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kLog2e = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// 1.5 x 2^23. Adding an integer of up to 2^22 to its bits adds that to its value, and the reverse.
// This replaces conversions, which run at an eighth of the rate.
constexpr float kRounder = 12582912.f;

__device__ __forceinline__ float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// exp2() flushes subnormal results to zero, and this does not.
__device__ __forceinline__ float exp2Subnormal(float x) {
  const float root = exp2(x / 2);
  return root * root;
}

__device__ __forceinline__ float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// x / divisor, from the divisor's inverse. The correction rounds it properly, which decides ties.
__device__ __forceinline__ float quotient(float x, float divisor, float inverse) {
  const float guess = x * inverse;
  return fmaf(fmaf(guess, divisor, -x), -inverse, guess);
}

// tanh.approx promises 11 bits only, and a soft cap multiplies its error by the cap.
__device__ __forceinline__ float tanh(float x) {
  const float square = x * x;
  const float series = fmaf(x * square, fmaf(square, 2.f / 15, -1.f / 3), x);
  const float ratio = fmaf(-2.f, reciprocal(exp2(x * (2 * kLog2e)) + 1), 1.f);
  return fabsf(x) < 0.125f ? series : ratio;
}

// Rounds two values to a 16-bit type; `low` comes first in memory.
template <DType kType>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kType == DType::kBF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
#endif
  }
  return pair;
}

// Four values times `factor`, rounded and saturated; the first comes first in memory.
__device__ __forceinline__ uint32_t packInt8(const float (&values)[4], float factor) {
  const auto lowByte = [&](int i) {
    const float fraction = __saturatef(fmaf(values[i], factor * (1.f / 255), 128.f / 255));
    return __float_as_uint(fmaf(fraction, 255.f, kRounder - 128));
  };
  return __byte_perm(__byte_perm(lowByte(0), lowByte(1), 0x40),
                     __byte_perm(lowByte(2), lowByte(3), 0x40), 0x5410);
}

// Of two pairs of FP16 values.
__device__ __forceinline__ uint32_t subtractHalves(uint32_t a, uint32_t b) {
  uint32_t difference;
  asm("sub.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  return difference;
}

// Widens one of a pair of 16-bit values.
template <DType kType>
__device__ __forceinline__ float unpack(uint32_t pair, int index) {
  if constexpr (kType == DType::kBF16) {
    return __uint_as_float(index == 0 ? pair << 16 : pair & 0xffff0000u);
  } else {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(pair >> 16 * index)));
    return value;
  }
}

}  // namespace fmha::ptx
