// The rows of a variable-length batch that lie before its first sequence or after its last.
#pragma once

#include "kernels/common/sequence.cuh"
#include "kernels/ptx/math.cuh"

namespace fmha {

// Gives them zeros, and an lse of -inf. In every block, `threads` threads call it.
__device__ __forceinline__ void clearUncoveredRows(const AttentionShape& shape,
                                                   const AttentionBuffers& buffers, DType outType,
                                                   int thread, int threads) {
  const int begin = clampedLoad(buffers.qOffsets, shape.qLen);
  const int end = max(clampedLoad(buffers.qOffsets + shape.batch, shape.qLen), begin);
  for (int n = blockIdx.x; n < shape.qLen - (end - begin); n += gridDim.x) {
    const int row = n < begin ? n : n + (end - begin);
#pragma unroll 1
    for (int head = thread; head < shape.heads; head += threads) {
      auto* out = reinterpret_cast<uint4*>(static_cast<char*>(buffers.out) +
                                           (row * shape.out.token + head * shape.out.head) *
                                               sizeOf(outType));
#pragma unroll 1
      for (int chunk = 0; chunk * 16 < rowBytesOf(outType, shape.vHeadSize); ++chunk)
        out[chunk] = {};
      if (outType == DType::kE2M1) {
        const Strides& strides = shape.blocks.out;
        uint8_t* scales = buffers.scales.outBlocks + row * strides.token + head * strides.head;
#pragma unroll 1
        for (int block = 0; block < shape.vHeadSize / kFp4Block; ++block) scales[block] = 0;
      }
      if (buffers.lse != nullptr) buffers.lse[int64_t{head} * shape.qLen + row] = -ptx::kInfinity;
    }
  }
}

}  // namespace fmha
