// Hopper's synchronisation: mbarriers by shared address, named barriers, and register handover.
#pragma once

#include <cstdint>

namespace fmha::ptx {

__device__ __forceinline__ void initBarrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes this thread's writes to shared memory visible to TMA and wgmma.
__device__ __forceinline__ void fenceAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// A branch on the lane instead would make ptxas treat the loop around it as divergent.
__device__ __forceinline__ void arriveIf(bool condition, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
          barrier),
      "r"(int{condition})
      : "memory");
}

__device__ __forceinline__ void arriveExpecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Whether wait() would pass at once.
__device__ __forceinline__ bool isComplete(uint32_t barrier, uint32_t parity) {
  uint32_t complete;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
      " selp.u32 %0, 1, 0, p; }"
      : "=r"(complete)
      : "r"(barrier), "r"(parity)
      : "memory");
  return complete != 0;
}

// Waits until the phase of this parity is complete. On a new barrier, parity 1 passes at once.
__device__ __forceinline__ void wait(uint32_t barrier, uint32_t parity) {
#ifdef FMHA_DEBUG
  asm volatile(
      "{ .reg .pred p; .reg .u64 start, now;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;\n"
      "mov.u64 start, %%globaltimer;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;\n"
      "mov.u64 now, %%globaltimer; sub.u64 now, now, start; setp.lt.u64 p, now, 2000000000;\n"
      "@p bra retry; trap;\n"
      "done: }" ::"r"(barrier),
      "r"(parity)
      : "memory");
#else
  asm volatile(
      "{ .reg .pred p;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra retry; }" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
#endif
}

template <int kThreads>
__device__ __forceinline__ void syncNamed(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kThreads>
__device__ __forceinline__ void arriveNamed(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kRegisters>
__device__ __forceinline__ void growRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void shrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Read anew at each call, so that what is derived from it holds no register across a loop.
__device__ __forceinline__ int laneNow() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < 32);
  return lane;
}

// True in one lane of a converged warp.
__device__ __forceinline__ bool electOne() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// Tells the compiler that a value is the same in every lane.
template <typename Value>
__device__ __forceinline__ Value uniform(Value value) {
  return __shfl_sync(~0u, value, 0);
}

}  // namespace fmha::ptx
