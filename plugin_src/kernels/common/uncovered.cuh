// The rows of a variable-length batch that lie before its first sequence or after its last.
#pragma once

#include "kernels/common/sequence.cuh"
#include "kernels/ptx/math.cuh"

namespace fmha {

// Gives them zeros, and an lse of -inf. In every block, `threads` threads call it.
__device__ __forceinline__ void clearUncoveredRows(const AttentionShape& shape,
                                                   const AttentionBuffers& buffers,
                                                   int elementBytes, int thread, int threads) {
  const int begin = clampedLoad(buffers.qOffsets, shape.qLen);
  const int end = max(clampedLoad(buffers.qOffsets + shape.batch, shape.qLen), begin);
  for (int n = blockIdx.x; n < shape.qLen - (end - begin); n += gridDim.x) {
    const int row = n < begin ? n : n + (end - begin);
#pragma unroll 1
    for (int head = thread; head < shape.heads; head += threads) {
      auto* out =
          reinterpret_cast<uint4*>(static_cast<char*>(buffers.out) +
                                   (row * shape.out.token + head * shape.out.head) * elementBytes);
#pragma unroll 1
      for (int chunk = 0; chunk * 16 < shape.vHeadSize * elementBytes; ++chunk) out[chunk] = {};
      if (buffers.lse != nullptr) buffers.lse[int64_t{head} * shape.qLen + row] = -ptx::kInfinity;
    }
  }
}

}  // namespace fmha
