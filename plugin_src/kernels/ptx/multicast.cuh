// A ring of tiles that the two blocks of a cluster fill for each other. SM 90 and later.
#pragma once

#include <cstdint>

namespace fmha::ptx {

__device__ __forceinline__ int rankInCluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// As loadBox(), into both blocks and onto the barrier of each.
__device__ __forceinline__ void loadBoxForPair(uint32_t destination, const void* map,
                                               uint32_t barrier, int c0, int c1, int c2, int c3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(destination),
      "l"(map), "r"(barrier), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "h"(uint16_t{3})
      : "memory");
}

// As arriveIf(), for an address from inBlock().
__device__ __forceinline__ void arriveRemotelyIf(bool condition, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0;"
      " @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(barrier),
      "r"(int{condition})
      : "memory");
}

}  // namespace fmha::ptx
