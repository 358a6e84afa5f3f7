// Where a key lies in a paged cache.
#pragma once

#include "kernels/common/sequence.cuh"
#include "kernels/ptx/async_copy.cuh"

namespace fmha {

__device__ __forceinline__ const int32_t* entryOf(const Paging& paging, const int32_t* table,
                                                  int batch, int key) {
  return table + int64_t{batch} * paging.perSequence + paging.tokens.divide(key);
}

// Which entries a block needs depends on lengths that it has yet to read. So that it does not wait
// for memory twice, each thread first fetches one sector of the table, from the row of `batch` on.
__device__ __forceinline__ void prefetchTable(const Paging& paging, const int32_t* table, int batch,
                                              int batches) {
  constexpr int kSectorEntries = 8;
  const int64_t entry = int64_t{batch} * paging.perSequence + threadIdx.x * kSectorEntries;
  if (table != nullptr && entry < int64_t{batches} * paging.perSequence) {
    ptx::prefetchToL1(table + entry);
  }
}

// The page of a key that the sequence has. Garbage in the table stays inside the pool.
__device__ __forceinline__ int pageOf(const Paging& paging, const int32_t* table, int batch,
                                      int key) {
  return clampedLoad(entryOf(paging, table, batch, key), paging.pages - 1);
}

__device__ __forceinline__ int tokenInPage(const Paging& paging, int key) {
  return key - paging.tokens.divide(key) * paging.tokens.value;
}

}  // namespace fmha
