// cp.async: copies from global to shared memory that pass through no register. SM 80 and later.
#pragma once

#include <cstdint>

namespace fmha::ptx {

// Copies 16 bytes. If `present` is false, writes zeros and reads nothing.
__device__ __forceinline__ void copyAsync(uint32_t to, const void* from, bool present) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
      " cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(to),
      "l"(from), "r"(static_cast<uint32_t>(present))
      : "memory");
}

// The same for data that is read once: it is the first to leave the L2 cache.
__device__ __forceinline__ void copyAsyncOnce(uint32_t to, const void* from, bool present) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
      " cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, absent, %3; }" ::"r"(to),
      "l"(from), "r"(static_cast<uint32_t>(present)), "l"(policy)
      : "memory");
}

// As copyAsync(), for 4 or 8 bytes.
template <int kBytes>
__device__ __forceinline__ void copyWords(uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
               "r"(present ? kBytes : 0)
               : "memory");
}

// Keeps the barrier's phase from ending before this thread's copies so far have. It is no arrival.
__device__ __forceinline__ void holdForCopies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Closes the group of this thread's copies since the last one. A group may be empty.
__device__ __forceinline__ void commitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the latest kPending.
template <int kPending>
__device__ __forceinline__ void waitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void prefetchToL1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace fmha::ptx
