// E4M3 and E2M1 to pairs of FP16, exactly but for a power of two. SM 80 and later.
#pragma once

#include <cstdint>

namespace fmha::ptx {

// What widenE4M3() and widenE2M1() give is the value over this.
constexpr float kE4M3Shortfall = __CUDA_ARCH__ >= 890 ? 1 : 256;
constexpr float kE2M1Shortfall = 16384;

// The bits of `set` where the mask has ones, and elsewhere those of `clear`.
template <uint32_t kMask>
__device__ __forceinline__ uint32_t selectBits(uint32_t set, uint32_t clear) {
  uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(bits) : "r"(set), "r"(clear), "n"(kMask));
  return bits;
}

// Four values to two pairs, in order.
__device__ __forceinline__ void widenE4M3(uint32_t four, uint32_t* pairs) {
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      " cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(four));
#else
  constexpr uint32_t kSigns = 0x80808080;
  const uint32_t isNan = (four & ~kSigns) + 0x01010101;  // becomes the exponent's top bit
  const uint32_t high = selectBits<kSigns>(four, selectBits<kSigns>(isNan, four) >> 1);
  const uint32_t low = four << 7 & kSigns;
  pairs[0] = __byte_perm(low, high, 0x5140);
  pairs[1] = __byte_perm(low, high, 0x7362);
#endif
}

// Eight values to four pairs: pair n has the values n and n + 4.
__device__ __forceinline__ void widenE2M1(uint32_t eight, uint32_t* pairs) {
  constexpr uint32_t kSigns = 0x80808080, kUsed = 0x8e008e00;
  const uint32_t even = selectBits<kSigns>(eight << 4, eight << 1);
  const uint32_t odd = selectBits<kSigns>(eight, eight >> 3);
  pairs[0] = even << 8 & kUsed;
  pairs[1] = odd << 8 & kUsed;
  pairs[2] = even & kUsed;
  pairs[3] = odd & kUsed;
}

// These two are of pairs of FP16 values.
__device__ __forceinline__ uint32_t addHalves(uint32_t a, uint32_t b) {
  uint32_t sum;
  asm("add.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
  return sum;
}

__device__ __forceinline__ uint32_t multiplyHalves(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

}  // namespace fmha::ptx
