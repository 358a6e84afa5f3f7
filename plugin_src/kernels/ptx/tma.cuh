// The tensor memory accelerator.
#pragma once

#include <cstdint>

namespace fmha::ptx {

__device__ __forceinline__ void prefetchTensorMap(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Copies one box to shared memory, with zeros for what lies outside the tensor, and counts its
// bytes on the barrier.
__device__ __forceinline__ void loadBox(uint32_t destination, const void* map, uint32_t barrier,
                                        int c0, int c1, int c2, int c3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(destination),
      "l"(map), "r"(barrier), "r"(c0), "r"(c1), "r"(c2), "r"(c3)
      : "memory");
}

// Not TMA but cp.async: reads the first `bytes` of a 16-byte chunk, and writes zeros for the rest.
__device__ __forceinline__ void copyPrefix(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

}  // namespace fmha::ptx
