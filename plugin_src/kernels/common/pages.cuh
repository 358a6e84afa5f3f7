// Where a key lies in a paged cache.
#pragma once

#include "kernels/common/sequence.cuh"

namespace fmha {

__device__ __forceinline__ const int32_t* entryOf(const Paging& paging, const int32_t* table,
                                                  int batch, int key) {
  return table + int64_t{batch} * paging.perSequence + paging.tokens.divide(key);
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
