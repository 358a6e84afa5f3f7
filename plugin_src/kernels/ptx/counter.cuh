// Counters in global memory, through which blocks hand over what they wrote.
#pragma once

#include <cstdint>

namespace fmha::ptx {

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
