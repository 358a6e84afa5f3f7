// Global memory that other blocks write, or that passes through once. SM 80 and later.
#pragma once

#include <cstdint>

namespace fmha::ptx {

// With `last`, the data is the first to leave the L2 cache.
template <bool kLast>
__device__ __forceinline__ uint4 loadStreaming(const void* address) {
  uint64_t policy;
  if constexpr (kLast) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address), "l"(policy));
  return v;
}

// Adds one, and returns the count before. It orders the accesses on both sides.
__device__ __forceinline__ uint32_t countUp(uint32_t* counter) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(before)
               : "l"(counter)
               : "memory");
  return before;
}

__device__ __forceinline__ void awaitCount(const uint32_t* counter, uint32_t least) {
  for (uint32_t count, tries = 0;; ++tries) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    if (count >= least) return;
#ifdef FMHA_DEBUG
    if (tries > 2000000) __trap();
#endif
    __nanosleep(100);
  }
}

}  // namespace fmha::ptx
