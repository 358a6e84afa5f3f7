// Where a new token of FmhaKvAppend goes.
#pragma once

#include "kernels/common/kv_append.h"
#include "kernels/common/pages.cuh"
#include "kernels/ptx/async_copy.cuh"

namespace fmha {

// Where a token comes from and goes to, each as (batch or page, token).
struct Move {
  int fromBatch, fromToken, toBatch, toToken;
};

// The last sequence that starts at or before a token. The lanes try 32 at once.
__device__ __forceinline__ int sequenceAt(const AppendParams& params, int token) {
  const int lane = threadIdx.x % 32;
  int low = 0;
#pragma unroll 1
  for (int high = params.batch; high - low > 1;) {
    const int step = ceilDiv<uint32_t>(high - low, 32), n = low + lane * step;
    if (n < high) ptx::prefetchToL1(params.kvLengths + n);
    const bool passed = lane == 0 || (n < high && __ldg(params.qOffsets + n) <= token);
    low += (__popc(__ballot_sync(~0u, passed)) - 1) * step;
    high = min(high, low + step);
  }
  return low;
}

// A whole warp calls this. False for a token that has no place: it is dropped, so that it spoils no
// other sequence.
__device__ __forceinline__ bool findPlace(const AppendParams& params, Move& move) {
  if (params.batch == 0) return false;
  const bool packed = params.qOffsets != nullptr;
  const int token = move.fromToken;
  const int sequence = packed ? sequenceAt(params, token) : move.fromBatch;
  const int start = packed ? __ldg(params.qOffsets + sequence) : 0;
  const int end =
      packed ? clampedLoad(params.qOffsets + sequence + 1, params.tokens) : params.tokens;
  const int key = clampedLoad(params.kvLengths + sequence, 2 * kMaxLength) - (end - token);
  if ((token < start) | (token >= end) | (key < 0) | (key >= params.capacity)) return false;
  move.toBatch = sequence;
  move.toToken = key;
  if (params.pageTable == nullptr) return true;
  const Paging& paging = params.paging;
  move.toBatch = __ldg(entryOf(paging, params.pageTable, sequence, key));
  move.toToken = tokenInPage(paging, key);
  return move.toBatch >= 0 && move.toBatch < paging.pages;
}

// The address of one head of one token.
template <typename Byte>
__device__ __forceinline__ Byte* rowOf(Byte* tensor, const Strides& strides, int batch, int head,
                                       int token) {
  return tensor + batch * strides.batch + head * strides.head + token * strides.token;
}

}  // namespace fmha
