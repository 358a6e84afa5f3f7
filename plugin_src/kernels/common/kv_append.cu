// FmhaKvAppend: a block copies one new token of K and V, all heads, to its place in the cache.
#include "kernels/common/kv_append.h"
#include "kernels/common/pages.cuh"
#include "kernels/ptx/launch.cuh"

namespace fmha {

// Where a token comes from and goes to, each as (batch or page, token).
struct Move {
  int fromBatch, fromToken, toBatch, toToken;
};

// False for a token that has no place: it is dropped, so that it spoils no other sequence.
__device__ __forceinline__ bool findMove(const AppendParams& params, int64_t index, Move& move) {
  const int batch = static_cast<int>(index / params.tokens);
  const int token = static_cast<int>(index % params.tokens);
  int sequence = batch;
  int end = params.tokens;
  if (params.qOffsets != nullptr) {
    for (int high = params.batch; high - sequence > 1;) {
      const int middle = (sequence + high) / 2;
      (__ldg(params.qOffsets + middle) <= token ? sequence : high) = middle;
    }
    end = clampedLoad(params.qOffsets + sequence + 1, params.tokens);
    if (token < __ldg(params.qOffsets + sequence) || token >= end) return false;
  }
  const int key = clampedLoad(params.kvLengths + sequence, 2 * kMaxLength) - (end - token);
  if (key < 0 || key >= params.capacity) return false;
  move = {batch, token, sequence, key};
  if (params.pageTable == nullptr) return true;
  const Paging& paging = params.paging;
  move.toBatch = __ldg(entryOf(paging, params.pageTable, sequence, key));
  move.toToken = tokenInPage(paging, key);
  return move.toBatch >= 0 && move.toBatch < paging.pages;
}

__device__ __forceinline__ void copyChunk(const AppendPart& part, const Move& move, int head,
                                          int chunk) {
  const auto at = [&](const Strides& strides, int batch, int token) {
    return batch * strides.batch + head * strides.head + token * strides.token + chunk;
  };
  static_cast<uint4*>(part.cache)[at(part.to, move.toBatch, move.toToken)] =
      static_cast<const uint4*>(part.tokens)[at(part.from, move.fromBatch, move.fromToken)];
}

}  // namespace fmha

extern "C" __global__ void __launch_bounds__(fmha::kAppendThreads)
    FMHA_NAME(const __grid_constant__ fmha::AppendParams params) {
  using namespace fmha;
  ptx::awaitEarlierKernels();
  const int chunks = params.k.chunks + params.v.chunks;
  const int64_t tokens = int64_t{params.qOffsets != nullptr ? 1 : params.batch} * params.tokens;
  for (int64_t index = blockIdx.x; index < tokens; index += gridDim.x) {
    Move move;
    if (!findMove(params, index, move)) continue;
#pragma unroll 1
    for (int item = threadIdx.x; item < params.heads * chunks; item += kAppendThreads) {
      const int chunk = item % chunks;
      const bool isKey = chunk < params.k.chunks;
      copyChunk(isKey ? params.k : params.v, move, item / chunks,
                isKey ? chunk : chunk - params.k.chunks);
    }
  }
}
