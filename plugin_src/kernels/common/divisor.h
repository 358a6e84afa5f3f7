#pragma once

#include <cstdint>

namespace fmha {

// Divides numbers below 2^31 by a positive one that the host knows, with a multiply and a shift.
struct Divisor {
  int32_t value = 1;
  uint32_t multiplier = 1u << 31;
  uint32_t shift = 0;

  static Divisor of(int32_t value) {
    uint32_t shift = 0;
    while ((uint64_t{1} << shift) < static_cast<uint64_t>(value)) ++shift;
    const uint64_t power = uint64_t{1} << (31 + shift);
    return {value, static_cast<uint32_t>((power + value - 1) / value), shift};
  }

#ifdef __CUDACC__
  __device__ __forceinline__ int divide(int number) const {
    return __umulhi(static_cast<uint32_t>(number) << 1, multiplier) >> shift;
  }
#endif
};

}  // namespace fmha
