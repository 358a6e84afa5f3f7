// Clusters of blocks. SM 90 and later.
#pragma once

#include <cstdint>

namespace fmha::ptx {

// Every thread of the cluster calls these two in turn.
__device__ __forceinline__ void arriveInCluster() {
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
}

__device__ __forceinline__ void waitInCluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// An arrival that publishes no writes, and so does not wait for them: it only says that the values
// which this thread loaded and used are no longer needed.
__device__ __forceinline__ void releaseInCluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

// The same place in the shared memory of another block.
template <typename Value>
__device__ __forceinline__ Value* inBlock(Value* shared, int rank) {
  Value* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(shared), "r"(rank));
  return remote;
}

__device__ __forceinline__ uint32_t inBlock(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Lets other blocks use the barriers that this thread has made, after the cluster's next barrier.
__device__ __forceinline__ void fenceNewBarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// The addresses of these two come from inBlock().
__device__ __forceinline__ void arriveRemotely(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Stores, and counts the bytes on the barrier.
__device__ __forceinline__ void send(uint32_t to, float4 v, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(to),
      "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(barrier)
      : "memory");
}

__device__ __forceinline__ void send(uint32_t to, float value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(to),
      "f"(value), "r"(barrier)
      : "memory");
}

// Streamed data is the first to leave the L2 cache.
__device__ __forceinline__ uint64_t cachePolicy(bool streamed) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return streamed ? first : normal;
}

// TMA for a box of five axes, which starts at 0 in the first and the third.
__device__ __forceinline__ void loadPanels(uint32_t destination, const void* map, uint32_t barrier,
                                           int c1, int c3, int c4, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {0, %3, 0, %4, %5}], [%2], %6;" ::"r"(destination),
      "l"(map), "r"(barrier), "r"(c1), "r"(c3), "r"(c4), "l"(policy)
      : "memory");
}

// The same, into both blocks of a cluster of two and onto the barrier of each.
__device__ __forceinline__ void loadPanelsForPair(uint32_t destination, const void* map,
                                                  uint32_t barrier, int c1, int c3, int c4,
                                                  uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {0, %3, 0, %4, %5}], [%2], %6, %7;" ::"r"(
          destination),
      "l"(map), "r"(barrier), "r"(c1), "r"(c3), "r"(c4), "h"(uint16_t{3}), "l"(policy)
      : "memory");
}

}  // namespace fmha::ptx
